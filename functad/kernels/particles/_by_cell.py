"""Add windows to a grid on a GPU, in a fixed order and without atomics.

The particles are sorted by corner. Those whose window covers a given cell are then a few runs of
that list, one for each row of the window. A thread owns one channel of one cell, and adds up its
runs, so every place is written once.

The threads fill a grid with a margin, which holds every window whole. XLA then applies the boundary
rule to the margin.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from functad.codegen import INT
from functad.kernels.pallas._body import check_size
from functad.kernels.pallas._sites import unravel
from functad.kernels.pallas._target import BLOCK, Target
from functad.kernels.particles._transfer import Shape, Transfer

# Particles that crowd into one cell would all be left to one thread. So XLA sums the list in groups
# of this many, and a thread takes a group whose particles share a corner in one step.
_GROUP = 64


class Listed(NamedTuple):
    """Particles sorted by the number of their corner, with those that add nothing at the end."""

    order: Array
    keys: Array  # Each one's number, or its complement at the start of a group that shares it.
    starts: Array  # For each number, where its particles start.


def _corner_grid(spec: Transfer) -> Shape:
    """How many corners along each axis differ in the cells that their windows add to."""
    if spec.boundary == "wrap":
        return spec.grid
    return tuple(length + size - 1 for length, size in zip(spec.grid, spec.window, strict=True))


def by_corner(spec: Transfer, corners: Array, adds: Array, target: Target) -> Listed:
    shape, count = _corner_grid(spec), len(corners)
    check_size(shape)
    keys = jnp.zeros(count, INT)
    for corner, size, length, n in zip(corners.T, spec.window, spec.grid, shape, strict=True):
        if spec.boundary == "wrap":
            keys = keys * n + corner % length
        else:
            near = corner.clip(1 - size, length - 1)
            adds &= (near == corner) | (spec.boundary == "edge")
            keys = keys * n + near + (size - 1)
    keys = jnp.where(adds, keys, math.prod(shape))
    keys, order = lax.sort_key_val(keys, lax.iota(INT, count))

    def count_below(key: Any, keys_ref: Any) -> Any:
        """A binary search. `jnp.searchsorted` would launch a kernel for each of its steps."""
        below = jnp.zeros_like(key)
        for bit in reversed(range(count.bit_length())):
            more = jnp.minimum(below + 2**bit, count)
            below = lax.select(target.load(keys_ref, more - 1) < key, more, below)
        return below

    starts = _for_each(count_below, math.prod(shape) + 1, INT, target, keys)
    last_of_group = jnp.pad(keys, (0, _GROUP - 1), constant_values=-1)[_GROUP - 1 :]
    is_whole = (lax.iota(INT, count) % _GROUP == 0) & (keys == last_of_group)
    return Listed(order, jnp.where(is_whole, ~keys, keys), starts)


def add_windows(spec: Transfer, listed: Listed, windows: Array, target: Target) -> Array:
    """The grid, with channels last, from windows of the shape (entries, particles as listed)."""
    entries, count = windows.shape
    channels, groups = entries // math.prod(spec.window), -(-count // _GROUP)
    sums = jnp.pad(windows, [(0, 0), (0, groups * _GROUP - count)])
    sums = sums.reshape(entries, groups, _GROUP).sum(2, windows.dtype)
    corners = _corner_grid(spec)
    shape = (channels, *(n + size - 1 for n, size in zip(corners, spec.window, strict=True)))
    check_size(shape)
    width = spec.window[-1]

    def add_runs(
        number: Any, keys_ref: Any, starts_ref: Any, windows_ref: Any, sums_ref: Any
    ) -> Any:
        channel, *cell, column = unravel(number, shape, _divide)
        zero = jnp.zeros_like(number)

        def add_run(row: Any, total: Any) -> Any:
            """Add the particles that have the cell in this row of their window."""
            first, exists = zero, zero == 0  # The first corner of their row of corners.
            offsets = unravel(row, spec.window[:-1], _divide)
            for at, offset, n in zip(cell, offsets, corners, strict=False):
                first = first * n + (at - offset)
                exists &= (at >= offset) & (at - offset < n)
            first *= corners[-1]
            ends = jnp.maximum(column - (width - 1), 0), jnp.minimum(column + 1, corners[-1])
            start, stop = (
                target.load(starts_ref, lax.select(exists, first + x, zero)) for x in ends
            )

            def add_next(state: tuple[Any, Any]) -> tuple[Any, Any]:
                at, total = state
                going = at < stop  # Some launchers loop until a whole block is done.
                place = lax.select(going, at, zero)
                key = target.load(keys_ref, place)
                is_group = key < 0
                along = first + column - jnp.maximum(key, -1 - key)
                entry = lax.select(going, (row * width + along) * channels + channel, zero)
                group = entry * groups + _divide(place, _GROUP)
                value = lax.select(
                    is_group,
                    target.load(sums_ref, lax.select(is_group, group, zero)),
                    target.load(windows_ref, entry * count + place),
                )
                after = lax.select(is_group, at + _GROUP, at + 1)
                return lax.select(going, after, at), lax.select(going, total + value, total)

            def any_left(state: tuple[Any, Any]) -> Any:
                return target.agreed(state[0] < stop)

            return lax.while_loop(any_left, add_next, (start, total))[1]

        rows = np.int32(math.prod(spec.window[:-1]))
        return lax.fori_loop(np.int32(0), rows, add_run, jnp.zeros(zero.shape, windows.dtype))

    operands = listed.keys, listed.starts, windows.ravel(), sums.ravel()
    grid = _for_each(add_runs, math.prod(shape), windows.dtype, target, *operands)
    grid = jnp.moveaxis(grid.reshape(shape), 0, -1)
    for axis, (size, length) in enumerate(zip(spec.window, spec.grid, strict=True)):
        grid = _without_margin(jnp.moveaxis(grid, axis, 0), size - 1, length, spec.boundary)
        grid = jnp.moveaxis(grid, 0, axis)
    return grid


def _for_each(fun: Callable, count: int, dtype: Any, target: Target, *operands: Array) -> Array:
    """The vector of `fun(i, *refs)` for each `i` below `count`, with a thread for each."""

    def body(block: Any, in_block: Any, *refs: Any) -> None:
        number = block * BLOCK + in_block
        i = jnp.minimum(number, count - 1)
        target.store(refs[-1], i, fun(i, *refs[:-1]), number < count)

    out = ShapeDtypeStruct((count,), dtype)
    return target.launch(body, -(-count // BLOCK), [out], *operands)[0]


def _divide(number: Any, size: int) -> Any:
    return lax.div(number, np.int32(size))


def _without_margin(x: Array, margin: int, length: int, boundary: str) -> Array:
    """Along the first axis. A grid that wraps has a margin only after its end."""

    def padded(x: Array, before: int, after: int) -> Array:
        return jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))

    if boundary == "wrap":
        return padded(x, 0, -len(x) % length).reshape(-1, length, *x.shape[1:]).sum(0, x.dtype)
    low, inside, high = jnp.split(x, [margin, margin + length])
    if boundary == "edge":
        inside += padded(low.sum(0, x.dtype, keepdims=True), 0, length - 1)
        inside += padded(high.sum(0, x.dtype, keepdims=True), length - 1, 0)
    return inside
