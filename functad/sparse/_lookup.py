"""Lookups in a `View`: `gather`, `dynamic_slice` and `slice`, each seen as a batch of slices.

A lookup reads only its own entries from the table, and adds its probe to them (`_rewrite.py` says
what a probe is). Only then does it repeat and arrange them as the view says. So the probe's
cotangent is the gradient of exactly those entries, summed over the repeats.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.core import cast, wide, widen
from functad.sparse._sharding import everywhere, placed, replicated
from functad.sparse._sizes import clamped, index_dtype
from functad.sparse._table import Block, Places, read
from functad.sparse._view import View

Mode = lax.GatherScatterMode


@dataclasses.dataclass
class Slices:
    """Slices of one size, from one view.

    Attributes:
        starts: For each axis of the view, an int or an array of shape `batch`. All are in range.
        sizes: The length of a slice along each axis.
        strides: The step along each axis.
        batch: The shape in which the slices are stacked.
        inside: Which slices were in range before they were clamped. The others get no gradient.
        fill: What those others hold, if not the clamped slice.
        collapsed: The axes of a slice that the result lacks.
        offset_dims: Where its other axes lie in the result, if not first.
    """

    starts: Sequence[jax.Array | int]
    sizes: Sequence[int]
    strides: Sequence[int]
    batch: tuple[int, ...] = ()
    inside: jax.Array | None = None
    fill: float | None = None
    collapsed: Sequence[int] = ()
    offset_dims: Sequence[int] | None = None

    def positions(self, axis: int, dtype: jnp.dtype) -> jax.Array:
        """The positions that each slice reads along an axis, in the shape `(*batch, size)`."""
        steps = self.strides[axis] * lax.iota(dtype, self.sizes[axis])
        start = jnp.asarray(self.starts[axis], dtype)
        return jnp.broadcast_to(start[..., None] + steps, (*self.batch, self.sizes[axis]))

    def span(self, axis: int) -> int:
        """The length from a slice's first position to its last."""
        size = self.sizes[axis]
        return 0 if size == 0 else (size - 1) * self.strides[axis] + 1

    def per_slice(self, mask: jax.Array) -> jax.Array:
        """A mask of shape `batch`, in a shape that broadcasts to `(*batch, *sizes)`."""
        return jnp.expand_dims(mask, range(mask.ndim, mask.ndim + len(self.sizes)))

    def order(self) -> list[int]:
        """For each axis of the result, which of `(*batch, *sizes)` it is."""
        lead = len(self.batch)
        order = list(range(lead))
        kept = [lead + axis for axis in range(len(self.sizes)) if axis not in self.collapsed]
        for place, axis in zip(self.offset_dims or range(len(kept)), kept, strict=True):
            order.insert(place, axis)
        return order

    def as_result(self, x: jax.Array) -> jax.Array:
        """`x`, of shape `(*batch, *sizes)`, with the axes that the lookup's result has."""
        order = self.order()
        collapsed = [len(self.batch) + axis for axis in self.collapsed]
        return lax.squeeze(lax.transpose(x, order + collapsed), range(len(order), x.ndim))


def _clamp(start: jax.Array, last: int) -> tuple[jax.Array, jax.Array]:
    return clamped(replicated(jnp.asarray(start)), last)


def _gather(eqn: core.JaxprEqn, view: View, indices: jax.Array) -> Slices | None:
    dims = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]
    mode = eqn.params["mode"]
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        return None
    indices = placed(indices, everywhere(view.table))
    batch = indices.shape[:-1]
    starts: list[jax.Array | int] = [0] * len(sizes)
    in_range = []
    for k, axis in enumerate(dims.start_index_map):
        starts[axis], within = _clamp(indices[..., k], view.shape[axis] - sizes[axis])
        in_range.append(within)
    for axis, k in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(jnp.int32, batch, k)
    collapsed = sorted([*dims.collapsed_slice_dims, *dims.operand_batching_dims])
    slices = Slices(starts, sizes, [1] * len(sizes), batch, None, None, collapsed, dims.offset_dims)
    # An index that breaks its promise is clamped going forward and dropped going back, as in JAX.
    if mode != Mode.CLIP and in_range:
        slices.inside = functools.reduce(operator.and_, in_range)
        slices.fill = eqn.params["fill_value"] if mode == Mode.FILL_OR_DROP else None
    return slices


def _dynamic_slice(eqn: core.JaxprEqn, view: View, *given: jax.Array) -> Slices:
    sizes = eqn.params["slice_sizes"]
    starts = [_clamp(i, n - size)[0] for i, n, size in zip(given, view.shape, sizes, strict=True)]
    return Slices(starts, sizes, [1] * len(sizes))


def _slice(eqn: core.JaxprEqn, view: View) -> Slices:
    sizes = eqn.outvars[0].aval.shape  # type: ignore
    return Slices(eqn.params["start_indices"], sizes, eqn.params["strides"] or [1] * len(sizes))


RULES: dict[str, Callable[..., Slices | None]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
}
"""The slices that each primitive takes, or `None` for a form of it that is not understood."""


def spans_every_row(view: View, slices: Slices) -> bool:
    count = jnp.shape(view.table)[0]
    return slices.sizes[view.axes.index(0)] == count and count not in (0, 1)


def pick_repeats(view: View, slices: Slices) -> View | None:
    """The view that results if each slice is whole repeats of the table. Otherwise `None`."""
    own = [at for at, axis in enumerate(view.axes) if axis is not None]
    is_cut = any(slices.sizes[at] != view.shape[at] or at in slices.collapsed for at in own)
    if is_cut or slices.fill is not None:
        return None
    shape = (*slices.batch, *slices.sizes)
    axes = (None,) * len(slices.batch) + view.axes
    live = _live(view, slices)
    return view.but(
        shape=tuple(shape[at] for at in slices.order()),
        axes=tuple(axes[at] for at in slices.order()),
        live=None if live is None else slices.as_result(live),
    )


def block_of(view: View, slices: Slices) -> Block:
    """The part of each row that the slices read. A strided slice reads its whole span."""
    row = jnp.shape(view.table)[1:]
    shape = tuple(slices.span(view.axes.index(axis)) for axis in range(1, 1 + len(row)))
    cut = [axis for axis, (n, whole) in enumerate(zip(shape, row, strict=True), 1) if n != whole]
    return Block((0, *cut), shape)


def look_up(view: View, slices: Slices, probe: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The result of a lookup, and the corners of the blocks that it touches."""
    places = _places(view, slices)
    if view.zero:
        x = jnp.zeros_like(view.table, view.dtype, places.shape)
    else:
        x = view.cast(read(view.table, places))
    # The probe skips each cast to a narrow float, and the repeats are made in float32. Cotangents
    # then reach the sum over a row's lookups unrounded, and are never summed in half precision.
    x = widen(x)
    if probe is not None:
        for dtype in view.casts:
            probe = cast(probe, wide(dtype))
        x = x + probe
    for at, axis in enumerate(view.axes):
        if axis not in (None, 0) and slices.strides[at] != 1:
            x = lax.slice_in_dim(x, 0, None, slices.strides[at], len(slices.batch) + axis)
    x = cast(view.arrange(x, (*slices.batch, *slices.sizes)), view.dtype)

    if slices.inside is not None and slices.fill is not None:
        x = jnp.where(slices.per_slice(slices.inside), x, jnp.asarray(slices.fill, x.dtype))
    live = _live(view, slices)
    if live is not None:
        is_touched = jnp.any(live, range(len(slices.batch), live.ndim))[..., None]
        places = places.in_rows(jnp.where(is_touched, places.rows, jnp.shape(view.table)[0]))
    # A slice that is dead all through touches no row. But one may hold live and dead repeats.
    x = view.stop_unless(None if view.live is None else live, x)
    return slices.as_result(x), places.corners


def _places(view: View, slices: Slices) -> Places:
    """One block for each row of each slice."""
    block = block_of(view, slices)
    dtype = jnp.result_type(*(index_dtype(jnp.shape(view.table)[axis]) for axis in block.axes))
    rows = slices.positions(view.axes.index(0), dtype)
    starts = [jnp.asarray(slices.starts[view.axes.index(axis)], dtype) for axis in block.axes[1:]]
    columns = [jnp.broadcast_to(start[..., None], rows.shape) for start in starts]
    return Places(jnp.stack([rows, *columns], axis=-1), block)


def _live(view: View, slices: Slices) -> jax.Array | None:
    """Where gradients pass, if not everywhere, in a shape that broadcasts to `(*batch, *sizes)`."""
    inside = None if slices.inside is None else slices.per_slice(slices.inside)
    if view.live is None:
        return inside
    lead = len(slices.batch)
    rank = len(view.shape)

    def index(axis: int, length: int) -> jax.Array:
        if length == 1:
            return jnp.zeros((1,) * (lead + rank), jnp.int32)
        others = [lead + other for other in range(rank) if other != axis]
        return jnp.expand_dims(slices.positions(axis, index_dtype(length)), others)

    live = replicated(view.live)[tuple(index(*pair) for pair in enumerate(view.live.shape))]
    return live if inside is None else live & inside
