"""Numbered slots that hold states, with bit leaves at one bit an element.

A byte holds one element of eight consecutive slots, not eight neighbouring elements. Packing is
then elementwise: it fuses with the step, suits any shape, and moves nothing between the devices
of a sharded volume.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


class Keep(enum.Enum):
    """How a leaf of the state is stored."""

    WHOLE = enum.auto()
    BITS = enum.auto()
    ONCE = enum.auto()  # The body hands it on untouched.


def allocate(keep: Sequence[Keep], state: Sequence[Any], slots: int) -> list[Any]:
    """One buffer a leaf. Broadcasting carries the leaf's sharding over to it."""

    def buffer(how: Keep, x: Any) -> Any:
        if how is Keep.BITS:
            return lax.broadcast(jnp.zeros_like(x, jnp.uint8), (-(-slots // 8),))
        return x if how is Keep.ONCE else lax.broadcast(x, (slots,))

    return list(map(buffer, keep, state))


def save(keep: Sequence[Keep], buffers: Sequence[Any], slot: Any, state: Sequence[Any]) -> list:
    def put(how: Keep, buffer: Any, x: Any) -> Any:
        if how is Keep.ONCE:
            return buffer
        if how is Keep.WHOLE:
            return lax.dynamic_update_index_in_dim(buffer, x, slot, 0)
        byte, mask = _byte(buffer, slot)
        byte = jnp.where(_first_order(x).astype(bool), byte | mask, byte & ~mask)
        return lax.dynamic_update_index_in_dim(buffer, byte, slot >> 3, 0)

    return list(map(put, keep, buffers, state))


def load(keep: Sequence[Keep], buffers: Sequence[Any], slot: Any, dtypes: Sequence[Any]) -> list:
    def get(how: Keep, buffer: Any, dtype: Any) -> Any:
        if how is Keep.BITS:
            byte, mask = _byte(buffer, slot)
            return ((byte & mask) != 0).astype(dtype)
        return buffer if how is Keep.ONCE else lax.dynamic_index_in_dim(buffer, slot, 0, False)

    return list(map(get, keep, buffers, dtypes))


def _byte(buffer: Any, slot: Any) -> tuple[jax.Array, jax.Array]:
    mask = jnp.uint8(1) << jnp.asarray(slot & 7, jnp.uint8)
    return lax.dynamic_index_in_dim(buffer, slot >> 3, 0, False), mask


@jax.custom_jvp
def _guard(x: jax.Array) -> jax.Array:
    return x


@_guard.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "A loop with bits= has no second derivative: a stored bit cannot carry a tangent. "
        "Leave out bits= to differentiate twice."
    )


def _first_order(x: jax.Array) -> jax.Array:
    return _guard(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x
