"""Warn if no parameter reaches the loss, judging by the program and not by its values.

A loss that ends in a comparison or a rounding has a gradient of zero everywhere, and training then
silently does nothing. A gradient that happens to be zero at one point is no such fault. To tell
them apart, the loss is passed through a *marker*: an identity function whose fate shows whether the
gradient depends on the loss at all.
"""

import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from functad.core import evaluate, function_name, warn, wraps
from functad.transforms import (
    Arguments,
    Method,
    call_on_copies,
    check_scalar,
    differentiate,
    name_after,
    split_aux,
)
from functad.tree import Changes, Mutable, PyTree, Selector, Wrapped, flatten, unwrap, write_back

Marker = Callable[[ArrayLike], ArrayLike]
Marked = Callable[[Marker, Arguments], PyTree]
"""From a marker and a call's arguments to the loss's value and gradient."""

_SCALE = "the scale of the loss"


def checked_gradient(
    loss: Callable[..., PyTree],
    has_aux: bool,
    traced: bool,
    *,
    wrt: Selector | None,
    frozen: Selector | None,
    method: Method,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """As `value_and_grad`, with a warning if the gradient is zero whatever the values are."""
    warned = False

    def with_marker(marker: Marker, arguments: Arguments) -> tuple[PyTree, PyTree]:
        @wraps(loss)
        def marked(*args: PyTree, **kwargs: PyTree) -> PyTree:
            value, aux = split_aux(loss, loss(*args, **kwargs), has_aux)
            value = check_scalar(loss, value)
            return marker(value), (value, aux)

        args, kwargs = arguments
        both = differentiate(marked, has_aux=True, wrt=wrt, frozen=frozen, method=method)
        (_, (value, aux)), grads = both(*args, **kwargs)
        return (value, unwrap(aux)) if has_aux else value, grads

    def gradient(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        nonlocal warned
        if traced:
            reached, out = _by_jaxpr(with_marker, (args, kwargs), loss)
        else:
            reached, out = _by_rule(with_marker, (args, kwargs))
        if not reached and not warned and not _has_empty_array((args, kwargs)):
            warned = True
            warn(
                f"No parameter reaches the value of {function_name(loss)}, so the gradient is "
                "zero and nothing will be learnt. Comparisons, rounding, argmax and stop_gradient "
                "pass no gradient: for a hard threshold, use fd.decide(logits)."
            )
        return out

    return gradient


def _has_empty_array(arguments: Arguments) -> bool:
    """An empty batch gives a gradient of zero too, through no fault of the loss."""
    try:
        return any(0 in getattr(x, "shape", ()) for x in flatten(arguments)[0])
    except ValueError:  # Equinox refuses to flatten a `State` that the loss has used.
        return False


def _by_jaxpr(
    run: Marked, arguments: Arguments, loss: Callable[..., PyTree]
) -> tuple[bool, PyTree]:
    """Scale the loss, and see if the gradient needs the scale. This sees through custom rules."""
    args, kwargs = arguments
    objects: list[Mutable] = []
    # The scale is one more keyword, so it is the last leaf.
    leaves, treedef = flatten((args, kwargs | {_SCALE: 1.0}), objects=objects)

    def scaled(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        scale = kwargs.pop(_SCALE)
        return run(lambda value: scale * value, (args, kwargs))

    def flat(*leaves: jax.Array) -> tuple[Wrapped, Changes | None]:
        return call_on_copies(scaled, treedef, leaves)

    program, shape = jax.make_jaxpr(name_after(flat, loss, treedef), return_shape=True)(*leaves)
    _, used = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
    result, changes = jax.tree.structure(shape).unflatten(evaluate(program, leaves))
    write_back(objects, changes)
    return used[-1], unwrap(result)


def _by_rule(run: Marked, arguments: Arguments) -> tuple[bool, PyTree]:
    """For host code, which cannot be traced: see if JAX has a tangent for the loss."""
    reached = False

    @jax.custom_jvp
    def marker(value: ArrayLike) -> ArrayLike:
        return value

    @functools.partial(marker.defjvp, symbolic_zeros=True)
    def note_tangent(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> PyTree:
        nonlocal reached
        reached = reached or not isinstance(tangents[0], SymbolicZero)
        return primals[0], tangents[0]

    out = run(marker, arguments)
    return reached, out
