"""A transfer as a primitive. Its derivatives are in `_derivative.py`.

It stays one equation until the program is lowered, when the platform and the devices are known.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval

from functad.core import Flags, compat, compiled, refuse_custom_vjp, to_front
from functad.kernels._primitive import with_devices
from functad.kernels._sharding import mesh_of
from functad.kernels.particles import _dispatch, _sharding
from functad.kernels.particles._transfer import Transfer

transfer_p = core.Primitive("particle_transfer")
transfer_p.multiple_results = True


def pruned(spec: Transfer, used: Sequence[bool]) -> tuple[Transfer, Flags]:
    """The transfer that gives only the `used` results, and which operands it still needs."""
    jaxpr, read = partial_eval.dce_jaxpr(spec.jaxpr.jaxpr, list(used))
    # An operand that is not read may still be the only one that says how long a batch axis is.
    if not all(any(compress(marks, [True, *read])) for marks in spec.mapped):
        jaxpr, read = partial_eval.dce_jaxpr(spec.jaxpr.jaxpr, list(used), instantiate=True)
    needed = (True, *read)
    smaller = dataclasses.replace(
        spec,
        jaxpr=core.ClosedJaxpr(jaxpr, spec.jaxpr.consts),
        inputs=tuple(compress(spec.inputs, read)),
        outputs=tuple(compress(spec.outputs, used)),
        mapped=tuple(tuple(compress(marks, needed)) for marks in spec.mapped),
    )
    return smaller, needed


def _without_dead_code(
    used: list[bool], eqn: core.JaxprEqn
) -> tuple[list[bool], core.JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    spec, needed = pruned(eqn.params["spec"], used)
    inputs = list(compress(eqn.invars, needed))
    outputs = list(compress(eqn.outvars, used))
    return list(needed), eqn.replace(invars=inputs, outvars=outputs, params={"spec": spec})


def _types(*avals: Any, spec: Transfer) -> list[jax.core.ShapedArray]:
    varying = max((a.manual_axis_type for a in avals), key=lambda t: len(t.varying))
    pairs = zip(spec.result_types(avals), _sharding.result_shardings(spec, avals), strict=True)
    return [
        jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=varying)
        for (shape, dtype), sharding in pairs
    ]


def _lower(platform: str, ctx: Any, *values: Any, spec: Transfer) -> Any:
    if spec.primal is not None:
        refuse_custom_vjp(spec.jaxpr, spec.primal, "The function of this particle")
    context = ctx.module_context.axis_context
    mesh = mesh_of(ctx.avals_in)
    several = isinstance(context, mlir.ShardingContext) and context.num_devices > 1
    run = _dispatch.choose(spec, platform, ctx.module_context.lowering_parameters.for_export)
    if mesh.explicit_axes and not (several and mesh.auto_axes):
        run = functools.partial(_sharding.run_explicit, run, spec)
    else:
        # Backends make fresh arrays and loop over them, which these types would refuse.
        ctx = ctx.replace(avals_in=_plain(ctx.avals_in), avals_out=_plain(ctx.avals_out))
        if several:
            run = functools.partial(_sharding.run_auto, run, spec)
            module = ctx.module_context.replace(axis_context=with_devices(context, mesh))
            ctx = ctx.replace(module_context=module)
    return mlir.lower_fun(run, True)(ctx, *values)


def _plain(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, spec: Transfer) -> tuple[list, list]:
    args, batched = to_front(args, dims)
    results = transfer_p.bind(*args, spec=dataclasses.replace(spec, mapped=(batched, *spec.mapped)))
    return results, [0] * len(results)


transfer_p.def_impl(compiled(transfer_p))
transfer_p.def_abstract_eval(_types)
compat.def_dce_rule(transfer_p, _without_dead_code)
batching.primitive_batchers[transfer_p] = _batch
mlir.register_lowering(transfer_p, functools.partial(_lower, "non-CUDA"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(transfer_p, functools.partial(_lower, _platform), platform=_platform)
