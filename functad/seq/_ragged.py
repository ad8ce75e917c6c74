"""`Ragged`, the packed list that users hold, and the way back to Python objects."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from functad.seq import _scope
from functad.seq._columns import Lists, gather, is_key, is_lists
from functad.seq._values import Code, Opaque, Tagged, Text
from functad.tree import (
    LAYOUT_FIELD,
    Whole,
    Wrapped,
    describe,
    flatten,
    is_inexact,
    is_tracer,
    show,
    static_field,
    unwrap,
)


class Ragged(Opaque, Wrapped):
    """A list of structs, stored as flat columns. Make one with `fd.pack` or `fd.batches`.

    It is a pytree, and the `seq` functions compute on it. Outside `jit` it also has `len`,
    iteration and indexing, which unpack.
    """

    __slots__ = ()

    @staticmethod
    def from_lengths(values: Any, lengths: Any, *, longest: int | None = None) -> "Ragged":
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
        from functad.seq._from_lengths import from_lengths

        return from_lengths(values, lengths, longest)

    def _known(self, use: str, instead: str) -> Lists:
        lists = None if isinstance(self, Inner) else unwrap(self)
        if lists is None or (is_tracer(lists.offsets) and not lists.full):
            raise TypeError(
                f"Cannot use {use} on a traced Ragged, whose length is not known while tracing. "
                f"Use {instead}."
            )
        return lists

    def __len__(self) -> int:
        lists = self._known("len()", "seq.length")
        return lists.capacity if lists.full else int(np.asarray(lists.offsets)[..., -1].sum())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ragged | list):
            self._refuse()
        self._known("`==`", "seq.map on the elements, or seq.length")
        return unpack(self) == list(other)

    __hash__ = object.__hash__  # type: ignore

    def __bool__(self) -> bool:
        self._known("`if`", "seq.length(xs) > 0, with fd.match or jnp.where")
        return len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        self._known("`for`", "seq.map, seq.sum or seq.scan")
        return iter(unpack(self))

    def __getitem__(self, index: Any) -> Any:
        lists = self._known("indexing", "seq.take")
        if isinstance(index, slice) or lists.sharded or any(map(is_tracer, self._leaves)):
            return unpack(self)[index]
        row = np.array([range(len(self))[index]])
        exact = lambda old, lengths: (int(lengths.sum()), old.longest)
        return _elements(gather(on_host(lists).values, row, np.array([True]), exact), 1)[0]

    def __repr__(self) -> str:
        try:
            length = len(self)
        except (TypeError, AttributeError, IndexError):
            length = "?"
        leaves = zip(self._treedef.paths, self._leaves, self._treedef.layout, strict=True)
        columns = [f"{_short(show('', p))}: {describe(x)}" for p, x, lay in leaves if not lay]
        return f"Ragged({', '.join([f'length={length}', *columns])})"

    def _advice(self) -> str:
        return (
            "This is a Ragged (as is a packed array whose first axis differs between items), not "
            "an array or a list. Use the seq functions: seq.map, seq.sum, seq.length, seq.take."
        )


def _short(path: str) -> str:
    return path.replace(".lists", "").replace(".values", "[:]")


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """The list `item` of `lists`, as the map at `depth` sees it."""

    item: Any = dataclasses.field(metadata=LAYOUT_FIELD)
    lists: Lists
    depth: int = static_field()

    @property
    def own(self) -> bool:
        """Whether each lane of the innermost map has its own list, and not one of an outer map.

        A custom derivative rule is traced after its map has ended, and so at a lesser depth.
        """
        return self.depth >= _scope.depth()


class Inner(Ragged, Whole):
    """An item's list inside `seq.map`. Its columns are those of all items, so they stay hidden."""

    __slots__ = ("_held",)

    @property
    def _leaves(self) -> Any:
        _scope.note(self._held[0], self._held[1:], self._treedef.root[2][-1][2])
        return self._held

    @_leaves.setter
    def _leaves(self, leaves: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._held = leaves

    def _map(self, fn: Callable[..., Any], *rest: Any) -> Any:
        from functad import seq, tree

        lists = [x for x in rest if isinstance(x, Ragged)]

        def one(x: Any, *others: Any) -> Any:
            given = iter(others)
            return tree.map(fn, x, *(next(given) if isinstance(y, Ragged) else y for y in rest))

        return seq.map(one, self, *lists)


def ragged(data: Lists | Row) -> Ragged:
    if isinstance(data, Row):
        return Inner._of(*flatten(data))
    return Ragged._of(*flatten(dataclasses.replace(data, rank=_first_float(data)[0])))


def _first_float(lists: Lists) -> tuple[int | None, tuple[int, ...], int]:
    """Of the first float column: the rank of one element, its whole shape, and its capacity."""
    for x in flatten(lists.values, is_lists)[0]:
        if is_lists(x) and (found := _first_float(x))[0] is not None:
            return found
        if not is_lists(x) and is_inexact(x):
            return np.ndim(x) - lists.owner.ndim, np.shape(x), lists.capacity
    return None, (), 0


def is_ragged(x: Any) -> bool:
    return isinstance(x, Ragged)


def contents(xs: Ragged) -> Lists | Row:
    """What is inside, checked for the extra axes that `vmap` and Jacobians add."""
    xs._treedef.check_static("The Ragged", hashable=False)  # Such as tensors, from the bridge.
    data = unwrap(xs)
    lists = data.lists if isinstance(data, Row) else data
    rank, shape, capacity = _first_float(lists)
    grown = (
        None not in (rank, lists.rank)
        and rank > lists.rank
        and shape[rank - lists.rank] == capacity
    )
    if grown or lists.owner.ndim != 1 + lists.sharded or not _well_formed(lists):
        raise ValueError(
            "This Ragged has extra leading axes, from vmap or a Jacobian, or its columns changed "
            "length. Use it under fd.vmap, or pick one entry: fd.tree.map(lambda x: x[i], ...) "
            "for a Jacobian, jax.tree.map for the result of vmap."
        )
    return data if isinstance(data, Row) else dataclasses.replace(data, rank=None)


def _well_formed(lists: Lists) -> bool:
    leading = lists.owner.shape
    return all(
        x.rows == lists.capacity and _well_formed(x)
        if is_lists(x)
        else np.shape(x)[: len(leading)] == leading
        for x in flatten(lists.values, is_lists)[0]
    )


def on_device(lists: Lists, sharding: Any = None) -> Ragged:
    whole = ragged(lists)
    leaves, treedef = whole._leaves, whole._treedef
    pending = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) or sharding]
    with jax.ensure_compile_time_eval():  # Known lengths stay known under jit.
        moved = dict(
            zip(pending, jax.device_put([leaves[i] for i in pending], sharding), strict=True)
        )
    return Ragged._of([moved.get(i, x) for i, x in enumerate(leaves)], treedef)


def on_host(lists: Any) -> Any:
    leaves, treedef = flatten(lists)
    return treedef.unflatten(x if is_tracer(x) or is_key(x) else np.asarray(x) for x in leaves)


def unpack(ragged: Ragged) -> list[Any]:
    """Return the Python list that a `Ragged` stands for.

    Scalars come back as Python numbers, at the precision they were packed in, and arrays as NumPy
    arrays. In a gradient, integers, enums and strings are `None`.

    >>> fd.unpack(fd.pack([{"name": "a", "xs": [1.0, 2.0]}, {"name": "b", "xs": []}]))
    [{'name': 'a', 'xs': [1.0, 2.0]}, {'name': 'b', 'xs': []}]
    """
    if not isinstance(ragged, Ragged):
        raise TypeError(f"unpack takes a Ragged, but got {describe(ragged)}.")
    lists = on_host(ragged._known("fd.unpack", "seq.map, and unpack the result outside jit"))
    if np.ndim(lists.offsets) == 1:
        contents(ragged)
        return _elements(lists.values, len(ragged))
    leaves, treedef = flatten(dataclasses.replace(lists, sharded=False))
    parts = [unpack(Ragged._of(part, treedef)) for part in zip(*leaves, strict=True)]
    return list(itertools.chain(*parts)) if lists.sharded and lists.offsets.ndim == 2 else parts


def _elements(values: Any, count: int) -> list[Any]:
    """The first `count` rows of a struct of columns."""
    leaves, treedef = flatten(values, _is_packed)
    columns = [_column(x, count) for x in leaves]
    return [treedef.unflatten(row[1:]) for row in zip(range(count), *columns, strict=True)]


def _column(x: Any, count: int) -> list[Any]:
    if isinstance(x, Code | Text) and x.cls is None:
        return [None] * count
    if _is_packed(x) and is_tracer(flatten(x)[0][0]):
        raise TypeError("Cannot unpack a traced Ragged. Use seq.map, or unpack it outside jit.")
    if isinstance(x, Text):
        return x.decode(count)
    if isinstance(x, Code):
        return list(map(list(x.cls).__getitem__, x.code[:count].tolist()))
    if isinstance(x, Tagged):
        cases = [_elements(case, count) for case in x.cases]
        return [cases[tag][i] for i, tag in enumerate(x.tag[:count].tolist())]
    if isinstance(x, Lists):
        ends = x.offsets[: count + 1].tolist()
        if x.kind is np.ndarray and hasattr(x.values, "dtype"):
            return [x.values[a:b].copy() for a, b in itertools.pairwise(ends)]
        flat, kind = _elements(x.values, ends[-1]), tuple if x.kind is tuple else list
        return [kind(flat[a:b]) for a, b in itertools.pairwise(ends)]
    if not isinstance(x, np.ndarray):
        return list(x[:count])
    plain = x.ndim == 1 and (x.dtype.kind == "b" or x.dtype.itemsize >= 4)
    return x[:count].tolist() if plain else list(x[:count].copy())


def _is_packed(x: Any) -> bool:
    return isinstance(x, Lists | Code | Tagged | Text)
