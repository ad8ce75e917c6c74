"""Pieces that the maths functions share: a float's bits, and polynomials."""

import functools
from collections.abc import Sequence

import numpy as np

from functad.codegen._graph import Node


def info(x: Node) -> np.finfo:
    return np.finfo(x.dtype)


def fma(x: Node, y: Node | float, z: Node | float) -> Node:
    return x.apply("fma", y, z)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """By Horner's rule. The lowest power comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: fma(total, x, c), reversed(lower), x.like(highest))


def magnitude(x: Node) -> Node:
    return x.apply("abs")


def negative(x: Node) -> Node:
    return x.apply("neg")


def where(condition: Node, yes: float, no: Node) -> Node:
    return condition.select(no.like(yes), no)


def at_most(x: Node, limit: float) -> Node:
    """The smaller of the two, but NaN stays."""
    return where(x > limit, limit, x)


def at_least(x: Node, limit: float) -> Node:
    return where(x < limit, limit, x)


def bits(x: Node) -> Node:
    return x.graph.apply("bitcast", x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def from_bits(x: Node) -> Node:
    return x.graph.apply("bitcast", x, dtype=np.dtype(f"f{x.dtype.itemsize}"))


def bits_of(value: float, like: Node) -> int:
    return int(np.array(value, like.dtype).view(f"i{like.dtype.itemsize}"))


def sign_bit(x: Node) -> Node:
    return bits(x) & bits_of(-0.0, x)


def signed_as(size: Node, x: Node) -> Node:
    """`size`, negated if the sign bit of `x` is set."""
    return from_bits(bits(size).apply("xor", sign_bit(x)))


def head(x: Node, digits: int) -> Node:
    """The first binary digits of `x`. Products of short numbers are exact, fused or not."""
    return from_bits(bits(x) & -(1 << (info(x).nmant + 1 - digits)))


def nearest(x: Node, factor: float, bias: int = 0) -> tuple[Node, Node]:
    """The integer n nearest `x * factor`, as a float, and an int whose low bits are n + bias.

    Adding a number so large that its last digit counts units does the rounding.
    """
    large = 1.5 * 2.0 ** info(x).nmant + bias
    shifted = fma(x, factor, large)
    return shifted - large, bits(shifted)


def as_exponent(n: Node) -> Node:
    """The low bits of an int, moved to where a float of its size has its exponent."""
    return n.apply("shift_left", np.finfo(f"f{n.dtype.itemsize}").nmant)


def from_c(name: str, needed: Node, otherwise: Node, *args: Node) -> Node:
    """The C library's function, in the lanes where it is `needed`."""
    return needed.graph.node("libm", otherwise.dtype, key=name, args=(needed, otherwise, *args))
