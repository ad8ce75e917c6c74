"""`batches`: pack a data set once, and cut it into batches of at most three shapes.

Every new shape compiles the training step again, and every padding slot is wasted work. So three
shapes are chosen beforehand (see `_shapes.py`) from the loads of all items (see `_loads.py`), and a
batch gets the first that holds it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from functad.seq import _shapes
from functad.seq._columns import Array, Lists, pick, with_squares
from functad.seq._hints import Hint
from functad.seq._loads import Level, levels
from functad.seq._pack import Items, read
from functad.seq._ragged import Ragged, on_device, ragged
from functad.tree import PyTree, Treedef, flatten

_SAMPLE = 256  # The shapes of shuffled passes are fitted to this many batches,
_PASSES = 32  # from at most this many passes.


def batches(
    items: Items,
    size: int | None = None,
    *,
    seed: int | None = None,
    sharding: NamedSharding | None = None,
    elements: int | None = None,
    item: Hint = None,
) -> "Batches":
    """Pack `items` once, and return an iterable of `Ragged` batches in at most three shapes.

    It has `len`, and each pass gives every item once; the last batch may be short.

    Args:
        items: A list of structs, or Arrow data, as for `fd.pack`.
        size: Items in a batch.
        seed: Shuffles each pass anew. With `size`, some items are then swapped between batches so
            that most fit a capacity near the mean. `.epoch(n)` gives pass `n` again. Without a seed
            the order is that of `items`.
        sharding: Splits each batch over the mesh axes that its first entry names. Each device gets
            whole items, chosen to balance the work, so their order within a batch changes.
        elements: In place of `size`: a batch takes as many items as keep each of its list columns
            within this many elements. With a seed, the number of batches may then differ between
            passes, and `len` is that of the next one.
        item: The type of a row of Arrow data, as for `fd.pack`.

    >>> [fd.unpack(batch) for batch in fd.batches([[1.0], [2.0, 3.0], []], 2)]
    [[[1.0], [2.0, 3.0]], [[]]]
    >>> [fd.unpack(batch) for batch in fd.batches([[1.0], [2.0, 3.0], []], elements=2)]
    [[[1.0]], [[2.0, 3.0], []]]
    """
    if (size is None) == (elements is None):
        raise ValueError("fd.batches needs `size` or `elements`, and takes only one of them.")
    for name, limit in (("The batch size", size), ("`elements`", elements)):
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
            raise ValueError(f"{name} is {limit!r}. Give an integer of 1 or more.")
    return Batches(*read(items, item), size, elements, seed, sharding)


class Batches:
    """The batches of a data set. Each iteration over it is a new pass."""

    def __init__(
        self,
        values: PyTree,
        count: int,
        size: int | None,
        elements: int | None,
        seed: int | None,
        sharding: NamedSharding | None,
    ) -> None:
        self._values = values
        self._count = count
        self._elements = elements
        self._seed = seed
        self._passes = 0
        self._treedefs: dict[int, Treedef] = {}  # By shape. To make one is half the work of a draw.
        self._sharding, self._shards = _split(sharding)
        found = list(levels(values, np.arange(count + 1)))
        self._loads = _by_item([level.loads() for level in found], count)
        self._longest = _by_item([level.longest() for level in found], count)
        self._squares = _by_item([level.squares() for level in found], count)
        self._mean = np.maximum(self._loads.sum(0) / max(count, 1), 1e-9)
        if elements and count:
            size = _most_items(found, self._loads, elements)
        self._size = max(min(int(size or 1), count), 1)  # The most items in a batch.
        self._slots = -(-self._size // self._shards)  # The most items in a shard.
        if count:
            self._choose_shapes()

    def __getstate__(self) -> dict:
        return vars(self) | {"_treedefs": {}}  # A copy of a `Treedef` would equal no other.

    def __len__(self) -> int:
        return len(self.epoch(self._passes))

    def __iter__(self) -> Iterator[Ragged]:
        self._passes += 1
        return iter(self.epoch(self._passes - 1))

    def epoch(self, n: int) -> "Epoch":
        """Pass `n`, counting from 0. It does not change which pass plain iteration gives next."""
        return Epoch(self, n)

    def _order(self, n: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(self._count)
        return np.random.default_rng([self._seed, n]).permutation(self._count)

    def _starts(self, n: int) -> Sequence[int]:
        """Where each batch begins in the order of pass `n`."""
        if not self._elements:
            return range(0, self._count, self._size)
        totals = np.cumsum(np.pad(self._loads[self._order(n)].T, ((0, 0), (1, 0))), axis=1)
        starts = [0]
        while starts[-1] < self._count:
            ends = (x.searchsorted(x[starts[-1]] + self._elements, "right") - 1 for x in totals)
            starts.append(int(min(ends)))
        return starts[:-1]

    def _plan(self, n: int) -> Iterator[list[np.ndarray]]:
        """For each batch of pass `n`, the items of each shard."""
        order = self._order(n)
        if self._seed is not None and not self._elements:
            self._even_out(order)
        spans = itertools.pairwise([*self._starts(n), self._count])
        return (self._deal(order[start:stop]) for start, stop in spans)

    def _work(self, loads: np.ndarray) -> np.ndarray:
        """One number for each load, in which every level counts by its mean."""
        return (loads / self._mean).sum(-1)

    def _choose_shapes(self) -> None:
        longest = self._longest.max(0)
        bounds = len(longest)
        if self._seed is None:  # Every batch is known.
            known = list(self._plan(0))
            needs = self._rounded(np.array([self._needs(shards) for shards in known]))
            self._shapes = _shapes.covering(needs, needs.max(0), bounds)
            squares = np.array([self._pairs_in(shards) for shards in known])
            self._pairs = _shapes.room_for_pairs(self._shapes, needs, squares, squares.max(0))
            return
        capacities = _shapes.shuffled_capacities(self._loads, self._slots)
        self._shapes = np.array([[self._slots, *each, *longest] for each in capacities])
        plans = itertools.chain.from_iterable(map(self._plan, range(_PASSES)))
        sample = list(itertools.islice(plans, _SAMPLE))
        needs = np.array([self._needs(shards) for shards in sample])
        if self._elements:
            worst = self._rounded(self._shapes[2])
            self._shapes = _shapes.covering(self._rounded(needs), worst, bounds)
        else:
            self._shapes = _shapes.with_tight_bounds(self._shapes, needs, bounds)
        squares = np.array([self._pairs_in(shards) for shards in sample])
        most = np.sort(self._squares, axis=0)[-self._slots :].sum(0)
        self._pairs = _shapes.room_for_pairs(self._shapes, needs, squares, most)

    def _rounded(self, needs: np.ndarray) -> np.ndarray:
        """Shapes that hold these needs."""
        slots, loads, longest = np.split(needs, [1, 1 + self._loads.shape[1]], axis=-1)
        loads = _shapes.aligned(loads)
        if self._elements:
            slots = np.minimum(_shapes.aligned(slots), self._slots)
            loads = np.minimum(loads, self._elements)
        else:
            slots = np.full_like(slots, self._slots)
        return np.concatenate([slots, loads, longest], axis=-1)

    def _even_out(self, order: np.ndarray) -> None:
        """Swap items between overfull batches and the emptiest ones, in place."""
        starts = np.arange(0, self._count, self._size)
        if len(starts) < 2 or not self._loads.size:
            return
        capacities = self._shapes[0, 1 : 1 + self._loads.shape[1]]
        # In units of the smallest shape, so that a batch is overfull above 1.
        loads = self._loads / (capacities * self._size / self._slots)
        fill = np.add.reduceat(loads[order], starts)
        reach = min(self._size, _shapes.CANDIDATES)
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
        slots = -(-len(batch) // self._shards) if self._elements else self._slots
        weights = 1 + self._work(self._loads[batch]) * slots
        totals = np.zeros(self._shards)
        shards: list[list[int]] = [[] for _ in range(self._shards)]
        for i in np.argsort(-weights, kind="stable"):
            k = np.argmin(totals)
            shards[k].append(i)
            totals[k] += weights[i] if len(shards[k]) < slots else np.inf
        return [batch[sorted(shard)] for shard in shards]

    def _needs(self, shards: list[np.ndarray]) -> np.ndarray:
        """What a batch's shape must hold, since all its shards have the same one."""

        def of_shard(items: np.ndarray) -> np.ndarray:
            longest = self._longest[items].max(0, initial=0)
            return np.concatenate([[len(items)], self._loads[items].sum(0), longest])

        return np.maximum.reduce([of_shard(items) for items in shards])

    def _pairs_in(self, shards: list[np.ndarray]) -> np.ndarray:
        """For each level, the sum of the squared lengths in the shard that has the largest."""
        return np.maximum.reduce([self._squares[items].sum(0) for items in shards])

    def _batch(self, shards: list[np.ndarray]) -> Ragged:
        fits = (self._needs(shards) <= self._shapes).all(1)
        first = int(np.argmax(fits & (self._pairs_in(shards) <= self._pairs).all(1)))
        shape, pairs = self._shapes[first].tolist(), self._pairs[first].tolist()
        parts = [self._in_shape(items, shape) for items in shards]
        if self._sharding is None:  # jit takes NumPy arrays faster than device_put does.
            if first not in self._treedefs:
                self._treedefs[first] = ragged(with_squares(parts[0], pairs))._treedef
            return Ragged._of(flatten(parts[0])[0], self._treedefs[first])
        leaves, treedefs = zip(*(flatten(with_squares(x, pairs)) for x in parts), strict=True)
        stacked = treedefs[0].unflatten(map(_stack, zip(*leaves, strict=True)))
        return on_device(dataclasses.replace(stacked, sharded=True), self._sharding)

    def _in_shape(self, items: np.ndarray, shape: list[int]) -> Lists:
        bounds = self._longest.shape[1]
        sizes = zip(shape[1:], shape[len(shape) - bounds :], strict=False)

        def next_level(old: Lists, lengths: Array) -> tuple[int, int]:
            capacity, longest = next(sizes)
            return capacity, max(min(capacity, longest), 1)

        return pick(self._values, items, shape[0], next_level)


@dataclasses.dataclass
class Epoch:
    """One pass over the batches, with `len` for a progress bar."""

    _batches: Batches
    _number: int

    def __len__(self) -> int:
        return len(self._batches._starts(self._number))

    def __iter__(self) -> Iterator[Ragged]:
        return map(self._batches._batch, self._batches._plan(self._number))


def _by_item(columns: list[np.ndarray], count: int) -> np.ndarray:
    return np.array(columns, np.int64).reshape(len(columns), count).T.copy()


def _most_items(found: list[Level], loads: np.ndarray, elements: int) -> int:
    """A bound on the number of items in a batch of this many `elements`."""
    if not found:
        raise ValueError("These items hold no lists, so `elements` limits nothing. Give `size`.")
    if loads.max() > elements:
        row, level = np.argwhere(loads > elements)[0]
        raise ValueError(
            f"items[{row}]{found[level].path} has {loads[row, level]} elements, which is more than "
            f"elements={elements}. Raise it to {loads.max()}, or split or drop such items."
        )
    return int((np.cumsum(np.sort(loads, axis=0), axis=0) <= elements).sum(0).min())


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
