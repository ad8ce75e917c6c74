"""`batches`: pack a data set once, and cut it into batches of at most three shapes.

Each level of nesting needs a capacity. A *load* is the number of elements that an item, or a batch,
has at each level; a *shape* is a capacity for each. A batch gets the first shape that holds it.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq._columns import is_lists
from functad.seq._pack import columns_of, pick
from functad.seq._ragged import Ragged, on_device, ragged
from functad.tree import flatten

_ROOM = 1.08  # Over the mean load, in the usual shape of a shuffled pass.


def batches(
    items: Iterable[Any],
    size: int,
    *,
    seed: int | None = None,
    sharding: jax.sharding.NamedSharding | None = None,
) -> "Batches":
    """Pack `items` once, and return an iterable of `Ragged` batches in at most three shapes.

    It has `len`, and each pass gives every item once; the last batch may be short.

    Args:
        items: A list of structs, as for `fd.pack`.
        size: Items in a batch.
        seed: Shuffles each pass anew, then swaps some items between batches so that most fit a
            capacity near the mean. `.epoch(n)` gives pass `n` again. Without a seed the order is
            that of `items`.
        sharding: Splits each batch over the mesh axes that its first entry names. Each device gets
            whole items, chosen to balance the work, so their order within a batch changes.

    >>> [fd.unpack(batch) for batch in fd.batches([[1.0], [2.0, 3.0], []], 2)]
    [[[1.0], [2.0, 3.0]], [[]]]
    """
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"The batch size is {size!r}. Give an integer of 1 or more.")
    return Batches(items, int(size), seed, sharding)


class Batches:
    def __init__(self, items: Iterable[Any], size: int, seed: int | None, sharding: Any) -> None:
        items = items if hasattr(items, "shape") else list(items)
        self._values, self._count = columns_of(items) if len(items) else (None, 0)  # type: ignore
        self._size, self._seed, self._passes = min(size, max(self._count, 1)), seed, 0
        self._sharding, self._shards = _split(sharding)
        self._slots = -(-self._size // self._shards)
        levels = list(_loads(self._values, np.arange(self._count + 1)))
        self._loads = np.array(levels, np.int64).reshape(len(levels), self._count).T
        self._mean = np.maximum(self._loads.sum(0) / max(self._count, 1), 1e-9)
        self._shapes = self._choose_shapes() if self._count else np.zeros((1, 0))

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def __iter__(self) -> Iterator[Ragged]:
        self._passes += 1
        return iter(self.epoch(self._passes - 1))

    def epoch(self, n: int) -> "Epoch":
        """Pass `n`, counting from 0. It does not change which pass plain iteration gives next."""
        return Epoch(self, n)

    def _plan(self, n: int) -> Iterator[list[np.ndarray]]:
        """For each batch, the items of each shard."""
        order = np.arange(self._count)
        if self._seed is not None:
            order = np.random.default_rng([self._seed, n]).permutation(order)
            self._even_out(order)
        return (self._deal(order[i : i + self._size]) for i in range(0, self._count, self._size))

    def _choose_shapes(self) -> np.ndarray:
        aligned = lambda loads: np.maximum(-(-np.ceil(loads).astype(np.int64) // 8) * 8, 8)
        if self._seed is None:
            # Every batch is known, so cut the sorted batches where that wastes least.
            loads = np.array([self._heaviest(shards) for shards in self._plan(0)])
            weigh = lambda x: (x / self._mean).sum(-1)
            tops = aligned(np.maximum.accumulate(loads[np.argsort(weigh(loads))]))
            cuts = np.unique(np.linspace(0, len(tops) - 1, 64).astype(int))
            a, b, last = cuts[:, None], cuts[None], len(tops) - 1
            cost = weigh(tops)
            total = cost[a] * (a + 1) + cost[b] * (b - a) + cost[last] * (last - b)
            i, j = np.unravel_index(np.argmin(np.where(a <= b, total, np.inf)), total.shape)
            return tops[[cuts[i], cuts[j], last]]
        worst = np.sort(self._loads, axis=0)[-self._slots :].sum(0)
        usual = self._mean * self._slots * _ROOM
        large = np.maximum(1.3 * usual, usual + self._loads.max(0))
        # Where one item outweighs a whole batch, the middle shape is better spent on common sizes.
        large = np.minimum(large, np.maximum(2 * usual, np.sqrt(usual * worst)))
        return aligned(np.minimum([usual, large, worst], worst))

    def _even_out(self, order: np.ndarray) -> None:
        """Swap items between overfull batches and the emptiest ones, in place."""
        starts = np.arange(0, self._count, self._size)
        if len(starts) < 2 or not self._loads.size:
            return
        loads = self._loads / (self._shapes[0] * self._size / self._slots)
        fill = np.add.reduceat(loads[order], starts)
        for _ in range(8):
            ranked = np.argsort(fill.max(1), kind="stable")
            for full, empty in zip(ranked[::-1], ranked[: len(ranked) // 2], strict=False):
                if fill[full].max() <= 1:
                    break
                a, b = (order[starts[k] : starts[k] + self._size][:64] for k in (full, empty))
                moved = loads[a][:, None] - loads[b][None]
                after = np.maximum(fill[full] - moved, fill[empty] + moved).max(-1)
                i, j = np.unravel_index(np.argmin(after), after.shape)
                if after[i, j] < fill[full].max():
                    a[i], b[j] = b[j], a[i]
                    fill[full] -= moved[i, j]
                    fill[empty] += moved[i, j]

    def _deal(self, batch: np.ndarray) -> list[np.ndarray]:
        """Heaviest first, each item to the lightest shard that has a slot."""
        if self._shards == 1:
            return [batch]
        weights = 1 + (self._loads[batch] / self._mean).sum(1) * self._slots
        totals, shards = np.zeros(self._shards), [[] for _ in range(self._shards)]
        for i in np.argsort(-weights, kind="stable"):
            k = np.argmin(totals)
            shards[k].append(i)
            totals[k] += weights[i] if len(shards[k]) < self._slots else np.inf
        return [batch[sorted(shard)] for shard in shards]

    def _heaviest(self, shards: list[np.ndarray]) -> np.ndarray:
        return np.max([self._loads[shard].sum(0) for shard in shards], axis=0)

    def _batch(self, shards: list[np.ndarray]) -> Ragged:
        load = self._heaviest(shards)
        shape = next(shape for shape in self._shapes if np.all(load <= shape)).tolist()

        def one(rows: np.ndarray) -> Any:
            capacities = iter(shape)
            sizing = lambda old, _: (n := next(capacities), max(min(n, old.longest), 1))
            return pick(self._values, rows, self._slots, sizing)

        if self._sharding is None:
            return ragged(one(shards[0]))  # jit takes NumPy arrays faster than device_put does.
        parts = [flatten(dataclasses.replace(one(rows), sharded=True)) for rows in shards]
        stack = lambda xs: (np if isinstance(xs[0], np.ndarray) else jnp).stack(xs)
        stacked = map(stack, zip(*(leaves for leaves, _ in parts), strict=True))
        return on_device(parts[0][1].unflatten(stacked), self._sharding)


@dataclasses.dataclass
class Epoch:
    """One pass over the batches, with `len` for a progress bar."""

    _batches: Batches
    _number: int

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Ragged]:
        return map(self._batches._batch, self._batches._plan(self._number))


def _loads(values: Any, bounds: np.ndarray) -> Iterator[np.ndarray]:
    """Each item's number of elements at each level, in the order that `gather` meets the levels."""
    for lists in filter(is_lists, flatten(values, is_lists)[0]):
        inner = lists.offsets[bounds]
        yield np.diff(inner)
        yield from _loads(lists.values, inner)


def _split(sharding: Any) -> tuple[Any, int]:
    if sharding is None:
        return None, 1
    spec = tuple(sharding.spec) if isinstance(sharding, jax.sharding.NamedSharding) else ()
    if not spec or spec[0] is None or any(axis is not None for axis in spec[1:]):
        raise ValueError(
            f"Cannot split batches by {sharding}. Give NamedSharding(mesh, P(axis)), "
            "where `axis` names the mesh axes that share the items."
        )
    names = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
    count = math.prod(sharding.mesh.shape[name] for name in names)
    return jax.sharding.NamedSharding(sharding.mesh, jax.P(spec[0])), count
