"""Put packed lists one after another: the work of `seq.concat`, and of `seq.flatten` on a few.

The columns of the parts are joined whole, padding included. One gather then brings each element to
its new slot.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq import _forms
from functad.seq._casts import as_array, promotable
from functad.seq._collective import Collective, by_slot
from functad.seq._columns import Array, Lists, at, gather, has_lists, is_lists, lay_out
from functad.seq._forms import AnyList, Form
from functad.seq._map import in_place_of
from functad.seq._ragged import InnerList, Ragged, ragged
from functad.seq._values import Text
from functad.seq._zip import spread
from functad.tree import PyTree, describe, flatten, show


def concatenate(xss: Sequence[AnyList], caller: str) -> Ragged:
    """Lists of which some are packed, one after another."""
    forms = [_forms.form_of(xs, caller) for xs in xss]
    own = next((form for form in forms if isinstance(form, InnerList) and form.own), None)
    others = [_forms.lists_of(form) for form in forms if not _forms.is_own(form)]
    if own and not any(has_lists(lists.values) for lists in others):
        return in_place_of(own, _row_by_row([_with_rows_of(own, form) for form in forms], caller))
    return ragged(_row_by_row([_forms.alone(form) for form in forms], caller))


def _with_rows_of(own: InnerList, form: Form) -> Lists:
    """The list that each item of the map sees as `form`, for all of those items."""
    if _forms.is_own(form):
        return _forms.lists_of(form)
    single = _forms.alone(form)
    rows = own.lists.rows

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        item, length = operands
        return [jnp.where(item == jnp.arange(rows), by_slot(length, batched[1], rows), 0)]

    out = [jax.ShapeDtypeStruct((rows,), np.int32)]
    (lengths,) = Collective(run, own.depth, [False, False], [True], out)(
        own.item, single.offsets[1]
    )
    lists = lay_out(lengths, rows * single.capacity, None, single.longest)
    return lists.holding(spread(single, dataclasses.replace(own, lists=lists)))


def _row_by_row(parts: Sequence[Lists], caller: str) -> Lists:
    """Each row of the result is that row of all the parts."""
    lengths = functools.reduce(operator.add, [part.lengths for part in parts])
    capacity = sum(part.capacity for part in parts)
    new = lay_out(lengths, capacity, None, sum(part.longest for part in parts))
    # `position` counts from the start of the current part, so the last part in which it is not
    # negative holds the element.
    index = np.zeros((), np.int32)
    start = 0
    position = new.positions
    for part in parts:
        index = jnp.where(position >= 0, start + at(part.offsets, new.owner) + position, index)
        position = position - at(part.lengths, new.owner)
        start += part.capacity
    joined = join_columns([part.values for part in parts], caller)
    return dataclasses.replace(new, values=gather(joined, index, new.valid))


def join_columns(parts: Sequence[PyTree], caller: str, name: str = "xs[i]") -> PyTree:
    """Structs of columns as one, with the slots of each after those of the one before."""

    def is_column(x: object) -> bool:
        return isinstance(x, Lists | Text)

    leaves, treedef = flatten(parts[0], is_column)
    rows = [leaves]
    for part in parts[1:]:
        others, theirs = flatten(part, is_column)
        if theirs != treedef:  # Dicts may still differ only in their order.
            if set(theirs.paths) != set(treedef.paths) or not isinstance(part, dict):
                raise _differ(caller, name, parts[0], part)
            others = treedef.flatten_up_to(part, name, lambda _: False)
        rows.append(others)

    def joined(path: jax.tree_util.KeyPath, columns: Sequence[PyTree]) -> PyTree:
        first = columns[0]
        for other in columns:
            if is_column(first) or is_column(other):
                same = type(first) is type(other)
            else:
                same = first.shape[1:] == other.shape[1:]
            if not same:
                raise _differ(caller, show(name, path), first, other)
        if is_lists(first):
            return _join_lists(columns, caller, show(name, path))
        if isinstance(first, Text):
            width = max(text.utf8.shape[1] for text in columns)
            return Text(jnp.concatenate([text.widened(width).utf8 for text in columns]))
        return join_arrays(columns, caller)

    return treedef.unflatten(map(joined, treedef.paths, zip(*rows, strict=True)))


def _join_lists(parts: Sequence[Lists], caller: str, name: str) -> Lists:
    """The rows of all the parts, with the padding between their elements closed up."""
    bases = np.cumsum([0, *(part.capacity for part in parts)]).tolist()
    starts = [part.offsets[:-1] + base for part, base in zip(parts, bases, strict=False)]
    lengths = jnp.concatenate([part.lengths for part in parts])
    new = lay_out(lengths, bases[-1], None, max(part.longest for part in parts), parts[0].kind)
    index = at(jnp.concatenate(starts), new.owner) + new.positions
    joined = join_columns([part.values for part in parts], caller, f"{name}[j]")
    return dataclasses.replace(new, values=gather(joined, index, new.valid))


def join_arrays(arrays: Sequence[Array], caller: str) -> jax.Array:
    name = f"A list in {caller}"
    return jnp.concatenate(promotable([as_array(x, name) for x in arrays], name))


def _differ(caller: str, name: str, first: PyTree, other: PyTree) -> TypeError:
    def entry(column: PyTree) -> str:
        if _forms.is_array(column):
            return describe(jax.ShapeDtypeStruct(column.shape[1:], column.dtype))
        return "a list" if is_lists(column) else describe(column)

    return TypeError(
        f"{caller} joins packed lists only if their elements have one structure, but {name} is "
        f"{entry(first)} in one and {entry(other)} in another. Pick what you need from each with "
        "seq.map first."
    )
