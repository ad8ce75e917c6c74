"""A primitive that runs one program and is differentiated as another, which computes the same.

`jax.custom_jvp` would do for derivatives, but transposing it transposes the program that runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching

from functad.core import (
    AxisData,
    Composite,
    batch_flat,
    compat,
    evaluate,
    jvp_through,
    to_front,
    transpose_through,
)
from functad.tree import PyTree

shortcut_p = Composite("functad_shortcut")


def shortcut(fast: Callable[..., list], plain: Callable[..., list], *args: PyTree) -> list[Array]:
    """`fast(*args)`, with the derivatives and the transpose of `plain(*args)`."""
    leaves = jax.tree.leaves(args)
    types = jax.tree.map(jax.typeof, args)
    # Either may close over traced values, which must become operands.
    quick, first = compat.open_constants(jax.make_jaxpr(fast)(*types))
    slow, second = compat.open_constants(jax.make_jaxpr(plain)(*types))
    operands = [*first, *second, *leaves]
    every = [jax.typeof(x) for x in operands]
    return shortcut_p.bind(
        *operands,
        fast=jax.make_jaxpr(_skipping(quick, len(first), len(second)))(every),
        plain=jax.make_jaxpr(_skipping(slow, 0, len(first)))(every),
    )


def _skipping(jaxpr: core.ClosedJaxpr, start: int, count: int) -> Callable[[list], list]:
    return lambda inputs: evaluate(jaxpr, inputs[:start] + inputs[start + count :])


def _batch(
    axis: AxisData, args: Sequence[Array], dims: Sequence[int | None], **programs: core.ClosedJaxpr
) -> tuple[list[Array], list[int | None]]:
    args, batched = to_front(args, dims)
    types = [jax.typeof(x) for x in args]

    def mapped(name: str, at_least: Sequence[bool]) -> tuple[core.ClosedJaxpr, Sequence[bool]]:
        return batch_flat(
            functools.partial(evaluate, programs[name]), axis, types, batched, at_least
        )

    # The two must agree on which results have the batch axis.
    fast, found = mapped("fast", ())
    plain, flags = mapped("plain", found)
    if flags != found:
        fast, _ = mapped("fast", flags)
    return shortcut_p.bind(*args, fast=fast, plain=plain), [0 if flag else None for flag in flags]


def _types(*_: Any, fast: core.ClosedJaxpr, plain: core.ClosedJaxpr) -> tuple[list, Any]:
    return list(fast.out_avals), fast.effects | plain.effects


def _jvp(primals: Sequence, tangents: Sequence, *, plain: core.ClosedJaxpr, **_: Any) -> Any:
    return jvp_through(functools.partial(evaluate, plain), primals, tangents)


def _transpose(cotangents: Sequence, *operands: Any, plain: core.ClosedJaxpr, **_: Any) -> list:
    return transpose_through(functools.partial(evaluate, plain), cotangents, operands)


shortcut_p.def_expand(lambda *operands, fast, plain: evaluate(fast, operands))
shortcut_p.def_effectful_abstract_eval(_types)
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose
batching.fancy_primitive_batchers[shortcut_p] = _batch
