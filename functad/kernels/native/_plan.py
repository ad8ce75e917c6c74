"""Cut a grid into blocks, and the blocks into tasks and phases.

Going back, a block adds gradients to its neighbours' borders. So blocks are coloured by the parity
of their position, and each colour is a phase: two blocks of one phase never touch the same cell,
and no atomics are needed. The plan depends on the grid and never on the number of threads, so every
sum has one order.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_TASKS = 64  # In a phase.

# Costs are in vector instructions, of which a core runs about ten a nanosecond.
_WORTH_THREADS = 120_000
_EACH_BLOCK = 20_000
_MAX_ROWS_BYTES = 2**26  # For the rows in which tasks sum the gradients of shared values.


class Plan(NamedTuple):
    """Phase 0 clears the results that are sums, and the others run blocks."""

    blocks: np.ndarray  # For each: its start along z, y and x, then its size.
    ranges: np.ndarray  # By phase and task: its first block, and the one after its last.
    tasks: list[int]  # How many each phase has.
    parallel: bool

    @property
    def rows(self) -> int:
        """Tasks with the same number share a row of sums, since they are in different phases."""
        return max(self.tasks[1:])


def plan(
    grid: Sequence[int],
    largest: Sequence[int],
    halo: Sequence[int],
    spread: Sequence[int],
    lanes: int,
    work: int,
    row_bytes: int,
    clears: bool,
) -> Plan:
    """The plan for a kernel whose blocks may be as large as `largest`.

    Args:
        halo: How far a block reads or writes beyond itself.
        spread: How far it writes beyond itself.
        lanes: A block is at least this long along x.
        work: The instructions for all cells.
        row_bytes: The size of a row of sums.
        clears: Whether phase 0 has anything to do.
    """
    units = (1, 1, lanes)
    options = [_counts(*axis) for axis in zip(grid, largest, spread, units, strict=True)]
    parallel = work > _WORTH_THREADS

    def time(counts: Sequence[int]) -> float:
        """Small blocks repeat work in their halos; few blocks leave threads idle."""
        grown = math.prod(
            1 + (h + (u > 1) * u) * c / n
            for h, c, n, u in zip(halo, counts, grid, units, strict=True)
        )
        together = math.prod(-(-c // (2 if s else 1)) for c, s in zip(counts, spread, strict=True))
        return (work * grown + _EACH_BLOCK * math.prod(counts)) * (1 + parallel / together**1.5)

    counts = min(itertools.product(*options), key=time)
    edges = [_edges(*axis) for axis in zip(grid, counts, units, strict=True)]
    places = np.indices(counts).reshape(3, -1)
    starts = np.stack([edge[at] for edge, at in zip(edges, places, strict=True)], 1)
    stops = np.stack([edge[at + 1] for edge, at in zip(edges, places, strict=True)], 1)
    colours = (
        sum((at % 2) << axis for axis, at in enumerate(places) if spread[axis]) + 0 * places[0]
    )
    blocks = np.concatenate([starts, stops - starts], 1)[np.argsort(colours, kind="stable")]

    most = min(MAX_TASKS, max(2, _MAX_ROWS_BYTES // max(row_bytes, 1))) if parallel else 1
    sizes = np.unique(colours, return_counts=True)[1]
    ranges = np.zeros((1 + len(sizes), MAX_TASKS, 2), np.int32)
    tasks = [min(most, 8) if clears else 0]
    for phase, (stop, size) in enumerate(zip(np.cumsum(sizes), sizes, strict=True), 1):
        tasks.append(min(int(size), most))
        bounds = stop - size + np.arange(tasks[-1] + 1) * size // tasks[-1]
        ranges[phase, : tasks[-1]] = np.stack([bounds[:-1], bounds[1:]], 1)
    return Plan(blocks.astype(np.int32), ranges, tasks, parallel)


def _counts(size: int, largest: int, spread: int, unit: int) -> list[int]:
    """Numbers of blocks that an axis may have.

    If blocks write beyond themselves, then one must keep its two neighbours apart, and their number
    is even, so that the first and the last differ in colour where the grid wraps.
    """
    fewest = 1 if size <= largest else -(-size // (largest - unit + 1 - (unit > 1) * unit))
    fewest += fewest % 2 if spread and fewest > 1 else 0
    more = [fewest << n for n in range(1, 7)]
    return [fewest, *(c for c in more if size // unit // c * unit >= max(2 * spread, unit))]


def _edges(size: int, count: int, unit: int) -> np.ndarray:
    edges = np.arange(count + 1) * (size // unit) // count * unit
    edges[-1] = size
    return edges
