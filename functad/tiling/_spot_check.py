"""A spot check of what the user says of a callback: tiles must agree with a small uncut volume.

Agreement is no proof, and nothing else is accepted on it. But it catches most halos that are too
small, and it tells whether the callback treats an axis as periodic. Parameters are tried as given
and also shaken, since weights of zero would hide how far the function looks.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import jvp_jaxpr
from functad.tiling import _volumes
from functad.tiling._invocation import Invocation
from functad.tiling._layout import Axis, Tile, round_up
from functad.tiling._stream import Plan
from functad.tiling._survey import Choice, Survey
from functad.tiling._sweeps import Sweep, Vjp, values_of
from functad.tree import is_tracer


def agrees_with_whole(
    survey: Survey, choices: Sequence[Choice], axes: Sequence[Axis], inputs: Sequence[Any]
) -> bool:
    """`axes` are those of the real call, whose `inputs` give the test volume its values."""
    call, rng = survey.call, np.random.default_rng(0)
    small = [
        choice._replace(axis=_small(choice.axis, axis))
        for choice, axis in zip(choices, axes, strict=True)
    ]
    grid = tuple(choice.axis.size for choice in small)
    middle = Tile(tuple(axes), tuple(axis.count // 2 for axis in axes))
    volumes = [
        _like(
            rng,
            _volumes.read(_volumes.on_host(x), middle, aval.dtype),
            grid + aval.shape[len(grid) :],
        )
        for x, aval in zip(inputs[len(call.shared) :], call.types, strict=False)
    ]
    call.jaxpr_on(grid)  # This says why, if the function needs the real grid.
    test = Invocation(
        call.f, call.params_def.unflatten(call.params), call.volumes_def.unflatten(volumes)
    )
    # Its constants may differ from the real call's in number, and in size.
    first = len(test.whole.closure)
    params = list(inputs[len(call.whole.closure) : len(call.shared)])
    moving = (*map(is_tracer, test.whole.closure), *survey.moving[len(call.whole.closure) :])
    closure = [x.to_concrete_value() if is_tracer(x) else x for x in test.whole.closure]

    sweep: Sweep = values_of(test.jaxpr, len(test.shared), reduce=False)
    seeds = []
    if survey.order and any(given := jvp_jaxpr(test.jaxpr, moving).moved):
        sweep = Vjp(sweep, moving, given, with_values=True)
        types = [port.type for port in sweep.inputs[len(moving) :]]
        seeds = [rng.standard_normal(x.shape, "float32").astype(x.dtype) for x in types]
    tiled = dataclasses.replace(survey, call=test, moving=moving, failures=[])
    by_tiles = Plan(tuple(choice.axis for choice in small), tiled.program(small), tiled.failures)
    uncut = Plan(tuple(Axis(size, 0, False, size) for size in grid), test.jaxpr, [])
    shaken = [
        _shake(rng, x) if n >= first or moving[n] else x for n, x in enumerate([*closure, *params])
    ]

    def agrees(shared: list[Any]) -> bool:
        got, want = (plan.run(sweep, [*shared, *volumes, *seeds]) for plan in (by_tiles, uncut))
        off = [
            _share_off(a, b, port.type.dtype)
            for a, b, port in zip(got, want, sweep.results, strict=True)
        ]
        of_values = max(off[sum(moving) * bool(seeds) :])
        # Among very many cells, rounding may turn a decision, and the gradients with it.
        return of_values < 1e-5 if of_values else not any(off)

    return agrees(shaken) and agrees([*closure, *params])


def _small(choice: Axis, real: Axis) -> Axis:
    """An axis with a few short tiles, whose patches reach no farther than the halo."""
    if real.count == 1:
        return real
    tile = round_up(max(4, choice.halo // 2), choice.align)
    patch = max(choice.least, tile + 2 * choice.halo)
    size = real.size - max(real.size - patch - 2 * tile, 0) // choice.align * choice.align
    return dataclasses.replace(
        choice, size=size, tile=tile, lead=0 if choice.periodic else choice.halo
    )


def _like(rng: np.random.Generator, sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Random data made of the values in a sample, so that it stays in the function's domain."""
    values = np.unique(sample[np.isfinite(sample)])
    if len(values) < 2:
        usual = not len(values) or values[0] in (0, 1)
        values = np.array([0, 1] if usual else [values[0], values[0] / 2]).astype(sample.dtype)
    return values[rng.integers(len(values), size=shape, dtype="int32")]


def _shake(rng: np.random.Generator, x: Any) -> Any:
    """Move each entry a little, keeping its sign."""
    if not jnp.issubdtype(jax.typeof(x).dtype, jnp.floating):
        return x
    old = np.asarray(x)
    noise = rng.uniform(0.1, 0.4, old.shape)
    return np.where(old == 0, noise, old * (1 - noise)).astype(old.dtype)


def _share_off(got: np.ndarray, want: np.ndarray, dtype: np.dtype) -> float:
    """The share of entries that differ by more than rounding explains."""
    if not want.size or not jnp.issubdtype(dtype, jnp.inexact):
        return float(np.sum(got != want) / max(want.size, 1))
    tolerance = max(3e-4, 8 * float(jnp.finfo(dtype).eps))
    got, want = (np.asarray(x, jnp.promote_types(x.dtype, "float32")) for x in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return float(np.mean(~np.isclose(got, want, 0, tolerance * scale, equal_nan=True)))
