"""Operations that move entries along the grid axis by fixed amounts.

Convolutions, pooling, pads and slices are all one thing: spread the entries out, pad them, and
slide a window over the result in strides. `slide` gives the margins after that.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from functad.core import rebind
from functad.kernels import Pass
from functad.tiling.cutting._cutter import Cutter, Rule
from functad.tiling.cutting._passing import (
    Passage,
    first_cut,
    lined_up,
    pass_through,
    with_params,
)
from functad.tiling.cutting._values import (
    Cut,
    NotLocal,
    Value,
    Whole,
    not_understood,
    runs_over_axis,
    shape_of,
    where,
    with_size,
    wrong_border,
)

Eqn = core.JaxprEqn


class Slide(NamedTuple):
    """Result `i` reads `span` entries from `i * stride`, in the dilated and padded operand."""

    before: int = 0  # The padding before the first entry. Negative for a slice.
    span: int = 1
    stride: int = 1
    dilation: int = 1


def moved(
    cutter: Cutter, eqn: Eqn, x: Cut, length: int, low: int, high: int, ratio: Fraction | int = 1
) -> Cut:
    """A result with `length` entries along the axis, each made from other entries of `x`."""
    if x.place.outer > 1:
        raise not_understood(eqn, "moves entries of an axis that a reshape merged with another")
    if x.rule:
        raise NotLocal(
            f"the derivative rule of {x.rule} is not linear in its cotangent, and {where(eqn)} "
            "after it shares that cotangent out among the tiles. Apply the rule last, or clip in "
            "the optimiser instead",
            certain=True,
        )
    place = cutter.admit(x.place._replace(length=length, scale=x.place.scale * ratio))
    return Cut(x.array, place, max(low, 0), max(high, 0))


def slide(cutter: Cutter, eqn: Eqn, x: Cut, how: Slide, length: int) -> Cut:
    before, span, stride, dilation = how
    if how == Slide() and length == x.place.length * x.place.outer:
        return x.but(source=None)
    # The gaps that dilation makes hold the same as padding does, so they are right too.
    first = before - (dilation - 1)
    last = before + x.place.length * dilation - 1
    if cutter.setting.periodic and (first > 0 or (length - 1) * stride + span - 1 > last):
        raise wrong_border(eqn)
    low = math.ceil(Fraction(first + x.low * dilation, stride))
    high = length - 1 - (last - x.high * dilation - span + 1) // stride
    return moved(cutter, eqn, x, length, low, high, Fraction(dilation, stride))


def _at(x: Cut, dim: int, array: Array) -> Cut:
    return x.but(array=array, place=x.place._replace(dim=dim))


def _conv(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    n, x = first_cut(inputs)
    params, numbers = eqn.params, eqn.params["dimension_numbers"]
    role = numbers.lhs_spec.index(x.dim) if n == 0 else 1  # Batch, features, then space.
    if role == 1 or (role == 0 and params["batch_group_count"] != 1):
        raise runs_over_axis(eqn)
    dim = numbers.out_spec[role]
    if role == 0:
        return pass_through(cutter, eqn, inputs, Passage([x.dim, None], dim))
    k = role - 2
    span = (shape_of(eqn.invars[1])[numbers.rhs_spec[role]] - 1) * params["rhs_dilation"][k] + 1
    how = Slide(
        params["padding"][k][0], span, params["window_strides"][k], params["lhs_dilation"][k]
    )
    arrays, _ = lined_up(cutter, eqn, inputs, [x.dim, None], x)
    result = slide(cutter, eqn, x, how, shape_of(eqn.outvars[0])[dim])
    return [_at(result, dim, rebind(eqn, arrays)[0])]


def _pool(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    _, x = first_cut(inputs)
    params, d = eqn.params, x.dim
    span = (params["window_dimensions"][d] - 1) * params["window_dilation"][d] + 1
    how = Slide(
        params["padding"][d][0], span, params["window_strides"][d], params["base_dilation"][d]
    )
    dims = [d if shape_of(atom) else None for atom in eqn.invars]
    arrays, joint = lined_up(cutter, eqn, inputs, dims, x)
    result = slide(cutter, eqn, joint, how, shape_of(eqn.outvars[0])[d])
    return [result.but(array=y) for y in rebind(eqn, arrays)]


def _pad(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    _, x = first_cut(inputs)
    before, _, between = eqn.params["padding_config"][x.dim]
    arrays, _ = lined_up(cutter, eqn, inputs, [x.dim, None], x)
    how = Slide(before, dilation=between + 1)
    result = slide(cutter, eqn, x, how, shape_of(eqn.outvars[0])[x.dim])
    return [result.but(array=rebind(eqn, arrays)[0])]


def _slice(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    _, x = first_cut(inputs)
    params, d = eqn.params, x.dim
    start, limit = params["start_indices"][d], params["limit_indices"][d]
    stride = params["strides"][d] if params["strides"] else 1
    base, first = x.source or (x, 0)
    source = (base, first + start) if stride == 1 and _only_along(eqn, d) else None

    def sliced(start: int, limit: int) -> Array:
        starts = with_size(params["start_indices"], d, start)
        limits = with_size(params["limit_indices"], d, limit)
        return rebind(with_params(eqn, start_indices=starts, limit_indices=limits), [x.array])[0]

    lost = cutter.lost(x.place) * x.place.outer
    if cutter.is_most(x, limit - start) or limit - start == x.place.length * x.place.outer:
        result = slide(cutter, eqn, x, Slide(-start, 1, stride), shape_of(eqn.outvars[0])[d])
        return [result.but(array=sliced(start, limit - lost), source=source)]
    # A few entries at a fixed position, such as those that `jnp.pad` repeats. They are counted from
    # the nearer end, and a patch that touches that end must hold them clear of its other margin.
    moved(cutter, eqn, x, x.place.length, 0, 0)
    if from_low := start + limit <= x.place.length:
        cutter.admit(x.place, limit + x.high)
    else:
        cutter.admit(x.place, x.place.length - start + x.low)
    array = sliced(start, limit) if from_low else sliced(start - lost, limit - lost)
    return [Whole(array, end=end_of(x, from_low), source=source)]


def _only_along(eqn: Eqn, dim: int) -> bool:
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    return with_size(before, dim, 0) == with_size(after, dim, 0)


def end_of(x: Cut, low: bool) -> int:
    """The end of the volume at which the first entries of `x` are, or else its last."""
    return -1 if low != x.place.flipped else 1


def _split(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    _, x = first_cut(inputs)
    if eqn.params["axis"] != x.dim:
        return pass_through(cutter, eqn, inputs, Passage([x.dim], x.dim))
    bounds = list(itertools.pairwise([0, *itertools.accumulate(eqn.params["sizes"])]))
    return cutter.run_function(lambda a: [lax.slice_in_dim(a, *b, axis=x.dim) for b in bounds], [x])


def _concatenate(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """Along the axis, one operand must be the bulk of the result. The others are its borders."""
    n, x = first_cut(inputs)
    if eqn.params["dimension"] != x.dim:
        return pass_through(cutter, eqn, inputs, Passage([x.dim] * len(inputs), x.dim))
    if sum(isinstance(piece, Cut) for piece in inputs) > 1:
        fault = not_understood(eqn, "joins two arrays of the grid's size along it")
        if inputs != [x, x]:
            raise fault
        aval: Any = eqn.outvars[0].aval
        return [Whole(jnp.zeros(aval.shape, aval.dtype), fault=fault, doubled=x)]
    lengths = [shape_of(atom)[x.dim] for atom in eqn.invars]
    for k, piece in enumerate(inputs):
        if isinstance(piece, Cut) or not lengths[k]:
            continue
        if piece.fault:
            raise piece.fault
        if cutter.setting.periodic:
            fits = _continues(cutter, x, piece, sum(lengths[:k]) - sum(lengths[:n]))
        else:
            fits = piece.end in (0, end_of(x, k < n))
        if not fits:
            raise wrong_border(eqn)
    low, high = x.low + sum(lengths[:n]), x.high + sum(lengths[n + 1 :])
    result = moved(cutter, eqn, x, sum(lengths), low, high)
    return [result.but(array=rebind(eqn, [piece.array for piece in inputs])[0])]


def _continues(cutter: Cutter, x: Cut, piece: Whole, distance: int) -> bool:
    """Whether `piece` holds what lies `distance` entries from the start of `x`, round the axis."""
    base, first = x.source or (x, 0)
    if piece.source is None or piece.source[0] is not base:
        return False
    return (piece.source[1] - first - distance) % cutter.period(x.place) == 0


def _reverse(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    _, x = first_cut(inputs)
    result = x.but(array=rebind(eqn, [x.array])[0], source=None)
    if x.dim not in eqn.params["dimensions"]:
        return [result]
    return [result.but(place=x.place._replace(flipped=not x.place.flipped), low=x.high, high=x.low)]


def _reshape(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """The axis takes in the dimensions that are merged after it, and gives up those split off."""
    _, x = first_cut(inputs)
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if (order := eqn.params["dimensions"]) is not None:
        return cutter.run_function(lambda a: a.transpose(order).reshape(new), [x])
    runs = math.prod(old[: x.dim]) * x.place.outer
    dim = next((d for d in range(len(new)) if math.prod(new[: d + 1]) > runs), None)
    if dim is None or runs % math.prod(new[:dim]) or math.prod(new[: dim + 1]) % runs:
        raise not_understood(eqn, "mixes the entries of this axis with those of another")
    outer = runs // math.prod(new[:dim])
    ratio = Fraction(new[dim] // outer, x.place.length)
    place = x.place._replace(
        dim=dim, length=new[dim] // outer, scale=x.place.scale * ratio, outer=outer
    )
    sizes = with_size(new, dim, cutter.length(cutter.admit(place)) * outer)
    (array,) = rebind(with_params(eqn, new_sizes=sizes), [x.array])
    return [Cut(array, place, math.ceil(x.low * ratio), math.ceil(x.high * ratio), rule=x.rule)]


def _stencil(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    n, x = first_cut(inputs)
    spec: Pass = eqn.params["spec"]
    if x.dim >= len(spec.operand_axes(n)):  # Channels, or a shared array: each cell sees it all.
        raise runs_over_axis(eqn)
    axis = spec.operand_axes(n)[x.dim]

    def find(axes: Sequence[str]) -> int | None:
        return axes.index(axis) if axis in axes else None

    dims = [find(spec.operand_axes(k)) for k in range(len(inputs))]
    arrays, joint = lined_up(cutter, eqn, inputs, dims, x)
    if radius := dict(zip(spec.grid_axes, spec.cell.radius, strict=True)).get(axis, 0):
        along = spec.grid_axes.index(axis)
        wraps = {
            field.sides[along][0] == "wrap" for field in spec.cell.fields if field.along is None
        }
        periodic = cutter.setting.periodic
        if wraps != {periodic} or (periodic and x.place.length != cutter.period(x.place)):
            raise wrong_border(eqn)
        cutter.admit(x.place, radius + 1)
        # Going back, a cell gets gradient from each neighbour, which looks as far again.
        reach = radius * (2 if spec.backward else 1)
        cutter.needs.loose |= spec.backward
        joint = moved(cutter, eqn, joint, x.place.length, joint.low + reach, joint.high + reach)
    pairs = zip(rebind(eqn, arrays), map(find, spec.result_axes()), strict=True)
    return [
        Whole(y, fault=runs_over_axis(eqn)) if dim is None else _at(joint, dim, y)
        for y, dim in pairs
    ]


_POOLS = [
    "reduce_window",
    "select_and_gather_add",
    *(f"reduce_window_{x}" for x in ("sum", "max", "min")),
]

RULES: dict[str, Rule] = {
    "conv_general_dilated": _conv,
    **dict.fromkeys(_POOLS, _pool),
    "pad": _pad,
    "slice": _slice,
    "split": _split,
    "concatenate": _concatenate,
    "rev": _reverse,
    "reshape": _reshape,
    "stencil": _stencil,
    "stencil_vjp": _stencil,
}
