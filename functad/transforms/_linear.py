"""The linear program that a forward pass leaves behind, and its transpose.

`jax.vjp` fills in zeros for a missing cotangent wherever it meets a loop's carry or a custom rule,
and 0 * inf is NaN. So we keep the linear program itself, delete what feeds only the outputs that
are left out, and transpose the rest ("You Only Linearize Once", Radul et al., 2023).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, partial_eval

from functad.core import Program, compat, evaluate, fill, lift_literals, only, snapshot
from functad.tree import is_tracer


def linearize(
    fun: Callable[..., tuple[list[Any], Any]], primals: Sequence[Any]
) -> tuple[list[Any], "Linear", list[Any], Any]:
    """Run `fun(*primals) -> (float leaves, aux)` once: `(leaves, linear, residuals, aux)`."""
    outs, push, aux = jax.linearize(fun, *primals, has_aux=True)
    jaxpr, residuals = compat.open_constants(jax.make_jaxpr(push)(*primals))
    residuals = [snapshot(x) for x in residuals]
    if not any(map(is_tracer, outs)):
        jaxpr, numbers = lift_literals(jaxpr)
        residuals = numbers + residuals
    return outs, Linear(jaxpr, len(residuals)), residuals, aux


def push(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` with `has_aux`, where a primal whose tangent is `None` is held constant."""
    moving = only(primals, [x is not None for x in tangents])
    return jax.jvp(lambda some: fun(*fill(some, primals)), [moving], [[*tangents]], has_aux=True)


class Linear:
    """`(*residuals, *input tangents) -> output tangents`. It holds no array of the forward pass."""

    def __init__(self, jaxpr: core.ClosedJaxpr, count: int) -> None:
        self.jaxpr = jaxpr
        self.residual_avals, self.in_avals = jaxpr.in_avals[:count], jaxpr.in_avals[count:]
        self.out_avals = jaxpr.out_avals

    def pull(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """One gradient an input. `None` leaves an output out."""
        found = self.pull_reached(residuals, cotangents)
        pairs = zip(found, self.in_avals, strict=True)
        return [ad.zeros_like_aval(aval) if x is None else x for x, aval in pairs]

    def pull_reached(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """As `pull`, with `None` for the inputs that the kept outputs do not depend on."""
        pruned, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, [x is not None for x in cotangents])
        needed, reached = used[: len(residuals)], used[len(residuals) :]
        if not any(reached):
            return [None] * len(reached)
        known = _keep(residuals, needed)
        transposed = jax.linear_transpose(
            lambda *tangents: evaluate(pruned, [*known, *tangents]), *_keep(self.in_avals, reached)
        )
        take = iter(transposed([x for x in cotangents if x is not None])).__next__
        return [take() if flag else None for flag in reached]

    def push(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """One tangent an output. `None` leaves an input out."""
        zeros = [ad.zeros_like_aval(aval) for aval in self.in_avals]
        # A linear program is its own derivative, and `jvp` skips what no tangent reaches.
        run = lambda *inputs: (evaluate(self.jaxpr, [*residuals, *inputs]), None)
        try:
            return push(run, zeros, tangents)[1]
        except NotImplementedError as error:
            if "custom_lin" not in str(error):
                raise
            raise NotImplementedError(
                "The function calls a custom_vjp function, a stencil or fd.loop, which forward "
                "mode cannot pass through. Use grad, vjp or jacrev."
            ) from None

    @functools.cached_property
    def identity(self) -> Any:
        """Equal for programs with equal reverse passes.

        The linear program cannot tell: a custom rule is a fresh closure in it until it is traced.
        """
        try:
            return Program(jax.make_jaxpr(self.pull)(self.residual_avals, self.out_avals))
        except Exception:  # A rule that needs values. If it is faulty, using it will say so.
            return object()


def _keep(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [x for x, flag in zip(values, flags, strict=True) if flag]
