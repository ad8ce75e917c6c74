"""Reading and writing along the grid axis by index.

Indices are computed as for the whole volume, and the patch's offset is taken off last. What
remains is to know how far an index strays from its own cell. For constant indices (a resize) that
is computed. For others (a warp) it is what the given halo allows, and is checked at run time.
"""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from functad.core import Composite, rebind, report_if, widen
from functad.tiling.cutting import _passing
from functad.tiling.cutting._cutter import Cutter, Rule
from functad.tiling.cutting._passing import Passage, first_cut, lined_up, pass_through, with_params
from functad.tiling.cutting._sliding import end_of, moved
from functad.tiling.cutting._values import (
    Cut,
    NotLocal,
    Place,
    Value,
    Whole,
    nearest_ratio,
    not_understood,
    runs_over_axis,
    shape_of,
    where,
    with_size,
    wrong_border,
)

Eqn = core.JaxprEqn
Mode = lax.GatherScatterMode


class _Band(NamedTuple):
    """Entry `i` of the indices points between `floor(i * ratio) + least` and `... + most`."""

    ratio: Fraction
    least: int
    most: int
    checked: bool


def _reach(cutter: Cutter, eqn: Eqn, place: Place) -> int:
    """How many entries a computed index may stray."""
    if cutter.setting.reach is None:
        raise NotLocal(
            f"{where(eqn)} goes by indices that are known only at run time, so its halo cannot be "
            "worked out. Pass halo=, the farthest that a result's cell looks along each axis; the "
            "indices are then checked against it"
        )
    cutter.needs.lookup = cutter.needs.lookup or where(eqn)
    return math.floor(cutter.setting.reach * place.scale)


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    value: np.ndarray


_was_constant_p = Composite("functad_was_constant")
"""The identity, on constant indices that the cut along one axis has made depend on the patch.

It holds their old value, from which the cuts along the other axes work out their own halos.
"""
_was_constant_p.def_expand(lambda indices, was: [indices])
_was_constant_p.def_abstract_eval(lambda indices, was: [indices])


def _known(indices: Value, column: int | None = None) -> np.ndarray | None:
    """The value of constant indices, or of one of their columns."""
    if isinstance(indices, Cut):
        return None
    if indices.maker and indices.maker.eqn.primitive is _was_constant_p:
        value = indices.maker.eqn.params["was"].value
    elif (value := indices.constant) is None:
        return None
    value = np.asarray(value).astype(np.int64)
    return value if column is None else value[..., column]


def _set_column(indices: Array, column: int, values: Array, was: np.ndarray | None = None) -> Array:
    pieces = [indices[..., :column], values[..., None], indices[..., column + 1 :]]
    dtype = jnp.promote_types(indices.dtype, "int32")
    new = jnp.concatenate([x.astype(dtype) for x in pieces if x.shape[-1]], -1)
    return new if was is None else _was_constant_p.bind(new, was=_Constant(was))[0]


def _clamped(index: Array, last: int) -> tuple[Array, Array]:
    """An index of any integer type moved into `[0, last]`, and whether it was there."""
    clamped = jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max))
    return clamped.astype("int32"), clamped == index


def _band(cutter: Cutter, eqn: Eqn, known: Any, at: Place, target: Place, last: int) -> _Band:
    """How far indices that lie at `at` stray in the array that lies at `target`."""
    if at.outer > 1 or target.outer > 1 or at.flipped != target.flipped:
        raise not_understood(eqn, "has indices that were flattened or flipped")
    ratio = target.scale / at.scale
    if known is None:
        middle = (last + 1 - at.length) // 2 if ratio == 1 else 0  # The target may be padded.
        reach = _reach(cutter, eqn, target)
        return _Band(ratio, middle - reach, middle + reach + math.ceil(ratio) - 1, True)
    own = np.arange(at.length) * ratio.numerator // ratio.denominator
    distances = np.moveaxis(np.clip(known, 0, last), at.dim, -1) - own
    if cutter.setting.periodic:
        period = cutter.period(target)
        distances = (distances + period // 2) % period - period // 2
    return _Band(ratio, int(distances.min()), int(distances.max()), False)


def _localise(
    cutter: Cutter, index: Array, dim: int, band: _Band, target: Place
) -> tuple[Array, Array]:
    """Indices into the patch from those into the whole array, and which are outside the band."""
    own = lax.broadcasted_iota("int32", index.shape, dim)
    least = own * band.ratio.numerator // band.ratio.denominator + band.least
    beyond = index - cutter.offset(target) - least
    if cutter.setting.periodic:
        beyond %= cutter.period(target)
    return least + beyond, (beyond < 0) | (beyond > band.most - band.least)


def _index_dim(shape: Sequence[int], indexed: Sequence[int], dim: int, at: Sequence[int]) -> int:
    """A guess at the dimension of full-size indices that runs along the operand's `dim`.

    `at` says where each dimension lies in the result. A wrong guess strays far, and is refused.
    """
    long = [d for d, size in enumerate(shape[:-1]) if size > 1]
    if len(long) == len(indexed):
        return long[sorted(indexed).index(dim)]
    return next((d for d in long if at[d] == dim), long[0] if long else -1)


# Reading.


def _gather(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    operand, indices = inputs
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    batch = [d for d in range(len(shape_of(eqn.outvars[0]))) if d not in numbers.offset_dims]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    if isinstance(operand, Whole):
        if operand.doubled:
            return _roll(cutter, eqn, inputs)
        dim = first_cut(inputs)[1].dim  # A table that each cell looks up.
        if dim == len(batch):
            raise runs_over_axis(eqn)
        return pass_through(cutter, eqn, inputs, Passage([paired.get(dim), dim], batch[dim]))
    d = operand.dim
    if d in numbers.operand_batching_dims:
        dim = next(k for k, other in paired.items() if other == d)
        return pass_through(cutter, eqn, inputs, Passage([d, dim], batch[dim]))
    if d not in numbers.collapsed_slice_dims and _is_long(cutter, operand, sizes[d]):
        gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return [_long_slice(cutter, eqn, inputs, numbers.offset_dims[d - sum(k < d for k in gone)])]
    if d not in numbers.start_index_map:
        raise not_understood(eqn, "reads cells at a fixed position")
    return [_lookup(cutter, eqn, operand, indices, batch)]


def _is_long(cutter: Cutter, x: Cut, size: int) -> bool:
    return size == x.place.length * x.place.outer or cutter.is_most(x, size)


def _long_slice(cutter: Cutter, eqn: Eqn, inputs: list[Value], dim: int) -> Cut:
    """A slice of most of the axis. Wherever it starts, it can start there in the patch too."""
    _, x = first_cut(inputs)
    arrays, result = lined_up(cutter, eqn, inputs, [x.dim] + [None] * (len(inputs) - 1), x)
    size = eqn.params["slice_sizes"][x.dim]
    if size != x.place.length * x.place.outer:
        result = moved(cutter, eqn, x, size, x.low, x.high)
        cutter.needs.loose = True
    sizes = with_size(eqn.params["slice_sizes"], x.dim, size - cutter.lost(x.place) * x.place.outer)
    (array,) = rebind(with_params(eqn, slice_sizes=sizes), arrays)
    return result.but(array=array, place=result.place._replace(dim=dim))


def _lookup(cutter: Cutter, eqn: Eqn, x: Cut, indices: Value, batch: list[int]) -> Cut:
    """Each entry of the result reads `x` near its own position."""
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    column = list(numbers.start_index_map).index(x.dim)
    size = eqn.params["slice_sizes"][x.dim]
    last = x.place.length - size
    known, was = _known(indices, column), _known(indices)
    if isinstance(indices, Whole):
        shape = shape_of(eqn.invars[1])
        dim = _index_dim(shape, numbers.start_index_map, x.dim, batch)
        if dim < 0 or nearest_ratio(shape[dim], x.place.length) < Fraction(1, 64):
            raise not_understood(eqn, "reads cells at a fixed position")
        scale = x.place.scale * nearest_ratio(shape[dim], x.place.length)
        indices = cutter.part(indices, Place(dim, shape[dim], scale, 1, x.place.flipped), eqn)
    if indices.dim in (*numbers.start_indices_batching_dims, len(batch)):
        raise runs_over_axis(eqn)
    band = _band(cutter, eqn, known, indices.place, x.place, last)
    index, inside = _clamped(indices.array[..., column], last)
    local, strays = _localise(cutter, index, indices.dim, band, x.place)
    local = jnp.clip(local, 0, last - cutter.lost(x.place))
    plain = with_params(eqn, indices_are_sorted=False, unique_indices=False)
    (array,) = rebind(plain, [x.array, _set_column(indices.array, column, local, was)])

    # What JAX does with an index outside the array, it must do with one outside the volume.
    inside = lax.broadcast_in_dim(inside, array.shape, batch)
    unsure = lax.broadcast_in_dim(strays, array.shape, batch)
    if mode == Mode.FILL_OR_DROP:
        array = jnp.where(inside, array, jnp.asarray(eqn.params["fill_value"], array.dtype))
        unsure &= inside
    elif mode == Mode.PROMISE_IN_BOUNDS:  # It is clamped going forward, and dropped going back.
        array = jnp.where(inside, array, lax.stop_gradient(array))

    length = indices.place.length
    low = math.ceil((x.low - band.least) / band.ratio)
    high = length - math.ceil((last + 1 - x.high - band.most) / band.ratio)
    cutter.admit(x.place, size)
    result = moved(
        cutter, eqn, x, length, max(low, indices.low), max(high, indices.high), 1 / band.ratio
    )
    place = result.place._replace(dim=batch[indices.dim])
    return result.but(array=array, place=place, unsure=unsure if band.checked else None)


def _dynamic_slice(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    x, *starts = inputs
    if isinstance(x, Whole):
        return _roll(cutter, eqn, inputs)
    sizes, d = eqn.params["slice_sizes"], x.dim
    known = None if sizes[d] == shape_of(eqn.invars[0])[d] else _known(starts[d])
    if known is not None:
        start = int(np.clip(known, 0, shape_of(eqn.invars[0])[d] - sizes[d]))

        def by_slice(array: Array, *starts: Array) -> Array:
            part = lax.slice_in_dim(array, start, start + sizes[d], axis=d)
            return rebind(eqn, [part, *with_size(starts, d, jnp.zeros_like(starts[d]))])[0]  # type: ignore

        return cutter.run_function(by_slice, inputs)
    if not _is_long(cutter, x, sizes[d]):
        raise not_understood(eqn, "reads a few cells at a position that is known only at run time")
    return [_long_slice(cutter, eqn, inputs, d)]


def _roll(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """A slice of an array laid twice end to end is a roll. Pad the array by the halo instead."""
    doubled, *starts = inputs
    assert isinstance(doubled, Whole) and doubled.doubled is not None and doubled.fault is not None
    x = doubled.doubled
    length = x.place.length
    is_gather = eqn.primitive.name == "gather"
    indexed = list(eqn.params["dimension_numbers"].start_index_map) if is_gather else []
    if eqn.params["slice_sizes"][x.dim] != length or (is_gather and x.dim not in indexed):
        raise doubled.fault
    reach = min(_reach(cutter, eqn, x.place), (length - 1) // 2)

    def padded(array: Array, *starts: Array) -> Array:
        start = starts[0][..., indexed.index(x.dim)] if is_gather else starts[x.dim]
        start = ((jnp.clip(start, 0, length) + reach) % length).astype(start.dtype)
        report_if(start > 2 * reach, cutter.too_far())
        if is_gather:
            starts = (_set_column(starts[0], indexed.index(x.dim), start),)
        else:
            starts = with_size(starts, x.dim, start)  # type: ignore
        widths = with_size([(0, 0)] * array.ndim, x.dim, (reach, reach))  # type: ignore
        return rebind(eqn, [jnp.pad(array, widths, "wrap"), *starts])[0]

    return cutter.run_function(padded, [x, *starts])


def _dot(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """A product with a constant band matrix, as in a linear resize, is a weighted lookup."""
    n, x = first_cut(inputs)
    summed, batch = eqn.params["dimension_numbers"]
    other = inputs[1 - n]
    plain = list(summed[n]) == [x.dim] and not batch[0] and len(shape_of(eqn.invars[1 - n])) == 2
    if not plain or not isinstance(other, Whole) or other.constant is None:
        return _passing.rule(cutter, eqn, inputs)
    matrix = np.moveaxis(np.asarray(other.constant), summed[1 - n][0], 1)
    rows, columns = matrix.shape
    used = matrix != 0
    first = np.where(used.any(1), used.argmax(1), np.arange(rows) * columns // rows)
    width = int(np.where(used.any(1), columns - used[:, ::-1].argmax(1) - first, 1).max())
    if 2 * width > columns:
        raise runs_over_axis(eqn)
    indices = first[:, None] + np.arange(width)
    weights = np.take_along_axis(matrix, np.minimum(indices, columns - 1), 1) * (indices < columns)
    aval: Any = eqn.outvars[0].aval

    def weighted(array: Array) -> Array:
        near = jnp.take(array, indices.astype("int32"), x.dim, mode="clip")
        spread = lax.broadcast_in_dim(weights.astype(matrix.dtype), near.shape, (x.dim, x.dim + 1))
        total = jnp.sum(widen(near) * widen(spread), x.dim + 1).astype(aval.dtype)
        return jnp.moveaxis(total, x.dim, -1 if n == 0 else 0)

    return cutter.run_function(weighted, [x])


# Writing.


class _Write(NamedTuple):
    """A scatter or a `dynamic_update_slice`, seen along the operand's dimension `dim`."""

    eqn: Eqn
    dim: int
    update_dim: int | None  # Where that dimension is in the updates, if they have it.
    start: int  # Which input holds the start along it,
    column: int | None  # and in which column, for a scatter. -1 if it always starts at 0.
    updates: int
    was: np.ndarray | None = None  # A scatter's indices, if they are constant.

    @property
    def size(self) -> int:
        return (
            1
            if self.update_dim is None
            else shape_of(self.eqn.invars[self.updates])[self.update_dim]
        )

    @property
    def last(self) -> int:
        return shape_of(self.eqn.invars[0])[self.dim] - self.size

    def known(self, inputs: Sequence[Value]) -> np.ndarray | None:
        found = np.zeros(1, int) if self.column == -1 else _known(inputs[self.start], self.column)
        return None if found is None or not found.size else np.clip(found, 0, self.last)

    def start_in_whole(self, arrays: Sequence[Array]) -> tuple[Array, Any]:
        """The start in the whole array, and whether the write happens."""
        start = jnp.asarray(arrays[self.start])
        index, inside = _clamped(
            start if self.column is None else start[..., self.column], self.last
        )
        return index, inside if self.eqn.params.get("mode", Mode.CLIP) != Mode.CLIP else True

    def at(self, arrays: list[Array], local: Array, happens: Any) -> Array:
        """Write at these starts in the patch. What falls outside it lands in padding."""
        eqn, size, length = self.eqn, self.size, arrays[0].shape[self.dim]
        start = jnp.where(happens, jnp.clip(local + size, 0, length + size), 0)
        arrays = list(arrays)
        if self.column is None:
            arrays[2:] = [jnp.asarray(x, "int32") for x in arrays[2:]]
            arrays[self.start] = start
        else:
            eqn = with_params(eqn, indices_are_sorted=False, unique_indices=False)
            arrays[self.start] = _set_column(arrays[self.start], self.column, start, self.was)
        widths = with_size([(0, 0)] * arrays[0].ndim, self.dim, (size, size))  # type: ignore
        (padded,) = rebind(eqn, [jnp.pad(arrays[0], widths), *arrays[1:]])
        return lax.slice_in_dim(padded, size, size + length, axis=self.dim)


def _update_slice(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    dim = first_cut(inputs)[1].dim
    return [_write(cutter, _Write(eqn, dim, dim, 2 + dim, None, 1), inputs)]


def _scatter(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    operand, indices, updates = inputs
    numbers = eqn.params["dimension_numbers"]
    indexed = list(numbers.scatter_dims_to_operand_dims)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [d for d in range(len(shape_of(eqn.invars[0]))) if d not in gone]
    windows = dict(zip(kept, numbers.update_window_dims, strict=True))
    batch = [d for d in range(len(shape_of(eqn.invars[2]))) if d not in windows.values()]
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )

    # The dimension of the indices that lies along the axis, if one does.
    listed = indices.dim if isinstance(indices, Cut) else None
    if isinstance(updates, Cut) and updates.dim in batch:
        listed = batch.index(updates.dim)
    if listed == len(batch):
        raise runs_over_axis(eqn)
    if isinstance(operand, Cut):
        dim = operand.dim
    elif listed is None:
        dim = next(d for d, other in windows.items() if other == first_cut(inputs)[1].dim)
    elif listed in paired:
        dim = paired[listed]
    else:
        shape = shape_of(eqn.invars[1])
        dim = next((d for d in indexed if _index_dim(shape, indexed, d, batch) == listed), -1)
    if dim in paired.values():
        k = next(k for k, other in paired.items() if other == dim)
        return pass_through(cutter, eqn, inputs, Passage([dim, k, batch[k]], dim))
    column = indexed.index(dim) if dim in indexed else -1
    write = _Write(eqn, dim, windows.get(dim), 1, column, 2, _known(indices))
    if listed is None:
        return [_write(cutter, write, inputs)]
    if column < 0 or listed in paired:
        raise runs_over_axis(eqn)
    return [_splat(cutter, write, inputs, listed, batch[listed])]


def _write(cutter: Cutter, write: _Write, inputs: list[Value]) -> Cut:
    eqn, (n, x) = write.eqn, first_cut(inputs)
    if write.update_dim is not None and (n or write.last == 0 or cutter.is_most(x, write.size)):
        return _long_write(cutter, write, inputs)
    # A few entries at a fixed position, which land in whichever patches hold that position.
    if write.column == -1 or any(isinstance(other, Cut) for other in inputs[1:]):
        raise not_understood(eqn, "writes cells at a fixed position")
    updates, known = inputs[write.updates], write.known(inputs)
    assert isinstance(updates, Whole)
    low, high = x.low, x.high
    if updates.end and known is not None and not updates.fault:
        if cutter.setting.periodic:
            raise wrong_border(eqn)
        # They were read near one end, so only a patch at that end writes the right values.
        if updates.end == end_of(x, True):
            low = max(low, int(known.max()) + write.size)
        else:
            high = max(high, x.place.length - int(known.min()))
        inputs = [Whole(updates.array) if other is updates else other for other in inputs]
    arrays, _ = lined_up(cutter, eqn, inputs, [x.dim] + [None] * (len(inputs) - 1), x)
    index, happens = write.start_in_whole(arrays)
    local = index - cutter.offset(x.place)
    if cutter.setting.periodic:
        if x.place.length > cutter.period(x.place):
            raise wrong_border(eqn)
        local = (local + write.size) % cutter.period(x.place) - write.size
        high = max(
            high, write.size - 1
        )  # A block may reach both ends of the patch, but lands once.
    result = moved(cutter, eqn, x.but(rule=None), x.place.length, low, high)
    return result.but(array=write.at(arrays, local, happens), rule=x.rule)


def _long_write(cutter: Cutter, write: _Write, inputs: list[Value]) -> Cut:
    """A write over most of the axis, as in `x.at[1:-1].set(y)`. It starts alike in the patch."""
    eqn, (_, x) = write.eqn, first_cut(inputs)
    dims: list[int | None] = [None] * len(inputs)
    dims[0], dims[write.updates] = write.dim, write.update_dim
    if write.last == 0:
        return pass_through(cutter, eqn, inputs, Passage(dims, write.dim))[0]  # type: ignore
    if cutter.setting.periodic:
        raise wrong_border(eqn)
    place = x.place._replace(dim=write.dim, length=write.size + write.last)
    old = cutter.part(inputs[0], place, eqn)
    new = cutter.part(
        inputs[write.updates], place._replace(dim=write.update_dim, length=write.size), eqn
    )
    others = [
        old if n == 0 else Whole(new.array) if n == write.updates else y
        for n, y in enumerate(inputs)
    ]
    arrays, _ = lined_up(cutter, eqn, others, [write.dim] + [None] * (len(inputs) - 1), old)
    starts = write.known(inputs)
    if starts is None:
        starts = np.array([0, write.last])
        cutter.needs.loose = True
    low = max(old.low, int(starts.max()) + new.low)
    high = max(old.high, write.last - int(starts.min()) + new.high)
    result = moved(cutter, eqn, old.but(rule=old.rule or new.rule), place.length, low, high)
    return result.but(array=rebind(eqn, arrays)[0])


def _splat(
    cutter: Cutter, write: _Write, inputs: list[Value], index_dim: int, update_dim: int
) -> Cut:
    """Each entry of the updates is written near its own position: the transpose of a lookup."""
    eqn, operand = write.eqn, inputs[0]
    like = first_cut(inputs[1:])[1]
    known = _known(inputs[1], write.column)
    arrays, source = lined_up(cutter, eqn, inputs[1:], [index_dim, update_dim], like)
    at = source.place._replace(dim=index_dim)
    length = write.size + write.last
    if isinstance(operand, Whole):
        scale = at.scale * nearest_ratio(length, at.length)
        operand = cutter.part(operand, at._replace(dim=write.dim, length=length, scale=scale), eqn)
    target = operand.place
    if cutter.setting.periodic and any(p.length != cutter.period(p) for p in (at, target)):
        raise wrong_border(eqn)
    band = _band(cutter, eqn, known, at, target, write.last)
    index, happens = write.start_in_whole([operand.array, *arrays])
    local, strays = _localise(cutter, index, index_dim, band, target)
    if band.checked:
        cutter.check(Cut(strays & happens, at, source.low, source.high), cutter.too_far())
    # An index in the margins may be anything, and must not reach the entries that are right.
    array = write.at([operand.array, *arrays], local, ~strays & happens)
    low = math.floor((source.low - 1) * band.ratio) + band.most + write.size
    high = length - math.floor((at.length - source.high) * band.ratio) - band.least
    both = operand.but(rule=operand.rule or source.rule)
    return moved(cutter, eqn, both, length, max(low, operand.low), max(high, operand.high)).but(
        array=array
    )


RULES: dict[str, Rule] = {
    _was_constant_p.name: lambda cutter, eqn, inputs: inputs,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    **{f"scatter{op}": _scatter for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
