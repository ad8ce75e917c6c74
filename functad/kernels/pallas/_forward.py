"""The forward kernel: each thread computes the cells of its tile."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functad.codegen import needed, too_large
from functad.kernels import _scalarize
from functad.kernels._cell import Cell
from functad.kernels.pallas import _plan
from functad.kernels.pallas._body import Target, check_size, run
from functad.kernels.pallas._sites import Sites

_MAX_OPERATIONS = 6_000

_values = functools.lru_cache(32)(_scalarize.values)


def check(cell: Cell, target: Target) -> None:
    """Raise `Unsupported`, naming the operation or the size, if the cell cannot be compiled."""
    nodes = needed(node for out in _values(cell) for node in out.flat)
    if len(nodes) > _MAX_OPERATIONS:
        raise too_large(f"{len(nodes):,} scalar operations, and the limit is {_MAX_OPERATIONS:,}")
    target.check(nodes)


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
    outs = {i: out for i, out in enumerate(_values(cell)) if out.size and all(grid)}

    def fill(sites: Sites) -> None:
        roots = [node for out in outs.values() for node in out.flat]
        placed = sites.place(dict.fromkeys(sites.tile, roots), {})
        for i, out in outs.items():
            value = lambda channel, site, out=out: placed[out.item(channel), site]
            sites.output(out.shape, cell.out_avals[i].dtype, value)

    found = {}
    if outs:
        kernel = _plan.tiled(cell, grid, target, fill)
        results, _ = run(kernel, inputs_by_name(cell, shared, fields), target)
        found = dict(zip(outs, results, strict=True))
    return [
        found[i] if i in found else jnp.zeros((*grid, *aval.shape), aval.dtype)
        for i, aval in enumerate(cell.out_avals)
    ]
