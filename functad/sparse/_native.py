"""Operations on rows that run as machine code on one CPU, and as plain JAX everywhere else.

Where a program runs, and whether it is exported, only a primitive's lowering rule can see. So each
operation is a primitive with two forms. Under `vmap` and differentiation it gives way to the plain.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from functad.codegen import Unsupported
from functad.core import (
    AxisData,
    Composite,
    batch_through,
    default_platform,
    jvp_through,
    rebind,
    transpose_through,
)
from functad.sparse._sharding import on_one_device
from functad.sparse._sizes import is_static
from functad.sparse._table import Places, take

Form = Callable[..., Sequence[jax.Array]]

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_CACHED_BYTES = 2**22  # XLA reads rows as fast from a table that fits the cache, and fuses that.


def suits(ids: jax.Array, *arrays: jax.Array) -> bool:
    """Whether a kernel could serve these row numbers and rows, as far as their types tell."""
    types = [jax.typeof(x) for x in (ids, *arrays)]
    return (
        default_platform() == "cpu"
        and jax.sharding.get_abstract_mesh().empty
        and all(t.sharding.mesh.empty and is_static(*t.shape) and t.size > 0 for t in types)
        and types[0].dtype == jnp.int32
        and types[0].size < 2**31 - 1
        and all(t.dtype.name in _FLOATS for t in types[1:])
    )


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def with_kernel(name: str, plain: Form, native: Form) -> Composite:
    """A primitive that computes `plain`: by `native` on one CPU, unless that is `Unsupported`."""
    primitive = Composite(name)

    def on_lists(params: dict[str, Any]) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
        return lambda operands: list(plain(*operands, **params))

    def types(*avals: jax.core.ShapedArray, **params: Any) -> list[jax.core.AbstractValue]:
        return jax.make_jaxpr(functools.partial(plain, **params))(*avals).out_avals

    def lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence:
        if on_one_device(ctx):
            with contextlib.suppress(Unsupported):
                return mlir.lower_fun(native)(ctx, *operands, **params)
        return mlir.lower_fun(plain)(ctx, *operands, **params)

    def jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple[list, list]:
        return jvp_through(on_lists(params), primals, tangents)

    def transpose(cotangents: Sequence, *operands: Any, **params: Any) -> list:
        return transpose_through(on_lists(params), cotangents, operands)

    def batch(axis: AxisData, operands: Sequence, dims: Sequence, **params: Any) -> tuple:
        return batch_through(on_lists(params), axis, operands, dims)

    primitive.def_expand(plain)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lower, platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def _take_natively(table: jax.Array, ids: jax.Array) -> list[jax.Array]:
    from functad.codegen import native

    return [native.take_rows(as_matrix(table), ids.ravel()).reshape(*ids.shape, *table.shape[1:])]


_take_p = with_kernel("functad_take_rows", lambda table, ids: [take(table, ids)], _take_natively)


def prefetching(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """As `rebind`, but a kernel does each `read` of whole rows from a large table."""
    if eqn.primitive.name != "gather":
        return rebind(eqn, inputs)
    table, corners = inputs
    if not suits(corners, table) or corners.shape[-1] != 1 or table.nbytes < _CACHED_BYTES:
        return rebind(eqn, inputs)
    places = Places.whole_rows(corners[..., 0], table.shape)
    is_read = (
        eqn.params["dimension_numbers"] == lax.GatherDimensionNumbers(*places.dimension_numbers())
        and tuple(eqn.params["slice_sizes"]) == (1, *table.shape[1:])
        and eqn.params["mode"] == lax.GatherScatterMode.CLIP
    )
    return _take_p.bind(table, places.rows) if is_read else rebind(eqn, inputs)
