"""Loads and stores, with the conversion between an array's dtype and a register's."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from functad.codegen._graph import BOOL, Unsupported, is_float
from functad.codegen.native._code import (
    I8,
    I32,
    LINE,
    Code,
    Int,
    Pointer,
    Value,
    constant,
    held_as,
    lanes_of,
    register_type,
    repeated,
)

_GROUP = 4  # Channels are transposed four at a time, which takes one shuffle a register.
_PREFETCHED = 512  # Bytes of a row. The CPU sees for itself that a longer one is read in order.


def _stored_type(dtype: np.dtype, lanes: int | None) -> ir.Type:
    if dtype == BOOL or held_as(dtype) != dtype:
        return repeated(ir.IntType(8 * dtype.itemsize), lanes)
    return register_type(dtype, lanes)


def decoded(code: Code, bits: Value, dtype: np.dtype) -> Value:
    """What memory holds, as a register's value."""
    lanes = lanes_of(bits)
    if dtype == BOOL:
        return code.icmp_unsigned("!=", bits, constant(0, np.uint8, lanes))
    if held_as(dtype) == dtype:
        return bits
    if dtype == np.float16:
        return code.fpext(code.bitcast(bits, _half(code, lanes)), register_type(dtype, lanes))
    wide = code.zext(bits, repeated(ir.IntType(32), lanes))
    return code.bitcast(code.shl(wide, constant(16, np.int32, lanes)), register_type(dtype, lanes))


def encoded(code: Code, value: Value, dtype: np.dtype) -> Value:
    """A register's value as memory holds it. Half floats round to nearest, ties to even."""
    lanes = lanes_of(value)
    if dtype == BOOL:
        return code.zext(value, repeated(I8, lanes))
    if held_as(dtype) == dtype:
        return value
    if dtype == np.float16:
        return code.bitcast(code.fptrunc(value, _half(code, lanes)), _stored_type(dtype, lanes))

    def number(n: int) -> Value:
        return constant(n, np.int32, lanes)

    bits = code.bitcast(value, repeated(ir.IntType(32), lanes))
    odd = code.and_(code.lshr(bits, number(16)), number(1))
    top = code.lshr(code.add(bits, code.add(odd, number(0x7FFF))), number(16))
    top = code.select(code.fcmp_unordered("uno", value, value), number(0x7FC0), top)
    return code.trunc(top, _stored_type(dtype, lanes))


def _half(code: Code, lanes: int | None) -> ir.Type:
    if not code.target.fma:  # CPUs gained both at once. LLVM would call a function that we lack.
        raise Unsupported("this CPU has no instructions for float16")
    return repeated(ir.HalfType(), lanes)


def _read(at: Pointer, lanes: int | None) -> Value:
    return at.code.load(at.address, typ=_stored_type(at.dtype, lanes), align=at.dtype.itemsize)


def _write(at: Pointer, bits: Value, add: bool) -> None:
    if add:
        assert is_float(at.dtype) and held_as(at.dtype) == at.dtype
        bits = at.code.plus(_read(at, lanes_of(bits)), bits)
    at.code.store(bits, at.address, align=at.dtype.itemsize)


def load(at: Pointer, lanes: int | None = None) -> Value:
    """One entry, or `lanes` neighbouring entries."""
    return decoded(at.code, _read(at, lanes), at.dtype)


def store(at: Pointer, value: Value, *, add: bool = False) -> None:
    """Write a scalar or a vector, or `add` it to float32 or float64 entries."""
    _write(at, encoded(at.code, value, at.dtype), add)


def add_entries(total: Pointer, term: Pointer, count: int) -> None:
    """`total[:count] += term[:count]`, for float32 or float64."""

    def add_vector(at: Int, lanes: int) -> None:
        store(total + at, load(term + at, lanes), add=True)

    total.code.in_blocks(count, total.code.width(total.dtype), add_vector)


def put(at: Pointer, number: Int) -> None:
    """Write an entry of an array of integers."""
    store(at, at.code.trunc(number.value, ir.IntType(8 * at.dtype.itemsize)))


def prefetch(row: Pointer, width: int) -> None:
    """Ask for `width` entries to be brought into the cache."""
    size = min(width * row.dtype.itemsize, _PREFETCHED)
    start = Pointer(row.code, row.address, np.dtype(np.uint8))
    # Unless rows are whole cache lines, the last byte may lie in one line more.
    for offset in [*range(0, size, LINE), *([size - 1] if size % LINE else [])]:
        options = I32(0), I32(2), I32(1)  # To read, into the second-level cache, as data.
        row.code.invoke_named("llvm.prefetch.p0", ir.VoidType(), (start + offset).address, *options)


def transposed(code: Code, rows: Sequence[Value]) -> list[Value]:
    """Four vectors, with each block of four lanes transposed as a 4x4 matrix."""
    lanes = rows[0].type.count

    def mix(a: Value, b: Value, picks: Sequence[int]) -> Value:
        inside = [pick % 4 + lanes * (pick // 4) for pick in picks]
        return code.shuffle(a, b, [block + i for block in range(0, lanes, 4) for i in inside])

    halves = [[mix(rows[i], rows[i + 1], p) for i in (0, 2)] for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(a, b, picks) for a, b in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def concatenated(code: Code, parts: Sequence[Value]) -> Value:
    """One vector from some of equal length, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = concatenated(code, parts[:half]), concatenated(code, parts[half:])
    return code.shuffle(first, second, range(2 * first.type.count))


def load_channels(cells: Sequence[Pointer], channels: int, channel: int) -> dict[int, Value]:
    """A channel of cells that lie anywhere, one cell in each lane, and any that come with it."""
    code, dtype, lanes = cells[0].code, cells[0].dtype, len(cells)
    first = channel - channel % _GROUP
    if first + _GROUP > channels or lanes < _GROUP:
        bits = code.joined([_read(cell + channel, None) for cell in cells])
        return {channel: decoded(code, bits, dtype)}
    rows = [
        concatenated(code, [_read(cell + first, _GROUP) for cell in cells[i::_GROUP]])
        for i in range(_GROUP)
    ]
    return {first + i: decoded(code, x, dtype) for i, x in enumerate(transposed(code, rows))}


def store_channels(cells: Sequence[Pointer], values: Sequence[Value], *, add: bool = False) -> None:
    """Write all channels of cells that lie anywhere. Each value has one cell in each lane."""
    code, dtype, lanes = cells[0].code, cells[0].dtype, len(cells)
    bits = [encoded(code, value, dtype) for value in values]
    grouped = len(bits) - len(bits) % _GROUP if lanes >= _GROUP else 0
    for first in range(0, grouped, _GROUP):
        rows = transposed(code, bits[first : first + _GROUP])
        for lane, cell in enumerate(cells):
            row, block = rows[lane % _GROUP], lane - lane % _GROUP
            _write(cell + first, code.shuffle(row, row, range(block, block + _GROUP)), add)
    for channel in range(grouped, len(bits)):
        for lane, cell in enumerate(cells):
            _write(cell + channel, code.lane(bits[channel], lane), add)


class Cells:
    """`lanes` neighbouring cells of an array whose last axis holds each cell's `channels`."""

    def __init__(self, first: Pointer, channels: int, lanes: int) -> None:
        self.first = first
        self.channels = channels
        self.lanes = lanes
        self._loaded: dict[int, Value] = {}

    def _each(self) -> list[Pointer]:
        return [self.first + lane * self.channels for lane in range(self.lanes)]

    def load(self, channel: int) -> Value:
        code, count = self.first.code, self.channels
        if channel not in self._loaded and count >= _GROUP:
            self._loaded |= load_channels(self._each(), count, channel)
        elif channel not in self._loaded:
            bits = _read(self.first, count * self.lanes)
            for c in range(count):
                part = code.shuffle(bits, bits, range(c, count * self.lanes, count))
                self._loaded[c] = decoded(code, part, self.first.dtype)
        return self._loaded[channel]

    def store(self, values: Sequence[Value], *, add: bool = False) -> None:
        code, count = self.first.code, self.channels
        if count >= _GROUP:
            return store_channels(self._each(), values, add=add)
        bits = [encoded(code, value, self.first.dtype) for value in values]
        whole = concatenated(code, bits if count < 3 else [*bits, bits[0]])
        picks = [c * self.lanes + lane for lane in range(self.lanes) for c in range(count)]
        _write(self.first, code.shuffle(whole, whole, picks), add)
