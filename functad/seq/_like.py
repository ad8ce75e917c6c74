"""`fd.pack(items, like=batch)`: bring new columns to the structure and the shapes of a batch.

The data of one batch leaves things open that the other's settled: a case of a union is absent, a
list is empty in every item, arrays happen to have one length, or floats happen to be whole. So the
columns are first *conformed* to those of `like`, and then padded to its capacities.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq._columns import (
    Array,
    Lists,
    all_lists,
    arange,
    gather,
    is_key,
    is_lists,
    lay_out,
    map_columns,
    on_host,
    pick,
    with_squares,
)
from functad.seq._concat import join_columns
from functad.seq._forms import is_array
from functad.seq._loads import levels
from functad.seq._ragged import Ragged, contents
from functad.seq._to_columns import case_of
from functad.seq._trees import Entry, Tree
from functad.seq._values import Code, Tagged, Text
from functad.tree import FREE, KEPT, PyTree, describe, is_tracer, node_of


def template_of(like: Ragged) -> Lists:
    lists = contents(like) if isinstance(like, Ragged) else None
    if not isinstance(lists, Lists) or lists.sharded:
        found = describe(like) if lists is None else "sharded, or a list inside seq.map"
        raise TypeError(f"`like` is {found}. Give a whole batch from fd.pack or fd.batches.")
    return lists


def padded_like(values: PyTree, count: int, like: Lists) -> Lists:
    """One list of `count` elements, with the structure and every shape of `like`."""
    if count > like.capacity or (like.full and count != like.capacity):
        room = f"exactly {like.capacity}" if like.full else like.capacity
        raise _misfit(f"there are {count} items, and `like` has room for {room}")
    values = _conformed(values, like.values, count, "items[:]") if count else _blank(like.values, 0)
    wanted = list(all_lists(like.values))
    for level, room in zip(levels(values, np.arange(count + 1)), wanted, strict=True):
        if level.lists.lengths.max(initial=0) > room.longest:
            longest = level.longest()
            row = np.argmax(longest > room.longest)
            found = f"items[{row}]{level.path} has {longest[row]} elements"
            raise _misfit(f"{found}, and `like` allows {room.longest} in one list")
        if (total := level.lists.offsets[-1]) > room.capacity:
            row = np.argmax(np.cumsum(level.loads()) > room.capacity)
            raise _misfit(
                f"items[:]{level.path} has {total} elements in all, and `like` has room for "
                f"{room.capacity}, which runs out at items[{row}]"
            )
        if room.squares and (pairs := np.cumsum(level.squares())).max(initial=0) > room.squares:
            raise _misfit(
                f"the squared lengths of items[:]{level.path} add up to {pairs[-1]}, and `like` "
                f"has room for {room.squares} pairs, which runs out at "
                f"items[{np.argmax(pairs > room.squares)}]"
            )
    sizes = ((lists.capacity, lists.longest) for lists in wanted)
    new = pick(values, np.arange(count), like.capacity, lambda *_: next(sizes))
    new = with_squares(new, [lists.squares for lists in wanted])
    return dataclasses.replace(like, offsets=new.offsets, owner=new.owner, values=new.values)


def _misfit(found: str) -> ValueError:
    return ValueError(
        f"The items do not fit `like`: {found}. Pack fewer or shorter items, or take a larger "
        "batch as `like`."
    )


def _blank(like: PyTree, count: int) -> PyTree:
    """Columns like these, with `count` slots that nothing reads."""

    def column(x: Array) -> Array:
        return (jnp if is_key(x) else np).zeros((count, *x.shape[1:]), x.dtype)

    def lists(old: Lists) -> Lists:
        return lay_out(np.zeros(count, np.int32), 0, _blank(old.values, 0), 0, old.kind)

    return map_columns(like, column, lists)


def _conformed(found: PyTree, like: PyTree, count: int, path: str) -> PyTree:
    """The `count` slots of `found`, in the structure and the dtypes of `like`."""
    if isinstance(like, Tagged):
        return _as_union(found, like, count, path)
    if is_lists(like):
        return _as_lists(found, like, count, path)
    if isinstance(like, Tree):
        return _as_trees(found, like, count, path)
    if is_array(like) and is_array(found):
        return _as_array(found, like, path)
    if type(found) is not type(like) or (isinstance(like, Code) and found.cls is not like.cls):
        raise _differ(path, found, like)
    if isinstance(like, Text):
        width = np.shape(like.utf8)[1]
        if np.shape(found.utf8)[1] > width:
            raise _misfit(f"{path} has a string of over {width} bytes, the most that `like` holds")
        return found.widened(width)
    node = node_of(like)
    if node is None:
        return _same_constant(found, like, path)
    children, aux = node.split(like)
    ours = node.align(aux, found)
    if ours is None:
        raise _differ(path, found, like)
    roles = node.roles(aux) or [FREE] * len(children)
    columns = []
    for key, x, child, role in zip(node.keys(aux), ours, children, roles, strict=True):
        inside = path + ("" if key is None else str(key))
        if role == KEPT:
            columns.append(_same_constant(x, child, inside))
        else:
            columns.append(_conformed(x, child, count, inside))
    return node.build(aux, columns)


def _same_constant(found: object, like: object, path: str) -> object:
    if found is not like and not np.all(found == like):
        raise _differ(path, found, like)
    return like


def _as_union(found: PyTree, like: Tagged, count: int, path: str) -> Tagged:
    if not isinstance(found, Tagged):
        found = Tagged(np.zeros(count, np.int32), (found,), (case_of(found),))  # type: ignore
    if not set(found.classes) <= set(like.classes):
        raise _differ(path, found, like)
    given = dict(zip(found.classes, found.cases, strict=True))
    cases = tuple(
        _conformed(given[cls], case, count, path) if cls in given else _blank(case, count)
        for cls, case in zip(like.classes, like.cases, strict=True)
    )
    tags = np.array([like.classes.index(cls) for cls in found.classes], np.int32)
    return Tagged(tags[found.tag], cases, like.classes)  # type: ignore


def _as_trees(found: PyTree, like: Tree, count: int, path: str) -> Tree:
    if isinstance(found, Tree):
        entries = found._entries
    else:  # Every tree is one leaf, whose class does not say that it is part of a tree.
        leaves = Entry(np.zeros(count, np.int32), found)
        entries = lay_out(np.ones(count, np.int32), count, leaves, 1)
    return Tree(_as_lists(entries, like._entries, count, path), like._classes)


def _as_lists(found: PyTree, like: Lists, count: int, path: str) -> Lists:
    inside = f"{path}[:]"
    if is_lists(found):
        values = _conformed(found.values, like.values, found.capacity, inside)
        return dataclasses.replace(found, values=values, kind=like.kind)
    # Arrays and tuples of one length have been stored as an axis, or as a tuple of columns.
    if not (type(found) in (list, tuple) or (is_array(found) and found.ndim > 1)):
        raise _differ(path, found, like)
    length = found.shape[1] if is_array(found) else len(found)
    total = count * length
    if not total:
        return _blank(like, count)
    if is_array(found):
        values = _conformed(found.reshape(total, *found.shape[2:]), like.values, total, inside)
    else:
        parts = [_conformed(x, like.values, count, inside) for x in found]
        order = arange(total).reshape(length, count).T.ravel()
        values = gather(on_host(join_columns(parts, "fd.pack")), order, order >= 0)
    return lay_out(np.full(count, length), total, values, length, like.kind)


def _as_array(found: Array, like: Array, path: str) -> Array:
    if not found.shape[0]:  # Only an annotation gave it a type.
        return _blank(like, 0)
    if found.shape[1:] == like.shape[1:]:
        if found.dtype == like.dtype:
            return found
        loses_fraction = jnp.issubdtype(found.dtype, jnp.inexact) and like.dtype.kind in "biu"
        if not (is_tracer(found) or is_key(found) or is_key(like) or loses_fraction):
            with np.errstate(all="ignore"):
                cast = np.asarray(found).astype(like.dtype)
            if np.array_equal(cast.astype(complex), np.asarray(found, complex), equal_nan=True):
                return cast
    raise _differ(path, found, like)


def _differ(path: str, found: PyTree, like: PyTree) -> ValueError:
    return ValueError(
        f"The items are not of the type of `like`: {path} is {_entry(found)}, but in `like` it is "
        f"{_entry(like)}. Take a batch of the same type as `like`, with every case that can occur."
    )


def _entry(column: PyTree) -> str:
    """What one entry of a column is, for a message."""
    if is_array(column):
        return describe(jax.ShapeDtypeStruct(column.shape[1:], column.dtype))
    if is_lists(column):
        return "a list, or an array whose length varies"
    if isinstance(column, Tagged):
        return " | ".join("None" if c is type(None) else c.__name__ for c in column.classes)
    if isinstance(column, list) and not column:
        return "always empty"
    node = None if isinstance(column, Code | Text) else node_of(column)
    fields = ", ".join(map(str, node.keys(node.split(column)[1]))) if node else ""
    if fields or isinstance(column, Code | Text):
        return case_of(column).__name__ + (f" with {fields}" if fields else "")
    return repr(column)
