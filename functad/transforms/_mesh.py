"""Run a function on the `Auto` twin of a mesh with `Explicit` axes, when it asks for that.

A sharded `Ragged` is computed by a `vmap` over devices. With explicit axes JAX can type neither
its gathers nor a `shard_map` that closes over parameters. The two meshes hold the same buffers, so
the arguments are relabelled on the way in and the results on the way out.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from functad.tree import flatten, is_tracer


class NeedsAutoAxes(TypeError):
    """Raised while tracing. The outermost `with_auto_axes` catches it and tries again."""


def _mesh_of(x: Any) -> Any:
    sharding = x.sharding if isinstance(x, jax.Array) and not is_tracer(x) else None
    return sharding.mesh if isinstance(sharding, NamedSharding) else None


def _relabel(tree: Any, old: Mesh, new: Mesh) -> Any:
    leaves, treedef = flatten(tree)
    move = lambda x: jax.device_put(x, x.sharding.update(mesh=new))
    return treedef.unflatten([move(x) if _mesh_of(x) == old else x for x in leaves])


def with_auto_axes(fun: Callable[..., Any]) -> Callable[..., Any]:
    asked = False

    @functools.wraps(fun)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nonlocal asked
        try:
            if not asked:
                return fun(*args, **kwargs)
        except NeedsAutoAxes:
            asked = True
        meshes = map(_mesh_of, flatten((args, kwargs))[0])
        mesh = next((mesh for mesh in meshes if mesh and mesh.explicit_axes), None)
        if mesh is None:
            return fun(*args, **kwargs)
        twin = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        current = jax.sharding.get_abstract_mesh()
        with jax.set_mesh(twin) if current.explicit_axes else contextlib.nullcontext():
            args, kwargs = _relabel((args, kwargs), mesh, twin)
            result = fun(*args, **kwargs)
        return _relabel(result, twin, mesh)

    return wrapped
