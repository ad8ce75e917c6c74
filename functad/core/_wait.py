"""Put one operation after others, where no data flows between them.

XLA writes into a buffer only if every read of it is sure to come first. Otherwise it copies the
whole array. `wait_for(values)` returns an integer zero that XLA cannot know until `values` have
been computed. Added to the index of an operation, it puts that operation after them.

It is a primitive so that it never keeps a value alive: one that nothing else uses, such as the loss
under `grad`, is dropped.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from functad.core._composite import Composite
from functad.core._holes import fill, only
from functad.tree import PyTree, is_tracer

wait_p = Composite("functad_wait_for")

_ZERO_TYPE = jax.core.ShapedArray((), np.int32)


def wait_for(values: PyTree) -> tuple[jax.Array, PyTree]:
    """A zero that is ready only once `values` are, and `values`, to be used in their place."""
    leaves, treedef = jax.tree.flatten(values)
    awaited = [is_tracer(x) and _holds_numbers(x) for x in leaves]
    if not any(awaited):
        return jnp.zeros((), jnp.int32), values
    ready, *passed = wait_p.bind(*compress(leaves, awaited))
    passed.reverse()
    return ready, treedef.unflatten(fill([passed.pop() if on else None for on in awaited], leaves))


def _holds_numbers(x: jax.Array) -> bool:
    return x.size != 0 and (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == jnp.bool_)


def _zero_from_barrier(*values: jax.Array) -> Sequence[jax.Array]:
    return lax.optimization_barrier([jnp.zeros((), jnp.int32), *values])


def _zero_from_branch(*values: jax.Array) -> jax.Array:
    """XLA's CPU compiler drops barriers before it decides on copies, but keeps a conditional.

    The branch that reads the values is never taken, and they are passed to it without a copy.
    """

    def read_each() -> jax.Array:
        firsts = [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim).reshape(()) for x in values]
        return jnp.count_nonzero(jnp.stack([x.astype(bool) for x in firsts])).astype(jnp.int32)

    if not values:
        return jnp.zeros((), jnp.int32)
    never = lax.optimization_barrier(jnp.zeros((), bool))
    return lax.cond(never, read_each, lambda: jnp.zeros((), jnp.int32))


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *values: ir.Value) -> Sequence[ir.Value]:
    # Without their shardings, which JAX would otherwise want the two branches to agree on.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]  # type: ignore
    inner = ctx.replace(avals_in=plain, avals_out=[_ZERO_TYPE])
    return [*mlir.lower_fun(_zero_from_branch, multiple_results=False)(inner, *values), *values]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    # Releases of JAX differ in what else they pass.
    eqn = next(x for x in rest if isinstance(x, core.JaxprEqn))
    kept = used[1:]
    if not any(used):
        return kept, None
    inputs = list(compress(eqn.invars, kept))
    outputs = list(compress(eqn.outvars, [True, *kept]))
    return kept, eqn.replace(invars=inputs, outvars=outputs)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[list, list]:
    return wait_p.bind(*primals), [ad.Zero(_ZERO_TYPE.to_tangent_aval()), *tangents]


def _transpose(cotangents: Sequence[jax.Array], *values: jax.Array) -> list[jax.Array | None]:
    return only(cotangents[1:], [ad.is_undefined_primal(x) for x in values])


def _batch(values: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[list, list]:
    return wait_p.bind(*values), [None, *axes]


wait_p.expand = lambda *values: [jnp.zeros((), jnp.int32), *values]
wait_p.def_impl(wait_p.expand)
wait_p.def_abstract_eval(lambda *values: [_ZERO_TYPE, *values])
mlir.register_lowering(wait_p, mlir.lower_fun(_zero_from_barrier))
mlir.register_lowering(wait_p, _lower_for_cpu, platform="cpu")
partial_eval.dce_rules[wait_p] = _drop_unused
ad.primitive_jvps[wait_p] = _jvp
ad.primitive_transposes[wait_p] = _transpose
batching.primitive_batchers[wait_p] = _batch
