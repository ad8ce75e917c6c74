"""Make the writes to a table wait for everything that reads it.

XLA updates an array in place only if every read of it is sure to come first. Otherwise it copies
the whole array. A step often has reads that its writes do not depend on: the loss's value when the
gradient is constant, a metric, or the lookup in one table that gives another table's gradient.

`wait_for(values)` returns an integer zero that XLA cannot know until `values` have been computed.
Added to the row numbers of a write, it puts the write after them. It is a primitive so that it
never keeps a value alive: one that nothing else uses, such as the loss under `grad`, is dropped.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from functad.core import fill, only
from functad.tree import PyTree, is_tracer

wait_p = core.Primitive("functad_wait_for")
wait_p.multiple_results = True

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


class Write(NamedTuple):
    """A result in two steps: `values` may read tables, and `finish(values, ready)` writes one."""

    values: PyTree
    finish: Callable[[PyTree, jax.Array], PyTree] = lambda values, ready: values

    @classmethod
    def unordered(cls, result: PyTree) -> "Write":
        """A result that nothing waits for. To wait for an array is to store it, unfused."""
        return cls(None, lambda values, ready: result)


def finish_in_order(writes: Sequence[Write]) -> list[PyTree]:
    """The result of each write. None of them starts until the values of all have been computed."""
    ready, values = wait_for([write.values for write in writes])
    return [write.finish(x, ready) for write, x in zip(writes, values, strict=True)]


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


wait_p.def_impl(lambda *values: [jnp.zeros((), jnp.int32), *values])
wait_p.def_abstract_eval(lambda *values: [_ZERO_TYPE, *values])
mlir.register_lowering(wait_p, mlir.lower_fun(_zero_from_barrier))
mlir.register_lowering(wait_p, _lower_for_cpu, platform="cpu")
partial_eval.dce_rules[wait_p] = _drop_unused
ad.primitive_jvps[wait_p] = _jvp
ad.primitive_transposes[wait_p] = _transpose
batching.primitive_batchers[wait_p] = _batch
