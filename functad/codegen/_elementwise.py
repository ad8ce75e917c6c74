"""JAX's elementwise primitives in terms of the few operations that every target has."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from functad.codegen._graph import BOOL, INT, Node, is_float

# Functions that the target's maths library supplies, by their names in `jax.lax`.
LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "cbrt", "pow", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil"),
)


def _plain(op: str) -> Callable[..., Node]:
    return lambda x, *rest, **_: x.apply(op, *(y.astype(x.dtype) for y in rest))


def _number(x: Node) -> Node:
    return x.astype(INT) if x.dtype == BOOL else x


def is_nan(x: Node) -> Node:
    return ~x.eq(x) if is_float(x.dtype) else x.graph.const(False, BOOL)


def less(x: Node, y: Node) -> Node:
    return _number(x) < _number(y)


def equal(x: Node, y: Node) -> Node:
    return _number(x).eq(_number(y))


def add(x: Node, y: Node) -> Node:
    return x | y if x.dtype == BOOL else x + y


def multiply(x: Node, y: Node, *, out_dtype: Any = None, **_: Any) -> Node:
    if out_dtype is not None:
        x, y = x.astype(out_dtype), y.astype(out_dtype)
    return x & y if x.dtype == BOOL else x * y


def maximum(x: Node, y: Node) -> Node:
    # A select, because a processor's own `max` drops a NaN where JAX's keeps it.
    x, y = (y, x) if x.op == "const" else (x, y)
    return _with_zero_sign(x, y, (less(y, x) | is_nan(x)).select(x, y), "and")


def minimum(x: Node, y: Node) -> Node:
    x, y = (y, x) if x.op == "const" else (x, y)
    return _with_zero_sign(x, y, (less(x, y) | is_nan(x)).select(x, y), "or")


def _with_zero_sign(x: Node, y: Node, chosen: Node, op: str) -> Node:
    """`chosen` is `y` in a tie. But -0 is less than 0, so then `op` must combine their signs."""
    if not is_float(x.dtype) or (y.op == "const" and (y.key or np.signbit(y.key) == (op == "or"))):
        return chosen
    graph, whole = x.graph, np.dtype(f"int{8 * x.dtype.itemsize}")
    a, b = (graph.apply("bitcast", z, dtype=whole) for z in (x, y))
    return x.eq(y).select(graph.apply("bitcast", a.apply(op, b), dtype=x.dtype), chosen)


def _divide(x: Node, y: Node) -> Node:
    if is_float(x.dtype):
        # XLA, too, multiplies by the reciprocal of a divisor that is broadcast.
        return (
            x * (y.like(1) / y) if y.uniform and not x.uniform and x.dtype.itemsize > 2 else x / y
        )
    return y.eq(0).select(~x.like(0), x / y.eq(0).select(y.like(1), y))


def _remainder(x: Node, y: Node) -> Node:
    return x.apply("rem", y) if is_float(x.dtype) else x - _divide(x, y) * y


def _integer_pow(x: Node, *, y: int) -> Node:
    if y < 0:
        return x.like(1) / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else x.like(1)
    half = _integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _sign(x: Node) -> Node:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x))


def _round(x: Node, *, rounding_method: Any) -> Node:
    size = x.apply("abs")
    low = size.apply("floor")
    tie = (size - low).eq(0.5)
    if rounding_method.name == "TO_NEAREST_EVEN":
        tie &= ~((low * 0.5).apply("floor") * 2).eq(low)
    return _sign(x) * ((size - low > 0.5) | tie).select(low + 1, low)


def log_add_exp(x: Node, y: Node) -> Node:
    gap = x - y
    rest = gap.apply("abs").apply("neg").apply("exp").apply("log1p")
    return is_nan(gap).select(x + y, maximum(x, y) + rest)


def _erf_inv(x: Node, **_: Any) -> Node:
    """Winitzki's approximation, which is good to 0.2%, improved by Halley's method."""
    size = x.apply("abs").astype(np.float64 if x.dtype.itemsize == 8 else np.float32)
    log = ((size.like(1) - size) * (size + 1)).apply("log")
    middle = log * 0.5 + 2 / (np.pi * 0.147)
    y = ((middle * middle - log / 0.147).apply("sqrt") - middle).apply("abs").apply("sqrt")
    for _step in range(size.dtype.itemsize // 4 + 1):
        error = (size < 0.5).select(y.apply("erf") - size, (size.like(1) - size) - y.apply("erfc"))
        newton = error * (y * y).apply("exp") * (np.sqrt(np.pi) / 2)
        y -= newton / (y * newton + 1)
    return _sign(x) * size.eq(1).select(y.like(np.inf), y).astype(x.dtype)


def _select_n(which: Node, *cases: Node) -> Node:
    if which.dtype == BOOL:
        return which.select(cases[-1], cases[0])
    out = cases[0]
    for i, case in enumerate(cases[1:], 1):
        out = (which >= i).select(case, out)
    return out


def _shift(op: str) -> Callable[[Node, Node], Node]:
    def shift(x: Node, by: Node) -> Node:
        bits = 8 * x.dtype.itemsize
        if op == "shift_left":
            return ((by >= 0) & (by < bits)).select(x.apply(op, by), 0)
        kind = "int" if op == "shift_right_arithmetic" else "uint"
        value, count = (v.astype(np.dtype(f"{kind}{bits}")) for v in (x, by))
        beyond = (value < 0).select(value.like(-1), 0)
        fits = (count >= 0) & (count < bits)
        return fits.select(value.apply(op, count), beyond).astype(x.dtype)

    return shift


RULES: dict[str, Callable[..., Node]] = {
    **{op: _plain(op) for op in (*LIBRARY, "sub", "neg", "abs", "and", "or", "xor", "not")},
    **{op: _shift(op) for op in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
    "add": add,
    "add_any": add,
    "mul": multiply,
    "div": _divide,
    "rem": _remainder,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "eq": equal,
    "ne": lambda x, y: ~equal(x, y),
    "lt": less,
    "gt": lambda x, y: less(y, x),
    "le": lambda x, y: _number(x) <= _number(y),
    "ge": lambda x, y: _number(y) <= _number(x),
    # The total order that `searchsorted` uses, with NaN last.
    "lt_to": lambda x, y: less(x, y) | (is_nan(y) & ~is_nan(x)),
    "le_to": lambda x, y: (_number(x) <= _number(y)) | is_nan(y),
    "integer_pow": _integer_pow,
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda s, c: s * x + c, terms[::-1]),
    "fmuladd": lambda x, y, z, **_: x * y + z,
    "reciprocal": lambda x, **_: x.like(1) / x,
    "exp2m1": lambda x, **_: (x * np.log(2)).apply("expm1"),
    "log2p1": lambda x, **_: x.apply("log1p") / np.log(2),
    "square": lambda x: x * x,
    "one_minus_square": lambda x, **_: (x.like(1) - x) * (x + 1),
    "logistic": lambda x, **_: x.like(1) / (x.apply("neg").apply("exp") + 1),
    "log2": lambda x, **_: x.apply("log") / np.log(2),
    "erf_inv": _erf_inv,
    "sign": _sign,
    "round": _round,
    "is_finite": lambda x: x.apply("abs") < np.inf,
    "select_n": _select_n,
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
}
