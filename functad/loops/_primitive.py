"""The rules of a loop's primitive: its types, its transpose, `vmap`, and dropping unused parts.

Its derivative is in `_derivative.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from functad.core import (
    AxisData,
    Loop,
    batch_flat,
    compat,
    evaluate,
    fill,
    gate,
    loop_p,
    scatter,
    to_front,
    transpose_through,
)
from functad.loops._activity import either, needed_operands, pruned, with_counter
from functad.loops._forward import forward, state_types, ys_types
from functad.loops._tape import Keep, Tape, blank_tape, zeros
from functad.tree import is_inexact


def effects_of(loop: Loop) -> core.Effects:
    return loop.body.effects | (loop.until.effects if loop.until else core.no_effects)


def _types(*_: Any, **params: Any) -> tuple[list[Any], core.Effects]:
    loop = Loop(**params)
    tape = []
    if loop.recording is not None:
        tape = jax.make_jaxpr(functools.partial(blank_tape, loop))(state_types(loop)).out_avals
    return [*state_types(loop), *ys_types(loop), *tape], effects_of(loop)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    return transpose_through(lambda inputs: loop_p.bind(*inputs, **params), cotangents, operands)


def drop_unused(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    loop = Loop(**eqn.params)
    count = len(loop.body.out_avals)
    state, ys = used[: loop.num_state], used[loop.num_state : count]
    recording = any(used[count:])
    if recording:
        state = either(state, [how is not Keep.NEVER for how in loop.recording])
    else:
        loop = dataclasses.replace(loop, recording=None)
    needed = needed_operands(loop, state, ys)
    outputs = [*loop.split(needed)[1], *ys, *[recording] * (len(used) - count)]
    smaller = pruned(loop, needed, ys)
    return list(needed), eqn.replace(
        invars=list(compress(eqn.invars, needed)),
        outvars=list(compress(eqn.outvars, outputs)),
        params=vars(smaller),
        effects=effects_of(smaller),
    )


def _split_known(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    """Compute now the results that depend on no unknown operand, and stage the rest.

    `jax.linear_transpose` needs this to tell a loop's counter from its linear leaves.
    """
    loop = Loop(**params)
    staged = trace.default_process_primitive(loop_p, tracers, params)
    values = [tracer.pval.get_known() for tracer in tracers]
    if all(x is not None for x in values) or loop.recording is not None:
        return staged

    def operands_for(results: Sequence[bool]) -> Sequence[bool]:
        return needed_operands(loop, results[: loop.num_state], results[loop.num_state :])

    def is_known(n: int) -> bool:
        needed = operands_for([k == n for k in range(len(staged))])
        return all(x is not None for x in compress(values, needed))

    known = list(map(is_known, range(len(staged))))
    if not any(known):
        return staged
    needed = operands_for(known)
    ys = known[loop.num_state :]
    results = pruned(loop, needed, ys).bind(*compress(values, needed))
    return fill(scatter(results, [*loop.split(needed)[1], *ys]), staged)


def _batch(
    axis: AxisData, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    """A loop over the whole batch, whose body is the `vmap` of this one's."""
    loop = Loop(**params)
    operands, batched = to_front(operands, dims)
    consts, state, xs = loop.split(operands)
    on_consts, on_state, on_xs = loop.split(batched)
    xs = [jnp.swapaxes(x, 0, 1) if flag else x for x, flag in zip(xs, on_xs, strict=True)]
    entries = [core.mapped_aval(loop.schedule.steps, 0, jax.typeof(x)) for x in xs]
    counter = loop.body.in_avals[loop.num_consts]

    def with_axis(x: Array) -> Array:
        return batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis)

    # A leaf of the state needs the batch axis if any number of steps can give it one.
    while True:
        types = [jax.typeof(x) for x in (*consts, *state)]
        until, uneven = _batch_until(loop, axis, types, [*on_consts, *on_state])
        step = functools.partial(_hold_if_done if uneven else _step, loop)
        flags = with_counter(loop, [*on_consts, *on_state, *on_xs], False)
        inputs = with_counter(loop, [*types, *entries], counter)
        body, on_results = batch_flat(step, axis, inputs, flags, on_state)
        grown = list(on_results[: loop.num_state])
        if grown == on_state:
            break
        triples = zip(state, on_state, grown, strict=True)
        state = [with_axis(x) if now and not before else x for x, before, now in triples]
        on_state = grown

    results = dataclasses.replace(loop, body=body, until=until).bind(*consts, *state, *xs)
    # The steps of ys, and the slots of a tape, come before the batch axis.
    out_dims: list[int | None] = [0 if flag else None for flag in on_state]
    out_dims += [1 if flag else None for flag in on_results[loop.num_state :]]
    if loop.recording is not None:
        buffers = Tape.of(loop, results[len(out_dims) :]).buffers
        out_dims += [
            1 if f else None for f, x in zip(on_state, buffers, strict=True) if x is not None
        ]
    return results, out_dims + [None] * (len(results) - len(out_dims))


def _batch_until(
    loop: Loop, axis: AxisData, types: list[Any], batched: list[bool]
) -> tuple[core.ClosedJaxpr | None, bool]:
    """Whether all examples are done, and whether some may be done before others."""
    if loop.until is None:
        return None, False
    each, (uneven,) = batch_flat(functools.partial(evaluate, loop.until), axis, types, batched)
    return jax.make_jaxpr(lambda inputs: jnp.all(evaluate(each, inputs)[0]))(types), uneven


def _step(loop: Loop, inputs: list[Array]) -> list[Array]:
    return evaluate(loop.body, inputs)


def _hold_if_done(loop: Loop, inputs: list[Array]) -> list[Array]:
    """One step for an example that may have stopped, while the rest of its batch goes on.

    The batch shares one counter: with one for each example, JAX would select between whole tapes at
    every step. A stopped example still computes the step, where its slope may be infinite, so a
    gate keeps derivatives out of it.
    """
    consts = inputs[: loop.num_consts]
    state = inputs[loop.num_consts + 1 :][: loop.num_state]
    going = ~loop.is_done(consts, state)
    new = evaluate(loop.body, [gate(going, x) if is_inexact(x) else x for x in inputs])
    idle = [*state, *(zeros(jax.typeof(y)) for y in new[loop.num_state :])]
    return [x if x is old else jnp.where(going, x, old) for x, old in zip(new, idle, strict=True)]


loop_p.def_expand(forward)
loop_p.def_effectful_abstract_eval(_types)
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch
compat.def_dce_rule(loop_p, drop_unused)
partial_eval.custom_partial_eval_rules[loop_p] = _split_known
