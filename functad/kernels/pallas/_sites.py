"""Which cells a thread works on, and where their neighbours are in memory.

Threads are numbered along the last grid axis first, so a warp reads consecutive addresses whatever
the grid's shape. An *offset* is counted from the thread's first cell. Every address is brought
inside its array before it is read, and what must not count is then selected away.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from functad.codegen import BOOL, INT, Graph, Node, copy, widened
from functad.kernels._cell import Cell
from functad.kernels.pallas._body import LANES, Kernel

Offset = tuple[int, ...]
Slab = tuple[int, int, int]  # An axis, a start and a size.
Cut = dict[Node, tuple[Any, int, int]]  # Stored values: the array, the channel, and of how many.


def shifted(a: Offset, b: Offset) -> Offset:
    return tuple(i + j for i, j in zip(a, b, strict=True))


def _unravel(number: Node, shape: Sequence[int]) -> list[Node]:
    digits = []
    for size in reversed(shape[1:]):
        rest = number / size
        digits.append(number - rest * size)
        number = rest
    return [number, *reversed(digits)]


class Sites:
    """Builds a kernel whose threads each have a `tile` of cells, for each of `steps` steps."""

    def __init__(self, cell: Cell, grid: Offset, tile: Offset, steps: int, lanes: int) -> None:
        counts = [-(-n // t) for n, t in zip(grid, tile, strict=True)]
        self._start(cell, grid, math.prod(counts), steps, lanes)
        self.tile: list[Offset] = list(np.ndindex(tile))
        self.origin = [i * t for i, t in zip(_unravel(self.number, counts), tile, strict=True)]
        self.bounds = [(0, (count - 1) * t) for count, t in zip(counts, tile, strict=True)]

    def _start(self, cell: Cell, grid: Offset, threads: int, steps: int, lanes: int) -> None:
        self.cell, self.grid, self.graph = cell, grid, Graph()
        self.kernel = Kernel(threads, min(steps, -(-threads // lanes)), lanes)
        self.true = self.graph.const(True, BOOL)
        thread = self.graph.node("thread", INT)
        self.live = thread < threads if threads % (lanes * self.kernel.steps) else self.true
        # The `max` tells the compiler the sign, which makes the divisions cheaper.
        self.number = thread.apply("min", threads - 1).apply("max", 0)
        self.address = functools.cache(self._address)

    def inside_along(self, axis: int, d: int) -> Node:
        at, (low, high), n = self.origin[axis], self.bounds[axis], self.grid[axis]
        above = at >= -d if low + d < 0 else self.true
        return above & (at < n - d if high + d >= n else self.true)

    def inside(self, offset: Offset) -> Node:
        return functools.reduce(Node.__and__, map(self.inside_along, range(len(offset)), offset))

    def coordinate(self, axis: int, d: int, boundary: str) -> Node:
        """The place on `axis` that stands for offset `d`: always one inside the grid."""
        at, (low, high), n = self.origin[axis], self.bounds[axis], self.grid[axis]
        if low + d >= 0 and high + d < n:
            return at + d
        if boundary == "wrap":
            at += d % n
            return (at < n).select(at, at - n)
        at, low, high = at + d, low + d, high + d
        if boundary == "reflect":
            at = at.apply("max", at.like(0) - at) if low < 0 else at
            at = at.apply("min", at.like(2 * n - 2) - at) if max(high, -low) >= n else at
            return at.apply("max", 0) if max(high, -low) > 2 * n - 2 else at
        at = at.apply("max", 0) if low < 0 else at
        return at.apply("min", n - 1) if high >= n else at

    def _address(self, offset: Offset) -> Node:
        index = self.graph.const(0)
        for axis, d in enumerate(offset):
            stride = math.prod(self.grid[axis + 1 :])
            index += self.coordinate(axis, d, self.cell.only_rule) * stride
        return index

    def load(self, name: Any, dtype: Any, offset: Offset, channel: int = 0, width: int = 1) -> Node:
        return self.graph.node("load", dtype, name, (self.address(offset) * width + channel,))

    def border(
        self, name: Any, dtype: Any, slab: Slab, offset: Offset, at: int, width: int
    ) -> Node:
        """Channel `at` of an array that covers only a slab of the grid, and 0 outside it."""
        axis, start, size = slab
        index, within = self.graph.const(0), self.true
        for a, (d, n) in enumerate(zip(offset, self.grid, strict=True)):
            i = self.coordinate(a, d, "edge")
            if a == axis:
                i, within, n = i - start, (i >= start) & (i < start + size), size
                i = i.apply("min", size - 1).apply("max", 0) if size > 1 else i.like(0)
            index = index * n + i
        return within.select(self.graph.node("load", dtype, name, (index * width + at,)), 0)

    def place(self, jobs: dict[Offset, list[Node]], cut: Cut) -> dict[tuple[Node, Offset], Node]:
        """The cell's nodes `jobs[offset]` for the cell at each offset. `cut` is read back."""

        def read(node: Node, site: Offset) -> Node:
            if node in cut:
                name, channel, width = cut[node]
                return self.load(name, node.dtype, site, channel, width)
            number, offset, channel = node.key
            if node.op == "cotangent":
                width = self.cell.out_avals[number].size
                return self.load((node.op, number), node.dtype, site, channel, width)
            width = math.prod(self.cell.window_avals[number].shape[len(site) :])
            at = shifted(site, offset)
            value = self.load((node.op, number), node.dtype, at, channel, width)
            return self.inside(at).select(value, 0) if self.cell.only_rule == "zero" else value

        return copy(self.graph, jobs, read, cut)

    def output(self, shape: Offset, dtype: Any, value: Callable[[int, Offset], Node]) -> None:
        """Add an output with `shape` at each cell, which holds `value(channel, offset)`."""
        kernel, width = self.kernel, math.prod(shape)
        for site in self.tile:
            mask = self.live & self.inside(site)
            for channel in range(width):
                index = self.address(site) * width + channel
                kernel.stores.append((len(kernel.outputs), index, value(channel, site), mask))
        kernel.outputs.append(jax.ShapeDtypeStruct((*self.grid, *shape), dtype))

    def total(self, node: Node, placed: dict[tuple[Node, Offset], Node]) -> None:
        """Add a sum over all cells."""
        leaf = total = self.graph.node("sum", widened(node.dtype), len(self.kernel.sums))
        for site in self.tile:
            term = placed[node, site].astype(total.dtype)
            total = (self.live & self.inside(site)).select(total + term, total)
        self.kernel.sums[leaf] = total


class Halo(Sites):
    """One thread for each place within the radius outside the grid.

    They make one box an axis: inside the grid on the axes before it, outside on it, and anywhere
    on those after.
    """

    def __init__(self, cell: Cell, grid: Offset) -> None:
        radius = cell.radius
        padded = [n + 2 * r for n, r in zip(grid, radius, strict=True)]
        self.boxes = {a: (*grid[:a], 2 * r, *padded[a + 1 :]) for a, r in enumerate(radius) if r}
        self._start(cell, grid, sum(map(math.prod, self.boxes.values())), 1, LANES)
        self.tile = [(0,) * len(grid)]
        self.bounds = [(-r, n + r - 1) for n, r in zip(grid, radius, strict=True)]
        self.origin, first = [self.number] * len(grid), 0
        for axis, box in self.boxes.items():
            at = _unravel(self.number - first, box)
            at[axis] = (at[axis] < radius[axis]).select(at[axis], at[axis] + grid[axis])
            at[axis:] = [i - r for i, r in zip(at[axis:], radius[axis:], strict=True)]
            here = self.number >= first if first else self.true
            self.origin = list(map(here.select, at, self.origin))
            first += math.prod(box)

    def output(self, shape: Offset, dtype: Any, value: Callable[[int, Offset], Node]) -> None:
        kernel, width = self.kernel, math.prod(shape)
        for channel in range(width):
            index, node = self.number * width + channel, value(channel, self.tile[0])
            kernel.stores.append((len(kernel.outputs), index, node, self.live))
        kernel.outputs.append(jax.ShapeDtypeStruct((kernel.threads, *shape), widened(dtype)))
