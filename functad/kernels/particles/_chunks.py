"""Run a transfer on one chunk of particles after another, so that memory does not follow them."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from functad.core import wide
from functad.kernels.particles._transfer import Role, Transfer

Step = Callable[[Array, Array, list[Array], list[Array]], list[Array]]
"""`step(corners, fresh, inputs, totals)` gives a chunk's rows, and the other totals added to.

The last chunk overlaps the one before, so that only real particles are ever computed: `fresh` marks
those that have not been added yet. A grid's total has one row for each cell.
"""


def even_chunk(count: int, most: int) -> int:
    """The size of the fewest equal chunks that have `most` particles or fewer."""
    chunks = -(-count // max(most, 1))
    return -(-count // chunks)


def in_chunks(
    spec: Transfer, step: Step, chunk: int, corners: Array, inputs: Sequence[Array]
) -> list[Array]:
    count = len(corners)

    def add_chunk(i: Array | int, totals: list[Array]) -> list[Array]:
        start = jnp.minimum(i * chunk, count - chunk)

        def read(x: Array, role: Role) -> Array:
            return lax.dynamic_slice_in_dim(x, start, chunk) if role is Role.PARTICLE else x

        def write(total: Array, x: Array, role: Role) -> Array:
            if role is Role.PARTICLE:
                return lax.dynamic_update_slice_in_dim(total, x, start, 0)
            return x

        fresh = start + jnp.arange(chunk) >= i * chunk
        own = list(map(read, inputs, spec.inputs))
        results = step(read(corners, Role.PARTICLE), fresh, own, totals)
        return list(map(write, totals, results, spec.outputs))

    def blank(role: Role, aval: jax.ShapeDtypeStruct) -> Array:
        if role is Role.PARTICLE:
            return jnp.zeros((count, *aval.shape), aval.dtype)
        cells = (math.prod(spec.grid), *aval.shape[spec.ndim :])
        return jnp.zeros(aval.shape if role is Role.SHARED else cells, wide(aval.dtype))

    def finished(total: Array, role: Role, aval: jax.ShapeDtypeStruct) -> Array:
        if role is Role.PARTICLE:
            return total
        shape = aval.shape if role is Role.SHARED else spec.grid + total.shape[1:]
        return total.reshape(shape).astype(aval.dtype)

    avals = spec.jaxpr.out_avals
    totals = list(map(blank, spec.outputs, avals))
    if chunk == count:
        totals = add_chunk(0, totals)
    else:
        totals = lax.fori_loop(0, -(-count // chunk), add_chunk, totals)
    return list(map(finished, totals, spec.outputs, avals))
