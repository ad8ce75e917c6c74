"""Read a slab of a field together with its halo, and add the slab's gradient back.

A *slab* is a range of planes across one axis, and its *halo* is the `radius` planes on each side of
it. A halo plane that lies outside the grid is made by the field's boundary rule.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from functad.kernels._boundary import Rule, Sides, is_constant, repeated

_UNROLL = 4  # Halo planes that one step of a loop adds back.


@dataclasses.dataclass(frozen=True)
class Border:
    """How one axis of an array continues outside the grid. With no `sides`, it holds its halo."""

    axis: int
    radius: int
    sides: Sides | None

    def read(self, x: Array, start: ArrayLike, length: int) -> Array:
        """`length` planes from `start`, with their halo."""
        if self.sides is None or not self.radius:
            return take(x, start, length + 2 * self.radius, self.axis)
        before, after = self.halos(x, start, length)
        return lax.concatenate([before, take(x, start, length, self.axis), after], self.axis)

    def add(self, total: Array, slab: Array, start: ArrayLike) -> Array:
        """`total` plus the transpose of `read`."""
        if self.sides is None or not self.radius:
            return add_at(total, slab, start, self.axis)
        before, middle, after = self.split(slab)
        total = add_at(total, middle, start, self.axis)
        return self.add_halos(total, before, after, start, middle.shape[self.axis])

    def pad(self, x: Array) -> Array:
        """The whole axis with its halo, as from `numpy.pad`."""
        if self.sides is None:
            return x
        low, high = self.sides
        if is_constant(low) and repr(low) == repr(high):  # XLA fuses a pad into what reads it.
            widths = [
                (self.radius, self.radius, 0) if a == self.axis else (0, 0, 0)
                for a in range(x.ndim)
            ]
            return lax.pad(x, np.asarray(low, x.dtype), widths)
        return self.read(x, 0, x.shape[self.axis])

    def fold(self, padded: Array) -> Array:
        """The transpose of `pad`."""
        if self.sides is None or not self.radius:
            return padded
        before, middle, after = self.split(padded)
        if all(map(is_constant, self.sides)):
            return middle
        return self.add_halos(middle, before, after, 0, middle.shape[self.axis])

    def split(self, slab: Array) -> tuple[Array, Array, Array]:
        """The halo before a slab, the slab's own planes, and the halo after it."""
        end = slab.shape[self.axis] - self.radius
        bounds = (0, self.radius), (self.radius, end), (end, end + self.radius)
        before, middle, after = (lax.slice_in_dim(slab, *pair, axis=self.axis) for pair in bounds)
        return before, middle, after

    def halos(self, x: Array, start: ArrayLike, length: int) -> list[Array]:
        """The planes before a slab, and those after it."""
        found = []
        for rule, planes, real in self._sources(x, start, length):
            halo = jnp.take(x, planes, self.axis, mode="clip")
            if is_constant(rule):
                real = lax.broadcast_in_dim(real, halo.shape, [self.axis])
                halo = jnp.where(real, halo, np.asarray(rule, x.dtype))
            found.append(halo)
        return found

    def add_halos(
        self, total: Array, before: Array, after: Array, start: ArrayLike, length: int
    ) -> Array:
        """`total` plus the transpose of `halos`. A scatter would need atomics on a GPU."""
        _, planes, real = zip(*self._sources(total, start, length), strict=True)
        halos = jnp.moveaxis(lax.concatenate([before, after], self.axis), self.axis, 0)

        def add_plane(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
            values, plane, is_real = step
            values = jnp.expand_dims(jnp.where(is_real, values, 0), self.axis)
            return add_at(total, values, plane, self.axis), None

        steps = halos, jnp.concatenate(planes), jnp.concatenate(real)
        return lax.scan(add_plane, total, steps, unroll=_UNROLL)[0]

    def _sources(self, x: Array, start: ArrayLike, length: int) -> list[tuple[Rule, Array, Array]]:
        """For each side: its rule, the planes that its halo repeats, and which are no constant."""
        assert self.sides is not None
        size = jnp.asarray(x.shape[self.axis], "int32")  # It may be symbolic.
        found = []
        for rule, offset in zip(self.sides, (-self.radius, length), strict=True):
            positions = lax.iota("int32", self.radius) + start + jnp.asarray(offset, "int32")
            planes = repeated(positions, size, "edge" if is_constant(rule) else str(rule))
            found.append((rule, planes, (planes == positions) | (not is_constant(rule))))
        return found


def take(x: Array, start: ArrayLike, length: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def put(x: Array, part: Array, start: ArrayLike, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(x, part, start, axis, allow_negative_indices=False)


def add_at(total: Array, part: Array, start: ArrayLike, axis: int) -> Array:
    return put(total, take(total, start, part.shape[axis], axis) + part, start, axis)
