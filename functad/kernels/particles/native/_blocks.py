"""Share out particles that add to a grid, so that no two threads ever touch one cell.

The grid is cut into blocks along one or two axes, and a counting sort lists the particles whose
corners are in each block, in their own order. A block's windows reach into the next block but no
further. So the blocks are given colours by the parity of their position, and all blocks of one
colour can run at once, in one phase.

The blocks follow from the shapes alone, so the order of every sum is the same for any number of
threads. The extra memory is one integer a particle.
"""

import dataclasses
import math
from typing import NamedTuple

from jax import ShapeDtypeStruct

from functad.codegen import INT
from functad.codegen.native import Code, Int, Pointer, Variable, put
from functad.kernels.particles._transfer import Transfer
from functad.kernels.particles.native._windows import wrapped

_PER_BLOCK = 256  # The fewest particles, on average, that are worth a block.
_PER_CHUNK = 8192  # The fewest particles that are worth a task of the sort.
_MOST_CHUNKS = 64


class Cut(NamedTuple):
    """An axis in an even number of blocks. The last also takes what is left over."""

    axis: int
    width: int
    parts: int


def _cuts(spec: Transfer, most: int) -> tuple[Cut, ...]:
    cuts: list[Cut] = []
    for axis, (size, length) in enumerate(zip(spec.window, spec.grid, strict=True)):
        is_last = bool(cuts) or axis == spec.ndim - 1
        wanted = most if is_last else max(math.isqrt(most), min(most, 4))
        width = max(size - 1, -(-length // max(wanted, 1)))
        count = length // width // 2 * 2
        if count >= 4 and len(cuts) < 2:  # With two blocks, each colour would have one task.
            cuts.append(Cut(axis, width, count))
            most //= count
    return tuple(cuts)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The blocks for `count` particles. The sort takes three phases, and each colour one more."""

    spec: Transfer
    count: int
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, spec: Transfer, count: int, most: int) -> "Blocks | None":
        """No more than `most` blocks, or `None` if one task should take all the particles."""
        cuts = _cuts(spec, min(most, count // _PER_BLOCK))
        return cls(spec, count, cuts) if cuts else None

    @property
    def total(self) -> int:
        return math.prod(cut.parts for cut in self.cuts)

    @property
    def colours(self) -> int:
        return 2 ** len(self.cuts)

    @property
    def chunks(self) -> int:
        """The sort's tasks, each of which takes a run of particles."""
        return min(-(-self.count // _PER_CHUNK), _MOST_CHUNKS)

    def buffers(self) -> list[ShapeDtypeStruct]:
        """The types of a `Sort`'s `order` and `places`."""
        shapes = (self.count,), (self.chunks + 1, self.total)
        return [ShapeDtypeStruct(shape, INT) for shape in shapes]

    def of_colour(self, colour: Int, index: Int) -> Int:
        """The number of one of a colour's blocks."""
        block = colour.code.int(0)
        stride = 1
        for cut in reversed(self.cuts):
            block += (index % (cut.parts // 2) * 2 + colour % 2) * stride
            index //= cut.parts // 2
            colour //= 2
            stride *= cut.parts
        return block

    def holding(self, corner: Pointer) -> Int:
        """The block of a particle. One outside the grid belongs with the cells that it adds to."""
        block = corner.code.int(0)
        for axis, width, count in self.cuts:
            at = corner[axis]
            at = wrapped(at, self.spec.grid[axis]) if self.spec.boundary == "wrap" else at.max(0)
            block = block * count + (at // width).min(count - 1)
        return block


@dataclasses.dataclass(frozen=True)
class Sort:
    """Writes the sort's phases.

    `places[chunk, block]` is first a count, and then the place in `order` at which that chunk's
    particles of that block begin. Its last row is where each block ends.
    """

    code: Code
    blocks: Blocks
    corners: Pointer
    order: Pointer
    places: Pointer

    def count(self, chunk: Int) -> None:
        counts = self.code.reserve(self.blocks.total, INT)
        self.code.clear(counts, self.blocks.total)
        self._advance(chunk, counts, listing=False)
        self._copy_row(counts, self.places + chunk * self.blocks.total)

    def accumulate(self) -> None:
        code, total = self.code, self.blocks.total
        running = Variable(code, code.int(0).value)
        with code.loop(0, total) as block:
            with code.loop(0, self.blocks.chunks) as chunk:
                place = self.places + (chunk * total + block)
                before = code.int(running.get())
                running.set((before + place[0]).value)
                put(place, before)
            put(self.places + (block + self.blocks.chunks * total), code.int(running.get()))

    def fill(self, chunk: Int) -> None:
        places = self.code.reserve(self.blocks.total, INT)
        self._copy_row(self.places + chunk * self.blocks.total, places)
        self._advance(chunk, places, listing=True)

    def range(self, block: Int) -> tuple[Int, Int]:
        """Where a block's particles are in `order`."""
        return self.places[block], self.places[block + self.blocks.chunks * self.blocks.total]

    def _advance(self, chunk: Int, counters: Pointer, *, listing: bool) -> None:
        """For each particle of a chunk, move its block's counter on."""
        blocks = self.blocks
        start, stop = (n * blocks.count // blocks.chunks for n in (chunk, chunk + 1))
        with self.code.loop(start, stop) as particle:
            counter = counters + blocks.holding(self.corners + particle * blocks.spec.ndim)
            place = counter[0]
            put(counter, place + 1)
            if listing:
                put(self.order + place, particle)

    def _copy_row(self, source: Pointer, target: Pointer) -> None:
        with self.code.loop(0, self.blocks.total) as block:
            put(target + block, source[block])
