"""Sums over all cells, such as the gradients of shared values.

Each task adds into one row of a result, in a fixed order, and JAX adds up the rows. On the way to
the row, numbers are summed lane by lane, and the factors of outer products wait in a buffer until
there are enough for a fast matrix product. Both are emptied often, so rounding errors stay small.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from functad.codegen._graph import Node
from functad.codegen._values import Each, Outer, Scatter, Term, innermost, operands_of
from functad.codegen.native._arithmetic import convert
from functad.codegen.native._code import (
    LINE,
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    constant,
    held_as,
    round_up,
)
from functad.codegen.native._emit import Emitter
from functad.codegen.native._matrices import add_outer_products, add_products_by_lane, block_size
from functad.codegen.native._memory import load, store, store_channels
from functad.codegen.native._target import Target

_BUFFERED = 128  # Cells whose factors wait for one matrix product.
_SMALL = 2**14  # Bytes, of a matrix with a vector for each entry that stays in the nearest cache.


class _Part(NamedTuple):
    """Where a term's totals are in a row. An outer product's matrix is padded to whole blocks."""

    loops: tuple[Node, ...]
    term: Each | Outer | Scatter
    start: int
    shape: tuple[int, ...]
    block: tuple[int, int] = (1, 1)
    by_lane: bool = False


class SumLayout:
    """The row for some arrays, each of which is the sum of its terms over all cells."""

    def __init__(self, arrays: Sequence[Sequence[Term]], target: Target) -> None:
        dtypes = [held_as(x.dtype) for terms in arrays for t in terms for x in operands_of(t)]
        self.dtype = np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
        self.size = 0
        self.parts = [
            [self._place(*found, target) for found in innermost(terms)] for terms in arrays
        ]

    def _place(
        self, loops: tuple[Node, ...], term: Each | Outer | Scatter, target: Target
    ) -> _Part:
        part = _Part(loops, term, self.size, term.positions.shape)
        if isinstance(term, Outer) and term.positions.size * target.vector_bytes <= _SMALL:
            rows, columns = term.positions.shape
            down = block_size(rows, 4 if target.registers > 16 else 3)
            block = down, block_size(columns, (target.registers - down - 1) // down)
            shape = round_up(rows, block[0]), round_up(columns, block[1])
            part = _Part(loops, term, self.size, shape, block, by_lane=True)
        elif isinstance(term, Outer):
            width = target.vector_bytes // self.dtype.itemsize
            rows, columns = term.positions.shape
            if _cost(columns, rows, width) < _cost(rows, columns, width):
                term = Outer(term.right, term.left, term.positions.T)
                rows, columns = columns, rows
            across = block_size(-(-columns // width), target.registers // 8)
            block = block_size(rows, (target.registers - across - 2) // across), across * width
            shape = round_up(rows, block[0]), round_up(columns, block[1])
            part = _Part(loops, term, self.size, shape, block)
        self.size += round_up(math.prod(part.shape), LINE // self.dtype.itemsize)
        return part

    def totals(self, rows: Array, avals: Sequence[Any]) -> list[Array]:
        """The arrays, of these types, from the rows that a kernel's tasks filled."""
        row = rows.sum(0)
        results = []
        for parts, aval in zip(self.parts, avals, strict=True):
            total = jnp.zeros(math.prod(aval.shape), self.dtype)
            for part in parts:
                positions = part.term.positions
                padded = row[part.start : part.start + math.prod(part.shape)].reshape(part.shape)
                total += _spread(padded[tuple(map(slice, positions.shape))], positions, total.size)
            results.append(total.reshape(aval.shape).astype(aval.dtype))
        return results


def _cost(rows: int, columns: int, width: int) -> int:
    """Instructions for an outer product: the multiplications, and transposing the right factor."""
    return rows * round_up(columns, width) + 3 * columns


def _spread(values: Array, positions: np.ndarray, size: int) -> Array:
    """A vector of `size` with the values at these positions, and zeros elsewhere."""
    for x, at in ((values, positions), (values.T, positions.T)):
        first = int(at.flat[0])
        if np.array_equal(at.ravel(), np.arange(first, first + at.size)):
            return jnp.pad(x.ravel(), (first, size - first - at.size))
    return jnp.zeros(size, values.dtype).at[positions].set(values, unique_indices=True)


class Sums:
    """Writes code that adds to `row`: make it before the loop over cells, and `finish` after."""

    def __init__(self, code: Code, layout: SumLayout, row: Pointer, lanes: int) -> None:
        kinds = {Each: _InLanes, Outer: _Products, Scatter: _Scattered}
        parts = [part for parts in layout.parts for part in parts]
        self.sums = [
            (_SmallProducts if part.by_lane else kinds[type(part.term)])(
                part, row + part.start, lanes
            )
            for part in parts
        ]

    def add(self, cells: Emitter, mask: Value | None = None) -> None:
        """Add one vector of cells, or the lanes of it that `mask` marks."""

        def add_within(loops: tuple[Node, ...], emitter: Emitter) -> None:
            inside = [s for s in self.sums if s.part.loops[: len(loops)] == loops]
            for one in inside:
                if one.part.loops == loops:
                    one.add(emitter, mask)
            deeper = (s.part.loops[: len(loops) + 1] for s in inside if s.part.loops != loops)
            for path in dict.fromkeys(deeper):
                emitter.loop(path[-1], functools.partial(add_within, path))

        add_within((), cells)

    def finish(self) -> None:
        for one in self.sums:
            one.finish()


class _Sum:
    """One term's way to its `totals`. Its buffers are emptied after `period` vectors of cells."""

    period: int

    def __init__(self, part: _Part, totals: Pointer, lanes: int) -> None:
        self.part = part
        self.term: Any = part.term
        self.totals = totals
        self.lanes = lanes
        self.code = totals.code
        self.count = Variable(self.code, self.code.int(0).value)

    def add(self, cells: Emitter, mask: Value | None) -> None:
        code, dtype = self.code, self.totals.dtype
        count = code.int(self.count.get())
        zero = constant(0, dtype, self.lanes)

        def masked(node: Node) -> Value:
            value = convert(code, cells.vector(node), node.dtype, dtype)
            return value if mask is None else code.select(mask, value, zero)

        self._put(cells, masked, count)
        self.count.set((count + 1).value)
        with code.if_then(count >= self.period - 1, likely=False):
            self.flush()

    def flush(self) -> None:
        self._empty(self.code.int(self.count.get()))
        self.count.set(self.code.int(0).value)

    def finish(self) -> None:
        self.flush()

    def _put(self, cells: Emitter, masked: Callable[[Node], Value], count: Int) -> None:
        raise NotImplementedError

    def _empty(self, count: Int) -> None:
        raise NotImplementedError


class _InLanes(_Sum):
    period = 256

    def __init__(self, part: _Part, totals: Pointer, lanes: int) -> None:
        super().__init__(part, totals, lanes)
        self.buffer = self.code.reserve(part.shape[0] * lanes, totals.dtype)
        self.code.clear(self.buffer, part.shape[0] * lanes)

    def _put(self, cells: Emitter, masked: Callable[[Node], Value], count: Int) -> None:
        for i, node in enumerate(self.term.nodes):
            store(self.buffer + i * self.lanes, masked(node), add=True)

    def _empty(self, count: Int) -> None:
        _move_lanes(self.buffer, self.lanes, self.totals, self.part.shape[0])


class _Scattered(_Sum):
    period = 4

    def __init__(self, part: _Part, totals: Pointer, lanes: int) -> None:
        super().__init__(part, totals, lanes)
        self.each = len(self.term.updates) * lanes
        self.indices = self.code.reserve(self.period * self.each, np.int32)
        self.values = self.code.reserve(self.period * self.each, totals.dtype)

    def _put(self, cells: Emitter, masked: Callable[[Node], Value], count: Int) -> None:
        first = count * self.each
        for i, (index, node) in enumerate(self.term.updates):
            store(self.indices + first + i * self.lanes, cells.vector(index))
            store(self.values + first + i * self.lanes, masked(node))

    def _empty(self, count: Int) -> None:
        with self.code.loop(0, count * self.each) as i:
            store(self.totals + self.indices[i], load(self.values + i), add=True)


class _Products(_Sum):
    """The left factors wait with one row an entry, and the right ones with one row a cell."""

    def __init__(self, part: _Part, totals: Pointer, lanes: int) -> None:
        super().__init__(part, totals, lanes)
        self.each = len(self.term.left) * lanes
        self.period = max(1, _BUFFERED // self.each)
        self.left = self._matrix(part.shape[0], self.period * self.each)
        self.right = self._matrix(self.period * self.each, part.shape[1])

    def _matrix(self, rows: int, columns: int) -> tuple[Pointer, int]:
        stride = _odd(columns, self.totals.dtype)
        return self.code.reserve(rows * stride, self.totals.dtype), stride

    def _put(self, cells: Emitter, masked: Callable[[Node], Value], count: Int) -> None:
        (left, left_stride), (right, right_stride) = self.left, self.right
        for m, (xs, ys) in enumerate(zip(self.term.left, self.term.right, strict=True)):
            first = count * self.each + m * self.lanes
            column, rows = left + first, right + first * right_stride
            for i, node in enumerate(xs):
                value = convert(self.code, cells.vector(node), node.dtype, self.totals.dtype)
                store(column + i * left_stride, value)  # One masked factor is enough.
            for j in range(0, len(ys), 4):
                starts = [rows + (lane * right_stride + j) for lane in range(self.lanes)]
                store_channels(starts, [masked(node) for node in ys[j : j + 4]])

    def _empty(self, count: Int) -> None:
        shape = self.part.shape[0], self.part.shape[1]
        cells = count * self.each
        add_outer_products(self.totals, shape, self.part.block, self.left, self.right, cells)


class _SmallProducts(_Products):
    """Both factors wait with one row an entry, and their products are summed lane by lane."""

    _ROUNDS = 64  # Matrix products, after which the lanes are added up.

    def __init__(self, part: _Part, totals: Pointer, lanes: int) -> None:
        _Sum.__init__(self, part, totals, lanes)
        self.each = len(self.term.left) * lanes
        self.period = max(1, _BUFFERED // self.each)
        self.left, self.right = (self._matrix(n, self.period * self.each) for n in part.shape)
        self.width = min(lanes, self.code.width(totals.dtype))
        self.size = math.prod(part.shape)
        self.buffer = self.code.reserve(self.size * self.width, totals.dtype)
        self.code.clear(self.buffer, self.size * self.width)
        self.rounds = Variable(self.code, self.code.int(0).value)

    def _put(self, cells: Emitter, masked: Callable[[Node], Value], count: Int) -> None:
        for m, (xs, ys) in enumerate(zip(self.term.left, self.term.right, strict=True)):
            first = count * self.each + m * self.lanes
            for (start, stride), nodes in ((self.left, xs), (self.right, ys)):
                for i, node in enumerate(nodes):
                    store(start + first + i * stride, masked(node))

    def _empty(self, count: Int) -> None:
        code, shape = self.code, (self.part.shape[0], self.part.shape[1])
        factors = self.left, self.right, count * self.each
        add_products_by_lane(self.buffer, shape, self.part.block, *factors, self.width)
        rounds = code.int(self.rounds.get()) + 1
        self.rounds.set(rounds.value)
        with code.if_then((rounds % self._ROUNDS).eq(0), likely=False):
            _move_lanes(self.buffer, self.width, self.totals, self.size)

    def finish(self) -> None:
        self.flush()
        _move_lanes(self.buffer, self.width, self.totals, self.size)


def _move_lanes(vectors: Pointer, lanes: int, totals: Pointer, count: int) -> None:
    """Add the sum of each vector's lanes to its total, and clear the vector."""
    with vectors.code.loop(0, count) as i:
        at = vectors + i * lanes
        store(totals + i, _sum_of_lanes(at.code, load(at, lanes)), add=True)
        store(at, constant(0, at.dtype, lanes))


def _odd(count: int, dtype: np.dtype) -> int:
    """A row's stride. An odd number of cache lines spreads a column over the whole cache."""
    line = LINE // dtype.itemsize
    return count if count <= line else (-(-count // line) | 1) * line


def _sum_of_lanes(code: Code, vector: Value) -> Value:
    while (lanes := vector.type.count) > 1:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = code.fadd(*(code.shuffle(vector, vector, half) for half in halves))
    return code.lane(vector, 0)
