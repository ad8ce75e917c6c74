"""What one kernel computes: the cell's program, and how it reads and writes each array.

A grid has three axes here, called z, y and x. The kernel moves along z one plane at a time, and x
is contiguous. A 2-D grid has no y, so that its planes are rows, and a 1-D grid has only x.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from functad.codegen import STRUCTURES, CellProgram, Node, Term, dense, summands, too_large
from functad.kernels import _scalarize
from functad.kernels._cell import Cell
from functad.kernels.native._cuts import Deposit, Offset, Tap, routes
from functad.kernels.native._neighbours import Common, common_values

T = TypeVar("T")

MAX_INSTRUCTIONS = 15_000  # So many take about five seconds to compile.


def in_3d(values: Sequence[T], missing: T) -> tuple[T, T, T]:
    """One entry for each of z, y and x, from one for each grid axis."""
    if len(values) == 3:
        return values[0], values[1], values[2]
    return values[0] if len(values) == 2 else missing, missing, values[-1]


class Source(NamedTuple):
    """An array on the grid that the program reads."""

    op: str  # "field" or "cotangent".
    number: int
    dtype: np.dtype
    channels: int
    along: int | None  # If it varies along only one of z, y and x: which.
    staged: tuple[int, ...]  # If a cell reads its neighbours' entries: the channels that it reads.


class Stored(NamedTuple):
    """A result of which each cell writes its own channels."""

    number: int
    dtype: np.dtype
    shape: tuple[int, ...]  # Of its channels.
    nodes: Sequence[Node]


class Collected(NamedTuple):
    """The gradient of a field, which each cell collects from its neighbours."""

    number: int
    dtype: np.dtype  # At least 32 bits, since it is a sum.
    shape: tuple[int, ...]
    taps: dict[int, list[Tap]]  # By channel. Either this or the next is empty.
    deposits: dict[int, list[Deposit]]

    @property
    def channels(self) -> list[int]:
        """Those whose gradient is not zero."""
        return [*self.taps, *self.deposits]

    def shifts(self, channel: int) -> list[int]:
        """The offsets along x of a channel's deposits."""
        return sorted({deposit.offset[2] for deposit in self.deposits[channel]})


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Along z, y and x, `reach` is how far fields are read, `lag` how far common values are, and
    `spread` how far gradients go."""

    program: CellProgram
    tables: dict[int, np.dtype]  # The shared inputs that it reads.
    sources: list[Source]
    stored: list[Stored]
    collected: list[Collected]
    sums: dict[int, list[Term]]  # For each shared input that has a gradient.
    common: list[Common]
    cuts: list[Node]
    lag: tuple[int, int, int]
    reach: tuple[int, int, int]
    spread: tuple[int, int, int]

    @property
    def staged(self) -> list[Source]:
        return [source for source in self.sources if source.staged]

    @property
    def deposit_rows(self) -> dict[tuple[int, int, int], np.dtype]:
        """One for each result, channel and shift."""
        return {
            (result.number, channel, shift): result.dtype
            for result in self.collected
            for channel in result.deposits
            for shift in result.shifts(channel)
        }


def forward(cell: Cell) -> Job:
    outputs = _scalarize.values(cell, STRUCTURES, "cpu")
    pairs = enumerate(zip(outputs, cell.out_avals, strict=True))
    return _job(
        cell, [Stored(i, a.dtype, a.shape, list(x.flat)) for i, (x, a) in pairs if x.size], [], {}
    )


def backward(cell: Cell, given: Sequence[bool], wanted: Sequence[bool]) -> Job:
    """Its results are numbered as the cell's inputs. A gradient that is left out is zero."""
    stored, collected, sums = [], [], {}
    for i, value in _scalarize.gradients(cell, given, wanted, STRUCTURES, "cpu").items():
        if i < cell.num_shared:
            sums[i] = summands(value)
            continue
        aval = cell.jaxpr.in_avals[i]
        shape = aval.shape[cell.ndim :]
        window = dense(value).reshape(*cell.window, math.prod(shape))
        nonzero = {
            (in_3d(np.subtract(at[:-1], cell.radius).tolist(), 0), at[-1]): node
            for at, node in np.ndenumerate(window)
            if not node.equals(0)
        }
        if any(any(offset) for offset, _ in nonzero):
            dtype = np.dtype(np.float64 if aval.dtype.itemsize == 8 else np.float32)
            collected.append(Collected(i, dtype, shape, *routes(nonzero)))
        elif nonzero:
            stored.append(Stored(i, aval.dtype, shape, list(window[cell.radius])))
    return _job(cell, stored, collected, {i: terms for i, terms in sums.items() if terms})


def _job(
    cell: Cell, stored: list[Stored], collected: list[Collected], sums: dict[int, list[Term]]
) -> Job:
    every_tap = [tap for result in collected for taps in result.taps.values() for tap in taps]
    cuts = sorted({tap.cut for tap in every_tap}, key=lambda node: node.id)
    deposits = [one for result in collected for some in result.deposits.values() for one in some]
    outputs = [*(node for result in stored for node in result.nodes), *cuts]
    outputs += [deposit.node for deposit in deposits]
    factors = list(dict.fromkeys(tap.factor for tap in every_tap))
    program = CellProgram([*outputs, *factors], [term for terms in sums.values() for term in terms])
    if (count := program.instructions() + len(every_tap) + len(deposits)) > MAX_INSTRUCTIONS:
        raise too_large(f"{count:,} instructions, and the limit is {MAX_INSTRUCTIONS:,}")

    tables: dict[int, np.dtype] = {}
    reads: dict[tuple[str, int], list[Node]] = {}
    for node in program.nodes():
        if node.op in ("shared", "table"):
            tables[node.key[0]] = node.dtype
        elif node.op in ("field", "cotangent"):
            reads.setdefault((node.op, node.key[0]), []).append(node)
    common = common_values(program, offset_of)
    uses = {node: offset for value in common for node, offset in value.uses.items()}
    return Job(
        dataclasses.replace(program, given=frozenset(uses)),
        tables,
        [_source(cell, *name, nodes) for name, nodes in reads.items()],
        stored,
        collected,
        sums,
        common,
        cuts,
        lag=_farthest(uses.values()),
        reach=_farthest(offset_of(node) for nodes in reads.values() for node in nodes),
        spread=_farthest(way.offset for way in (*every_tap, *deposits)),
    )


def offset_of(node: Node) -> Offset:
    """Where an input node reads, along z, y and x."""
    return in_3d(node.key[1] or (0,), 0)


def _farthest(offsets: Iterable[Offset]) -> tuple[int, int, int]:
    return in_3d(np.abs([(0, 0, 0), *offsets]).max(0).tolist(), 0)


def _source(cell: Cell, op: str, number: int, nodes: Sequence[Node]) -> Source:
    if op == "cotangent":
        aval: Any = cell.out_avals[number]
        return Source(op, number, aval.dtype, aval.size, None, ())
    aval, along = cell.window_avals[number], cell.fields[number].along
    if along is not None:
        along = in_3d(range(cell.ndim), -1).index(along)
    sees_others = any(any(offset_of(node)) for node in nodes)
    staged = tuple(sorted({node.key[2] for node in nodes})) if sees_others else ()
    return Source(op, number, aval.dtype, math.prod(aval.shape[cell.ndim :]), along, staged)
