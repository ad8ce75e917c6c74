"""The XLA backend, which takes any cell on any device.

It is the plain program of shifted slices, run on one *block* of the grid at a time so that its
temporary arrays stay small. A loop cuts the first axis into slabs; if a slab is still too large, a
loop inside it cuts the next axis. Only the slab at hand is ever padded. Going back, each block is
computed again and its gradient is added where it was read, so the order of every sum is fixed.

Blocks never overlap and hold only cells of the grid, so nothing has to be masked.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.typing import ArrayLike

from functad.core import ELEMENTWISE, Flags, cast, equations, fill, only, wide, widen
from functad.kernels import _taps
from functad.kernels._borders import Border, put, take
from functad.kernels._boundary import is_constant
from functad.kernels._cell import Cell, is_symbolic
from functad.kernels._vectorize import vectorized

# What one block's values may take: on a CPU they should stay in the cache, and on an accelerator
# each operation must be large enough to hide its launch.
CPU_BLOCK_BYTES = 6 << 20
GPU_BLOCK_BYTES = 1 << 30
# XLA fuses cheap arithmetic, and padding by a constant, into a few passes over memory. Copying
# blocks in and out would take longer than such a cell, so only a very large grid is cut.
LIGHT_BLOCK_CELLS = 1 << 22
GPU_LIGHT_BLOCK_CELLS = 1 << 25  # On a GPU, that holds for any boundary.
_RADII = 4  # A slab is at least this many radii thick, or it would be mostly halo.

State = TypeVar("State")
Shape = tuple[int, ...]
Gradients = list[Any]  # An array for each input, or None where no gradient is wanted.


@dataclasses.dataclass(frozen=True)
class Xla:
    """The backend. Along the grid axes in `padded`, fields and their gradients include halos."""

    cpu: bool
    padded: tuple[int, ...] = ()

    def forward(self, cell: Cell, shared: Sequence[Array], fields: Sequence[Array]) -> list[Array]:
        plan, grid, block, borders = self._layout(cell, fields, (True,) * len(cell.out_avals))

        def values(axis: int, fields: list[Array], cells: Shape) -> list[Array]:
            """The results for `cells`, from fields that are padded on the axes before `axis`."""
            if axis == cell.ndim:
                taps = _taps.read(plan.taps, fields, cells)
                outs = vectorized(plan.body, [*plan.constants, *shared], taps, cells)
                pairs = zip(outs, cell.out_avals, strict=True)
                return [_taps.cells_first(cast(y, aval.dtype), cell.ndim) for y, aval in pairs]
            if block[axis] == grid[axis]:
                padded = [b.pad(x) for b, x in zip(borders[axis], fields, strict=True)]
                return values(axis + 1, padded, cells)

            def write_slab(outs: list[Array], start: ArrayLike, length: int) -> list[Array]:
                slabs = _read(borders[axis], fields, start, length)
                slab = (*cells[:axis], length, *cells[axis + 1 :])
                parts = self._unfused(functools.partial(values, axis + 1, cells=slab), slabs, start)
                return [put(x, y, start, axis) for x, y in zip(outs, parts, strict=True)]

            zero = _zero_after(fields[0])
            outs = [jnp.full(cells + aval.shape, zero, aval.dtype) for aval in cell.out_avals]
            return self._sweep(write_slab, outs, grid[axis], block[axis])

        return values(0, _lines(cell, fields), grid)

    def backward(
        self,
        cell: Cell,
        shared: Sequence[Array],
        fields: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[bool],
    ) -> Gradients:
        given = tuple(ct is not None for ct in cotangents)
        plan, grid, block, borders = self._layout(cell, fields, given)
        count = cell.num_shared

        def gradients(axis: int, fields: list[Array], cts: list[Array]) -> Gradients:
            """Those of the shared leaves and of `fields`, as they are padded so far."""
            if axis == cell.ndim:
                return self._pull_back(cell, plan, shared, fields, cts, wanted)
            if block[axis] == grid[axis]:
                padded = [b.pad(x) for b, x in zip(borders[axis], fields, strict=True)]
                found = gradients(axis + 1, padded, cts)
                pairs = zip(borders[axis], found[count:], strict=True)
                return found[:count] + [None if g is None else b.fold(g) for b, g in pairs]

            def add_slab(totals: Gradients, start: ArrayLike, length: int) -> Gradients:
                slabs = _read(borders[axis], fields, start, length)
                found = gradients(axis + 1, slabs, [take(ct, start, length, axis) for ct in cts])
                parts = zip(borders[axis], totals[count:], found[count:], strict=True)
                return jax.tree.map(jnp.add, totals[:count], found[:count]) + [
                    None if g is None else b.add(total, g, start) for b, total, g in parts
                ]

            zero = _zero_after(cts[0])
            inputs = only([*shared, *fields], wanted)
            zeros = jax.tree.map(lambda x: jnp.full(x.shape, zero, wide(x.dtype)), inputs)
            return self._sweep(add_slab, zeros, grid[axis], block[axis])

        found = gradients(0, _lines(cell, fields), [ct for ct in cotangents if ct is not None])
        pairs = zip(found, [*shared, *fields], strict=True)
        return [None if g is None else g.astype(x.dtype) for g, x in pairs]

    def block_cells(self, cell: Cell) -> int:
        """The most cells that a block should hold."""
        plan = _taps.split(cell, (True,) * len(cell.out_avals))
        rules = (rule for field in cell.fields for sides in field.sides for rule in sides)
        if plan.is_light() and not self.cpu:
            return GPU_LIGHT_BLOCK_CELLS
        if plan.is_light() and all(map(is_constant, rules)):
            return LIGHT_BLOCK_CELLS
        return max(1, (CPU_BLOCK_BYTES if self.cpu else GPU_BLOCK_BYTES) // _bytes_a_cell(plan))

    def _layout(self, cell: Cell, fields: Sequence[Array], outputs: Flags) -> "_Layout":
        halos = [2 * r * (axis in self.padded) for axis, r in enumerate(cell.radius)]
        grid = tuple(size - halo for size, halo in zip(fields[0].shape, halos, strict=False))
        plan = _taps.split(cell, outputs)
        # A field is padded only as far as the cell reads it.
        reach = [plan.reach(cell, i) for i in range(len(fields))]

        def border(axis: int, i: int) -> Border:
            if cell.fields[i].along not in (None, axis):
                return _Unchanged(axis, 0, None)
            if axis in self.padded:
                return Border(axis, cell.radius[axis], None)
            return Border(axis, reach[i][axis], cell.fields[i].sides[axis])

        borders = [[border(axis, i) for i in range(len(fields))] for axis in range(cell.ndim)]
        cuts = [
            tuple(r - b.radius for r, b in zip(cell.radius, own, strict=True))
            for own in zip(*borders, strict=True)
        ]
        plan = _taps.narrowed(plan, cuts)
        if cell.is_symbolic or is_symbolic(grid):  # Nothing says how large the arrays will be.
            return _Layout(plan, grid, grid, borders)
        if max(grid) + 2 * max(cell.radius) >= 2**31:
            raise ValueError(
                f"An axis of the grid {grid} has more cells than 32 bits can number. Run the "
                "stencil through fd.tiled."
            )
        return _Layout(plan, grid, _block_shape(grid, cell.radius, self.block_cells(cell)), borders)

    def _sweep(
        self, step: Callable[[State, ArrayLike, int], State], state: State, size: int, length: int
    ) -> State:
        """Apply `step(state, start, length)` to each slab. The last one may be thinner."""
        count, rest = divmod(size, length)

        def visit(state: State, start: Array) -> tuple[State, None]:
            # For a CPU, newer XLA compiles a loop that holds no sort, scatter or library call into
            # one function, which runs on one core.
            return step(state, _least(start, size) if self.cpu else start, length), None

        state, _ = lax.scan(visit, state, lax.iota("int32", count) * length)
        return step(state, np.int32(size - rest), rest) if rest else state

    def _unfused(
        self, fun: Callable[[list[Array]], list[Array]], slabs: list[Array], start: ArrayLike
    ) -> list[Array]:
        """`fun(slabs)`. XLA would fuse it into the write that follows, which uses one CPU core."""
        if not self.cpu:
            return fun(slabs)
        fun = jax.jit(fun)  # So that it is traced once.

        def zeros(slabs: list[Array]) -> list[Array]:
            return [jnp.zeros(y.shape, y.dtype) for y in jax.eval_shape(fun, slabs)]

        return lax.cond(jnp.asarray(start) >= 0, fun, zeros, slabs)  # Always the first branch.

    def _pull_back(
        self,
        cell: Cell,
        plan: _taps.Plan,
        shared: Sequence[Array],
        fields: list[Array],
        cotangents: list[Array],
        wanted: Sequence[bool],
    ) -> Gradients:
        """One block's gradients for the shared leaves and for its padded fields."""
        count, cells = cell.num_shared, cotangents[0].shape[: cell.ndim]
        inputs = [*map(widen, shared), *_taps.read(plan.taps, fields, cells)]

        def results(chosen: Gradients) -> list[Array]:
            xs = fill(chosen, inputs)
            outs = vectorized(plan.body, [*plan.constants, *xs[:count]], xs[count:], cells)
            return [_taps.cells_first(y, cell.ndim) for y in outs]

        active = [*wanted[:count], *(wanted[count + tap.field] for tap in plan.taps)]
        _, pullback = jax.vjp(results, only(inputs, active))
        (found,) = pullback([widen(ct) for ct in cotangents])
        pairs = list(zip(plan.taps, found[count:], strict=True))
        return found[:count] + [
            _taps.add_back([p for p in pairs if p[0].field == i], x, cells)
            if wanted[count + i]
            else None
            for i, x in enumerate(fields)
        ]


class _Layout(NamedTuple):
    plan: _taps.Plan
    grid: Shape
    block: Shape
    borders: list[list[Border]]  # By axis, then by field.


class _Unchanged(Border):
    """An axis along which a field does not vary, so that one plane of it serves every slab."""

    def read(self, x: Array, start: ArrayLike, length: int) -> Array:
        return x


def _read(borders: list[Border], fields: list[Array], start: ArrayLike, length: int) -> list[Array]:
    return [border.read(x, start, length) for border, x in zip(borders, fields, strict=True)]


def _lines(cell: Cell, fields: Sequence[Array]) -> list[Array]:
    return [field.line(x) for field, x in zip(cell.fields, fields, strict=True)]


def _block_shape(grid: Shape, radius: Shape, most: int) -> Shape:
    """A block of about `most` cells, cut across the first axes so that its rows stay long."""
    block = list(grid)
    for axis, (size, r) in enumerate(zip(grid, radius, strict=True)):
        fitting = most * size // math.prod(block)
        length = min(size, max(1, fitting, _RADII * r * (axis < len(grid) - 1)))
        # A last slab that is thinner than the others is compiled apart, so prefer a divisor.
        lengths = range(length, max(length // 2, length - 1024), -1)
        block[axis] = next((n for n in lengths if size % n == 0), length)
    return tuple(block)


def _bytes_a_cell(plan: _taps.Plan) -> int:
    """A guess at what a block keeps alive, from the values that differ between cells."""

    def size(atoms: Sequence[Any]) -> int:
        return sum(v.aval.size * max(4, v.aval.dtype.itemsize) for v in atoms)

    total = size(plan.tap_vars)
    for eqn in plan.varying():
        # Many elementwise results are fused away; a loop keeps each step's going back.
        total += size(eqn.outvars) // (2 if eqn.primitive.name in ELEMENTWISE else 1)
        for inner in core.jaxprs_in_params(eqn.params):
            steps = eqn.params.get("length", 1)
            # Shared operands may be repeated for each cell too.
            total += size(eqn.invars) + steps * sum(size(e.outvars) for e in equations(inner))
    return max(4, total)


def _least(a: ArrayLike, b: ArrayLike) -> Array:
    """The minimum, by a sort, which XLA neither simplifies nor fuses."""
    return lax.sort(jnp.array([a, b], "int32"))[0]


def _zero_after(x: Array) -> Array:
    """A zero that XLA cannot make before `x`.

    An array of plain zeros is made when the program starts, and takes up memory from then on. On a
    CPU, XLA drops an `optimization_barrier` too early to prevent that.
    """
    return _least(0, (x.ravel()[:1] == 0).sum(dtype="int32"))
