"""Changes of dtype that keep the value, or raise.

JAX casts without a word: an int64 from NumPy wraps round to int32, and -1 beside a uint8 becomes
255. The `seq` functions must give the same values for a Python list and its packed form, so every
cast that they make goes through this module.

One change is allowed, because it is the arithmetic that the user chose: a Python or 64-bit float
may be rounded to the nearest float of the dtype in use.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from functad.core import cast, fail_if
from functad.tree import describe, is_inexact, is_traced, is_tracer

T = TypeVar("T")

Where = Callable[[int], str]
"""The path of the i-th value of a column. It is a function since only an error needs it."""

_INT32 = np.iinfo(np.int32)


def canonical(column: T, where: Where) -> T:
    """A NumPy array in the dtype that JAX will use. Any other array is in that dtype already."""
    if not isinstance(column, np.ndarray):
        return column
    if not is_traced(column):  # NumPy holds integers of over 64 bits as objects.
        lost = np.array([type(x) is not int or abs(x) > _INT32.max for x in column.flat])
    else:
        dtype = jax.dtypes.canonicalize_dtype(column.dtype)
        if dtype == column.dtype:
            return column
        with np.errstate(over="ignore"):
            narrow = column.astype(dtype)
        lost = np.isinf(narrow) & ~np.isinf(column) if is_inexact(column) else narrow != column
        if not lost.any():
            return narrow  # type: ignore
    position = int(np.argmax(lost))
    row = position // (column.size // len(column)) if column.ndim else 0
    raise ValueError(
        f"{where(row)} holds {column.flat[position]!r}, which fits no JAX dtype in use. Renumber "
        "or rescale large values, turn on jax_enable_x64, or hold the value as a Python string."
    )


def as_array(x: ArrayLike, name: str) -> jax.Array:
    """A Python number or NumPy array as a JAX array, whose value stays known under `jit`."""
    if isinstance(x, jax.Array):
        return x
    canonical(np.asarray(x), lambda _: name)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(x)


def as_index(i: T) -> T:
    """Integers as int32. One that does not fit is still outside every list, at the same end."""
    if isinstance(i, int):
        return min(max(i, _INT32.min), _INT32.max)  # type: ignore
    limits = jnp.iinfo(i.dtype)  # type: ignore
    if limits.max > _INT32.max:
        i = i.clip(i.dtype.type(max(limits.min, _INT32.min)), i.dtype.type(_INT32.max))  # type: ignore
    return i.astype(np.int32)  # type: ignore


def promotable(arrays: Sequence[jax.Array], name: str) -> Sequence[jax.Array]:
    """The arrays, cast if need be, so that promoting them to one dtype keeps each value."""
    if len({x.dtype for x in arrays}) == 1:
        return arrays
    dtype = jnp.result_type(*arrays)
    if not any(map(is_inexact, arrays)) and jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.dtype(np.int64)  # JAX promotes uint64 with a signed integer to a float.
    elif all(_surely_fits(x, dtype) for x in arrays):
        return arrays
    elif dtype.itemsize < 4:
        dtype = jnp.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
    return [cast_exactly(x, dtype, name) for x in arrays]


def cast_exactly(x: jax.Array, dtype: DTypeLike, name: str) -> jax.Array:
    """`x` in this dtype. A value that would change is an error, at run time if `x` is traced."""
    if _surely_fits(x, dtype):
        return cast(x, dtype)
    message = (
        f"{name} is {describe(x)}, and its value would change as {np.dtype(dtype)}. "
        "Cast the values that meet here to one dtype that holds them all."
    )
    # A float that happens to be whole would pass the check below, and lose its gradient.
    if not is_tracer(x) or (is_inexact(x) and not jnp.issubdtype(dtype, jnp.inexact)):
        raise TypeError(message)
    result = cast(x, dtype)
    # On a GPU, XLA would drop a cast to a narrower float that is followed by a cast back.
    back = cast(jax.lax.optimization_barrier(result), x.dtype)
    changed = ((back != x) | ((result < 0) != (x < 0))) & (x == x)
    return jnp.where(fail_if(jnp.any(changed), message) == 0, result, jnp.zeros_like(result))


def _surely_fits(x: jax.Array, dtype: DTypeLike) -> bool:
    if x.dtype == dtype or x.dtype == bool:
        return True
    dtype = np.dtype(dtype)
    to_float = jnp.issubdtype(dtype, jnp.inexact)
    rounds = to_float and is_inexact(x) and jax.typeof(x).weak_type
    if jnp.iscomplexobj(x) and dtype.kind != "c":
        return False
    if to_float and dtype.itemsize >= 4 and not is_inexact(x):
        return True  # As in any arithmetic that mixes integers with floats.
    if is_tracer(x):
        return rounds or np.can_cast(x.dtype, dtype)
    before = np.asarray(x)
    with np.errstate(all="ignore"):
        after = before.astype(dtype).astype(np.complex128 if to_float else object)
    if rounds:  # But not to zero or to infinity.
        return bool(
            np.all((np.isfinite(after) == np.isfinite(before)) & ((after == 0) == (before == 0)))
        )
    return bool(np.all((after == before) | ((after != after) & (before != before))))
