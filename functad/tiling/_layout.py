"""Where the tiles lie.

The tiles partition the grid. Each is computed from a *patch*, which has one shape for all tiles and
reaches a halo beyond the tile. At a border of the volume the patch slides inward instead of being
padded, so its border is the volume's, and the function applies its own boundary rule there,
whatever that is. On a periodic axis the patch wraps round instead.

A function with strides treats cells alike only if they are a multiple of `align` apart. So every
patch starts at such a multiple, and is shorter than the volume by one.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Box = tuple[slice, ...]


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


class Span(NamedTuple):
    """A tile along one axis: it is `[low, high)`, and its patch begins at `start`."""

    low: int
    high: int
    start: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """One grid axis. `halo`, `tile` and `lead` are multiples of `align`."""

    size: int
    halo: int
    periodic: bool
    tile: int
    lead: int = 0  # How much longer the tiles at the two ends may be: they need only one halo.
    align: int = 1
    least: int = 1  # The shortest patch that the function can run on.

    @property
    def patch(self) -> int:
        spare = self.size - max(self.least, self.tile + 2 * self.halo)
        return self.size - max(spare, 0) // self.align * self.align

    @property
    def count(self) -> int:
        return 1 if self.patch == self.size else -(-(self.size - 2 * self.lead) // self.tile)

    def span(self, n: int) -> Span:
        low = self.lead + n * self.tile if n else 0
        high = self.lead + (n + 1) * self.tile if n < self.count - 1 else self.size
        if self.periodic and self.count > 1:
            return Span(low, high, low - self.halo)
        return Span(low, high, min(max(low - self.halo, 0), self.size - self.patch))

    def by_last_reader(self, n: int) -> list[tuple[slice, int]]:
        """Tile `n` in parts, each with the last tile whose halo holds any of it."""
        low, high, _ = self.span(n)
        last = self.count - 1
        inner = max(low, high - self.halo) if n < last else high
        neighbour = min(last, n + -(-self.halo // self.tile))
        # The last tiles' halos wrap round to the first cells.
        wrapped = min(max(low, self.halo), high) if self.periodic else low
        inner = max(inner, wrapped)
        parts = [(low, wrapped, last), (wrapped, inner, n), (inner, high, neighbour)]
        return [(slice(start, stop), reader) for start, stop, reader in parts if start < stop]


@dataclasses.dataclass(frozen=True)
class Tile:
    axes: tuple[Axis, ...]
    index: tuple[int, ...]

    @property
    def spans(self) -> list[Span]:
        return list(map(Axis.span, self.axes, self.index))

    @property
    def box(self) -> Box:
        """The tile's place in the volume."""
        return tuple(slice(s.low, s.high) for s in self.spans)

    def in_patch(self, box: Box) -> Box:
        """The place in the patch of the tile, or of a part of it."""
        pairs = zip(box, self.spans, strict=True)
        return tuple(slice(part.start - s.start, part.stop - s.start) for part, s in pairs)

    def pieces(self) -> Iterator[tuple[Box, Box]]:
        """The patch as plain boxes: each one's place in the volume, and in the patch."""

        def along(axis: Axis, span: Span) -> list[tuple[slice, slice]]:
            start = span.start % axis.size
            first = min(axis.patch, axis.size - start)
            pieces = [(slice(start, start + first), slice(0, first))]
            if first < axis.patch:
                pieces.append((slice(0, axis.patch - first), slice(first, axis.patch)))
            return pieces

        for piece in itertools.product(*map(along, self.axes, self.spans)):
            yield tuple(p[0] for p in piece), tuple(p[1] for p in piece)

    def by_last_reader(self) -> Iterator[tuple[Box, tuple[int, ...]]]:
        """The tile in boxes, each with the index of the last tile that needs its cells."""
        for parts in itertools.product(*map(Axis.by_last_reader, self.axes, self.index)):
            yield tuple(p[0] for p in parts), tuple(p[1] for p in parts)


def patch_shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.patch for axis in axes)


def tiles(axes: Sequence[Axis]) -> Iterator[Tile]:
    """All tiles, in the order of their indices."""
    return (Tile(tuple(axes), i) for i in itertools.product(*(range(a.count) for a in axes)))


def tile_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.count for axis in axes)


def cheapest(axes: Sequence[Axis], cells: float) -> tuple[Axis, ...]:
    """The tiles that cost least with patches of at most `cells` cells, or else the smallest."""

    def options(axis: Axis) -> list[Axis]:
        counts = {*range(1, 25), *np.geomspace(1, axis.size, 40).round().astype(int).tolist()}
        lengths = {max(1, -(-(axis.size - 2 * axis.lead) // n)) for n in counts}
        aligned = sorted({round_up(length, axis.align) for length in lengths})
        return [dataclasses.replace(axis, tile=length) for length in aligned]

    choices = list(map(options, axes))
    patches = np.ix_(*([float(a.patch) for a in some] for some in choices))
    counts = np.ix_(*([float(a.count) for a in some] for some in choices))
    size = np.asarray(math.prod(patches))
    # Besides its cells, a tile pays for each row that it reads and for being dispatched.
    cost = math.prod(counts) * (size + 8 * size / patches[-1] + 10_000)
    cost = np.where(math.prod(counts) == 1, 0, cost)  # What fits whole is not cut.
    best = np.where(size <= max(cells, size.min()), cost, np.inf).argmin()
    return tuple(c[i] for c, i in zip(choices, np.unravel_index(best, size.shape), strict=True))
