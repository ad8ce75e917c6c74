"""A running sum or product that starts afresh at each list of a flat column.

One running total over the whole column, less its value at the start of each list, would be faster.
But a large value would then round the totals of all later lists, and an infinity make them NaN.
So this is the doubling scan of Hillis and Steele: after the step with distance d, an entry has
combined the 2d entries that end at it. It never divides, so a product with zeros among its factors
has exact derivatives of every order.
"""

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq._columns import Array, at, is_symbolic, where


def running(how: str, x: Array, ids: Array, longest: int) -> jax.Array:
    """The running "sum" or "prod" of each run of equal `ids`, of which none exceeds `longest`."""
    combine, identity = (jnp.add, 0) if how == "sum" else (jnp.multiply, 1)
    x = jnp.asarray(x)
    size = x.shape[0]
    reach = np.iinfo(np.int32).max if is_symbolic(size) else min(longest, size)
    distance = 1
    while distance < reach:
        same = (jnp.roll(ids, distance) == ids) & (jnp.arange(size) >= distance)
        x = combine(where(same, jnp.roll(x, distance, 0), jnp.array(identity, x.dtype)), x)
        distance *= 2
    return x


def segment_prod(x: Array, ids: Array, counts: Array, longest: int | None) -> jax.Array:
    """The product for each id below `len(counts)`. If the ids are in order, give `longest`.

    `jax.ops.segment_prod` has no derivative where an id is repeated.
    """
    one = jnp.ones((), x.dtype)
    x = where(ids < counts.shape[0], x, one)
    if longest is None:
        order = jnp.argsort(ids)
        x = at(x, order)
        ids = at(ids, order)
    products = running("prod", x, ids, x.shape[0] if longest is None else longest)
    return where(counts > 0, at(products, jnp.cumsum(counts) - 1), one)
