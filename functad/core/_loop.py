"""The equation that `fd.loop` and `fd.scan` trace to.

It is declared here so that any pass can read a loop and build another in its place. `loops/` gives
it its rules: how it runs, and what `jvp`, transposition and `vmap` do to it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.ref import AbstractRef

from functad.core import _compat as compat
from functad.core._composite import Composite
from functad.core._jaxpr import evaluate
from functad.tree import PyTree

T = TypeVar("T")

loop_p = Composite("functad_loop")
"""`(*consts, *state, *xs) -> (*state, *ys)`. Its parameters are the fields of `Loop`."""


class Schedule(NamedTuple):
    """How often a loop runs, and how many of its states reverse mode may keep."""

    steps: int
    checkpoints: int | None = None
    reverse: bool = False  # The first step takes the last entry of `xs`.
    unroll: int | bool = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """The parameters of a loop's equation. `consts` are what its two functions close over."""

    body: core.ClosedJaxpr  # (*consts, i, *state, *x) -> (*state, *y)
    until: core.ClosedJaxpr | None  # (*consts, *state) -> bool. Steps that never run give zero ys.
    num_consts: int
    bits: tuple[bool, ...]  # For each leaf of the state, whether it holds only 0 and 1.
    schedule: Schedule
    recording: Any = None  # Set by reverse mode, which appends the kept states to the results.

    @property
    def num_state(self) -> int:
        return len(self.bits)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Anything with one entry an operand, as `consts`, `state` and `xs`."""
        first, last = self.num_consts, self.num_consts + self.num_state
        return list(operands[:first]), list(operands[first:last]), list(operands[last:])

    def step(self, consts: Sequence, i: Any, state: Sequence, x: Sequence) -> tuple[list, list]:
        """The next state, and this step's entry of `ys`."""
        results = evaluate(self.body, [*consts, jnp.asarray(i, "int32"), *state, *x])
        return results[: self.num_state], results[self.num_state :]

    def is_done(self, consts: Sequence, state: Sequence) -> jax.Array:
        return evaluate(self.until, [*consts, *state])[0]

    def bind(self, *operands: Any) -> list[jax.Array]:
        return loop_p.bind(*operands, **vars(self))


def bind_loop(
    step: Callable[[jax.Array, list, PyTree], tuple[list, PyTree]],
    state: Sequence[Any],
    xs: PyTree,
    schedule: Schedule,
    *,
    until: Callable[[list], jax.Array] | None = None,
    bits: Sequence[bool] | None = None,
) -> tuple[list[Any], PyTree]:
    """Run `state, y = step(i, state, x)` as one equation, and return the last state and the ys.

    `state` is a list of arrays, in which `None` passes through. `xs` and `ys` are JAX pytrees. The
    two functions may close over anything.
    """
    bits = bits or [False] * len(state)
    bits = tuple(flag for flag, x in zip(bits, state, strict=True) if x is not None)
    types = jax.tree.map(jax.typeof, list(state))
    entries = jax.tree.map(lambda x: core.mapped_aval(schedule.steps, 0, jax.typeof(x)), xs)
    counter = jax.ShapeDtypeStruct((), "int32")
    traced, results = jax.make_jaxpr(step, return_shape=True)(counter, types, entries)
    body, consts = compat.open_constants(traced)
    stop = None
    if until is not None:
        stop, more = compat.open_constants(jax.make_jaxpr(until)(types))
        body = _with_unused_inputs(body, len(consts), more)
        stop = _with_unused_inputs(stop, 0, consts)
        consts += more
    loop = Loop(body, stop, len(consts), bits, schedule)
    operands = [*consts, *jax.tree.leaves((list(state), xs))]
    # A reference is no array, and only JAX's own loops know how to thread one through.
    has_refs = any(isinstance(jax.typeof(x), AbstractRef) for x in consts)
    outs = loop_p.expand(*operands, **vars(loop)) if has_refs else loop.bind(*operands)
    return jax.tree.structure(results).unflatten(outs)


def _with_unused_inputs(jaxpr: core.ClosedJaxpr, at: int, values: list[Any]) -> core.ClosedJaxpr:
    """The same jaxpr, with inputs for `values` inserted at position `at`."""
    if not values:
        return jaxpr

    def skipping(*inputs: Any) -> list[Any]:
        return evaluate(jaxpr, [*inputs[:at], *inputs[at + len(values) :]])

    types = [*jaxpr.in_avals[:at], *map(jax.typeof, values), *jaxpr.in_avals[at:]]
    return jax.make_jaxpr(skipping)(*types)
