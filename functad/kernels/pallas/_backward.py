"""The backward kernels.

A field's gradient is *gathered*: the thread that owns a place adds up what each neighbouring cell
sends there, so each is written once and nothing needs an atomic. The neighbours' cotangents are
computed again, from the inputs or from a few values that an earlier kernel stored (the *cut*).
A shared parameter's gradient is a sum over cells, kept in registers, some dozens to a kernel.
"""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.kernels._cell import Cell
from functad.kernels.pallas import _plan, _scalarize
from functad.kernels.pallas._body import Kernel, Target, check_size, run
from functad.kernels.pallas._forward import named
from functad.kernels.pallas._graph import Node, needed, too_large
from functad.kernels.pallas._sites import Halo, Offset, Sites, shifted

_MAX_SUMS = 1_024
_MAX_OPERATIONS = 30_000

# For each field and channel, the cotangent that a cell sends to each offset.
Sent = dict[int, list[dict[Offset, Node]]]


def backward(
    cell: Cell,
    shared: Sequence[Any],
    fields: Sequence[Any],
    cotangents: Sequence[Any],
    wanted: Sequence[bool],
    *,
    target: Target,
) -> list[Any]:
    """The gradient for each of `shared + fields`, or `None` where it is not wanted."""
    return _backward(cell, list(shared), list(fields), list(cotangents), tuple(wanted), target)


@functools.partial(jax.jit, static_argnames=("cell", "wanted", "target"))
def _backward(
    cell: Cell,
    shared: list[Any],
    fields: list[Any],
    cotangents: list[Any],
    wanted: tuple[bool, ...],
    target: Target,
) -> list[Any]:
    grid, inputs = fields[0].shape[: cell.ndim], shared + fields
    check_size(grid)
    grads = [jnp.zeros_like(x) if flag else None for x, flag in zip(inputs, wanted, strict=True)]
    given = [x is not None for x in cotangents]
    if not (any(given) and any(wanted) and all(grid)):
        return grads

    shares = _scalarize.gradients(cell, given, wanted)
    shares = {i: x for i, x in shares.items() if not all(node.equals(0) for node in x.flat)}
    sent = {i: _by_offset(cell, x) for i, x in shares.items() if i >= cell.num_shared}
    terms = (node for i, x in shares.items() if i not in sent for node in x.flat)
    sums = list(dict.fromkeys(node for node in terms if not node.equals(0)))
    if len(sums) > _MAX_SUMS:
        raise too_large(f"sums for {len(sums):,} parameters, and the limit is {_MAX_SUMS:,}")

    roots = collections.defaultdict(list)
    for offset, node in (item for x in sent.values() for to in x for item in to.items()):
        roots[offset].append(node)
    cut = _plan.choose_cut(roots)
    together = bool(sent) and not cut and len(sums) <= _plan.MAX_SUMS // 2
    groups = [] if together else _plan.group(sums, cut)
    size = sum(len(needed(a + b)) for a, b in groups)
    if size > _MAX_OPERATIONS:
        raise too_large(f"{size:,} operations going back, and the limit is {_MAX_OPERATIONS:,}")

    arrays = named("shared", shared) | named("field", fields) | named("cotangent", cotangents)
    order, totals = [], []
    for some_sums, stored in groups:
        outs, total = run(_own_cell(cell, grid, some_sums, stored, target), arrays, target)
        arrays |= {("cut", cut.index(node)): x for node, x in zip(stored, outs, strict=True)}
        order, totals = order + some_sums, [*totals, total]
    if sent:
        own = sums if together else []
        outs, total = _field_gradients(cell, grid, sent, cut, own, arrays, target)
        order, totals = order + own, [*totals, total]
        for i, x in zip(sent, outs, strict=True):
            grads[i] = x

    if sums:
        # A last entry of 0 serves the parameters that no cell uses.
        totals = jnp.pad(jnp.concatenate([x for x in totals if x is not None]), (0, 1))
        column = {node: i for i, node in enumerate(order)}
        for i in sorted(shares.keys() - sent.keys()):
            where = np.array([column.get(node, len(order)) for node in shares[i].flat], np.int32)
            grads[i] = totals[where.reshape(shares[i].shape)].astype(inputs[i].dtype)
    return grads


def _by_offset(cell: Cell, cotangent: np.ndarray) -> list[dict[Offset, Node]]:
    offsets = list(itertools.product(*(range(-r, r + 1) for r in cell.radius)))
    return [
        {offset: node for offset, node in zip(offsets, column, strict=True) if not node.equals(0)}
        for column in cotangent.reshape(len(offsets), -1).T
    ]


def _own_cell(
    cell: Cell, grid: Offset, sums: list[Node], stored: list[Node], target: Target
) -> Kernel:
    """The kernel that adds up `sums` and writes a volume for each of `stored`."""

    def build(tile: Offset, steps: int) -> Sites:
        sites = Sites(cell, grid, tile, steps)
        placed = sites.place(dict.fromkeys(sites.tile, sums + stored))
        for node in stored:
            sites.output((), node.dtype, lambda _, site, node=node: placed[node, site])
        for node in sums:
            sites.total(node, placed)
        return sites

    return _plan.tiled(build, grid, len(sums), target, "own").kernel


def _field_gradients(
    cell: Cell,
    grid: Offset,
    sent: Sent,
    cut: list[Node],
    sums: list[Node],
    arrays: dict[Any, Any],
    target: Target,
) -> tuple[list[Any], Any]:
    # "edge" and "reflect" fold what is sent outside the grid back in. For a sparse window the
    # threads take those few terms along. For a dense one they would be most of the work, so a small
    # kernel gathers at the places outside, and its result is added to the borders.
    offsets = {offset for x in sent.values() for to in x for offset in to}
    senders = sum(len(_senders(cell, grid, offset, True)) for offset in offsets)
    folds = cell.boundary in ("edge", "reflect")
    inline = folds and senders <= 2 * len(offsets)

    def build(tile: Offset, steps: int) -> Sites:
        return _gather(Sites(cell, grid, tile, steps), sent, cut, sums, inline)

    outs, total = run(_plan.tiled(build, grid, len(sums), target, "gather").kernel, arrays, target)
    if folds and not inline:
        halo = Halo(cell, grid)
        outside, _ = run(_gather(halo, sent, cut, [], False).kernel, arrays, target)
        outs = [_fold(cell, x, y, halo.boxes) for x, y in zip(outs, outside, strict=True)]
    return outs, total


def _senders(cell: Cell, grid: Offset, offset: Offset, fold: bool) -> list[Offset]:
    """Where, from a place, are the cells whose window may have that place at `offset`."""

    def along(n: int, o: int) -> list[int]:
        found = {-o}
        for p in range(min(abs(o), n)) if fold else ():  # The cells that reach out, from the end.
            d = p if cell.boundary == "edge" else 2 * p - abs(o)
            found.add(d if o < 0 else -d)
        return sorted(found)

    return list(itertools.product(*map(along, grid, offset)))


def _gather(sites: Sites, sent: Sent, cut: list[Node], sums: list[Node], fold: bool) -> Sites:
    cell = sites.cell

    def arrives(site: Offset, sender: Offset, offset: Offset) -> Node:
        holds = sites.true
        for axis, (s, d, o) in enumerate(zip(site, sender, offset, strict=True)):
            if cell.boundary != "wrap":
                holds &= sites.inside_along(axis, s + d)
            if d != -o:
                holds &= sites.coordinate(axis, s + d + o, cell.boundary).eq(sites.origin[axis] + s)
        return holds

    def terms(to: dict[Offset, Node]) -> list[tuple[Node, Offset, Offset]]:
        return [(n, d, o) for o, n in to.items() for d in _senders(cell, sites.grid, o, fold)]

    jobs = collections.defaultdict(list, {site: list(sums) for site in sites.tile})
    for to, site in itertools.product((to for x in sent.values() for to in x), sites.tile):
        for node, sender, _ in terms(to):
            jobs[shifted(site, sender)].append(node)
    placed = sites.place(jobs, cut)

    for i, channels in sent.items():
        aval = cell.jaxpr.in_avals[i]

        def value(channel: int, site: Offset, channels: Any = channels, aval: Any = aval) -> Node:
            total = sites.graph.const(0, aval.dtype)
            for node, sender, offset in terms(channels[channel]):
                term = placed[node, shifted(site, sender)]
                total = arrives(site, sender, offset).select(total + term, total)
            return total

        sites.output(aval.shape[cell.ndim :], aval.dtype, value)
    for node in sums:
        sites.total(node, placed)
    return sites


def _fold(cell: Cell, gradient: Any, outside: Any, boxes: dict[int, Offset]) -> Any:
    """Add what was sent outside the grid to the places that it stands for."""

    def add(x: Any, low: Any, high: Any, axis: int) -> Any:
        n, r = x.shape[axis], cell.radius[axis]
        if cell.boundary == "edge":
            parts = [(0, low.sum(axis, keepdims=True)), (n - 1, high.sum(axis, keepdims=True))]
        else:
            parts = [(1, jnp.flip(low, axis)), (n - 1 - r, jnp.flip(high, axis))]
        for start, part in parts:  # Slices, since `.at[].add` may become atomics.
            part += lax.slice_in_dim(x, start, start + part.shape[axis], axis=axis)
            x = lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), start, axis)
        return x

    ends = list(itertools.accumulate(map(math.prod, boxes.values())))
    for (axis, shape), box in zip(boxes.items(), jnp.split(outside, ends[:-1]), strict=True):
        box = box.reshape(*shape, *outside.shape[1:])
        for later in (a for a in boxes if a > axis):
            r = cell.radius[later]
            low, middle, high = jnp.split(box, [r, box.shape[later] - r], later)
            box = add(middle, low, high, later)
        low, high = jnp.split(box, 2, axis)
        gradient = add(gradient, low, high, axis)
    return gradient
