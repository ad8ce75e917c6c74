"""Which leaves of a loop carry a derivative, found as `lax.scan` finds them: by a fixed point.

A leaf is active if something differentiated reaches it and it reaches a cotangent. The others are
left out of each step's pullback, so they cost nothing, need no derivative rule, and cannot turn
the answer into 0 * inf.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from functad.core import fill, only


@dataclasses.dataclass(frozen=True)
class Activity:
    """One flag for each value that the body closes over, and for each leaf of the state."""

    consts: tuple[bool, ...]
    state: tuple[bool, ...]


def pull(
    body: Callable[..., Any],
    reached: Activity,
    active: Activity,
    consts: list,
    i: Any,
    state: list,
    cotangents: list,
) -> tuple[list[Any], list[Any]]:
    """Recompute one step, and pull cotangents back through it. `None` marks an idle leaf."""
    step = lambda c, s: only(body(fill(c, consts), i, fill(s, state)), active.state)
    _, pullback = jax.vjp(step, only(consts, reached.consts), only(state, reached.state))
    to_consts, to_state = pullback(cotangents)
    return only(to_consts, active.consts), only(to_state, active.state)


def activity(
    body: Callable[..., Any], consts: list, state: list, perturbed: Activity, given: Sequence[bool]
) -> tuple[Activity, Activity]:
    """The leaves that the `perturbed` inputs reach, and those of them that are active."""
    inexact = tuple(bool(jnp.issubdtype(x.dtype, jnp.inexact)) for x in state)
    either = lambda a, b: tuple(x or y for x, y in zip(a, b, strict=True))
    both = lambda a, b: tuple(x and y for x, y in zip(a, b, strict=True))
    step, count = lambda *xs: body(list(xs[:count]), 0, list(xs[count:])), len(consts)

    reached = both(perturbed.state, inexact)
    while reached != inexact:
        grown = either(reached, moved(step, consts + state, perturbed.consts + reached))
        if grown == reached:
            break
        reached = grown
    live = both(given, reached)
    while True:
        felt = _felt(step, consts + state, perturbed.consts + reached, live)
        grown = either(live, felt[count:])
        if grown == live:
            return Activity(perturbed.consts, reached), Activity(felt[:count], live)
        live = grown


def moved(fun: Callable[..., Any], args: list, perturbed: Sequence[bool]) -> tuple[bool, ...]:
    """For each result of `fun`, whether it has a derivative in the `perturbed` arguments."""
    seen: list[bool] = []

    def watched(some: list, args: list) -> list:
        results = fun(*fill(some, args))
        seen.extend([False] * len(results))
        return [_spy(x, seen, n, forward=True) for n, x in enumerate(results)]

    run = lambda args: jax.vjp(lambda some: watched(some, args), only(args, perturbed))[0]
    jax.eval_shape(run, args)
    return tuple(seen)


def _felt(
    fun: Callable[..., Any], args: list, perturbed: Sequence[bool], live: Sequence[bool]
) -> tuple[bool, ...]:
    """For each argument of `fun`, whether a cotangent of the `live` results comes back to it."""
    seen = [False] * len(args)

    def run(args: list) -> None:
        def watched(some: list) -> list:
            some = [x if x is None else _spy(x, seen, n, forward=False) for n, x in enumerate(some)]
            return only(fun(*fill(some, args)), live)

        results, pullback = jax.vjp(watched, only(args, perturbed))
        pullback(results)

    jax.eval_shape(run, args)
    return tuple(seen)


def _spy(x: Any, seen: list[bool], n: int, *, forward: bool) -> Any:
    """The identity, which sets `seen[n]` if a tangent (or else a cotangent) passes through."""
    if not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return x

    def fwd(x: Any) -> Any:
        seen[n] |= forward and x.perturbed
        return x.value, None

    def bwd(_: None, cotangent: Any) -> Any:
        seen[n] |= not isinstance(cotangent, SymbolicZero)
        return (None,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(fwd, bwd, symbolic_zeros=True)
    return identity(x)
