"""Settle the halo and the tiles for a call, and keep the compiled programs for later calls."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from functad.core import abstract, jvp_jaxpr
from functad.tiling._call import Call
from functad.tiling._layout import Axis, cheapest, tile_count, window_of
from functad.tiling._probe import probe
from functad.tiling._program import footprint, tile_program, wide
from functad.tiling._survey import Survey, check_same_program, survey

DEFAULT_MEMORY = 500_000_000


@dataclasses.dataclass(frozen=True)
class Options:
    halo: int | tuple[int, ...] | None
    tile: tuple[int, ...] | None
    memory: int | None
    reduce: str | None


@dataclasses.dataclass(frozen=True)
class Plan:
    axes: tuple[Axis, ...]
    program: Any  # See `tile_program`.
    moved: tuple[bool, ...]  # Which results have a derivative.


_PLANS: collections.OrderedDict[Hashable, tuple[Plan, Any]] = collections.OrderedDict()


def plan(call: Call, options: Options, inputs: Sequence[Any], wanted: tuple[bool, ...]) -> Plan:
    """The plan for a call on these concrete `inputs`, of which the `wanted` are differentiated."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore
    key = _identity(call.f), options, wanted, call.key(wanted), precision
    if key not in _PLANS:
        _PLANS[key] = _plan(call, options, inputs, wanted), call.f  # Keeps its id in use.
        if len(_PLANS) > 16:
            _PLANS.popitem(last=False)
    _PLANS.move_to_end(key)
    return _PLANS[key][0]


def _identity(f: Any) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    return id(getattr(f, "__func__", f)), id(getattr(f, "__self__", None))


def _plan(call: Call, options: Options, inputs: Sequence[Any], wanted: tuple[bool, ...]) -> Plan:
    found = survey(call, options.tile, options.halo)
    axes = _axes(call, found, options)
    shared, rank = [abstract(x) for x in inputs[: len(call.shared)]], len(axes)
    results = call.whole.jaxpr.out_avals
    moving = (False,) * len(results)
    if any(wanted):
        moving = jvp_jaxpr(call.whole.jaxpr, wanted).moved

    @functools.cache
    def build(axes: tuple[Axis, ...]) -> Plan:
        fun = call.on(window_of(axes))
        if not found.opaque:
            check_same_program(call, fun)
        return Plan(axes, tile_program(fun, wanted, reduce=bool(options.reduce)), moving)

    def measure(plan: Plan, kept: bool = False) -> int:
        window = window_of(plan.axes)
        if options.reduce:
            seed = lambda x: jax.ShapeDtypeStruct((), wide(x.dtype))
        else:
            seed = lambda x: jax.ShapeDtypeStruct(window + x.shape[rank:], x.dtype)
        seeds = [seed(x) if on else None for x, on in zip(results, moving, strict=True)]
        given = seeds if any(moving) else None
        return footprint(plan.program, shared, call.types_on(window), rank, given, kept=kept)

    if options.tile is None:
        streamed = sum(x.size * x.dtype.itemsize for x in (*call.types, *results))
        guess = 5 * streamed / math.prod(found.grid) + (64 if any(moving) else 16)
        fit = functools.partial(_fit, call, axes, options.memory or DEFAULT_MEMORY, guess, build)
        try:
            best = fit(functools.partial(measure, kept=True))
        except _TooLittle:  # What the allocator keeps is no reason to refuse a call.
            best = fit(measure)
    else:
        best = build(axes)
        if options.memory and (needed := measure(best)) > options.memory:
            raise _too_little(call, options.memory, needed, axes, "Give a smaller tile, or none")
    if not found.opaque or tile_count(best.axes) == 1:
        return best
    kinds = [sorted(reach.periodic) or [False, True] for reach in found.reaches]
    if axes := probe(call, inputs, best.axes, kinds, wanted, moving):
        return dataclasses.replace(best, axes=axes)
    raise ValueError(
        f"With halo={options.halo}, tiles of {call.name} disagree with an uncut test volume. "
        f"Either the halo is too small for {found.opaque} and what follows it: give a larger one. "
        "Or the function is not local: it reduces over the grid, uses a cell's position or the "
        "grid's size, has strides, or mixes periodic and other boundaries on one axis."
    )


def _axes(call: Call, found: Survey, options: Options) -> tuple[Axis, ...]:
    needed, halo = tuple(reach.cells for reach in found.reaches), options.halo
    if halo is None and found.opaque:
        raise ValueError(
            f"The halo of {call.name} cannot be worked out, because of {found.opaque}. Pass halo=, "
            "the farthest that a result's cell looks along each axis (0 for cell-by-cell work)."
        )
    halos = needed if halo is None else halo if isinstance(halo, tuple) else (halo,) * len(needed)
    if any(have < need for have, need in zip(halos, needed, strict=True)):
        raise ValueError(
            f"halo={halo} is too small: {call.name} looks {needed} cells away (the radii of its "
            "stencils, added up over all steps). Give at least that, or leave halo out."
        )

    def axis(size: int, halo: int, reach: Any, core: int) -> Axis:
        periodic = True in reach.periodic
        free = options.tile is None and not periodic and not found.opaque
        return Axis(size, halo, periodic, core, lead=halo if free else 0)

    return tuple(map(axis, found.grid, halos, found.reaches, options.tile or found.grid))


def _fit(call: Call, axes: Any, memory: int, per_cell: float, build: Any, measure: Any) -> Plan:
    """Compile for a guess, ask the compiler what it takes, and correct the guess."""
    cells, best, tried = memory / per_cell, None, set()
    while (axes := cheapest(axes, cells)) not in tried:
        tried.add(axes)
        needed = measure(plan := build(axes))
        if needed <= memory and (best is None or tile_count(axes) < tile_count(best.axes)):
            best = plan
        if best and (len(tried) > 2 or 0.6 * memory < needed <= memory):
            break
        # Some of the memory does not shrink with the tile, so each miss aims lower.
        cells = math.prod(window_of(axes)) * memory / needed * 0.95 ** len(tried) ** 2
    if best is None:
        fix = "Give more memory, or shorten the halo with fewer steps"
        raise _too_little(call, memory, needed, axes, fix)  # type: ignore
    return best


class _TooLittle(ValueError):
    pass


def _too_little(call: Call, memory: int, needed: int, axes: Any, fix: str) -> ValueError:
    return _TooLittle(
        f"memory={memory:,} bytes is too small for one tile of {call.name}: with its halo of "
        f"{tuple(a.halo for a in axes)} a tile has shape {window_of(axes)}, and takes {needed:,} "
        f"bytes. {fix}."
    )
