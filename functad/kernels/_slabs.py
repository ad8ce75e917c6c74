"""Cut a grid into slabs, and lay each one out flat, so that a window entry is a plain slice.

A slab is a few planes of the grid. With its halo it is a block, held as `(channel, place)`. Lane
`i` is the window that starts at place `i`, so one entry of many windows is one run of places, and
the CPU's vectors stay full whatever the length of a row. The price is lanes that are no cell: those
past the end of a row or a plane, whose windows straddle two of them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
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
            if most > 0 and max(padded) <= MOST_PLACES:
                planes = Runs.cover(grid[axis], most, threaded)
                return cls(grid, radius, widths, boundary, axis, planes)
        raise ValueError(
            f"With radius={radius}, an axis or a plane of the grid {grid} has more places than 32 "
            "bits can number. Run the stencil through fd.tiled."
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

    def reader(self, field: Any) -> Callable[[Any, Any], Any]:
        """`read(block, start)`, which writes a slab of `field` over a blank or an earlier block."""
        if self._whole:
            return lambda *_: _borders.pad(self._to_block(field), self._padding, self.boundary)
        # Writing the middle and each face in place is about twice as fast as any pad.
        widths, faces = (0, *self._ordered(self.widths)), []
        corner = lambda axis, at: [
            np.int32(at if a == axis else w * (a > axis)) for a, w in enumerate(widths)
        ]
        for axis, along in enumerate(self._ordered(range(len(self.grid)))[1:], 2):
            if (r := widths[axis]) and self.boundary != "zero":
                size, earlier = self.grid[along], [w * (a < axis) for a, w in enumerate(widths)]
                sources = _borders.sources(size, r, self.boundary)
                for at, i in zip((0, r + size), sources, strict=True):
                    face = self._to_block(_borders.planes(field, i, along))
                    faces.append((_borders.pad(face, earlier, self.boundary), corner(axis, at)))

        def read(block: Any, start: Any) -> Any:
            width, length = widths[1], self.block[0] - 2 * widths[1]
            parts = [(take(field, start, length, self.axis), width)]
            for at in (0, width + length) if width else ():
                wanted = start + at - width + lax.iota("int32", width)
                parts.append((_borders.take(field, wanted, self.axis, self.boundary), at))
            for part, at in parts:
                block = lax.dynamic_update_slice(block, self._to_block(part), corner(1, at))
            for face, at in faces:
                block = lax.dynamic_update_slice(block, take(face, start, self.block[0], 1), at)
            return block

        return read

    def add(self, total: Any, block: Any, start: Any) -> Any:
        """Add the transpose of `read` to `total`, one plane of the halo after another."""
        width, axis = self.widths[self.axis], self.axis
        block = _borders.fold(block.reshape(len(block), *self.block), self._padding, self.boundary)
        block = self._from_block(block, total)
        if self._whole:
            return block
        if not width:
            return add_at(total, block, start, axis)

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
