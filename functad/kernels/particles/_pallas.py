"""A transfer that adds to no grid as one GPU kernel, with a particle for each thread."""

import dataclasses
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
from functad.kernels.particles._scalarize import Scalarized
from functad.kernels.particles._transfer import Transfer

_MAX_OPERATIONS = 12_000
_MAX_SUMS = 128  # Each takes one of a thread's registers.
_THREADS = 2**18  # Enough to fill any GPU several times over.


def run(function: Scalarized, corners: Array, inputs: Sequence[Array], *, target: Target) -> list:
    """The results of one transfer. Raises `Unsupported`."""
    spec, count = function.spec, len(corners)
    avals = spec.jaxpr.out_avals
    rows = {n: nodes for n, nodes in function.rows.items() if nodes}
    sums = {n: list(dense(x).flat) for n, x in function.sums.items() if avals[n].size}
    summed = [node for nodes in sums.values() for node in nodes]
    roots = [*(node for nodes in rows.values() for node in nodes), *summed]
    if len(summed) > _MAX_SUMS:
        raise too_large(f"gradients for {len(summed):,} shared numbers, of {_MAX_SUMS} at most")
    if (size := len(needed(roots))) > _MAX_OPERATIONS:
        raise too_large(f"{size:,} scalar operations, and the limit is {_MAX_OPERATIONS:,}")

    # A thread that takes several particles in turn leaves fewer partial sums to store.
    steps = min(max(count // _THREADS, len(summed) // 4, 1), -(-count // BLOCK)) if sums else 1
    kernel = Kernel(count, steps, BLOCK)
    thread = _Thread(spec, count)
    placed = copy(thread.graph, {None: roots}, lambda node, _: thread.read(node))
    for number, (n, nodes) in enumerate(rows.items()):
        kernel.outputs.append(ShapeDtypeStruct((count, *avals[n].shape), avals[n].dtype))
        for entry, node in enumerate(nodes):
            index = thread.particle * len(nodes) + entry
            kernel.stores.append(Store(number, index, placed[node, None], thread.is_live))
    for number, node in enumerate(summed):
        before = thread.graph.node("sum", widened(node.dtype), number)
        after = before + placed[node, None].astype(before.dtype)
        kernel.sums[before] = thread.is_live.select(after, before)

    arrays = {("shared", n): jnp.asarray(x) for n, x in enumerate(function.tables(inputs))}
    arrays |= {("input", i): x for i, x in enumerate(inputs)} | {("corners", 0): corners}
    stored, totals = launch(kernel, arrays, target) if roots else ([], jnp.zeros(0))
    results = dict(zip(rows, stored, strict=True))
    for n, nodes in sums.items():
        results[n] = totals[: len(nodes)].reshape(avals[n].shape).astype(avals[n].dtype)
        totals = totals[len(nodes) :]
    types = dataclasses.replace(spec, mapped=()).result_types([corners, *inputs])
    return [results[n] if n in results else jnp.zeros(*type_) for n, type_ in enumerate(types)]


class _Thread:
    """Where a thread's inputs are. Every address is brought inside its array before it is read."""

    def __init__(self, spec: Transfer, count: int) -> None:
        self.spec = spec
        self.graph = Graph()
        number = self.graph.node("thread", INT)
        self.is_live = number < count
        self.particle = number.apply("min", count - 1)
        self.corner = [self._near(axis) for axis in range(spec.ndim)]

    def _near(self, axis: int) -> Node:
        """A corner that names the same cells, and to which an offset can safely be added."""
        size, length = self.spec.window[axis], self.spec.grid[axis]
        index = self.particle * self.spec.ndim + axis
        corner = self.graph.node("load", INT, ("corners", 0), (index,))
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
