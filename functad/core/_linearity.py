"""Prove that the backward rule of a `custom_vjp` is linear in its cotangents.

A true derivative is linear, so it may be applied to a sum of cotangents in place of each one, and
it gives zero for zero. A user's rule need not be: it may clip, or add a penalty. The proof follows
each value of the rule's jaxpr and records how it depends on the cotangents. An operation that is in
no table here ends the proof, so the answer may be a wrong no, but never a wrong yes.
"""

import enum
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from functad.core._derivatives import pull_back
from functad.core._jaxpr import abstract, evaluate, rebind
from functad.tree import is_inexact


class _Dependence(enum.Enum):
    ZERO = enum.auto()
    CONSTANT = enum.auto()  # Independent of the cotangents, and perhaps not zero.
    LINEAR = enum.auto()
    UNKNOWN = enum.auto()


_ALL = slice(None)
_FIRST = slice(0, 1)
_ON_ONE_ARRAY = """
    broadcast_in_dim conj convert_element_type copy cumsum div dynamic_slice fft gather imag name
    neg real reduce_sum reduce_window_sum reshape reshard rev sharding_constraint slice split
    squeeze stop_gradient transpose unstack
"""

_LINEAR_IN = {
    **dict.fromkeys(_ON_ONE_ARRAY.split(), _FIRST),
    **dict.fromkeys(("add", "add_any", "complex", "concatenate", "pad", "stack", "sub"), _ALL),
    "dynamic_update_slice": slice(0, 2),
    "functad_gate": slice(1, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
    "triangular_solve": slice(1, 2),
}
"""The operands in which a primitive is linear, taken together, while the others are constant."""

_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def has_linear_rule(eqn: core.JaxprEqn) -> bool:
    """Whether the backward rule of this `custom_vjp_call` is known to be linear."""
    primals = [abstract(v.aval) for v in eqn.invars]  # type: ignore
    cotangents = [abstract(v.aval) if is_inexact(v.aval) else None for v in eqn.outvars]  # type: ignore
    # The leading operands are what the function closed over, for which JAX allows no gradient.
    wanted = [i >= eqn.params["num_consts"] and is_inexact(x) for i, x in enumerate(primals)]

    def gradients(primals: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        return pull_back(lambda xs: rebind(eqn, xs), primals, wanted, cotangents)

    try:
        jaxpr = jax.make_jaxpr(gradients)(primals, cotangents)
    except Exception:  # A rule that cannot be traced must fail only if a gradient is asked for.
        return False
    inputs = [_Dependence.CONSTANT] * len(primals)
    inputs += [_Dependence.LINEAR for cotangent in cotangents if cotangent is not None]
    results = map(_dependence, evaluate(jaxpr, inputs, _follow))
    return set(results) <= {_Dependence.ZERO, _Dependence.LINEAR}


def _dependence(value: object) -> _Dependence:
    """The walker hands over literals and constants as they are."""
    if isinstance(value, _Dependence):
        return value
    is_zero = isinstance(value, int | float | np.generic | np.ndarray) and not np.any(value)
    return _Dependence.ZERO if is_zero else _Dependence.CONSTANT


def _follow(eqn: core.JaxprEqn, inputs: Sequence[object]) -> Sequence[object]:
    if eqn.primitive.name in _CALLS:
        return evaluate(eqn.params[_CALLS[eqn.primitive.name]], inputs, _follow)
    return [_result(eqn, [_dependence(x) for x in inputs])] * len(eqn.outvars)


def _result(eqn: core.JaxprEqn, operands: list[_Dependence]) -> _Dependence:
    name = eqn.primitive.name
    linear = operands.count(_Dependence.LINEAR)
    terms = operands[_LINEAR_IN[name]] if name in _LINEAR_IN else []
    if _Dependence.UNKNOWN in operands:
        return _Dependence.UNKNOWN
    if not linear:
        return _Dependence.ZERO if set(terms) == {_Dependence.ZERO} else _Dependence.CONSTANT
    if not all(is_inexact(v.aval) for v in eqn.outvars):  # A cast to integers rounds.
        return _Dependence.UNKNOWN
    if name in _PRODUCTS:
        holds = linear == 1
    else:
        holds = terms.count(_Dependence.LINEAR) == linear and _Dependence.CONSTANT not in terms
    return _Dependence.LINEAR if holds else _Dependence.UNKNOWN
