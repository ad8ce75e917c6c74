"""Where the tiles lie.

Each tile owns a *core*, and the cores partition the grid. It is computed from a *window*, which has
one shape for all tiles and reaches a halo beyond the core. At a border of the volume the window
slides inward instead of being padded, so its border is the volume's, and the function applies its
own boundary rule there, whatever that is. On a periodic axis the window wraps round instead.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Box = tuple[slice, ...]

_ROW = 32  # On a CPU, stencils took 1.5 to 2 times as long a cell on rows of other lengths.


class Span(NamedTuple):
    """A tile along one axis: its core is `[low, high)`, and its window begins at `start`."""

    low: int
    high: int
    start: int


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int
    halo: int
    periodic: bool
    core: int
    lead: int = 0  # How much longer the cores at the two ends may be: they need only one halo.

    @property
    def window(self) -> int:
        # Never 1, which would broadcast and so could trace to another program.
        return min(self.size, max(2, self.core + 2 * self.halo))

    @property
    def count(self) -> int:
        return 1 if self.window == self.size else -(-(self.size - 2 * self.lead) // self.core)

    def span(self, n: int) -> Span:
        low = self.lead + n * self.core if n else 0
        high = self.lead + (n + 1) * self.core if n < self.count - 1 else self.size
        if self.periodic and self.count > 1:
            return Span(low, high, low - self.halo)
        return Span(low, high, min(max(low - self.halo, 0), self.size - self.window))


@dataclasses.dataclass(frozen=True)
class Tile:
    axes: tuple[Axis, ...]
    spans: tuple[Span, ...]

    @property
    def core(self) -> Box:
        """The core's place in the volume."""
        return tuple(slice(s.low, s.high) for s in self.spans)

    @property
    def inner(self) -> Box:
        """The core's place in the window."""
        return tuple(slice(s.low - s.start, s.high - s.start) for s in self.spans)

    @property
    def window(self) -> tuple[int, ...]:
        return window_of(self.axes)

    def pieces(self) -> Iterator[tuple[Box, Box]]:
        """The window as plain boxes: each one's place in the volume, and in the window."""

        def along(axis: Axis, span: Span) -> list[tuple[slice, slice]]:
            start = span.start % axis.size
            first = min(axis.window, axis.size - start)
            pieces = [(slice(start, start + first), slice(0, first))]
            if first < axis.window:
                pieces.append((slice(0, axis.window - first), slice(first, axis.window)))
            return pieces

        for piece in itertools.product(*map(along, self.axes, self.spans)):
            yield tuple(p[0] for p in piece), tuple(p[1] for p in piece)


def window_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.window for axis in axes)


def tile_at(axes: Sequence[Axis], index: Sequence[int]) -> Tile:
    return Tile(tuple(axes), tuple(map(Axis.span, axes, index)))


def tiles(axes: Sequence[Axis]) -> Iterator[Tile]:
    return (tile_at(axes, i) for i in itertools.product(*(range(a.count) for a in axes)))


def tile_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.count for axis in axes)


def cheapest(axes: Sequence[Axis], cells: float) -> tuple[Axis, ...]:
    """The cores that cost least with windows of at most `cells` cells, or else the smallest."""

    def options(axis: Axis) -> list[Axis]:
        counts = {*range(1, 25), *np.geomspace(1, axis.size, 40).round().astype(int).tolist()}
        cores = {max(1, -(-(axis.size - 2 * axis.lead) // n)) for n in counts}
        even = {-(-(core + 2 * axis.halo) // _ROW) * _ROW - 2 * axis.halo for core in cores}
        return [dataclasses.replace(axis, core=core) for core in sorted(cores | even)]

    choices = list(map(options, axes))
    windows = np.ix_(*([float(a.window) for a in some] for some in choices))
    counts = np.ix_(*([float(a.count) for a in some] for some in choices))
    size = np.asarray(math.prod(windows))
    # Besides its cells, a tile pays for each row that it reads and for being dispatched.
    cost = math.prod(counts) * (size + 8 * size / windows[-1] + 10_000)
    cost = cost * np.where(windows[-1] % _ROW, 1.5, 1)
    cost = np.where(math.prod(counts) == 1, 0, cost)  # What fits whole is not cut.
    best = np.where(size <= max(cells, size.min()), cost, np.inf).argmin()
    return tuple(c[i] for c, i in zip(choices, np.unravel_index(best, size.shape), strict=True))
