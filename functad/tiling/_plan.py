"""Settle the tiles for a call, and keep the compiled programs for later calls."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from functad.core import (
    Flags,
    Program,
    equations,
    evaluate,
    is_custom,
    nbytes,
)
from functad.tiling import _workspace
from functad.tiling._invocation import Invocation
from functad.tiling._layout import Axis, cheapest, patch_shape, tile_count
from functad.tiling._options import Options
from functad.tiling._spot_check import agrees_with_whole
from functad.tiling._stream import Plan
from functad.tiling._survey import Choice, Survey
from functad.tiling._sweeps import Kind, Sweep

DEFAULT_MEMORY = 500_000_000
_KEPT = 16

_PLANS: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()


def plan(
    call: Invocation, options: Options, sweep: Sweep, moving: Flags, inputs: Sequence[Any]
) -> Plan:
    """The tiles for `sweep`, and for any other of its order in the `moving` inputs of the call."""
    config = jax.config.jax_default_matmul_precision, jax.enable_x64.value  # type: ignore
    key = options, sweep, moving, config, _identity(call.jaxpr, sweep)
    if key not in _PLANS:
        survey = Survey(call, options, moving, sweep.order)
        survey.run()
        _PLANS[key] = _choose(survey, sweep, inputs)
        if len(_PLANS) > _KEPT:
            _PLANS.popitem(last=False)
    _PLANS.move_to_end(key)
    return _PLANS[key]


def _identity(jaxpr: core.ClosedJaxpr, sweep: Sweep) -> Program:
    """A custom rule may close over a number that has changed, which only its derivative shows."""
    if not sweep.order or not any(map(is_custom, equations(jaxpr))):
        return Program(jaxpr, rules=False)
    derivative = sweep.on_tile(functools.partial(evaluate, jaxpr), ())  # type: ignore
    types = [port.type for port in sweep.inputs]
    return Program([jaxpr, jax.make_jaxpr(derivative)(types)], rules=False)


def _choose(survey: Survey, sweep: Sweep, inputs: Sequence[Any]) -> Plan:
    """Where a callback leaves open whether an axis is periodic, a test volume decides."""
    best = _sized(survey, [choices[0] for choices in survey.choices], sweep)
    cut = [
        choices if axis.count > 1 else choices[:1]
        for choices, axis in zip(survey.choices, best.axes, strict=True)
    ]
    callbacks = [
        choices[0].callback for choices, axis in zip(cut, best.axes, strict=True) if axis.count > 1
    ]
    if not any(callbacks):
        return best
    for n, choices in enumerate(itertools.product(*cut)):
        if agrees_with_whole(survey, choices, best.axes, inputs):
            return _sized(survey, choices, sweep) if n else best
    raise ValueError(
        f"With halo={survey.options.halo}, tiles of {survey.call.name} disagree with an uncut test "
        f"volume. Either the halo is too small for {next(filter(None, callbacks))} and what "
        "follows it: give a larger one. Or it has strides: give their product as align=. Or it is "
        "not local: it reduces over the grid, or uses a cell's position or the grid's size."
    )


def _sized(survey: Survey, choices: Sequence[Choice], sweep: Sweep) -> Plan:
    """The plan with the user's tile, or else with the best one that the memory allows."""
    axes = tuple(choice.axis for choice in choices)

    @functools.cache
    def build(axes: tuple[Axis, ...]) -> Plan:
        chosen = [choice._replace(axis=axis) for choice, axis in zip(choices, axes, strict=True)]
        return Plan(axes, survey.program(chosen), survey.failures)

    def footprint(axes: tuple[Axis, ...]) -> int:
        return _footprint(build(axes), sweep, workspaces=1.5)

    def within_budget(plan: Plan) -> Plan:
        workspace = plan.memory_analysis(sweep).temp_size_in_bytes
        piles_up = tile_count(plan.axes) > 1 and _workspace.is_kept(workspace)
        return dataclasses.replace(plan, padded=True) if piles_up else plan

    memory = survey.options.memory
    if survey.options.tile:
        if memory and (needed := footprint(axes)) > memory:
            raise _too_little(survey, memory, needed, axes, "Give a smaller tile, or none")
        return within_budget(build(axes)) if memory else build(axes)
    memory = memory or DEFAULT_MEMORY
    streamed = nbytes(
        *(port.type for port in (*sweep.inputs, *sweep.results) if port.kind is not Kind.SHARED)
    )
    guess = 5 * streamed / math.prod(axis.size for axis in axes) + 16 * 4**sweep.order

    def cautious_footprint(axes: tuple[Axis, ...]) -> int:
        # XLA hands over a tile's results before it frees the workspace, so on a busy machine two
        # may overlap for a moment.
        scratch = _workspace.convolution_scratch(build(axes).jaxpr)
        return _footprint(build(axes), sweep, workspaces=2) + min(scratch, memory // 2)

    # The caution is no reason to refuse a call.
    for measure in (cautious_footprint, footprint):
        found, needed = _fit(axes, memory, guess, measure)
        if needed <= memory:
            return within_budget(build(found))
    fix = "Give more memory, or shorten the halo with fewer steps"
    raise survey.refusal or _too_little(survey, memory, needed, found, fix)


def _fit(
    axes: tuple[Axis, ...], memory: int, per_cell: float, measure: Callable[[tuple[Axis, ...]], int]
) -> tuple[tuple[Axis, ...], int]:
    """Compile for a guess, ask the compiler what it takes, and correct the guess.

    Returns the best tiles that fit and their bytes, or else the smallest.
    """
    cells = memory / per_cell
    tried: dict[tuple[Axis, ...], int] = {}
    while (axes := cheapest(axes, cells)) not in tried:
        needed = tried[axes] = measure(axes)
        if min(tried.values()) <= memory and (len(tried) > 2 or 0.6 * memory < needed <= memory):
            break
        # Some of the memory does not shrink with the tile, so each miss aims lower.
        cells = math.prod(patch_shape(axes)) * memory / needed * 0.95 ** len(tried) ** 2
    fitting = [axes for axes, needed in tried.items() if needed <= memory]
    best = min(fitting, key=tile_count) if fitting else min(tried, key=tried.__getitem__)
    return best, tried[best]


def _footprint(plan: Plan, sweep: Sweep, workspaces: float) -> int:
    """The most bytes in use while tiles are streamed through a program, on host and device.

    `workspaces` is over 1, to leave room for scratch memory that XLA does not count.
    """
    types = plan.types(sweep)
    stats = plan.memory_analysis(sweep)
    shared = nbytes(
        *(x for x, port in zip(types, sweep.inputs, strict=True) if port.kind is Kind.SHARED)
    )
    # A tile's inputs and their copy on the device, the next ones, and those as the file has them
    # (perhaps twice as wide). Then its results, and the last tile's with their copy on the host.
    streams = 5 * (nbytes(*types) - shared) + 3 * stats.output_size_in_bytes
    return int(workspaces * stats.temp_size_in_bytes) + shared + streams


def _too_little(
    survey: Survey, memory: int, needed: int, axes: Sequence[Axis], fix: str
) -> ValueError:
    return ValueError(
        f"memory={memory:,} bytes is too small for one tile of {survey.call.name}: with its halo "
        f"of {tuple(a.halo for a in axes)} a tile has shape {patch_shape(axes)}, and takes "
        f"{needed:,} bytes. {fix}. If it holds an array of the grid's size, pass that as a volume."
    )
