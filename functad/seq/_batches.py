"""`batches`: pack a data set once, and cut it into batches of at most three shapes.

Every new shape compiles the training step again, and every padding slot is wasted work. Each level
of inner lists needs a capacity, so here a *shape* is one capacity for each level, and the *load* of
an item or a batch is its number of elements at each level. Three shapes are chosen beforehand,
from the loads of all items, and a batch gets the smallest that holds it.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from functad.seq._columns import Array, Lists, is_lists, pick
from functad.seq._ragged import Ragged, on_device, ragged
from functad.seq._to_columns import as_sequence, columns_of
from functad.tree import PyTree, flatten

_ROOM = 1.08  # The smallest shape of a shuffled pass, over the mean load of a batch.
_CANDIDATES = 64  # How many cuts, or items to swap, a search tries. Its cost is the square of this.


def batches(
    items: Iterable[PyTree],
    size: int,
    *,
    seed: int | None = None,
    sharding: NamedSharding | None = None,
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
    return Batches(as_sequence(items, "items"), int(size), seed, sharding)


class Batches:
    """The batches of a data set. Each iteration over it is a new pass."""

    def __init__(
        self, items: Sequence[PyTree], size: int, seed: int | None, sharding: NamedSharding | None
    ) -> None:
        self._values, self._count = columns_of(items) if len(items) else (None, 0)
        self._size = min(size, max(self._count, 1))
        self._seed = seed
        self._passes = 0
        self._sharding, self._shards = _split(sharding)
        self._slots = -(-self._size // self._shards)  # For the items of one shard.
        levels = list(_loads(self._values, np.arange(self._count + 1)))
        self._loads = np.array(levels, np.int64).reshape(len(levels), self._count).T
        self._mean = np.maximum(self._loads.sum(0) / max(self._count, 1), 1e-9)
        if self._count:
            self._shapes = self._shapes_in_order() if seed is None else self._shapes_shuffled()

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def __iter__(self) -> Iterator[Ragged]:
        self._passes += 1
        return iter(self.epoch(self._passes - 1))

    def epoch(self, n: int) -> "Epoch":
        """Pass `n`, counting from 0. It does not change which pass plain iteration gives next."""
        return Epoch(self, n)

    def _plan(self, n: int) -> Iterator[list[np.ndarray]]:
        """For each batch of pass `n`, the items of each shard."""
        order = np.arange(self._count)
        if self._seed is not None:
            order = np.random.default_rng([self._seed, n]).permutation(order)
            self._even_out(order)
        return (self._deal(order[i : i + self._size]) for i in range(0, self._count, self._size))

    def _work(self, loads: np.ndarray) -> np.ndarray:
        """One number for each load, in which every level counts by its mean."""
        return (loads / self._mean).sum(-1)

    def _shapes_in_order(self) -> np.ndarray:
        """Every batch is known. Sort them by load, and cut that order where it wastes least."""
        loads = np.array([self._heaviest(shards) for shards in self._plan(0)])
        shapes = _aligned(np.maximum.accumulate(loads[np.argsort(self._work(loads))]))
        last = len(shapes) - 1
        cuts = np.unique(np.linspace(0, last, _CANDIDATES).astype(int))
        low, high = np.meshgrid(cuts, cuts, indexing="ij")
        cost = self._work(shapes)
        total = cost[low] * (low + 1) + cost[high] * (high - low) + cost[last] * (last - high)
        i, j = np.unravel_index(np.argmin(np.where(low <= high, total, np.inf)), total.shape)
        return shapes[[cuts[i], cuts[j], last]]

    def _shapes_shuffled(self) -> np.ndarray:
        """A shape for the usual batch, one for a batch with a large item, and one for any."""
        worst = np.sort(self._loads, axis=0)[-self._slots :].sum(0)
        usual = self._mean * self._slots * _ROOM
        large = np.maximum(1.3 * usual, usual + self._loads.max(0))
        # Where one item outweighs a whole batch, the middle shape is better spent on common sizes.
        large = np.minimum(large, np.maximum(2 * usual, np.sqrt(usual * worst)))
        return _aligned(np.minimum([usual, large, worst], worst))

    def _even_out(self, order: np.ndarray) -> None:
        """Swap items between overfull batches and the emptiest ones, in place."""
        starts = np.arange(0, self._count, self._size)
        if len(starts) < 2 or not self._loads.size:
            return
        # In units of the smallest shape, so that a batch is overfull above 1.
        loads = self._loads / (self._shapes[0] * self._size / self._slots)
        fill = np.add.reduceat(loads[order], starts)
        reach = min(self._size, _CANDIDATES)
        for _ in range(8):
            ranked = np.argsort(fill.max(1), kind="stable")
            for full, empty in zip(ranked[::-1], ranked[: len(ranked) // 2], strict=False):
                if fill[full].max() <= 1:
                    break
                a, b = (order[starts[k] : starts[k] + reach] for k in (full, empty))  # Views.
                moved = loads[a][:, None] - loads[b][None]
                after = np.maximum(fill[full] - moved, fill[empty] + moved).max(-1)
                i, j = np.unravel_index(np.argmin(after), after.shape)
                if after[i, j] < fill[full].max():
                    a[i], b[j] = b[j], a[i]
                    fill[full] -= moved[i, j]
                    fill[empty] += moved[i, j]

    def _deal(self, batch: np.ndarray) -> list[np.ndarray]:
        """Give each item, heaviest first, to the lightest shard that has a slot left."""
        if self._shards == 1:
            return [batch]
        weights = 1 + self._work(self._loads[batch]) * self._slots
        totals = np.zeros(self._shards)
        shards: list[list[int]] = [[] for _ in range(self._shards)]
        for i in np.argsort(-weights, kind="stable"):
            k = np.argmin(totals)
            shards[k].append(i)
            totals[k] += weights[i] if len(shards[k]) < self._slots else np.inf
        return [batch[sorted(shard)] for shard in shards]

    def _heaviest(self, shards: list[np.ndarray]) -> np.ndarray:
        """The load that a batch's shape must hold, since all its shards have the same one."""
        return np.max([self._loads[shard].sum(0) for shard in shards], axis=0)

    def _batch(self, shards: list[np.ndarray]) -> Ragged:
        load = self._heaviest(shards)
        shape = next(shape for shape in self._shapes if np.all(load <= shape)).tolist()
        parts = [self._in_shape(items, shape) for items in shards]
        if self._sharding is None:
            return ragged(parts[0])  # jit takes NumPy arrays faster than device_put does.
        leaves, treedefs = zip(*map(flatten, parts), strict=True)
        stacked = treedefs[0].unflatten(map(_stack, zip(*leaves, strict=True)))
        return on_device(dataclasses.replace(stacked, sharded=True), self._sharding)

    def _in_shape(self, items: np.ndarray, shape: list[int]) -> Lists:
        capacities = iter(shape)

        def next_level(old: Lists, lengths: Array) -> tuple[int, int]:
            capacity = next(capacities)
            return capacity, max(min(capacity, old.longest), 1)

        return pick(self._values, items, self._slots, next_level)


@dataclasses.dataclass
class Epoch:
    """One pass over the batches, with `len` for a progress bar."""

    _batches: Batches
    _number: int

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Ragged]:
        return map(self._batches._batch, self._batches._plan(self._number))


def _loads(values: PyTree, bounds: np.ndarray) -> Iterator[np.ndarray]:
    """Each item's number of elements at each level, in the order that `gather` meets the levels."""
    for lists in filter(is_lists, flatten(values, is_lists)[0]):
        inner = lists.offsets[bounds]
        yield np.diff(inner)
        yield from _loads(lists.values, inner)


def _aligned(loads: np.ndarray) -> np.ndarray:
    """Rounded up to multiples of 8."""
    return np.maximum(-(-np.ceil(loads).astype(np.int64) // 8) * 8, 8)


def _stack(arrays: Sequence[Array]) -> Array:
    return (np if isinstance(arrays[0], np.ndarray) else jnp).stack(arrays)


def _split(sharding: NamedSharding | None) -> tuple[NamedSharding | None, int]:
    """The sharding of a batch's arrays, and the number of shards."""
    if sharding is None:
        return None, 1
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    if not spec or spec[0] is None or any(axis is not None for axis in spec[1:]):
        raise ValueError(
            f"Cannot split batches by {sharding}. Give NamedSharding(mesh, P(axis)), "
            "where `axis` names the mesh axes that share the items."
        )
    names = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
    count = math.prod(sharding.mesh.shape[name] for name in names)
    return NamedSharding(sharding.mesh, jax.P(spec[0])), count
