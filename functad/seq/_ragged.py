"""`Ragged`, the packed list that users hold.

It is a `Lists` (see `_columns.py`) wrapped as a JAX pytree. `ragged` puts one in, and `contents`
takes it out and checks it. The `Ragged` that a function sees inside `seq.map` holds an `InnerList`
instead.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.seq import _scope
from functad.seq._columns import (
    Array,
    Index,
    Lists,
    at,
    cut_out,
    gather,
    is_key,
    is_lists,
    map_columns,
    on_host,
    span,
)
from functad.seq._from_columns import elements_of
from functad.seq._from_lengths import from_lengths
from functad.seq._values import OpaqueList
from functad.tree import (
    LAYOUT_FIELD,
    PyTree,
    Wrapped,
    describe,
    flatten,
    is_inexact,
    is_tracer,
    show,
    static_field,
    unwrap,
)


@dataclasses.dataclass(frozen=True, eq=False)
class InnerList:
    """One item's list, as the map at `depth` sees it: number `item` of the `lists` of all items."""

    item: jax.Array = dataclasses.field(metadata=LAYOUT_FIELD)
    lists: Lists
    depth: int = static_field()

    @property
    def own(self) -> bool:
        """Whether this is a list of the innermost map, and not of one further out.

        A custom derivative rule may be traced after its map has ended, and so at a lesser depth.
        """
        return self.depth >= _scope.depth()


class Ragged(OpaqueList, Wrapped):
    """A list of structs, stored as flat columns. Make one with `fd.pack` or `fd.batches`.

    It is a pytree, and the `seq` functions compute on it. Outside `jit` it also has `len`,
    iteration and indexing, which unpack.
    """

    __slots__ = ()

    @staticmethod
    def from_lengths(
        values: PyTree, lengths: ArrayLike | Sequence[int], *, longest: int | None = None
    ) -> "Ragged":
        """Return a list of lists from data that is already flat.

        Args:
            values: The elements of all lists, in order: an array, a struct of arrays with one
                first axis, or a `Ragged`.
            lengths: The length of each list.
            longest: A bound on the lengths, for when they are traced. `seq.scan` and all-pairs
                maps pad to it; without it they pad to the number of all elements.

        >>> fd.unpack(fd.Ragged.from_lengths(np.arange(3.0), [2, 0, 1]))
        [[0.0, 1.0], [], [2.0]]
        """
        if isinstance(values, Ragged):
            values = contents(values)
            if not isinstance(values, Lists) or values.sharded:
                raise TypeError(
                    "from_lengths takes a whole Ragged, outside seq.map and on one device."
                )
        return on_device(from_lengths(values, lengths, longest))

    def __len__(self) -> int:
        lists = known(self, "len()", "seq.length")
        return lists.capacity if lists.full else int(np.asarray(lists.offsets)[..., -1].sum())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ragged | list):
            self._refuse()
        known(self, "`==`", "seq.map on the elements, or seq.length")
        return unpack(self) == list(other)

    __hash__ = object.__hash__  # type: ignore

    def __bool__(self) -> bool:
        known(self, "`if`", "seq.length(xs) > 0, with fd.match or jnp.where")
        return len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        known(self, "`for`", "seq.map, seq.sum or seq.scan")
        return iter(unpack(self))

    def __getitem__(self, index: int | slice) -> Any:
        lists = known(self, "indexing", "seq.take")
        if isinstance(index, slice) or lists.sharded or any(map(is_tracer, self._leaves)):
            return unpack(self)[index]
        slot = np.array([range(len(self))[index]])
        return elements_of(gather(on_host(lists).values, slot, np.array([True]), _exact), 1)[0]

    def __repr__(self) -> str:
        try:
            length = len(self)
        except (TypeError, AttributeError, IndexError):  # Traced, or JAX's placeholders as leaves.
            length = "?"
        leaves = zip(self._treedef.paths, self._leaves, self._treedef.layout, strict=True)
        columns = [f"{_short(show('', p))}: {describe(x)}" for p, x, layout in leaves if not layout]
        return f"Ragged({', '.join([f'length={length}', *columns])})"

    def _first(self) -> PyTree:
        """`seq.take(self, 0)`, for a packed tree, whose module this one is built on."""
        return element_of_row(unwrap(self), np.int32(0), 0)

    def _advice(self) -> str:
        return (
            "This is a Ragged (as is a packed array whose first axis differs between items), not "
            "an array or a list. Use the seq functions: seq.map, seq.sum, seq.length, seq.take."
        )


def _short(path: str) -> str:
    return path.replace(".lists", "").replace(".values", "[:]")


def _exact(old: Lists, lengths: Array) -> tuple[int, int]:
    return int(lengths.sum()), old.longest


def is_ragged(x: object) -> bool:
    return isinstance(x, Ragged)


def ragged(lists: Lists) -> Ragged:
    first = _first_float(lists)
    return Ragged._of(*flatten(dataclasses.replace(lists, rank=first.rank if first else None)))


def element(lists: Lists, slot: ArrayLike, in_range: ArrayLike = True) -> PyTree:
    """The element in a slot, or what `jnp.take` fills in if the slot is not `in_range`."""

    def column(x: Array) -> jax.Array:
        if is_key(x):  # There is no key to fill in.
            return at(x, slot)
        return jnp.asarray(x).at[jnp.where(in_range, slot, lists.capacity)].get(mode="fill")

    def inner_list(inner: Lists) -> Ragged:
        return ragged(cut_out(inner, jnp.where(in_range, slot, -1)))

    return map_columns(lists.values, column, inner_list)


def element_of_row(lists: Lists, row: Index, index: Index) -> PyTree:
    """An element of one of the lists. A negative index counts from that list's end."""
    start, size = span(lists, row)
    j = jnp.where(index < 0, size + index, index)
    return element(lists, start + j, (j >= 0) & (j < size))


def on_device(lists: Lists, sharding: jax.sharding.Sharding | None = None) -> Ragged:
    """As `ragged`, with the NumPy arrays moved to a device, or all arrays to a `sharding`."""
    leaves, treedef = jax.tree.flatten(ragged(lists))
    moving = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) or sharding]
    with jax.ensure_compile_time_eval():  # Lengths that are known stay known under jit.
        moved = jax.device_put([leaves[i] for i in moving], sharding)
    for i, x in zip(moving, moved, strict=True):
        leaves[i] = x
    return treedef.unflatten(leaves)


def known(xs: Ragged, use: str, instead: str) -> Lists:
    """The lists of a `Ragged`, for a `use` that needs to know its length while tracing."""
    lists = unwrap(xs)
    if isinstance(lists, InnerList) or (is_tracer(lists.offsets) and not lists.full):
        raise TypeError(
            f"Cannot use {use} on a traced Ragged, whose length is not known while tracing. "
            f"Use {instead}."
        )
    return lists


def contents(xs: Ragged) -> Lists | InnerList:
    """What a `Ragged` holds. JAX may have changed its leaves, so they are checked first."""
    xs._treedef.check_static("The Ragged", hashable=False)  # Such as tensors, from the bridge.
    data = unwrap(xs)
    lists = data.lists if isinstance(data, InnerList) else data
    if _has_grown(lists) or lists.owner.ndim != 1 + lists.sharded or not _is_aligned(lists):
        raise ValueError(
            "This Ragged has extra leading axes, from vmap or a Jacobian, or its columns changed "
            "length. Use it under fd.vmap, or pick one entry: fd.tree.map(lambda x: x[i], ...) "
            "for a Jacobian, jax.tree.map for the result of vmap."
        )
    return data if isinstance(data, InnerList) else dataclasses.replace(data, rank=None)


class _FloatColumn(NamedTuple):
    rank: int  # Of one element.
    shape: tuple[int, ...]
    capacity: int


def _first_float(lists: Lists) -> _FloatColumn | None:
    for x in flatten(lists.values, is_lists)[0]:
        if is_lists(x):
            if found := _first_float(x):
                return found
        elif is_inexact(x):
            return _FloatColumn(np.ndim(x) - lists.owner.ndim, np.shape(x), lists.capacity)
    return None


def _has_grown(lists: Lists) -> bool:
    """Whether the float columns have gained axes in front, as those of a Jacobian have.

    A Jacobian keeps the offsets as they are, so with as many outputs as slots it is aligned too.
    The columns may gain axes behind, from `fd.tree.map`, and only the shape tells the two apart.
    """
    first = _first_float(lists)
    if first is None or lists.rank is None or first.rank <= lists.rank:
        return False
    return first.shape[first.rank - lists.rank] == first.capacity


def _is_aligned(lists: Lists) -> bool:
    """Whether every column has one entry a slot."""
    leading = lists.owner.shape
    return all(
        x.rows == lists.capacity and _is_aligned(x)
        if is_lists(x)
        else np.shape(x)[: len(leading)] == leading
        for x in flatten(lists.values, is_lists)[0]
    )


def unpack(ragged: Ragged) -> list[Any]:
    """Return the Python list that a `Ragged` stands for.

    Scalars come back as Python numbers, at the precision they were packed in, and arrays as NumPy
    arrays. In a gradient, integers, enums and strings are `None`.

    >>> fd.unpack(fd.pack([{"name": "a", "xs": [1.0, 2.0]}, {"name": "b", "xs": []}]))
    [{'name': 'a', 'xs': [1.0, 2.0]}, {'name': 'b', 'xs': []}]
    """
    if not isinstance(ragged, Ragged):
        raise TypeError(f"unpack takes a Ragged, but got {describe(ragged)}.")
    lists = on_host(known(ragged, "fd.unpack", "seq.map, and unpack the result outside jit"))
    if np.ndim(lists.offsets) == 1:
        contents(ragged)
        return elements_of(lists.values, len(ragged))
    # The first axis is that of the shards, whose lists are joined, or that of a `vmap`.
    leaves, treedef = flatten(dataclasses.replace(lists, sharded=False))
    parts = [unpack(Ragged._of(part, treedef)) for part in zip(*leaves, strict=True)]
    return list(itertools.chain(*parts)) if lists.sharded and lists.offsets.ndim == 2 else parts
