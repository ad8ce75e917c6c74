"""The binomial checkpoint schedule, worked out on the device so that programs stay one size.

With `s` stored states, and no step advanced more than `r` times, at most `b(s, r) = C(s + r, s)`
steps can be reversed (Griewank and Walther, "Algorithm 799: revolve", 2000). For a length in
`(b(s, r - 1), b(s, r)]`, putting the next checkpoint `m` steps on is optimal if

    b(s, r - 2) <= m <= b(s, r - 1)    and    b(s - 1, r - 1) <= length - m <= b(s - 1, r).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

MAX_STEPS = 2**30


def stride(length: Any, slots: Any) -> jax.Array:
    """How far to advance before the next checkpoint, when `length` steps are to be reversed.

    `slots` counts the stored state that we start from. If it is the last, the answer is `length`.
    """
    length, slots = jnp.int32(length), jnp.int32(slots)

    def grow(carry: Any) -> Any:
        r, _, last, now = carry
        r += 1
        # now * (slots + r) // r, without overflow; past MAX_STEPS only "too many" matters.
        exact = now + now // r * slots + now % r * slots // r
        huge = jnp.float32(now) * jnp.float32(slots + r) > 1.5 * MAX_STEPS * jnp.float32(r)
        return r, last, now, jnp.where(huge, jnp.int32(MAX_STEPS), exact)

    zero = jnp.zeros_like(length)
    short = lambda carry: (carry[3] < length) & (slots > 1)
    _, before, last, _ = lax.while_loop(short, grow, (zero, zero, zero, zero + 1))
    # The largest optimal m, since b(s - 1, r - 1) = b(s, r - 1) - b(s, r - 2).
    return jnp.where((slots > 1) & (length > 1), jnp.minimum(last, length - last + before), length)
