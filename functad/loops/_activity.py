"""Which operands of a loop take part in a derivative, found as `lax.scan` does: by fixed points.

An operand is *moving* if a tangent reaches it, and *active* if a cotangent also comes back to it.
The others are left out of each step's derivative. So they cost nothing, need no derivative rule,
and cannot turn the answer into 0 * inf.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import partial_eval

from functad.core import Carrier, Flags, Jvp, Loop, evaluate, fill, jvp_jaxpr, only, scatter
from functad.loops._tape import Keep


def either(a: Sequence[bool], b: Sequence[bool]) -> Flags:
    return tuple(x or y for x, y in zip(a, b, strict=True))


def with_counter(loop: Loop, operands: Sequence[Any], i: Any) -> list[Any]:
    """From one entry an operand, one entry an input of the body."""
    return [*operands[: loop.num_consts], i, *operands[loop.num_consts :]]


def without_counter(loop: Loop, inputs: Sequence[Any]) -> list[Any]:
    return [*inputs[: loop.num_consts], *inputs[loop.num_consts + 1 :]]


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative(Carrier):
    """A loop's body in forward mode."""

    jaxpr: core.ClosedJaxpr  # (*inputs, *tangents of the moving) -> (*results, *those of the moved)
    perturbed: Flags  # One for each operand of the loop: whether it comes with a tangent.
    moving: Flags  # The same, and the leaves of the state that a tangent reaches later.
    moved: Flags  # One for each result of the body.

    @staticmethod
    def of(loop: Loop, perturbed: Sequence[bool]) -> "Derivative":
        """A leaf of the state is moving if a tangent reaches it after any number of steps."""
        consts, state, xs = loop.split(perturbed)
        while True:
            moving = (*consts, *state, *xs)
            jvp = jvp_jaxpr(loop.body, with_counter(loop, moving, False))
            grown = either(state, jvp.moved[: loop.num_state])
            if grown == tuple(state):
                return Derivative(jvp.jaxpr, tuple(perturbed), moving, jvp.moved)
            state = grown

    def primal_loop(self, loop: Loop) -> Loop:
        """The loop, as it computes values while it is being differentiated."""
        if loop.body.effects:  # A forward rule's effects should happen once: going back.
            return loop
        return dataclasses.replace(loop, body=Jvp(self.jaxpr, self.moved).primal_part(loop.body))

    def keeping(self, loop: Loop) -> tuple[Keep, ...]:
        """How to store each leaf: only if a tangent depends on it, now or in a later step."""
        count = len(self.moved)
        outputs = [n >= count for n in range(len(self.jaxpr.out_avals))]
        _, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, outputs)
        direct = loop.split(without_counter(loop, used))[1]
        needed = loop.split(needed_operands(loop, direct, [False] * (count - loop.num_state)))[1]

        def how(used: bool, bits: bool, aval: Any) -> Keep:
            return (
                Keep.NEVER if not used else Keep.BITS if bits or aval.dtype == bool else Keep.WHOLE
            )

        return tuple(map(how, needed, loop.bits, loop.body.out_avals))

    @functools.cached_property
    def compiled(self) -> dict[Any, Callable[..., Any]]:
        """Backward passes, kept for a pullback that is called many times outside `jit`."""
        return {}


def needed_operands(loop: Loop, state: Sequence[bool], ys: Sequence[bool]) -> Flags:
    """The operands on which these leaves of the last state, these ys, or an effect depend."""
    by_until = [False] * (len(loop.body.in_avals) - 1)
    if loop.until is not None:
        used = partial_eval.dce_jaxpr(loop.until.jaxpr, [True])[1]
        by_until[: len(used)] = used
    state = either(state, loop.split(by_until)[1])
    while True:
        used = partial_eval.dce_jaxpr(loop.body.jaxpr, [*state, *ys])[1]
        consts, read, xs = loop.split(either(without_counter(loop, used), by_until))
        if either(state, read) == state:
            return (*consts, *state, *xs)
        state = either(state, read)


def pruned(loop: Loop, needed: Sequence[bool], ys: Sequence[bool]) -> Loop:
    """The loop with only the operands that `needed_operands` gave, and only these ys."""
    consts, state, _ = loop.split(needed)

    def prune(jaxpr: core.ClosedJaxpr, inputs: list[bool], outputs: list[bool]) -> core.ClosedJaxpr:
        smaller, _ = partial_eval.dce_jaxpr(jaxpr.jaxpr, outputs, instantiate=inputs)
        return core.ClosedJaxpr(smaller, jaxpr.consts)

    return dataclasses.replace(
        loop,
        body=prune(loop.body, with_counter(loop, needed, True), [*state, *ys]),
        until=loop.until and prune(loop.until, [*consts, *state], [True]),
        num_consts=sum(consts),
        bits=tuple(compress(loop.bits, state)),
        recording=loop.recording and tuple(compress(loop.recording, state)),
    )


def active_operands(loop: Loop, moving: Flags, state: Sequence[bool], ys: Sequence[bool]) -> Flags:
    """The moving operands that cotangents of these leaves of the last state, and ys, come to."""
    state = tuple(state)
    while True:
        felt = _felt(loop.body, with_counter(loop, moving, False), [*state, *ys])
        consts, reached, xs = loop.split(without_counter(loop, felt))
        if either(state, reached) == state:
            return (*consts, *state, *xs)
        state = either(state, reached)


def _felt(jaxpr: core.ClosedJaxpr, moving: Sequence[bool], given: Sequence[bool]) -> list[bool]:
    """For each input, whether a cotangent of the `given` results comes back to it.

    This runs the backward pass on shapes alone, since a custom rule may give an input no gradient.
    """
    felt = [False] * len(moving)

    def watched(n: int, x: Array) -> Array:
        def note(_: None, cotangent: Array) -> tuple[None]:
            felt[n] |= not isinstance(cotangent, SymbolicZero)
            return (None,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x.value, None), note, symbolic_zeros=True)
        return identity(x)

    def both_passes(inputs: list[Array]) -> None:
        def results(chosen: list[Array]) -> list[Array]:
            seen = map(watched, compress(range(len(moving)), moving), chosen)
            return only(evaluate(jaxpr, fill(scatter(list(seen), moving), inputs)), given)

        outs, pullback = jax.vjp(results, list(compress(inputs, moving)))
        pullback(outs)

    jax.make_jaxpr(both_passes)(list(jaxpr.in_avals))
    return felt
