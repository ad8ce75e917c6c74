"""The graph's elementwise operations as LLVM instructions, on scalars and on vectors alike.

Half floats are computed in float32, as XLA does. They are rounded where they are stored or cast,
and before an operation that jumps, so that a comparison sees the number that JAX would.
"""

import functools
from collections.abc import Sequence

import numpy as np

from functad.codegen._graph import BOOL, COMPARISONS, Graph, Node, is_float, needed
from functad.codegen.native._code import (
    Code,
    Value,
    Variable,
    constant,
    held_as,
    lanes_of,
    register_type,
)
from functad.codegen.native._maths import EXPANSIONS
from functad.codegen.native._memory import decoded, encoded

_JUMPS = (*COMPARISONS, "floor", "ceil", "rem", "convert")
_RELATIONS = {"eq": "==", "lt": "<", "le": "<="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER = {
    **{op: op for op in ("add", "sub", "mul", "neg", "xor")},
    **{op: f"{op}_" for op in ("and", "or", "not")},
    "shift_left": "shl",
    "shift_right_logical": "lshr",
    "shift_right_arithmetic": "ashr",
}


def operate(code: Code, node: Node, args: Sequence[Value]) -> Value:
    """The value of an elementwise node. Its arguments are all scalars, or all vectors."""
    op, dtype = node.op, node.args[-1].dtype
    if op in _JUMPS:
        args = [
            x if _is_exact(a) else _rounded(code, x, dtype)
            for a, x in zip(node.args, args, strict=True)
        ]
    if op == "select":
        return code.select(*args)
    if op == "convert":
        return _rounded(code, convert(code, args[0], dtype, node.dtype), node.dtype)
    if op == "bitcast":
        bits = encoded(code, args[0], dtype)
        if held_as(node.dtype) != node.dtype:
            return decoded(code, bits, node.dtype)
        return code.bitcast(bits, register_type(node.dtype, lanes_of(bits)))
    if op == "libm":
        return _c_function(code, node, *args)
    if op in COMPARISONS:
        compare = code.icmp_signed if dtype.kind == "i" else code.icmp_unsigned
        return (code.fcmp_ordered if is_float(dtype) else compare)(_RELATIONS[op], *args)
    return _float(code, op, dtype, args) if is_float(dtype) else _integer(code, op, dtype, args)


def multiply_add(code: Code, x: Value, y: Value, z: Value) -> Value:
    """`x * y + z`, rounded once where the CPU can."""
    return code.intrinsic("fma" if code.target.fma else "fmuladd", x, y, z)


def _is_exact(node: Node) -> bool:
    return node.op in ("const", "convert") or not node.args


def _rounded(code: Code, value: Value, dtype: np.dtype) -> Value:
    return value if held_as(dtype) == dtype else decoded(code, encoded(code, value, dtype), dtype)


def _float(code: Code, op: str, dtype: np.dtype, args: Sequence[Value]) -> Value:
    if op in _FLOAT:
        return getattr(code, _FLOAT[op])(*args, flags=["contract"])
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], *args)
    if op == "fma":
        return multiply_add(code, *args)
    values: dict[Node, Value] = {}
    for node in _expansion(op, held_as(dtype), len(args)):
        if node.op == "argument":
            value = args[node.key]
        elif node.op == "const":
            value = constant(node.key, node.dtype, lanes_of(args[0]))
        else:
            value = operate(code, node, [values[a] for a in node.args])
        values[node] = value
    return next(reversed(values.values()))


@functools.cache
def _expansion(op: str, dtype: np.dtype, count: int) -> list[Node]:
    """The nodes of a maths function, with its result last."""
    graph = Graph()
    return needed([EXPANSIONS[op](*(graph.node("argument", dtype, i) for i in range(count)))])


def _integer(code: Code, op: str, dtype: np.dtype, args: Sequence[Value]) -> Value:
    if op in _INTEGER:
        return getattr(code, _INTEGER[op])(*args)
    x, signed = args[0], dtype.kind == "i"

    def number(n: int) -> Value:
        return constant(n, dtype, lanes_of(x))

    if op == "abs":
        return code.select(code.icmp_signed("<", x, number(0)), code.neg(x), x) if signed else x
    assert op == "div", op  # The graph has ruled out a divisor of 0.
    if not signed:
        return code.udiv(*args)
    # The lowest integer divided by -1 overflows, which on x86 ends the process.
    negates = code.icmp_signed("==", args[1], number(-1))
    return code.select(negates, code.neg(x), code.sdiv(x, code.select(negates, number(1), args[1])))


def convert(code: Code, x: Value, old: np.dtype, new: np.dtype) -> Value:
    """A cast between numbers. Floats that an integer cannot hold saturate, and NaN becomes 0."""
    old, new, lanes = held_as(old), held_as(new), lanes_of(x)
    kind = register_type(new, lanes)
    if is_float(old) == is_float(new) and new.itemsize <= old.itemsize:
        return (code.fptrunc if is_float(old) else code.trunc)(x, kind)
    if is_float(old) == is_float(new):
        return {"f": code.fpext, "i": code.sext, "u": code.zext}[old.kind](x, kind)
    if is_float(new):
        return (code.sitofp if old.kind == "i" else code.uitofp)(x, kind)
    low, high = np.iinfo(new).min, np.iinfo(new).max
    out = (code.fptosi if new.kind == "i" else code.fptoui)(x, kind)
    for holds, result in (
        (code.fcmp_ordered("<=", x, constant(low, old, lanes)), low),
        (code.fcmp_ordered(">=", x, constant(high + 1, old, lanes)), high),
        (code.fcmp_unordered("uno", x, x), 0),
    ):
        out = code.select(holds, constant(result, new, lanes), out)
    return out


def _c_function(code: Code, node: Node, wanted: Value, fast: Value, *args: Value) -> Value:
    """`fast`, but in the `wanted` lanes, which are rare, the result of the C library's function."""
    assert node.args[0].dtype == BOOL
    name = node.key + "f" * (node.dtype.itemsize == 4)
    scalar, lanes = register_type(node.dtype, None), lanes_of(fast)
    result = Variable(code, fast)
    with code.if_then(code.any(wanted), likely=False):
        if lanes is None:
            result.set(code.invoke_named(name, scalar, *args))
        else:
            with code.loop(0, lanes) as lane:
                exact = code.invoke_named(name, scalar, *(code.lane(x, lane) for x in args))
                result.set(code.insert_element(result.get(), exact, lane.value))
            result.set(code.select(wanted, result.get(), fast))
    return result.get()
