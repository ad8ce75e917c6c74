"""The XLA backend: a loop over tiles, each computed from shifted slices of the padded fields.

Going back, each tile is computed again and differentiated against its taps. Their cotangents are
added into a padded gradient where the taps were read, one after another, so the order of every
sum is fixed. Fields are held with their channels first and flat: `(channel, *grid)`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from functad.kernels import _borders, _lanes
from functad.kernels._cell import Cell
from functad.kernels._taps import Plan, Tap, split
from functad.kernels._tiles import Shape, cover
from functad.transforms._jaxpr import equations

# What one tile's values may take: on a CPU they should stay in the cache, and on an accelerator
# each operation must be large enough to hide its launch.
CPU_TILE_BYTES = 6 << 20
GPU_TILE_BYTES = 512 << 20
_UNROLL = 32  # A tap of more runs than this is added back by a loop, to bound the compile time.


@dataclasses.dataclass(frozen=True)
class Xla:
    """The backend. Along the grid axes in `padded`, fields and their gradients include halos."""

    cpu: bool
    padded: tuple[int, ...] = ()

    def forward(self, cell: Cell, shared: Sequence[Any], fields: Sequence[Any]) -> list[Any]:
        plan, grid = split(cell, (True,) * len(cell.out_avals)), self._grid(cell, fields)
        sources = [self._pad(cell, x) for x in fields]
        uniform = [*plan.constants, *shared]

        def compute(at: list[Any], tile: Shape) -> list[Any]:
            taps = [_read(sources[tap.field], tap, at, tile) for tap in plan.taps]
            ys = zip(_lanes.run(plan.body, uniform, taps, tile), cell.out_avals, strict=True)
            return [_cells_first(y, tile, aval.dtype) for y, aval in ys]

        def write(outs: list[Any], ys: list[Any], at: list[Any]) -> list[Any]:
            return [_update(out, y, _start(at, out)) for out, y in zip(outs, ys, strict=True)]

        # XLA fuses a tile's computation into the write that follows it, and runs that on one core.
        # So each tile is written one step later. The first write, of zeros, is overwritten.
        def step(state: Any, at: list[Any], tile: Shape) -> Any:
            return write(*state), compute(at, tile), at

        zeros = lambda shape: [jnp.zeros(shape + aval.shape, aval.dtype) for aval in cell.out_avals]
        outs = zeros(grid)
        for tiles in cover(grid, self.tile_cells(cell), self.cpu):
            outs = write(*tiles.sweep(step, (outs, zeros(tiles.shape), tiles.corner(0))))
        return outs

    def backward(
        self,
        cell: Cell,
        shared: Sequence[Any],
        fields: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        plan = split(cell, tuple(ct is not None for ct in cotangents))
        sources = [self._pad(cell, x) for x in fields]
        n = cell.num_shared
        active = [*wanted[:n], *(wanted[n + tap.field] for tap in plan.taps)]
        shared = [_lanes.widen(x) for x in shared]

        def step(totals: list[Any], at: list[Any], tile: Shape) -> list[Any]:
            inputs = [*shared, *(_read(sources[tap.field], tap, at, tile) for tap in plan.taps)]

            def body(chosen: list[Any]) -> list[Any]:
                xs = [x if c is None else c for x, c in zip(inputs, chosen, strict=True)]
                return _lanes.run(plan.body, [*plan.constants, *xs[:n]], xs[n:], tile, self.cpu)

            _, pullback = jax.vjp(body, _keep(inputs, active))
            (grads,) = pullback([_cells_last(ct, at, tile) for ct in cotangents if ct is not None])
            totals = [t + grads[i] if i < n and wanted[i] else t for i, t in enumerate(totals)]
            for field in range(len(fields)):
                parts = [p for p in zip(plan.taps, grads[n:], strict=True) if p[0].field == field]
                if wanted[n + field]:
                    totals[n + field] = self._add(cell, totals[n + field], parts, at, tile)
            return totals

        zeros = lambda x: jnp.zeros(x.shape, _lanes.wide(x.dtype))
        totals = jax.tree.map(zeros, _keep([*shared, *sources], wanted))
        for tiles in cover(self._grid(cell, fields), self.tile_cells(cell), self.cpu):
            totals = tiles.sweep(step, totals)
        for i, x in enumerate(fields, n):
            if wanted[i]:
                folded = _borders.fold(totals[i], (0, *self._widths(cell)), cell.boundary)
                totals[i] = jnp.moveaxis(folded, 0, -1).reshape(x.shape)
        pairs = zip(totals, cell.jaxpr.in_avals, strict=True)
        return [None if g is None else g.astype(aval.dtype) for g, aval in pairs]

    def _widths(self, cell: Cell) -> Shape:
        return tuple(0 if axis in self.padded else r for axis, r in enumerate(cell.radius))

    def _grid(self, cell: Cell, fields: Sequence[Any]) -> Shape:
        axes = zip(fields[0].shape, cell.radius, self._widths(cell), strict=False)
        return tuple(size - 2 * (r - width) for size, r, width in axes)

    def _pad(self, cell: Cell, x: Any) -> Any:
        x = jnp.moveaxis(x.reshape(*x.shape[: cell.ndim], math.prod(x.shape[cell.ndim :])), -1, 0)
        return _borders.pad(x, (0, *self._widths(cell)), cell.boundary)

    def tile_cells(self, cell: Cell) -> int:
        """The most cells that a tile may hold."""
        plan = split(cell, (True,) * len(cell.out_avals))
        return max(1, (CPU_TILE_BYTES if self.cpu else GPU_TILE_BYTES) // _bytes_a_cell(plan))

    def _add(self, cell: Cell, total: Any, parts: list[Any], at: list[Any], tile: Shape) -> Any:
        """Add the cotangents of one field's taps where the taps were read."""
        runs: dict[tuple[Shape, int], Any] = {}
        for tap, ct in parts:
            ct = ct.reshape(len(tap.starts), tap.width, *tile)
            if len(tap.starts) > _UNROLL:
                add = lambda total, x: (_add_at(total, x[1], _shift(x[0], at)), None)
                total, _ = lax.scan(add, total, (np.array(tap.starts, np.int32), ct))
                continue
            for i, start in enumerate(tap.starts):
                key = start, tap.width
                runs[key] = runs[key] + ct[i] if key in runs else ct[i]
        if self.cpu or not runs:  # A CPU's pad branches at each element.
            for (start, _), ct in runs.items():
                total = _add_at(total, ct, _shift(start, at))
            return total
        # A GPU fuses all this into one kernel.
        block = (len(total), *(t + 2 * r for t, r in zip(tile, cell.radius, strict=True)))
        padded = [
            jnp.pad(ct, [(s, b - c - s) for s, b, c in zip(start, block, ct.shape, strict=True)])
            for (start, _), ct in runs.items()
        ]
        return _add_at(total, functools.reduce(jnp.add, padded), [np.int32(0), *at])


def _keep(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [x if keep else None for x, keep in zip(values, mask, strict=True)]


def _bytes_a_cell(plan: Plan) -> int:
    """A guess at what a tile keeps alive, from the values that differ between cells."""
    size = lambda vs: sum(v.aval.size * max(4, v.aval.dtype.itemsize) for v in vs)
    varying: set[Any] = set(plan.body.invars[len(plan.body.invars) - len(plan.taps) :])
    total = size(varying)
    for eqn in plan.body.eqns:
        if any(isinstance(v, core.Var) and v in varying for v in eqn.invars):
            varying.update(eqn.outvars)
            # Many elementwise results are fused away; a loop keeps each step's going back.
            total += size(eqn.outvars) // (2 if eqn.primitive.name in _lanes.ELEMENTWISE else 1)
            for inner in core.jaxprs_in_params(eqn.params):
                steps = eqn.params.get("length", 1)
                # Shared operands may be repeated for each cell too.
                total += size(eqn.invars) + steps * sum(size(e.outvars) for e in equations(inner))
    return max(4, total)


def _shift(start: Any, at: list[Any]) -> list[Any]:
    start = np.array(start, np.int32) if isinstance(start, tuple) else start
    return [start[0], *(a + start[axis] for axis, a in enumerate(at, 1))]


def _start(at: list[Any], x: Any) -> list[Any]:
    return [*at, *[np.int32(0)] * (x.ndim - len(at))]


def _slice(x: Any, at: list[Any], shape: Shape) -> Any:
    return lax.dynamic_slice(x, at, shape, allow_negative_indices=False)


def _update(x: Any, part: Any, at: list[Any]) -> Any:
    return lax.dynamic_update_slice(x, part, at, allow_negative_indices=False)


def _add_at(total: Any, x: Any, at: list[Any]) -> Any:
    return _update(total, _slice(total, at, x.shape) + x, at)


def _read(source: Any, tap: Tap, at: list[Any], tile: Shape) -> Any:
    run = lambda start: _slice(source, _shift(start, at), (tap.width, *tile))
    if len(tap.starts) == 1:
        x = run(tap.starts[0])
    else:  # One gather; a stack of slices would be written twice.
        x = jax.vmap(run)(np.array(tap.starts, np.int32).reshape(-1, 1 + len(at)))
    return _lanes.widen(x.reshape(*tap.shape, *tile))


def _cells_first(y: Any, tile: Shape, dtype: Any) -> Any:
    own = y.ndim - len(tile)
    return _lanes.cast(y, dtype).transpose(*range(own, y.ndim), *range(own))


def _cells_last(x: Any, at: list[Any], tile: Shape) -> Any:
    x = _slice(x, _start(at, x), tile + x.shape[len(tile) :])
    return _lanes.widen(x).transpose(*range(len(tile), x.ndim), *range(len(tile)))
