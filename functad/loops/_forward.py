"""A loop's forward pass in plain JAX: what its equation becomes when the program is compiled."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

from functad.core import Loop, Schedule, mark_repeated
from functad.loops._moves import group_size, in_groups
from functad.loops._schedule import stride
from functad.loops._tape import Leaves, Tape, blank_tape, read, save, write, zeros


class _Progress(NamedTuple):
    state: Leaves
    ys: Leaves
    tape: Tape | None


def state_types(loop: Loop) -> list[ShapedArray]:
    return loop.body.out_avals[: loop.num_state]  # type: ignore


def ys_types(loop: Loop) -> list[ShapedArray]:
    entries = loop.body.out_avals[loop.num_state :]
    return [core.unmapped_aval(loop.schedule.steps, 0, aval) for aval in entries]  # type: ignore


def position(schedule: Schedule, i: Any) -> Any:
    """The entry of `xs` and `ys` that belongs to step `i`."""
    return schedule.steps - 1 - i if schedule.reverse else i


def forward(*operands: Array, **params: Any) -> list[Array]:
    """The last state, the ys and, if the loop is recording, the arrays of its tape."""
    loop = Loop(**params)
    schedule = loop.schedule
    consts, first, xs = loop.split(operands)
    recording = loop.recording is not None
    group = group_size(loop)
    if recording:  # The backward pass computes every step again.
        loop = dataclasses.replace(loop, body=mark_repeated(loop.body))

    def keep(tape: Any, slot: ArrayLike, state: Leaves) -> Tape:
        return tape._replace(buffers=save(loop.recording, tape.buffers, slot, state))

    def step(i: Array, now: _Progress) -> _Progress:
        tape = now.tape
        if recording and schedule.checkpoints is None:
            tape = keep(tape, i, now.state)
        if tape is not None and tape.ran is not None:
            tape = tape._replace(ran=tape.ran + 1)
        at = position(schedule, i)
        state, y = loop.step(consts, i, now.state, [read(x, at) for x in xs])
        return _Progress(state, [write(*pair, at) for pair in zip(now.ys, y, strict=True)], tape)

    def advance(start: ArrayLike, stop: ArrayLike, now: _Progress, unroll: int = 1) -> _Progress:
        if loop.until is None:
            return in_groups(start, stop, step, now, group, unroll)

        def going(carry: tuple[Array, _Progress]) -> Array:
            i, now = carry
            return (i < stop) & ~loop.is_done(consts, now.state)

        def next_step(carry: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
            i, now = carry
            return i + 1, step(i, now)

        return lax.while_loop(going, next_step, (jnp.int32(start), now))[1]

    def to_next_checkpoint(carry: tuple[Array, Any], slot: Array) -> tuple[Any, Array]:
        start, now = carry
        stop = start + stride(schedule.steps - start, schedule.checkpoints - slot)  # type: ignore
        now = now._replace(tape=keep(now.tape, slot, now.state))
        return (stop, advance(start, stop, now)), start

    first = [jnp.asarray(x) for x in first]
    tape = blank_tape(loop, first) if recording else None
    now = _Progress(first, [zeros(aval) for aval in ys_types(loop)], tape)
    if recording and schedule.checkpoints:
        slots = lax.iota("int32", schedule.checkpoints)
        (_, now), starts = lax.scan(to_next_checkpoint, (jnp.int32(0), now), slots)
        now = now._replace(tape=now.tape._replace(starts=starts))
    else:
        now = advance(0, schedule.steps, now, schedule.unroll)
    return jax.tree.leaves(now)
