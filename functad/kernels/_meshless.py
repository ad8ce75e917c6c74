"""Trace a cell so that its types name no mesh.

A cell is traced where the stencil is called, but runs inside one device's block, where those types
would be refused. They come from the mesh in context, and from the values that the cell closes over.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, use_abstract_mesh

from functad.core import Traced, abstract, compat, evaluate, is_custom, rebind, trace

NO_MESH = AbstractMesh((), ())
_CASTS = ("pvary", "reshard")


def trace_without_mesh(fun: Callable[..., Any], *args: Any) -> Traced:
    # Inside `shard_map`, closed-over values can be used only with their mesh in context.
    current = jax.sharding.get_abstract_mesh()
    context = current if current.manual_axes else NO_MESH
    with use_abstract_mesh(context):
        traced = trace(fun, *args)
    if all(aval.sharding.mesh.empty for aval in traced.jaxpr.in_avals) and context.empty:  # type: ignore
        return traced
    return dataclasses.replace(traced, jaxpr=_strip(traced.jaxpr, context))


def _strip(x: Any, context: AbstractMesh | None) -> Any:
    """A jaxpr, or a parameter of an equation, without its meshes.

    `context` is the mesh that it was traced in, or `None` if it will not be differentiated.
    """
    if isinstance(x, NamedSharding):
        return None
    if type(x) is tuple:
        return tuple(_strip(part, context) for part in x)
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return x

    def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        # A literal's type names the mesh too.
        pairs: Any = zip(inputs, eqn.invars, strict=True)
        inputs = [
            np.asarray(x, abstract(v.aval).dtype) if isinstance(v, core.Literal) else x
            for x, v in pairs
        ]
        if eqn.primitive.name in _CASTS:
            return inputs
        if eqn.primitive.name == "jit":
            return evaluate(eqn.params["jaxpr"], inputs, rule)
        if is_custom(eqn):
            if context is None:
                return evaluate(eqn.params["call_jaxpr"], inputs, rule)
            return _custom(eqn, context)(*inputs)
        params = {name: _strip(value, context) for name, value in eqn.params.items()}
        return rebind(eqn.replace(params=params), inputs)

    with use_abstract_mesh(NO_MESH):
        avals = map(abstract, compat.closed(x).in_avals)
        new = jax.make_jaxpr(lambda *xs: evaluate(x, xs, rule))(*avals)
    return new if hasattr(x, "consts") else new.jaxpr


def _custom(eqn: core.JaxprEqn, context: AbstractMesh) -> Callable[..., Any]:
    """A custom derivative is traced later, on the old types. So trace it now, and strip that."""
    floats = lambda xs: [x for x in xs if jnp.issubdtype(x.dtype, jnp.inexact)]
    ins, outs = ([v.aval for v in atoms] for atoms in (eqn.invars, eqn.outvars))

    def pull_back(xs: list[Any], cotangents: list[Any]) -> list[Any]:
        return floats(jax.vjp(lambda *xs: floats(rebind(eqn, xs)), *xs)[1](cotangents))

    with use_abstract_mesh(context):
        backward = _strip(jax.make_jaxpr(pull_back)(ins, floats(outs)), None)
    forward = _strip(eqn.params["call_jaxpr"], None)

    def bwd(xs: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        take = iter(evaluate(backward, [*xs, *floats(cotangents)])).__next__
        return tuple(take() if floats([x]) else None for x in xs)

    fun = jax.custom_vjp(lambda *xs: evaluate(forward, xs))
    fun.defvjp(lambda *xs: (evaluate(forward, xs), xs), bwd)
    return fun
