"""A transfer on a GPU: one kernel with a particle for each thread.

If it adds to grids, the threads take a chunk of particles in the order of their corners, and store
their windows. `_by_cell.py` then adds those up.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from functad.codegen import BOOL, INT, Graph, Node, copy, dense, needed, too_large, widened
from functad.kernels.pallas._body import Kernel, Store
from functad.kernels.pallas._body import run as launch
from functad.kernels.pallas._target import BLOCK, Target
from functad.kernels.particles._by_cell import add_windows, by_corner
from functad.kernels.particles._chunks import even_chunk, in_chunks
from functad.kernels.particles._scalarize import Scalarized
from functad.kernels.particles._transfer import Transfer

_MAX_OPERATIONS = 12_000
_MAX_SUMS = 128  # Each takes one of a thread's registers.
_THREADS = 2**18  # Enough to fill any GPU several times over.
_WINDOW_ENTRIES = 2**24  # What a chunk may store.


def run(function: Scalarized, corners: Array, inputs: Sequence[Array], *, target: Target) -> list:
    """The results of one transfer. Raises `Unsupported`."""
    spec, count = function.spec, len(corners)
    grids = {n: len(nodes) for n, nodes in function.windows.items() if nodes}
    # Each chunk costs a pass over the grids, so its windows should be no smaller than they are.
    cells_a_window = math.prod(spec.grid) // math.prod(spec.window)
    most = max(_WINDOW_ENTRIES // sum(grids.values()), cells_a_window) if grids else count
    tables = {("shared", n): jnp.asarray(x) for n, x in enumerate(function.tables(inputs))}

    def step(corners: Array, fresh: Array, inputs: list[Array], totals: list[Array]) -> list[Array]:
        listed = by_corner(spec, corners, fresh, target) if grids else None
        arrays = tables | {("input", i): x for i, x in enumerate(inputs)} | {"corners": corners}
        arrays |= {"order": listed.order, "fresh": fresh} if listed else {}
        results = list(totals)
        for n, x in _each_particle(function, arrays, target).items():
            if listed and n in grids:
                x = add_windows(spec, listed, x, target)
            if n not in function.rows:
                x = totals[n] + x.reshape(totals[n].shape).astype(totals[n].dtype)
            results[n] = x
        return results

    return in_chunks(spec, step, even_chunk(count, most), corners, inputs)


def _each_particle(function: Scalarized, arrays: dict, target: Target) -> dict[int, Array]:
    """The results that are not empty, by number. Windows have the shape (entries, particles)."""
    count, avals = len(arrays["corners"]), function.spec.jaxpr.out_avals
    stored = {n: nodes for n, nodes in (function.rows | function.windows).items() if nodes}
    sums = {n: list(dense(x).flat) for n, x in function.sums.items() if avals[n].size}
    summed = [node for nodes in sums.values() for node in nodes]
    roots = [*(node for nodes in stored.values() for node in nodes), *summed]
    if len(summed) > _MAX_SUMS:
        raise too_large(f"gradients for {len(summed):,} shared numbers, of {_MAX_SUMS} at most")
    if (size := len(needed(roots))) > _MAX_OPERATIONS:
        raise too_large(f"{size:,} scalar operations, and the limit is {_MAX_OPERATIONS:,}")
    if not roots:
        return {}

    # A thread that takes several particles in turn leaves fewer partial sums to store.
    steps = min(max(count // _THREADS, len(summed) // 4, 1), -(-count // BLOCK)) if sums else 1
    kernel = Kernel(count, steps)
    thread = _Thread(function.spec, count, is_sorted="order" in arrays)
    placed = copy(thread.graph, {None: roots}, lambda node, _: thread.read(node))
    for number, (n, nodes) in enumerate(stored.items()):
        if n in function.rows:
            output = ShapeDtypeStruct((count, *avals[n].shape), avals[n].dtype)
            places = [thread.particle * len(nodes) + entry for entry in range(len(nodes))]
        else:
            output = ShapeDtypeStruct((len(nodes), count), widened(avals[n].dtype))
            places = [thread.number + entry * count for entry in range(len(nodes))]
        kernel.outputs.append(output)
        for place, node in zip(places, nodes, strict=True):
            kernel.stores.append(Store(number, place, placed[node, None], thread.is_live))
    for number, node in enumerate(summed):
        before = thread.graph.node("sum", widened(node.dtype), number)
        after = before + placed[node, None].astype(before.dtype)
        kernel.sums[before] = thread.is_fresh.select(after, before)

    outs, totals = launch(kernel, arrays, target)
    results = dict(zip(stored, outs, strict=True))
    for n, nodes in sums.items():
        results[n], totals = totals[: len(nodes)], totals[len(nodes) :]
    return results


class _Thread:
    """Where a thread's inputs are. Every address is brought inside its array before it is read."""

    def __init__(self, spec: Transfer, count: int, *, is_sorted: bool) -> None:
        self.spec = spec
        self.graph = Graph()
        number = self.graph.node("thread", INT)
        self.is_live = self.is_fresh = number < count
        self.number = self.particle = number.apply("min", count - 1)
        if is_sorted:
            self.particle = self.graph.node("load", INT, "order", (self.number,))
            self.is_fresh &= self.graph.node("load", BOOL, "fresh", (self.particle,))
        self.corner = [self._near(axis) for axis in range(spec.ndim)]

    def _near(self, axis: int) -> Node:
        """A corner that names the same cells, and to which an offset can safely be added."""
        size, length = self.spec.window[axis], self.spec.grid[axis]
        index = self.particle * self.spec.ndim + axis
        corner = self.graph.node("load", INT, "corners", (index,))
        if self.spec.boundary == "wrap":
            return _remainder(corner, length) + length
        return corner.apply("max", -size).apply("min", length)

    def read(self, node: Node) -> Node:
        spec, (i, entry) = self.spec, node.key
        shape = spec.jaxpr.in_avals[i].shape
        load = functools.partial(self.graph.node, "load", node.dtype, ("input", i))
        if node.op == "particle":
            return load((self.particle * math.prod(shape) + entry,))
        channels = math.prod(shape[spec.ndim :])
        offsets = np.unravel_index(entry // channels, spec.window)
        cell = self.graph.const(0)
        is_there = self.graph.const(True, BOOL)
        for corner, offset, length in zip(self.corner, offsets, spec.grid, strict=True):
            at = corner + int(offset)
            if spec.boundary == "zero":
                is_there &= (at >= 0) & (at < length)
            if spec.boundary == "wrap":
                at = _remainder(at, length)
            else:
                at = at.apply("max", 0).apply("min", length - 1)
            cell = cell * length + at
        return is_there.select(load((cell * channels + entry % channels,)), 0)


def _remainder(x: Node, divisor: int) -> Node:
    """With the sign of `x`."""
    return x - x / divisor * divisor
