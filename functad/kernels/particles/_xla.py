"""A transfer in plain JAX, for any function and any device.

On a CPU, XLA's scatter adds in order. On a GPU it uses atomics unless its indices are distinct, so
there the entries of a chunk are sorted by cell and summed first.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from functad.core import draws_by_batch, equations, evaluate
from functad.kernels.particles._chunks import even_chunk, in_chunks
from functad.kernels.particles._transfer import Role, Transfer

# How many entries the largest array of a chunk may have: a CPU's cache, or enough to fill a GPU.
_CPU_ENTRIES = 2**16
_GPU_ENTRIES = 2**22


def run(
    spec: Transfer,
    corners: Array,
    inputs: Sequence[Array],
    *,
    in_order: bool,
    entries: int | None = None,
) -> list[Array]:
    """The results. `in_order` says that this platform's scatter has a fixed order."""
    most = entries or (_CPU_ENTRIES if in_order else _GPU_ENTRIES)
    chunk = _chunk_size(spec, len(corners), most)
    num_cells = math.prod(spec.grid)
    axes = [None if role is Role.SHARED else 0 for role in spec.inputs]
    particles = jax.vmap(functools.partial(evaluate, spec.jaxpr), [axes], axis_size=chunk)

    def step(corners: Array, fresh: Array, inputs: list[Array], totals: list[Array]) -> list[Array]:
        cells = _cells(spec, corners)

        def read(x: Array, role: Role) -> Array:
            if role is Role.GRID:
                return _read_windows(x.reshape(num_cells, *x.shape[spec.ndim :]), cells)
            return x

        def write(total: Array, x: Array, role: Role) -> Array:
            if role is Role.PARTICLE:
                return x
            x = x.astype(total.dtype)
            if role is Role.SHARED:
                return total + _where(fresh, x, 0).sum(0, total.dtype)
            targets = _where(fresh, cells, num_cells).ravel()
            x = x.reshape(len(targets), *total.shape[1:])
            return total.at[targets].add(x, mode="drop") if in_order else _add(total, targets, x)

        results = particles(list(map(read, inputs, spec.inputs)))
        return list(map(write, totals, results, spec.outputs))

    return in_chunks(spec, step, chunk, corners, inputs)


def _chunk_size(spec: Transfer, count: int, entries: int) -> int:
    if any(map(draws_by_batch, spec.jaxpr.eqns)):
        return 1
    avals = [v.aval for eqn in equations(spec.jaxpr) for v in eqn.outvars]
    avals += [a for a, r in zip(spec.jaxpr.in_avals, spec.inputs, strict=True) if r is Role.GRID]
    largest = max(1, *(math.prod(getattr(a, "shape", ())) for a in avals + spec.jaxpr.out_avals))
    return even_chunk(count, entries // largest)


def _where(chosen: Array, x: Array, otherwise: int) -> Array:
    """`jnp.where`, for a condition on the leading axes."""
    return jnp.where(jnp.expand_dims(chosen, range(chosen.ndim, x.ndim)), x, otherwise)


def _cells(spec: Transfer, corners: Array) -> Array:
    """The number of each cell of each window, and one past the last cell where there is none."""
    cells = jnp.zeros((len(corners), *spec.window), jnp.int32)
    inside = True
    for axis, (size, length) in enumerate(zip(spec.window, spec.grid, strict=True)):
        # Bring the corner near first, or adding an offset could overflow.
        corner = corners[:, axis]
        corner = corner % length if spec.boundary == "wrap" else corner.clip(-size, length)
        at = corner[:, None] + np.arange(size, dtype=np.int32)
        at = jnp.expand_dims(at, [1 + other for other in range(spec.ndim) if other != axis])
        if spec.boundary == "zero":
            inside &= (at >= 0) & (at < length)
        cells = cells * length + (
            at % length if spec.boundary == "wrap" else at.clip(0, length - 1)
        )
    return jnp.where(inside, cells, math.prod(spec.grid))


def _read_windows(grid: Array, cells: Array) -> Array:
    if jnp.issubdtype(grid.dtype, jax.dtypes.prng_key):
        numbers = _read_windows(jax.random.key_data(grid), cells)
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(grid))
    return grid.at[cells].get(mode="fill", fill_value=grid.dtype.type(0).item())


def _add(total: Array, cells: Array, values: Array) -> Array:
    """`total.at[cells].add(values, mode="drop")`, in a fixed order and with no cell named twice."""
    places = jnp.arange(len(cells), dtype=jnp.int32)
    cells, order = lax.sort_key_val(cells, places)

    def add_within_cell(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], b[1] + _where(a[0] == b[0], a[1], 0)

    _, sums = lax.associative_scan(add_within_cell, (cells, values[order]))
    is_last = jnp.append(cells[1:] != cells[:-1], True) & (cells < len(total))
    targets = jnp.where(is_last, cells, len(total) + places)
    return total.at[targets].add(sums, mode="drop", unique_indices=True)
