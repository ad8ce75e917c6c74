"""Lookups in a `View`. Each is a batch of windows, whichever primitive spells it.

A window reads whole rows, adds their probe, and only then cuts out its columns. The probe's
cotangent is therefore the gradient of those rows.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.sparse._table import index_dtype, placed, replicated, take
from functad.sparse._view import View

Mode = lax.GatherScatterMode


@dataclasses.dataclass
class Windows:
    """For each axis of a view, a start (an int, or an array of shape `batch`), size and stride."""

    starts: Sequence[Any]
    sizes: Sequence[int]
    strides: Sequence[int]
    batch: tuple[int, ...] = ()
    inside: Any = None  # Windows that are not get no gradient,
    fill: Any = None  # and this value if there is one.
    collapsed: Sequence[int] = ()
    offset_dims: Sequence[int] | None = None

    def positions(self, axis: int, dtype: Any = jnp.int32) -> Any:
        """Shape `(*batch, size)`."""
        steps = self.strides[axis] * lax.iota(dtype, self.sizes[axis])
        start = jnp.asarray(self.starts[axis], dtype)
        return jnp.broadcast_to(start[..., None] + steps, (*self.batch, self.sizes[axis]))

    def along(self, x: Any, axis: int, rank: int) -> Any:
        """`x`, of shape `(*batch, size)`, with its last axis as one of `rank`."""
        return jnp.expand_dims(x, [len(self.batch) + a for a in range(rank) if a != axis])

    def order(self) -> list[int]:
        """For each axis of the result, which of `(*batch, *sizes)` it is."""
        lead = len(self.batch)
        order = list(range(lead))
        kept = [lead + a for a in range(len(self.sizes)) if a not in self.collapsed]
        for place, axis in zip(self.offset_dims or range(len(kept)), kept, strict=True):
            order.insert(place, axis)
        return order

    def finish(self, x: Any) -> Any:
        gone = [len(self.batch) + a for a in self.collapsed]
        order = self.order()
        return lax.squeeze(lax.transpose(x, order + gone), range(len(order), x.ndim))


def _clamp(start: Any, last: int) -> tuple[Any, Any]:
    """A start of any integer type, moved into `[0, last]`, and whether it was there."""
    start = replicated(jnp.asarray(start))
    clamped = jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max))
    return clamped.astype(index_dtype(last)), clamped == start


def _gather(eqn: core.JaxprEqn, view: View, indices: Any) -> Windows | None:
    dims, sizes, mode = (eqn.params[k] for k in ("dimension_numbers", "slice_sizes", "mode"))
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        return None
    indices = placed(indices, _whole(view.table))
    batch, starts, inside = indices.shape[:-1], [0] * len(sizes), []
    for k, axis in enumerate(dims.start_index_map):
        starts[axis], within = _clamp(indices[..., k], view.shape[axis] - sizes[axis])
        inside.append(within)
    for axis, k in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(jnp.int32, batch, k)  # type: ignore
    # A broken promise is clamped going forward and dropped going back, as JAX does.
    drops = mode != Mode.CLIP and inside
    return Windows(
        starts,
        sizes,
        [1] * len(sizes),
        batch,
        functools.reduce(operator.and_, inside) if drops else None,
        eqn.params["fill_value"] if drops and mode == Mode.FILL_OR_DROP else None,
        sorted([*dims.collapsed_slice_dims, *dims.operand_batching_dims]),
        dims.offset_dims,
    )


def _whole(table: Any) -> jax.sharding.NamedSharding:
    return jax.typeof(table).sharding.update(spec=jax.sharding.PartitionSpec())


def _dynamic_slice(eqn: core.JaxprEqn, view: View, *starts: Any) -> Windows:
    sizes = eqn.params["slice_sizes"]
    clamped = [_clamp(i, n - size)[0] for i, n, size in zip(starts, view.shape, sizes, strict=True)]
    return Windows(clamped, sizes, [1] * len(sizes))


def _slice(eqn: core.JaxprEqn, view: View) -> Windows:
    sizes = eqn.outvars[0].aval.shape  # type: ignore
    return Windows(eqn.params["start_indices"], sizes, eqn.params["strides"] or [1] * len(sizes))


RULES: dict[str, Callable[..., Windows | None]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
}


def _live(view: View, windows: Windows) -> Any:
    """Which lanes of each window are live, in a shape that broadcasts to `(*batch, *sizes)`."""
    rank = len(view.shape)
    origin = jnp.zeros((1,) * (len(windows.batch) + rank), jnp.int32)
    index = [
        origin if n == 1 else windows.along(windows.positions(a), a, rank)
        for a, n in enumerate(view.live.shape)
    ]
    return replicated(view.live)[tuple(index)]


def every_row(view: View, windows: Windows) -> bool:
    count = jnp.shape(view.table)[0]
    return windows.sizes[view.axes.index(0)] == count > 1


def pick_lanes(view: View, windows: Windows) -> View | None:
    """The view that results if each window holds the whole table."""
    own = [a for a, t in enumerate(view.axes) if t is not None]
    cut = any(windows.sizes[a] != view.shape[a] or a in windows.collapsed for a in own)
    if cut or windows.fill is not None:
        return None
    order, lead = windows.order(), len(windows.batch)
    shape, axes = (*windows.batch, *windows.sizes), (None,) * lead + view.axes
    live = None if view.live is None else _live(view, windows)
    if windows.inside is not None:
        inside = jnp.expand_dims(windows.inside, range(lead, len(shape)))
        live = inside if live is None else live & inside
    return view.but(
        shape=tuple(shape[a] for a in order),
        axes=tuple(axes[a] for a in order),
        live=None if live is None else windows.finish(live),
    )


def read(view: View, windows: Windows, probe: Any) -> tuple[Any, Any]:
    """The result of a lookup, and the rows that it touches: the table's length for none."""
    count, *row = jnp.shape(view.table)
    lead, rank = len(windows.batch), len(view.shape)
    ids = windows.positions(view.axes.index(0), index_dtype(count))
    x = jnp.zeros((*ids.shape, *row), view.table.dtype) if view.zero else take(view.table, ids)
    if probe is not None:
        x = x + probe
    for t, n in enumerate(row, start=1):
        a = view.axes.index(t)
        start, size, stride = windows.starts[a], windows.sizes[a], windows.strides[a]
        if size != n and isinstance(start, int):
            x = lax.slice_in_dim(x, start, min(start + size * stride, n), stride, lead + t)
        elif size != n:
            columns = windows.along(windows.positions(a), t, len(row) + 1)
            x = jnp.take_along_axis(x, columns, lead + t, mode="promise_in_bounds")
    x = view.arrange(x, (*windows.batch, *windows.sizes))

    spread = lambda mask: jnp.expand_dims(mask, range(lead, lead + rank))
    live = None if view.live is None else _live(view, windows)
    if windows.inside is not None:
        inside = spread(windows.inside)
        live = inside if live is None else live & inside
        if windows.fill is not None:
            x = jnp.where(inside, x, jnp.asarray(windows.fill, x.dtype))
    if live is not None:
        ids = jnp.where(jnp.any(live, range(lead, lead + rank))[..., None], ids, count)
    if view.stopped:
        x = lax.stop_gradient(x)
    elif view.live is not None:  # Lanes may share a row, which only the live ones then train.
        x = jnp.where(live, x, lax.stop_gradient(x))  # type: ignore
    return windows.finish(x), ids
