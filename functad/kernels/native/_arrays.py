"""The memory that a kernel works on: the caller's arrays, and rings of planes in scratch."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functad.codegen.native import (
    Cells,
    Code,
    Index,
    Int,
    Pointer,
    constant,
    held_as,
    round_up,
    store,
)
from functad.kernels._boundary import Sides, is_constant, sources

LOW, HIGH = -1, -2  # In place of a position: the constant before an axis, and the one after it.


class Block(NamedTuple):
    """A box of cells, by z, y and x."""

    start: Sequence[Int]
    size: Sequence[Int]


def boundary_table(size: int, halo: int, reach: int, sides: Sides) -> list[int]:
    """For the `reach` positions on each side of an axis: the entry of the field that each shows.

    `halo` is how many entries the field has there already, from a neighbouring device.
    """
    if halo:
        return [*range(halo - reach, halo), *range(halo + size, halo + size + reach)]
    found = sources(size, reach, sides).tolist()
    return [HIGH if at < 0 and i >= reach else at for i, at in enumerate(found)]


def constants_of(sides: Sequence[Sides]) -> tuple[tuple[object, object], ...]:
    """All that a kernel's code knows of a field's boundary."""
    return tuple((a if is_constant(a) else 0, b if is_constant(b) else 0) for a, b in sides)


@dataclasses.dataclass(frozen=True)
class GridArray:
    """An operand or a result with the axes z, y, x and channels.

    It has `halo` more cells than the grid at both ends of each axis. `tables` holds a
    `boundary_table` of `reach` for each axis.
    """

    data: Pointer
    channels: int
    grid: Sequence[Int]
    halo: Sequence[Index] = (0, 0, 0)
    tables: Sequence[Pointer] = ()
    reach: Sequence[int] = (0, 0, 0)

    def position(self, axis: int, at: Int) -> Int:
        """The array's entry for a position in the grid or near it, or `LOW` or `HIGH`."""
        size, reach = self.grid[axis], self.reach[axis]
        if not reach:
            return at + self.halo[axis]
        inside = at.within(size)
        outside = (at + reach).where(at < 0, at - size + reach)
        return (at + self.halo[axis]).where(
            inside, self.tables[axis][at.code.int(0).where(inside, outside)]
        )

    def extent(self, axis: int) -> Int:
        return self.grid[axis] + self.halo[axis] + self.halo[axis]

    def row(self, z: Int, y: Int) -> Pointer:
        """The start of a row, given by the array's own positions."""
        return self.data + (z * self.extent(1) + y) * self.row_length()

    def block_row(self, block: Block, z: Int, y: Int) -> Pointer:
        """The block's first cell in one of its rows."""
        at = [start + halo for start, halo in zip(block.start, self.halo, strict=True)]
        return self.row(at[0] + z, at[1] + y) + at[2] * self.channels

    def cells(self, row: Pointer, x: Index, lanes: int) -> Cells:
        return Cells(row + x * self.channels, self.channels, lanes)

    def row_length(self) -> Int:
        return self.extent(2) * self.channels


class Ring:
    """The last `depth` planes of a block, of some arrays that have one number a cell.

    All strides are constants, so that a neighbour is read at a fixed distance from one address.
    Each plane has a `margin` along y and x around the block, whose first cell is aligned.
    """

    def __init__(
        self,
        code: Code,
        dtypes: Mapping[Any, np.dtype],
        depth: int,
        largest: Sequence[int],
        margin: Sequence[int],
    ) -> None:
        self.code = code
        self.depth = depth
        self.margin = margin
        self.dtypes = {name: held_as(dtype) for name, dtype in dtypes.items()}
        self.left = round_up(margin[1], 16)
        # With an odd number of cache lines in a row, the rows do not compete for a cache set.
        self.pitch = (round_up(largest[2], 16) + 2 * self.left) // 16 * 16 | 16
        self.starts: dict[Hashable, int] = {}
        self.plane_bytes = 0
        for name, dtype in self.dtypes.items():
            self.starts[name] = self.plane_bytes
            count = (largest[1] + 2 * margin[0]) * self.pitch
            self.plane_bytes += round_up(count * dtype.itemsize, 64) | 64
        self.plane_bytes |= 64
        self.memory = code.reserve(self.plane_bytes * (depth + 1), np.uint8)

    def plane(self, z: Int, valid: object = None) -> Pointer:
        """The slot of plane `z`, which may be negative. If not `valid`, a spare slot."""
        slot = (z + self.depth * 2**23) % self.depth
        return (
            self.memory
            + (slot if valid is None else slot.where(valid, self.depth)) * self.plane_bytes
        )

    def at(self, plane: Pointer, name: Hashable, cell: Index, dy: int = 0, dx: int = 0) -> Pointer:
        """The entry at `(dy, dx)` from the one numbered `cell`, which is `y * pitch + x`."""
        dtype = self.dtypes[name]
        base = Pointer(self.code, plane.address, dtype) + cell
        first = self.starts[name] // dtype.itemsize + self.margin[0] * self.pitch + self.left
        return base + (first + dy * self.pitch + dx)

    def clear(self, block: Block) -> None:
        """Zero every slot, as far as the block and its margins reach."""
        code, margin = self.code, self.margin[0]
        with code.loop(0, self.depth + 1) as slot, code.loop(-margin, block.size[1] + margin) as y:
            self.clear_row(block, self.memory + slot * self.plane_bytes, y)

    def clear_row(self, block: Block, plane: Pointer, y: Int) -> None:
        with self.code.loop(-self.left, block.size[2] + self.left, 16) as x:
            for name, dtype in self.dtypes.items():
                store(self.at(plane, name, y * self.pitch + x), constant(0, dtype, 16))
