"""List functions that move elements and compute nothing."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq import _forms
from functad.seq._columns import (
    Lists,
    at,
    dense,
    gather,
    has_lists,
    is_lists,
    lay_out,
    map_columns,
    span,
)
from functad.seq._map import map as seq_map
from functad.seq._pack import columns_of
from functad.seq._ragged import Ragged, Row, is_ragged, on_device, on_host, ragged
from functad.seq._values import Code, Text
from functad.tree import describe, is_tracer, unwrap
from functad.tree import flatten as flatten_struct


def length(xs: Any) -> Any:
    """The number of elements: an int for a list or an array, an int32 scalar for a `Ragged`."""
    _forms.check_list(xs, "seq.length")
    if _forms.is_sharded(xs):
        return unwrap(xs).offsets[:, -1].sum()
    return jnp.int32(_forms.length_of(_forms.form_of(xs, ""))) if is_ragged(xs) else len(xs)


def take(xs: Any, i: Any) -> Any:
    """Return element `i` of this list, counting from the end if it is negative.

    Out of range, a known index raises `IndexError`. A traced one gives NaN, as `jnp.take` does,
    and never an element of another list. For a list of indices, the result is a list.

    >>> lists = fd.pack([[1.0, 2.0], [3.0], [4.0, 5.0]])
    >>> fd.unpack(fd.seq.map(lambda xs: fd.seq.take(xs, 1), lists))
    [2.0, nan, 5.0]
    """
    _forms.check_list(xs, "seq.take")
    if _forms.is_python(i) or is_ragged(i) or (_forms.is_array(i) and i.ndim):
        return seq_map(lambda j: take(xs, j), i)
    if not (type(i) is int or (hasattr(i, "dtype") and jnp.issubdtype(i.dtype, jnp.integer))):
        raise TypeError(
            f"seq.take needs an integer index, but got {describe(i)}. For an enum, use fd.ordinal."
        )
    size = length(xs)
    if not (is_tracer(i) or is_tracer(size)) and not -int(size) <= int(i) < int(size):
        raise IndexError(f"seq.take: index {i} is outside a list of {size} elements.")
    if not is_ragged(xs) and not is_tracer(i):
        return xs[int(i)]
    if _forms.is_python(xs) and not xs:
        raise IndexError("seq.take: the list is empty, so every index is outside it.")
    if _forms.is_array(xs) and len(xs):
        return jnp.asarray(xs).at[i].get(mode="fill")
    form = _forms.form_of(xs, "seq.take")

    def pick() -> Any:
        start, size = span(_forms.lists_of(form), _forms.row_of(form))
        j = jnp.where(i < 0, size + i, i)
        return _forms.element(_forms.lists_of(form), start + j, (j >= 0) & (j < size))

    return _forms.read(form, pick)


def filter(keep: Callable[[Any], Any], xs: Any) -> Any:
    """Return the elements for which `keep(x)` is true, in order.

    Where the answers are traced, the result is a `Ragged`, also for a list or an array.

    >>> fd.unpack(fd.seq.filter(lambda x: x > 0, fd.pack([1.0, -2.0, 3.0])))
    [1.0, 3.0]
    """
    if _forms.is_sharded(xs):
        return _forms.by_shard(lambda part: filter(keep, part), xs)

    def decide(x: Any) -> Any:
        answer = keep(x)
        if hasattr(answer, "shape") and answer.shape:
            raise TypeError(
                f"seq.filter needs one bool an element, but got {describe(answer)}. "
                "Reduce it with jnp.all or jnp.any."
            )
        return answer.astype(bool) if hasattr(answer, "shape") else bool(answer)

    _forms.check_list(xs, "seq.filter")
    answers = seq_map(decide, xs)
    if _forms.is_python(xs) and not any(map(is_tracer, answers)):
        return list(itertools.compress(xs, answers))
    if _forms.is_array(answers) and not is_tracer(answers):
        return xs[np.asarray(answers)]
    form = _forms.zipped([_forms.form_of(x, "seq.filter") for x in (answers, xs)], "seq.filter")
    lists = _forms.lists_of(form)
    chosen = lists.values[0] & lists.valid
    before = jnp.concatenate([jnp.zeros(1, np.int32), jnp.cumsum(chosen, dtype=np.int32)])
    (index,) = jnp.nonzero(chosen, size=lists.capacity)
    valid = jnp.arange(lists.capacity) < before[-1]
    owner = jnp.where(valid, at(lists.owner, index), lists.rows)
    values = gather(lists.values[1], index, valid)
    kind = _forms.lists_of(_forms.form_of(xs, "")).kind if is_ragged(xs) else list
    return _forms.holding(
        form, Lists(at(before, lists.offsets), owner, values, lists.longest, kind)
    )


def flatten(xss: Any) -> Any:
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
        if any(map(is_ragged, xss)):
            return _concatenate([xs for xs in xss if is_ragged(xs) or len(xs)])
        if xss and all(map(_forms.is_array, xss)):
            return jnp.concatenate([xs for xs in xss if len(xs)] or list(xss[:1]))
        return list(itertools.chain.from_iterable(xss))
    if _forms.is_array(xss) and xss.ndim > 1:
        return xss.reshape(xss.shape[0] * xss.shape[1], *xss.shape[2:])
    form = _forms.form_of(xss, "seq.flatten")
    outer = _forms.lists_of(form)
    if _forms.is_python(outer.values):
        if not outer.values:
            return []
        return flatten(seq_map(lambda xs: ragged(_forms.form_of(xs, "")), xss))
    if _forms.is_array(outer.values) and outer.values.ndim > 1:
        return flatten(seq_map(lambda xs: ragged(_forms.form_of(xs, "")), xss))
    inner = outer.values
    if not is_lists(inner):
        raise TypeError(
            "seq.flatten takes a list of lists, but these elements are not lists. "
            "Pick the inner list with seq.map first."
        )
    owner = jnp.where(inner.valid, at(outer.owner, inner.owner), outer.rows)
    longest = (
        inner.capacity if outer.rows == 1 else min(inner.capacity, outer.longest * inner.longest)
    )
    offsets = at(inner.offsets, outer.offsets)
    return _forms.holding(form, Lists(offsets, owner, inner.values, longest, inner.kind))


def _concatenate(xss: list[Any]) -> Ragged:
    forms = [_forms.form_of(xs, "seq.flatten") for xs in xss]
    first = forms[0]
    flat = all(isinstance(f, Row) and f.depth == getattr(first, "depth", None) for f in forms)
    parts = [_forms.lists_of(f) if flat else _forms.alone(f) for f in forms]
    columns, treedefs = zip(*(flatten_struct(part.values) for part in parts), strict=True)
    if len(set(treedefs)) > 1 or has_lists(parts[0].values):
        raise TypeError(
            "seq.flatten joins packed lists only if their elements have one structure, with no "
            "lists inside. Pick what you need from each with seq.map first."
        )
    new = lay_out(
        sum(part.lengths for part in parts),
        sum(part.capacity for part in parts),
        None,
        sum(part.longest for part in parts),
    )
    index, position, base = 0, new.positions, 0
    for part in parts:
        index = jnp.where(position >= 0, base + at(part.offsets, new.owner) + position, index)
        position, base = position - at(part.lengths, new.owner), base + part.capacity
    joined = treedefs[0].unflatten(map(jnp.concatenate, zip(*columns, strict=True)))
    new = dataclasses.replace(new, values=gather(joined, index, new.valid))
    return _forms.holding(first, new) if flat else ragged(new)


def stack(xs: Any) -> Any:
    """Return a list as arrays with a first axis: for a list of structs, a struct of arrays.

    The length of a `Ragged` must be known, so call this outside `jit`. Inner lists become a
    `Ragged`, and enums their `fd.ordinal`.

    >>> fd.seq.stack(fd.pack([{"y": 1.0}, {"y": 2.0}]))["y"].tolist()
    [1.0, 2.0]
    """
    _forms.check_list(xs, "seq.stack")
    if _forms.is_array(xs) or (_forms.is_python(xs) and not xs):
        return jnp.asarray(xs)
    if is_ragged(xs):
        xs._known("seq.stack", "seq.map or seq.sum, or return the Ragged and stack it outside jit")
        values, count = _forms.lists_of(_forms.form_of(on_host(xs), "")).values, len(xs)
    else:
        values, count = columns_of(xs, "xs")
    rows, valid = np.arange(count), np.ones(count, bool)
    inner = lambda x: on_device(dense(gather(x, rows, valid), count))
    values = map_columns(values, lambda x: jnp.asarray(x[:count]), inner)
    leaves, treedef = flatten_struct(values, lambda x: isinstance(x, Code | Text | Ragged))
    plain = lambda x: (
        x.code if isinstance(x, Code) else x.decode(count) if isinstance(x, Text) else x
    )
    return treedef.unflatten(map(plain, leaves))


def split_key(key: jax.Array, like: Any) -> Any:
    """Return one random key for each element of `like`, the same for a list and its packed form.

    A key depends only on `key` and the element's position in its list, so split at each level of
    nesting: once for the items, and each item's key again for its own elements.

    >>> keys = fd.seq.split_key(jax.random.key(0), ["a", "b"])
    >>> bool(keys[1] == jax.random.fold_in(jax.random.key(0), 1))
    True
    """
    _forms.check_list(like, "seq.split_key")
    if _forms.is_sharded(like):
        lists = _forms.shards_of(like)
        lengths = lists.offsets[:, -1:]
        firsts = jnp.cumsum(lengths, axis=0) - lengths + np.arange(lists.capacity, dtype=np.int32)
        positions = ragged(lists.holding(firsts + jnp.zeros_like(lists.owner)))
    elif is_ragged(like):
        form = _forms.form_of(like, "")
        positions = _forms.holding(
            form, _forms.lists_of(form).holding(_forms.lists_of(form).positions)
        )
    else:
        positions = (range if _forms.is_python(like) else np.arange)(len(like))
    return seq_map(lambda i: jax.random.fold_in(key, i), positions)
