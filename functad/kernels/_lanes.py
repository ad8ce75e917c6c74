"""Run a cell's jaxpr on a whole tile, with the tile's axes last.

`vmap` computes the same, but moves the mapped axes to the front at each reshape and matrix
product, which leaves the CPU's vectors along an axis of 3 or 8. Half-precision values are held as
float32 here, so that every sum over cells is taken in float32.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.transforms._jaxpr import evaluate, rebind
from functad.tree._leaves import is_inexact

_ARITHMETIC = (
    "abs add add_any and atan2 cos div eq erf exp exp2 expm1 ge gt integer_pow le log log1p "
    "logistic lt max min mul ne neg not or pow rsqrt select_n sign sin sqrt square sub tanh"
)
_LEADING = "reduce_sum reduce_max reduce_min reduce_prod squeeze rev concatenate stack split"
# These take operands with further axes at the end as they are.
_DIRECT = frozenset(f"{_ARITHMETIC} {_LEADING}".split())
ELEMENTWISE = frozenset(_ARITHMETIC.split())


@dataclasses.dataclass
class _Varying:
    """A value that differs between cells: its own axes, then the tile's."""

    array: Any


def wide(dtype: Any) -> Any:
    """The dtype that values of `dtype` are computed and summed in."""
    half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype("float32") if half else dtype


def cast(x: Any, dtype: Any) -> Any:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)


def widen(x: Any) -> Any:
    return cast(x, wide(jax.typeof(x).dtype))


def _spread(x: Any, tile: tuple) -> Any:
    return lax.broadcast_in_dim(x, x.shape + tile, range(x.ndim))


def _sum_by_rows(tile: tuple, _: None, g: Any) -> tuple[Any]:
    # On a CPU a plain sum draws its operand's arithmetic into a slow library kernel.
    rows = jnp.dot(g.reshape(-1, tile[-1]), jnp.ones(tile[-1], g.dtype), precision="highest")
    return (rows.reshape(*g.shape[: -len(tile)], math.prod(tile[:-1])).sum(-1),)


_spread_on_cpu = jax.custom_vjp(_spread, nondiff_argnums=(1,))
_spread_on_cpu.defvjp(lambda x, tile: (_spread(x, tile), None), _sum_by_rows)


def run(
    body: core.Jaxpr, shared: Sequence[Any], taps: Sequence[Any], tile: tuple, cpu: bool = False
) -> list[Any]:
    """The outputs of `body`, widened, each of shape `leaf + tile`."""
    spreads: dict[int, tuple[Any, Any]] = {}

    def spread(x: Any) -> Any:
        if isinstance(x, _Varying):
            return x.array
        # One broadcast for all uses of a value is one sum over the tile going back.
        if id(x) not in spreads:
            array = jnp.asarray(widen(x))
            # A long row would be added up one entry after another, and lose digits.
            by_rows = cpu and is_inexact(array) and tile[-1] <= 2048
            spreads[id(x)] = x, (_spread_on_cpu if by_rows else _spread)(array, tile)
        return spreads[id(x)][1]

    def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, varying = eqn.primitive.name, [isinstance(x, _Varying) for x in inputs]
        if not any(varying):
            return _as_declared(eqn, *inputs)
        if name == "dot_general":
            outs = [_dot(eqn, *inputs, tile=tile)]
        elif name in _SHAPING:
            outs = [_SHAPING[name](inputs[0].array, tile, **eqn.params)]
        elif name in _DIRECT and _is_plain(eqn):
            outs = rebind(eqn, _align([spread(x) for x in inputs], tile))
        else:
            # `vmap` would sum the gradient of a shared half-precision operand in half precision.
            mapped = [m or _is_half(v) for m, v in zip(varying, eqn.invars, strict=True)]
            fun: Callable[..., Any] = lambda *xs: _as_declared(eqn, *xs)
            if name in ("gather", "dynamic_slice"):  # A table is widened, and never repeated.
                mapped, fun = varying, lambda x, *at: rebind(eqn, [widen(x), *at])
            for _ in tile:
                fun = jax.vmap(fun, [-1 if m else None for m in mapped], -1)
            outs = fun(*(spread(x) if m else x for x, m in zip(inputs, mapped, strict=True)))
        return [_Varying(y) for y in outs]

    return [spread(y) for y in evaluate(body, [*shared, *map(_Varying, taps)], rule)]


def _is_half(atom: Any) -> bool:
    return wide(atom.aval.dtype) != atom.aval.dtype


def _is_plain(eqn: core.JaxprEqn) -> bool:
    """Whether no option of the equation is tied to the operands' rank or dtype."""
    return eqn.params.get("out_sharding") is None and eqn.params.get("out_dtype") is None


def _as_declared(eqn: core.JaxprEqn, *inputs: Any) -> list[Any]:
    inputs = tuple(cast(x, v.aval.dtype) for x, v in zip(inputs, eqn.invars, strict=True))  # type: ignore
    return [widen(y) for y in rebind(eqn, inputs)]


def _align(arrays: list[Any], tile: tuple) -> list[Any]:
    """An elementwise primitive takes a scalar beside an array, but not a tile of scalars."""
    shape = max((x.shape for x in arrays), key=len)
    axes = range(len(shape) - len(tile), len(shape))
    return [x if x.ndim == len(shape) else lax.broadcast_in_dim(x, shape, axes) for x in arrays]


def _transpose(x: Any, tile: tuple, *, permutation: Any, **_: Any) -> Any:
    return lax.transpose(x, (*permutation, *range(len(permutation), x.ndim)))


def _reshape(x: Any, tile: tuple, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    x = x if dimensions is None else _transpose(x, tile, permutation=dimensions)
    return x.reshape(*new_sizes, *tile)


def _broadcast(x: Any, tile: tuple, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    last = range(len(shape), len(shape) + len(tile))
    return lax.broadcast_in_dim(x, (*shape, *tile), (*broadcast_dimensions, *last))


def _slice(
    x: Any, tile: tuple, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> Any:
    strides = strides and (*strides, *(1 for _ in tile))
    return lax.slice(x, (*start_indices, *(0 for _ in tile)), (*limit_indices, *tile), strides)


_SHAPING: dict[str, Callable[..., Any]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
}


def _dot(eqn: core.JaxprEqn, lhs: Any, rhs: Any, *, tile: tuple) -> Any:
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
            operands += [x.array.reshape(*x.array.shape[: len(axes)], -1), [*axes, cells]]
        else:
            operands += [widen(x), axes]
    y = jnp.einsum(
        *operands,
        [*lhs_batch, *free, cells],
        precision=eqn.params["precision"],
        preferred_element_type=wide(out.dtype),
    )
    return y.reshape(*out.shape, *tile)
