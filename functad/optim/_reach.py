"""Find out whether any parameter reaches the loss, from the program and not from its values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval as pe

from functad.core import function_name, trace, warn
from functad.transforms import check_scalar, differentiate, split_aux
from functad.tree import flatten, unwrap


def checked_gradient(
    loss: Callable[..., Any], has_aux: bool, traced: bool, **options: Any
) -> Callable[..., tuple[Any, Any]]:
    """As `value_and_grad`, with a warning if the gradient is zero whatever the values are."""
    warned: list[bool] = []

    def through(tap: Callable[[Any], Any], args: tuple, kwargs: dict) -> tuple[Any, Any]:
        @functools.wraps(loss, updated=())
        def tapped(*args: Any, **kwargs: Any) -> Any:
            value, aux = split_aux(loss, loss(*args, **kwargs), has_aux)
            value = check_scalar(loss, value)
            return tap(value), (value, aux)

        (_, (value, aux)), grads = differentiate(tapped, has_aux=True, **options)(*args, **kwargs)
        return (value, unwrap(aux)) if has_aux else value, grads

    def gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        reached, out = (_by_jaxpr if traced else _by_rule)(lambda tap: through(tap, args, kwargs))
        empty = lambda: any(0 in getattr(x, "shape", ()) for x in flatten((args, kwargs))[0])
        if not reached and not warned and not empty():  # An empty batch is no fault of the loss.
            warned.append(True)
            warn(
                f"No parameter reaches the value of {function_name(loss)}, so the gradient is "
                "zero and nothing will be learnt. Comparisons, rounding, argmax and stop_gradient "
                "pass no gradient: for a hard threshold, use fd.decide(logits)."
            )
        return out

    return gradient


def _by_jaxpr(run: Callable[..., Any]) -> tuple[bool, Any]:
    """Scale the loss, and see if the gradient needs the scale. This sees through custom rules."""
    traced = trace(lambda scale: run(lambda value: scale * value), 1.0)
    jaxpr = traced.jaxpr.jaxpr
    _, used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return used[-1], traced.out.unflatten(traced(*traced.closure, 1.0))


def _by_rule(run: Callable[..., Any]) -> tuple[bool, Any]:
    """For host code, which cannot be traced: see if JAX has a tangent for the loss."""
    tangents: list[Any] = []
    tap = jax.custom_jvp(lambda value: value)

    @functools.partial(tap.defjvp, symbolic_zeros=True)
    def _(primals: Any, given: Any) -> Any:
        tangents.append(type(given[0]))
        return primals[0], given[0]

    out = run(tap)
    return any(kind is not jax.custom_derivatives.SymbolicZero for kind in tangents), out
