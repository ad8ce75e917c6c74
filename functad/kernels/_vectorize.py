"""Run the jaxpr of one cell on a block of cells, whose axes come last in every array.

`vmap` computes the same, but moves the mapped axes to the front at each reshape and matrix product,
which leaves a short axis, such as 3 channels, as the one that the hardware vectorises.
Half-precision values are held as float32 here, so that every sum over cells is taken in float32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from functad.core import cast, draws_by_batch, evaluate, fill, only, rebind, wide, widen
from functad.kernels._cell import is_symbolic
from functad.kernels._taps import has_vjp_rule
from functad.kernels._unroll import SMALL

Shape = tuple[int, ...]

_ARITHMETIC = (
    "abs add add_any and atan2 cos div eq erf exp exp2 expm1 ge gt integer_pow le log log1p "
    "logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt square sub tanh"
)
_LEADING = "reduce_sum reduce_max reduce_min reduce_prod squeeze rev concatenate stack split"
# These take operands with further axes at the end as they are.
_DIRECT = frozenset(f"{_ARITHMETIC} {_LEADING}".split())


@dataclasses.dataclass
class _Varying:
    """A value that differs between cells: its own axes, then the block's."""

    array: Array


def vectorized(
    body: core.Jaxpr, shared: Sequence[Any], taps: Sequence[Array], cells: Shape
) -> list[Array]:
    """The outputs of `body`, widened. They and the `taps` end in the axes `cells`."""
    broadcasts: dict[int, tuple[Any, Array]] = {}

    def for_each_cell(x: Any) -> Array:
        if isinstance(x, _Varying):
            return x.array
        # One broadcast for all uses of a value is one sum over the block going back.
        if id(x) not in broadcasts:
            array = jnp.asarray(widen(x))
            repeated = lax.broadcast_in_dim(array, array.shape + cells, range(array.ndim))
            broadcasts[id(x)] = x, repeated  # Holding `x` keeps its id taken.
        return broadcasts[id(x)][1]

    def by_vmap(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Array]:
        is_lookup = eqn.primitive.name in ("gather", "dynamic_slice")

        def one_cell(first: Any, *rest: Any) -> list[Array]:
            return (
                rebind(eqn, [widen(first), *rest]) if is_lookup else _as_declared(eqn, first, *rest)
            )

        # `vmap` would sum the gradient of a shared half-precision operand in half precision, so it
        # is repeated for each cell. A table is too large for that, and is widened instead.
        mapped = [
            isinstance(x, _Varying) or (_is_half(v) and not is_lookup)
            for x, v in zip(inputs, eqn.invars, strict=True)
        ]
        operands = [flat(for_each_cell(x)) if m else x for x, m in zip(inputs, mapped, strict=True)]
        if draws_by_batch(eqn):
            outs = _one_by_one(one_cell, operands, mapped)
        else:
            outs = jax.vmap(one_cell, [-1 if m else None for m in mapped], -1)(*operands)
        return [y.reshape(y.shape[:-1] + cells) for y in outs]

    def flat(x: Array) -> Array:
        return x.reshape(*x.shape[: -len(cells)], math.prod(cells))

    def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if has_vjp_rule(eqn):
            inputs = [_Varying(for_each_cell(x)) for x in inputs]
        if not any(isinstance(x, _Varying) for x in inputs):
            return _as_declared(eqn, *inputs)
        if (name := eqn.primitive.name) == "dot_general":
            # XLA multiplies matrices much faster than arrays with more axes.
            y = _dot(
                eqn, *(_Varying(flat(x.array)) if isinstance(x, _Varying) else x for x in inputs)
            )
            outs = [y.reshape(y.shape[:-1] + cells)]
        elif name in _SHAPING:
            outs = [_SHAPING[name](inputs[0].array, cells, **eqn.params)]
        elif _is_direct(eqn):
            outs = rebind(eqn, _align([*map(for_each_cell, inputs)]))
        else:
            outs = by_vmap(eqn, inputs)
        return [*map(_Varying, outs)]

    return [*map(for_each_cell, evaluate(body, [*shared, *map(_Varying, taps)], rule))]


def _one_by_one(fun: Callable[..., Any], operands: list[Any], mapped: list[bool]) -> list[Array]:
    """`vmap` over the last axis, for a random draw that `vmap` would make from one cell's key."""
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), only(operands, mapped))
    return [jnp.moveaxis(y, 0, -1) for y in lax.map(lambda xs: fun(*fill(xs, operands)), rows)]


def _is_half(atom: Any) -> bool:
    return wide(atom.aval.dtype) != atom.aval.dtype


def _is_direct(eqn: core.JaxprEqn) -> bool:
    tied = ("out_sharding", "out_dtype")  # To the operands' rank or dtype.
    return eqn.primitive.name in _DIRECT and all(eqn.params.get(k) is None for k in tied)


def _as_declared(eqn: core.JaxprEqn, *inputs: Any) -> list[Any]:
    inputs = tuple(cast(x, v.aval.dtype) for x, v in zip(inputs, eqn.invars, strict=True))  # type: ignore
    return [widen(y) for y in rebind(eqn, inputs)]


def _align(arrays: list[Array]) -> list[Array]:
    """An elementwise primitive takes a scalar beside an array, but not a block of scalars."""
    shape = max((x.shape for x in arrays), key=len)
    return [x if x.ndim == len(shape) else jnp.broadcast_to(x, shape) for x in arrays]


def _transpose(x: Array, cells: Shape, *, permutation: Shape, **_: Any) -> Array:
    return lax.transpose(x, (*permutation, *range(len(permutation), x.ndim)))


def _reshape(
    x: Array, cells: Shape, *, new_sizes: Shape, dimensions: Shape | None, **_: Any
) -> Array:
    x = x if dimensions is None else _transpose(x, cells, permutation=dimensions)
    return x.reshape(*new_sizes, *cells)


def _broadcast(
    x: Array, cells: Shape, *, shape: Shape, broadcast_dimensions: Shape, **_: Any
) -> Array:
    last = range(len(shape), len(shape) + len(cells))
    return lax.broadcast_in_dim(x, (*shape, *cells), (*broadcast_dimensions, *last))


def _slice(
    x: Array, cells: Shape, *, start_indices: Shape, limit_indices: Shape, strides: Any, **_: Any
) -> Array:
    starts = (*start_indices, *[0] * len(cells))
    return lax.slice(x, starts, (*limit_indices, *cells), strides and (*strides, *[1] * len(cells)))


_SHAPING: dict[str, Callable[..., Any]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
}


def _dot(eqn: core.JaxprEqn, lhs: Any, rhs: Any) -> Array:
    """Shared weights times a stack of cells stay one matrix product, with the cells last."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    out: Any = eqn.outvars[0].aval
    left, right = (len(v.aval.shape) for v in eqn.invars)  # type: ignore
    # Name the axes for einsum: those of `lhs` by position, and those of `rhs` after them.
    names = dict(zip((*rhs_sum, *rhs_batch), (*lhs_sum, *lhs_batch), strict=True))
    a, b = [*range(left)], [names.get(i, left + i) for i in range(right)]
    free = [i for i in a + b if i not in names.values()]
    cells = left + right
    pairs = sorted([(lhs, a), (rhs, b)], key=lambda pair: isinstance(pair[0], _Varying))
    (weights, summed), (values, axes) = pairs
    if free and not lhs_batch and not {*summed} & {*free} and _is_small_and_shared(weights):
        return _filtered(weights, values, [axes.index(i) for i in summed], wide(out.dtype))
    operands = []
    for x, axes in pairs:
        if isinstance(x, _Varying):
            operands += [x.array, [*axes, cells]]
        else:
            operands += [widen(x), axes]
    return jnp.einsum(
        *operands,
        [*lhs_batch, *free, cells],
        precision=eqn.params["precision"],
        preferred_element_type=wide(out.dtype),
    )


def _is_small_and_shared(x: Any) -> bool:
    return (
        not isinstance(x, _Varying) and not is_symbolic(jnp.shape(x)) and 0 < jnp.size(x) <= SMALL
    )


def _filtered(weights: Any, x: _Varying, axes: list[int], dtype: Any) -> Array:
    """A weighted sum over these axes, with the same few weights for each channel.

    XLA fuses it with the reads of its terms, where a matrix product would first write them out.
    """
    terms = cast(jnp.moveaxis(x.array, axes, range(len(axes))), dtype)
    terms = terms.reshape(jnp.size(weights), *terms.shape[len(axes) :])
    factors = cast(jnp.ravel(weights), dtype)
    return functools.reduce(jnp.add, map(jnp.multiply, factors, jnp.unstack(terms)))
