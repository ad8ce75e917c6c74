"""Cut a packed list into parts of one shape, so that a loop can take them one at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq._columns import Array, Lists, on_host, pick, round_up
from functad.seq._ragged import Ragged, contents, ragged
from functad.tree import is_tracer


def stacked_parts(xs: Ragged, count: int) -> Ragged:
    """`count` runs of as many items each, stacked on a new first axis as `vmap` would stack them.

    `count` must divide the length. Each inner column has room for the fullest part's share only.
    """
    lists = contents(xs)
    if not isinstance(lists, Lists) or lists.sharded:
        raise TypeError("Only a whole Ragged on one device can be cut into parts. Do not shard it.")
    values = on_host(lists).values
    runs = np.arange(len(xs)).reshape(count, -1)
    capacity = -(-lists.capacity // count)
    fullest: dict[Lists, int] = {}

    def measuring(old: Lists, lengths: Array) -> tuple[int, int]:
        fullest[old] = max(fullest.get(old, 0), int(lengths.sum()))
        return int(lengths.sum()), old.longest

    def enough(old: Lists, lengths: Array) -> tuple[int, int]:
        # An even share with some slack, doubled until it fits: few shapes occur, so few compiles.
        room = round_up(5 * old.capacity // (4 * count))
        while room < fullest[old]:
            room *= 2
        room = min(room, old.capacity)
        return room, min(room, old.longest)

    for run in runs:
        pick(values, run, capacity, measuring)
    parts = [ragged(pick(values, run, capacity, enough)) for run in runs]
    return jax.tree.map(_stack, *parts)


def _stack(*columns: Array) -> Array:
    on_device = any(is_tracer(x) or isinstance(x, jax.Array) for x in columns)
    return (jnp if on_device else np).stack(columns)
