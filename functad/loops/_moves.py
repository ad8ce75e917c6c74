"""Steps that move a leaf of the state to another place, as `(now, before) -> (new, now)` does.

XLA keeps each leaf of a loop's state in one buffer, so it copies a leaf that moves, and in practice
several times. We therefore compile a few steps as one *group*. Inside it the move is only a change
of name, and each new value can be written straight into a buffer that is no longer needed.

For that, XLA must know that the buffer's last read has happened. Saving and loading checkpoints do
not depend on the steps beside them, so `in_turn` orders them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from functad.core import Loop, wait_for

Carry = TypeVar("Carry")

_WORTH_IT = 4096  # Elements. Copying fewer costs too little to pay for the longer compile.
_MOST_MOVES = 4


def moves(loop: Loop) -> dict[int, int]:
    """For each leaf of the state that a step hands on unchanged in another place: that place."""
    jaxpr = loop.body.jaxpr
    before = jaxpr.invars[loop.num_consts + 1 :][: loop.num_state]
    return {
        old: new
        for old, var in enumerate(before)
        for new, result in enumerate(jaxpr.outvars[: loop.num_state])
        if result is var and new != old
    }


def group_size(loop: Loop) -> int:
    """How many steps to compile as one: two more than the times that a large value is moved."""
    places = {old: new for old, new in moves(loop).items() if _is_large(loop.body.out_avals[new])}
    moving = set(places)
    for count in range(_MOST_MOVES + 1):
        if not moving:
            return count + 2 if count else 1
        moving = {places[old] for old in moving} & places.keys()
    return 1  # A swap never ends, and a long queue is not worth its compile time.


def _is_large(aval: Any) -> bool:
    return isinstance(aval.size, int) and aval.size >= _WORTH_IT


def in_turn(values: Carry, size: int) -> tuple[Array, Carry]:
    """As `wait_for`, in groups of this size. A single step has nothing beside it to wait for."""
    return wait_for(values) if size > 1 else (jnp.int32(0), values)


def in_groups(
    start: Any,
    stop: Any,
    step: Callable[[Array, Carry], Carry],
    carry: Carry,
    size: int,
    unroll: int = 1,
) -> Carry:
    """`lax.fori_loop` in groups of `size` steps, even if the bounds are known only at run time.

    The user's `unroll`, which needs fixed bounds, is used in its place if it was given.
    """
    if size == 1 or unroll is True or unroll != 1:
        return lax.fori_loop(start, stop, step, carry, unroll=unroll)

    def group(n: Array, carry: Carry) -> Carry:
        def member(k: Array, carry: Carry) -> Carry:
            return step(start + n * size + k, carry)

        return lax.fori_loop(0, size, member, carry, unroll=True)

    count = (stop - start) // size
    return lax.fori_loop(start + count * size, stop, step, lax.fori_loop(0, count, group, carry))
