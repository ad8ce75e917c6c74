"""Read the windows of a batch of particles from a grid, and add theirs to one.

A window that is wholly inside the grid is a few runs of memory, each along the last axis with the
channels. These move by short vector loads and adds. Any other window goes cell by cell, through the
boundary rule. Both ways meet in scratch memory, so the particle's own code is written once.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from functad.codegen import INT, Node, is_float
from functad.codegen.native import (
    Code,
    Emitter,
    Int,
    Pointer,
    Value,
    constant,
    held_as,
    load,
    store,
)
from functad.kernels.particles._transfer import Transfer
from functad.kernels.particles.native._rows import GROUP, by_lane, groups, load_group


def wrapped(at: Int, length: int) -> Int:
    """`at % length`, for an int32 that may be negative."""
    return (at + length * 2**31) % length


class Windows:
    """The windows at these `corners`, which hold one vector a grid axis."""

    def __init__(self, code: Code, spec: Transfer, corners: Sequence[Value]) -> None:
        self.code = code
        self.spec = spec
        self.lanes = lanes = corners[0].type.count
        self.fits = all(n >= size for n, size in zip(spec.grid, spec.window, strict=True))
        self.corners = code.reserve(spec.ndim * lanes, INT)
        cell = constant(0, INT, lanes)
        outside = []
        for axis, (corner, size, n) in enumerate(zip(corners, spec.window, spec.grid, strict=True)):
            store(self.corners + axis * lanes, corner)
            outside.append(
                code.icmp_unsigned(">=", corner, constant(max(n - size + 1, 0), INT, lanes))
            )
            cell = code.add(code.mul(cell, constant(n, INT, lanes)), corner)
        self.outside = functools.reduce(code.or_, outside)
        # For each lane, the number of its window's first cell, or 0 if it is marked as outside.
        self.firsts = code.reserve(lanes, INT)
        self.marks = code.reserve(lanes, bool)
        store(self.firsts, code.select(self.outside, constant(0, INT, lanes), cell))
        store(self.marks, self.outside)
        # For each run of a window, how many cells after the first it starts.
        starts = np.indices((*spec.window[:-1], 1)).reshape(spec.ndim, -1).T
        self.runs: list[int] = (starts @ np.cumprod([1, *spec.grid[:0:-1]])[::-1]).tolist()

    def read(self, grid: Pointer, channels: int, used: Collection[int]) -> Pointer:
        """Scratch memory with one vector for each entry of the window, if that is `used`."""
        code, lanes = self.code, self.lanes
        length = self.spec.window[-1] * channels
        out = code.reserve(len(self.runs) * length * lanes, held_as(grid.dtype))
        firsts = [grid + self.firsts[lane] * channels for lane in range(lanes)]
        for run, start in enumerate(self.runs if self.fits else []):
            rows = [first + start * channels for first in firsts]
            for group in groups(length):
                if any(run * length + i in used for i in group):
                    for i, x in zip(group, load_group(rows, group), strict=True):
                        store(out + (run * length + i) * lanes, x)

        with (
            code.if_then(code.any(self.outside), likely=False),
            code.loop(0, lanes) as lane,
            code.if_then(load(self.marks + lane)),
            self._each_cell(lane) as (place, cell, is_there),
            code.loop(0, channels) as channel,
        ):
            x = load(grid + (cell * channels + channel))
            x = code.select(is_there, x, constant(0, grid.dtype))
            store(out + ((place * channels + channel) * lanes + lane), x)
        return out

    def add(self, grid: Pointer, entries: Sequence[Node], emitter: Emitter, skip: Int) -> None:
        """Add the windows of the lanes from `skip` on, one after another."""
        code, lanes = self.code, self.lanes
        channels = len(entries) // math.prod(self.spec.window)
        length = self.spec.window[-1] * channels
        padded = GROUP * len(groups(length))
        staged = code.reserve(len(self.runs) * padded * lanes, grid.dtype)
        for run in range(len(self.runs)):
            for group in groups(length):
                values = [emitter.vector(entries[run * length + i]) for i in group]
                for i, x in enumerate(by_lane(code, values)):
                    store(staged + (run * padded + group.start + i) * lanes, x)

        with code.loop(skip, lanes) as lane:
            own = staged + (lane % GROUP * lanes + lane // GROUP * GROUP)
            with code.if_else(load(self.marks + lane), likely=False) as (outside, inside):
                with (
                    outside,
                    self._each_cell(lane) as (place, cell, is_there),
                    code.if_then(is_there),
                    code.loop(0, channels) as channel,
                ):
                    size = self.spec.window[-1]
                    at = place // size * padded + place % size * channels + channel
                    x = load(own + (at // GROUP * GROUP * lanes + at % GROUP))
                    _add(grid + (cell * channels + channel), x, None)
                with inside:
                    first = grid + self.firsts[lane] * channels
                    for run, start in enumerate(self.runs if self.fits else []):
                        for group in groups(length):
                            width = len(group) if len(group) > 1 else None
                            x = load(own + (run * padded + group.start) * lanes, width)
                            _add(first + (start * channels + group.start), x, width)

    @contextlib.contextmanager
    def _each_cell(self, lane: Int) -> Iterator[tuple[Int, Int, Value]]:
        """Loop over a window: a cell's number in it, its number in the grid, and if it is there.

        The number in the grid is always that of a real cell.
        """
        code, spec = self.code, self.spec
        place = cell = code.int(0)
        is_there = constant(True, bool)
        with contextlib.ExitStack() as loops:
            for axis, (size, length) in enumerate(zip(spec.window, spec.grid, strict=True)):
                offset = loops.enter_context(code.loop(0, size))
                at = self.corners[lane + axis * self.lanes] + offset
                if spec.boundary == "zero":
                    is_there = code.and_(is_there, at.within(length))
                at = wrapped(at, length) if spec.boundary == "wrap" else at.max(0).min(length - 1)
                place = place * size + offset
                cell = cell * length + at
            yield place, cell, is_there


def _add(at: Pointer, x: Value, width: int | None) -> None:
    add = at.code.fadd if is_float(at.dtype) else at.code.add
    store(at, add(load(at, width), x))
