"""`seq.segment`: combine the elements of one list into the places of another.

An id counts within one item's list. Where both lists belong to the same map, adding the item's
offset makes it a slot of the flat column, and one segment sum serves all items. Where the target is
something else, such as an array of classes, each item gets a row of a table of that length.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq import _forms
from functad.seq._casts import as_index
from functad.seq._columns import Array, Index, at, one_list
from functad.seq._forms import AnyList, Form
from functad.seq._map import in_place_of, map_lists
from functad.seq._ragged import InnerList, Ragged, ragged
from functad.seq._reduce import (
    OF_NOTHING,
    combine,
    live_copy,
    numbers_of,
    or_initial,
    reduce_list,
    stacked,
)
from functad.seq._zip import zipped
from functad.tree import PyTree, is_traced

_CALLER = "seq.segment"


def segment(
    xs: AnyList, ids: AnyList, *, like: AnyList, reduce: str = "sum", initial: PyTree = None
) -> AnyList:
    """Return a list as long as `like`, with each of `xs` combined at its entry of `ids`.

    An id outside `like`, a negative one too, is dropped, as in `jax.ops.segment_sum`. A place that
    receives nothing holds the reduction of an empty list.

    Args:
        xs: What to combine, such as a message for each bond.
        ids: For each of `xs`, an integer position in `like`.
        like: The list to combine into, such as the atoms. Only its length is read.
        reduce: "sum", "mean", "max", "min" or "prod".
        initial: What a place that receives nothing holds. An empty Python list of `xs` has no shape
            to go by, so without this its places hold scalars.

    >>> fd.seq.segment(jnp.array([1.0, 2.0, 4.0]), jnp.array([2, 0, 2]), like=jnp.zeros(3)).tolist()
    [2.0, 0.0, 5.0]
    """
    if reduce not in OF_NOTHING:
        raise ValueError(f"{_CALLER} has no reduce={reduce!r}. Use one of {list(OF_NOTHING)}.")
    for each in (xs, ids, like):
        _forms.check_list(each, _CALLER)
    if _forms.is_empty_python(xs) or _forms.is_empty_python(ids):
        map_lists(lambda x, i: x, xs, ids)  # Raises unless both are empty.
        return map_lists(lambda _: reduce_list(reduce, [], initial), like)
    if _forms.is_empty_python(like):
        return []
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        ids = as_index(ids)
    size = _forms.static_length(like)
    target = _forms.form_of(like, _CALLER) if size is None else one_list(None, size)
    result = _combine_into(target, live_copy(xs) if reduce == "prod" else xs, ids, reduce)
    if initial is not None:
        counts = _combine_into(target, map_lists(lambda _: 1, ids), ids, "sum")
        result = map_lists(lambda x, count: or_initial(x, count, initial), result, counts)
    return _forms.same_kind(like, result)


def _combine_into(target: Form, xs: AnyList, ids: AnyList, how: str) -> Ragged:
    if _forms.is_python(xs):
        xs = ragged(one_list(stacked(xs, _CALLER), len(xs)))
    ids = _inside(ids, _forms.length_of(target))
    source = zipped([_forms.form_of(each, _CALLER) for each in (xs, ids)], _CALLER)
    lists = _forms.lists_of(source)
    values, ids = lists.values
    leaves, treedef = numbers_of(values, _CALLER)

    def combined(slots: Array, size: int) -> list[jax.Array]:
        slots = jnp.where(lists.valid & (ids >= 0), slots, size)
        counts = jax.ops.segment_sum(jnp.ones_like(slots), slots, size)
        return [combine(how, x, slots, size, counts) for x in leaves]

    into = _forms.lists_of(target)
    if isinstance(target, InnerList):
        if isinstance(source, InnerList) and source.depth == target.depth:
            columns = combined(at(into.offsets, lists.owner) + ids, into.capacity)
            return in_place_of(target, into.holding(treedef.unflatten(columns)))
        into = _forms.alone(dataclasses.replace(target, lists=into.holding(None)))
    size = into.capacity

    def own_row_of_table() -> list[jax.Array]:
        table = combined(lists.owner * size + ids, lists.rows * size)
        return [at(x.reshape(lists.rows, size, *x.shape[1:]), _forms.row_of(source)) for x in table]

    return ragged(into.holding(treedef.unflatten(_forms.read(source, own_row_of_table))))


def _inside(ids: AnyList, length: Index) -> Ragged:
    """The ids as int32, with -1 for each that would reach another item's list."""

    def checked(i: jax.Array) -> jax.Array:
        if not is_traced(i) or jnp.ndim(i) or not jnp.issubdtype(i.dtype, jnp.integer):
            raise TypeError(
                f"{_CALLER} needs one integer for each id. For an enum, use fd.ordinal."
            )
        index = as_index(
            i
        )  # In its own dtype, a narrow id would be compared with a wrapped length.
        return jnp.where((index >= 0) & (index < length), index, -1)

    form = _forms.form_of(ids, _CALLER)
    return map_lists(checked, in_place_of(form, _forms.lists_of(form)))
