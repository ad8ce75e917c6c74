"""Compare jaxprs by what they compute, so that one traced afresh finds its compiled program.

JAX compares jaxprs by identity, so a function that is traced again would be compiled again. Every
cache of programs in functad is keyed by a `Program` instead. Two are equal only if they compute the
same: whatever cannot be compared by value (a large device array, an unhashable option) is compared
by identity, and nothing is left out.
"""

import dataclasses
import functools
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from functad.core import _compat as compat
from functad.core._jaxpr import Carrier
from functad.tree import is_tracer

_SMALL = 1024  # Device arrays up to this size are read, to be compared by value.


class Program:
    """A jaxpr, or containers and dataclasses that hold jaxprs, as a key or a static argument.

    A custom derivative rule is a Python function that JAX calls later, and what it will then do
    cannot be seen. So rules are equal only if they are the same object. With `rules=False` they are
    left out, which is right only if the cached program is never differentiated: to cache a
    derivative, put the derivative's own jaxpr in the key.
    """

    def __init__(self, source: Any, *, rules: bool = True) -> None:
        self.source = source
        self._key = _key(source, rules)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class ByValue(Carrier):
    """A primitive's parameter that equals another if the two compile to the same code.

    JAX lowers equations with equal parameters only once in a program. It never swaps one for the
    other before that, so each is still differentiated by its own rules.
    """

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self, rules=False)

    def __hash__(self) -> int:
        return hash(self._program)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self._program == other._program


class _Same:
    """Equal only for the same object, which it keeps alive so that the id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def is_custom(eqn: core.JaxprEqn) -> bool:
    """Whether the equation calls a function that has a derivative rule of its own."""
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def _jaxpr_key(jaxpr: core.Jaxpr | core.ClosedJaxpr, rules: bool) -> Hashable:
    closed = compat.closed(jaxpr)
    numbers: dict[core.Var, int] = {}

    def define(variables: Sequence[core.Var]) -> tuple:
        return tuple((numbers.setdefault(v, len(numbers)), v.aval) for v in variables)

    def read(atoms: Sequence[core.Var | core.Literal]) -> tuple:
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


def _key(x: object, rules: bool = True) -> Hashable:
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr_key(x, rules)
    if isinstance(x, tuple | list):
        return type(x), *(_key(part, rules) for part in x)
    if isinstance(x, dict):
        return dict, *((name, _key(value, rules)) for name, value in x.items())
    if isinstance(x, Carrier):
        return type(x), _key(x.contents(), rules)
    if isinstance(x, jax.Array) and (is_tracer(x) or x.size > _SMALL or _is_opaque(x)):
        return _Same(x)
    if isinstance(x, float | complex | np.ndarray | np.generic | jax.Array):
        array = np.asarray(x)  # By its bits, since 0.0 == -0.0 and nan != nan.
        return array.dtype, array.shape, array.tobytes()
    if (function := getattr(x, "callback_func", None)) and dataclasses.is_dataclass(x):
        # JAX wraps a callback's function, with the structure of its arguments, in a dataclass.
        return _function_key(function), dataclasses.replace(x, callback_func=None)  # type: ignore
    try:
        hash(x)
    except TypeError:
        return _Same(x)
    return type(x), x


def _function_key(function: object) -> Hashable:
    """A `lambda` in a traced function is a new object at each trace, but may be the same function.

    It is if it has the same code and shares its variables with the other, not just their values.
    """
    if isinstance(function, types.MethodType):
        return _function_key(function.__func__), _Same(function.__self__)
    if not isinstance(function, types.FunctionType) or vars(function):
        return _Same(function)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    shared = [function.__code__, function.__globals__, *(function.__closure__ or ()), *defaults]
    return tuple(map(_Same, shared))


def _is_opaque(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.extended) or not x.is_fully_addressable


def lift_literals(jaxpr: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[jax.Array]]:
    """The same program with its numbers as leading inputs, and their values.

    A number that the function closed over may change at each call, and must not key a cache.
    """
    old = jaxpr.jaxpr
    if old.effects:  # They may refer to inputs by position.
        return jaxpr, []
    inputs: list[core.Var] = []
    values: list[jax.Array] = []

    def lift(atom: core.Var | core.Literal) -> core.Var | core.Literal:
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
