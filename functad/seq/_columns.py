"""Flat storage: a list of structs as a struct of *columns*, much as in Apache Arrow.

A column is an array with one entry for each element. A field that is itself a list becomes a
`Lists`: the elements of all those lists end to end, with offsets that say where each begins.
A whole batch is a `Lists` that holds one list. So `[[1, 2], [], [3]]`, with room for 4 items and 5
elements, is

    Lists(offsets=[0, 3], owner=[0, 0, 0, 1], values=
        Lists(offsets=[0, 2, 2, 3, 3], owner=[0, 0, 2, 4, 4], values=[1, 2, 3, _, _]))

A position in a column is a *slot*, and the number of slots is the *capacity*. The slots after the
last element are *padding*, which keeps shapes the same from one batch to the next.

The invariants: offsets start at 0; the elements lie in order without gaps; the inner lists of a
padding slot are empty; and nothing reads what a padding slot holds.

The functions here work on NumPy arrays without compiling anything, and on JAX arrays when tracing.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.core import cast, is_narrow, widen
from functad.tree import LAYOUT_FIELD, PyTree, flatten, is_inexact, is_tracer, static_field

Array = np.ndarray | jax.Array
"""A function that is given only NumPy arrays returns them too, though it says `jax.Array`."""

Index = Array | np.integer | int


@dataclasses.dataclass(frozen=True, eq=False)
class Lists:
    """`rows` lists, end to end. The field names are keys of `fd.tree.to_dict`, and never change."""

    offsets: Array = dataclasses.field(metadata=LAYOUT_FIELD)
    """[rows + 1]: where each list starts."""
    owner: Array = dataclasses.field(metadata=LAYOUT_FIELD)
    """[capacity]: the list that each slot belongs to, or `rows` for padding."""
    values: PyTree
    """The elements: a struct of columns, each `capacity` long."""
    longest: int = static_field()
    """A bound on the length of any one list."""
    kind: type = static_field(default=list)
    """What `unpack` makes of a list: `list`, `tuple` or `np.ndarray`."""
    full: bool = static_field(default=False)
    """There is one list and no padding, as when made from an array. Its length is then static."""
    rank: int | None = static_field(default=None)
    """In a `Ragged`, the rank of an element's first float. A Jacobian's extra axes show by it."""
    sharded: bool = static_field(default=False)
    """There is one list, cut into parts: every array has a first axis with one entry a device."""
    squares: int | None = static_field(default=None)
    """A bound on the sum of the squared lengths, which gives all pairs their capacity."""

    @property
    def capacity(self) -> int:
        return self.owner.shape[-1]

    @property
    def rows(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def lengths(self) -> Array:
        return self.offsets[..., 1:] - self.offsets[..., :-1]

    @property
    def valid(self) -> Array:
        """[capacity]: whether each slot holds an element."""
        return self.owner < self.rows

    @property
    def positions(self) -> Array:
        """[capacity]: each slot's index in its own list."""
        return arange(self.capacity) - at(self.offsets, self.owner)

    def holding(self, values: PyTree) -> "Lists":
        """The same lists with other elements."""
        kind = self.kind if self.kind is np.ndarray and hasattr(values, "dtype") else list
        return dataclasses.replace(self, values=values, kind=kind)


def is_lists(x: object) -> bool:
    return type(x) is Lists


def has_lists(values: PyTree) -> bool:
    return any(map(is_lists, flatten(values, is_lists)[0]))


def map_columns(
    values: PyTree, column: Callable[[Array], object], lists: Callable[[Lists], object]
) -> PyTree:
    """Apply `column` to each array of this level, codes and tags included, and `lists` below."""
    leaves, treedef = flatten(values, is_lists)
    return treedef.unflatten([lists(x) if is_lists(x) else column(x) for x in leaves])


def is_key(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # type: ignore


def on_host(tree: PyTree) -> PyTree:
    """The struct with NumPy arrays, wherever NumPy can hold them."""
    leaves, treedef = flatten(tree)
    return treedef.unflatten(x if is_tracer(x) or is_key(x) else np.asarray(x) for x in leaves)


def is_symbolic(size: object) -> bool:
    """Whether this is a size that `jax.export` leaves open, with which NumPy cannot work."""
    return jax.export.is_symbolic_dim(size)  # type: ignore


def arange(size: int) -> Array:
    return (jnp if is_symbolic(size) else np).arange(size, dtype=np.int32)


def _numpy(*xs: ArrayLike) -> ModuleType:
    return np if all(isinstance(x, np.ndarray | np.generic) for x in xs) else jnp


def at(x: Array, *indices: ArrayLike) -> jax.Array:
    """`x[indices]`, clamped, since the index in a padding slot may be anything."""
    xp = _numpy(x, *indices)
    if 0 in x.shape[: len(indices)]:
        return xp.zeros((*jnp.shape(indices[0]), *x.shape[len(indices) :]), x.dtype)
    if xp is np and len(indices) == 1:
        return xp.take(x, indices[0], axis=0, mode="clip")
    if is_narrow(x):  # An entry that is read many times gets the sum of as many cotangents.
        return cast(at(widen(jnp.asarray(x)), *indices), x.dtype)
    return jnp.asarray(x).at[indices].get(mode="clip", wrap_negative_indices=False)


def where(mask: ArrayLike, x: Array, y: ArrayLike) -> jax.Array:
    """`where` with the mask on the leading axes."""
    xp = _numpy(mask, x, y)
    return xp.where(xp.reshape(mask, jnp.shape(mask) + (1,) * (jnp.ndim(x) - jnp.ndim(mask))), x, y)


def zero_unless(mask: ArrayLike, x: Array) -> jax.Array:
    """`x` where the mask is true. It selects, since multiplying by zero would let a NaN through."""
    if is_key(x):
        return x  # type: ignore
    return where(mask, x, np.zeros((), x.dtype) if _numpy(mask, x) is np else jnp.zeros_like(x))


def order_of(keys: jax.Array, limit: int) -> jax.Array:
    """A stable `argsort` of integers from 0 to `limit`."""
    count = len(keys)
    if (limit + 1) * count > np.iinfo(np.int32).max:
        return jnp.argsort(keys).astype(np.int32)
    # XLA sorts one array of integers several times faster than keys with values.
    return jnp.sort(keys * count + arange(count), stable=False) % count


def lay_out(
    lengths: Array, capacity: int, values: PyTree, longest: int, kind: type = list
) -> Lists:
    """The `Lists` with these lengths."""
    if not is_symbolic(capacity) and capacity > np.iinfo(np.int32).max:
        raise ValueError(
            f"A list column would need {capacity:,} slots, which is too many for 32-bit offsets. "
            "Use smaller batches."
        )
    xp = _numpy(lengths)
    rows = lengths.shape[0]
    offsets = xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths, dtype=np.int32)])
    if xp is np and not is_symbolic(capacity):
        owner = np.full(capacity, rows, np.int32)
        owner[: offsets[-1]] = np.repeat(np.arange(rows, dtype=np.int32), lengths)
    elif rows == 1:
        owner = (jnp.arange(capacity) >= offsets[1]).astype(np.int32)
    else:  # A slot's owner is the number of lists that end at or before it.
        ends = jnp.zeros(capacity, np.int32).at[offsets[1:]].add(1, mode="drop")
        owner = jnp.cumsum(ends, dtype=np.int32)
    return Lists(offsets, owner, values, longest, kind)


def one_list(values: PyTree, size: int, kind: type = list) -> Lists:
    """The columns, which are `size` long, as one list with no padding."""
    if size == 0:  # JAX cannot index an empty axis, so an empty list gets one slot of padding.
        return lay_out(np.array([0]), 1, gather(values, np.array([0]), np.array([False])), 1, kind)
    lengths = jnp.asarray(size)[None] if is_symbolic(size) else np.array([size])
    return dataclasses.replace(lay_out(lengths, size, values, size, kind), full=True)


Sizing = Callable[[Lists, Array], tuple[int, int]]
"""`sizing(old, lengths)`: the capacity and `longest` for lists that are picked from `old`."""


def gather(values: PyTree, index: Array, valid: Array, sizing: Sizing | None = None) -> PyTree:
    """The elements `index` of a struct of columns, with their inner lists.

    Where `valid` is false the result is padding. Without `sizing` the inner lists keep their
    capacities, so no element may be picked twice.
    """

    def column(x: Array) -> Array:
        picked = at(x, index)
        return zero_unless(valid, picked) if is_inexact(x) else picked

    def lists(old: Lists) -> Lists:
        starts = at(old.offsets, index)
        lengths = zero_unless(valid, at(old.offsets, index + 1) - starts)
        capacity, longest = sizing(old, lengths) if sizing else (old.capacity, old.longest)
        new = lay_out(lengths, capacity, None, longest, old.kind)
        inner = gather(old.values, at(starts, new.owner) + new.positions, new.valid, sizing)
        return dataclasses.replace(new, values=inner, squares=None if sizing else old.squares)

    return map_columns(values, column, lists)


def pick(values: PyTree, index: np.ndarray, capacity: int, sizing: Sizing) -> Lists:
    """One list of the elements `index`, padded to `capacity`."""
    lists = lay_out(np.array([len(index)]), capacity, None, capacity)
    slots = np.zeros(capacity, np.intp)
    slots[: len(index)] = index
    return dataclasses.replace(lists, values=gather(values, slots, lists.valid, sizing))


def round_up(n: int) -> int:
    """The next of 8, 10, 12, 14, 16, 20, ...: few shapes, and at most a quarter of padding."""
    step = 1 << max(int(n).bit_length() - 3, 0)
    return max(8, -(-int(n) // step) * step)


def padded(values: PyTree, count: int) -> Lists:
    """One list of `count` elements, with every capacity rounded up so that few shapes occur."""

    def rounded(old: Lists, lengths: Array) -> tuple[int, int]:
        if is_tracer(lengths):
            return old.capacity, old.longest
        capacity = round_up(int(lengths.sum()))
        return capacity, min(capacity, 1 << (max(old.longest, 8) - 1).bit_length())

    batch = pick(values, np.arange(count), round_up(count), rounded)
    lengths = [lists.lengths for lists in all_lists(batch.values)]
    squares = [
        None if is_tracer(x) else round_up(int(np.square(x, dtype=np.int64).sum())) for x in lengths
    ]
    return with_squares(batch, squares)


def all_lists(values: PyTree) -> Iterator[Lists]:
    """The list columns at any depth, in the order in which `gather` meets them."""
    for lists in filter(is_lists, flatten(values, is_lists)[0]):
        yield lists
        yield from all_lists(lists.values)


SAVING = 1.5
"""Flat pairs pay if padding would make this many times as many, since each costs a gather."""

FEW_PAIRS = 4096
"""Up to this many padded pairs, a bound would save nothing, and be one more reason to compile."""


def with_squares(batch: Lists, bounds: Iterable[int | None]) -> Lists:
    """The batch with these as the `squares` of `all_lists` of its elements, where they help."""
    given = iter(bounds)

    def bounded(lists: Lists, squares: int | None) -> Lists:
        if squares and lists.capacity * lists.longest < max(SAVING * squares, FEW_PAIRS):
            squares = None
        values = map_columns(lists.values, lambda x: x, lambda inner: bounded(inner, next(given)))
        return dataclasses.replace(lists, values=values, squares=squares)

    return bounded(batch, None)


def span(lists: Lists, row: Index) -> tuple[jax.Array, jax.Array]:
    """The start and the length of one list. A negative row has an empty one."""
    start = at(lists.offsets, row)
    return start, jnp.where(row < 0, 0, at(lists.offsets, row + 1) - start)


def cut_out(lists: Lists, row: Index) -> Lists:
    """One list by itself. Its length may be traced, so it is padded to the longest."""

    def enough(old: Lists, lengths: Array) -> tuple[int, int]:
        return _at_most(lengths.shape[0] * old.longest, old.capacity), old.longest

    start, length = span(lists, row)
    size = _at_most(lists.longest, lists.capacity)
    new = lay_out(length[None], size, None, size, lists.kind)
    index = start + jnp.arange(size, dtype=np.int32)
    return dataclasses.replace(new, values=gather(lists.values, index, new.valid, enough))


def _at_most(size: int, capacity: int) -> int:
    """The smaller of the two, but never an empty axis."""
    return jax.core.max_dim(jax.core.min_dim(size, capacity), 1)


def join(stacked: Lists) -> Lists:
    """One `Lists` with a row for each of the single lists that `vmap` or `scan` has stacked."""
    lengths = stacked.offsets[:, -1]
    capacity = lengths.shape[0] * stacked.capacity
    new = lay_out(lengths, capacity, None, stacked.longest, stacked.kind)

    def column(x: Array) -> Array:
        return zero_unless(new.valid, at(x, new.owner, new.positions))

    def lists(old: Lists) -> Lists:
        inner = join(old)
        return lay_out(column(old.lengths), inner.capacity, inner.values, old.longest, old.kind)

    return dataclasses.replace(new, values=map_columns(stacked.values, column, lists))


def as_one(lists: Lists) -> Lists:
    """All the elements as a single list."""
    return lay_out(lists.offsets[-1:], lists.capacity, lists.values, lists.capacity)
