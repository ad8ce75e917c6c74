"""Lengths that may be symbolic, as under `jax.export`, and the integers that index them."""

import jax
import jax.numpy as jnp
from jax.extend import core


def is_static(*lengths: int) -> bool:
    return not any(map(jax.export.is_symbolic_dim, lengths))


def surely_at_least(length: int, other: int) -> bool:
    """Whether `length >= other`, whatever values their symbols take."""
    try:
        return length >= other
    except core.InconclusiveDimensionOperation:
        return False


def index_dtype(length: int) -> jnp.dtype:
    """The dtype of the positions along an axis, and of `length` itself, which marks padding."""
    widest = jax.dtypes.canonicalize_dtype(jnp.int64)
    if not is_static(length):
        return widest
    if length < 2**31:
        return jnp.dtype(jnp.int32)
    if widest != jnp.int64:
        raise ValueError(
            f"A table of {length} rows needs 64-bit row numbers. Turn on jax_enable_x64."
        )
    return widest


def clamped(index: jax.Array, last: int) -> tuple[jax.Array, jax.Array]:
    """An index of any integer dtype, moved into `[0, last]`, and whether it was there already.

    It is cast only once it is in range: a wide index could otherwise wrap round to a real row.
    """
    dtype = index_dtype(last)
    largest = min(jnp.iinfo(index.dtype).max, jnp.iinfo(dtype).max)
    if is_static(last):
        inside = jnp.clip(index, 0, min(last, largest))
        return inside.astype(dtype), inside == index
    fits = jnp.clip(index, 0, largest)
    inside = jnp.minimum(fits.astype(dtype), last)
    return inside, (fits == index) & (inside == fits.astype(dtype))
