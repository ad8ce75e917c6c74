"""What a kernel and its caller must agree on: the size of blocks, and the operands for a grid."""

import itertools
from collections.abc import Sequence

import numpy as np

from functad.codegen.native import held_as, round_up
from functad.kernels._boundary import Sides
from functad.kernels.native._arrays import boundary_table
from functad.kernels.native._job import Job
from functad.kernels.native._plan import Plan

TABLES = 8  # Where the boundary tables start in the header.

_RINGS_BYTES = 448 * 1024  # They should stay in a core's own cache.
# In 3-D, rings have one of two widths. Memory delivers whole rows up to twice as fast as pieces of
# them, but short rows in wide rings are a tenth slower.
_SHORT_ROW = 128
_LONG_ROW = 512


def ring_block(job: Job, ndim: int, lanes: int, row: int) -> tuple[int, int, int]:
    """The block that the rings are made for. All short rows share one, and so do all long rows."""
    return largest_block(job, ndim, lanes, min(row, _SHORT_ROW + 1))


def largest_block(job: Job, ndim: int, lanes: int, row: int) -> tuple[int, int, int]:
    """The limits on a block, in a grid whose rows have `row` cells.

    Along z there is none. The others are set by what the rings hold.
    """
    staged = sum(len(s.staged) * held_as(s.dtype).itemsize for s in job.staged)
    cuts = sum(held_as(cut.dtype).itemsize for cut in job.cuts)
    cuts += sum(dtype.itemsize for dtype in job.deposit_rows.values())
    cell_bytes = staged * (2 * job.reach[0] + 1) + cuts * (2 * job.spread[0] + 1)
    cell_bytes += sum(held_as(c.node.dtype).itemsize for c in job.common) * (job.lag[0] + 1)
    cells = _RINGS_BYTES // max(cell_bytes, 1)
    shortest = round_up(4 * job.spread[2] + 8 * lanes, 16)
    if ndim < 3:
        return 2**30, 1, max(min(cells // 16 * 16, 2048), shortest)
    columns = _SHORT_ROW if row <= _SHORT_ROW else _LONG_ROW
    columns = max(columns if cell_bytes else 1024, shortest)
    rows = cells // min(max(row, _SHORT_ROW), columns)
    return 2**30, max(min(rows, 64), 4 * job.spread[1] + 4, 8), columns


def header(
    job: Job, plan: Plan, grid: Sequence[int], halo: Sequence[int], sides: Sequence[Sequence[Sides]]
) -> np.ndarray:
    """The grid, the fields' halo, two counts, and the boundary tables of fields with these `sides`.

    Those fields are the staged ones, and then those whose gradients are collected.
    """
    reaches = [job.reach] * len(job.staged) + [job.spread] * len(job.collected)
    tables = [
        boundary_table(*axis)
        for reach, rules in zip(reaches, sides, strict=True)
        for axis in zip(grid, halo, reach, rules, strict=True)
    ]
    numbers = [*grid, *halo, plan.tasks[0], plan.rows, *itertools.chain(*tables)]
    return np.array(numbers, np.int32)


def private_rows(
    job: Job, plan: Plan, grid: Sequence[int], halo: Sequence[int], sides: Sequence[Sequence[Sides]]
) -> np.ndarray:
    """Which rows of each collected gradient are added to just once, as flags along z and along y.

    Such a row is cleared when its turn comes, and not in phase 0, which saves a trip to memory.
    """

    def visited_once(axis: int, rules: Sides) -> np.ndarray:
        size, spread = grid[axis], job.spread[axis]
        outside = np.array(boundary_table(size, halo[axis], spread, rules), int)
        shown = np.concatenate([outside[:spread], halo[axis] + np.arange(size), outside[spread:]])
        spans = np.unique(plan.blocks[:, [axis, 3 + axis]], axis=0)
        visits = np.concatenate([shown[start:][: n + 2 * spread] for start, n in spans])
        return np.bincount(visits[visits >= 0], minlength=size + 2 * halo[axis]) == 1

    flags = [visited_once(axis, rules[axis]) for rules in sides for axis in (0, 1)]
    has_whole_rows = plan.blocks[0, 5] == grid[2]
    return (np.concatenate(flags or [[False]]) & has_whole_rows).astype(np.int32)
