"""Run a cell's jaxpr on a whole tile, with its lanes as the last axis.

`vmap` computes the same, but moves the mapped axis to the front at each reshape and matrix product,
which leaves the CPU's vectors along an axis of 3 or 8. Half-precision values are held as float32
here, so that every sum over cells is taken in float32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.core import (
    cast,
    draws_by_batch,
    evaluate,
    fill,
    only,
    rebind,
    uses,
    wide,
    widen,
)
from functad.kernels._taps import Plan, has_vjp_rule
from functad.tree import is_inexact

_ARITHMETIC = (
    "abs add add_any and atan2 cos div eq erf exp exp2 expm1 ge gt integer_pow le log log1p "
    "logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt square sub tanh"
)
_LEADING = "reduce_sum reduce_max reduce_min reduce_prod squeeze rev concatenate stack split"
# These take operands with further axes at the end as they are.
_DIRECT = frozenset(f"{_ARITHMETIC} {_LEADING}".split())
ELEMENTWISE = frozenset(_ARITHMETIC.split())
ROW = 256  # A CPU sums over a multiple of this many lanes fastest.


@dataclasses.dataclass
class _Varying:
    """A value that differs between cells: its own axes, then the lanes."""

    array: Any


def sums_lanes(plan: Plan) -> bool:
    """Whether an operation's own derivative sums over lanes, where `run` cannot leave ghosts out.

    Ghosts must then have a zero cotangent, and a window at which the derivative is finite.
    """
    return any(
        not _is_direct(eqn) and isinstance(v, core.Var) and is_inexact(v.aval) and not varies
        for eqn, flags in plan.varying()
        for v, varies in zip(eqn.invars, flags, strict=True)
    )


def needs_real_windows(plan: Plan) -> bool:
    """Whether the cell might loop for ever, or raise, on a window that is not in the grid."""
    return any(uses(eqn, "while", "pure_callback") for eqn, _ in plan.varying())


def _one_by_one(fun: Callable[..., Any], operands: list[Any], mapped: list[bool]) -> list[Any]:
    lanes = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), only(operands, mapped))
    return [jnp.moveaxis(y, 0, -1) for y in lax.map(lambda xs: fun(*fill(xs, operands)), lanes)]


def _spread(x: Any, lanes: int) -> Any:
    return lax.broadcast_in_dim(x, (*x.shape, lanes), range(x.ndim))


def _sum_by_rows(lanes: int, _: None, g: Any) -> tuple[Any]:
    # On a CPU a plain sum draws its operand's arithmetic into a slow library kernel.
    rows = jnp.dot(g.reshape(-1, ROW), jnp.ones(ROW, g.dtype), precision="highest")
    return (rows.reshape(*g.shape[:-1], lanes // ROW).sum(-1),)


_spread_on_cpu = jax.custom_vjp(_spread, nondiff_argnums=(1,))
_spread_on_cpu.defvjp(lambda x, lanes: (_spread(x, lanes), None), _sum_by_rows)


def run(
    body: core.Jaxpr,
    shared: Sequence[Any],
    taps: Sequence[Any],
    lanes: int,
    real: Any = None,
    cpu: bool = False,
) -> list[Any]:
    """The outputs of `body`, widened, each with `lanes` last. Only `real` lanes send gradients."""
    spreads: dict[int, tuple[Any, Any]] = {}

    def guard(x: Any) -> Any:
        return x if real is None or not is_inexact(x) else jnp.where(real, x, lax.stop_gradient(x))

    def spread(x: Any) -> Any:
        if isinstance(x, _Varying):
            return x.array
        # One broadcast for all uses of a value is one sum over the tile going back.
        if id(x) not in spreads:
            array = jnp.asarray(widen(x))
            by_rows = cpu and is_inexact(array) and lanes % ROW == 0
            spreads[id(x)] = x, guard((_spread_on_cpu if by_rows else _spread)(array, lanes))
        return spreads[id(x)][1]

    def by_vmap(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        mapped = [isinstance(x, _Varying) for x in inputs]
        fun: Callable[..., Any] = lambda *xs: _as_declared(eqn, *xs)
        if eqn.primitive.name in ("gather", "dynamic_slice"):  # A table is never repeated.
            fun = lambda x, *at: rebind(eqn, [widen(x), *at])
        else:  # `vmap` would sum the gradient of a shared half-precision operand in half precision.
            mapped = [m or _is_half(v) for m, v in zip(mapped, eqn.invars, strict=True)]
        operands = (spread(x) if m else x for x, m in zip(inputs, mapped, strict=True))
        if draws_by_batch(eqn):
            return _one_by_one(fun, [*operands], mapped)
        return jax.vmap(fun, [-1 if m else None for m in mapped], -1)(*operands)

    def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if real is not None and has_vjp_rule(eqn):  # It may make something of a ghost's zero.
            inputs = [_Varying(guard(spread(x))) for x in inputs]
        if not any(isinstance(x, _Varying) for x in inputs):
            return _as_declared(eqn, *inputs)
        if (name := eqn.primitive.name) == "dot_general":
            outs = [_dot(eqn, *inputs)]
        elif name in _SHAPING:
            outs = [_SHAPING[name](inputs[0].array, lanes, **eqn.params)]
        elif _is_direct(eqn):
            outs = rebind(eqn, _align([*map(spread, inputs)]))
        else:
            outs = by_vmap(eqn, inputs)
        return [*map(_Varying, outs)]

    return [*map(spread, evaluate(body, [*shared, *(_Varying(guard(x)) for x in taps)], rule))]


def _is_half(atom: Any) -> bool:
    return wide(atom.aval.dtype) != atom.aval.dtype


def _is_direct(eqn: core.JaxprEqn) -> bool:
    tied = ("out_sharding", "out_dtype")  # To the operands' rank or dtype.
    return eqn.primitive.name in _DIRECT and all(eqn.params.get(k) is None for k in tied)


def _as_declared(eqn: core.JaxprEqn, *inputs: Any) -> list[Any]:
    inputs = tuple(cast(x, v.aval.dtype) for x, v in zip(inputs, eqn.invars, strict=True))  # type: ignore
    return [widen(y) for y in rebind(eqn, inputs)]


def _align(arrays: list[Any]) -> list[Any]:
    """An elementwise primitive takes a scalar beside an array, but not a tile of scalars."""
    shape = max((x.shape for x in arrays), key=len)
    last = [len(shape) - 1]
    return [x if x.ndim == len(shape) else lax.broadcast_in_dim(x, shape, last) for x in arrays]


def _transpose(x: Any, lanes: int, *, permutation: Any, **_: Any) -> Any:
    return lax.transpose(x, (*permutation, len(permutation)))


def _reshape(x: Any, lanes: int, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    x = x if dimensions is None else _transpose(x, lanes, permutation=dimensions)
    return x.reshape(*new_sizes, lanes)


def _broadcast(x: Any, lanes: int, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    return lax.broadcast_in_dim(x, (*shape, lanes), (*broadcast_dimensions, len(shape)))


def _slice(
    x: Any, lanes: int, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> Any:
    return lax.slice(x, (*start_indices, 0), (*limit_indices, lanes), strides and (*strides, 1))


_SHAPING: dict[str, Callable[..., Any]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
}


def _dot(eqn: core.JaxprEqn, lhs: Any, rhs: Any) -> Any:
    """Shared weights times a stack of cells stay one matrix product, with the cells last."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    out: Any = eqn.outvars[0].aval
    left, right = (len(v.aval.shape) for v in eqn.invars)  # type: ignore
    # Name the axes for einsum: those of `lhs` by position, and those of `rhs` after them.
    names = dict(zip((*rhs_sum, *rhs_batch), (*lhs_sum, *lhs_batch), strict=True))
    a, b = [*range(left)], [names.get(i, left + i) for i in range(right)]
    free = [i for i in a + b if i not in names.values()]
    cells = left + right
    operands = []
    for x, axes in sorted([(lhs, a), (rhs, b)], key=lambda pair: isinstance(pair[0], _Varying)):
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
