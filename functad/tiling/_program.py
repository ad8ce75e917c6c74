"""What runs on the device for one tile."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.core import fill, only
from functad.tiling._call import Resized
from functad.tiling._layout import Box


def wide(dtype: Any) -> Any:
    """The dtype in which one tile is summed."""
    return jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.inexact) else int


def bounds(core: Box) -> np.ndarray:
    return np.array([(s.start, s.stop) for s in core], "int32")


def tile_program(fun: Resized, wanted: Sequence[bool], *, reduce: bool) -> Any:
    """Compile `(shared, windows, bounds, cotangents) -> values, gradients`.

    Only the cells within `bounds` count. With `reduce`, values are their sums along all but the
    first axis (the host adds those up in float64) and cotangents are scalars. `wanted` marks the
    inputs to differentiate; `cotangents` is `None` to get no gradients.
    """
    return jax.jit(functools.partial(_tile, fun, tuple(wanted), reduce))


def _tile(
    fun: Resized,
    wanted: Sequence[bool],
    reduce: bool,
    shared: list,
    windows: list,
    bounds: Any,
    cotangents: list | None,
) -> tuple[list[Any], list[Any]]:
    def core_only(x: Any) -> jax.Array:
        inside = True
        for axis, (low, high) in enumerate(bounds):
            shape = [n if d == axis else 1 for d, n in enumerate(x.shape)]
            place = lax.broadcasted_iota("int32", shape, axis)
            inside &= (low <= place) & (place < high)
        # A select, not a product: the halo may hold anything.
        return jnp.where(inside, x, jnp.zeros((), x.dtype))

    inputs, count = [*shared, *windows], len(shared)
    given = [ct is not None for ct in cotangents or ()]

    def cells(some: list) -> tuple[list[Any], list[Any]]:
        every = fill(some, inputs)
        values = fun(every[:count], every[count:])
        return only(values, given), values

    if cotangents is None:
        values, gradients = fun(shared, windows), []
    else:
        _, pullback, values = jax.vjp(cells, only(inputs, wanted), has_aux=True)
        spread = lambda ct, x: core_only(jnp.broadcast_to(ct, x.shape).astype(x.dtype))
        (gradients,) = pullback(jax.tree.map(spread, cotangents, only(values, given)))
    if reduce:
        total = lambda x: jnp.sum(core_only(x), tuple(range(1, x.ndim)), wide(x.dtype))
        # Integers could overflow 32 bits within one tile, so the host adds them all.
        values = [
            core_only(x) if jnp.issubdtype(x.dtype, jnp.integer) else total(x) for x in values
        ]
    return values, gradients


def footprint(
    program: Any, shared: list, windows: list, rank: int, cotangents: Any, *, kept: bool
) -> int:
    """The most bytes in use while tiles are streamed through a program, on host and device.

    With `kept`, that includes freed workspaces which the allocator is likely to hold on to.
    """
    box = jax.ShapeDtypeStruct((rank, 2), "int32")
    stats = program.lower(shared, windows, box, cotangents).compile().memory_analysis()
    size = lambda xs: sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(xs))
    # A tile's inputs and their copy on the device, the next ones, and those as the file has them
    # (perhaps twice as wide). Then its results, and the last tile's with their copy on the host.
    streams = 5 * size([windows, cotangents]) + 3 * stats.output_size_in_bytes
    # Half as much again for the holes that freed buffers leave in the heap.
    workspace = stats.temp_size_in_bytes * 3 // 2
    if kept and jax.default_backend() == "cpu":
        # glibc holds on to freed blocks of up to 32 MiB. Allow for three in all.
        workspace += min(stats.temp_size_in_bytes, 32 << 20) * 3 // 2
    return workspace + size(shared) + streams
