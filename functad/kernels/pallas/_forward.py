"""The forward kernel: each thread computes the cells of its strip."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.codegen import CellProgram, Node, Unsupported, length, too_large
from functad.kernels import _scalarize
from functad.kernels._cell import Cell
from functad.kernels.pallas import _plan, _wide
from functad.kernels.pallas._body import Kernel, check_size, run
from functad.kernels.pallas._sites import Offset, Sites
from functad.kernels.pallas._target import Target

_STRUCTURES = ("item", "loop", "matmul")
_MAX_OPERATIONS = 6_000
_MAX_UNROLLED = 512  # Matrix products with no more weights than this, in all, are unrolled.


@functools.lru_cache(32)
def kept(cell: Cell) -> tuple[str, ...]:
    """The operations that are not unrolled. A small network is fastest wholly in registers."""
    nodes = _program(_values(cell, _STRUCTURES)).nodes()
    weights = sum(length(node) * length(node.args[2]) for node in nodes if node.op == "matmul")
    return ("item", "loop") if 0 < weights <= _MAX_UNROLLED else _STRUCTURES


def is_mostly_products(cell: Cell) -> bool:
    """Whether XLA is the faster: it has tensor cores, but is slow at loops and at lookups."""
    nodes = _program(_values(cell, kept(cell))).nodes()
    lookups = any(node.op == "item" and node.args[1].op != "const" for node in nodes)
    operations = {node.op for node in nodes}
    return "matmul" in operations and "loop" not in operations and not lookups


_values = functools.lru_cache(32)(_scalarize.values)


def _program(outs: Sequence[np.ndarray]) -> CellProgram:
    return CellProgram([node for out in outs for node in out.flat])


def check(cell: Cell, target: Target) -> None:
    """Raise `Unsupported`, naming the operation or the size, if the cell cannot be compiled."""
    nodes = _program(_values(cell, kept(cell))).nodes()
    if len(nodes) > _MAX_OPERATIONS:
        raise too_large(f"{len(nodes):,} scalar operations, and the limit is {_MAX_OPERATIONS:,}")
    check_loops(nodes)
    target.check(nodes)


def check_loops(nodes: Sequence[Node]) -> None:
    # Threads also compute windows that are not in the grid, on which such a loop might never end.
    if any(node.op == "loop" and node.key.going and not node.key.going.uniform for node in nodes):
        raise Unsupported("Pallas kernels lack `while` with a condition that differs between cells")


def named(kind: str, arrays: Sequence[Any]) -> dict[tuple[str, int], Any]:
    """Arrays under the names by which a kernel loads them."""
    return {(kind, i): x for i, x in enumerate(arrays)}


def inputs_by_name(cell: Cell, shared: Sequence[Any], fields: Sequence[Any]) -> dict[Any, Any]:
    lines = [field.line(x) for field, x in zip(cell.fields, fields, strict=True)]
    return named("shared", shared) | named("field", lines)


# Jitted so that a stencil that is called many times is traced and lowered once.
@functools.partial(jax.jit, static_argnames=("cell", "target"))
def forward(
    cell: Cell, shared: Sequence[Any], fields: Sequence[Any], *, target: Target
) -> list[Any]:
    """The cell's outputs at every cell, each of shape grid + its own."""
    check(cell, target)
    grid = fields[0].shape[: cell.ndim]
    check_size(grid)
    outs = {i: x for i, x in enumerate(_values(cell, kept(cell))) if x.size and all(grid)}
    roots = [node for out in outs.values() for node in out.flat]

    def store_outputs(sites: Sites, placed: dict[tuple[Node, Offset], Node]) -> None:
        for i, out in outs.items():
            value = lambda channel, site, out=out: placed[out.item(channel), site]
            sites.output(out.shape, cell.out_avals[i].dtype, value)

    def fill(sites: Sites) -> None:
        store_outputs(sites, sites.place(dict.fromkeys(sites.strip, roots), {}))

    def wide_kernel() -> Kernel:
        sites = _wide.whole_grid(cell, grid, roots)
        placed = sites.run_program(roots)
        store_outputs(sites, {(root, sites.strip[0]): placed[root] for root in roots})
        return sites.kernel

    found = {}
    if outs:
        kernel = (
            wide_kernel() if _plan.is_wide(roots) else _plan.in_strips(cell, grid, target, fill)
        )
        results, _ = run(kernel, inputs_by_name(cell, shared, fields), target)
        found = dict(zip(outs, results, strict=True))
    return [
        found[i] if i in found else jnp.zeros((*grid, *aval.shape), aval.dtype)
        for i, aval in enumerate(cell.out_avals)
    ]
