"""Move short rows of numbers, one row for each vector lane, into and out of the lanes.

Up to four neighbouring entries are loaded for each lane, and then transposed. That is cheaper than
gather instructions, and it touches no byte outside a row.
"""

import dataclasses
from collections.abc import Sequence

from functad.codegen.native import (
    Cells,
    Code,
    Int,
    Pointer,
    Value,
    concatenated,
    load,
    store,
    transposed,
)

GROUP = 4


def groups(length: int) -> list[range]:
    return [range(first, min(first + GROUP, length)) for first in range(0, length, GROUP)]


def load_group(rows: Sequence[Pointer], group: range) -> list[Value]:
    """One vector for each entry of the group."""
    code = rows[0].code
    if len(group) == 1:
        return [code.joined([load(row + group.start) for row in rows])]
    parts = [load(row + group.start, len(group)) for row in rows]
    parts = [code.shuffle(x, x, [min(i, len(group) - 1) for i in range(GROUP)]) for x in parts]
    return transposed(code, [concatenated(code, parts[i::GROUP]) for i in range(GROUP)])[
        : len(group)
    ]


def by_lane(code: Code, values: Sequence[Value]) -> list[Value]:
    """Four vectors. Lane n's entries of a group are in vector `n % 4`, from `n - n % 4` on."""
    return transposed(code, [*values, *[values[-1]] * (GROUP - len(values))])


def store_group(rows: Sequence[Pointer], group: range, values: Sequence[Value]) -> None:
    code = rows[0].code
    turned = by_lane(code, values)
    for lane, row in enumerate(rows):
        x, first = turned[lane % GROUP], lane - lane % GROUP
        if len(group) == 1:
            store(row + group.start, code.lane(values[0], lane))
        else:
            store(row + group.start, code.shuffle(x, x, range(first, first + len(group))))


@dataclasses.dataclass(frozen=True)
class Batch:
    """The particles in the lanes. Those before lane `skip` are repeats, and must not be summed."""

    particles: Sequence[Int]
    skip: Int
    consecutive: bool

    def load(self, array: Pointer, length: int, entry: int) -> dict[int, Value]:
        """An entry of each particle's row, and the entries that come with it."""
        group = groups(length)[entry // GROUP]
        if self.consecutive and length < GROUP:
            cells = Cells(array + self.particles[0] * length, length, len(self.particles))
            return {i: cells.load(i) for i in group}
        return dict(zip(group, load_group(self._rows(array, length), group), strict=True))

    def store(self, array: Pointer, length: int, group: range, values: Sequence[Value]) -> None:
        if self.consecutive and length < GROUP:
            Cells(array + self.particles[0] * length, length, len(self.particles)).store(values)
        else:
            store_group(self._rows(array, length), group, values)

    def _rows(self, array: Pointer, length: int) -> list[Pointer]:
        if self.consecutive:
            first = array + self.particles[0] * length
            return [first + lane * length for lane in range(len(self.particles))]
        return [array + particle * length for particle in self.particles]
