"""Give each device's block of a field the cells that it needs from its neighbours."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.core import abstract, evaluate
from functad.kernels import _borders
from functad.kernels._cell import Cell
from functad.kernels._taps import has_vjp_rule


@dataclasses.dataclass(frozen=True)
class Halo:
    """The halos of one grid axis, which is split over the axes `names` of `mesh`, in that order."""

    radius: int
    boundary: str
    mesh: Any
    names: tuple[str, ...]

    def extend(self, x: Any, axis: int) -> Any:
        """Add `radius` planes to both ends of a block."""
        size, r = x.shape[axis], self.radius
        before = self._send(lax.slice_in_dim(x, size - r, size, axis=axis), 1)
        after = self._send(lax.slice_in_dim(x, 0, r, axis=axis), -1)
        if self.boundary in ("edge", "reflect"):
            first, last = _borders.sources(size, r, self.boundary)
            before = jnp.where(self._is_at(0), _borders.planes(x, first, axis), before)
            after = jnp.where(self._is_at(-1), _borders.planes(x, last, axis), after)
        return lax.concatenate([before, x, after], axis)

    def retract(self, g: Any, axis: int) -> Any:
        """The transpose of `extend`, in place: JAX's own would pad each face to a whole block."""
        size, r = g.shape[axis] - 2 * self.radius, self.radius
        before, x, after = lax.split(g, [r, size, r], axis)
        faces = [(0, self._send(after, 1)), (size - r, self._send(before, -1))]
        if self.boundary in ("edge", "reflect"):
            first, last = _borders.sources(size, r, self.boundary)
            for end, halo, targets in ((0, before, first), (-1, after, last)):
                own = jnp.where(self._is_at(end), halo, 0)
                faces += [
                    (int(to), _borders.planes(own, [i], axis)) for i, to in enumerate(targets)
                ]
        for start, face in faces:
            face += lax.slice_in_dim(x, start, start + face.shape[axis], axis=axis)
            x = lax.dynamic_update_slice_in_dim(x, face, start, axis)
        return x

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
        """A device that is sent nothing gets zeros, which is the "zero" boundary."""
        names, devices = self._ring()
        ring = devices + devices[:1] * (self.boundary == "wrap")
        return lax.ppermute(x, names, list(itertools.pairwise(ring[::step])))


@dataclasses.dataclass(frozen=True)
class Cropped:
    """Runs a backend that knows nothing of halos on fields that have them along `padded` axes.

    It computes the halo's cells too. Their windows are made up, so their derivatives may be
    infinite, which a zero cotangent would turn to NaN: going back, they see a real cell's window.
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
            [*shared, *(self._first_window(cell, x) for x in fields)],
            [*fields, real],
            [None if ct is None else grow(ct) for ct in cotangents],
            (*wanted[:n], *[False] * count, *wanted[n:], False),
        )
        return [*gradients[:n], *gradients[n + count : -1]]

    def _halo(self, cell: Cell) -> list[int]:
        return [r if axis in self.padded else 0 for axis, r in enumerate(cell.radius)]

    def _first_window(self, cell: Cell, x: Any) -> Any:
        for axis in sorted(range(cell.ndim), key=lambda axis: axis not in self.padded):
            if axis not in self.padded:
                widths = [cell.radius[axis] * (a == axis) for a in range(x.ndim)]
                x = _borders.pad(x, widths, cell.only_rule)
            x = lax.slice_in_dim(x, 0, cell.window[axis], axis=axis)
        return x


@functools.lru_cache(maxsize=64)
def _guarded(cell: Cell) -> Cell:
    """The cell with a spare window for each field, used where one more field, a mask, is false."""

    def guarded(shared: list[Any], spares: list[Any], windows: list[Any], real: Any) -> list[Any]:
        choose = functools.partial(lax.select, real[cell.radius])
        if any(map(has_vjp_rule, cell.jaxpr.eqns)):  # It may make something of a zero.
            shared = [choose(x, lax.stop_gradient(x)) for x in shared]
        return evaluate(cell.jaxpr, [*shared, *map(choose, windows, spares)])

    shared, windows = ([abstract(a) for a in xs] for xs in (cell.shared_avals, cell.window_avals))
    mask = jax.ShapeDtypeStruct(cell.window, bool)
    jaxpr = jax.make_jaxpr(guarded)(shared, windows, windows, mask)
    fields = (*cell.fields, cell.fields[0].tangent())
    return Cell(jaxpr, len(shared) + len(windows), cell.radius, fields)
