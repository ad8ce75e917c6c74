"""The tape: the states that a loop's forward pass keeps for its backward pass.

Each leaf of the state has a buffer of numbered slots, and slot 0 always holds the first state.
A leaf of bits takes one bit an element. A byte holds one element of eight consecutive slots, not
eight neighbouring elements. Packing is then elementwise: it fuses with the step, suits any shape,
and moves nothing between the devices of a sharded volume.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import Loop, scatter

Leaves = list[Any]
"""Arrays, one for each leaf of a struct, with `None` for those that take no part."""


class Keep(enum.Enum):
    """How the tape stores a leaf of the state."""

    WHOLE = enum.auto()
    BITS = enum.auto()
    NEVER = enum.auto()  # No derivative depends on its value.


class Tape(NamedTuple):
    buffers: Leaves
    starts: Array | None  # With checkpoints, the step whose state each slot holds.
    ran: Array | None  # With `until`, the number of steps that ran.

    @staticmethod
    def of(loop: Loop, arrays: Sequence[Any]) -> "Tape":
        """Rebuild the tape of a recording loop from its flat arrays."""
        present = [how is not Keep.NEVER for how in loop.recording]
        present += [loop.schedule.checkpoints is not None, loop.until is not None]
        *buffers, starts, ran = scatter(arrays, present)
        return Tape(buffers, starts, ran)


def blank_tape(loop: Loop, state: Leaves) -> Tape:
    """A tape that holds only the first state."""
    checkpoints = loop.schedule.checkpoints
    slots = checkpoints or loop.schedule.steps

    # Broadcasting carries the leaf's sharding over to its buffer.
    def buffer(how: Keep, x: Array) -> Array | None:
        if how is Keep.BITS:
            return lax.broadcast(x.astype(bool).astype(jnp.uint8), ((slots + 7) // 8,))
        return lax.broadcast(x, (slots,)) if how is Keep.WHOLE else None

    return Tape(
        list(map(buffer, loop.recording, state)),
        None if checkpoints is None else jnp.zeros(checkpoints, "int32"),
        None if loop.until is None else zeros(loop.until.out_avals[0]).astype("int32"),
    )


def save(keep: Sequence[Keep], buffers: Leaves, slot: ArrayLike, state: Leaves) -> Leaves:
    def put(how: Keep, buffer: Array, x: Array) -> Array | None:
        if how is Keep.BITS:
            byte, mask = _byte(buffer, slot)
            return write(buffer, jnp.where(x.astype(bool), byte | mask, byte & ~mask), slot >> 3)  # type: ignore
        return write(buffer, x, slot) if how is Keep.WHOLE else None

    return list(map(put, keep, buffers, state))


def load(keep: Sequence[Keep], buffers: Leaves, slot: ArrayLike, types: Sequence[Any]) -> Leaves:
    """The state in a slot, with zeros for the leaves that are not kept."""

    def get(how: Keep, buffer: Array, aval: ShapedArray) -> Array:
        if how is Keep.BITS:
            byte, mask = _byte(buffer, slot)
            return ((byte & mask) != 0).astype(aval.dtype)
        return read(buffer, slot) if how is Keep.WHOLE else zeros(aval)

    return list(map(get, keep, buffers, types))


def _byte(buffer: Array, slot: ArrayLike) -> tuple[Array, Array]:
    """The byte that holds a slot's bits, and the mask that picks them."""
    slot = jnp.asarray(slot)
    return read(buffer, slot >> 3), jnp.uint8(1) << (slot & 7).astype(jnp.uint8)


def read(stack: Array, index: ArrayLike) -> Array:
    return lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)  # type: ignore


def write(stack: Array, entry: Array, index: ArrayLike) -> Array:
    return lax.dynamic_update_index_in_dim(stack, entry, index, 0, allow_negative_indices=False)


def zeros(aval: ShapedArray) -> Array:
    """Zeros with this type, its sharding included. Of random keys too."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return lax.full(aval.shape, 0, aval.dtype)
    return ad.zeros_like_aval(aval)
