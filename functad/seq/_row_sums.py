"""Segment sums of wide rows as machine code on a CPU, and the lookup that is their transpose.

XLA's scatter runs on one core, and adds to an array of zeros that it makes when the program starts.
A deep network holds one such array for each of its sums and lookups from then on.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from functad.codegen import with_kernel
from functad.core import default_platform
from functad.seq._columns import is_symbolic

_FEWEST_ENTRIES = 2**14  # A smaller sum is not worth compiling a kernel for.
_NARROWEST = 16


def is_plain_float(aval: Any) -> bool:
    """Whether a kernel could take an array of this type, and a sum of it may be split in parts."""
    return (
        aval.dtype in (np.float32, np.float64)
        and not (aval.sharding.mesh.explicit_axes or aval.sharding.mesh.manual_axes)
        and not any(map(is_symbolic, aval.shape))
    )


def _suits(x: jax.Array, ids: Any, size: int) -> bool:
    return (
        default_platform() == "cpu"
        and is_plain_float(jax.typeof(x))
        and not any(map(is_symbolic, (size, ids.size)))
        and ids.dtype == np.int32
        and size > 0
        and math.prod(x.shape[1:]) >= _NARROWEST
        and ids.size * math.prod(x.shape[1:]) >= _FEWEST_ENTRIES
    )


def segment_sum(x: jax.Array, ids: Any, size: int, *, indices_are_sorted: bool) -> jax.Array:
    """As `jax.ops.segment_sum`."""
    if not _suits(x, ids, size):
        return jax.ops.segment_sum(x, ids, size, indices_are_sorted=indices_are_sorted)
    return _sum_p.bind(x, ids, size=size)[0]


def take(table: jax.Array, ids: Any) -> jax.Array:
    """`table[ids]`, with zeros for a row outside the table. Its gradient is a `segment_sum`."""
    return (_take_p.bind if _suits(table, ids, table.shape[0]) else _take_plainly)(table, ids)[0]


def _take_plainly(table: jax.Array, ids: Any) -> list[jax.Array]:
    return [table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)]


def _sum_plainly(x: jax.Array, ids: jax.Array, *, size: int) -> list[jax.Array]:
    return [jax.ops.segment_sum(x, ids, size)]


def _sum_natively(x: jax.Array, ids: jax.Array, *, size: int) -> list[jax.Array]:
    from functad.codegen import native

    return [native.sum_rows(x.reshape(len(x), -1), ids, size).reshape(size, *x.shape[1:])]


def _jvp(primitive: core.Primitive, primals: Sequence, tangents: Sequence, **params: int) -> tuple:
    x, ids = primals
    tangent = ad.instantiate_zeros(tangents[0])
    return primitive.bind(x, ids, **params), primitive.bind(tangent, ids, **params)


def _transpose_sum(cotangents: Sequence, x: Any, ids: jax.Array, *, size: int) -> list:
    return [*_take_p.bind(ad.instantiate_zeros(cotangents[0]), ids), None]


def _transpose_take(cotangents: Sequence, table: Any, ids: jax.Array) -> list:
    size = table.aval.shape[0]
    return [*_sum_p.bind(ad.instantiate_zeros(cotangents[0]), ids, size=size), None]


_sum_p = with_kernel("functad_segment_sum", _sum_plainly, _sum_natively)
_take_p = with_kernel("functad_take", _take_plainly, _take_plainly)  # XLA can fuse a gather.
ad.primitive_jvps[_sum_p] = functools.partial(_jvp, _sum_p)
ad.primitive_jvps[_take_p] = functools.partial(_jvp, _take_p)
ad.primitive_transposes[_sum_p] = _transpose_sum
ad.primitive_transposes[_take_p] = _transpose_take
