"""The binomial checkpoint schedule, worked out on the device so that programs stay one size.

With `s` stored states, and no step advanced more than `r` times, at most `b(s, r) = C(s + r, s)`
steps can be reversed (Griewank and Walther, "Algorithm 799: revolve", 2000). For a length in
`(b(s, r - 1), b(s, r)]`, putting the next checkpoint `m` steps on is optimal if

    b(s, r - 2) <= m <= b(s, r - 1)    and    b(s - 1, r - 1) <= length - m <= b(s - 1, r).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_STEPS = 2**30


class _Search(NamedTuple):
    """The search for the least `r` with `b(s, r) >= length`."""

    r: jax.Array
    before_last: jax.Array  # b(s, r - 2)
    last: jax.Array  # b(s, r - 1)
    now: jax.Array  # b(s, r)


def stride(length: int | jax.Array, slots: int | jax.Array) -> jax.Array:
    """How far to advance before the next checkpoint, when `length` steps are to be reversed.

    `slots` counts the stored state that we start from. If it is the last, the answer is `length`.
    """
    length = jnp.int32(length)
    slots = jnp.int32(slots)

    def too_few(search: _Search) -> jax.Array:
        return (search.now < length) & (slots > 1)

    def one_more_repeat(search: _Search) -> _Search:
        r = search.r + 1
        now = search.now
        # now * (slots + r) // r, without overflow; past MAX_STEPS only "too many" matters.
        exact = now + now // r * slots + now % r * slots // r
        huge = now // r > (MAX_STEPS - now) // slots
        return _Search(r, search.last, now, jnp.where(huge, jnp.int32(MAX_STEPS), exact))

    zero = jnp.zeros_like(length)
    found = lax.while_loop(too_few, one_more_repeat, _Search(zero, zero, zero, zero + 1))
    # The largest optimal m, since b(s - 1, r - 1) = b(s, r - 1) - b(s, r - 2).
    best = jnp.minimum(found.last, length - found.last + found.before_last)
    return jnp.where((slots > 1) & (length > 1), best, length)
