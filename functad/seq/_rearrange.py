"""List functions that move elements and compute nothing.

Inside a map, `filter` and `flatten` rewrite the offsets and the columns of all items at once. That
involves no item number, so they need no collective: the map's `vmap` leaves it unbatched.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad import tree
from functad.core import cast, is_narrow, widen
from functad.seq import _forms
from functad.seq._casts import as_array, as_index
from functad.seq._columns import (
    Lists,
    arange,
    at,
    gather,
    is_lists,
    is_symbolic,
    map_columns,
    on_host,
    one_list,
    zero_unless,
)
from functad.seq._concat import concatenate, join_arrays
from functad.seq._forms import AnyList
from functad.seq._map import in_place_of, map_lists
from functad.seq._ragged import Ragged, element_of_row, is_ragged, known, on_device, ragged
from functad.seq._to_columns import columns_of
from functad.seq._values import Code, Text
from functad.seq._zip import zipped
from functad.tree import PyTree, describe, is_tracer, unwrap


def length(xs: AnyList) -> Any:
    """The number of elements: an int for a list or an array, an int32 scalar for a `Ragged`."""
    _forms.check_list(xs, "seq.length")
    if _forms.is_sharded(xs):
        return unwrap(xs).offsets[:, -1].sum()
    if is_ragged(xs):
        return jnp.asarray(_forms.length_of(_forms.form_of(xs, "seq.length")), np.int32)
    return _forms.static_length(xs)


def take(xs: AnyList, i: PyTree) -> PyTree:
    """Return element `i` of this list, counting from the end if it is negative.

    Out of range, a known index raises `IndexError`. A traced one gives NaN, as `jnp.take` does,
    and never an element of another list. For a list of indices, the result is a list.

    >>> lists = fd.pack([[1.0, 2.0], [3.0], [4.0, 5.0]])
    >>> fd.unpack(fd.seq.map(lambda xs: fd.seq.take(xs, 1), lists))
    [2.0, nan, 5.0]
    """
    _forms.check_list(xs, "seq.take")
    if _forms.is_list(i):
        return _take_each(xs, i)
    if is_symbolic(i):
        i = jnp.asarray(i)
    if not (type(i) is int or (hasattr(i, "dtype") and jnp.issubdtype(i.dtype, jnp.integer))):
        raise TypeError(
            f"seq.take needs an integer index, but got {describe(i)}. For an enum, use fd.ordinal."
        )
    size = length(xs)
    if not (is_tracer(i) or is_tracer(size) or is_symbolic(size)):
        if not -int(size) <= int(i) < int(size):
            raise IndexError(f"seq.take: index {i} is outside a list of {size} elements.")
        if not is_ragged(xs):
            return xs[int(i)]
    if _forms.is_empty_python(xs):
        raise IndexError("seq.take: the list is empty, so every index is outside it.")
    index = as_index(i)  # A narrow index would wrap round when the length is added to it.
    if _forms.is_array(xs) and size != 0:
        return as_array(xs, "xs").at[index].get(mode="fill")
    form = _forms.form_of(xs, "seq.take")
    return _forms.read(
        form, lambda: element_of_row(_forms.lists_of(form), _forms.row_of(form), index)
    )


def _take_each(xs: AnyList, indices: AnyList) -> AnyList:
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu":
        indices = as_index(indices)
    leaves, treedef = tree.flatten(xs)
    needs_widening = [is_tracer(x) and is_narrow(x) for x in leaves]
    if not (_forms.is_python(indices) and any(needs_widening)):
        return map_lists(functools.partial(take, xs), indices)
    # In a Python loop, JAX would add the gradients of repeated indices in the elements' own dtype.
    pairs = zip(leaves, needs_widening, strict=True)
    widened = treedef.unflatten([widen(x) if flag else x for x, flag in pairs])

    def narrow_again(x: jax.Array, original: jax.Array) -> jax.Array:
        return cast(x, original.dtype) if is_narrow(original) else x

    return [tree.map(narrow_again, take(widened, i), take(xs, i)) for i in indices]


def filter(keep: Callable[[Any], ArrayLike], xs: AnyList) -> AnyList:
    """Return the elements for which `keep(x)` is true, in order.

    Where the answers are traced, the result is a `Ragged`, also for a list or an array.

    >>> fd.unpack(fd.seq.filter(lambda x: x > 0, fd.pack([1.0, -2.0, 3.0])))
    [1.0, 3.0]
    """
    _forms.check_list(xs, "seq.filter")
    if _forms.is_sharded(xs):
        return _forms.by_shard(functools.partial(filter, keep), xs)

    def decide(x: PyTree) -> ArrayLike:
        answer: Any = keep(x)
        if getattr(answer, "shape", ()):
            raise TypeError(
                f"seq.filter needs one bool an element, but got {describe(answer)}. "
                "Reduce it with jnp.all or jnp.any."
            )
        return answer.astype(bool) if hasattr(answer, "shape") else bool(answer)

    return compress(xs, map_lists(decide, xs, what="The function of seq.filter"), "seq.filter")


def compress(xs: AnyList, answers: AnyList, caller: str, most: int | None = None) -> AnyList:
    """The elements whose answer is true. If no list keeps more than `most`, less room will do."""
    if _forms.is_python(xs) and not any(map(is_tracer, answers)):
        return list(itertools.compress(xs, answers))
    if _forms.is_array(answers) and not is_tracer(answers):
        return xs[np.asarray(answers)]
    form = zipped([_forms.form_of(each, caller) for each in (answers, xs)], caller)
    lists = _forms.lists_of(form)
    kept, values = lists.values
    kept = kept & lists.valid
    # The number of elements kept before a list's old start is its new start.
    before = jnp.concatenate([jnp.zeros(1, np.int32), jnp.cumsum(kept, dtype=np.int32)])
    longest = lists.longest if most is None else jax.core.min_dim(lists.longest, max(most, 1))
    capacity = lists.capacity
    if most is not None:
        capacity = jax.core.min_dim(capacity, lists.rows * longest)
    (index,) = jnp.nonzero(kept, size=capacity)
    valid = jnp.arange(capacity) < before[-1]
    owner = jnp.where(valid, at(lists.owner, index), lists.rows)
    values = gather(values, index, valid)
    kind = _forms.lists_of(unwrap(xs)).kind if is_ragged(xs) else list
    offsets = at(before, lists.offsets)
    return in_place_of(form, Lists(offsets, owner, values, longest, kind, squares=lists.squares))


def flatten(xss: AnyList) -> AnyList:
    """Return a list of lists as one list.

    >>> fd.unpack(fd.seq.flatten(fd.pack([[1.0, 2.0], [], [3.0]])))
    [1.0, 2.0, 3.0]
    """
    _forms.check_list(xss, "seq.flatten")
    if _forms.is_sharded(xss):
        return _forms.by_shard(flatten, xss)
    if _forms.is_python(xss):
        for xs in xss:
            _forms.check_list(xs, "Each element of seq.flatten's list")
        return _one_after_another(xss, "seq.flatten")
    if _forms.is_array(xss) and xss.ndim > 1:
        return xss.reshape(xss.shape[0] * xss.shape[1], *xss.shape[2:])
    form = _forms.form_of(xss, "seq.flatten")
    outer = _forms.lists_of(form)
    inner = outer.values
    if _forms.is_empty_python(inner):
        return []
    if _forms.is_python(inner) or (_forms.is_array(inner) and inner.ndim > 1):
        # Inner lists of one length are stored as a tuple of columns, or as an axis of one column.
        return flatten(map_lists(lambda xs: ragged(_forms.alone(_forms.form_of(xs, ""))), xss))
    if not is_lists(inner):
        raise TypeError(
            "seq.flatten takes a list of lists, but these elements are not lists. "
            "Pick the inner list with seq.map first."
        )
    # The elements stay in their slots, and only change owners.
    owner = jnp.where(inner.valid, at(outer.owner, inner.owner), outer.rows)
    longest = inner.capacity
    if outer.rows != 1:
        longest = jax.core.min_dim(longest, outer.longest * inner.longest)
    offsets = at(inner.offsets, outer.offsets)
    return in_place_of(form, Lists(offsets, owner, inner.values, longest, inner.kind))


def concat(xs: AnyList, ys: AnyList) -> AnyList:
    """Return the elements of `xs` and then those of `ys`, as `xs + ys` does for Python lists.

    The result is a `Ragged` if either is one.

    >>> fd.unpack(fd.seq.map(lambda xs: fd.seq.concat([0], xs), fd.pack([[1, 2], []])))
    [[0, 1, 2], [0]]
    """
    for each in (xs, ys):
        _forms.check_list(each, "seq.concat")
    return _one_after_another([xs, ys], "seq.concat")


def _one_after_another(xss: Sequence[AnyList], caller: str) -> AnyList:
    filled = [xs for xs in xss if is_ragged(xs) or _forms.static_length(xs) != 0]
    if any(map(is_ragged, xss)):
        return concatenate(filled, caller)
    if xss and all(map(_forms.is_array, xss)):
        return join_arrays(filled or xss[:1], caller)
    return list(itertools.chain.from_iterable(xss))


def stack(xs: AnyList) -> PyTree:
    """Return a list as arrays with a first axis: for a list of structs, a struct of arrays.

    The length of a `Ragged` must be known, so call this outside `jit`. Inner lists become a
    `Ragged`, and enums their `fd.ordinal`.

    >>> fd.seq.stack(fd.pack([{"y": 1.0}, {"y": 2.0}]))["y"].tolist()
    [1.0, 2.0]
    """
    _forms.check_list(xs, "seq.stack")
    if _forms.is_empty_python(xs):
        return jnp.zeros(0)
    if _forms.is_array(xs):
        return as_array(xs, "xs")
    if is_ragged(xs):
        known(xs, "seq.stack", "seq.map or seq.sum, or return the Ragged and stack it outside jit")
        values = _forms.lists_of(_forms.form_of(on_host(xs), "seq.stack")).values
        count = _forms.static_length(xs)
        if count is None:
            count = len(xs)
    else:
        values, count = columns_of(xs, "xs")

    def inner_lists(lists: Lists) -> Ragged:
        slots = arange(count)
        return on_device(one_list(gather(lists, slots, slots >= 0), count))

    def plain(x: object) -> object:
        if isinstance(x, Text):
            return x.decode(count)
        return x.code if isinstance(x, Code) else x

    values = map_columns(values, lambda x: jnp.asarray(x[:count]), inner_lists)
    leaves, treedef = tree.flatten(values, lambda x: isinstance(x, Code | Text | Ragged))
    return treedef.unflatten(map(plain, leaves))


def split_key(key: jax.Array, like: AnyList) -> AnyList:
    """Return one random key for each element of `like`, the same for a list and its packed form.

    A key depends only on `key` and the element's position in its list, so split at each level of
    nesting: once for the items, and each item's key again for its own elements.

    >>> keys = fd.seq.split_key(jax.random.key(0), ["a", "b"])
    >>> bool(keys[1] == jax.random.fold_in(jax.random.key(0), 1))
    True
    """
    _forms.check_list(like, "seq.split_key")
    return map_lists(functools.partial(jax.random.fold_in, key), indices(like))


def indices(xs: AnyList) -> AnyList:
    """Return the position of each element, `range(len(xs))`, as the same kind of list.

    >>> fd.unpack(fd.seq.map(fd.seq.indices, fd.pack([[5.0, 6.0], [7.0]])))
    [[0, 1], [0]]
    """
    _forms.check_list(xs, "seq.indices")
    if _forms.is_sharded(xs):
        lists = _forms.shards_of(xs)
        lengths = lists.offsets[:, -1:]
        positions = jnp.cumsum(lengths, axis=0) - lengths + arange(lists.capacity)
        # Adding the zeros gives the positions the sharding of the other columns.
        return ragged(lists.holding(positions + jnp.zeros_like(lists.owner)))
    if is_ragged(xs):
        form = _forms.form_of(xs, "")
        lists = _forms.lists_of(form)
        return in_place_of(form, lists.holding(zero_unless(lists.valid, lists.positions)))
    return list(range(len(xs))) if _forms.is_python(xs) else arange(xs.shape[0])
