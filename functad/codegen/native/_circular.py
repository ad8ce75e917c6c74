"""Trigonometric functions, their inverses, and the remainder."""

import math

import numpy as np

from functad.codegen._graph import Node
from functad.codegen.native import _coefficients as fits
from functad.codegen.native._floats import (
    bits,
    fma,
    from_bits,
    from_c,
    head,
    info,
    magnitude,
    nearest,
    negative,
    polynomial,
    signed_as,
    where,
)

# Up to here, multiples of the terms of `fits.HALF_PI` are exact. Larger angles go to C.
LARGEST_ANGLE = {4: 6400, 8: 1.6e6}


def _quadrant(x: Node) -> tuple[Node, Node, Node]:
    """The low bits of n, sin(r) and cos(r), where |x| = n pi / 2 + r. `sin` and `cos` share it."""
    width = x.dtype.itemsize
    r = magnitude(x)
    n, low_bits = nearest(r, 2 / math.pi)
    for term in fits.HALF_PI[width]:
        r = fma(n, -term, r)
    square = r * r
    sine = fma(square * r, polynomial(square, fits.SIN[width]), r)
    return low_bits, sine, polynomial(square, (1, *fits.COS[width]))


def _bit_as_sign(n: Node, place: int) -> Node:
    return n.apply("shift_left", 8 * n.dtype.itemsize - 1 - place)


def _sine(n: Node, sine: Node, cosine: Node) -> Node:
    value = (_bit_as_sign(n, 0) < 0).select(cosine, sine)
    return signed_as(value, from_bits(_bit_as_sign(n, 1)))


def _unless_huge(name: str, x: Node, value: Node) -> Node:
    return from_c(name, magnitude(x) > LARGEST_ANGLE[x.dtype.itemsize], value, x)


def sin(x: Node) -> Node:
    return _unless_huge("sin", x, signed_as(_sine(*_quadrant(x)), x))


def cos(x: Node) -> Node:
    n, sine, cosine = _quadrant(x)
    return _unless_huge("cos", x, _sine(n + 1, sine, cosine))


def tan(x: Node) -> Node:
    n, sine, cosine = _quadrant(x)
    odd = _bit_as_sign(n, 0) < 0
    value = odd.select(negative(cosine), sine) / odd.select(sine, cosine)
    return _unless_huge("tan", x, signed_as(value, x))


def atan2(y: Node, x: Node) -> Node:
    across = magnitude(x)
    up = magnitude(y)
    steep = across < up
    t = steep.select(across, up) / steep.select(up, across)
    t = across.eq(up).select(where(up.eq(0), 0, t.like(1)), t)  # Not 0 / 0, nor inf / inf.
    square = t * t
    angle = fma(square * t, polynomial(square, fits.ATAN[x.dtype.itemsize]), t)
    angle = steep.select(x.like(math.pi / 2) - angle, angle)
    return signed_as((bits(x) < 0).select(x.like(math.pi) - angle, angle), y)


def atan(x: Node) -> Node:
    return atan2(x, x.like(1))


def _other_side(x: Node) -> Node:
    return ((x.like(1) - x) * (x + 1)).apply("sqrt")


def asin(x: Node) -> Node:
    return atan2(x, _other_side(x))


def acos(x: Node) -> Node:
    return atan2(_other_side(x), x)


def rem(x: Node, y: Node) -> Node:
    """C's `fmod`, which is exact. So is this, while the quotient has under half the digits."""
    digits = (info(x).nmant + 1) // 2
    dividend = magnitude(x)
    divisor = magnitude(y)
    quotient = (dividend / divisor).apply("floor")
    high = head(divisor, digits)
    left = dividend - quotient * high - quotient * (divisor - high)
    left = (left < 0).select(left + divisor, left)  # The quotient was rounded up.
    ordinary = (divisor > info(x).tiny / info(x).eps) & (divisor < np.inf)
    return from_c("fmod", ~(ordinary & (quotient < 2 ** (digits - 1))), signed_as(left, x), x, y)
