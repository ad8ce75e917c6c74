"""`custom_jvp` over structs. `_custom.py` says how a call is handed to JAX."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal
from jax.tree_util import KeyPath, keystr

from functad import tree
from functad.core import function_name, widen
from functad.transforms._custom import CustomFunction, Floats, Invocation, P, R, Tracers, named
from functad.transforms._tangents import Frame
from functad.tree import PyTree

Rule = TypeVar("Rule", bound=Callable[..., tuple[PyTree, PyTree]])


class _Rule(NamedTuple):
    jvp: Callable[..., tuple[PyTree, PyTree]]
    symbolic_zeros: bool


class custom_jvp(CustomFunction[P, R]):
    """Give a function of structs its own forward rule, with `.defjvp(rule)`.

    `rule(primals, tangents)` gets two tuples with one entry an argument, and returns `(out, tangent
    of out)`. A tangent has the types of a gradient, and `None` for any part of the result's means
    zero. The rule must be linear in the tangents, and reverse mode is then derived from it.

    Args:
        f: The function.
        nondiff_argnums: Arguments that have no tangent. The rule gets them before `primals`.
        nondiff_argnames: The same, by name.

    >>> @fd.custom_jvp
    ... def round_through(x):
    ...     return jnp.round(x)
    >>> rule = round_through.defjvp(lambda xs, tangents: (round_through(*xs), tangents[0]))
    >>> float(fd.grad(round_through)(0.3))
    1.0
    """

    _rule: _Rule | None = None

    def defjvp(self, jvp: Rule, symbolic_zeros: bool = False) -> Rule:
        """Set the rule, and return it, so that this can be a decorator.

        With `symbolic_zeros`, a leaf that is held constant has a `SymbolicZero` as its tangent.
        """
        self._rule = _Rule(jvp, symbolic_zeros)
        return jvp

    def defjvps(self, *jvps: Callable[..., PyTree] | None) -> None:
        """Set the rule from one term an argument: `jvp(tangent, out, *primals)`, or `None`."""
        if self._constant.any:
            raise TypeError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def rule(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[R, PyTree]:
            out = self(*primals)  # type: ignore
            pairs = zip(jvps, tangents, strict=False)
            terms = [jvp(t, out, *primals) for jvp, t in pairs if jvp and t is not None]
            return out, tree.map(_total, *terms) if terms else None

        self.defjvp(rule)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._rule is None:
            name = function_name(self._fun)
            raise AttributeError(f"{name} has no rule yet. Call {name}.defjvp(rule) first.")
        call = Invocation(self, args, kwargs)
        flat = jax.custom_jvp(call.primal())
        flat.defjvp(_flat_rule(call, self._rule), self._rule.symbolic_zeros)
        floats, outputs = flat(*call.inputs)
        return outputs.fill(floats)


def _total(first: jax.Array, *more: jax.Array | None) -> jax.Array:
    terms = [first, *(x for x in more if x is not None)]
    if len(terms) == 1:
        return first
    return functools.reduce(operator.add, map(widen, terms)).astype(jnp.result_type(*terms))


def _flat_rule(call: Invocation, rule: _Rule) -> Callable[..., Any]:
    def name(path: KeyPath) -> str:
        return f"In the rule of {call.name}, the tangent of result{keystr(path)}"

    def flat_rule(
        primals: tuple[Floats, Frame, Tracers], tangents: tuple[Floats, Frame, Tracers]
    ) -> tuple[tuple[Floats, Frame], tuple[Floats, Frame]]:
        floats, inputs, tracers = primals
        args = inputs.fill(floats)
        with call.unchanged(args):
            pair = rule.jvp(*call.constants(tracers), args, inputs.gradient(tangents[0]))
        values, outputs, tangent = call.split_pair(pair, "jvp", "tangent")
        found = outputs.read(tangent, [jax.typeof(x) for x in values], name)
        zero = functools.partial(zero_from_primal, symbolic_zeros=rule.symbolic_zeros)
        slopes = [zero(x) if t is None else t for x, t in zip(values, found, strict=True)]
        return (values, outputs), (slopes, zero(outputs))

    return named(flat_rule, f"{call.name}_jvp")
