"""`sort`, `reverse` and `slice`: list functions that go by the order of the elements.

The first two permute the slots of the flat column, for the lists of all items at once. Each list
keeps its own slots, so the result shares its offsets with the original. A slice is a filter on
positions.
"""

import builtins
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.seq import _forms
from functad.seq._casts import as_index
from functad.seq._columns import Array, Lists, arange, at, gather, is_symbolic, one_list
from functad.seq._forms import AnyList, Form
from functad.seq._map import in_place_of, map_lists
from functad.seq._ragged import is_ragged, ragged
from functad.seq._rearrange import compress, indices, length
from functad.seq._reduce import stacked
from functad.seq._values import lift
from functad.seq._zip import zipped
from functad.tree import PyTree, describe, is_tracer, unwrap


def sort(xs: AnyList, key: Callable[[Any], PyTree] | None = None, reverse: bool = False) -> AnyList:
    """Return the elements in order, as `sorted` does. Equal ones keep their order.

    `key(x)`, or else the element itself, is a number or a tuple of numbers. They are compared in
    JAX's dtypes, and NaN is the greatest. Traced keys make a `Ragged` of a Python list.

    >>> fd.unpack(fd.seq.map(fd.seq.sort, fd.pack([[3, 1, 2], [], [5, 4]])))
    [[1, 2, 3], [], [4, 5]]
    """
    _forms.check_list(xs, "seq.sort")
    if _forms.is_empty_python(xs):
        return []

    def key_of(x: PyTree) -> list[jax.Array]:
        return _numbers_in(x if key is None else key(x))

    keys = map_lists(key_of, xs, what="The key of seq.sort" if key else None)
    if _forms.is_python(keys):
        keys = ragged(one_list(stacked(keys, "seq.sort"), len(keys)))
        order = _sorted_slots(unwrap(keys), unwrap(keys).values, reverse)
        if not is_tracer(order):
            return [xs[i] for i in order.tolist()]
    form = zipped([_forms.form_of(each, "seq.sort") for each in (keys, xs)], "seq.sort")
    lists = _forms.lists_of(form)
    columns, values = lists.values
    return _permuted(xs, form, values, _sorted_slots(lists, columns, reverse))


def _numbers_in(key: PyTree) -> list[jax.Array]:
    """The parts of a sort key, the most significant first."""
    if isinstance(key, tuple) and key:
        return [number for part in key for number in _numbers_in(part)]
    is_scalar = _forms.is_array(key) and getattr(key, "shape", None) == ()
    if not (is_scalar or type(key) in (bool, int, float) or isinstance(key, np.number | np.bool_)):
        raise TypeError(
            f"seq.sort compares numbers or tuples of numbers, but got {describe(key)}. "
            "Pass a `key` that returns one; for an enum, fd.ordinal."
        )
    return [jax.lax.stop_gradient(lift(key, "The key of seq.sort"))]


def _sorted_slots(lists: Lists, keys: list[Array], reverse: bool) -> jax.Array:
    """The slots by owner, then by key, then as they were. Padding has the last owner."""
    sign = -1 if reverse else 1  # Flipping the result must reverse the order of the keys alone.
    operands = [sign * lists.owner, *keys, sign * arange(lists.capacity)]
    slots = jax.lax.sort([*map(jnp.asarray, operands)], num_keys=len(operands), is_stable=False)[-1]
    return -slots[::-1] if reverse else slots


def _permuted(xs: AnyList, form: Form, values: PyTree, index: Array) -> AnyList:
    lists = _forms.lists_of(form)
    kind = _forms.lists_of(unwrap(xs)).kind if is_ragged(xs) else list
    moved = dataclasses.replace(lists, values=gather(values, index, lists.valid), kind=kind)
    result = in_place_of(form, moved)
    return _forms.same_kind(xs, result) if _forms.is_array(xs) else result


def reverse(xs: AnyList) -> AnyList:
    """Return the elements from last to first, as `xs[::-1]` does.

    >>> fd.unpack(fd.seq.map(fd.seq.reverse, fd.pack([[1, 2, 3], [4]])))
    [[3, 2, 1], [4]]
    """
    _forms.check_list(xs, "seq.reverse")
    if not is_ragged(xs):
        return list(xs[::-1]) if _forms.is_python(xs) else xs[::-1]
    form = _forms.form_of(xs, "seq.reverse")
    lists = _forms.lists_of(form)
    last = at(lists.offsets, lists.owner + 1) - 1
    return _permuted(xs, form, lists.values, last - lists.positions)


def slice(xs: AnyList, start: ArrayLike | None, stop: ArrayLike | None) -> AnyList:
    """Return `xs[start:stop]`. A bound may be negative, past the end, or `None`.

    It may also be traced, and differ by item. The result is then a `Ragged`, also for a list or
    an array.

    >>> fd.unpack(fd.seq.map(lambda xs: fd.seq.slice(xs, -2, None), fd.pack([[1, 2, 3], [4]])))
    [[2, 3], [4]]
    """
    _forms.check_list(xs, "seq.slice")
    low = _bound(start, "start", 0)
    high = _bound(stop, "stop", np.iinfo(np.int32).max)
    known = isinstance(low, int) and isinstance(high, int)
    if known and not is_ragged(xs):
        part = xs[builtins.slice(low, None if stop is None else high)]
        return list(part) if _forms.is_python(xs) else part
    size = length(xs)
    first, end = (jnp.where(i < 0, jnp.minimum(i, 0) + size, i) for i in (low, high))
    inside = map_lists(lambda i: (first <= i) & (i < end), indices(xs))
    return compress(xs, inside, "seq.slice", _most(low, high) if known else None)  # type: ignore


def _bound(i: Any, name: str, default: int) -> int | jax.Array:
    if i is None:
        return default
    if is_symbolic(i):
        i = jnp.asarray(i)
    is_integer = hasattr(i, "dtype") and jnp.issubdtype(i.dtype, jnp.integer) and not i.shape
    if not (type(i) is int or is_integer):
        raise TypeError(f"seq.slice needs an integer or None as `{name}`, but got {describe(i)}.")
    return as_index(i if is_tracer(i) else operator.index(i))


def _most(start: int, stop: int) -> int | None:
    """A bound on the length of a slice, so that the first few of long lists take little room."""
    if start < 0:
        return min(stop, 0) - start
    return stop - start if stop >= 0 else None
