"""The dtype in which sums are taken."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike


def wide(dtype: DTypeLike) -> jnp.dtype:
    """float32 for a narrower float, and any other dtype as it is.

    A sum in bfloat16 stops growing at 256 times its terms, and one in float16 at 2,048 times.
    """
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype("float32") if narrow else dtype  # type: ignore


def cast(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """`x` in this dtype. If it has it already, it is the same object, and as weakly typed."""
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)  # type: ignore


def widen(x: ArrayLike) -> jax.Array:
    """`x` in the dtype in which it should be summed."""
    return cast(x, wide(jax.typeof(x).dtype))
