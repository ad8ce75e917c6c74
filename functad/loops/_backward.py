"""A loop's backward pass in plain JAX, written twice.

Both forms visit the steps from the last to the first, compute each one again from its state, and
pull the cotangents back through it. They differ in where that state comes from:

- `from_tape` reads it from the tape, or recomputes it from a checkpoint on the binomial schedule.
  This is what runs for a gradient. Its inner loops end at run time, so JAX cannot transpose it.
- `from_first_state` needs only the loop's operands, and is made of loops of fixed length, so it has
  derivatives of any order. With checkpoints it keeps about twice the square root of the steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.typing import ArrayLike

from functad.core import (
    Flags,
    Loop,
    Schedule,
    bind_loop,
    evaluate,
    fill,
    only,
    pull_back,
    scatter,
    wide,
)
from functad.loops._activity import needed_operands, pruned, with_counter, without_counter
from functad.loops._forward import position, state_types
from functad.loops._moves import group_size, in_groups, in_turn, moves
from functad.loops._schedule import stride
from functad.loops._tape import Keep, Leaves, Tape, load, read, save, write, zeros
from functad.tree import PyTree


class Cotangents(NamedTuple):
    """One entry for each operand of the loop, with `None` for those that are not active."""

    consts: Leaves  # Summed over the steps that have been reversed.
    state: Leaves
    xs: Leaves


class _Stack(NamedTuple):
    """The checkpoints in use: the slots up to `top`, whose step numbers are in `starts`."""

    buffers: Leaves
    starts: Array
    top: Array


class _Pushing(NamedTuple):
    """On the way up a run. The next step waits for `ready`, a zero from `in_turn`."""

    buffers: Leaves
    state: Leaves
    ready: Array


class _Popping(NamedTuple):
    """On the way down a run."""

    state: Leaves
    later: Cotangents
    ready: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    """The backward pass of a recording loop, for one choice of cotangents."""

    loop: Loop
    replayed: Loop  # The same loop, as a second derivative should see it.
    moving: Flags
    active: Flags

    @functools.cached_property
    def _pull_step(self) -> Callable[..., Leaves]:
        """Compiled, so that the several places that call it share one trace."""
        moving = with_counter(self.loop, self.moving, False)

        def step_pullback(inputs: Leaves, cotangents: Leaves) -> Leaves:
            body = functools.partial(evaluate, self.loop.body)
            found = pull_back(body, inputs, moving, cotangents)
            return only(without_counter(self.loop, found), self.active)

        return jax.jit(step_pullback)

    @functools.cached_property
    def _in_next_state(self) -> dict[int, int]:
        """The leaves that a run of checkpoints need not save, and where the next state has them."""
        keep = self.loop.recording
        moved = {} if self.loop.until else moves(self.loop)  # A stopped loop moves nothing.
        return {old: new for old, new in moved.items() if keep[old] is keep[new] is Keep.WHOLE}

    def _retreat(
        self, consts: Leaves, i: Any, state: Leaves, x: Leaves, later: Cotangents, y: Leaves
    ) -> Cotangents:
        """Reverse step `i`. The result's `xs` are the cotangents of this step's entry alone."""
        inputs = [*consts, jnp.asarray(i, "int32"), *state, *x]
        found = Cotangents(*self.loop.split(self._pull_step(inputs, [*later.state, *y])))
        sums = jax.tree.map(
            lambda total, g: total + g.astype(total.dtype), later.consts, found.consts
        )
        return found._replace(consts=sums)

    def _start(self, consts: Leaves, xs: Leaves, given: Leaves) -> Cotangents:
        """The cotangents before any step is reversed."""
        on_consts, on_state, on_xs = self.loop.split(self.active)

        def blank_sum(x: Array) -> Array:
            return jnp.zeros_like(x, wide(jax.typeof(x).dtype))

        return Cotangents(
            jax.tree.map(blank_sum, only(consts, on_consts)),
            fill(given, jax.tree.map(zeros, only(state_types(self.loop), on_state))),
            jax.tree.map(lambda x: zeros(jax.typeof(x)), only(xs, on_xs)),
        )

    def _finish(self, consts: Leaves, found: Cotangents) -> list[Array]:
        def narrow(total: Array, x: Array) -> Array:
            return total.astype(jax.typeof(x).dtype)

        sums = jax.tree.map(narrow, found.consts, only(consts, self.loop.split(self.active)[0]))
        return jax.tree.leaves(found._replace(consts=sums))

    def from_tape(
        self, consts: Leaves, xs: Leaves, tape: Tape, of_state: Leaves, of_ys: Leaves
    ) -> list[Array]:
        """The cotangents of the active operands, from those of the last state and of the ys."""
        loop = self.loop
        keep, schedule, types = loop.recording, loop.schedule, state_types(loop)
        steps = schedule.steps
        if tape.ran is not None:
            _refuse_uneven_sums(tape.ran, only(consts, loop.split(self.active)[0]))
            steps = _longest(tape.ran)

        def entries(stacks: Leaves, i: Array) -> Leaves:
            return jax.tree.map(lambda stack: read(stack, position(schedule, i)), stacks)

        def retreat(i: Array, state: Leaves, later: Cotangents) -> Cotangents:
            new = self._retreat(consts, i, state, entries(xs, i), later, entries(of_ys, i))
            place = functools.partial(write, index=position(schedule, i))
            new = new._replace(xs=jax.tree.map(place, later.xs, new.xs))
            if tape.ran is None:
                return new
            # Another example of a `vmap`, or another device, may have run for longer than this one.
            return _hold((i < tape.ran) & ~loop.is_done(consts, state), new, later)

        def from_own_slot(done: Array, later: Cotangents) -> Cotangents:
            i = jnp.int32(steps - 1 - done)
            return retreat(i, load(keep, tape.buffers, i, types), later)

        def steps_remain(carry: tuple[_Stack, Array, Cotangents]) -> Array:
            _, end, _ = carry
            return end > 0

        def reverse_run(
            carry: tuple[_Stack, Array, Cotangents],
        ) -> tuple[_Stack, Array, Cotangents]:
            """Reverse the steps before `end` whose states fit on the stack together."""
            stack, end, later = carry
            x_at = functools.partial(entries, xs)
            stack, start, last = self._recompute(consts, x_at, stack, end - 1)

            def pop(done: Array, carry: _Popping) -> _Popping:
                i = jnp.int32(end - 1 - done) + carry.ready
                earlier = retreat(i, carry.state, carry.later)
                ready, of_state = in_turn(earlier.state, group)
                slot = jnp.maximum(stack.top + i - start, 0) + ready  # That of step i - 1.
                state = load(keep, stack.buffers, slot, types)
                for old, new in self._in_next_state.items():
                    state[old] = carry.state[new]
                return _Popping(state, earlier._replace(state=of_state), ready)

            first = _Popping(last, later, jnp.int32(0))
            earlier = in_groups(0, end - start, pop, first, group).later
            return stack, start, earlier

        found = self._start(consts, xs, of_state)
        group = group_size(loop)
        if tape.starts is None:
            unroll = schedule.unroll if tape.ran is None else 1
            found = in_groups(0, steps, from_own_slot, found, group, unroll)
        else:
            stack = _Stack(
                tape.buffers, tape.starts, jnp.sum(tape.starts < steps, dtype="int32") - 1
            )
            _, _, found = lax.while_loop(
                steps_remain, reverse_run, (stack, jnp.int32(steps), found)
            )
        return self._finish(consts, found)

    def _recompute(
        self, consts: Leaves, x_at: Callable[[Array], Leaves], stack: _Stack, target: Array
    ) -> tuple[_Stack, Array, Leaves]:
        """Advance from the newest checkpoint to step `target`, leaving more on the way.

        The schedule ends with a *run*: steps that each get a checkpoint. This returns the stack,
        the run's first step, and the state before `target`. The run's other states are in the slots
        just above the stack's top, which are free again once the run has been reversed.
        """
        loop = self.loop
        keep, types = loop.recording, state_types(loop)
        replay = _replay(loop)
        group = group_size(loop)

        def step(i: Array, state: Leaves) -> Leaves:
            new = replay(consts, i, state, x_at(i))
            return _hold(~loop.is_done(consts, state), new, state) if loop.until else new

        def too_far_for_a_run(carry: tuple[_Stack, Array, Leaves]) -> Array:
            (_, starts, slot), start, _ = carry
            return target - start > len(starts) - slot

        def to_next_checkpoint(carry: tuple[_Stack, Array, Leaves]) -> tuple[_Stack, Array, Leaves]:
            (buffers, starts, slot), start, state = carry
            stack = _Stack(save(keep, buffers, slot, state), starts.at[slot].set(start), slot + 1)
            stop = jnp.minimum(start + stride(target + 1 - start, len(starts) - slot), target)
            return stack, stop, in_groups(start, stop, step, state, group)

        # Here `top` is the slot that the state in hand belongs in.
        first = stack, stack.starts[stack.top], load(keep, stack.buffers, stack.top, types)
        stack, start, state = lax.while_loop(too_far_for_a_run, to_next_checkpoint, first)

        def save_and_step(i: Array, carry: _Pushing) -> _Pushing:
            saved = save(keep, carry.buffers, stack.top + i - start + carry.ready, carry.state)
            for old in self._in_next_state:
                saved[old] = None
            ready, saved = in_turn(saved, group)
            return _Pushing(fill(saved, carry.buffers), step(i + ready, carry.state), ready)

        before = _Pushing(stack.buffers, state, jnp.int32(0))
        buffers, state, _ = in_groups(start, target, save_and_step, before, group)
        return _Stack(buffers, stack.starts, stack.top - 1), start, state

    def from_first_state(
        self, consts: Leaves, xs: Leaves, tape: Tape, of_state: Leaves, of_ys: Leaves
    ) -> list[Array]:
        """The same as `from_tape`, reading only the tape's first state."""
        loop = self.loop
        steps = loop.schedule.steps
        replay = _replay(self.replayed)
        # Each step's number and entries, in the order in which the steps run.
        flip = functools.partial(jax.tree.map, lambda x: x[::-1] if loop.schedule.reverse else x)
        inputs = lax.iota("int32", steps), flip(xs), flip(of_ys)

        def unless_done(state: Leaves, run: Callable[[], Any], idle: Callable[[], Any]) -> Any:
            return run() if loop.until is None else lax.cond(loop.is_done(consts, state), idle, run)

        def advance(_: Array, state: Leaves, entry: Any) -> tuple[Leaves, Leaves]:
            i, x, _ = entry
            return unless_done(state, lambda: replay(consts, i, state, x), lambda: state), state

        def retreat(_: Array, carry: Leaves, entry: Any) -> tuple[Leaves, Leaves]:
            state, (i, x, y) = entry
            idle = only([zeros(jax.typeof(leaf)) for leaf in x], loop.split(self.active)[2])
            later = Cotangents(carry[: loop.num_consts], carry[loop.num_consts :], idle)
            run = functools.partial(self._retreat, consts, i, state, x, later, y)
            new = unless_done(state, run, lambda: later)
            return [*new.consts, *new.state], new.xs

        def run_piece(_: Any, state: Leaves, piece: Any) -> tuple[Leaves, Leaves]:
            """Advance over some steps, and also return the state from which they start."""
            return bind_loop(advance, state, piece, Schedule(piece[0].shape[0]))[0], state

        def reverse_piece(_: Any, carry: Leaves, entry: Any) -> tuple[Leaves, Leaves]:
            state, piece = entry
            length = piece[0].shape[0]
            _, states = bind_loop(advance, state, piece, Schedule(length))
            return bind_loop(retreat, carry, (states, piece), Schedule(length, reverse=True))

        first = load(loop.recording, tape.buffers, 0, state_types(loop))
        start = self._start(consts, xs, of_state)
        carry = [*start.consts, *start.state]
        if loop.schedule.checkpoints is None or not isinstance(steps, int):
            carry, of_xs = reverse_piece(None, carry, (first, inputs))
        else:
            # Equal pieces, and then a last one with the steps that remain: at least one.
            length = math.isqrt(steps)
            count = (steps - 1) // length
            cut = count * length
            pieces = jax.tree.map(lambda x: x[:cut].reshape(count, length, *x.shape[1:]), inputs)
            rest = jax.tree.map(lambda x: x[cut:], inputs)
            last, starts = bind_loop(run_piece, first, pieces, Schedule(count))
            carry, late = reverse_piece(None, carry, (last, rest))
            backward = Schedule(count, reverse=True)
            carry, early = bind_loop(reverse_piece, carry, (starts, pieces), backward)
            of_xs = jax.tree.map(_join, early, late)
        found = Cotangents(carry[: loop.num_consts], carry[loop.num_consts :], flip(of_xs))
        return self._finish(consts, found)


def _hold(going: Array, new: PyTree, old: PyTree) -> PyTree:
    """Undo a step that should not have run. Selecting afterwards leaks none of its NaNs."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(going, a, b), new, old)


def _join(pieces: Array, rest: Array) -> Array:
    return jnp.concatenate([lax.collapse(pieces, 0, 2), rest])


def _replay(loop: Loop) -> Callable[[Leaves, ArrayLike, Leaves, Leaves], Leaves]:
    """One step that computes only the leaves on the tape. The others stay the zeros they are."""
    kept = [how is not Keep.NEVER for how in loop.recording]
    no_ys = [False] * (len(loop.body.out_avals) - loop.num_state)
    needed = needed_operands(loop, kept, no_ys)
    body: core.ClosedJaxpr = pruned(loop, needed, no_ys).body

    def step(consts: Leaves, i: ArrayLike, state: Leaves, x: Leaves) -> Leaves:
        inputs = [*consts, jnp.asarray(i, "int32"), *state, *x]
        new = evaluate(body, list(compress(inputs, with_counter(loop, needed, True))))
        return fill(scatter(new, loop.split(needed)[1]), state)

    return step


def _varying(x: Array) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which devices hold different values."""
    return jax.typeof(x).manual_axis_type.varying


def _longest(count: Array) -> Array:
    """The most steps that any device of a `shard_map` has run."""
    return lax.pmax(count, tuple(_varying(count))) if _varying(count) else count


def _refuse_uneven_sums(count: Array, consts: Leaves) -> None:
    """Each step's pullback would sum over all devices, those that have stopped included."""
    if any(x is not None and _varying(count) - _varying(x) for x in consts):
        raise TypeError(
            "Inside shard_map, until stops each device at its own step, but the body closes over a "
            "parameter that the devices share. Make until the same on all of them with lax.pmax, "
            "or pass the parameter through lax.pcast(..., to='varying') before the loop."
        )
