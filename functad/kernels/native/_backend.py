"""Call a cell's kernels, and compile each only once."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend import core

from functad.codegen import CellProgram, hoist
from functad.codegen.native import Kernel, SumLayout, Target, compile_kernel, held_as, host
from functad.core import Flags, Program, evaluate, pull_back
from functad.kernels._cell import Cell
from functad.kernels._pass import Pass
from functad.kernels.native import _job, _plan
from functad.kernels.native._arrays import constants_of
from functad.kernels.native._job import Job, Source, in_3d
from functad.kernels.native._kernel import Shape, Writer
from functad.kernels.native._layout import header, largest_block, private_rows, ring_block


class Prepared(NamedTuple):
    """A pass as a kernel sees it. `before` gives more shared inputs, after the cell's own."""

    cell: Cell
    before: core.ClosedJaxpr | None
    job: Job
    work: int  # Vector instructions for one vector of cells.


@functools.lru_cache(256)
def _prepare(key: Program) -> Prepared:
    cell, given, wanted, _ = key.source
    before, count = None, cell.num_shared
    if hoisted := hoist(cell.jaxpr, count):
        before = hoisted.before
        cell = dataclasses.replace(
            cell, jaxpr=hoisted.cell, num_shared=count + len(before.out_avals)
        )
        wanted = (*wanted[:count], *_reached(before, wanted[:count]), *wanted[count:])
    job = _job.forward(cell) if given is None else _job.backward(cell, given, wanted)
    taps = sum(len(ways) for r in job.collected for ways in (r.taps | r.deposits).values())
    moved = sum(s.channels for s in job.sources) + len(job.program.outputs)
    common = CellProgram([value.node for value in job.common])
    return Prepared(cell, before, job, job.program.work() + common.work() + 2 * taps + 8 * moved)


def _reached(jaxpr: core.ClosedJaxpr, wanted: Flags) -> list[bool]:
    """Which results are floats that depend on a `wanted` input."""
    found = set(compress(jaxpr.jaxpr.invars, wanted))
    for eqn in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in found for v in eqn.invars):
            found.update(v for v in eqn.outvars if jnp.issubdtype(v.aval.dtype, jnp.inexact))
    return [v in found for v in jaxpr.jaxpr.outvars]


def check(spec: Pass) -> Prepared:
    """Raises `Unsupported` if there is no native kernel for this pass."""
    host()
    return _prepare(Program((spec.cell, spec.given, spec.wanted, spec.pullback), rules=False))


class _Compiled(NamedTuple):
    kernel: Kernel
    scratch: int
    sums: SumLayout


def write(job: Job, shape: Shape) -> tuple[Any, int, SumLayout]:
    """A job's LLVM module, the scratch bytes that it needs, and the layout of its sums."""
    sums = SumLayout(list(job.sums.values()), shape.target)
    code = Writer(job, shape, sums).code
    return code.finish(), code.scratch_bytes, sums


@functools.lru_cache(256)
def _compile(job: Job, shape: Shape) -> _Compiled:
    module, scratch, sums = write(job, shape)
    return _Compiled(compile_kernel(module, shape.target), scratch, sums)


def shape_of(prepared: Prepared, target: Target, row: int) -> Shape:
    """The kernel's shape, for a grid with so many cells in a row."""
    cell, job = prepared.cell, prepared.job
    nodes = CellProgram(job.program.outputs, job.program.sums).nodes()
    widest = max((held_as(node.dtype).itemsize for node in nodes if not node.uniform), default=4)
    lanes = target.vector_bytes // max(widest, 4)
    # Two registers for each value halve the cost of a short loop, and the loads of a matrix's
    # entries. They also double the time to compile, and a longer loop runs out of registers.
    if job.program.instructions() < (1000 if any(n.op == "matmul" for n in nodes) else 50):
        lanes *= 2
    while lanes > row:
        lanes //= 2
    constants = [constants_of(in_3d(cell.fields[s.number].sides, (0, 0))) for s in job.staged]
    block = ring_block(job, cell.ndim, lanes, row)
    return Shape(target, cell.ndim, lanes, block, tuple(constants))


@dataclasses.dataclass(frozen=True)
class Native:
    """The backend for one pass. Along the grid axes in `padded`, the fields include their halos."""

    prepared: Prepared
    padded: tuple[int, ...]

    def forward(self, cell: Cell, shared: Sequence[Array], fields: Sequence[Array]) -> list[Array]:
        found = self._run(self._all_shared(shared), fields, [])
        shapes = [self._grid(fields) + aval.shape for aval in cell.out_avals]
        return [
            found[i] if i in found else jnp.zeros(shape, aval.dtype)
            for i, (shape, aval) in enumerate(zip(shapes, cell.out_avals, strict=True))
        ]

    def backward(
        self,
        cell: Cell,
        shared: Sequence[Array],
        fields: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[bool],
    ) -> list[Array | None]:
        every, count = self._all_shared(shared), len(shared)
        found = self._run(every, fields, cotangents)
        for i, _, channels, _ in self.prepared.job.stored if self.padded else ():
            found[i] = jnp.pad(found[i], [(h, h) for h in self._halo()] + [(0, 0)] * len(channels))
        gradients = [found.get(i) for i in range(len(every) + len(fields))]
        of_hoisted = gradients[count : len(every)]
        del gradients[count : len(every)]
        if any(g is not None for g in of_hoisted):
            before = functools.partial(evaluate, self.prepared.before)
            for i, more in enumerate(pull_back(before, shared, wanted[:count], of_hoisted)):
                if more is not None:
                    gradients[i] = found[i] + more if i in found else more

        def typed(gradient: Array | None, x: Array) -> Array:
            return jnp.zeros_like(x) if gradient is None else gradient.astype(x.dtype)

        inputs = zip(gradients, [*shared, *fields], wanted, strict=True)
        return [typed(gradient, x) if want else None for gradient, x, want in inputs]

    def _all_shared(self, shared: Sequence[Array]) -> list[Array]:
        before = self.prepared.before
        return [*shared, *(map(jnp.asarray, evaluate(before, shared)) if before else [])]

    def _halo(self) -> list[int]:
        return [r if axis in self.padded else 0 for axis, r in enumerate(self.prepared.cell.radius)]

    def _grid(self, fields: Sequence[Array]) -> tuple[int, ...]:
        return tuple(n - 2 * h for n, h in zip(fields[0].shape, self._halo(), strict=False))

    def _run(
        self, shared: Sequence[Array], fields: Sequence[Array], cotangents: Sequence[Any]
    ) -> dict[int, Array]:
        """The job's results by their numbers. In a loop, XLA would copy one that is reshaped."""
        cell, job = self.prepared.cell, self.prepared.job
        if not (job.stored or job.collected or job.sums):
            return {}
        grid = self._grid(fields)
        shape = shape_of(self.prepared, host(), grid[-1])
        kernel, scratch, sums = _compile(job, shape)
        plan = _plan.plan(
            in_3d(grid, 1),
            largest_block(job, cell.ndim, shape.lanes, grid[-1]),
            halo=np.maximum(job.reach, job.spread).tolist(),
            spread=job.spread,
            lanes=shape.lanes,
            work=self.prepared.work
            * math.prod(grid)
            // min(shape.lanes, shape.target.vector_bytes // 4),
            row_bytes=sums.size * sums.dtype.itemsize,
            clears=bool(job.collected or job.sums),
        )
        bounded = [s.number for s in job.staged] + [r.number - len(shared) for r in job.collected]
        sides = [in_3d(cell.fields[i].sides, (0, 0)) for i in bounded]
        layout = job, plan, in_3d(grid, 1), in_3d(self._halo(), 0)
        operands = [
            header(*layout, sides),
            private_rows(*layout, sides[len(job.staged) :]),
            plan.blocks,
            plan.ranges,
            *(shared[i].astype(held_as(dtype)) for i, dtype in job.tables.items()),
            *(self._operand(source, fields, cotangents) for source in job.sources),
        ]
        whole = fields[0].shape[: cell.ndim]
        types = [ShapeDtypeStruct(grid + r.shape, r.dtype) for r in job.stored]
        types += [ShapeDtypeStruct(whole + r.shape, r.dtype) for r in job.collected]
        types += [ShapeDtypeStruct((plan.rows, sums.size), sums.dtype)] if sums.size else []
        results = kernel(operands, types, tasks=plan.tasks, scratch=scratch, parallel=plan.parallel)
        found = {r.number: x for r, x in zip([*job.stored, *job.collected], results, strict=False)}
        if sums.size:
            totals = sums.totals(results[-1], [jax.typeof(shared[i]) for i in job.sums])
            found |= zip(job.sums, totals, strict=True)
        return found

    def _operand(self, source: Source, fields: Sequence[Array], cotangents: Sequence[Any]) -> Array:
        if source.op == "cotangent":
            return cotangents[source.number]
        x, along = fields[source.number], self.prepared.cell.fields[source.number].along
        if along is None:
            return x
        return lax.slice(x, [0] * x.ndim, [n if a == along else 1 for a, n in enumerate(x.shape)])
