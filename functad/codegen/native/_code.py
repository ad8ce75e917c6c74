"""Write a kernel's `task` function: loops, variables, addresses and scratch memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from functad.codegen._graph import BOOL, is_float
from functad.codegen.native._target import Target

Value = Any  # An `ir.Value`. llvmlite's builder has no annotations that a type checker could use.

PTR = ir.PointerType()
I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
LINE = 64  # Bytes in a cache line.


def held_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which a kernel computes and keeps such values: half floats become float32."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def register_type(dtype: np.dtype, lanes: int | None) -> ir.Type:
    """The type of a value in each of `lanes` lanes, or with `None`, of a scalar."""
    if is_float(dtype):
        return repeated(ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType(), lanes)
    return repeated(I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize), lanes)


def repeated(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def lanes_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def constant(number: Any, dtype: Any, lanes: int | None = None) -> Value:
    dtype = np.dtype(dtype)
    one = ir.Constant(register_type(dtype, None), float(number) if is_float(dtype) else int(number))
    return one if lanes is None else ir.VectorType(one.type, lanes)([one] * lanes)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@dataclasses.dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer of the running kernel, with Python's operators. Comparisons give an i1."""

    code: "Code"
    value: Value

    def _with(self, operation: Any, other: "Index") -> "Int":
        return Int(self.code, operation(self.value, self.code.int(other).value))

    def _compare(self, relation: str, other: "Index") -> Value:
        return self.code.icmp_signed(relation, self.value, self.code.int(other).value)

    def __add__(self, other: "Index") -> "Int":
        return self._with(self.code.add, other)

    def __sub__(self, other: "Index") -> "Int":
        return self._with(self.code.sub, other)

    def __mul__(self, other: "Index") -> "Int":
        return self._with(self.code.mul, other)

    def __floordiv__(self, other: "Index") -> "Int":
        """Only for numbers that are not negative, as is `%`."""
        return self._with(self.code.udiv, other)

    def __mod__(self, other: "Index") -> "Int":
        return self._with(self.code.urem, other)

    def __lt__(self, other: "Index") -> Value:
        return self._compare("<", other)

    def __ge__(self, other: "Index") -> Value:
        return self._compare(">=", other)

    def eq(self, other: "Index") -> Value:
        return self._compare("==", other)

    def within(self, stop: "Index") -> Value:
        """Whether `0 <= self < stop`."""
        return self.code.icmp_unsigned("<", self.value, self.code.int(stop).value)

    def where(self, condition: Value, otherwise: "Index") -> "Int":
        return self._with(lambda a, b: self.code.select(condition, a, b), otherwise)

    def min(self, other: "Index") -> "Int":
        return self.where(self < other, other)

    def max(self, other: "Index") -> "Int":
        return self.where(self >= other, other)


Index = Int | int


@dataclasses.dataclass(frozen=True, eq=False)
class Pointer:
    """An address in an array of `dtype`. Adding to it counts entries."""

    code: "Code"
    address: Value
    dtype: np.dtype

    def __add__(self, index: Index) -> "Pointer":
        if isinstance(index, int) and not index:
            return self
        entry = ir.IntType(8 * self.dtype.itemsize)
        address = self.code.gep(self.address, [self.code.int(index).value], source_etype=entry)
        return Pointer(self.code, address, self.dtype)

    def __getitem__(self, index: Index) -> Int:
        """An entry of an array of int32 or int64."""
        entry = self.code.load((self + index).address, typ=register_type(self.dtype, None))
        return self.code.int(entry)


class Variable:
    """A value that changes as a loop runs. LLVM keeps it in a register."""

    def __init__(self, code: "Code", start: Value) -> None:
        self.code = code
        with code.goto_entry_block():
            self.slot = code.alloca(start.type)
        self.set(start)

    def get(self) -> Value:
        return self.code.load(self.slot)

    def set(self, value: Value) -> None:
        self.code.store(value, self.slot)


class Code(ir.IRBuilder):
    """A builder of `task(buffers, phase, index, scratch)`, in a module of its own."""

    def __init__(self, target: Target) -> None:
        task = ir.Function(
            ir.Module(), ir.FunctionType(ir.VoidType(), [PTR, I64, I64, PTR]), "task"
        )
        super().__init__(task.append_basic_block())
        self.target = target
        self._buffers, phase, index, self._scratch = task.args
        self._buffers.add_attribute("noalias")
        self._scratch.add_attribute("noalias")
        self.phase = Int(self, phase)
        self.index = Int(self, index)
        self.scratch_bytes = 0
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)

    def finish(self) -> ir.Module:
        self.ret_void()
        return self.module

    def width(self, dtype: np.dtype) -> int:
        """How many values of `dtype` one of the CPU's registers holds."""
        return self.target.vector_bytes // held_as(dtype).itemsize

    def int(self, value: Value) -> Int:
        """A Python number or a signed LLVM scalar as an `Int`."""
        if isinstance(value, Int):
            return value
        if isinstance(value, ir.Value):
            return Int(self, self.sext(value, I64))
        return Int(self, ir.Constant(I64, int(value)))

    def buffer(self, number: "Index", dtype: Any) -> Pointer:
        """An operand or, counting on from the operands, a result."""
        slot = self.gep(self._buffers, [self.int(number).value], source_etype=PTR)
        return Pointer(self, self.load(slot, typ=PTR), np.dtype(dtype))

    def reserve(self, count: Any, dtype: Any) -> Pointer:
        """Uninitialised scratch memory, which starts on a cache line."""
        with self.goto_entry_block():
            start = Pointer(self, self._scratch, np.dtype(np.uint8)) + self.scratch_bytes
        self.scratch_bytes += round_up(count * np.dtype(dtype).itemsize, LINE)
        return Pointer(self, start.address, np.dtype(dtype))

    def constants(self, numbers: Sequence[Any], dtype: np.dtype) -> Pointer:
        data = bytearray(np.array(numbers).astype(dtype).tobytes())
        kind = ir.ArrayType(I8, len(data))
        variable = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("constants"))
        variable.initializer = ir.Constant(kind, data)  # type: ignore
        variable.global_constant = True
        variable.linkage = "private"
        variable.align = LINE  # type: ignore
        return Pointer(self, self.bitcast(variable, PTR), dtype)

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        """As `for i in range(start, stop, step)`, with a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
            yield self.int(start)
            return
        counter = Variable(self, self.int(start).value)
        head, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        i = self.int(counter.get())
        self.cbranch(i < stop, body, after)
        self.position_at_end(body)
        yield i
        counter.set((i + step).value)
        self.branch(head)
        self.position_at_end(after)

    def in_blocks(self, length: Any, size: Any, write: Callable[[Int, Any], None]) -> None:
        """`write(start, size)` for each whole block of a range, and for a shorter last one."""
        whole = length - length % size
        if whole:
            with self.loop(0, whole, size) as start:
                write(start, size)
        if whole < length:
            write(self.int(whole), length - whole)

    def invoke_named(self, name: str, result: ir.Type, *args: Value) -> Value:
        """Call an intrinsic of LLVM, or a function of the C library."""
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(
            self.module.globals.get(name) or ir.Function(self.module, kind, name), args
        )

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic whose result has the type of its last argument, such as "sqrt"."""
        return self.invoke_named(f"llvm.{name}.{_suffix(args[-1].type)}", args[-1].type, *args)

    def clear(self, start: Pointer, count: Index) -> None:
        size = (self.int(count) * start.dtype.itemsize).value
        self.invoke_named("llvm.memset.p0.i64", ir.VoidType(), start.address, I8(0), size, I1(0))

    def plus(self, a: Value, b: Value) -> Value:
        """The sum of floats. LLVM may fuse it with a product from `times`."""
        return self.fadd(a, b, flags=["contract"])  # type: ignore

    def times(self, a: Value, b: Value) -> Value:
        return self.fmul(a, b, flags=["contract"])  # type: ignore

    def splat(self, scalar: Value, lanes: Any) -> Value:
        """A scalar in every lane."""
        if lanes is None:
            return scalar
        one = self.insert_element(repeated(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.shuffle(one, one, [0] * lanes)

    def shuffle(self, a: Value, b: Value, picks: Sequence[Any]) -> Value:
        return self.shuffle_vector(a, b, repeated(I32, len(picks))(list(picks)))

    def joined(self, scalars: Sequence[Value]) -> Value:
        """A vector with one of these in each lane."""
        vector = repeated(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.insert_element(vector, scalar, I32(lane))
        return vector

    def lane(self, vector: Value, lane: Any) -> Value:
        return self.extract_element(vector, self.int(lane).value)

    def lanes_from(self, first: Int, lanes: Any) -> Value:
        """A mask of the lanes from `first` on."""
        start = self.splat(self.trunc(first.value, I32), lanes)
        return self.icmp_signed(">=", repeated(I32, lanes)(list(range(lanes))), start)

    def any(self, mask: Value) -> Value:
        if lanes_of(mask) is None:
            return mask
        return self.invoke_named(f"llvm.vector.reduce.or.{_suffix(mask.type)}", I1, mask)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name
