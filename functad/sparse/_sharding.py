"""Where row numbers and rows lie when a table is spread over several devices.

Row numbers and the rows themselves are replicated. Each device then reads and writes only the rows
that it holds, and the one exchange between devices is a sum of the rows that were read.
"""

import contextlib
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from functad.tree import PyTree, is_tracer


def under(sharding: NamedSharding) -> contextlib.AbstractContextManager:
    """Work under the mesh of this sharding, if it has one."""
    if sharding.mesh.empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh)


def placed(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`x` with this sharding in its type."""
    if sharding.mesh.empty or jax.typeof(x).sharding == sharding:
        return x
    with under(sharding):
        return jax.sharding.reshard(x, sharding)


def everywhere(x: jax.Array) -> NamedSharding:
    """The sharding that replicates an array over the mesh of `x`."""
    return jax.typeof(x).sharding.update(spec=PartitionSpec())


def replicated(x: jax.Array) -> jax.Array:
    """`x`, whole on every device of its mesh if it has one."""
    if not is_tracer(x):
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, NamedSharding):
            return jax.device_put(x, sharding.update(spec=PartitionSpec()))
        return x
    mesh = jax.typeof(x).sharding.mesh
    if mesh.explicit_axes:
        return placed(x, everywhere(x))
    if not mesh.empty and mesh.are_all_axes_auto:
        return lax.with_sharding_constraint(x, everywhere(x))
    return x


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, the arrays typed as varying over each mesh axis that any of them does."""
    each = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*each)
    return [
        x if axes == every else lax.pcast(x, tuple(every - axes), to="varying")
        for x, axes in zip(arrays, each, strict=True)
    ]


def on_mesh(
    fun: Callable[..., jax.Array], table: jax.Array, *rest: PyTree, out: NamedSharding
) -> jax.Array:
    """`fun(table, *rest)` with `rest` replicated, and the compiler left to split the work.

    On explicit axes JAX refuses to index a sharded array unless it is told the result's sharding.
    """
    rest = jax.tree.map(replicated, rest)
    if not out.mesh.explicit_axes:
        return fun(table, *rest)
    with under(out):
        return jax.sharding.auto_axes(fun, out_sharding=out)(table, *rest)  # type: ignore
