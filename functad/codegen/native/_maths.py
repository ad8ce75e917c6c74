"""Maths functions as branch-free arithmetic, so that every lane of a vector runs them at once.

Each takes float32 or float64 nodes, brings its argument into a small range, and evaluates a
polynomial there. Results are within 4 ulp of the true value, whether or not the CPU fuses
multiply-adds. NaN, infinities and signed zeros are as in C, and denormals count as zero, as in XLA.
"""

from collections.abc import Callable

from functad.codegen._graph import Node
from functad.codegen.native import _circular, _exponential

_EXPONENTIAL = (
    *("exp", "exp2", "expm1", "log", "log1p", "rsqrt", "cbrt", "erf", "erfc"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_CIRCULAR = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "rem")

EXPANSIONS: dict[str, Callable[..., Node]] = {
    **{name: getattr(_exponential, name) for name in _EXPONENTIAL},
    **{name: getattr(_circular, name) for name in _CIRCULAR},
    "pow": _exponential.power,
}
