"""Run a traced body in a lane. JAX's batching of `cond` and of custom rules needs help."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from functad.core import abstract, evaluate, gate, rebind, within
from functad.seq import _scope
from functad.seq._collective import Op, by_lane, collective_p
from functad.seq._columns import zero_unless
from functad.seq._lanes import Body, guard
from functad.tree import is_inexact


def body_of(jaxpr: Any, is_item: Sequence[bool], column_out: Sequence[bool]) -> Body:
    fun = lambda real, *inputs: evaluate(jaxpr, inputs, functools.partial(_rule, real))
    return Body(fun, is_item, column_out, [abstract(aval) for aval in jaxpr.out_avals])


def _has_lists(eqn: core.JaxprEqn) -> bool:
    return any(inner.primitive is collective_p for inner in within(eqn))


def _rule(real: Any, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    if _scope.depth() == 0:
        return rebind(eqn, inputs)
    rules = [e for e in within(eqn) if e.primitive is primitives.custom_vjp_call_p]
    if any(map(_has_lists, rules)):
        return _custom_vjp(eqn, real, inputs)
    if eqn.primitive is primitives.cond_p and _has_lists(eqn) and _is_batched(inputs[0]):
        return _cond(eqn, inputs[0], inputs[1:])
    if eqn.primitive is primitives.jit_p and (rules or _has_lists(eqn)):
        return evaluate(eqn.params["jaxpr"], inputs, functools.partial(_rule, real))
    if rules:  # A rule need not be linear, and may make something of a copy's zero cotangent.
        inputs = [gate(real, x) if is_inexact(x) and _is_batched(x) else x for x in inputs]
    return rebind(eqn, inputs)


def _cond(eqn: core.JaxprEqn, index: Any, inputs: list[Any]) -> list[Any]:
    """JAX would broadcast every operand of a batched `cond`, the flat columns too."""
    results = []
    for i, branch in enumerate(eqn.params["branches"]):
        body = body_of(branch, [False] * len(inputs), [False] * len(eqn.outvars))
        results.append(guard(body, index == i, inputs))
    return [jax.lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _is_batched(x: Any) -> bool:
    seen = []
    probe = jax.custom_batching.custom_vmap(lambda x: x)
    probe.def_vmap(lambda _, batched, x: seen.append(batched[0]) or (x, batched[0]))
    probe(jax.lax.stop_gradient(x))
    return any(seen)


def _custom_vjp(eqn: core.JaxprEqn, real: Any, inputs: list[Any]) -> list[Any]:
    """JAX sums a custom rule's gradients over the lanes, and a copy would count its list again.

    So the rule is applied to all lanes at once, from outside the `vmap`.
    """
    depth = _scope.depth()
    floats = [i for i, x in enumerate(inputs) if is_inexact(x)]
    wanted = [j for j, v in enumerate(eqn.outvars) if is_inexact(v.aval)]
    ops = [inner.params["op"] for inner in within(eqn) if inner.primitive is collective_p]
    capacities = {x.shape[:1] for op in ops for x in itertools.compress(op.out, op.column_out)}
    # Any other result that is the same in all lanes is broadcast, so each has its own cotangent.
    shared = [
        not _is_batched(x) and (not is_inexact(x) or x.shape[:1] in capacities)
        for x in rebind(eqn, jax.lax.stop_gradient(inputs))
    ]
    out_axes = [None if flag else 0 for flag in shared]

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        axis, in_axes = _scope.Axis(depth, _scope.depth()), [0 if b else None for b in batched[2:]]

        def over_lanes(fun: Any, in_axes: Any, out_axes: Any, *args: Any) -> Any:
            with _scope.at_depth(depth):
                return jax.vmap(fun, in_axes, out_axes, axis, lanes)(*args)

        def forward(real: Any, xs: list[Any]) -> list[Any]:
            return over_lanes(functools.partial(rebind, eqn), (in_axes,), out_axes, xs)

        def pull(real: Any, xs: list[Any], cts: list[Any]) -> tuple[dict, dict]:
            def fun(moving: dict[int, Any]) -> list[Any]:
                results = rebind(eqn, [moving.get(i, x) for i, x in enumerate(xs)])
                return [results[j] for j in wanted]

            (found,) = jax.vjp(fun, {i: xs[i] for i in floats})[1](cts)
            each = [i for i in floats if batched[2 + i] or _is_batched(found[i])]
            return {i: zero_unless(real, found.pop(i)) for i in each}, found

        def backward(saved: Any, cts: list[Any]) -> tuple[None, list[Any]]:
            axes, cts = (0, in_axes, [out_axes[j] for j in wanted]), [cts[j] for j in wanted]
            each, found = over_lanes(pull, axes, (0, None), *saved, cts)
            found |= {i: g if batched[2 + i] else g.sum(0) for i, g in each.items()}
            return None, [found.get(i) for i in range(len(eqn.invars))]

        call = jax.custom_vjp(forward)
        call.defvjp(lambda *args: (forward(*args), args), backward)
        return call(by_lane(args[1], batched[1], lanes), args[2:])

    out = [abstract(v.aval) for v in eqn.outvars]
    return Op(run, depth, [False] * (2 + len(inputs)), shared, out)(np.int32(0), real, *inputs)
