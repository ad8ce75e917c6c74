"""Make the backward pass of a program take its sums in float32, where it has narrower floats.

A value that is used many times gets the sum of their cotangents, and JAX takes that sum in the
value's own dtype. In bfloat16 it stops growing at 256 times its terms. So a weight that `vmap`
shares among 4,096 examples can get a gradient that is 16 times too small.

Only broadcasts and gathers use a value many times. The pass casts their operand up and their result
down again, which changes no value going forward and makes the transposed sum a wide one. Matrix
products and convolutions are left alone, since XLA accumulates those in float32 already.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import primitives

from functad.core._descend import can_descend, descend
from functad.core._dtypes import cast, wide, widen
from functad.core._holes import fill, only
from functad.core._jaxpr import equations, evaluate, rebind, trace
from functad.core._primitives import ELEMENTWISE

T = TypeVar("T")


def is_narrow(x: object) -> bool:
    """Whether an array, or its type, holds floats of fewer than 32 bits."""
    dtype = getattr(x, "dtype", None)
    return dtype is not None and wide(dtype) != dtype


def has_narrow(jaxpr: core.ClosedJaxpr) -> bool:
    """Whether the program takes, computes or returns a narrow float."""
    return any(map(is_narrow, jaxpr.out_avals)) or any(map(_reads_narrow, equations(jaxpr)))


def broadcast_wide(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`jnp.broadcast_to`, with a gradient that is summed in float32 at least."""
    if jnp.shape(x) == tuple(shape):
        return x
    return cast(jnp.broadcast_to(widen(x), shape), jax.typeof(x).dtype)


def with_wide_sums(fun: Callable[[], T]) -> T:
    """`fun()`, with the gradients for all that it closes over summed in float32 at least."""
    traced = trace(fun)
    return traced.out.unflatten(evaluate(traced.jaxpr, traced.closure, _widen_equation))


def _reads_narrow(eqn: core.JaxprEqn) -> bool:
    return any(isinstance(v, core.Var) and is_narrow(v.aval) for v in eqn.invars)


def _widen_equation(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    if can_descend(eqn):
        bodies = core.jaxprs_in_params(eqn.params)
        if any(_reads_narrow(inner) for body in bodies for inner in equations(body)):
            return descend(eqn, inputs, _widen_equation)
    elif _reads_narrow(eqn):
        if eqn.primitive in (primitives.broadcast_in_dim_p, primitives.gather_p):
            return _repeat_wide(eqn, inputs)
        if eqn.primitive.name in ELEMENTWISE:  # Its operands broadcast without an equation.
            shape = eqn.outvars[0].aval.shape  # type: ignore
            inputs = [broadcast_wide(x, shape) if is_narrow(x) else x for x in inputs]
        elif eqn.primitive is primitives.custom_jvp_call_p and len(inputs) > 1:
            return _widen_custom_jvp(eqn, inputs)
    return rebind(eqn, inputs)


def _repeat_wide(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    operand, *rest = inputs
    (result,) = rebind(eqn, [widen(operand), *rest])
    return [cast(result, operand.dtype)]


def _widen_custom_jvp(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    """The broadcasts that matter are in the rule, which has no jaxpr until it is called."""

    @jax.custom_jvp
    def call(*primals: jax.Array) -> list[jax.Array]:
        return rebind(eqn, primals)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[list, list]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]

        def results(chosen: list[jax.Array]) -> list[jax.Array]:
            return rebind(eqn, fill(chosen, primals))

        return with_wide_sums(
            lambda: jax.jvp(results, (only(primals, moving),), (only(tangents, moving),))
        )

    call.defjvp(rule, symbolic_zeros=True)
    return call(*inputs)
