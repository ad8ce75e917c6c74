"""The linear program that a forward pass leaves behind, and its transpose.

A derivative is a linear program from the inputs' tangents to the outputs'. It also reads
*residuals*: arrays that the forward pass saved. Reverse mode is the transpose of that program.

`jax.vjp` fills in zeros for a missing cotangent wherever it meets a loop's carry or a custom rule,
and 0 * inf is NaN. So we keep the linear program itself, delete what feeds only the outputs that
are left out, and transpose the rest ("You Only Linearize Once", Radul et al., 2023).
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
from jax.extend import core
from jax.interpreters import ad, partial_eval

from functad.core import Program, compat, evaluate, fill, lift_literals, only, snapshot, trace
from functad.transforms._reverse_only import ForwardModeError, complaint, reverse_only
from functad.tree import is_tracer

Aux = TypeVar("Aux")
Arrays = Sequence[jax.Array]
SomeArrays = Sequence[jax.Array | None]
"""Tangents or cotangents, with `None` for those that are left out."""


def linearize(
    fun: Callable[..., tuple[list[jax.Array], Aux]], primals: Arrays
) -> tuple[list[jax.Array], "Linear", list[jax.Array], Aux]:
    """Run `fun(*primals) -> (float leaves, aux)` once: `(leaves, linear, residuals, aux)`."""
    outs, derivative, aux = jax.linearize(fun, *primals, has_aux=True)
    jaxpr, residuals = compat.open_constants(jax.make_jaxpr(derivative)(*primals))
    residuals = [snapshot(x) for x in residuals]
    if not any(map(is_tracer, outs)):
        # Outside `jit`, a scalar residual becomes a literal, and each value a new program.
        jaxpr, numbers = lift_literals(jaxpr)
        residuals = numbers + residuals
    return outs, Linear(jaxpr, len(residuals)), residuals, aux


def push(
    fun: Callable[..., tuple[list[jax.Array], Aux]], primals: Arrays, tangents: SomeArrays
) -> tuple[list[jax.Array], list[jax.Array], Aux]:
    """`jax.jvp` with `has_aux`, where a primal whose tangent is `None` is held constant."""
    moving = [x is not None for x in tangents]
    start = _keep(primals, moving)
    directions = _keep(tangents, moving)

    def of_moving(*some: jax.Array) -> tuple[list[jax.Array], Aux]:
        return fun(*fill(_spread(some, moving), primals))

    def forward(directions: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array], Aux]:
        return jax.jvp(of_moving, start, directions, has_aux=True)

    if _is_staging():
        traced = trace(forward, directions)
        if message := complaint(traced.jaxpr.jaxpr, lambda: fun(*primals)[0]):
            directions = reverse_only(directions, message)
        return traced.out.unflatten(traced(*traced.closure, *directions))
    try:
        return forward(directions)
    except (TypeError, NotImplementedError):
        # `fun` may branch on values, so it ran without a program. Linearizing it makes one.
        message = None
        with contextlib.suppress(Exception):  # Then the first error was the function's own.
            linear = linearize(of_moving, start)[1]
            message = complaint(linear.jaxpr.jaxpr, lambda: fun(*primals)[0])
        if message:
            raise ForwardModeError(message) from None
        raise


def _is_staging() -> bool:
    """Whether operations are recorded, as under `jit`, and not run. JAX has no public test."""
    return is_tracer(jax.lax.neg(0))


class Linear:
    """`(*residuals, *input tangents) -> output tangents`. It holds no array of the forward pass."""

    def __init__(self, jaxpr: core.ClosedJaxpr, residual_count: int) -> None:
        self.jaxpr = jaxpr
        self.residual_avals = jaxpr.in_avals[:residual_count]
        self.in_avals = jaxpr.in_avals[residual_count:]
        self.out_avals = jaxpr.out_avals

    def pull(self, residuals: Arrays, cotangents: SomeArrays) -> list[jax.Array]:
        """One gradient an input. `None` leaves an output out."""
        return _with_zeros(self.pull_reached(residuals, cotangents), self.in_avals)

    def pull_reached(self, residuals: Arrays, cotangents: SomeArrays) -> list[jax.Array | None]:
        """As `pull`, with `None` for the inputs that the kept outputs do not depend on."""
        kept = [x is not None for x in cotangents]
        pruned, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, kept)
        known = _keep(residuals, used[: len(residuals)])
        reached = used[len(residuals) :]
        if not any(reached):
            return [None] * len(reached)

        def run(*tangents: jax.Array) -> list[jax.Array]:
            return evaluate(pruned, [*known, *tangents])

        transposed = jax.linear_transpose(run, *_keep(self.in_avals, reached))
        return _spread(transposed(_keep(cotangents, kept)), reached)

    def push(
        self, residuals: Arrays, tangents: SomeArrays, refusal: str | None = None
    ) -> list[jax.Array]:
        """One tangent an output. `None` leaves an input out.

        If the program can only be transposed, `refusal` is the error for running it.
        """

        def run(*inputs: jax.Array) -> list[jax.Array]:
            return evaluate(self.jaxpr, [*residuals, *inputs])

        moving = [x is not None for x in tangents]
        if refusal:
            return run(*reverse_only(_with_zeros(tangents, self.in_avals), refusal))
        if all(moving):
            return run(*tangents)  # type: ignore
        # A linear program is its own derivative, and `jvp` skips what no tangent reaches. Running
        # the program on zeros would multiply them by slopes that may be infinite.
        zeros = [ad.zeros_like_aval(aval) for aval in self.in_avals]
        held = only(zeros, moving)
        return jax.jvp(lambda some: run(*fill(some, zeros)), [held], [list(tangents)])[1]

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for programs with equal reverse passes.

        The linear program cannot tell: a custom rule is a fresh closure in it until it is traced.
        """
        try:
            return Program(jax.make_jaxpr(self.pull)(self.residual_avals, self.out_avals))
        except Exception:  # A rule that needs values. If it is faulty, using it will say so.
            return object()


def _keep(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(values, flags))


def _spread(values: Arrays, flags: Sequence[bool]) -> list[jax.Array | None]:
    """The inverse of `_keep`, with `None` where the flag is not set."""
    next_value = iter(values).__next__
    return [next_value() if flag else None for flag in flags]


def _with_zeros(values: SomeArrays, avals: Sequence[jax.core.AbstractValue]) -> list[jax.Array]:
    return [ad.zeros_like_aval(a) if x is None else x for x, a in zip(values, avals, strict=True)]
