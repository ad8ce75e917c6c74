"""The backward kernels.

A cell *sends* a cotangent to each entry of its window. A field's gradient is gathered: the thread
that owns a cell adds up what each neighbour sends there, so each gradient is written once and
nothing needs an atomic. The thread computes what its neighbours send again, from the inputs or from
a few values that an earlier kernel stored for each cell. Those values are called the *cut*.

A shared parameter's gradient is a sum over cells. It is kept in registers, some dozens of sums to a
kernel, unless the cell is wide: see `_wide.py`.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.codegen import (
    CellProgram,
    Node,
    Term,
    dense,
    entries,
    needed,
    summands,
    too_large,
    widened,
)
from functad.kernels import _scalarize
from functad.kernels._boundary import Field, Rule, repeated, sources
from functad.kernels._cell import Cell
from functad.kernels.pallas import _plan, _wide
from functad.kernels.pallas._body import Kernel, check_size, run
from functad.kernels.pallas._forward import check_loops, inputs_by_name, kept, named
from functad.kernels.pallas._sites import Cut, Halo, Offset, Sites, Slab, shifted
from functad.kernels.pallas._target import Target

_MAX_SUMS = 1_024  # With more sums than this, a cell is treated as wide.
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

    shares = _scalarize.gradients(cell, given, wanted, kept(cell))
    terms = [(i, term) for i, x in shares.items() if i < cell.num_shared for term in summands(x)]
    sent = {i: _by_offset(cell, dense(x)) for i, x in shares.items() if i >= cell.num_shared}
    sent = {i: channels for i, channels in sent.items() if any(channels)}
    roots = collections.defaultdict(list)
    for offset, node in (item for x in sent.values() for to in x for item in to.items()):
        roots[offset].append(node)
    cut = _plan.choose_cut(roots)

    arrays = inputs_by_name(cell, shared, fields) | named("cotangent", cotangents)
    launches = _Launches(cell, grid, target, arrays)
    program = CellProgram(list(itertools.chain(*roots.values())), [term for _, term in terms])
    if _plan.is_wide(program.roots()) or sum(t.positions.size for t in program.sums) > _MAX_SUMS:
        totals, found = launches.for_wide_cell(program, sent, cut)
    else:
        totals, found = launches.for_small_cell(program.sums, sent, cut)
    for i, x in found.items():
        grads[i] = x
    for i in dict.fromkeys(i for i, _ in terms):
        pairs = zip(terms, totals, strict=True)
        parts = [_in_position(x, term, inputs[i].size) for (j, term), x in pairs if j == i]
        grads[i] = functools.reduce(jnp.add, parts).reshape(inputs[i].shape).astype(inputs[i].dtype)
    return grads


def _in_position(total: Any, term: Term, size: int) -> Any:
    """A term's sum as a flat gradient. This is a gather, since a scatter would use atomics."""
    source = np.full(size, term.positions.size, np.int32)
    source[term.positions.ravel()] = np.arange(term.positions.size)
    return jnp.pad(total.ravel(), (0, 1))[source]


@dataclasses.dataclass
class _Launches:
    """Runs the kernels of one backward pass. Each may read what the earlier ones stored."""

    cell: Cell
    grid: Offset
    target: Target
    arrays: dict[Any, Any]
    stored: Cut = dataclasses.field(default_factory=dict)

    def for_wide_cell(
        self, program: CellProgram, sent: Sent, cut: list[Node]
    ) -> tuple[list[Any], dict[int, Any]]:
        """The sum of each of the program's terms, and the gradients of the fields."""
        nodes = program.nodes()
        _check_operations(len(nodes))
        check_loops(nodes)
        totals, packs = [], _plan.pack(cut, self.grid)
        if program.sums or packs:
            totals, outs = _wide.own_cells(
                self.cell, self.grid, program.sums, packs, self.arrays, self.target
            )
            self._remember(packs, outs)
        return totals, self._gather_all(sent, [])[0]

    def for_small_cell(
        self, terms: Sequence[Term], sent: Sent, cut: list[Node]
    ) -> tuple[list[Any], dict[int, Any]]:
        """The same, with the sums in registers."""
        numbers = [entries(term) for term in terms]
        sums = list(dict.fromkeys(itertools.chain(*numbers)))
        # A few sums ride along in the kernel that gathers, which saves a pass over the grid.
        together = bool(sent) and not cut and len(sums) <= _plan.MAX_SUMS // 2
        groups = [] if together else _plan.group(sums, cut)
        _check_operations(sum(len(needed(a + b)) for a, b in groups))
        order, vectors = [], []
        for some_sums, stored in groups:
            packs = _plan.pack(stored, self.grid)
            kernel = _own_cell(self.cell, self.grid, some_sums, packs, self.target)
            outs, vector = run(kernel, self.arrays, self.target)
            self._remember(packs, outs)
            order += some_sums
            vectors.append(vector)
        gradients, vector = self._gather_all(sent, sums if together else [])
        if not sums:
            return [], gradients
        totals = vector if together else jnp.concatenate([x for x in vectors if x is not None])
        column = {node: i for i, node in enumerate(sums if together else order)}
        return [totals[np.array([column[n] for n in ns], np.int32)] for ns in numbers], gradients

    def _remember(self, packs: list[list[Node]], outs: list[Any]) -> None:
        for pack, x in zip(packs, outs, strict=True):
            name = ("cut", len(self.stored))
            self.arrays[name] = x
            self.stored |= {node: (name, i, len(pack)) for i, node in enumerate(pack)}

    def _gather_all(self, sent: Sent, sums: list[Node]) -> tuple[dict[int, Any], Any]:
        """Each field's gradient, and a vector of the `sums`."""
        # Fields with one boundary have the same neighbours, and share a kernel.
        by_boundary: dict[Field, Sent] = collections.defaultdict(dict)
        for i in sent:
            by_boundary[self.cell.fields[i - self.cell.num_shared].tangent()][i] = sent[i]
        gradients, vector = {}, None
        for field, some in by_boundary.items():
            own = [] if gradients else sums
            outs, total = _field_gradients(
                self.cell, field, self.grid, some, self.stored, own, self.arrays, self.target
            )
            gradients |= dict(zip(some, outs, strict=True))
            vector = total if own else vector
        return gradients, vector


def _check_operations(count: int) -> None:
    if count > _MAX_OPERATIONS:
        raise too_large(f"{count:,} operations going back, and the limit is {_MAX_OPERATIONS:,}")


def _by_offset(cell: Cell, cotangent: np.ndarray) -> list[dict[Offset, Node]]:
    offsets = list(itertools.product(*(range(-r, r + 1) for r in cell.radius)))
    return [
        {offset: node for offset, node in zip(offsets, column, strict=True) if not node.equals(0)}
        for column in cotangent.reshape(len(offsets), -1).T
    ]


def _own_cell(
    cell: Cell, grid: Offset, sums: list[Node], packs: list[list[Node]], target: Target
) -> Kernel:
    """The kernel that adds up `sums` and writes an array for each of `packs`."""

    def fill(sites: Sites) -> None:
        roots = [*sums, *itertools.chain(*packs)]
        placed = sites.place(dict.fromkeys(sites.strip, roots), {})
        for pack in packs:
            value = lambda channel, site, pack=pack: placed[pack[channel], site]
            sites.output((len(pack),), pack[0].dtype, value)
        for node in sums:
            sites.total(node, placed)

    return _plan.in_strips(cell, grid, target, fill, len(sums))


def _field_gradients(
    cell: Cell,
    field: Field,
    grid: Offset,
    sent: Sent,
    cut: Cut,
    sums: list[Node],
    arrays: dict[Any, Any],
    target: Target,
) -> tuple[list[Any], Any]:
    """The gradients of the fields in `sent`, whose boundary is `field`, and the `sums`."""
    # What is sent to a position that repeats a cell belongs to that cell. For a sparse window the
    # threads take those few terms along. For a dense one they would be most of the work, so a small
    # kernel gathers at the positions outside, and the threads at the borders add its result.
    offsets = {offset for x in sent.values() for to in x for offset in to}
    senders = sum(len(_senders(field, grid, offset, True)) for offset in offsets)
    reach = tuple(r * any(map(_folds, s)) for r, s in zip(cell.radius, field.sides, strict=True))
    inline = senders <= 2 * len(offsets)
    slabs: list[Slab] = []
    if not inline:
        _gather(halo := Halo(cell, grid, reach), field, sent, cut, [], False, [])
        for i, outside in zip(sent, run(halo.kernel, arrays, target)[0], strict=True):
            borders = _fold(field, reach, grid, outside, halo.boxes)
            slabs = [slab for slab, _ in borders]
            arrays = arrays | {("border", i, k): x for k, (_, x) in enumerate(borders)}

    def fill(sites: Sites) -> None:
        _gather(sites, field, sent, cut, sums, inline, slabs)

    return run(_plan.in_strips(cell, grid, target, fill, len(sums)), arrays, target)


def _folds(rule: Rule) -> bool:
    """Whether a position outside the grid repeats a cell near that same end."""
    return rule in ("edge", "reflect", "symmetric")


def _senders(field: Field, grid: Offset, offset: Offset, fold: bool) -> list[Offset]:
    """Where, from a cell, are the cells whose window may have it at `offset`."""

    def along(axis: int) -> list[int]:
        size, o = grid[axis], offset[axis]
        found, rule = {-o}, field.sides[axis][o > 0]
        if fold and _folds(rule):
            reaching_out = np.arange(min(abs(o), size))
            cells = reaching_out if o < 0 else size - 1 - reaching_out
            found.update((cells - repeated(cells + o, size, str(rule))).tolist())
        return sorted(found)

    return list(itertools.product(*map(along, range(len(grid)))))


def _gather(
    sites: Sites,
    field: Field,
    sent: Sent,
    cut: Cut,
    sums: list[Node],
    fold: bool,
    slabs: list[Slab],
) -> None:
    """Make each thread add up what its cells are sent, and write that as their gradients."""
    cell = sites.cell
    sites.wraps = tuple(low == "wrap" for low, _ in field.sides)

    def arrives(site: Offset, sender: Offset, offset: Offset) -> Node:
        holds = sites.true
        for axis, (s, d, o) in enumerate(zip(site, sender, offset, strict=True)):
            if not sites.wraps[axis]:
                holds &= sites.inside_along(axis, s + d)
            if d != -o:
                rule = field.sides[axis][o > 0]
                read = sites.position(axis, s + d + o).resolved((rule, rule))
                holds &= read.at.eq(sites.origin[axis] + s)
        return holds

    # One column of senders along the strip at a time: its loads are used up before the next begins.
    columns = collections.defaultdict(list)
    for i, channels in sent.items():
        for channel, to in enumerate(channels):
            for offset, site in itertools.product(to, sites.strip):
                for sender in _senders(field, sites.grid, offset, fold):
                    term = (i, channel, site), to[offset], sender, offset
                    columns[shifted(site, sender)[1:]].append(term)
    totals: dict[Any, Node] = {}
    columns.setdefault(own := (0,) * (cell.ndim - 1), [])
    for column, terms in sorted(columns.items(), key=lambda item: item[0][::-1]):
        jobs = collections.defaultdict(list)
        for (_, _, site), node, sender, _ in terms:
            jobs[shifted(site, sender)].append(node)
        placed = sites.place(jobs, cut)
        for key, node, sender, offset in terms:
            term = placed[node, shifted(key[2], sender)]
            total = totals.get(key, term.like(0))
            totals[key] = arrives(key[2], sender, offset).select(total + term, total)
        if column == own:
            placed = sites.place(dict.fromkeys(sites.strip, sums), {})
            for node in sums:
                sites.total(node, placed)

    for i, channels in sent.items():
        aval, width = cell.jaxpr.in_avals[i], len(channels)
        wide = widened(aval.dtype)
        for channel, site in itertools.product(range(width), sites.strip):
            total = totals.get((i, channel, site), sites.graph.const(0, aval.dtype)).astype(wide)
            for k, slab in enumerate(slabs):
                total += sites.border(("border", i, k), wide, slab, site, channel, width)
            totals[i, channel, site] = total
        sites.output(aval.shape[cell.ndim :], aval.dtype, lambda *at, i=i: totals[i, *at])


def _fold(
    field: Field, radius: Offset, grid: Offset, outside: Any, boxes: dict[int, Offset]
) -> list[tuple[Slab, Any]]:
    """What was sent outside the grid, as arrays to add to slabs of it."""

    def turn_in(low: Any, high: Any, axis: int) -> list[tuple[Slab, Any]]:
        found = []
        targets = sources(grid[axis], radius[axis], field.sides[axis]).reshape(2, -1)
        for halo, cells in zip((low, high), targets, strict=True):
            if cells[0] >= 0:  # A constant has no gradient.
                planes = jnp.split(halo, len(cells), axis)
                reached = range(cells.min(), cells.max() + 1)
                sums = [sum(itertools.compress(planes, cells == i)) for i in reached]
                found.append(((axis, reached.start, len(reached)), jnp.concatenate(sums, axis)))
        return found

    borders = []
    ends = list(itertools.accumulate(map(math.prod, boxes.values())))
    for (axis, shape), box in zip(boxes.items(), jnp.split(outside, ends[:-1]), strict=True):
        box = box.reshape(*shape, *outside.shape[1:])
        for later in (a for a in boxes if a > axis):
            r = radius[later]
            low, box, high = jnp.split(box, [r, r + grid[later]], later)
            for (_, start, size), part in turn_in(low, high, later):
                margin = (start, grid[later] - start - size)
                box += jnp.pad(part, [margin if a == later else (0, 0) for a in range(box.ndim)])
        low, high = jnp.split(box, 2, axis)
        borders += turn_in(low, high, axis)
    return borders
