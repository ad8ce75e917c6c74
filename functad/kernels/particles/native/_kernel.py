"""One transfer as one kernel, with a particle in each vector lane.

If nothing is added to a grid, each task takes a run of the particles. Otherwise the first phase
clears the grids, and the tasks are the blocks of `_blocks.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from functad.codegen import Node, is_float
from functad.codegen.native import (
    Code,
    Emitter,
    Int,
    SumLayout,
    Sums,
    Target,
    Value,
    compile_kernel,
    held_as,
    host,
    load,
    prefetch,
)
from functad.kernels.particles._scalarize import Scalarized
from functad.kernels.particles._transfer import Role
from functad.kernels.particles.native._blocks import Blocks, Sort
from functad.kernels.particles.native._rows import GROUP, Batch, groups
from functad.kernels.particles.native._windows import Windows

_MOST_TASKS = 256
_MOST_SUMS = 2**21  # Entries in all the tasks' rows of partial sums together.
_TASK_WORK = 20_000  # Instructions that are worth a task.
_CLEARED = 2**14  # Cells that are worth a task to clear them.
_WORTH_PREFETCHING = 250  # Instructions. After fewer, the CPU reaches the next loads by itself.


def run(function: Scalarized, corners: Array, inputs: Sequence[Array]) -> list[Array]:
    """The results of one transfer."""
    spec = function.spec
    tables = [x.astype(held_as(x.dtype)) for x in map(jnp.asarray, function.tables(inputs))]
    own = {i: x for i, x in enumerate(inputs) if spec.inputs[i] is not Role.SHARED}
    operands = [corners, *tables, *own.values()]
    plan = _Plan(function, len(corners), host())
    writer = _Writer(plan, operands, list(own))
    kernel = compile_kernel(writer.module(), plan.target)
    found = kernel(
        operands,
        plan.buffers(),
        tasks=plan.tasks(),
        scratch=writer.code.scratch_bytes,
        parallel=plan.width > 1 or plan.clearing > 1,
    )
    avals = spec.jaxpr.out_avals
    totals = plan.sums.totals(found[len(plan.stored)], [avals[n] for n in function.sums])
    results = dict(zip(plan.stored, found, strict=False))
    results.update(zip(function.sums, totals, strict=True))
    return [results[n].astype(aval.dtype) for n, aval in enumerate(avals)]


class _Plan:
    """How the work is cut into tasks, which follows from the shapes alone."""

    def __init__(self, function: Scalarized, count: int, target: Target) -> None:
        self.function = function
        self.spec = spec = function.spec
        self.count = count
        self.target = target
        program = function.program
        self.work = program.work() + 50  # Instructions for one batch, with its addresses.
        sizes = [held_as(node.dtype).itemsize for node in program.nodes() if is_float(node.dtype)]
        self.lanes = max(GROUP, target.vector_bytes // max(sizes, default=4))
        self.stored = [*function.rows, *function.windows]  # The results that have a buffer each.
        self.sums = SumLayout(function.terms, target)
        most = max(1, min(_MOST_TASKS, _MOST_SUMS // max(self.sums.size, 1)))
        # `width` is the number of tasks in a phase that computes particles.
        if function.windows:
            self.blocks = Blocks.of(spec, count, most)
            self.width = self.blocks.total // self.blocks.colours if self.blocks else 1
            self.clearing = max(1, min(math.prod(spec.grid) // _CLEARED, _MOST_TASKS))
        else:
            batches = count // self.lanes
            self.blocks = None
            self.width = max(1, min(most, batches, batches * self.work // _TASK_WORK))
            self.clearing = 0

    def tasks(self) -> list[int]:
        """For each phase, how many."""
        if not self.blocks:
            return [self.clearing, self.width] if self.clearing else [self.width]
        chunks = self.blocks.chunks
        return [self.clearing + chunks, 1, chunks] + [self.width] * self.blocks.colours

    def buffers(self) -> list[ShapeDtypeStruct]:
        """The kernel's results: rows, grids, the tasks' sums, and what the sort needs."""
        spec, avals = self.spec, self.spec.jaxpr.out_avals
        types = [((self.count, *avals[n].shape), avals[n].dtype) for n in self.function.rows]
        for n in self.function.windows:
            types.append((spec.grid + avals[n].shape[spec.ndim :], held_as(avals[n].dtype)))
        types.append(((self.width, self.sums.size), self.sums.dtype))
        return [ShapeDtypeStruct(*t) for t in types] + (
            self.blocks.buffers() if self.blocks else []
        )


class _Writer:
    """Writes the kernel. `own` has the number of each input that follows the tables."""

    def __init__(self, plan: _Plan, operands: Sequence[Array], own: Sequence[int]) -> None:
        self.plan = plan
        self.spec = plan.spec
        self.code = code = Code(plan.target)
        buffers = iter(code.buffer(n, x.dtype) for n, x in enumerate([*operands, *plan.buffers()]))
        self.corners = next(buffers)
        self.tables = {n: next(buffers) for n in range(len(operands) - len(own) - 1)}
        self.inputs = {i: next(buffers) for i in own}
        self.results = {n: next(buffers) for n in plan.stored}
        self.sums = next(buffers)
        self.sort = plan.blocks and Sort(code, plan.blocks, self.corners, *buffers)

    def module(self) -> Any:
        code, plan = self.code, self.plan
        first = 3 if self.sort else min(plan.clearing, 1)  # The first phase with particles.
        with code.if_else(code.phase < first) as (before, after):
            with before:
                self._get_ready()
            with after:
                self._task(code.phase - first)
        return code.finish()

    def _get_ready(self) -> None:
        code, clearing, sort = self.code, self.plan.clearing, self.sort
        if not clearing:
            return
        with code.if_then(code.phase.eq(0)), code.if_else(code.index < clearing) as (clear, count):
            with clear:
                cells = math.prod(self.spec.grid)
                start, stop = (n * cells // clearing for n in (code.index, code.index + 1))
                for n, nodes in self.plan.function.windows.items():
                    channels = len(nodes) // math.prod(self.spec.window)
                    code.clear(self.results[n] + start * channels, (stop - start) * channels)
            with count:
                if sort:
                    sort.count(code.index - clearing)
        if sort:
            with code.if_then(code.phase.eq(1)):
                sort.accumulate()
            with code.if_then(code.phase.eq(2)):
                sort.fill(code.index)

    def _task(self, colour: Int) -> None:
        code, plan, lanes = self.code, self.plan, self.plan.lanes
        if self.sort:
            start, stop = self.sort.range(self.sort.blocks.of_colour(colour, code.index))
        else:
            start, stop = (n * plan.count // plan.width for n in (code.index, code.index + 1))
        row = self.sums + code.index * plan.sums.size
        with code.if_then(colour.eq(0)):
            code.clear(row, plan.sums.size)
        with code.if_then(start < stop):
            shared = Emitter(code, lanes, self.tables)
            shared.prepare(plan.function.program)
            sums = Sums(code, plan.sums, row, lanes)
            with code.loop(start, stop, lanes) as i:
                # The last batch overlaps the one before, so that each lane holds a real particle.
                first = i.min(stop - lanes)
                consecutive = not self.sort and plan.count >= lanes
                places = [first + lane for lane in range(lanes)]
                if not consecutive:
                    places = [place.max(start) for place in places]
                particles = [self.sort.order[place] for place in places] if self.sort else places
                if self.sort and plan.work > _WORTH_PREFETCHING:
                    with code.loop(i + lanes, (i + 2 * lanes).min(stop)) as place:
                        self._prefetch(self.sort.order[place])
                self._compute(Batch(particles, i - first, consecutive), shared, sums)
            sums.finish()

    def _prefetch(self, particle: Int) -> None:
        """Ask for a particle's rows. Those of one block may be anywhere in memory."""
        spec = self.spec
        prefetch(self.corners + particle * spec.ndim, spec.ndim)
        for i, array in self.inputs.items():
            if spec.inputs[i] is Role.PARTICLE:
                length = math.prod(spec.jaxpr.in_avals[i].shape)
                prefetch(array + particle * length, length)
        for n, nodes in self.plan.function.rows.items():
            prefetch(self.results[n] + particle * len(nodes), len(nodes))

    def _compute(self, batch: Batch, shared: Emitter, sums: Sums) -> None:
        code, spec, function, lanes = self.code, self.spec, self.plan.function, self.plan.lanes
        cells = math.prod(spec.window)
        windows = Windows(code, spec, list(batch.load(self.corners, spec.ndim, 0).values()))
        used: dict[int, set[int]] = {}
        for node in function.program.nodes():
            if node.op == "window":
                used.setdefault(node.key[0], set()).add(node.key[1])
        lengths = [math.prod(aval.shape) for aval in spec.jaxpr.in_avals]
        seen = {i: windows.read(self.inputs[i], lengths[i] // cells, used[i]) for i in used}
        loaded: dict[int, dict[int, Value]] = {i: {} for i in self.inputs}

        def read(node: Node) -> Value:
            i, entry = node.key
            if node.op == "window":
                return load(seen[i] + entry * lanes, lanes)
            if entry not in loaded[i]:
                loaded[i] |= batch.load(self.inputs[i], lengths[i], entry)
            return loaded[i][entry]

        emitter = shared.cells(read)
        for n, nodes in function.rows.items():
            for group in groups(len(nodes)):
                values = [emitter.vector(nodes[entry]) for entry in group]
                batch.store(self.results[n], len(nodes), group, values)
        sums.add(emitter, code.lanes_from(batch.skip, lanes))
        for n, nodes in function.windows.items():
            windows.add(self.results[n], nodes, emitter, batch.skip)
