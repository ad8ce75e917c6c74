"""Sums over all cells, such as the gradients of shared values.

Each task adds into one row of a result, in a fixed order, and JAX adds up the rows. On the way to
the row, numbers are summed lane by lane, and the factors of outer products wait in a buffer until
there are enough for a fast matrix product. Both are emptied often, so rounding errors stay small.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from functad.codegen._graph import Node
from functad.codegen._values import Each, Outer, Scatter, Term, operands_of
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
from functad.codegen.native._matrices import add_outer_products, block_size
from functad.codegen.native._memory import load, store, store_channels
from functad.codegen.native._target import Target

_BUFFERED = 128  # Cells whose factors wait for one matrix product.
_IN_LANES = 256  # Vectors that are summed lane by lane.


class _Part(NamedTuple):
    """Where a term's totals are in a row. An outer product's matrix is padded to whole blocks."""

    term: Term
    start: int
    shape: tuple[int, ...]
    block: tuple[int, int] = (1, 1)


class SumLayout:
    """The row for some arrays, each of which is the sum of its terms over all cells."""

    def __init__(self, arrays: Sequence[Sequence[Term]], target: Target) -> None:
        dtypes = [held_as(x.dtype) for terms in arrays for t in terms for x in operands_of(t)]
        self.dtype = np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
        self.size = 0
        self.parts = [[self._place(term, target) for term in terms] for terms in arrays]

    def _place(self, term: Term, target: Target) -> _Part:
        part = _Part(term, self.size, term.positions.shape)
        if isinstance(term, Outer):
            width = target.vector_bytes // self.dtype.itemsize
            rows, columns = term.positions.shape
            if _cost(columns, rows, width) < _cost(rows, columns, width):
                term = Outer(term.right, term.left, term.positions.T)
                rows, columns = columns, rows
            across = block_size(-(-columns // width), target.registers // 8)
            block = block_size(rows, (target.registers - across - 2) // across), across * width
            shape = round_up(rows, block[0]), round_up(columns, block[1])
            part = _Part(term, self.size, shape, block)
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
        self.code = code
        self.row = row
        self.lanes = lanes
        self.parts = [part for parts in layout.parts for part in parts]
        outers = [part.term for part in self.parts if isinstance(part.term, Outer)]
        samples = lanes * max((len(term.left) for term in outers), default=0)
        self.period = max(1, _BUFFERED // samples) if outers else _IN_LANES
        self.count = Variable(code, code.int(0).value)  # Vectors since the buffers were emptied.
        self.buffers = [self._reserve(part) for part in self.parts]

    def _reserve(self, part: _Part) -> list[tuple[Pointer, int]]:
        """A term's buffers, each with the stride of its rows."""
        code, dtype = self.code, self.row.dtype
        if isinstance(part.term, Scatter):
            count = len(part.term.updates) * self.lanes
            return [(code.reserve(count, kind), self.lanes) for kind in (np.int32, dtype)]
        if isinstance(part.term, Each):
            shapes = [(part.shape[0], self.lanes)]
        else:
            samples = self.period * self.lanes * len(part.term.left)
            shapes = [(part.shape[0], _odd(samples, dtype)), (samples, _odd(part.shape[1], dtype))]
        buffers = [(code.reserve(rows * stride, dtype), stride) for rows, stride in shapes]
        if isinstance(part.term, Each):
            code.clear(buffers[0][0], math.prod(shapes[0]))
        return buffers

    def add(self, cells: Emitter, mask: Value | None = None) -> None:
        """Add one vector of cells, or the lanes of it that `mask` marks."""
        code, lanes, dtype = self.code, self.lanes, self.row.dtype
        if not self.parts:
            return
        count = code.int(self.count.get())

        def masked(node: Node) -> Value:
            value = convert(code, cells.vector(node), node.dtype, dtype)
            return value if mask is None else code.select(mask, value, constant(0, dtype, lanes))

        for part, buffers in zip(self.parts, self.buffers, strict=True):
            term = part.term
            if isinstance(term, Each):
                for i, node in enumerate(term.nodes):
                    store(buffers[0][0] + i * lanes, masked(node), add=True)
            elif isinstance(term, Outer):
                self._buffer(term, buffers, count, masked)
            else:
                (indices, _), (values, _) = buffers
                for i, (index, node) in enumerate(term.updates):
                    store(indices + i * lanes, cells.vector(index))
                    store(values + i * lanes, masked(node))
                with code.loop(0, len(term.updates) * lanes) as i:
                    store(self.row + part.start + indices[i], load(values + i), add=True)
        self.count.set((count + 1).value)
        with code.if_then(count >= self.period - 1, likely=False):
            self.finish()

    def _buffer(
        self,
        term: Outer,
        buffers: Sequence[tuple[Pointer, int]],
        count: Int,
        masked: Callable[[Node], Value],
    ) -> None:
        (left, left_stride), (right, right_stride) = buffers
        for m, (xs, ys) in enumerate(zip(term.left, term.right, strict=True)):
            sample = (count * len(term.left) + m) * self.lanes
            column, rows = left + sample, right + sample * right_stride
            for i, node in enumerate(xs):
                store(column + i * left_stride, masked(node))
            for j in range(0, len(ys), 4):
                cells = [rows + (lane * right_stride + j) for lane in range(self.lanes)]
                store_channels(cells, [masked(node) for node in ys[j : j + 4]])

    def finish(self) -> None:
        """Move all that waits in buffers into the row."""
        code, lanes = self.code, self.lanes
        for part, buffers in zip(self.parts, self.buffers, strict=True):
            totals = self.row + part.start
            if isinstance(part.term, Outer):
                samples = code.int(self.count.get()) * (len(part.term.left) * lanes)
                shape = part.shape[0], part.shape[1]
                add_outer_products(totals, shape, part.block, buffers[0], buffers[1], samples)
            elif isinstance(part.term, Each):
                with code.loop(0, part.shape[0]) as i:
                    at = buffers[0][0] + i * lanes
                    store(totals + i, _sum_of_lanes(code, load(at, lanes)), add=True)
                    store(at, constant(0, at.dtype, lanes))
        self.count.set(code.int(0).value)


def _odd(count: int, dtype: np.dtype) -> int:
    """A row's stride. An odd number of cache lines spreads a column over the whole cache."""
    line = LINE // dtype.itemsize
    return count if count <= line else (-(-count // line) | 1) * line


def _sum_of_lanes(code: Code, vector: Value) -> Value:
    while (lanes := vector.type.count) > 1:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = code.fadd(*(code.shuffle(vector, vector, half) for half in halves))
    return code.lane(vector, 0)
