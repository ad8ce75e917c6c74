"""A loop over flat leaves: the forward sweep, the reverse sweep and the rule that joins them.

Under `vmap`, `until` stops each example at its own step. All counters are still shared: the batch
runs as long as its slowest example, and the others are held by a select after the step (or after
its pullback, so that no NaN leaks). A counter for each example would make JAX select between whole
buffers at every step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from functad.core import only
from functad.loops import _store
from functad.loops._activity import Activity, activity, pull
from functad.loops._schedule import stride
from functad.loops._store import Keep

Leaves = list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """All that is static in a loop. `consts` are the values that `body` and `until` close over."""

    body: Callable[[Leaves, Any, Leaves], Leaves]  # (consts, i, state) -> state
    until: Callable[[Leaves, Leaves], Any] | None  # (consts, state) -> bool
    steps: int
    checkpoints: int | None  # Fewer than `steps`.
    keep: tuple[Keep, ...]
    dtypes: tuple[Any, ...]

    @property
    def checked(self) -> list[int]:
        """The leaves that are stored as bits, and could hold something else."""
        pairs = enumerate(zip(self.keep, self.dtypes, strict=True))
        return [n for n, (how, dtype) in pairs if how is Keep.BITS and dtype != jnp.bool_]

    @functools.cached_property
    def reverse(self) -> Callable[..., Any]:
        """Compiled once, for a pullback that is called many times outside `jit`."""
        return jax.jit(functools.partial(_reverse, dataclasses.replace(self)), static_argnums=0)


@jax.custom_batching.custom_vmap
def batch_max(x: jax.Array) -> jax.Array:
    """`x`, or its maximum over every enclosing `vmap`."""
    return x


@batch_max.def_vmap
def _batch_max(size: int, batched: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return batch_max(jnp.max(x, axis=0, initial=x.dtype.type(0))), False


def _hold(live: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(live, a, b), new, old)


def _forward(loop: Loop, consts: Leaves, state: Leaves, record: bool) -> tuple[Any, Any]:
    """Returns `(state, strays)`, and the tape if `record`. A stray is a bit that is not 0 or 1."""
    every_step = record and loop.checkpoints is None
    strays_in = lambda state: [jnp.any((state[n] != 0) & (state[n] != 1)) for n in loop.checked]
    going = lambda state: ~loop.until(consts, state) if loop.until else None

    def step(i: Any, carry: Any) -> Any:
        state, strays, live, count, buffers = carry
        if every_step:
            buffers = _store.save(loop.keep, buffers, i, state)
        new = loop.body(consts, i, state)
        if loop.until:
            new, count = _hold(live, new, state), count + live.astype(count.dtype)
            live &= going(new)
        return new, list(map(jnp.logical_or, strays, strays_in(new))), live, count, buffers

    def advance(start: Any, stop: Any, carry: Any) -> Any:
        if loop.until is None:
            return lax.fori_loop(start, stop, step, carry)
        more = lambda c: (c[0] < stop) & batch_max(c[1][2])
        return lax.while_loop(more, lambda c: (c[0] + 1, step(*c)), (start, carry))[1]

    slots = loop.checkpoints or loop.steps
    buffers = _store.allocate(loop.keep, state, slots) if record else None
    live = going(state)
    count = None if live is None else jnp.zeros_like(live, "int32")
    carry, places = (state, strays_in(state), live, count, buffers), None
    if record and loop.checkpoints:

        def segment(outer: Any, slot: Any) -> Any:
            start, (state, *rest, buffers) = outer
            stop = start + stride(loop.steps - start, slots - slot)
            buffers = _store.save(loop.keep, buffers, slot, state)
            return (stop, advance(start, stop, (state, *rest, buffers))), start

        (_, carry), places = lax.scan(segment, (jnp.int32(0), carry), lax.iota("int32", slots))
    else:
        carry = advance(0, loop.steps, carry)
    state, strays, _, count, buffers = carry
    return (state, strays), (buffers, places, count)


def _reverse(loop: Loop, perturbed: Activity, consts: Leaves, tape: Any, cotangents: Leaves) -> Any:
    """Cotangents of the constants and of the first state, with `None` where there is none."""
    buffers, places, count = tape
    load = lambda buffers, slot: _store.load(loop.keep, buffers, slot, loop.dtypes)
    steps = loop.steps if count is None else _longest(count)
    like = load(buffers, 0)
    reached, active = activity(
        loop.body, consts, like, perturbed, [ct is not None for ct in cotangents]
    )
    if not any(active.state):
        return [None] * len(consts), [None] * len(like)
    if count is not None:
        _refuse_uneven_sums(count, only(consts, active.consts))

    def retreat(i: Any, state: Leaves, old: Any) -> Any:
        to_consts, to_state = pull(loop.body, reached, active, consts, i, state, old[1])
        new = jax.tree.map(jnp.add, old[0], to_consts), to_state
        return new if count is None else _hold(i < count, new, old)

    def plain(done: Any, sums: Any) -> Any:
        i = steps - 1 - done
        return retreat(i, load(buffers, i), sums)

    def binomial(done: Any, carry: Any) -> Any:
        """The slots up to `top` are a stack of states, whose step numbers are in `places`."""
        buffers, places, top, sums = carry
        target = jnp.int32(steps - 1 - done)

        def leg(carry: Any) -> Any:
            buffers, places, slot, start, state = carry
            buffers = _store.save(loop.keep, buffers, slot, state)
            stop = jnp.minimum(start + stride(target + 1 - start, len(places) - slot), target)
            state = lax.fori_loop(start, stop, functools.partial(loop.body, consts), state)
            return buffers, places.at[slot].set(start), slot + 1, stop, state

        first = buffers, places, top, places[top], load(buffers, top)
        buffers, places, slot, _, state = lax.while_loop(lambda c: c[3] < target, leg, first)
        # With no leg, the top state was the target itself, and is popped.
        return buffers, places, slot - 1, retreat(target, state, sums)

    # Half-precision sums would stop growing after a few hundred steps.
    wide = lambda x: jnp.zeros_like(x, jnp.promote_types(jnp.result_type(x), "float32"))
    sums = (
        [wide(x) if on else None for x, on in zip(consts, active.consts, strict=True)],
        [
            (jnp.zeros_like(x) if ct is None else ct) if on else None
            for x, ct, on in zip(like, cotangents, active.state, strict=True)
        ],
    )
    if places is None:
        sums = lax.fori_loop(0, steps, plain, sums)
    else:
        top = jnp.sum(places < steps, dtype="int32") - 1
        sums = lax.fori_loop(0, steps, binomial, (buffers, places, top, sums))[3]
    narrow = lambda total, x: None if total is None else total.astype(jnp.result_type(x))
    return list(map(narrow, sums[0], consts)), only(sums[1], perturbed.state)


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _longest(count: Any) -> jax.Array:
    """The most steps that any example of a `vmap`, or any device of a `shard_map`, has run."""
    count = batch_max(count)
    return lax.pmax(count, tuple(_varying(count))) if _varying(count) else count


def _refuse_uneven_sums(count: Any, consts: Leaves) -> None:
    """Each step's pullback would sum over all devices, those that have stopped included."""
    if any(x is not None and _varying(count) - _varying(x) for x in consts):
        raise TypeError(
            "Inside shard_map, until stops each device at its own step, but the body closes over a "
            "parameter that the devices share. Make until the same on all of them with lax.pmax, "
            "or pass the parameter through lax.pcast(..., to='varying') before the loop."
        )


class _Tag(str):
    """The name on the first equation of a loop's primal, through which `find` knows it."""

    loop: Loop
    shapes: list[tuple[int, ...]]


def find(eqn: core.JaxprEqn) -> Loop | None:
    """The loop that an equation runs, as `run(loop, consts, state)`; `None` if under `vmap`."""
    if eqn.primitive is core.primitives.custom_vjp_call_p:
        for inner in eqn.params["call_jaxpr"].eqns[:1]:
            tag = inner.params.get("name")
            if isinstance(tag, _Tag) and tag.shapes == [v.aval.shape for v in eqn.invars]:  # type: ignore
                return tag.loop
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run(loop: Loop, consts: Leaves, state: Leaves) -> tuple[Leaves, Leaves]:
    """The last state, and for each of `loop.checked` whether it held anything but 0 and 1."""
    tag = _Tag("functad_loop")
    tag.loop, tag.shapes = loop, [jnp.shape(x) for x in (*consts, *state)]
    checkpoint_name(jnp.int32(0), tag)
    return _forward(loop, consts, state, record=False)[0]


def _run_fwd(loop: Loop, consts: Sequence[Any], state: Sequence[Any]) -> Any:
    # In the shapes of empty arrays. In the residuals' structure, flags would go stale: JAX keeps a
    # forward jaxpr for each set of perturbed inputs, but only the structure that it traced last.
    marks = [[jnp.zeros((0, int(x.perturbed)), bool) for x in xs] for xs in (consts, state)]
    consts = [x.value for x in consts]
    out, tape = _forward(loop, consts, [x.value for x in state], record=True)
    return out, (marks, consts, tape)


def _run_bwd(loop: Loop, residuals: Any, cotangents: Any) -> Any:
    marks, consts, tape = residuals
    perturbed = Activity(*(tuple(mark.shape[-1] == 1 for mark in some) for some in marks))
    given = [
        None if isinstance(ct, SymbolicZero) or not jnp.issubdtype(dtype, jnp.inexact) else ct
        for ct, dtype in zip(cotangents[0], loop.dtypes, strict=True)
    ]
    return loop.reverse(perturbed, consts, tape, given)


run.defvjp(_run_fwd, _run_bwd, symbolic_zeros=True)
