"""Which rows a kernel for one CPU can serve, and the lookup that uses such a kernel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.codegen import with_kernel
from functad.core import default_platform, rebind
from functad.sparse._sizes import is_static
from functad.sparse._table import Places, take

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
