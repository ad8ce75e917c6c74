"""Compare jaxprs by what they compute, so that one traced afresh finds its compiled program.

JAX compares jaxprs by identity. A key here is equal only if the programs are: whatever cannot be
compared by value (a callback, a large device array) is compared by identity.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from functad.core import _compat as compat
from functad.tree import is_tracer

_SMALL = 1024  # Device arrays up to this size are read, to be compared by value.


class Program:
    """A jaxpr that can be a static argument of `jax.jit`.

    Custom derivative rules are fresh closures at each trace. With `rules=False` they are left out,
    so only the values are compared.
    """

    def __init__(self, jaxpr: Any, *, rules: bool = True) -> None:
        self.jaxpr = jaxpr
        self._key = _jaxpr_key(jaxpr, rules)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class _Same:
    """Equal only for the same object, which it keeps alive so that the id is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def is_custom(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def _jaxpr_key(jaxpr: Any, rules: bool) -> Hashable:
    closed = compat.closed(jaxpr)
    numbers: dict[core.Var, int] = {}

    def define(variables: Any) -> tuple:
        return tuple((numbers.setdefault(v, len(numbers)), v.aval) for v in variables)

    def read(atoms: Any) -> tuple:
        return tuple(
            (a.aval, _key(a.val)) if isinstance(a, core.Literal) else numbers[a] for a in atoms
        )

    def params(eqn: core.JaxprEqn) -> Hashable:
        return _key(eqn.params if rules or not is_custom(eqn) else eqn.params["call_jaxpr"], rules)

    inputs = define([*closed.jaxpr.constvars, *closed.jaxpr.invars])
    eqns = tuple(
        (eqn.primitive, eqn.ctx, params(eqn), read(eqn.invars), define(eqn.outvars))
        for eqn in closed.jaxpr.eqns
    )
    return _key(list(closed.consts)), inputs, eqns, read(closed.jaxpr.outvars)


def _key(x: Any, rules: bool = True) -> Hashable:
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr_key(x, rules)
    if isinstance(x, tuple | list):
        return type(x), *(_key(part, rules) for part in x)
    if isinstance(x, dict):
        return dict, *((name, _key(value, rules)) for name, value in x.items())
    if isinstance(x, jax.Array) and (is_tracer(x) or x.size > _SMALL or _is_opaque(x)):
        return _Same(x)
    if isinstance(x, float | complex | np.ndarray | np.generic | jax.Array):
        array = np.asarray(x)  # By its bits, since 0.0 == -0.0 and nan != nan.
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(x)
    except TypeError:
        return _Same(x)
    return type(x), x


def _is_opaque(x: jax.Array) -> bool:
    return jax.numpy.issubdtype(x.dtype, jax.dtypes.extended) or not x.is_fully_addressable


def lift_literals(jaxpr: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[Any]]:
    """The same program with its numbers as leading inputs, and their values.

    A number that the function closed over may change at each call, and must not key a cache.
    """
    old, inputs, values = jaxpr.jaxpr, [], []
    if old.effects:  # They may refer to inputs by position.
        return jaxpr, []

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or jax.typeof(atom.val).dtype == jax.dtypes.float0:
            return atom
        inputs.append(core.Var(atom.aval))
        values.append(jax.device_put(snapshot(atom.val)))
        return inputs[-1]

    eqns = [eqn.replace(invars=[lift(atom) for atom in eqn.invars]) for eqn in old.eqns]
    new = core.Jaxpr([], [*inputs, *old.invars], old.outvars, eqns, old.effects, old.debug_info)
    return compat.closed(new), values


def snapshot(x: Any) -> Any:
    """A leaf that later writes cannot reach. On a CPU, JAX reads NumPy arrays in place."""
    return np.array(x) if isinstance(x, np.ndarray) and not jax.typeof(x).weak_type else x
