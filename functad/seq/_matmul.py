"""The product of a long column with a layer's weights, as machine code on a CPU.

It is two primitives, each of which has the other in its transpose. So the gradient for the weights
is machine code too, as is every higher derivative.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from functad.codegen import with_kernel
from functad.core import default_platform
from functad.seq._columns import is_symbolic

_MOST_WEIGHTS = 2**16  # XLA is as fast for a wider layer, whose weights it must pack anyway.
_FEWEST_PRODUCTS = 2**17  # A smaller product is not worth compiling a kernel for.
_FEW = 8  # A product over so few entries is written out, so that XLA fuses it with what follows.
_NARROWEST = 8  # A narrower result leaves most vector lanes empty.


def matmul(x: jax.Array, weights: jax.Array, *, precision: Any) -> jax.Array:
    """`x @ weights`, for a matrix of weights with the dtype of `x`."""
    suits = (
        default_platform() == "cpu"
        and not is_symbolic(x.size)
        and weights.size <= _MOST_WEIGHTS
        and weights.shape[1] >= _NARROWEST
        and x.size * weights.shape[1] >= _FEWEST_PRODUCTS
    )
    if not suits:
        return jnp.matmul(x, weights, precision=precision)
    [rows] = _rows_p.bind(x.reshape(-1, len(weights)), weights, precision=precision)
    return rows.reshape(*x.shape[:-1], weights.shape[1])


def _rows_plainly(x: jax.Array, weights: jax.Array, *, precision: Any) -> list[jax.Array]:
    return [jnp.matmul(x, weights, precision=precision)]


def _outer_plainly(x: jax.Array, y: jax.Array, *, precision: Any) -> list[jax.Array]:
    return [jnp.tensordot(x, y, (0, 0), precision=precision)]


def _rows_natively(x: jax.Array, weights: jax.Array, **_: Any) -> list[jax.Array]:
    if len(weights) <= _FEW:
        terms = (x[:, k, None] * row[None] for k, row in enumerate(weights))
        return [functools.reduce(jnp.add, terms)]
    from functad.codegen import native

    return [native.rows_times_matrix(x, weights)]


def _outer_natively(x: jax.Array, y: jax.Array, **_: Any) -> list[jax.Array]:
    from functad.codegen import native

    return [native.sum_outer_products(x, y)]


def _jvp(primitive: core.Primitive, primals: Sequence, tangents: Sequence, **params: Any) -> tuple:
    (a, b), (da, db) = primals, tangents
    moving = [pair for pair in ((da, b), (a, db)) if ad.Zero not in map(type, pair)]
    terms = [primitive.bind(*pair, **params)[0] for pair in moving]
    [out] = primitive.bind(a, b, **params)
    zero = ad.Zero(jax.typeof(out).to_tangent_aval())
    return [out], [functools.reduce(jnp.add, terms) if terms else zero]


def _transpose_rows(cotangents: Sequence, x: Any, weights: Any, *, precision: Any) -> list:
    [cotangent] = map(ad.instantiate_zeros, cotangents)
    if ad.is_undefined_primal(x):
        return [matmul(cotangent, weights.T, precision=precision), None]
    return [None, *_outer_p.bind(x, cotangent, precision=precision)]


def _transpose_outer(cotangents: Sequence, x: Any, y: Any, *, precision: Any) -> list:
    [cotangent] = map(ad.instantiate_zeros, cotangents)
    if ad.is_undefined_primal(x):
        return [matmul(y, cotangent.T, precision=precision), None]
    return [None, matmul(x, cotangent, precision=precision)]


_rows_p = with_kernel("functad_matmul", _rows_plainly, _rows_natively)
_outer_p = with_kernel("functad_sum_outer_products", _outer_plainly, _outer_natively)
ad.primitive_jvps[_rows_p] = functools.partial(_jvp, _rows_p)
ad.primitive_jvps[_outer_p] = functools.partial(_jvp, _outer_p)
ad.primitive_transposes[_rows_p] = _transpose_rows
ad.primitive_transposes[_outer_p] = _transpose_outer
