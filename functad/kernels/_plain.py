"""A stencil's passes in plain JAX: pad the fields, build every window, and map the cell over them.

It needs the memory that the backends exist to save, so it is for passes that only read a program.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from functad.core import evaluate, fill, only, pull_back, scatter
from functad.kernels._boundary import Field, Rule, is_constant, sources
from functad.kernels._cell import Cell
from functad.kernels._pass import Pass


def plain_stencil(*operands: Array, spec: Pass) -> list[Array]:
    """What `stencil_p` or `stencil_vjp_p` computes from these operands."""
    if 0 in spec.sizes(operands).values():
        return [jnp.zeros(shape, dtype) for shape, dtype in spec.result_types(operands)]
    if spec.mapped:
        inner = dataclasses.replace(spec, mapped=spec.mapped[1:])

        def one(row: list[Array | None]) -> list[Array]:
            return plain_stencil(*fill(row, operands), spec=inner)

        return jax.vmap(one)(only(operands, spec.mapped[0]))
    forward = functools.partial(_forward, spec.cell)
    inputs = list(operands[: spec.fields.stop])
    if spec.given is None:
        return forward(inputs)
    cotangents = scatter(operands[spec.fields.stop :], spec.given)
    gradients = pull_back(forward, inputs, spec.wanted, cotangents)
    return [gradients[i] for i in spec.sources]


def _forward(cell: Cell, inputs: list[Array]) -> list[Array]:
    shared = inputs[: cell.num_shared]
    fields = inputs[cell.num_shared :]

    def run(windows: list[Array]) -> list[Array]:
        return evaluate(cell.jaxpr, [*shared, *windows])

    mapped = run
    for _ in range(cell.ndim):
        mapped = jax.vmap(mapped)
    return mapped([_windows(cell, x, field) for x, field in zip(fields, cell.fields, strict=True)])


def _windows(cell: Cell, x: Array, field: Field) -> Array:
    """From `grid + channels` to `grid + window + channels`."""
    grid = x.shape[: cell.ndim]
    for axis, (radius, (low, high)) in enumerate(zip(cell.radius, field.sides, strict=True)):
        before, after = np.split(sources(grid[axis], radius, (low, high)), 2)
        x = lax.concatenate([_halo(x, axis, before, low), x, _halo(x, axis, after, high)], axis)
    for axis, (size, width) in enumerate(zip(grid, cell.window, strict=True)):
        shifted = [lax.slice_in_dim(x, k, k + size, axis=axis) for k in range(width)]
        x = jnp.stack(shifted, cell.ndim + axis)
    return x


def _halo(x: Array, axis: int, repeated: np.ndarray, rule: Rule) -> Array:
    if is_constant(rule) or not len(repeated):
        shape = (*x.shape[:axis], len(repeated), *x.shape[axis + 1 :])
        return jnp.full(shape, 0 if isinstance(rule, str) else rule, x.dtype)
    return lax.concatenate([lax.slice_in_dim(x, i, i + 1, axis=axis) for i in repeated], axis)
