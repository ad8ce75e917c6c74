"""Kernels that read and write scattered rows of large matrices, with vector lanes along the row.

Such rows are rarely in the cache, so each kernel asks for a row some steps before it needs it.
Row numbers are data: `take_rows` clamps them, and `group_rows` drops those outside the table.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend import core
from llvmlite import ir

from functad.codegen._graph import INT, Graph, Node
from functad.codegen._program import CellProgram
from functad.codegen._scalarize import check_type, inputs, scalarize
from functad.codegen._values import dense, table
from functad.codegen.native._code import (
    Code,
    Int,
    Pointer,
    Value,
    Variable,
    held_as,
)
from functad.codegen.native._emit import Emitter
from functad.codegen.native._memory import add_entries, load, prefetch, put, store
from functad.codegen.native._runtime import compile_kernel
from functad.codegen.native._target import host

_AHEAD = 8  # How many rows early to prefetch.
_TASK_ENTRIES = 2**14
_DIGIT = 11  # Bits that one pass of the sort takes. Its counts then fit the nearest cache.
_INT64 = np.dtype(np.int64)


class Groups(NamedTuple):
    """Positions in a list of row numbers, by row. Slot s has `order[starts[s] : starts[s + 1]]`."""

    rows: Array  # Ascending and distinct, then padded with the table's length.
    starts: Array
    order: Array


def _rows_a_task(width: int) -> int:
    return max(1, _TASK_ENTRIES // max(width, 16))


def take_rows(matrix: Array, ids: Array) -> Array:
    """`matrix[ids]`, for int32 row numbers, which are clamped. Neither may be empty."""
    count, width = matrix.shape
    each = _rows_a_task(width)
    code = Code(host())
    sizes = code.buffer(0, INT)
    numbers = code.buffer(1, INT)
    source = code.buffer(2, matrix.dtype)
    out = code.buffer(3, matrix.dtype)
    lookups = sizes[0]
    last = sizes[1]

    def row(i: Int) -> Pointer:
        return source + numbers[i].max(0).min(last) * width

    with code.loop(code.index * each, ((code.index + 1) * each).min(lookups)) as i:
        prefetch(row((i + 2 * _AHEAD).min(lookups - 1)), width)
        size = code.int(width * matrix.dtype.itemsize).value
        ends = (out + i * width).address, row(i).address
        code.invoke_named("llvm.memcpy.p0.p0.i64", ir.VoidType(), *ends, size, ir.IntType(1)(0))
    return compile_kernel(code.finish(), code.target)(
        [np.array([ids.size, count - 1], INT), ids, matrix],
        [ShapeDtypeStruct((ids.size, width), matrix.dtype)],
        tasks=[-(-ids.size // each)],
    )[0]


def group_rows(ids: Array, count: int, slots: int) -> Groups:
    """Group int32 row numbers for a table of `count` rows, by a stable radix sort."""
    assert slots >= min(ids.size, count)
    passes = -(-(count - 1).bit_length() // _DIGIT)
    code = _grouping_code()
    results = compile_kernel(code.finish(), code.target)(
        [np.array([ids.size, count, slots, passes], INT), ids],
        [ShapeDtypeStruct((n,), INT) for n in (slots, slots + 1, ids.size)],
        tasks=[1],
        scratch=code.scratch_bytes + 2 * ids.size * _INT64.itemsize,
    )
    return Groups(*results)


def _grouping_code() -> Code:
    code = Code(host())
    sizes, ids, rows, starts, order = (code.buffer(i, INT) for i in range(5))
    lookups, count, slots, passes = (sizes[i] for i in range(4))
    counts = code.reserve(2**_DIGIT, INT)
    keys = code.reserve(0, _INT64)  # The rest of the scratch: two lists of row * 2^32 + position.

    def counted(counter: Variable, step: Int | int = 1) -> Int:
        before = code.int(counter.get())
        counter.set((before + step).value)
        return before

    kept = Variable(code, code.int(0).value)
    with code.loop(0, lookups) as i, code.if_then(ids[i].within(count)):
        put(keys + counted(kept), ids[i] * 2**32 + i)
    real = code.int(kept.get())

    with code.loop(0, passes) as done:
        source = keys + done % 2 * lookups
        target = keys + (done + 1) % 2 * lookups

        def counter_of(key: Int) -> Pointer:
            return counts + code.int(code.lshr(key.value, (done * _DIGIT + 32).value)) % 2**_DIGIT

        code.clear(counts, 2**_DIGIT)
        with code.loop(0, real) as i:
            counter = counter_of(source[i])
            put(counter, counter[0] + 1)
        total = Variable(code, code.int(0).value)
        with code.loop(0, 2**_DIGIT) as digit:
            put(counts + digit, counted(total, counts[digit]))
        with code.loop(0, real) as i:
            counter = counter_of(key := source[i])
            place = counter[0]
            put(counter, place + 1)
            put(target + place, key)

    ascending = keys + passes % 2 * lookups
    filled = Variable(code, code.int(0).value)
    previous = Variable(code, code.int(-1).value)
    with code.loop(0, real) as i:
        row = ascending[i] // 2**32
        put(order + i, ascending[i])
        with code.if_then(code.int(previous.get()) < row):
            slot = counted(filled)
            put(rows + slot, row)
            put(starts + slot, i)
        previous.set(row.value)
    with code.loop(code.int(filled.get()), slots) as slot:
        put(rows + slot, count)
        put(starts + slot, real)
    put(starts + slots, real)
    return code


def update_rows(
    formula: core.ClosedJaxpr,
    groups: Groups,
    values: Sequence[Array],
    tables: Sequence[Array],
    others: Sequence[Array],
    written: int,
    after: Sequence[Array] = (),
) -> list[Array]:
    """Apply a function of scalars to each entry of the rows in `groups`, in one pass, in place.

    Args:
        formula: Takes the sum of a group's `values`, an entry of each table, and one of each of
            `others`. Its first `written` results replace the entries of as many tables.
        groups: From `group_rows`, for the tables' length.
        values: Matrices of float32 or float64 that, end to end, have a row for each position.
        tables: Matrices with rows of the same width.
        others: Matrices that broadcast to one such row for each slot.
        written: How many tables change.
        after: Arrays that XLA must compute first.

    Returns:
        The written tables, then a matrix by slot for each further result, with zeros for padding.
    """
    slots = groups.rows.size
    width = values[0].shape[1]
    others = [x.astype(held_as(x.dtype)) if x.size == 1 else x for x in others]
    ends = itertools.accumulate(len(x) for x in values)
    by_slot = [ShapeDtypeStruct((slots, width), a.dtype) for a in formula.out_avals[written:]]  # type: ignore
    results = [*(ShapeDtypeStruct(x.shape, x.dtype) for x in tables[:written]), *by_slot]
    operands = [np.array([slots, *ends], INT), *groups, *values, *tables, *others, *after]

    code = Code(host())
    pointers = [code.buffer(i, x.dtype) for i, x in enumerate([*operands, *results])]
    first = 1 + len(groups) + len(values)  # The first table's place among the operands.
    reads = pointers[first - 1 : len(operands) - len(after)]
    writes = pointers[len(operands) :]
    reads[1 : 1 + written] = writes[:written]
    _UpdateTask(code, formula, width, reads, writes, others, written).write(*pointers[:first])
    return compile_kernel(code.finish(), code.target)(
        operands,
        results,
        tasks=[-(-slots // _rows_a_task(width))],
        scratch=code.scratch_bytes,
        aliases={first + i: i for i in range(written)},
    )


class _UpdateTask:
    """Writes the code of `update_rows`. `reads` has a buffer for each input of the formula."""

    def __init__(
        self,
        code: Code,
        formula: core.ClosedJaxpr,
        width: int,
        reads: list[Pointer],
        writes: list[Pointer],
        others: Sequence[Array],
        written: int,
    ) -> None:
        self.code = code
        self.width = width
        self.reads = reads
        self.writes = writes
        self.written = written
        self.tables = range(1, len(reads) - len(others))
        self.shapes = dict(enumerate((x.shape for x in others), self.tables.stop))
        self.sums = code.reserve(width, reads[0].dtype)
        self.lanes = min(width, code.width(reads[0].dtype))

        graph = Graph(platform="cpu")
        shared = {i: reads[i] for i, shape in self.shapes.items() if shape == (1, 1)}
        for aval in formula.in_avals:
            check_type(aval)
        args = [
            table(graph, i, aval) if i in shared else inputs(graph, "entry", [i], aval)
            for i, aval in enumerate(formula.in_avals)
        ]
        self.outputs = [dense(x).item() for x in scalarize(graph, formula, args)]
        self.emitters = {
            lanes: Emitter(code, lanes, shared)
            for lanes in (self.lanes, width % self.lanes)
            if lanes
        }
        for emitter in self.emitters.values():
            emitter.prepare(CellProgram(self.outputs))

    def write(
        self, sizes: Pointer, rows: Pointer, starts: Pointer, order: Pointer, *values: Pointer
    ) -> None:
        code = self.code
        width = self.width
        each = _rows_a_task(width)
        slots = sizes[0]
        last = starts[slots] - 1
        ends = [sizes[i] for i in range(1, len(values))]

        def values_at(position: Int) -> Pointer:
            row = values[0] + position * width
            for end, following in zip(ends, values[1:], strict=True):
                later = following + (position - end) * width
                row = Pointer(
                    code, code.select(position < end, row.address, later.address), row.dtype
                )
            return row

        with code.loop(code.index * each, ((code.index + 1) * each).min(slots)) as slot:
            start = starts[slot]
            stop = starts[slot + 1]
            with code.if_else(start < stop) as (real, padding):
                with real:
                    coming = rows[(slot + _AHEAD).min(slots - 1)]
                    for i in self.tables:  # A prefetch cannot fault, not even of padding's row.
                        prefetch(self.reads[i] + coming * width, width)
                    code.clear(self.sums, width)
                    with code.loop(start, stop) as i:
                        prefetch(values_at(order[(i + _AHEAD).min(last)]), width)
                        add_entries(self.sums, values_at(order[i]), width)
                    code.in_blocks(
                        width, self.lanes, functools.partial(self._apply, slot, rows[slot])
                    )
                with padding:
                    for out in self.writes[self.written :]:
                        code.clear(out + slot * width, width)

    def _apply(self, slot: Int, row: Int, column: Int, lanes: int) -> None:
        emitter = self.emitters[lanes].cells(
            functools.partial(self._read, slot, row, column, lanes)
        )
        values = [emitter.vector(node) for node in self.outputs]  # Before any store.
        for i, (out, value) in enumerate(zip(self.writes, values, strict=True)):
            store(out + ((row if i < self.written else slot) * self.width + column), value)

    def _read(self, slot: Int, row: Int, column: Int, lanes: int, node: Node) -> Value:
        start = self.reads[node.key]
        if node.key == 0:
            return load(self.sums + column, lanes)
        if node.key in self.tables:
            return load(start + (row * self.width + column), lanes)
        count, width = self.shapes[node.key]
        start += 0 if count == 1 else slot * width
        return self.code.splat(load(start), lanes) if width == 1 else load(start + column, lanes)
