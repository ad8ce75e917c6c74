"""Write the kernel of a job.

A task runs some blocks, each one plane after another. For each plane it does up to four things:

1. *Stage* the fields whose neighbours are read: copy the plane and its halo into a ring, with the
   boundary applied and the channels apart. The cell's code then has no edges to care about.
2. Compute the values that neighbours have in common, if there are any, into a second ring.
3. *Compute* the cell's program for the plane whose neighbours are now all staged, a vector of cells
   at a time. Other arrays are read and written in place. Going back, the cuts go to a third ring.
4. *Collect* each field's gradient from the cuts, for the block and its halo, and add it to the
   result. A position outside the grid adds to the cell that it showed.

A row's last vector overlaps the one before it, so no access leaves the block.

The operands are the header (see `header`), the plan's blocks and ranges, the tables and the
sources. The results are the stored ones, the collected ones, and the rows of sums.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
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
from functad.kernels._boundary import Sides
from functad.kernels.native._arrays import HIGH, LOW, Block, GridArray, Ring, boundary_table
from functad.kernels.native._cuts import Offset
from functad.kernels.native._job import Collected, Job, Source, offset_of
from functad.kernels.native._plan import MAX_TASKS, Plan

_RINGS_BYTES = 448 * 1024  # They should stay in a core's own cache.
_MAX_SCRATCH = 2**28
_TABLES = 8  # Where the boundary tables start in the header.


def largest_block(job: Job, ndim: int, lanes: int) -> tuple[int, int, int]:
    """Along z a block may have any length. The others are set by what the rings hold."""
    staged = sum(len(s.staged) * held_as(s.dtype).itemsize for s in job.staged)
    cuts = sum(held_as(cut.dtype).itemsize for cut in job.cuts)
    cell_bytes = staged * (2 * job.reach[0] + 1) + cuts * (2 * job.spread[0] + 1)
    cell_bytes += sum(held_as(c.node.dtype).itemsize for c in job.common) * (job.lag[0] + 1)
    cells = _RINGS_BYTES // max(cell_bytes, 1)
    shortest = round_up(4 * job.spread[2] + 8 * lanes, 16)
    if ndim < 3:
        return 2**30, 1, max(min(cells // 16 * 16, 2048), shortest)
    columns = max(128 if cell_bytes else 1024, shortest)
    return 2**30, max(min(cells // columns, 64), 4 * job.spread[1] + 4, 8), columns


def header(
    job: Job, plan: Plan, grid: Sequence[int], halo: Sequence[int], sides: Sequence[Sequence[Sides]]
) -> np.ndarray:
    """The grid, the fields' halo, two counts, and the boundary tables of fields with these `sides`.

    Those fields are the staged ones, and then those whose gradients are collected.
    """
    reaches = [job.reach] * len(job.staged) + [job.spread] * len(job.collected)
    tables = [
        boundary_table(*axis)
        for reach, rules in zip(reaches, sides, strict=True)
        for axis in zip(grid, halo, reach, rules, strict=True)
    ]
    numbers = [*grid, *halo, plan.tasks[0], plan.rows, *itertools.chain(*tables)]
    return np.array(numbers, np.int32)


@dataclasses.dataclass(frozen=True)
class Shape:
    """What is fixed in a kernel's code besides its job."""

    target: Target
    ndim: int
    lanes: int
    constants: Sequence[Any]  # For each staged field, by axis: the constants before and after it.


class Writer:
    """Writes a job's kernel into `code` as it is made."""

    def __init__(self, job: Job, shape: Shape, sums: SumLayout) -> None:
        self.job = job
        self.shape = shape
        self.code = code = Code(shape.target)
        self.lanes = shape.lanes
        self.width = min(shape.lanes, code.width(np.dtype(np.float32)))  # For copying.
        numbers = itertools.count()
        self.header, blocks, ranges = (code.buffer(next(numbers), np.int32) for _ in range(3))
        tables = {i: code.buffer(next(numbers), held_as(dtype)) for i, dtype in job.tables.items()}
        self._open_arrays(numbers)
        rows = code.buffer(next(numbers), sums.dtype) if sums.size else None
        self._reserve_rings()

        with code.if_else(code.phase.eq(0)) as (first_phase, later_phase):
            with first_phase:
                for _, array in self.collected:
                    self._clear_share(array.data, array.size())
                if rows:
                    self._clear_share(rows, self.header[7] * sums.size)
            with later_phase:
                self.emitter = Emitter(code, self.lanes, tables)
                self.emitter.prepare(job.program)
                self.common_emitter = Emitter(code, self.lanes, tables)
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
        start = _TABLES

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
        largest = largest_block(job, self.shape.ndim, self.lanes)
        staged = {(s.number, c): s.dtype for s in job.staged for c in s.staged}
        # Common values cover the cells before the block too. Near its corners some are made of
        # entries that were never staged, but no cell reads those.
        before = job.lag[1], round_up(job.lag[2], self.lanes)
        margin = job.reach[1] + before[0], job.reach[2] + before[1]
        self.fields = Ring(code, staged, 2 * job.reach[0] + 1, largest, margin)
        common = {value.node: value.node.dtype for value in job.common}
        self.common = Ring(code, common, job.lag[0] + 1, largest, before)
        # Collecting covers the block's halo, in whole vectors, and reads that far again.
        self.overhang = round_up(job.spread[2], self.width)
        margin = 2 * job.spread[1], self.overhang + job.spread[2]
        cuts = {cut: cut.dtype for cut in job.cuts}
        self.cuts = Ring(code, cuts, 2 * job.spread[0] + 1, largest, margin)
        row = {(r.number, c): r.dtype for r in job.collected for c in r.taps}
        self.row = Ring(code, row, 0, (0, 1, largest[2]), (0, self.overhang))

    def _clear_share(self, start: Pointer, count: Int) -> None:
        first, last = ((self.code.index + i) * count // self.header[6] for i in (0, 1))
        self.code.clear(start + first, last - first)

    @contextlib.contextmanager
    def _vectors(self, block: Block, start: int = 0) -> Iterator[tuple[Int, Int]]:
        """Each vector of a row: where it starts, and how many of its lanes the one before had."""
        last = block.size[2] - self.lanes
        with self.code.loop(start, block.size[2], self.lanes) as step:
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
        reach, spread = job.reach[0], job.spread[0]
        staged = [(s, self._sides(self.sources[s], block)) for s in job.staged]
        collected = [(r, array, self._sides(array, block)) for r, array in self.collected]
        if job.cuts:
            self.cuts.clear(block.size[1])
        with code.loop(-2 * reach, block.size[0] + 2 * spread) as z:
            with code.if_then(z < block.size[0]):
                for (source, sides), constants in zip(staged, self.shape.constants, strict=True):
                    self._stage(block, z + reach, source, sides, constants)
                if job.common:
                    with code.if_then(z >= -job.lag[0]):
                        self._compute_common(block, z)
                with code.if_then(z >= 0):
                    self._compute(block, z)
            with code.if_then(z >= 0):
                for result, array, sides in collected:
                    self._collect(block, z - spread, result, array, sides)

    def _rows(self, block: Block, before: int, after: int) -> Any:
        if self.shape.ndim < 3:
            return self.code.loop(0, 1)
        return self.code.loop(-before, block.size[1] + after)

    def _stage(self, block: Block, z: Int, source: Source, sides: Pointer, constants: Any) -> None:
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
        with self._rows(block, reach[1], reach[1]) as y:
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
                with unreal, self._vectors(block) as (x, _):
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

    def _staged(self, planes: dict[int, Pointer], cell: Int, shift: Offset, node: Node) -> Any:
        dz, dy, dx = (a + b for a, b in zip(offset_of(node), shift, strict=True))
        name = node.key[0], node.key[2]
        return load(self.fields.at(planes[dz], name, cell, dy, dx), self.lanes)

    def _compute_common(self, block: Block, z: Int) -> None:
        ring, planes = self.common, self._planes(z)
        plane = ring.plane(z)
        rows = self._rows(block, ring.margin[0], 0)
        with rows as y, self._vectors(block, -ring.margin[1]) as (x, _):
            here = y * self.fields.pitch + x
            emitters = {
                shift: self.common_emitter.cells(
                    functools.partial(self._staged, planes, here, shift)
                )
                for _, shift, _ in self.job.common
            }
            for node, shift, _ in self.job.common:
                store(ring.at(plane, node, y * ring.pitch + x), emitters[shift].vector(node))

    def _compute(self, block: Block, z: Int) -> None:
        code, job, lanes = self.code, self.job, self.lanes
        planes = self._planes(z)
        earlier = {dz: self.common.plane(z + dz) for dz in range(-job.lag[0], 1)}
        common = {use: (c.node, offset) for c in job.common for use, offset in c.uses.items()}
        cuts = self.cuts.plane(z)
        by_name = {(s.op, s.number): s for s in job.sources}
        with self._rows(block, 0, 0) as y:
            rows = {s: array.block_row(block, z, y) for s, array in self.sources.items()}
            outs = [array.block_row(block, z, y) for _, array in self.stored]
            soon = [(self.sources[s], z + job.reach[0] + 1) for s in job.staged]
            soon += [(array, z - job.spread[0]) for _, array in self.collected]
            ahead = [(array, array.block_row(block, plane, y)) for array, plane in soon]
            with self._vectors(block) as (x, repeated):
                # Staging and collecting only move data, so their waits for memory belong here.
                for array, row in ahead:
                    prefetch(row + x * array.channels, round_up(lanes * array.channels, 16))
                here = y * self.fields.pitch + x
                direct = {s: self.sources[s].cells(rows[s], x, lanes) for s in job.sources}

                def read(node: Node) -> Any:
                    if node in common:
                        name, (dz, dy, dx) = common[node]
                        cell = y * self.common.pitch + x
                        return load(self.common.at(earlier[dz], name, cell, dy, dx), lanes)
                    source, channel = by_name[node.op, node.key[0]], node.key[2]
                    if source.staged:
                        return self._staged(planes, here, (0, 0, 0), node)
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
                if self.sums:
                    self.sums.add(cells, code.lanes_from(repeated, lanes))

    def _collect(
        self, block: Block, z: Int, result: Collected, array: GridArray, sides: Pointer
    ) -> None:
        code, spread, width = self.code, self.job.spread, self.width
        planes = {
            dz: self.cuts.plane(z - dz, (z - dz).within(block.size[0]))
            for dz in range(-spread[0], spread[0] + 1)
        }

        def buffered(channel: int, x: Int) -> Pointer:
            return self.row.at(self.row.memory, (result.number, channel), x)

        to_z = array.position(0, block.start[0] + z)
        with code.if_then(to_z >= 0), self._rows(block, spread[1], spread[1]) as y:
            to_y = array.position(1, block.start[1] + y)
            with code.if_then(to_y >= 0):
                with code.loop(-self.overhang, block.size[2] + spread[2], width) as x:
                    for channel in result.taps:
                        value = self._tap_sum(result, channel, planes, y * self.cuts.pitch + x)
                        store(buffered(channel, x), value)
                row = array.row(to_z, to_y)
                first = row + (block.start[2] + array.halo[2]) * array.channels
                zero = constant(0, result.dtype, width)
                for x, fresh in self._copies(block):
                    values = [
                        load(buffered(c, x), width) if c in result.taps else zero
                        for c in range(array.channels)
                    ]
                    values = [code.select(fresh, v, zero) for v in values] if fresh else values
                    array.cells(first, x, width).store(values, add=True)
                with self._beside(block, spread[2]) as (i, x), code.if_then(sides[i] >= 0):
                    cell = row + sides[i] * array.channels
                    for c in result.taps:
                        store(cell + c, load(buffered(c, x)), add=True)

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
