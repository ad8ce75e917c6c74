"""Which cells a thread works on, and where their neighbours are in memory.

A thread has a *strip* of one to four cells along the first grid axis, which share their loads. A
*site* is the position of a cell, counted from the thread's first cell. Threads are numbered along
the last grid axis first, so a warp reads consecutive addresses whatever the grid's shape. Every
address is brought inside its array before it is read, and a value from a position that should not
count is then replaced by a select.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from functad.codegen import BOOL, INT, CellProgram, Graph, Node, copy, widened
from functad.kernels._boundary import Field, Sides, is_constant
from functad.kernels._cell import Cell
from functad.kernels.pallas._body import Kernel, Store
from functad.kernels.pallas._target import BLOCK

Offset = tuple[int, ...]
Slab = tuple[int, int, int]  # An axis, a start and a size.
Cut = dict[Node, tuple[Any, int, int]]  # Stored values: the array, the channel, and of how many.


def shifted(a: Offset, b: Offset) -> Offset:
    return tuple(i + j for i, j in zip(a, b, strict=True))


def unravel(number: Any, shape: Sequence[int], divide: Callable = operator.truediv) -> list:
    """The index of entry `number`. `divide` must round down, as `/` does for a node."""
    digits = []
    for size in reversed(shape[1:]):
        rest = divide(number, size)
        digits.append(number - rest * size)
        number = rest
    return [number, *reversed(digits)]


class Position(NamedTuple):
    """A coordinate on an axis of `size` cells, and the least and the most that it can be."""

    at: Node
    low: int
    high: int
    size: int

    def moved(self, d: int) -> "Position":
        return Position(self.at + d, self.low + d, self.high + d, self.size)

    def from_start(self) -> Node:
        """Whether it is not before the grid."""
        return self.at >= 0 if self.low < 0 else self.at.graph.const(True, BOOL)

    def before_end(self) -> Node:
        return self.at < self.size if self.high >= self.size else self.at.graph.const(True, BOOL)

    def resolved(self, sides: Sides) -> "Position":
        """The cell that it repeats. Where a constant lies, that is the nearest cell."""
        if self.low >= 0 and self.high < self.size:
            return self
        before, after = (rule if isinstance(rule, str) else "edge" for rule in sides)
        at = self._repeated(before if self.low < 0 else after)
        if before != after and self.low < 0 and self.high >= self.size:
            at = self.before_end().select(at, self._repeated(after))
        return Position(at, 0, self.size - 1, self.size)

    def _repeated(self, rule: str) -> Node:
        at, low, high, size = self
        if rule == "edge" or size == 1:
            at = at.apply("max", 0) if low < 0 else at
            return at.apply("min", size - 1) if high >= size else at
        if rule == "wrap":
            return self._modulo(size)
        # Both mirrors are periodic. "symmetric" repeats the end cell, and "reflect" does not.
        repeats = int(rule == "symmetric")
        period = 2 * (size - 1 + repeats)
        if max(high, -low) >= period:
            at = self._modulo(period)
        elif low < 0:
            at = at.apply("max", at.like(-repeats) - at)
        return at.apply("min", at.like(period - repeats) - at) if max(high, -low) >= size else at

    def _modulo(self, period: int) -> Node:
        at, low, high, _ = self
        if low < -period or high >= 2 * period:
            at += -(low // period) * period
            return at - at / period * period
        at = (at < 0).select(at + period, at) if low < 0 else at
        return (at < period).select(at, at - period) if high >= period else at


class Sites:
    """Builds a kernel whose threads each have a `strip` of cells, for each of `steps` steps."""

    def __init__(self, cell: Cell, grid: Offset, strip: Offset, steps: int) -> None:
        counts = [-(-n // t) for n, t in zip(grid, strip, strict=True)]
        self._start(cell, grid, math.prod(counts), steps)
        self.strip: list[Offset] = list(np.ndindex(strip))
        self.origin = [i * t for i, t in zip(unravel(self.number, counts), strip, strict=True)]
        self.bounds = [(0, (count - 1) * t) for count, t in zip(counts, strip, strict=True)]

    def _start(self, cell: Cell, grid: Offset, threads: int, steps: int) -> None:
        self.cell, self.grid, self.graph = cell, grid, Graph()
        self.kernel = Kernel(threads, min(steps, -(-threads // BLOCK)))
        self.true = self.graph.const(True, BOOL)
        thread = self.graph.node("thread", INT)
        self.live = thread < threads if threads % (BLOCK * self.kernel.steps) else self.true
        # The `max` tells the compiler the sign, which makes the divisions cheaper.
        self.number = thread.apply("min", threads - 1).apply("max", 0)
        # The axes on which the cell after the last is the first.
        self.wraps: tuple[bool, ...] = (False,) * len(grid)

    def position(self, axis: int, d: int) -> Position:
        """The coordinate of the offset `d`, which may be outside the grid."""
        return Position(self.origin[axis], *self.bounds[axis], self.grid[axis]).moved(d)

    def inside_along(self, axis: int, d: int) -> Node:
        position = self.position(axis, d)
        return position.from_start() & position.before_end()

    def inside(self, offset: Offset) -> Node:
        return functools.reduce(Node.__and__, map(self.inside_along, range(len(offset)), offset))

    def coordinate(self, axis: int, d: int) -> Node:
        """That of the cell at the offset `d`: always one inside the grid."""
        rule = "wrap" if self.wraps[axis] else "edge"
        return self.position(axis, d).resolved((rule, rule)).at

    def address(self, offset: Offset) -> Node:
        return self._ravel([self.coordinate(axis, d) for axis, d in enumerate(offset)])

    def _ravel(self, coordinates: Sequence[Node]) -> Node:
        index = self.graph.const(0)
        for axis, at in enumerate(coordinates):
            index += at * math.prod(self.grid[axis + 1 :])
        return index

    def load(self, name: Any, dtype: Any, offset: Offset, channel: int = 0, width: int = 1) -> Node:
        return self.graph.node("load", dtype, name, (self.address(offset) * width + channel,))

    def window_entry(self, number: int, site: Offset, offset: Offset, channel: int) -> Node:
        """What the cell at `site` sees of a field at `offset` from itself."""
        field: Field = self.cell.fields[number]
        aval = self.cell.window_avals[number]
        positions = []
        for axis, (s, d) in enumerate(zip(site, offset, strict=True)):
            position = self.position(axis, s + d)
            if self.wraps[axis] and field.sides[axis][0] != "wrap":
                position = self.position(axis, s).resolved(("wrap", "wrap")).moved(d)
            positions.append(position)
        cells = [p.resolved(sides).at for p, sides in zip(positions, field.sides, strict=True)]
        if field.along is not None:
            return self.graph.node("load", aval.dtype, ("field", number), (cells[field.along],))
        index = self._ravel(cells) * math.prod(aval.shape[len(site) :]) + channel
        value = self.graph.node("load", aval.dtype, ("field", number), (index,))
        # A later axis's constant covers an earlier one's. Equal constants share one select.
        constants = [
            (rule, holds())
            for p, sides in zip(positions, field.sides, strict=True)
            for rule, holds in zip(sides, (p.from_start, p.before_end), strict=True)
            if is_constant(rule)
        ]
        for _, group in itertools.groupby(constants, lambda pair: repr(pair[0])):
            rules, holds = zip(*group, strict=True)
            value = functools.reduce(Node.__and__, holds).select(value, rules[0])
        return value

    def border(
        self, name: Any, dtype: Any, slab: Slab, offset: Offset, at: int, width: int
    ) -> Node:
        """Channel `at` of an array that covers only a slab of the grid, and 0 outside it."""
        axis, start, size = slab
        index, within = self.graph.const(0), self.true
        for a, (d, n) in enumerate(zip(offset, self.grid, strict=True)):
            i = self.coordinate(a, d)
            if a == axis:
                i, within, n = i - start, (i >= start) & (i < start + size), size
                i = i.apply("min", size - 1).apply("max", 0) if size > 1 else i.like(0)
            index = index * n + i
        return within.select(self.graph.node("load", dtype, name, (index * width + at,)), 0)

    def place(self, jobs: dict[Offset, list[Node]], cut: Cut) -> dict[tuple[Node, Offset], Node]:
        """The cell's nodes `jobs[offset]` for the cell at each offset. `cut` is read back."""

        def read(node: Node, site: Offset) -> Node:
            if node not in cut:
                return self._input(node, site)
            name, channel, width = cut[node]
            return self.load(name, node.dtype, site, channel, width)

        return copy(self.graph, jobs, read, cut)

    def run_program(self, roots: Sequence[Node]) -> dict[Node, Node]:
        """The cell's nodes `roots` for the thread's one cell. Unlike `place`, it takes any node."""
        (site,) = self.strip
        aliases = self.kernel.aliases
        for node in CellProgram(roots).nodes():
            if node.op in ("field", "cotangent"):
                aliases[node] = self._input(node, site)
        placed = {root: self.graph.node("alias", root.dtype, root) for root in roots}
        aliases.update({alias: root for root, alias in placed.items()})
        return placed

    def _input(self, node: Node, site: Offset) -> Node:
        number, offset, channel = node.key
        if node.op == "field":
            return self.window_entry(number, site, offset, channel)
        width = self.cell.out_avals[number].size
        return self.load((node.op, number), node.dtype, site, channel, width)

    def output(self, shape: Offset, dtype: Any, value: Callable[[int, Offset], Node]) -> None:
        """Add an output with `shape` at each cell, which holds `value(channel, offset)`."""
        kernel, width = self.kernel, math.prod(shape)
        for site in self.strip:
            mask = self.live & self.inside(site)
            for channel in range(width):
                index = self.address(site) * width + channel
                kernel.stores.append(Store(len(kernel.outputs), index, value(channel, site), mask))
        kernel.outputs.append(jax.ShapeDtypeStruct((*self.grid, *shape), dtype))

    def total(self, node: Node, placed: dict[tuple[Node, Offset], Node]) -> None:
        """Add a sum over all cells."""
        leaf = total = self.graph.node("sum", widened(node.dtype), len(self.kernel.sums))
        for site in self.strip:
            term = placed[node, site].astype(total.dtype)
            total = (self.live & self.inside(site)).select(total + term, total)
        self.kernel.sums[leaf] = total


class Halo(Sites):
    """One thread for each place within `radius` outside the grid.

    They make one box an axis: inside the grid on the axes before it, outside on it, and anywhere
    on those after.
    """

    def __init__(self, cell: Cell, grid: Offset, radius: Offset) -> None:
        padded = [n + 2 * r for n, r in zip(grid, radius, strict=True)]
        self.boxes = {a: (*grid[:a], 2 * r, *padded[a + 1 :]) for a, r in enumerate(radius) if r}
        self._start(cell, grid, sum(map(math.prod, self.boxes.values())), 1)
        self.strip = [(0,) * len(grid)]
        self.bounds = [(-r, n + r - 1) for n, r in zip(grid, radius, strict=True)]
        self.origin, first = [self.number] * len(grid), 0
        for axis, box in self.boxes.items():
            at = unravel(self.number - first, box)
            at[axis] = (at[axis] < radius[axis]).select(at[axis], at[axis] + grid[axis])
            at[axis:] = [i - r for i, r in zip(at[axis:], radius[axis:], strict=True)]
            here = self.number >= first if first else self.true
            self.origin = list(map(here.select, at, self.origin))
            first += math.prod(box)

    def output(self, shape: Offset, dtype: Any, value: Callable[[int, Offset], Node]) -> None:
        kernel, width = self.kernel, math.prod(shape)
        for channel in range(width):
            index, node = self.number * width + channel, value(channel, self.strip[0])
            kernel.stores.append(Store(len(kernel.outputs), index, node, self.live))
        kernel.outputs.append(jax.ShapeDtypeStruct((kernel.threads, *shape), widened(dtype)))
