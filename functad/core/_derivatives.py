"""Derivatives of flat functions and of jaxprs, in which `None` stands for "no derivative here".

Leaving a value out is not the same as multiplying its slope by zero: the slope may be infinite, or
have no rule at all. So nothing here fills in zeros unless it is asked to.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad, partial_eval

from functad.core import _compat as compat
from functad.core._holes import fill, only, scatter
from functad.core._jaxpr import equations, evaluate
from functad.tree import is_inexact

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of arrays to a list of arrays, such as `partial(rebind, eqn)`."""

Flags = tuple[bool, ...]


def pull_back(
    fun: Flat, primals: Sequence[Any], wanted: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """The gradient of `fun` for each of the `wanted` primals, and `None` for the others.

    A result whose cotangent is `None` is left out.
    """
    given = [cotangent is not None for cotangent in cotangents]

    def chosen_results(chosen: list[Any]) -> list[Any]:
        return only(fun(fill(chosen, primals)), given)

    _, pullback = jax.vjp(chosen_results, only(primals, wanted))
    return pullback(list(cotangents))[0]


def push_forward(
    fun: Flat, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The results of `fun` and their tangents, with `None` for those that no tangent reaches."""
    reached: list[bool] = []

    def results(chosen: list[Any]) -> list[Any]:
        found = list(fun(fill(chosen, primals)))
        reached.extend(map(_has_tangent, found))
        return found

    moving = only(primals, [tangent is not None for tangent in tangents])
    outs, slopes = jax.jvp(results, (moving,), (list(tangents),))
    return outs, only(slopes, reached)


def _has_tangent(x: object) -> bool:
    return isinstance(x, ad.JVPTracer) and is_inexact(x) and type(x.tangent) is not ad.Zero


class Jvp(NamedTuple):
    """A jaxpr in forward mode: `(*inputs, *their tangents) -> (*results, *their tangents)`."""

    jaxpr: core.ClosedJaxpr
    moved: Flags  # Which results have a tangent.

    def primal_part(self, original: core.ClosedJaxpr) -> core.ClosedJaxpr:
        """The `original` jaxpr, as JAX runs it while it differentiates.

        A `custom_vjp` function is then replaced by its forward rule. A second derivative goes
        through that rule, which is why `hessian` works on such a function though `jvp` does not.
        """
        if not custom_vjp_names(original):
            return original
        jaxpr, count = self.jaxpr.jaxpr, len(original.in_avals)
        used = [n < len(self.moved) for n in range(len(jaxpr.outvars))]
        kept = [n < count for n in range(len(jaxpr.invars))]
        pruned, _ = partial_eval.dce_jaxpr(jaxpr, used, instantiate=kept)
        if len(pruned.invars) > count:  # An effect, such as a print, reads a tangent.
            return original
        return core.ClosedJaxpr(pruned, self.jaxpr.consts)


def jvp_jaxpr(jaxpr: core.ClosedJaxpr, moving: Sequence[bool]) -> Jvp:
    """Differentiate a jaxpr in forward mode, with a tangent for each of its `moving` inputs."""
    moved: list[bool] = []

    def both(primals: list[Any], tangents: list[Any]) -> list[Any]:
        outs, slopes = push_forward(
            lambda inputs: evaluate(jaxpr, inputs), primals, scatter(tangents, moving)
        )
        moved.extend(slope is not None for slope in slopes)
        return [*outs, *compress(slopes, moved)]

    tangents = [aval.to_tangent_aval() for aval in compress(jaxpr.in_avals, moving)]
    return Jvp(jax.make_jaxpr(both)(list(jaxpr.in_avals), tangents), tuple(moved))


def custom_vjp_names(jaxpr: core.ClosedJaxpr) -> list[str]:
    """The names of the `custom_vjp` functions that a jaxpr calls."""
    calls = (e for e in equations(jaxpr) if e.primitive is primitives.custom_vjp_call_p)
    infos = (compat.closed(e.params["call_jaxpr"]).jaxpr.debug_info for e in calls)
    return list(dict.fromkeys(info.func_name for info in infos))


def refuse_custom_vjp(jvp: core.ClosedJaxpr, original: core.ClosedJaxpr, place: str) -> None:
    """Raise if `jvp` cannot be run, since a tangent enters a `custom_vjp` function in it.

    JAX leaves a `custom_lin` equation there, which it can only transpose.
    """
    if any(eqn.primitive is primitives.custom_lin_p for eqn in equations(jvp)):
        names = " or ".join(custom_vjp_names(original)) or "a function"
        raise TypeError(
            f"{place} calls {names}, which has a custom_vjp rule, and forward mode cannot pass "
            "through that. Use grad, vjp or jacrev, or give the function a custom_jvp rule."
        )


def nonzero(tangents: Sequence[Any]) -> list[Any]:
    """The tangents or cotangents that a primitive's rule is given, with `None` for each zero."""
    return [None if type(x) is ad.Zero or not is_inexact(x) else x for x in tangents]


def or_zeros(tangents: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
    """The inverse of `nonzero`, for what a primitive's jvp rule returns."""
    return fill(tangents, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in primals])


def jvp_through(fun: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list, list]:
    """The jvp rule of a primitive that computes the same as `fun`."""
    outs, slopes = jax.jvp(
        lambda chosen: list(fun(fill(chosen, primals))),
        (only(primals, [x is not None for x in nonzero(tangents)]),),
        (nonzero(tangents),),
    )
    return outs, or_zeros(nonzero(slopes), outs)


def at_origin(operands: Sequence[Any]) -> tuple[list[Any], Flags]:
    """What a transpose rule is given, with zeros for the linear operands, and which those are."""
    linear = tuple(map(ad.is_undefined_primal, operands))
    pairs = zip(operands, linear, strict=True)
    return [ad.zeros_like_aval(x.aval) if flag else x for x, flag in pairs], linear


def transpose_through(fun: Flat, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The transpose rule of a primitive that computes the same as `fun`.

    A linear function's transpose is its pullback, at any point.
    """
    point, linear = at_origin(operands)
    return pull_back(fun, point, linear, nonzero(cotangents))
