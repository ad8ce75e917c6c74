"""Write the kernel of a job.

A task runs some blocks, each one row after another. For each row it does up to four things, so that
each finds the results of the one before in the nearest cache:

1. *Stage* the fields whose neighbours are read: copy the row and its halo into a ring of planes,
   with the boundary applied and the channels apart. The cell's code then has no edges.
2. Compute the values that neighbours have in common, if there are any, into a second ring.
3. *Compute* the cell's program for the row whose neighbours are now all staged, a vector of cells
   at a time. Other arrays are read and written in place. Going back, the cuts and the deposits
   (see `_cuts.py`) go to two more rings.
4. *Collect* each field's gradient from those, for the block and its halo, and add it to the
   result. A position outside the grid adds to the cell that it showed.

A row's last vector overlaps the one before it, so no access leaves the block.

The operands are the header and the private rows (see `_layout.py`), the plan's blocks and ranges,
the tables and the sources. The results are the stored ones, the collected ones and the sums.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functad.codegen import CellProgram, Node, too_large, total
from functad.codegen.native import (
    Code,
    Emitter,
    Int,
    Pointer,
    SumLayout,
    Sums,
    Target,
    constant,
    held_as,
    load,
    prefetch,
    round_up,
    store,
)
from functad.kernels.native._arrays import HIGH, LOW, Block, GridArray, Ring
from functad.kernels.native._cuts import Offset
from functad.kernels.native._job import Collected, Job, Source, offset_of
from functad.kernels.native._layout import TABLES
from functad.kernels.native._neighbours import Common
from functad.kernels.native._plan import MAX_TASKS

_MAX_SCRATCH = 2**28


@dataclasses.dataclass(frozen=True)
class Shape:
    """What is fixed in a kernel's code besides its job."""

    target: Target
    ndim: int
    lanes: int
    block: tuple[int, int, int]  # The largest that the rings hold.
    constants: Sequence[Any]  # For each staged field, by axis: the constants before and after it.


class Writer:
    """Writes a job's kernel into `code` as it is made."""

    def __init__(self, job: Job, shape: Shape, sums: SumLayout) -> None:
        self.job = job
        self.shape = shape
        self.code = code = Code(shape.target)
        self.lanes = shape.lanes
        self.width = min(shape.lanes, code.width(np.dtype(np.float32)))  # Of one register.
        numbers = itertools.count()
        self.header, self.private, blocks, ranges = (
            code.buffer(next(numbers), np.int32) for _ in range(4)
        )
        tables = {i: code.buffer(next(numbers), held_as(dtype)) for i, dtype in job.tables.items()}
        self._open_arrays(numbers)
        rows = code.buffer(next(numbers), sums.dtype) if sums.size else None
        self._reserve_rings()

        with code.if_else(code.phase.eq(0)) as (first_phase, later_phase):
            with first_phase:
                for number, (_, array) in enumerate(self.collected):
                    self._clear_shared_rows(number, array)
                if rows:
                    first, last = self._share(self.header[7] * sums.size)
                    code.clear(rows + first, last - first)
            with later_phase:
                self.emitter = Emitter(code, self.lanes, tables)
                self.emitter.prepare(job.program)
                self.common_emitter = Emitter(code, self.width, tables)
                self.common_emitter.prepare(CellProgram([value.node for value in job.common]))
                self.sums = rows and Sums(code, sums, rows + code.index * sums.size, self.lanes)
                mine = ranges + (code.phase * MAX_TASKS + code.index) * 2
                with code.loop(mine[0], mine[1]) as b:
                    entries = [blocks[b * 6 + i] for i in range(6)]
                    self._block(Block(entries[:3], entries[3:]))
                if self.sums:
                    self.sums.finish()
        if code.scratch_bytes > _MAX_SCRATCH:
            raise too_large(f"{code.scratch_bytes >> 20} MB of memory for each thread")

    def _open_arrays(self, numbers: Iterator[int]) -> None:
        code, job = self.code, self.job
        grid = [self.header[axis] for axis in range(3)]
        halo = [self.header[3 + axis] for axis in range(3)]
        start = TABLES

        def array(dtype: np.dtype, channels: int, is_field: bool, reach: Any = None) -> GridArray:
            nonlocal start
            data = code.buffer(next(numbers), dtype)
            if reach is None:
                return GridArray(data, channels, grid, halo if is_field else (0, 0, 0))
            tables = [self.header + (start + 2 * sum(reach[:axis])) for axis in range(3)]
            start += 2 * sum(reach)
            return GridArray(data, channels, grid, halo, tables, reach)

        self.sources = {
            s: array(s.dtype, s.channels, s.op == "field", job.reach if s.staged else None)
            for s in job.sources
        }
        self.stored = [(r, array(r.dtype, len(r.nodes), False)) for r in job.stored]
        self.collected = [
            (r, array(r.dtype, math.prod(r.shape), True, job.spread)) for r in job.collected
        ]

    def _reserve_rings(self) -> None:
        code, job = self.code, self.job
        largest = self.shape.block
        staged = {(s.number, c): s.dtype for s in job.staged for c in s.staged}
        # Common values cover the cells before the block too. Near its corners some are made of
        # entries that were never staged, but no cell reads those.
        before = job.lag[1], round_up(job.lag[2], self.width)
        margin = job.reach[1] + before[0], job.reach[2] + before[1]
        self.fields = Ring(code, staged, 2 * job.reach[0] + 1, largest, margin)
        common = {value.node: value.node.dtype for value in job.common}
        self.common = Ring(code, common, job.lag[0] + 1, largest, before)
        # Collecting covers the block's halo, in whole vectors, and reads that far again.
        self.overhang = round_up(job.spread[2], self.width)
        margin = 2 * job.spread[1], self.overhang + job.spread[2]
        cuts = {cut: cut.dtype for cut in job.cuts}
        self.cuts = Ring(code, cuts, 2 * job.spread[0] + 1, largest, margin)
        margin = job.spread[1], margin[1]
        self.deposits = Ring(code, job.deposit_rows, 2 * job.spread[0] + 1, largest, margin)
        row = {(r.number, c): r.dtype for r in job.collected for c in r.channels}
        self.row = Ring(code, row, 0, (0, 1, largest[2]), (0, self.overhang))

    def _share(self, count: Int) -> list[Int]:
        """The start and the end of this task's part, of so many entries to clear."""
        return [(self.code.index + i) * count // self.header[6] for i in (0, 1)]

    def _is_private(self, number: int, array: GridArray, z: Int, y: Int) -> Any:
        flags = self.private + (array.extent(0) + array.extent(1)) * number
        return (flags[z] * flags[array.extent(0) + y]).eq(1)

    def _clear_shared_rows(self, number: int, array: GridArray) -> None:
        code, length, rows = self.code, array.row_length(), array.extent(1)
        first, last = self._share(array.extent(0) * rows * length)
        with code.loop(first // length, (last + length - 1) // length) as i:
            start, stop = first.max(i * length), last.min((i + 1) * length)
            with code.if_then(code.not_(self._is_private(number, array, i // rows, i % rows))):
                code.clear(array.data + start, stop - start)

    @contextlib.contextmanager
    def _vectors(self, block: Block, lanes: int, start: int = 0) -> Iterator[tuple[Int, Int]]:
        """Each vector of a row: where it starts, and how many of its lanes the one before had."""
        last = block.size[2] - lanes
        with self.code.loop(start, block.size[2], lanes) as step:
            x = step.min(last)
            yield x, step - x

    def _copies(self, block: Block) -> Iterator[tuple[Int, Any]]:
        """As `_vectors`, for a short body. It is written twice, so that the loop needs no mask."""
        code, size = self.code, block.size[2]
        with code.loop(0, size - (self.width - 1), self.width) as x:
            yield x, None
        with code.if_then(size % self.width >= 1):
            yield (
                size - self.width,
                code.lanes_from(code.int(self.width) - size % self.width, self.width),
            )

    def _sides(self, array: GridArray, block: Block) -> Pointer:
        """The array's positions for the `reach` cells at either end of the block's rows."""
        reach = array.reach[2]
        found = self.code.reserve(2 * reach, np.int64)
        with self._beside(block, reach) as (i, x):
            store(found + i, array.position(2, block.start[2] + x).value)
        return found

    @contextlib.contextmanager
    def _beside(self, block: Block, reach: int) -> Iterator[tuple[Int, Int]]:
        """Each of the `reach` cells at either end of a row: its number, and its x in the block."""
        with self.code.loop(0, 2 * reach) as i:
            yield i, (i - reach).where(i < reach, block.size[2] + i - reach)

    def _block(self, block: Block) -> None:
        code, job = self.code, self.job
        reach, lag, spread = job.reach, job.lag, job.spread
        staged = [(s, self._sides(self.sources[s], block)) for s in job.staged]
        ends = [self._sides(array, block) for _, array in self.collected]
        if job.cuts:
            self.cuts.clear(block)

        def steps(axis: int) -> Any:
            if axis == 1 and self.shape.ndim < 3:
                return code.loop(0, 1)
            lead = 2 * max(reach[axis], spread[axis])
            return code.loop(-lead, block.size[axis] + 2 * spread[axis])

        def beyond(first_z: int, first_y: int) -> Any:
            return code.if_then(code.and_(z >= first_z, y >= first_y))

        with steps(0) as z, steps(1) as y:
            with code.if_then(code.and_(z < block.size[0], y < block.size[1])):
                with beyond(-2 * reach[0], -2 * reach[1]):
                    for (source, sides), fill in zip(staged, self.shape.constants, strict=True):
                        self._stage(block, z + reach[0], y + reach[1], source, sides, fill)
                if job.deposit_rows:
                    with beyond(-2 * spread[0], -2 * spread[1]):
                        plane = self.deposits.plane(z + spread[0])
                        self.deposits.clear_row(block, plane, y + spread[1])
                if job.common:
                    with beyond(-lag[0], -lag[1]):
                        self._compute_common(block, z, y)
                with beyond(0, 0):
                    self._compute(block, z, y)
            with beyond(0, 0):
                for number, sides in enumerate(ends):
                    self._collect(block, z - spread[0], y - spread[1], number, sides)

    def _stage(
        self, block: Block, z: Int, y: Int, source: Source, sides: Pointer, constants: Any
    ) -> None:
        code, ring, array = self.code, self.fields, self.sources[source]
        plane, reach = ring.plane(z), self.job.reach

        def outside(axis: int, position: Int, otherwise: Any) -> Any:
            """Where an axis has a constant, it wins over those of the axes before it."""
            for mark, number in zip((LOW, HIGH), constants[axis], strict=True):
                otherwise = code.select(
                    position.eq(mark), constant(number, source.dtype), otherwise
                )
            return otherwise

        def put(x: Int, channel: int, value: Any) -> None:
            store(ring.at(plane, (source.number, channel), y * ring.pitch + x), value)

        from_z = array.position(0, block.start[0] + z)
        from_y = array.position(1, block.start[1] + y)
        filler = outside(1, from_y, outside(0, from_z, constant(0, source.dtype)))
        is_real = code.and_(from_z >= 0, from_y >= 0)
        row = array.row(from_z.max(0), from_y.max(0))
        first = row + (block.start[2] + array.halo[2]) * array.channels
        with code.if_else(is_real) as (real, unreal):
            with real:
                for x, _ in self._copies(block):
                    cells = array.cells(first, x, self.width)
                    for c in source.staged:
                        put(x, c, cells.load(c))
            with unreal, self._vectors(block, self.lanes) as (x, _):
                for c in source.staged:
                    put(x, c, code.splat(filler, self.lanes))
        with self._beside(block, reach[2]) as (i, x):
            from_x = sides[i]
            cell = row + from_x.max(0) * array.channels
            for c in source.staged:
                put(x, c, outside(2, from_x, code.select(is_real, load(cell + c), filler)))

    def _planes(self, z: Int) -> dict[int, Pointer]:
        reach = self.job.reach[0]
        return {dz: self.fields.plane(z + dz) for dz in range(-reach, reach + 1)}

    def _staged(
        self, planes: dict[int, Pointer], cell: Int, shift: Offset, lanes: int, node: Node
    ) -> Any:
        dz, dy, dx = (a + b for a, b in zip(offset_of(node), shift, strict=True))
        name = node.key[0], node.key[2]
        return load(self.fields.at(planes[dz], name, cell, dy, dx), lanes)

    def _prefetcher(self, block: Block, z: Int, y: Int) -> Callable[[Int, int], None]:
        """Asks for some cells of the rows that come next.

        Staging and collecting only move data, so their waits for memory belong in the loop with the
        most arithmetic. That is the loop of the common values, if there are any.
        """
        job = self.job
        soon = [(self.sources[s], z + job.reach[0] + 1) for s in job.staged]
        soon += [(array, z - job.spread[0]) for _, array in self.collected]
        if job.common:
            soon += [(self.sources[s], z) for s in job.sources if not s.staged and s.along is None]
            soon += [(array, z) for _, array in self.stored]
        rows = [(array.block_row(block, plane, y), array.channels) for array, plane in soon]

        def ask(x: Int, lanes: int) -> None:
            for row, channels in rows:
                prefetch(row + x * channels, round_up(lanes * channels, 16))

        return ask

    def _compute_common(self, block: Block, z: Int, y: Int) -> None:
        ring, planes = self.common, self._planes(z)
        plane = ring.plane(z)
        by_start: dict[int, list[Common]] = {}  # Only some are read from before the row's start.
        for value in self.job.common:
            lags = any(offset[2] for offset in value.uses.values())
            by_start.setdefault(-ring.margin[1] * lags, []).append(value)
        ask_for = self._prefetcher(block, z, y)
        for start, values in by_start.items():
            with self._vectors(block, self.width, start) as (x, _):
                if values is max(by_start.values(), key=len):
                    ask_for(x, self.width)
                read = functools.partial(self._staged, planes, y * self.fields.pitch + x)
                emitters = {
                    shift: self.common_emitter.cells(functools.partial(read, shift, self.width))
                    for _, shift, _ in values
                }
                for node, shift, _ in values:
                    store(ring.at(plane, node, y * ring.pitch + x), emitters[shift].vector(node))

    def _compute(self, block: Block, z: Int, y: Int) -> None:
        code, job, lanes = self.code, self.job, self.lanes
        planes = self._planes(z)
        earlier = {dz: self.common.plane(z + dz) for dz in range(-job.lag[0], 1)}
        common = {use: (c.node, offset) for c in job.common for use, offset in c.uses.items()}
        cuts = self.cuts.plane(z)
        by_name = {(s.op, s.number): s for s in job.sources}
        rows = {s: array.block_row(block, z, y) for s, array in self.sources.items()}
        outs = [array.block_row(block, z, y) for _, array in self.stored]
        ask_for = self._prefetcher(block, z, y)
        with self._vectors(block, lanes) as (x, repeated):
            if not job.common:
                ask_for(x, lanes)
            here = y * self.fields.pitch + x
            direct = {s: self.sources[s].cells(rows[s], x, lanes) for s in job.sources}

            def read(node: Node) -> Any:
                if node in common:
                    name, (dz, dy, dx) = common[node]
                    cell = y * self.common.pitch + x
                    return load(self.common.at(earlier[dz], name, cell, dy, dx), lanes)
                source, channel = by_name[node.op, node.key[0]], node.key[2]
                if source.staged:
                    return self._staged(planes, here, (0, 0, 0), lanes, node)
                if source.along is None:
                    return direct[source].load(channel)
                axis, line = source.along, self.sources[source]
                at = line.data + (block.start[axis] + line.halo[axis] + (z, y, x)[axis])
                return load(at, lanes) if axis == 2 else code.splat(load(at), lanes)

            cells = self.emitter.cells(read)
            for (result, array), row in zip(self.stored, outs, strict=True):
                array.cells(row, x, lanes).store([cells.vector(n) for n in result.nodes])
            for cut in job.cuts:
                store(self.cuts.at(cuts, cut, y * self.cuts.pitch + x), cells.vector(cut))
            fresh = code.lanes_from(repeated, lanes)
            self._deposit(cells, fresh, z, y * self.deposits.pitch + x)
            if self.sums:
                self.sums.add(cells, fresh)

    def _deposit(self, cells: Emitter, fresh: Any, z: Int, cell: Int) -> None:
        ring, spread = self.deposits, self.job.spread[0]
        planes = {dz: ring.plane(z + dz) for dz in range(-spread, spread + 1)}
        for result in self.job.collected:
            zero = constant(0, result.dtype, self.lanes)
            for channel, deposits in result.deposits.items():
                for node, (dz, dy, dx) in deposits:
                    at = ring.at(planes[dz], (result.number, channel, dx), cell, dy)
                    store(at, self.code.select(fresh, cells.vector(node), zero), add=True)

    def _collect(self, block: Block, z: Int, y: Int, number: int, sides: Pointer) -> None:
        result, array = self.collected[number]
        code, spread, width = self.code, self.job.spread, self.width
        planes = {
            dz: self.cuts.plane(z - dz, (z - dz).within(block.size[0]))
            for dz in range(-spread[0], spread[0] + 1)
        }

        def buffered(channel: int, x: Int) -> Pointer:
            return self.row.at(self.row.memory, (result.number, channel), x)

        to_z = array.position(0, block.start[0] + z)
        to_y = array.position(1, block.start[1] + y)
        with code.if_then(code.and_(to_z >= 0, to_y >= 0)):
            with code.loop(-self.overhang, block.size[2] + spread[2], width) as x:
                for channel in result.taps:
                    value = self._tap_sum(result, channel, planes, y * self.cuts.pitch + x)
                    store(buffered(channel, x), value)
                for channel in result.deposits:
                    cell = y * self.deposits.pitch + x
                    store(buffered(channel, x), self._deposited(result, channel, z, cell))
            row = array.row(to_z, to_y)
            with code.if_then(self._is_private(number, array, to_z, to_y)):
                code.clear(row, array.row_length())
            first = row + (block.start[2] + array.halo[2]) * array.channels
            zero = constant(0, result.dtype, width)
            for x, fresh in self._copies(block):
                values = [
                    load(buffered(c, x), width) if c in result.channels else zero
                    for c in range(array.channels)
                ]
                values = [code.select(fresh, v, zero) for v in values] if fresh else values
                array.cells(first, x, width).store(values, add=True)
            with self._beside(block, spread[2]) as (i, x), code.if_then(sides[i] >= 0):
                cell = row + sides[i] * array.channels
                for c in result.channels:
                    store(cell + c, load(buffered(c, x)), add=True)

    def _deposited(self, result: Collected, channel: int, z: Int, cell: Int) -> Any:
        ring, plane = self.deposits, self.deposits.plane(z)
        shifted = (
            ring.at(plane, (result.number, channel, dx), cell, 0, -dx)
            for dx in result.shifts(channel)
        )
        return total([load(at, self.width) for at in shifted], self.code.plus)

    def _tap_sum(
        self, result: Collected, channel: int, planes: dict[int, Pointer], cell: Int
    ) -> Any:
        """What a vector of cells gets from its neighbours. Taps with one factor are added first."""
        code, width = self.code, self.width
        groups: dict[Node, list[Any]] = {}
        for cut, factor, (dz, dy, dx) in result.taps[channel]:
            value = load(self.cuts.at(planes[dz], cut, cell, -dy, -dx), width)
            groups.setdefault(factor, []).append(value)

        def scaled(factor: Node, values: list[Any]) -> Any:
            shared = code.splat(self.emitter.value(factor), width)
            return code.times(total(values, code.plus), shared)

        return total([scaled(*group) for group in groups.items()], code.plus)
