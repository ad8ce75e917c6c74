"""The XLA backend: a loop over slabs, and in each a loop over tiles, which are runs of its lanes.

Only the slab at hand is ever padded. Going back, each tile is computed again and differentiated
against its taps. Their cotangents are added into the slab's gradient where the taps were read, and
that into the field's, one after another, so the order of every sum is fixed.

A lane is a ghost if it is no cell, or if an earlier slab or tile has counted its cell. Ghosts are
computed with the rest, and then left out by selects: a zero cotangent would not do, since a window
that straddles two rows may have an infinite derivative.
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

from functad.core import cast, equations, fill, only, wide, widen
from functad.kernels import _lanes
from functad.kernels._cell import Cell
from functad.kernels._runs import Runs, add_at, put, take, zero_after
from functad.kernels._slabs import Slabs
from functad.kernels._taps import Plan, Tap, split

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
        plan, (slabs, tiles) = split(cell, (True,) * len(cell.out_avals)), self._cut(cell, fields)
        uniform, avals, size = [*plan.constants, *shared], cell.out_avals, tiles.length
        zeros = lambda lanes: [jnp.zeros((aval.size, lanes), aval.dtype) for aval in avals]
        numbers, readers = slabs.numbers(), [*map(slabs.reader, fields)]

        def slab(state: Any, start: Any, _: Any) -> Any:
            outs, lanes, arrays = state
            arrays = [read(x, start) for read, x in zip(readers, arrays, strict=True)]
            blocks = _Blocks(slabs, plan.taps, arrays)

            def compute(at: Any) -> list[Any]:
                taps = blocks.read(at, size)
                if _lanes.needs_real_windows(plan):
                    taps = blocks.replace_ghosts(taps, take(numbers, at, size) >= 0)
                pairs = zip(_lanes.run(plan.body, uniform, taps, size), avals, strict=True)
                return [cast(y, aval.dtype).reshape(aval.size, size) for y, aval in pairs]

            def tile(lanes: list[Any], at: Any, _: Any) -> list[Any]:
                # Without the branch, which is always taken, XLA fuses the computation into the
                # write that follows it, and runs that on one core.
                apart = lambda at: lax.cond(at >= 0, compute, lambda _: zeros(size), at)
                ys = (apart if self.cpu else compute)(at)
                return [put(x, y, at) for x, y in zip(lanes, ys, strict=True)]

            lanes = tiles.sweep(tile, lanes)
            outs = [slabs.write(*pair, start) for pair in zip(outs, lanes, strict=True)]
            return outs, lanes, arrays

        zero = zero_after(fields[0])
        outs = [jnp.full(slabs.grid + aval.shape, zero, aval.dtype) for aval in avals]
        return slabs.planes.sweep(slab, (outs, zeros(len(numbers)), [*map(slabs.blank, fields)]))[0]

    def backward(
        self,
        cell: Cell,
        shared: Sequence[Any],
        fields: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        plan = split(cell, tuple(ct is not None for ct in cotangents))
        slabs, tiles = self._cut(cell, fields)
        n, size, numbers = cell.num_shared, tiles.length, slabs.numbers()
        given, readers = [ct for ct in cotangents if ct is not None], [*map(slabs.reader, fields)]
        zeros = lambda zero, x: jnp.full(x.shape, zero, wide(x.dtype))

        def slab(state: Any, start: Any, done: Any) -> Any:
            totals, filled, arrays = state
            arrays = [read(x, start) for read, x in zip(readers, arrays, strict=True)]
            blocks = _Blocks(slabs, plan.taps, arrays)
            filled = [slabs.fill(*pair, start) for pair in zip(filled, given, strict=True)]
            first = (done - start) * math.prod(slabs.block[1:])

            def tile(sums: list[Any], at: Any, done: Any) -> list[Any]:
                real = take(numbers, at, size) >= jnp.maximum(first, done)
                cts = [widen(take(slabs.flat(x), at, size)) for x in filled]
                grads = self._pull_back(plan, shared, blocks, at, real, cts, wanted)
                taps = [*zip(plan.taps, grads[n:], strict=True)]
                return jax.tree.map(jnp.add, sums[:n], grads[:n]) + [
                    self._add(slabs, x, [p for p in taps if p[0].field == i], at) if want else None
                    for i, (x, want) in enumerate(zip(sums[n:], wanted[n:], strict=True))
                ]

            flats = only([*map(slabs.flat, arrays)], wanted[n:])
            parts = jax.tree.map(functools.partial(zeros, 0), flats)
            sums = tiles.sweep(tile, [*totals[:n], *parts])
            add = lambda total, part: slabs.add(total, part, start)
            return [*sums[:n], *jax.tree.map(add, totals[n:], sums[n:])], filled, arrays

        inputs = only([*shared, *fields], wanted)
        totals = jax.tree.map(functools.partial(zeros, zero_after(given[0])), inputs)
        blanks = [*map(slabs.blank, given)], [*map(slabs.blank, fields)]
        totals, *_ = slabs.planes.sweep(slab, (totals, *blanks))
        return jax.tree.map(lambda total, x: total.astype(x.dtype), totals, inputs)

    def tile_cells(self, cell: Cell) -> int:
        """The most cells that a tile may hold."""
        plan = split(cell, (True,) * len(cell.out_avals))
        if not self.cpu:
            return max(1, GPU_TILE_BYTES // _bytes_a_cell(plan))
        # JAX 0.10 sums the entries of a cell's vector up to ten times slower on more lanes.
        vectors = any(v.aval.size > 1 for eqn, _ in plan.varying() for v in eqn.invars)  # type: ignore
        return max(1, min(CPU_TILE_BYTES // _bytes_a_cell(plan), 1 << (14 if vectors else 16)))

    def _cut(self, cell: Cell, fields: Sequence[Any]) -> tuple[Slabs, Runs]:
        """The slabs of the grid, and the tiles of a slab."""
        widths = tuple(0 if axis in self.padded else r for axis, r in enumerate(cell.radius))
        axes = zip(fields[0].shape, cell.radius, widths, strict=False)
        grid, most = tuple(size - 2 * (r - width) for size, r, width in axes), self.tile_cells(cell)
        slabs = Slabs.cut(grid, cell.radius, widths, cell.only_rule, 2 * most, self.cpu)
        if not self.cpu or min(most, slabs.lanes) < 4 * _lanes.ROW:
            return slabs, Runs.cover(slabs.lanes, most, self.cpu)
        # With one tile there is no loop, and XLA pads the block again for each tap that reads it.
        return slabs, Runs.cover(slabs.lanes, min(most, slabs.lanes - 1), self.cpu, _lanes.ROW)

    def _pull_back(
        self,
        plan: Plan,
        shared: Sequence[Any],
        blocks: "_Blocks",
        at: Any,
        real: Any,
        cotangents: list[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        """One tile's gradients for the shared leaves and the taps, from its `real` lanes."""
        n, taps = len(shared), blocks.read(at, len(real))
        if _lanes.needs_real_windows(plan) or (any(wanted[:n]) and _lanes.sums_lanes(plan)):
            taps = blocks.replace_ghosts(taps, real)
            cotangents = [jnp.where(real, ct, 0) for ct in cotangents]
        inputs = [*map(widen, shared), *taps]

        def body(chosen: list[Any]) -> list[Any]:
            xs = fill(chosen, inputs)
            uniform = [*plan.constants, *xs[:n]]
            ys = _lanes.run(plan.body, uniform, xs[n:], len(real), real, self.cpu)
            return [y.reshape(ct.shape) for y, ct in zip(ys, cotangents, strict=True)]

        active = [*wanted[:n], *(wanted[n + tap.field] for tap in plan.taps)]
        _, pullback = jax.vjp(body, only(inputs, active))
        return pullback(cotangents)[0]

    def _add(self, slabs: Slabs, total: Any, parts: list[Any], at: Any) -> Any:
        """Add the cotangents of one field's taps where the taps were read."""
        runs: dict[tuple[int, int, int], Any] = {}
        for tap, ct in parts:
            ct, starts = ct.reshape(len(tap.starts), tap.width, ct.shape[-1]), _starts(slabs, tap)
            if len(starts) > _UNROLL:
                add = lambda total, x: (_add_run(total, x[1], x[0][0], at + x[0][1]), None)
                total, _ = lax.scan(add, total, (starts, ct))
                continue
            for i, (channel, offset) in enumerate(starts):
                key = channel, offset, tap.width
                runs[key] = runs[key] + ct[i] if key in runs else ct[i]
        if self.cpu or not runs:  # A CPU's pad branches at each element.
            for (channel, offset, _), ct in runs.items():
                total = _add_run(total, ct, channel, at + offset)
            return total
        # A GPU fuses all this into one kernel.
        reach = total.shape[1] - slabs.lanes
        padded = [
            jnp.pad(ct, [(channel, len(total) - width - channel), (offset, reach - offset)])
            for (channel, offset, width), ct in runs.items()
        ]
        return add_at(total, functools.reduce(jnp.add, padded), at)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """One slab of each field, and the taps that the cell reads from them."""

    slabs: Slabs
    taps: list[Tap]
    arrays: list[Any]

    def read(self, at: Any, size: int) -> list[Any]:
        """Each tap, for `size` lanes from `at`."""

        def read(tap: Tap) -> Any:
            block, starts = self.slabs.flat(self.arrays[tap.field]), _starts(self.slabs, tap)
            run = lambda start: _take_run(block, start[0], at + start[1], (tap.width, size))
            # One gather; a stack of slices would be written twice.
            x = run(starts[0]) if len(starts) == 1 else jax.vmap(run)(starts)
            return widen(x.reshape(*tap.shape, size))

        return [*map(read, self.taps)]

    def replace_ghosts(self, taps: list[Any], real: Any) -> list[Any]:
        """Show each ghost the window of the slab's last cell."""
        spares = self.read(np.int32(self.slabs.lanes - 1), 1)
        return [jnp.where(real, *pair) for pair in zip(taps, spares, strict=True)]


def _bytes_a_cell(plan: Plan) -> int:
    """A guess at what a tile keeps alive, from the values that differ between cells."""
    size = lambda vs: sum(v.aval.size * max(4, v.aval.dtype.itemsize) for v in vs)
    total = size(plan.body.invars[len(plan.body.invars) - len(plan.taps) :])
    for eqn, _ in plan.varying():
        # Many elementwise results are fused away; a loop keeps each step's going back.
        total += size(eqn.outvars) // (2 if eqn.primitive.name in _lanes.ELEMENTWISE else 1)
        for inner in core.jaxprs_in_params(eqn.params):
            steps = eqn.params.get("length", 1)
            # Shared operands may be repeated for each cell too.
            total += size(eqn.invars) + steps * sum(size(e.outvars) for e in equations(inner))
    return max(4, total)


def _starts(slabs: Slabs, tap: Tap) -> np.ndarray:
    """The channel and the offset at which each run of a tap starts."""
    return np.array([(c, slabs.offset(at)) for c, *at in tap.starts], np.int32).reshape(-1, 2)


def _take_run(x: Any, channel: Any, at: Any, shape: tuple[int, int]) -> Any:
    return lax.dynamic_slice(x, (channel, at), shape, allow_negative_indices=False)


def _add_run(total: Any, x: Any, channel: Any, at: Any) -> Any:
    x = _take_run(total, channel, at, x.shape) + x
    return lax.dynamic_update_slice(total, x, (channel, at), allow_negative_indices=False)
