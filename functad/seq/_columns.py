"""Flat storage: a struct of columns, in which a `Lists` stands for a column of lists.

Invariants of a `Lists`: offsets start at 0, the elements lie in order without gaps, and a padding
row has an empty list. What padding slots hold is never read.

The functions here work on NumPy arrays without compiling, and on JAX arrays when tracing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.tree import LAYOUT_FIELD, flatten, is_inexact, static_field


@dataclasses.dataclass(frozen=True, eq=False)
class Lists:
    """`rows` lists, end to end. A whole batch is a `Lists` with one row."""

    offsets: Any = dataclasses.field(metadata=LAYOUT_FIELD)
    """[rows + 1]: where each list starts."""
    owner: Any = dataclasses.field(metadata=LAYOUT_FIELD)
    """[capacity]: the row that each slot belongs to, or `rows` for padding."""
    values: Any
    """The elements: a struct of columns, each `capacity` long."""
    longest: int = static_field()
    """A bound on the length of any one list."""
    kind: type = static_field(default=list)
    """What `unpack` makes of a list: `list`, `tuple` or `np.ndarray`."""
    full: bool = static_field(default=False)
    """One row and no padding, as when made from an array."""
    rank: Any = static_field(default=None)
    """In a `Ragged`, that of the first float element, by which a Jacobian's extra axes show."""
    sharded: bool = static_field(default=False)
    """One row, cut into parts: every array has a first axis with one entry a device."""

    @property
    def capacity(self) -> int:
        return self.owner.shape[-1]

    @property
    def rows(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def lengths(self) -> Any:
        return self.offsets[..., 1:] - self.offsets[..., :-1]

    @property
    def valid(self) -> Any:
        return self.owner < self.rows

    @property
    def positions(self) -> Any:
        """[capacity]: each slot's index in its own list."""
        return np.arange(self.capacity, dtype=np.int32) - at(self.offsets, self.owner)

    def holding(self, values: Any) -> "Lists":
        """The same lists with other elements."""
        kind = self.kind if self.kind is np.ndarray and hasattr(values, "dtype") else list
        return dataclasses.replace(self, values=values, kind=kind)


def is_lists(x: Any) -> bool:
    return type(x) is Lists


def map_columns(values: Any, column: Callable[[Any], Any], lists: Callable[[Lists], Any]) -> Any:
    """Apply `column` to each array of this level, codes and tags included, and `lists` below."""
    leaves, treedef = flatten(values, is_lists)
    return treedef.unflatten([lists(x) if is_lists(x) else column(x) for x in leaves])


def has_lists(values: Any) -> bool:
    return any(map(is_lists, flatten(values, is_lists)[0]))


def round_up(n: int) -> int:
    """The next of 8, 10, 12, 14, 16, 20, ...: few shapes, and at most a quarter of padding."""
    step = 1 << max(int(n).bit_length() - 3, 0)
    return max(8, -(-int(n) // step) * step)


def _numpy(*xs: Any) -> Any:
    return np if all(isinstance(x, np.ndarray | np.generic) for x in xs) else jnp


def at(x: Any, *indices: Any) -> Any:
    """`x[indices]`, clamped, for indices whose padding entries may be anything."""
    if 0 in x.shape[: len(indices)]:
        return _numpy(x, *indices).zeros(
            (*jnp.shape(indices[0]), *x.shape[len(indices) :]), x.dtype
        )
    if _numpy(x, *indices) is np and len(indices) == 1:
        return x.take(indices[0], axis=0, mode="clip")
    return jnp.asarray(x).at[indices].get(mode="clip", wrap_negative_indices=False)


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def where(mask: Any, x: Any, y: Any) -> Any:
    """`where` with the mask on the leading axes."""
    xp = _numpy(mask, x, y)
    return xp.where(xp.reshape(mask, jnp.shape(mask) + (1,) * (jnp.ndim(x) - jnp.ndim(mask))), x, y)


def zero_unless(mask: Any, x: Any) -> Any:
    """A select, so that nothing flows back through the other entries either."""
    if is_key(x):
        return x
    return where(mask, x, np.zeros((), x.dtype) if _numpy(mask, x) is np else jnp.zeros_like(x))


def lay_out(lengths: Any, capacity: int, values: Any, longest: int, **statics: Any) -> Lists:
    """The `Lists` with these lengths."""
    xp, rows = _numpy(lengths), len(lengths)
    offsets = xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths, dtype=np.int32)])
    if xp is np:
        owner = np.full(capacity, rows, np.int32)
        owner[: offsets[-1]] = np.repeat(np.arange(rows, dtype=np.int32), lengths)
    elif rows == 1:
        owner = (jnp.arange(capacity) >= offsets[1]).astype(np.int32)
    else:
        ends = jnp.zeros(capacity, np.int32).at[offsets[1:]].add(1, mode="drop")
        owner = jnp.cumsum(ends, dtype=np.int32)
    return Lists(offsets, owner, values, longest, **statics)


def dense(values: Any, size: int) -> Lists:
    """One list of exactly `size` elements."""
    if size == 0:  # JAX cannot index an empty axis.
        return lay_out(np.array([0]), 1, gather(values, np.array([0]), np.array([False])), 1)
    return lay_out(np.array([size]), size, values, size, full=True)


Sizing = Callable[[Lists, Any], tuple[int, int]]
"""The capacity and `longest` for the lists with these lengths, picked from that `Lists`."""


def gather(values: Any, index: Any, valid: Any, sizing: Sizing | None = None) -> Any:
    """The rows `index` of a struct of columns, with the lists below them.

    Without `sizing` the capacities stay, so no valid row may be picked twice.
    """

    def column(x: Any) -> Any:
        picked = at(x, index)
        return zero_unless(valid, picked) if is_inexact(x) else picked

    def lists(old: Lists) -> Lists:
        starts = at(old.offsets, index)
        lengths = zero_unless(valid, at(old.offsets, index + 1) - starts)
        capacity, longest = sizing(old, lengths) if sizing else (old.capacity, old.longest)
        new = lay_out(lengths, capacity, None, longest, kind=old.kind)
        inner = gather(old.values, at(starts, new.owner) + new.positions, new.valid, sizing)
        return dataclasses.replace(new, values=inner)

    return map_columns(values, column, lists)


def span(lists: Lists, row: Any) -> tuple[Any, Any]:
    """The start and length of one list. A negative row has an empty one."""
    start = at(lists.offsets, row)
    return start, jnp.where(row < 0, 0, at(lists.offsets, row + 1) - start)


def window(lists: Lists, row: Any) -> Lists:
    """One list alone, padded to the longest."""
    start, length = span(lists, row)
    size = max(min(lists.longest, lists.capacity), 1)
    new = lay_out(length[None], size, None, size, kind=lists.kind)
    bound = lambda old, lengths: (
        max(min(old.capacity, len(lengths) * old.longest), 1),
        old.longest,
    )
    index = start + jnp.arange(size, dtype=np.int32)
    return dataclasses.replace(new, values=gather(lists.values, index, new.valid, bound))


def join(stacked: Lists) -> Lists:
    """From single lists stacked on a first axis, one `Lists` with a row for each."""
    lengths = stacked.offsets[:, -1]
    new = lay_out(
        lengths, len(lengths) * stacked.capacity, None, stacked.longest, kind=stacked.kind
    )
    pick = lambda x: zero_unless(new.valid, at(x, new.owner, new.positions))

    def lists(old: Lists) -> Lists:
        inner = join(old)
        return lay_out(pick(old.lengths), inner.capacity, inner.values, old.longest, kind=old.kind)

    return dataclasses.replace(new, values=map_columns(stacked.values, pick, lists))


def as_one(lists: Lists) -> Lists:
    """All the elements as a single list."""
    return lay_out(lists.offsets[-1:], lists.capacity, lists.values, lists.capacity)
