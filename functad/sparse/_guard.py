"""The pytree leaf that keeps `jax.tree` and optax from taking the indices of `Rows` for numbers.

To pass through `jit`, the indices must be a leaf, so `jax.tree.map(jnp.add, a, b)` or `lax.psum`
would add them up. `Rows` therefore has one more leaf, its *guard*: an array of dtype `float0`,
which holds no data. JAX moves, stacks and selects it like any other, but refuses all arithmetic on
it. (Indices held as PRNG keys would refuse arithmetic too, but keys cannot be converted to NumPy or
stacked by `all_gather`.)

The guard has the shape of the indices, but is twice as long along the slots. So it can be split and
joined with them, and it still shows which axis is the slots' when `vmap` has added another.
"""

from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from functad.sparse._sizes import is_static
from functad.tree import is_tracer


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "jax.tree and bare optax cannot compute with Rows, since they would take its indices for "
        "numbers. Use fd.tree.map, fd.optimizer and fd.apply_updates, or call .todense() first. To "
        "sum Rows over devices, use jax.lax.all_gather(rows, axis_name, tiled=True)."
    )


class Guard(np.ndarray):
    """A `float0` array whose operators explain why they fail. JAX's own speak only of `float0`.

    It is a NumPy array even under `jit`, so it is given the few methods with which JAX's arrays,
    unlike NumPy's, can be moved about.
    """

    __array_ufunc__ = astype = conj = _refuse  # type: ignore
    real = imag = property(_refuse)  # type: ignore

    def __getitem__(self, index: object) -> Self:  # type: ignore
        """Only the shape changes, so the index may be traced."""
        like = jax.ShapeDtypeStruct(self.shape, bool)
        return guard_of_shape(jax.eval_shape(lambda x: x[index], like).shape)  # type: ignore

    @property
    def at(self) -> "_Setter":
        return _Setter(self)

    def block_until_ready(self) -> Self:
        return self


class _Setter:
    """`guard.at[index]`. There is nothing to set."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def __getitem__(self, index: object) -> Self:
        return self

    def set(self, values: object, **options: object) -> Guard:
        return self.guard

    add = subtract = multiply = divide = min = max = _refuse


def guard_of_shape(shape: tuple[int, ...]) -> Guard | jax.Array:
    if is_static(*shape):
        return np.zeros(shape, jax.dtypes.float0).view(Guard)
    return lax.broadcast_in_dim(np.zeros((), jax.dtypes.float0), shape, ())


def guard_for(indices: jax.Array) -> object:
    """A new guard for these indices."""
    if not hasattr(indices, "shape"):  # In a tree of options, such as `in_axes`.
        return indices
    if is_tracer(indices) and indices.ndim > 0 and _has_named_axes():
        # A collective may pass over a constant, so the guard must differ wherever the indices do.
        return lax.convert_element_type(jnp.concatenate([indices, indices], -1), jax.dtypes.float0)
    return guard_of_shape((*indices.shape[:-1], *(2 * n for n in indices.shape[-1:])))


def taken_back(guard: object, indices: jax.Array, values: jax.Array) -> tuple[Any, Any, Any]:
    """The leaves to keep, given those from which JAX builds a `Rows`. They may be anything."""
    if not isinstance(guard, np.ndarray | jax.Array) or guard.dtype != jax.dtypes.float0:
        return guard, indices, values
    if all(map(is_tracer, (guard, indices, values))) and _has_named_axes():
        # Across devices, JAX refuses a sum of guards only as it compiles, and only if it is used.
        return lax.optimization_barrier((guard, indices, values))
    if getattr(indices, "ndim", None) == 1:  # Some slots may have been cut off.
        return guard_for(indices), indices, values
    return guard_of_shape(guard.shape) if is_static(*guard.shape) else guard, indices, values


def _has_named_axes() -> bool:
    """Whether a collective such as `lax.psum` can be called here.

    JAX has no stable way to ask. If this one goes, every guard is traced, which is as safe, and
    only loses the messages of `Guard` under `jit`.
    """
    names = getattr(core, "unsafe_get_axis_names_DO_NOT_USE", None)
    return names is None or bool(names())
