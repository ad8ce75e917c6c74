"""Operations that treat all entries along the grid axis alike, and so add nothing to the margins.

For each, a table says where a dimension of one operand is in the other operands and in the results.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.core import ELEMENTWISE, broadcast_wide, draws_by_batch, is_narrow, rebind
from functad.tiling.cutting._cutter import Cutter
from functad.tiling.cutting._values import (
    Cut,
    Value,
    Whole,
    not_understood,
    runs_over_axis,
    shape_of,
    where,
    with_size,
)

Eqn = core.JaxprEqn


class Passage(NamedTuple):
    """Where the axis is in each operand (`None`: nowhere), and where it is in all results."""

    operands: Sequence[int | None]
    result: int


def first_cut(inputs: Sequence[Value]) -> tuple[int, Cut]:
    return next((n, x) for n, x in enumerate(inputs) if isinstance(x, Cut))


def lined_up(
    cutter: Cutter, eqn: Eqn, inputs: Sequence[Value], dims: Sequence[int | None], like: Cut
) -> tuple[list[Any], Cut]:
    """The operands' arrays, each cut as `like` at its entry of `dims`, and their joint margins."""
    arrays, cuts = [], []
    for x, dim in zip(inputs, dims, strict=True):
        if dim is not None:
            cuts.append(cutter.part(x, like.place._replace(dim=dim), eqn))
            arrays.append(cuts[-1].array)
        elif isinstance(x, Cut):
            raise runs_over_axis(eqn)
        else:
            arrays.append(cutter.anywhere(x, where(eqn)))
    rule = next((x.rule for x in cuts if x.rule), None)
    low, high = max(x.low for x in cuts), max(x.high for x in cuts)
    return arrays, Cut(like.array, like.place, low, high, rule=rule)


def with_params(eqn: Eqn, **changes: Any) -> Eqn:
    return eqn.replace(params=eqn.params | changes)


def pass_through(cutter: Cutter, eqn: Eqn, inputs: list[Value], passage: Passage) -> list[Value]:
    arrays, joint = lined_up(cutter, eqn, inputs, passage.operands, first_cut(inputs)[1])
    if eqn.primitive.name in ELEMENTWISE:  # Going back, a broadcast is a sum over the patch.
        shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
        arrays = [
            broadcast_wide(array, shape) if x.moving and is_narrow(array) else array
            for x, array in zip(inputs, arrays, strict=True)
        ]
    # The parameters that spell out a shape.
    for name, dim in (("shape", passage.result), ("slice_sizes", passage.operands[0])):
        spelt = name in eqn.params and eqn.primitive.name in _SHAPED and dim is not None
        if spelt and eqn.params[name][dim] > 1:
            size = cutter.length(joint.place) * joint.place.outer
            eqn = with_params(eqn, **{name: with_size(eqn.params[name], dim, size)})  # type: ignore
    place = joint.place._replace(dim=passage.result)
    return [joint.but(array=x, place=place) for x in rebind(eqn, arrays)]


_SHAPED = ("broadcast_in_dim", "gather")


def rule(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    n, x = first_cut(inputs)
    name = eqn.primitive.name
    if name not in PASSAGES or draws_by_batch(eqn):
        raise not_understood(eqn)
    if (passage := PASSAGES[name](eqn, n, x.dim)) is not None:
        return pass_through(cutter, eqn, inputs, passage)
    if name not in _REDUCTIONS or len(inputs) > 1:
        raise runs_over_axis(eqn)
    # Harmless if only a check reads it, as that of a loop's bits does.
    return [Whole(y, fault=runs_over_axis(eqn)) for y in rebind(eqn, [x.array])]


def unsure_after(eqn: Eqn, inputs: Sequence[Value], result: Cut) -> Cut:
    """The result of an elementwise operation, unsure where an operand that it uses is.

    An index outside the grid is often looked up all the same, and then dropped by `jnp.where`.
    """
    flags = [getattr(x, "unsure", None) for x in inputs]
    flags = [jnp.broadcast_to(False if x is None else x, result.array.shape) for x in flags]
    if eqn.primitive.name == "select_n":
        which = jnp.broadcast_to(inputs[0].array, result.array.shape)
        flags = [flags[0], lax.select_n(which, *flags[1:])]
    unsure = flags[0]
    for flag in flags[1:]:
        unsure |= flag
    return result.but(unsure=unsure)


def _broadcasting(eqn: Eqn, n: int, dim: int) -> Passage:
    """An operand may be a scalar, or have length 1 in the axis."""
    size = shape_of(eqn.invars[n])[dim]
    shapes = map(shape_of, eqn.invars)
    return Passage([dim if shape[dim : dim + 1] == (size,) else None for shape in shapes], dim)


def _unless(busy: Callable[[Eqn], Sequence[int]]) -> Callable[..., Passage | None]:
    """For an operation that works along the `busy` dimensions, and keeps the others in place."""

    def passage(eqn: Eqn, n: int, dim: int) -> Passage | None:
        return None if dim in busy(eqn) else _broadcasting(eqn, n, dim)

    return passage


def _removing(key: str) -> Callable[..., Passage | None]:
    """For an operation that removes the dimensions in this parameter."""

    def passage(eqn: Eqn, n: int, dim: int) -> Passage | None:
        gone = eqn.params[key] if isinstance(eqn.params[key], Sequence) else [eqn.params[key]]
        kept = dim - sum(other < dim for other in gone)
        return None if dim in gone else _broadcasting(eqn, n, dim)._replace(result=kept)

    return passage


def _last(count: Callable[[Eqn], int]) -> Callable[..., Passage | None]:
    """For an operation on the last few dimensions of its first operand."""

    def busy(eqn: Eqn) -> range:
        rank = len(shape_of(eqn.invars[0]))
        return range(rank - count(eqn), rank + 1)

    return _unless(busy)


def _stack(eqn: Eqn, n: int, dim: int) -> Passage:
    return Passage([dim] * len(eqn.invars), dim + (eqn.params["axis"] <= dim))


def _tile(eqn: Eqn, n: int, dim: int) -> Passage | None:
    return Passage([dim], dim) if eqn.params["reps"][dim] == 1 else None


def _bitcast(eqn: Eqn, n: int, dim: int) -> Passage | None:
    return Passage([dim], dim) if dim < len(shape_of(eqn.outvars[0])) else None


def dot_passage(eqn: Eqn, n: int, dim: int) -> Passage | None:
    summed, batch = eqn.params["dimension_numbers"]
    if dim in summed[n]:
        return None
    if dim in batch[n]:
        k = list(batch[n]).index(dim)
        return Passage([batch[0][k], batch[1][k]], k)
    free = [
        (side, d)
        for side in (0, 1)
        for d in range(len(shape_of(eqn.invars[side])))
        if d not in (*summed[side], *batch[side])
    ]
    return Passage([None, dim] if n else [dim, None], len(batch[0]) + free.index((n, dim)))


def _names(text: str) -> list[str]:
    return text.split()


_ALIKE = _names("""
    stage sharding_constraint reshard threefry2x32 random_seed random_fold_in random_gamma
    random_split random_bits random_unwrap random_clone
""")
_REDUCTIONS = _names("""
    reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin
""")
_RUNNING = _names("cumsum cumprod cummax cummin cumlogsumexp")
_ON_MATRICES = _names("""
    cholesky eig eigh geqrf hessenberg householder_product lu qr schur svd triangular_solve
    tridiagonal
""")

PASSAGES: dict[str, Callable[[Eqn, int, int], Passage | None]] = {
    **dict.fromkeys([*ELEMENTWISE, *_ALIKE], _broadcasting),
    **dict.fromkeys(_REDUCTIONS, _removing("axes")),
    **dict.fromkeys(_RUNNING, _unless(lambda eqn: [eqn.params["axis"]])),
    **dict.fromkeys(_ON_MATRICES, _last(lambda eqn: 2)),
    **dict.fromkeys(
        ["lu_pivots_to_permutation", "tridiagonal_solve", "random_wrap"], _last(lambda eqn: 1)
    ),
    "fft": _last(lambda eqn: len(eqn.params["fft_lengths"])),
    "sort": _unless(lambda eqn: [eqn.params["dimension"]]),
    "top_k": _unless(lambda eqn: [eqn.params.get("axis", len(shape_of(eqn.invars[0])) - 1)]),
    "reduce": _removing("dimensions"),
    "squeeze": _removing("dimensions"),
    "unstack": _removing("axis"),
    "stack": _stack,
    "tile": _tile,
    "bitcast_convert_type": _bitcast,
    "transpose": lambda eqn, n, dim: Passage([dim], list(eqn.params["permutation"]).index(dim)),
    "broadcast_in_dim": lambda eqn, n, dim: Passage([dim], eqn.params["broadcast_dimensions"][dim]),
    "dot_general": dot_passage,
}
"""Each gives the passage of operand `n`'s dimension `dim`, or `None` if it works along that."""
