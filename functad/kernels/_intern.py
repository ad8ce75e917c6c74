"""Give equal programs one jaxpr object, so that JAX's caches, which go by identity, find them.

A cell is traced anew on each call: it may close over anything, and a trace kept from an earlier
call would hold old values and give them no gradient. Compiling anew is what must be avoided.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from functad import _compat
from functad.transforms._jaxpr import abstract, equations, evaluate

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def intern(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """An earlier jaxpr with the same values and derivatives, if there is one; else this one."""
    try:
        key = _key(jaxpr)
        if any(eqn.primitive.name in _CUSTOM for eqn in equations(jaxpr)):
            # Custom rules are fresh closures each time, so compare what they compute.
            key = key, _key(_derivative(jaxpr))
        return _slot(key).setdefault("jaxpr", jaxpr)
    except (TypeError, ValueError, NotImplementedError):
        return jaxpr  # It holds something unhashable, or has no derivative.


@functools.lru_cache(maxsize=512)
def _slot(key: Hashable) -> dict[str, core.ClosedJaxpr]:
    return {}


def _derivative(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    def pull_back(*args: Any) -> Any:
        floats = lambda *xs: [
            y for y in evaluate(jaxpr, xs) if jnp.issubdtype(y.dtype, jnp.inexact)
        ]
        outs, pullback = jax.vjp(floats, *args)
        return [g for g in pullback(outs) if g.dtype != jax.dtypes.float0]

    return jax.make_jaxpr(pull_back)(*map(abstract, jaxpr.in_avals))


def _key(x: Any) -> Hashable:
    if isinstance(x, tuple | list):
        return type(x), *map(_key, x)
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return type(x), x
    closed = _compat.closed(x)
    numbers: dict[Any, int] = {}

    def atom(v: Any) -> Hashable:
        if isinstance(v, core.Literal):
            return v.aval, np.asarray(v.val).tobytes()
        return v.aval, numbers.setdefault(v, len(numbers))

    def equation(eqn: core.JaxprEqn) -> Hashable:
        names = ["call_jaxpr"] if eqn.primitive.name in _CUSTOM else sorted(eqn.params)
        params = tuple((name, _key(eqn.params[name])) for name in names)
        return eqn.primitive, params, *map(atom, [*eqn.invars, *eqn.outvars])

    return (
        tuple(np.asarray(c).tobytes() for c in closed.consts),
        tuple(map(atom, [*closed.jaxpr.constvars, *closed.jaxpr.invars])),
        tuple(map(equation, closed.jaxpr.eqns)),
        tuple(map(atom, closed.jaxpr.outvars)),
    )
