"""Give each device's block of a field the cells that it needs from its neighbours."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from functad.core import abstract, evaluate
from functad.kernels._borders import Border, add_at
from functad.kernels._boundary import Field, Sides
from functad.kernels._cell import Cell
from functad.kernels._taps import has_vjp_rule


@dataclasses.dataclass(frozen=True)
class Halo:
    """The halos of one grid axis, which is split over the axes `names` of `mesh`, in that order.

    A block's *halo* is the `radius` planes on each side of it. With no `names`, no device is asked
    for them: they are made from the block itself, by the boundary rule.
    """

    radius: int
    sides: Sides
    mesh: Any
    names: tuple[str, ...]

    def extend(self, x: Array, axis: int) -> Array:
        """Add `radius` planes to both ends of a block."""
        size, r = x.shape[axis], self.radius
        border = Border(axis, r, self.sides)
        if not self.names:
            return border.pad(x)
        before = self._send(lax.slice_in_dim(x, size - r, size, axis=axis), 1)
        after = self._send(lax.slice_in_dim(x, 0, r, axis=axis), -1)
        if not self._wraps:
            first, last = border.halos(x, 0, size)
            before = jnp.where(self._is_at(0), first, before)
            after = jnp.where(self._is_at(-1), last, after)
        return lax.concatenate([before, x, after], axis)

    def retract(self, g: Array, axis: int) -> Array:
        """The transpose of `extend`, in place: JAX's own would pad each halo to a whole block."""
        border = Border(axis, self.radius, self.sides)
        if not self.names:
            return border.fold(g)
        before, x, after = border.split(g)
        size = x.shape[axis]
        x = add_at(x, self._send(after, 1), 0, axis)
        x = add_at(x, self._send(before, -1), size - self.radius, axis)
        if self._wraps:
            return x
        first = jnp.where(self._is_at(0), before, 0)
        last = jnp.where(self._is_at(-1), after, 0)
        return border.add_halos(x, first, last, 0, size)

    @property
    def _wraps(self) -> bool:
        return self.sides[0] == "wrap"

    def _ring(self) -> tuple[tuple[str, ...], list[int]]:
        """The names in the mesh's order, by which `ppermute` counts, and each block's device."""
        names = tuple(name for name in self.mesh.axis_names if name in self.names)
        sizes = [self.mesh.shape[name] for name in names]
        devices = np.arange(np.prod(sizes)).reshape(sizes)
        return names, devices.transpose([*map(names.index, self.names)]).ravel().tolist()

    def _is_at(self, block: int) -> Any:
        names, devices = self._ring()
        return lax.axis_index(names) == devices[block]

    def _send(self, x: Any, step: int) -> Any:
        """Send `x` to the device `step` blocks on. A device that is sent nothing gets zeros."""
        names, devices = self._ring()
        ring = devices + devices[:1] * self._wraps
        return lax.ppermute(x, names, list(itertools.pairwise(ring[::step])))


@dataclasses.dataclass(frozen=True)
class Cropped:
    """Runs a backend that knows nothing of halos on fields that have them along `padded` axes.

    The backend takes the halo's planes for cells too, and their results are cropped away. Their
    windows are not in the real grid, so their derivatives may be infinite, and a zero cotangent
    would turn that to NaN. Going back, they are therefore given the window of a real cell.
    """

    backend: Any
    padded: tuple[int, ...]

    def forward(self, cell: Cell, shared: Sequence[Any], fields: Sequence[Any]) -> list[Any]:
        inside = tuple(slice(r, -r or None) for r in self._halo(cell))
        return [y[inside] for y in self.backend.forward(cell, shared, fields)]

    def backward(
        self,
        cell: Cell,
        shared: Sequence[Any],
        fields: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        halo, n, count = self._halo(cell), cell.num_shared, len(fields)
        grow = lambda x: jnp.pad(x, [(r, r) for r in halo] + [(0, 0)] * (x.ndim - cell.ndim))
        real = grow(
            jnp.ones([s - 2 * r for s, r in zip(fields[0].shape, halo, strict=False)], bool)
        )
        gradients = self.backend.backward(
            _guarded(cell),
            [*shared, *map(functools.partial(self._first_window, cell), cell.fields, fields)],
            [*fields, real],
            [None if ct is None else grow(ct) for ct in cotangents],
            (*wanted[:n], *[False] * count, *wanted[n:], False),
        )
        return [*gradients[:n], *gradients[n + count : -1]]

    def _halo(self, cell: Cell) -> list[int]:
        return [r if axis in self.padded else 0 for axis, r in enumerate(cell.radius)]

    def _first_window(self, cell: Cell, field: Field, x: Array) -> Array:
        """The window of the block's first real cell."""
        for axis in self.padded:
            x = lax.slice_in_dim(x, 0, cell.window[axis], axis=axis)
        for axis, r in enumerate(cell.radius):
            if axis not in self.padded:
                x = Border(axis, r, field.sides[axis]).read(x, 0, 1)
        return x


@functools.lru_cache(maxsize=64)
def _guarded(cell: Cell) -> Cell:
    """The cell with a spare window for each field, used where one more field, a mask, is false."""

    def guarded(shared: list[Any], spares: list[Any], windows: list[Any], real: Any) -> list[Any]:
        choose = functools.partial(lax.select, real[cell.radius])
        # A user's backward rule may return a nonzero gradient for a zero cotangent.
        if any(map(has_vjp_rule, cell.jaxpr.eqns)):
            shared = [choose(x, lax.stop_gradient(x)) for x in shared]
        return evaluate(cell.jaxpr, [*shared, *map(choose, windows, spares)])

    shared, windows = ([abstract(a) for a in xs] for xs in (cell.shared_avals, cell.window_avals))
    mask = jax.ShapeDtypeStruct(cell.window, bool)
    jaxpr = jax.make_jaxpr(guarded)(shared, windows, windows, mask)
    fields = (*cell.fields, cell.fields[0].tangent())
    return Cell(jaxpr, len(shared) + len(windows), cell.radius, fields)
