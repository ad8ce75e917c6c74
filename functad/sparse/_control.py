"""Follow tables into `jit`, `checkpoint`, `scan`, `cond`, `while` and custom derivatives.

Each rule builds the same construct again round a rewritten body, which closes over the views and
also returns the rows that it touched.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import primitives

from functad.core import compat, rebind
from functad.sparse._rewrite import Probes, Rewrite, Rule, Sites, below, within
from functad.sparse._view import is_view

Eqn = core.JaxprEqn


def _arrays(rewrite: Rewrite, eqn: Eqn, jaxpr: Any, inputs: Sequence[Any], probes: Probes) -> Any:
    """Run a body whose outputs must be arrays."""
    outs, ids = rewrite.run(jaxpr, inputs, probes)
    return rewrite.densify(eqn, outs, compat.closed(jaxpr).jaxpr.outvars), ids


def _checkpoint(rewrite: Rewrite, eqn: Eqn, inputs: list[Any], probes: Probes) -> Any:
    body = lambda: _arrays(rewrite, eqn, eqn.params["jaxpr"], inputs, probes)
    prevent_cse = bool(eqn.params["prevent_cse"])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])()  # type: ignore


class Carry:
    """A loop's carry, less the views that its body hands on untouched."""

    def __init__(
        self, rewrite: Rewrite, eqn: Eqn, values: Sequence[Any], ins: Sequence, outs: Sequence
    ) -> None:
        self.rewrite, self.eqn, self.atoms, self.values = rewrite, eqn, outs, values
        self.fixed = [is_view(x) and i is o for x, i, o in zip(values, ins, outs, strict=True)]
        self.init = self.drop(values)

    def drop(self, values: Sequence[Any]) -> list[Any]:
        moving = [None if fixed else x for x, fixed in zip(values, self.fixed, strict=True)]
        return self.rewrite.densify(self.eqn, moving, self.atoms)

    def fill(self, moving: Sequence[Any]) -> list[Any]:
        return [old if new is None else new for old, new in zip(self.values, moving, strict=True)]


def _scan(rewrite: Rewrite, eqn: Eqn, inputs: list[Any], probes: Probes) -> Any:
    jaxpr, (fixed, carried) = eqn.params["jaxpr"], compat.scan_counts(eqn)
    split, body = fixed + carried, compat.closed(jaxpr).jaxpr
    ins, outs = body.invars[fixed:split], body.outvars[:carried]
    carry = Carry(rewrite, eqn, inputs[fixed:split], ins, outs)
    stacked = isinstance(probes, dict)

    def step(state: list[Any], given: Any) -> Any:
        args = [*inputs[:fixed], *carry.fill(state), *given[0]]
        outs, ids = rewrite.run(jaxpr, args, given[1] if stacked else probes)
        ys = rewrite.densify(eqn, outs[carried:], body.outvars[carried:])
        return carry.drop(outs[:carried]), (ys, ids)

    xs = rewrite.densify(eqn, inputs[split:], eqn.invars[split:]), probes if stacked else None
    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    state, (ys, ids) = lax.scan(step, carry.init, xs, **options)
    return [*carry.fill(state), *ys], ids


def untouched(rewrite: Rewrite, like: Sites) -> Sites:
    """The ids of lookups that did not run."""
    return {key: jnp.full(x.shape, rewrite.counts[key[-1]], x.dtype) for key, x in like.items()}


def _cond(rewrite: Rewrite, eqn: Eqn, inputs: list[Any], probes: Probes) -> Any:
    def branch(n: int, others: Sites) -> Any:
        outs, ids = _arrays(rewrite, eqn, eqn.params["branches"][n], inputs[1:], below(probes, n))
        return outs, untouched(rewrite, others) | within(n, ids)

    numbers, every = range(len(eqn.params["branches"])), {}
    for n in numbers:
        every |= jax.eval_shape(functools.partial(branch, n, {}))[1]
    return lax.switch(inputs[0], [functools.partial(branch, n, every) for n in numbers])


def _while(rewrite: Rewrite, eqn: Eqn, inputs: list[Any], probes: Probes) -> Any:
    """JAX has no reverse mode for `while`, so its lookups touch no row.

    They share the spare probe. If the loss needs their derivative, JAX then raises the same error
    as for a dense gradient.
    """
    first = eqn.params["cond_nconsts"]
    fixed, jaxpr = first + eqn.params["body_nconsts"], eqn.params["body_jaxpr"]
    body = compat.closed(jaxpr).jaxpr
    carry = Carry(rewrite, eqn, inputs[fixed:], body.invars[fixed - first :], body.outvars)

    def going(state: list[Any]) -> Any:
        args = [*inputs[:first], *carry.fill(state)]
        return rewrite.run(eqn.params["cond_jaxpr"], args, None)[0][0]

    def step(state: list[Any]) -> Any:
        args = [*inputs[first:fixed], *carry.fill(state)]
        new, go = carry.drop(rewrite.run(jaxpr, args, rewrite.spare)[0]), going(state)
        if not jnp.ndim(go):
            return new
        # Under vmap each lane has its own condition, and those that have ended are held.
        hold = lambda a, b: jnp.where(jnp.expand_dims(go, range(go.ndim, a.ndim)), a, b)
        return jax.tree.map(hold, new, state)

    return carry.fill(lax.while_loop(lambda state: jnp.any(going(state)), step, carry.init)), {}


def _with_rule(fun: Any, rule: Any) -> Any:
    fun = jax.custom_jvp(fun)
    fun.defjvp(rule, symbolic_zeros=True)
    return fun


# Unlike stop_gradient, these act on one differentiation only, so second derivatives stay right.
_value = _with_rule(lambda x: x, lambda p, t: (p[0], SymbolicZero(jax.typeof(t[0]))))
_tangent = _with_rule(jnp.zeros_like, lambda p, t: (jnp.zeros_like(p[0]), t[0]))
_join = _with_rule(lambda value, tangent: value, lambda p, t: (p[0], t[1]))


def _custom_jvp(rewrite: Rewrite, eqn: Eqn, inputs: list[Any], probes: Probes) -> Any:
    """The user's rule looks rows up in the table's tangent, so that is where the probes go."""
    tracked = [is_view(x) and x.number is not None and not x.stopped for x in inputs]
    if not any(tracked) or any(tracked[: eqn.params["num_consts"]]):  # No rule covers a closure.
        return None
    inexact = lambda atom: jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    moving = [
        i
        for i in range(eqn.params["num_consts"], len(inputs))
        if inexact(eqn.invars[i]) and not getattr(inputs[i], "stopped", False)
    ]
    floats = [i for i, atom in enumerate(eqn.outvars) if inexact(atom)]

    def both(values: list[Any], tangents: list[Any]) -> Any:
        def call(*chosen: Any) -> Any:
            given = dict(enumerate(values)) | dict(zip(moving, chosen, strict=True))
            outs = rebind(eqn, list(given.values()))
            return [outs[i] for i in floats], outs

        return jax.jvp(call, [values[i] for i in moving], tangents, has_aux=True)[1:]

    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]  # type: ignore
    jaxpr = jax.make_jaxpr(both)(shapes, [shapes[i] for i in moving])
    values = [
        x.but(number=None) if is_view(x) else _value(x) if i in moving else x
        for i, x in enumerate(inputs)
    ]
    tangents = [
        x.but(zero=True) if is_view(x) else _tangent(x) for x in (inputs[i] for i in moving)
    ]
    outs, ids = _arrays(rewrite, eqn, jaxpr, values + tangents, probes)
    results = outs[len(floats) :]
    for i, tangent in zip(floats, outs, strict=False):
        results[i] = _join(results[i], tangent)
    return results, ids


RULES: dict[str, Rule] = {
    "jit": lambda rewrite, eqn, inputs, probes: rewrite.run(eqn.params["jaxpr"], inputs, probes),
    "closed_call": lambda rewrite, eqn, *rest: rewrite.run(eqn.params["call_jaxpr"], *rest),
    primitives.remat_p.name: _checkpoint,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "custom_jvp_call": _custom_jvp,
}
