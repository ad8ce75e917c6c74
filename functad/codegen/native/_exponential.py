"""Exponentials, logarithms, powers, and the functions made of them."""

import math

import numpy as np

from functad.codegen._graph import INT, Node
from functad.codegen.native import _coefficients as fits
from functad.codegen.native._floats import (
    as_exponent,
    at_least,
    at_most,
    bits,
    bits_of,
    fma,
    from_bits,
    head,
    info,
    magnitude,
    nearest,
    negative,
    polynomial,
    signed_as,
    where,
)

LN2 = math.log(2)
F64 = np.dtype(np.float64)


def _bias(x: Node) -> int:
    return info(x).maxexp - 1


def _reduce(x: Node, bias: int = 0) -> tuple[Node, Node]:
    """r and the bits of n + bias, where x = n log(2) + r and r is small."""
    n, low_bits = nearest(x, 1 / LN2, bias)
    high, low = fits.LN2[x.dtype.itemsize]
    return fma(n, -low, fma(n, -high, x)), low_bits


def _small_exp(r: Node) -> Node:
    return polynomial(r, (1, 1, *fits.EXP[r.dtype.itemsize]))


def _normal_exp(r: Node, n: Node) -> Node:
    """2^n exp(r), if that is a normal number."""
    return from_bits(bits(_small_exp(r)) + as_exponent(n))


def _within(x: Node, lowest: float, highest: float, value: Node) -> Node:
    """`value`, but 0 below the range, infinity above it, and NaN for NaN."""
    return (x <= highest).select(where(x < lowest, 0, value), x + np.inf)


def _towards_zero(value: float, like: Node) -> float:
    rounded = like.dtype.type(value)
    return rounded if abs(float(rounded)) <= abs(value) else np.nextafter(rounded, 0 * rounded)


def exp(x: Node) -> Node:
    lowest, highest = (_towards_zero(math.log(v), x) for v in (info(x).tiny, info(x).max))
    return _within(x, lowest, highest, _normal_exp(*_reduce(x)))


def exp2(x: Node) -> Node:
    n, low_bits = nearest(x, 1)
    highest = np.nextafter(x.dtype.type(info(x).maxexp), x.dtype.type(0))
    return _within(x, info(x).minexp, highest, _normal_exp((x - n) * LN2, low_bits))


def _exp_of_sum(x: Node, small: Node | None = None, factor: Node | float = 1) -> Node:
    """`factor * exp(x + small)`. It scales twice, so only the product can leave the range."""
    limit = 1.25 * math.log(info(x).max)
    r, low_bits = _reduce(at_least(at_most(x, limit), -limit), 2 * _bias(x))
    if small is not None:
        r = r + (magnitude(x) < limit).select(small, 0)
    half = low_bits.apply("shift_right_logical", 1)
    first, second = (from_bits(as_exponent(n)) for n in (half, low_bits - half))
    return _small_exp(r) * factor * first * second


def expm1(x: Node) -> Node:
    clamped = at_least(at_most(x, math.ceil(math.log(info(x).max))), -40)
    r, low_bits = _reduce(clamped, _bias(x) - 1)
    small = fma(r * r, polynomial(r, fits.EXP[x.dtype.itemsize]), r)
    half = from_bits(as_exponent(low_bits))  # Half of 2^n, which itself may overflow.
    return (magnitude(x) < info(x).eps / 4).select(x, fma(half, small, half - 0.5) * 2)


def tanh(x: Node) -> Node:
    """u / (u + 1), where u = expm1(2 |x|) / 2."""
    size = at_most(magnitude(x), 10 if x.dtype.itemsize == 4 else 20)
    n, low_bits = nearest(size, 2 / LN2, _bias(x))
    r = fma(n, -LN2 / 2, size)  # One term is enough: the error fades as n grows.
    doubled = [c * 2 ** (power + 1) for power, c in enumerate(fits.EXP[x.dtype.itemsize])]
    small = fma(r * r, polynomial(r, doubled), r)
    scale = from_bits(as_exponent(low_bits))
    u = fma(scale, small, fma(scale, 0.5, -0.5))
    return signed_as(u / (u + 1), x)


def sinh(x: Node) -> Node:
    size = magnitude(x)
    u = expm1(size)
    near = (u + u / (u + 1)) * 0.5
    return (size < 1e-9).select(x, signed_as((size < 20).select(near, _half_exp(size)), x))


def cosh(x: Node) -> Node:
    half = _half_exp(magnitude(x))
    return half + x.like(0.25) / half


def _half_exp(x: Node) -> Node:
    return _exp_of_sum(x, factor=0.5)


def _split(x: Node) -> tuple[Node, Node, Node]:
    """e, f and e's bits as an exponent, where x = 2^e (1 + f) and 1 + f is within sqrt(2) of 1."""
    digits = info(x).nmant
    offset = bits(x) - bits_of(math.sqrt(0.5), x)
    exponent = offset & -(1 << digits)
    e = offset.apply("shift_right_arithmetic", digits).astype(INT).astype(x.dtype)
    return e, from_bits(bits(x) - exponent) - 1, exponent


def _log_of_parts(e: Node, f: Node) -> Node:
    if f.dtype.itemsize == 4:
        return fma(e, LN2, fma(f * f, polynomial(f, fits.LOG[4]), f))
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    square = s * s
    return fma(
        e, LN2, fma(s, fma(square, polynomial(square, (2 / 3, *fits.ATANH[8])), negative(f)), f)
    )


def _log_limits(x: Node, value: Node) -> Node:
    """`value` for a positive finite `x`, and otherwise the logarithm of `x`."""
    return where(x.eq(0), -np.inf, where(x < 0, np.nan, (x < np.inf).select(value, x)))


def log(x: Node) -> Node:
    e, f, _ = _split(x)
    return _log_limits(x, _log_of_parts(e, f))


def log1p(x: Node) -> Node:
    rounded = x + 1
    e, f, exponent = _split(rounded)
    scale = from_bits(exponent.like(bits_of(1, x)) - exponent)
    exact = (x < 1 / info(x).eps).select(fma(x, scale, scale - 1), f)
    return x.eq(0).select(x, _log_limits(rounded, _log_of_parts(e, exact)))


def asinh(x: Node) -> Node:
    size = magnitude(x)
    square = size * size
    near = size + square / ((square + 1).apply("sqrt") + 1)
    return signed_as(_log1p_or_log_of_twice(near, size), x)


def acosh(x: Node) -> Node:
    over = x - 1
    near = over + (over * (x + 1)).apply("sqrt")
    return where(x < 1, np.nan, _log1p_or_log_of_twice(near, x))


def _log1p_or_log_of_twice(near: Node, x: Node) -> Node:
    """`log1p(near)`, or log(2 x) for an `x` so large that its square might overflow."""
    large = x > 1 / info(x).eps
    value = log1p(large.select(x, near))
    return large.select(value + LN2, value)


def atanh(x: Node) -> Node:
    size = magnitude(x)
    value = log1p(size * 2 / (x.like(1) - size)) * 0.5
    return where(size > 1, np.nan, signed_as(value, x))


def rsqrt(x: Node) -> Node:
    return x.like(1) / x.apply("sqrt")


def cbrt(x: Node) -> Node:
    size = magnitude(x)
    guess = _normal_exp(*_reduce(_log_of_parts(*_split(size)[:2]) * (1 / 3)))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)  # A step of Newton's method.
    return ((size > 0) & (size < np.inf)).select(signed_as(root, x), x)


def power(x: Node, y: Node) -> Node:
    size = magnitude(x)
    e, f, _ = _split(size)
    high, low = (_times_log32 if x.dtype.itemsize == 4 else _times_log64)(y, e, f)
    # Where the product is not finite, or is zero, the plain one has the right limit.
    regular = (size > 0) & (size < np.inf) & (magnitude(y) < np.inf)
    limit = where(size.eq(1) & y.eq(y), 0, y * _log_limits(size, (size - 1) * np.inf))
    value = _exp_of_sum(regular.select(high, limit), regular.select(low, 0))
    whole = y.apply("floor").eq(y)
    odd = whole & ~((y * 0.5).apply("floor") * 2).eq(y)
    value = odd.select(signed_as(value, x), value)
    value = where((x < 0) & (x > -np.inf) & ~whole, np.nan, value)
    return where(y.eq(0) | x.eq(1), 1, value)


def _times_log32(y: Node, e: Node, f: Node) -> tuple[Node, Node]:
    """y log(2^e (1 + f)) as a sum of two: `exp` needs more digits than one float32 has."""
    f = f.astype(F64)
    s = f / (f + 2)
    logarithm = fma(e.astype(F64), LN2, s * polynomial(s * s, (2, 2 / 3, *fits.ATANH[4])))
    product = y.astype(F64) * logarithm
    high = product.astype(y.dtype)
    return high, (product - high.astype(F64)).astype(y.dtype)


def _times_log64(y: Node, e: Node, f: Node) -> tuple[Node, Node]:
    """As `_times_log32`. The first two terms of 2 atanh(s) are summed without rounding."""
    inverse = f.like(1) / (f + 2)
    s = f * inverse
    s_high = head(s, 17)
    f_high = head(f, 26)
    s_low = (f - s_high * 2 - s_high * f_high - s_high * (f - f_high)) * inverse
    cube = s_high * s_high * s_high
    cube_high = head(cube, 26)
    cube_low = fma(s_low, fma(s, s + s_high, s_high * s_high), cube - cube_high)
    two_thirds = (2**27 // 3) / 2**26
    two_thirds_low = (2**27 % 3) / 3 / 2**26
    square = s * s
    rest = square * square * s * polynomial(square, fits.ATANH[8])
    rest = fma(cube_low, 2 / 3, fma(cube_high, two_thirds_low, rest))
    ln2_high, ln2_low = fits.LN2[8]
    low = fma(s_low, 2, fma(e, ln2_low, rest))
    high = e * ln2_high
    for term in (s_high * 2, cube_high * two_thirds):
        total = high + term
        low = low + (term - (total - high))
        high = total
    log_high = head(high + low, 26)
    y_high = head(y, 26)
    return y_high * log_high, fma(y - y_high, log_high, y * (high - log_high + low))


def _small_erf(x: Node) -> Node:
    return fma(x, polynomial(x * x, fits.ERF[x.dtype.itemsize]), x)


def _positive_erfc(x: Node) -> Node:
    x = at_most(x, 10 if x.dtype.itemsize == 4 else 28)
    ratio = (polynomial((x - 2) / (x + 2), fits.ERFC[x.dtype.itemsize]) + 1) / fma(x, 2, 1)
    high = head(x, (info(x).nmant + 1) // 2)
    small = (high - x) * (high + x)
    square = negative(high * high)
    total = square + small
    return _exp_of_sum(total, small - (total - square), ratio)


def erf(x: Node) -> Node:
    size = magnitude(x)
    if x.dtype.itemsize == 4:
        tail = _normal_exp(*_reduce(polynomial(at_most(size, 4) - 1, fits.LOG_ERFC[4])))
    else:
        tail = _positive_erfc(size)
    return signed_as((size >= 1).select(x.like(1) - tail, _small_erf(size)), x)


def erfc(x: Node) -> Node:
    tail = _positive_erfc(magnitude(x))
    far = (x < 0).select(x.like(2) - tail, tail)
    return (magnitude(x) < 0.5).select(x.like(1) - _small_erf(x), far)
