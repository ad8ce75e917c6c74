"""A stencil's two passes as primitives. Their derivatives are in `_derivative.py`.

Being primitives, they stay one equation each until the program is lowered, which is when the
platform and the number of devices are known. `Pass` says what their operands are.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from functad.core import compiled, refuse_custom_vjp, to_front
from functad.kernels import _dispatch, _sharding
from functad.kernels._pass import Pass


def harmonize(inputs: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, make all inputs vary alike, so that JAX sums shared gradients."""
    arrays = [jnp.asarray(x) for x in inputs]
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - v, key=str)) for v in varying]
    return [lax.pcast(x, m, to="varying") if m else x for x, m in zip(arrays, missing, strict=True)]


def _types(*avals: Any, spec: Pass) -> list[Any]:
    varying = max((a.manual_axis_type for a in avals), key=lambda t: len(t.varying))
    pairs = zip(spec.result_types(avals), _sharding.result_shardings(spec, avals), strict=True)
    return [
        jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=varying)
        for (shape, dtype), sharding in pairs
    ]


def _lower(platform: str, ctx: Any, *values: Any, spec: Pass) -> Any:
    if spec.origin is not None:
        refuse_custom_vjp(spec.cell.jaxpr, spec.origin.spec.cell.jaxpr, "The cell of this stencil")
    if spec.backend == "auto" and platform == "cpu" and _is_export(ctx):
        spec = dataclasses.replace(spec, backend="xla")  # Machine code lives only in this process.
    context = ctx.module_context.axis_context
    mesh = _sharding.mesh_of(ctx.avals_in)
    several = isinstance(context, mlir.ShardingContext) and context.num_devices > 1
    run: Callable[..., Any] = lambda spec, platform, *xs: _dispatch.run(spec, platform, xs)
    if mesh.explicit_axes and not (several and mesh.auto_axes):
        run = _sharding.run_explicit
    else:
        # A backend's loops start from new arrays, whose types would not match types with a mesh.
        plain = lambda avals: [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]
        ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        if several:
            run, module = _sharding.run_auto, ctx.module_context
            ctx = ctx.replace(
                module_context=module.replace(axis_context=with_devices(context, mesh))
            )
    return mlir.lower_fun(lambda *xs: run(spec, platform, *xs), True)(ctx, *values)


def _is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def with_devices(context: Any, mesh: Any) -> Any:
    """The context that `custom_partitioning` needs, which has devices and a mesh.

    JAX supplies devices only to programs in which it saw that primitive before lowering. They
    serve to name the axes of the compiler's shardings, for which any devices do.
    """
    count, mesh = context.num_devices, context.abstract_mesh or mesh
    if mesh.empty or mesh.size != count:  # An axis for each prime factor fits any split.
        sizes = []
        while count > 1:
            sizes.append(next(p for p in range(2, count + 1) if count % p == 0))
            count //= sizes[-1]
        mesh = jax.sharding.AbstractMesh(tuple(sizes), tuple(f"x{i}" for i in range(len(sizes))))
    devices = context.device_assignment or tuple((jax.devices() * mesh.size)[: mesh.size])
    return dataclasses.replace(context, device_assignment=devices, abstract_mesh=mesh)


def _batch(
    primitive: core.Primitive, args: Sequence[Any], dims: Sequence[int | None], *, spec: Pass
) -> tuple[list, list[int]]:
    args, batched = to_front(args, dims)
    results = primitive.bind(*args, spec=spec.under_vmap(batched))
    return results, [0] * len(results)


def _define(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(compiled(primitive))
    primitive.def_abstract_eval(_types)
    mlir.register_lowering(primitive, functools.partial(_lower, "non-CUDA"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


stencil_p = _define("stencil")
stencil_vjp_p = _define("stencil_vjp")
