"""Trace a cell so that its types name no mesh.

A cell is traced where the stencil is called, but runs inside one device's block, where those types
would be refused. They come from the mesh in context, and from the values that the cell closes over.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, use_abstract_mesh

from functad.core import (
    Traced,
    abstract,
    compat,
    evaluate,
    fill,
    is_custom,
    jvp_through,
    nonzero,
    only,
    pull_back,
    rebind,
    scatter,
    trace,
)
from functad.tree import is_inexact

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


def _strip(x: Any, context: AbstractMesh, now: bool = True) -> Any:
    """A jaxpr, or a parameter of an equation, without its meshes.

    `context` is the mesh that it was traced in. Custom derivative rules must be traced in that mesh
    too. Inside `shard_map` that is possible only during this call, so `now` traces them at once.
    A rule may call its own function, which would never end, so the rules inside a rule are traced
    only when a second derivative asks for them.
    """
    if isinstance(x, NamedSharding):
        return None
    if type(x) is tuple:
        return tuple(_strip(part, context, now) for part in x)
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
            rebuild = _custom_jvp if eqn.primitive.name == "custom_jvp_call" else _custom_vjp
            return rebuild(eqn, context, now)(*inputs)
        params = {name: _strip(value, context, now) for name, value in eqn.params.items()}
        return rebind(eqn.replace(params=params), inputs)

    with use_abstract_mesh(NO_MESH):
        avals = map(abstract, compat.closed(x).in_avals)
        new = jax.make_jaxpr(lambda *xs: evaluate(x, xs, rule))(*avals)
    return new if hasattr(x, "consts") else new.jaxpr


def _rule_on_demand(
    trace: Callable[[], core.ClosedJaxpr], context: AbstractMesh, now: bool
) -> Callable[[], core.ClosedJaxpr]:
    @functools.cache
    def rule() -> core.ClosedJaxpr:
        with use_abstract_mesh(context):
            return _strip(trace(), context, now=False)

    if now:
        rule()
    return rule


def _custom_jvp(eqn: core.JaxprEqn, context: AbstractMesh, now: bool) -> Callable[..., Any]:
    types = [atom.aval for atom in eqn.invars]
    floats = [is_inexact(x) and n >= eqn.params["num_consts"] for n, x in enumerate(types)]

    def both(xs: list[Any], tangents: list[Any]) -> Any:
        outs, slopes = jvp_through(functools.partial(rebind, eqn), xs, tangents)
        return outs, nonzero(slopes)

    def trace() -> core.ClosedJaxpr:
        return jax.make_jaxpr(both)(types, only(types, floats))

    primal = _strip(eqn.params["call_jaxpr"], context, now=False)
    rule = _rule_on_demand(trace, context, now)

    def jvp(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list, list]:
        found = evaluate(rule(), [*xs, *compress(tangents, floats)])
        outs = found[: len(eqn.outvars)]
        slopes = scatter(found[len(outs) :], [is_inexact(x) for x in outs])
        return outs, fill(slopes, [np.zeros(np.shape(x), jax.dtypes.float0) for x in outs])

    fun = jax.custom_jvp(lambda *xs: evaluate(primal, xs))
    fun.defjvp(jvp)
    return fun


def _custom_vjp(eqn: core.JaxprEqn, context: AbstractMesh, now: bool) -> Callable[..., Any]:
    types = [atom.aval for atom in eqn.invars]
    floats = [is_inexact(x) and n >= eqn.params["num_consts"] for n, x in enumerate(types)]
    results = [atom.aval for atom in eqn.outvars]
    given = list(map(is_inexact, results))

    def gradients(xs: list[Any], cotangents: list[Any]) -> list[Any]:
        return pull_back(functools.partial(rebind, eqn), xs, floats, cotangents)

    def trace() -> core.ClosedJaxpr:
        return jax.make_jaxpr(gradients)(types, only(results, given))

    primal = _strip(eqn.params["call_jaxpr"], context, now=False)
    rule = _rule_on_demand(trace, context, now)

    def bwd(xs: Sequence[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        return tuple(scatter(evaluate(rule(), [*xs, *compress(cotangents, given)]), floats))

    def values(*xs: Any) -> list[Any]:
        return evaluate(primal, xs)

    values.__name__ = values.__qualname__ = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    fun = jax.custom_vjp(values)
    fun.defvjp(lambda *xs: (values(*xs), xs), bwd)
    return fun
