"""Cut a grid into slabs, and lay each one out flat, so that a window entry is a plain slice.

A slab is a few planes of the grid. With its halo it is a block, held as `(channel, place)`. Lane
`i` is the window that starts at place `i`, so one entry of many windows is one run of places, and
the CPU's vectors stay full whatever the length of a row. The price is lanes that are no cell: those
past the end of a row or a plane, whose windows straddle two of them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.kernels import _borders
from functad.kernels._runs import Runs, add_at, put, take

Shape = tuple[int, ...]
MOST_PLACES = 2**31 - 1  # Places are numbered in 32 bits.
_RADII = 8  # A slab at least this many radii thick spends little on its halo.


@dataclasses.dataclass(frozen=True)
class Slabs:
    """A grid cut across `axis`. Fields lack `widths` planes of halo at the ends of each axis."""

    grid: Shape
    radius: Shape
    widths: Shape
    boundary: str
    axis: int
    planes: Runs

    @classmethod
    def cut(
        cls, grid: Shape, radius: Shape, widths: Shape, boundary: str, cells: int, threaded: bool
    ) -> "Slabs":
        """Slabs of about `cells`, across the first axis unless its planes are too large."""
        padded = [size + 2 * r for size, r in zip(grid, radius, strict=True)]
        for axis in (0, grid.index(max(grid))):
            plane, r = math.prod(padded) // padded[axis], radius[axis]
            most = min(max(1, _RADII * r, cells // plane), MOST_PLACES // plane - 2 * r)
            if most > 0:
                planes = Runs.cover(grid[axis], most, threaded)
                return cls(grid, radius, widths, boundary, axis, planes)
        raise ValueError(
            f"With radius={radius}, one plane of the grid {grid} needs more than 2**31 cells in "
            "memory. Use a smaller radius, or run the stencil through fd.tiled."
        )

    @property
    def shape(self) -> Shape:
        """A slab's cells, with the axis that is cut first."""
        return (self.planes.length, *self._ordered(self.grid)[1:])

    @property
    def block(self) -> Shape:
        return tuple(n + 2 * r for n, r in zip(self.shape, self._ordered(self.radius), strict=True))

    @property
    def lanes(self) -> int:
        """One past the last cell's lane."""
        return int(np.ravel_multi_index([n - 1 for n in self.shape], self.block)) + 1

    def offset(self, position: Sequence[int]) -> int:
        """How far past its lane an entry of a window lies."""
        return int(np.ravel_multi_index(self._ordered(position), self.block))

    def numbers(self) -> Any:
        """Each lane's number, or -1 if it is no cell."""
        numbers = lax.iota("int32", math.prod(self.block)).reshape(self.block)
        for axis, size in enumerate(self.shape[1:], 1):
            numbers = jnp.where(lax.broadcasted_iota("int32", self.block, axis) < size, numbers, -1)
        return numbers.ravel()

    def read(self, block: Any, field: Any, start: Any) -> Any:
        """A field's block for the slab at plane `start`, written over a blank or an earlier one."""
        if self._whole:
            return _borders.pad(self._to_block(field), self._padding, self.boundary)
        # In-place writes of the middle and of each face are about twice as fast as any pad.
        width, widths = self.widths[self.axis], self._padding
        halo = lambda x, first, count: self._to_block(
            _borders.take(x, start + first + lax.iota("int32", count), self.axis, self.boundary)
        )
        write = lambda block, x, axis, at: lax.dynamic_update_slice(
            block, x, [np.int32(at if a == axis else w * (a > axis)) for a, w in enumerate(widths)]
        )
        length = self.block[0] - 2 * width
        block = write(block, self._to_block(take(field, start, length, self.axis)), 1, width)
        for first in (-width, length) if width else ():
            block = write(block, halo(field, first, width), 1, width + first)
        for axis, along in enumerate(self._ordered(range(len(self.grid))), 1):
            if widths[axis] and self.boundary != "zero":
                size, r = self.grid[along], widths[axis]
                faces = _borders.sources(size, r, self.boundary)
                for at, indices in zip((0, r + size), faces, strict=True):
                    face = halo(_borders.planes(field, indices, along), -width, self.block[0])
                    earlier = [w * (a < axis) for a, w in enumerate(widths)]
                    block = write(block, _borders.pad(face, earlier, self.boundary), axis, at)
        return block

    def add(self, total: Any, block: Any, start: Any) -> Any:
        """Add the transpose of `read` to `total`, one plane of the halo after another."""
        width, axis = self.widths[self.axis], self.axis
        block = _borders.fold(block.reshape(len(block), *self.block), self._padding, self.boundary)
        block = self._from_block(block, total)
        if self._whole or not width:
            return block if self._whole else add_at(total, block, start, axis)

        def add_plane(total: Any, i: Any) -> tuple[Any, None]:
            target, real = _borders.source(start - width + i, self.planes.size, self.boundary)
            return add_at(total, jnp.where(real, take(block, i, 1, axis), 0), target, axis), None

        total = add_at(total, take(block, np.int32(width), self.shape[0], axis), start, axis)
        halo = np.r_[:width, self.block[0] - width : self.block[0]].astype("int32")
        return lax.scan(add_plane, total, halo, unroll=2)[0]

    def write(self, out: Any, lanes: Any, start: Any) -> Any:
        """Put the cells among `lanes`, which is as long as a block, into `out`."""
        block = lanes.reshape(len(lanes), *self.block)
        cells = lax.slice(block, [0] * block.ndim, (len(lanes), *self.shape))
        return put(out, self._from_block(cells, out), start, self.axis)

    def blank(self, x: Any) -> Any:
        """A block of zeros, with the channels of `x`."""
        return jnp.zeros((math.prod(x.shape[len(self.grid) :]), *self.block), x.dtype)

    def fill(self, blank: Any, x: Any, start: Any) -> Any:
        """Put the slab's cells of `x` at their lanes. Other lanes keep their values."""
        return put(blank, self._to_block(take(x, start, self.shape[0], self.axis)), np.int32(0))

    def flat(self, block: Any) -> Any:
        return block.reshape(len(block), math.prod(self.block))

    @property
    def _whole(self) -> bool:
        return self.planes.length == self.planes.size

    @property
    def _padding(self) -> Shape:
        """The widths to pad a block by. A slab among others finds its first halo in the field."""
        width, *others = self._ordered(self.widths)
        return (0, width * self._whole, *others)

    def _ordered(self, values: Sequence[int]) -> Shape:
        return (values[self.axis], *values[: self.axis], *values[self.axis + 1 :])

    def _to_block(self, x: Any) -> Any:
        ndim = len(self.grid)
        x = x.reshape(*x.shape[:ndim], math.prod(x.shape[ndim:]))
        return jnp.moveaxis(x, (ndim, self.axis), (0, 1))

    def _from_block(self, x: Any, like: Any) -> Any:
        ndim = len(self.grid)
        x = jnp.moveaxis(x, (0, 1), (ndim, self.axis))
        return x.reshape(*x.shape[:ndim], *like.shape[ndim:])
