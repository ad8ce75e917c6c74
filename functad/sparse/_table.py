"""Read and write a table's rows in place, on one device or many.

On a mesh, row numbers and the rows themselves are replicated. Each device then reads and writes
only the rows that it holds, and the one exchange is a sum of the rows that were read.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from functad.tree import is_tracer


def index_dtype(count: int) -> Any:
    """The type of the row numbers of a table, which include `count` itself as padding."""
    if count < 2**31:
        return jnp.int32
    if not jax.config.jax_enable_x64:  # type: ignore
        raise ValueError(
            f"A table of {count} rows needs 64-bit row numbers. Turn on jax_enable_x64."
        )
    return jnp.int64


def under(sharding: NamedSharding) -> contextlib.AbstractContextManager:
    """Work under the mesh of this sharding, if it has one."""
    mesh: Any = sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def placed(x: Any, sharding: NamedSharding) -> Any:
    """`x` with this sharding in its type."""
    if sharding.mesh.empty or jax.typeof(x).sharding == sharding:
        return x
    with under(sharding):
        return jax.sharding.reshard(x, sharding)


def replicated(x: Any) -> Any:
    """`x`, whole on every device of its mesh if it has one."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or not is_tracer(x):
        return _concrete_replicated(x)
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        return placed(x, whole)
    return lax.with_sharding_constraint(x, whole) if mesh.are_all_axes_auto else x


def _concrete_replicated(x: Any) -> Any:
    sharding = None if is_tracer(x) else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return jax.device_put(x, sharding.update(spec=PartitionSpec()))
    return x


def _explicit(table: Any) -> NamedSharding | None:
    sharding = jax.typeof(table).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _on_mesh(table: Any, fun: Callable[..., Any], whole: bool, *rest: Any) -> Any:
    """`fun(table, *rest)`, leaving it to the compiler to split the work on an explicit mesh."""
    rest = tuple(map(replicated, rest))
    if (sharding := _explicit(table)) is None:
        return fun(table, *rest)
    out = sharding.update(spec=PartitionSpec()) if whole else sharding
    with under(sharding):
        return jax.sharding.auto_axes(fun, out_sharding=out)(table, *rest)


def take(table: Any, ids: Any) -> jax.Array:
    """The rows `ids`. Padding reads the last row."""
    get = lambda t, i: jnp.asarray(t).at[i].get(mode="clip", wrap_negative_indices=False)
    return replicated(_on_mesh(table, get, True, ids))


def put(table: Any, ids: Any, rows: Any, *, add: bool = False) -> jax.Array:
    """The table with `rows` written at `ids`, or added there. Padding is dropped."""
    table = jnp.asarray(table)
    rows = rows.astype(table.dtype)

    def scatter(table: Any, ids: Any, rows: Any) -> Any:
        write = table.at[ids].add if add else table.at[ids].set
        return write(rows, mode="drop", wrap_negative_indices=False)

    if not ids.size:
        return table
    if table.dtype.itemsize < 4 and not add and jax.typeof(table).sharding.mesh.size <= 1:
        return _put_narrow(table, ids, rows)
    return _on_mesh(table, scatter, False, ids, rows)


@jax.jit
def _put_narrow(table: Any, ids: Any, rows: Any) -> Any:
    """Some releases of XLA scatter into a 16-bit table on a CPU through a float32 copy of it."""

    def by_row(table: Any) -> Any:
        write = lambda k, table: lax.dynamic_update_index_in_dim(table, rows[k], ids[k], 0)
        return lax.fori_loop(0, jnp.sum(ids < len(table)), write, table)  # Padding comes last.

    return lax.platform_dependent(
        table, cpu=by_row, default=lambda table: table.at[ids].set(rows, mode="drop")
    )
