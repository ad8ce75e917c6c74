"""Run a function on the `Auto` twin of a mesh with `Explicit` axes, when it asks for that.

A sharded `Ragged` is computed by a `vmap` over devices. With explicit axes JAX can type neither
its gathers nor a `shard_map` that closes over parameters. The *twin* is the same mesh with `Auto`
axes. The two meshes hold the same buffers, so the arguments are only relabelled on the way in, and
the results on the way out.
"""

import contextlib
import functools
from collections.abc import Callable

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from functad.tree import Mutable, PyTree, Watch, flatten, is_tracer, write_back


class NeedsAutoAxes(TypeError):
    """Raised while tracing. The outermost `with_auto_axes` catches it and tries again."""


def with_auto_axes(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Make a function that calls `fun`, on the twin mesh once `fun` has raised `NeedsAutoAxes`."""
    asked = False

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        nonlocal asked
        try:
            if not asked:
                return fun(*args, **kwargs)
        except NeedsAutoAxes:
            asked = True
        return _call_on_twin(fun, args, kwargs)

    return wrapped


def _call_on_twin(
    fun: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> PyTree:
    originals: list[Mutable] = []
    leaves, treedef = flatten((args, kwargs), objects=originals)
    mesh = next((mesh for mesh in map(_mesh_of, leaves) if mesh and mesh.explicit_axes), None)
    if mesh is None:
        return fun(*args, **kwargs)
    twin = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    current = jax.sharding.get_abstract_mesh()
    with jax.set_mesh(twin) if current.explicit_axes else contextlib.nullcontext():
        copies: list[Mutable] = []
        args, kwargs = treedef.unflatten([_relabel(x, mesh, twin) for x in leaves], copies)
        watch = Watch(copies)
        leaves, treedef = flatten((fun(*args, **kwargs), watch.changes()))
    result, changes = treedef.unflatten([_relabel(x, twin, mesh) for x in leaves])
    write_back(originals, changes)
    return result


def _mesh_of(x: object) -> Mesh | None:
    sharding = x.sharding if isinstance(x, jax.Array) and not is_tracer(x) else None
    return sharding.mesh if isinstance(sharding, NamedSharding) else None  # type: ignore


def _relabel(x: jax.Array, old: Mesh, new: Mesh) -> jax.Array:
    if _mesh_of(x) != old:
        return x
    return jax.device_put(x, x.sharding.update(mesh=new))  # type: ignore
