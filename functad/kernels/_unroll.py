"""Compute a cell's small arrays entry by entry, as a program of shifted slices does.

XLA fuses a sum of nine slices into one loop. If the slices are stacked and then summed along the
new axis, it writes the stack out first, which is several times slower on a CPU.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from functad.core import ELEMENTWISE, evaluate, rebind
from functad.kernels._cell import is_symbolic

SMALL = 32  # The most entries of an array that is taken apart.


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(a, 1) for a in range(len(shape))]), shape)


# Operations that only move entries about, on NumPy arrays of anything.
MOVES: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "unstack": lambda x, *, axis, **_: [y[0, ...] for y in np.moveaxis(x, axis, 0)[:, None]],
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "broadcast_in_dim": _broadcast,
}


def entries(scalars: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    """An array that has been taken apart: a NumPy array whose entries are traced scalars."""
    return np.fromiter(scalars, object).reshape(shape)


def unrolled(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr, some of whose `inputs` are `entries`."""
    return [*map(_joined, evaluate(jaxpr, inputs, _rule))]


def _rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if any(map(_is_apart, inputs)) and all(map(_is_small, [*eqn.invars, *eqn.outvars])):
        if name in MOVES:
            out = MOVES[name](*map(_apart, inputs), **params)
            return out if eqn.primitive.multiple_results else [_array(out)]
        if name in ELEMENTWISE and len(eqn.outvars) == 1:
            xs = np.broadcast_arrays(*map(_apart, inputs))
            scalars = (rebind(eqn, each)[0] for each in zip(*(x.flat for x in xs), strict=True))
            return [entries(scalars, xs[0].shape)]
        if name == "reduce_sum" and _has_one_float_type(eqn):
            return [_sum(inputs[0], params["axes"])]
        if name == "dot_general" and _has_one_float_type(eqn) and _is_scalar_product(eqn):
            (left, right), _ = params["dimension_numbers"]
            x, y = _apart(inputs[0]).transpose(left), _apart(inputs[1]).transpose(right)
            return [_sum(entries(map(operator.mul, x.flat, y.flat), [-1]), [0])]
    return rebind(eqn, [*map(_joined, inputs)])


def _is_small(atom: Any) -> bool:
    shape = atom.aval.shape
    return not is_symbolic(shape) and 0 < math.prod(shape) <= SMALL


def _has_one_float_type(eqn: Any) -> bool:
    first, *others = (atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars))
    return jnp.issubdtype(first, jnp.floating) and all(dtype == first for dtype in others)


def _is_scalar_product(eqn: Any) -> bool:
    return not eqn.outvars[0].aval.shape


def _is_apart(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _array(x: Any) -> np.ndarray:
    """NumPy gives the entry itself where an array with no axes is meant."""
    return x if _is_apart(x) else entries([x], ())


def _apart(x: Any) -> np.ndarray:
    if _is_apart(x) or not np.ndim(x):
        return _array(x)
    return entries(jnp.unstack(jnp.ravel(x)), np.shape(x))


def _joined(x: Any) -> Any:
    if not _is_apart(x):
        return x
    return jnp.stack(list(x.flat)).reshape(x.shape) if x.ndim else x.item()


def _sum(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    x = np.moveaxis(x, axes, range(len(axes)))
    kept = x.shape[len(axes) :]
    columns = x.reshape(-1, math.prod(kept)).T
    return entries((functools.reduce(operator.add, column) for column in columns), kept)
