"""Test a halo that cannot be worked out: on made-up data, tiles must agree with an uncut volume.

The test volume is a little larger than one window. Parameters are tried as given and also shaken,
since weights of zero would hide how far the function looks. The same test finds out whether the
function treats an axis as periodic.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.tiling import _volumes
from functad.tiling._call import Call
from functad.tiling._layout import Axis, Tile, tile_at, window_of
from functad.tiling._program import bounds, tile_program


def probe(
    call: Call,
    inputs: Sequence[Any],
    axes: Sequence[Axis],
    kinds: Sequence[Sequence[bool]],
    wanted: Sequence[bool],
    moved: Sequence[bool],
) -> tuple[Axis, ...] | None:
    """`axes` with the first choice of `periodic` from `kinds` that passes, if any does."""
    small = [dataclasses.replace(a, size=min(a.size, max(a.window + 3, 48))) for a in axes]
    grid, rng = tuple(a.size for a in small), np.random.default_rng(0)
    shared, volumes = list(inputs[: len(call.shared)]), inputs[len(call.shared) :]
    middle = tile_at(axes, [a.count // 2 for a in axes])
    data = [
        _like(rng, _volumes.read(x, middle, kind.dtype), kind.shape)
        for x, kind in zip(volumes, call.types_on(grid), strict=True)
    ]
    seeds = [
        rng.standard_normal(grid + x.shape[len(grid) :], "float32").astype(x.dtype) if on else None
        for x, on in zip(call.whole.jaxpr.out_avals, moved, strict=True)
    ]
    whole, part = (tile_program(call.on(g), wanted, reduce=False) for g in (grid, window_of(axes)))
    first = len(
        call.whole.closure
    )  # Constants are left alone: they may be weights of a fixed rule.
    shaken = [_shake(rng, x) if n >= first or wanted[n] else x for n, x in enumerate(shared)]

    def agrees(tile: Tile, shared: list) -> bool:
        read = lambda xs: jax.tree.map(lambda x: _volumes.read(x, tile, x.dtype), xs)
        given = seeds if any(moved) else None
        want, want_back = jax.device_get(whole(shared, data, bounds(tile.core), given))
        got, got_back = jax.device_get(part(shared, read(data), bounds(tile.inner), read(given)))
        pairs = zip(got, want, strict=True)
        off = max(_share_off(a[tile.inner], b[tile.core], 1e-4) for a, b in pairs)
        if off:  # Among very many cells, rounding may turn a decision.
            return off < 1e-5
        want_back[len(shared) :] = read(want_back[len(shared) :])
        pairs = zip(jax.tree.leaves(got_back), jax.tree.leaves(want_back), strict=True)
        return not any(_share_off(a, b, 1e-3) for a, b in pairs)

    options = [k if a.count > 1 else k[:1] for a, k in zip(axes, kinds, strict=True)]
    for choice in itertools.product(*options):
        turn = lambda axes, choice=choice: tuple(
            dataclasses.replace(a, periodic=p) for a, p in zip(axes, choice, strict=True)
        )
        if all(agrees(tile, xs) for xs in (shaken, shared) for tile in _diagonal(turn(small))):
            return turn(axes)
    return None


def _diagonal(axes: Sequence[Axis]) -> Iterator[Tile]:
    """Up to 16 tiles, from the first corner to the last."""
    for share in np.linspace(0, 1, min(16, max(a.count for a in axes))):
        yield tile_at(axes, [round(share * (a.count - 1)) for a in axes])


def _like(rng: np.random.Generator, sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Random data made of the values in a sample, so that it stays in the function's domain."""
    values = np.unique(sample[np.isfinite(sample)])
    if len(values) < 2:
        usual = not len(values) or values[0] in (0, 1)
        values = np.array([0, 1] if usual else [values[0], values[0] / 2]).astype(sample.dtype)
    return values[rng.integers(len(values), size=shape, dtype="int32")]


def _shake(rng: np.random.Generator, x: jax.Array) -> jax.Array:
    """Move each entry a little, keeping its sign."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    old, noise = np.asarray(x), rng.uniform(0.1, 0.4, x.shape)
    return jnp.asarray(np.where(old == 0, noise, old * (1 - noise)), x.dtype)


def _share_off(got: np.ndarray, want: np.ndarray, tolerance: float) -> float:
    """The share of entries that differ by more than rounding explains."""
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return float(np.mean(got != want))
    tolerance = max(tolerance, 8 * float(jnp.finfo(want.dtype).eps))
    got, want = (np.asarray(x, jnp.promote_types(x.dtype, "float32")) for x in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return float(np.mean(~np.isclose(got, want, 0, tolerance * scale, equal_nan=True)))
