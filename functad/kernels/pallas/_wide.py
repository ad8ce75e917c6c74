"""Kernels for a cell that keeps a loop, a lookup or a matrix product. We call such a cell *wide*.

A thread runs the program of one cell as it is, and no neighbour computes any of it again. Going
back, the gradients of weights and tables are too many to keep in registers. So each cell stores the
few numbers that its share is made of, and XLA adds the shares up: for weights, by one matrix
product over the cells. This is done for one batch of cells after another, to bound the memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from functad.codegen import INT, CellProgram, Each, Node, Outer, Scatter, Term, too_large, widened
from functad.kernels._cell import Cell
from functad.kernels.pallas._body import Store, run
from functad.kernels.pallas._sites import Offset, Sites, unravel
from functad.kernels.pallas._target import BLOCK, Target
from functad.kernels.pallas._thread import Scratch

MAX_NUMBERS = 2**26  # What all threads together may keep in their scratch, or store for a batch.
_MAX_TABLE = 4_096  # Each cell's index is compared with every entry of a table that has a gradient.

Group = tuple[Node, ...]


def _most_threads(roots: Sequence[Node], stored: int) -> int:
    scratch = sum(Scratch.of(CellProgram(roots).nodes()).sizes.values())
    return max(MAX_NUMBERS // max(scratch + stored, 1) // BLOCK, 1) * BLOCK


def whole_grid(cell: Cell, grid: Offset, roots: Sequence[Node]) -> Sites:
    """Sites for every cell. If their scratch would be too large, each thread takes several."""
    steps = -(-math.prod(grid) // _most_threads(roots, 0))
    return Sites(cell, grid, (1,) * len(grid), steps)


class _Batch(Sites):
    """One thread for each of `size` cells in a row, from the one that the array "first" names."""

    def __init__(self, cell: Cell, grid: Offset, size: int) -> None:
        self._start(cell, grid, size, 1)
        first = self.graph.node("load", INT, "first", (self.graph.const(0),))
        cells = math.prod(grid)
        self.is_cell = first + self.number < cells
        self.strip = [(0,) * len(grid)]
        self.origin = unravel((first + self.number).apply("min", cells - 1), grid)
        self.bounds = [(0, n - 1) for n in grid]

    def store(self, nodes: Sequence[Node], *, cells_last: bool) -> None:
        """Add an output that has these values for each cell, and zeros past the last cell."""
        kernel, size, width = self.kernel, self.kernel.threads, len(nodes)
        for i, node in enumerate(nodes):
            address = self.number + i * size if cells_last else self.number * width + i
            value = self.is_cell.select(node, 0)
            kernel.stores.append(Store(len(kernel.outputs), address, value, self.live))
        shape = (width, size) if cells_last else (size, width)
        kernel.outputs.append(jax.ShapeDtypeStruct(shape, nodes[0].dtype))


def own_cells(
    cell: Cell,
    grid: Offset,
    terms: Sequence[Term],
    packs: Sequence[Sequence[Node]],
    arrays: dict[Any, Any],
    target: Target,
) -> tuple[list[Array], list[Array]]:
    """Each term summed over all cells, and an array with each cell's values for each of `packs`."""
    groups = list(dict.fromkeys(group for term in terms for group in _groups(term)))
    roots = [node for nodes in (*groups, *packs) for node in nodes]
    cells = math.prod(grid)
    count = -(-cells // _most_threads(roots, len(roots)))
    batch = _Batch(cell, grid, -(-cells // count))
    placed = batch.run_program(roots)
    for group in groups:
        batch.store([placed[node].astype(widened(node.dtype)) for node in group], cells_last=True)
    for pack in packs:
        batch.store([placed[node] for node in pack], cells_last=False)

    def add_batch(totals: list[Array], first: Array) -> tuple[list[Array], list[Array]]:
        outs, _ = run(batch.kernel, arrays | {"first": first}, target)
        stored = dict(zip(groups, outs, strict=False))
        sums = [_summed(term, *(stored[group] for group in _groups(term))) for term in terms]
        return jax.tree.map(jnp.add, totals, sums), outs[len(groups) :]

    zeros = [jnp.zeros(t.positions.shape, widened(_groups(t)[-1][0].dtype)) for t in terms]
    return lax.scan(add_batch, zeros, lax.iota(INT, count) * batch.kernel.threads)


def _groups(term: Term) -> list[Group]:
    """The numbers that a cell stores for a term."""
    if isinstance(term, Each):
        return [term.nodes]
    if isinstance(term, Outer):
        return [tuple(term.left.flat), tuple(term.right.flat)]
    assert isinstance(term, Scatter)
    if len(term.positions) > _MAX_TABLE:
        size = len(term.positions)
        raise too_large(f"the gradient of a table of {size:,} entries; the limit is {_MAX_TABLE:,}")
    return list(zip(*term.updates, strict=True))


def _summed(term: Term, *stored: Array) -> Array:
    """A term's sum over a batch, from its stored groups, each of shape (numbers, cells)."""
    if isinstance(term, Each):
        return stored[0].sum(1)
    if isinstance(term, Outer):
        left, right = (x.reshape(len(term.left), -1, x.shape[1]) for x in stored)
        return jnp.einsum("ric,rjc->ij", left, right, precision="highest")
    # XLA fuses this into one sum. A scatter would need atomics, whose order varies.
    indices, values = (x.ravel() for x in stored)
    return jnp.where(lax.iota(INT, len(term.positions))[:, None] == indices, values, 0).sum(1)
