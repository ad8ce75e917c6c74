"""Reductions over a list, and into the elements of another."""

import builtins
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq import _forms
from functad.seq._columns import Lists, at, dense, where
from functad.seq._map import map as seq_map
from functad.seq._ragged import Row, is_ragged, ragged
from functad.seq._values import Opaque, lift
from functad.tree import Treedef, flatten, is_traced, show
from functad.tree import map as tree_map

_OF_NOTHING = {"sum": 0.0, "mean": 0.0, "max": -np.inf, "min": np.inf}
_is_packed = lambda x: isinstance(x, Lists | Opaque)


def _numbers(values: Any, caller: str) -> tuple[list[Any], Treedef]:
    leaves, treedef = flatten(values, _is_packed)
    odd = [treedef.paths[i] for i, x in enumerate(leaves) if _is_packed(x)]
    odd += [path for path, x, kept in treedef.statics() if x is not None and not kept]
    if odd:
        raise TypeError(
            f"{caller} combines numbers, but {show('xs[i]', odd[0])} is a list, an enum, a union "
            "or a string. Pick the numbers with seq.map first; for lists, see seq.flatten."
        )
    return leaves, treedef


def _stacked(xs: Any, caller: str) -> Any:
    """A Python list as columns. Scalars broadcast, since an empty inner list sums to one."""
    first, treedef = _numbers(lift(xs[0]), caller)
    rows = [first]
    for i in range(1, len(xs)):
        leaves, other = _numbers(lift(xs[i]), caller)
        same = other == treedef
        rows.append(leaves if same else treedef.flatten_up_to(other.unflatten(leaves), f"xs[{i}]"))
        if len(leaves) != len(first) or not all(builtins.map(is_traced, rows[-1])):
            raise ValueError(
                f"{caller}: xs[{i}] and xs[0] hold numbers in different places. Give all elements "
                "one structure; for the reduction of an empty inner list, pass `initial`."
            )
    columns = []
    for k, column in enumerate(zip(*rows, strict=True)):
        shapes = {x.shape for x in column} - {()}
        if len(shapes) > 1:
            raise ValueError(
                f"{caller}: {show('xs[i]', treedef.paths[k])} has shapes {sorted(shapes)}. "
                "Give all elements one shape, or reduce each with seq.map first."
            )
        shape = next(iter(shapes), ())
        columns.append(jnp.stack([jnp.broadcast_to(x, shape) for x in column]))
    return treedef.unflatten(columns)


def _identity(how: str, dtype: Any) -> Any:
    if how in ("sum", "mean") or jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(_OF_NOTHING[how]).astype(dtype)
    if dtype == jnp.bool_:
        return how == "min"
    return jnp.array(jnp.iinfo(dtype).min if how == "max" else jnp.iinfo(dtype).max, dtype)


def _combine(how: str, x: Any, ids: Any, size: int, counts: Any, ordered: bool = False) -> Any:
    """[size]: the rows of `x` combined at their `ids`. An id of `size` is left out."""
    dtype = x.dtype
    if how == "mean" and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    elif how == "sum":
        dtype = jax.eval_shape(jnp.sum, x).dtype
    # Half-precision sums stall after a few hundred terms.
    wide = jnp.promote_types(dtype, np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
    x, name = jnp.asarray(x).astype(wide), "sum" if how == "mean" else how
    if size == 1:
        out = getattr(jnp, name)(where(ids == 0, x, _identity(how, wide)), axis=0, keepdims=True)
    else:
        out = getattr(jax.ops, f"segment_{name}")(x, ids, size, indices_are_sorted=ordered)
    if how == "mean":
        out = out / jnp.maximum(counts, 1).reshape(-1, *[1] * (x.ndim - 1)).astype(wide)
    return out.astype(dtype)


def _reduce(how: str, xs: Any, initial: Any) -> Any:
    caller = f"seq.{how}"
    if _forms.is_python(xs):
        if not xs:
            return lift(_OF_NOTHING[how] if initial is None else initial)
        leaves, treedef = flatten(_stacked(xs, caller))
        return treedef.unflatten([getattr(jnp, how)(x, axis=0) for x in leaves])
    if _forms.is_sharded(xs):
        lists = _forms.shards_of(xs)
        leaves, treedef = _numbers(lists.values, caller)
        count, ids = lists.offsets[:, -1].sum(), lists.owner.reshape(-1)
        merged = [x.reshape(-1, *x.shape[2:]) for x in leaves]
        results = [_combine(how, x, ids, 1, count)[0] for x in merged]
    else:
        form = _forms.form_of(xs, caller)
        lists, row, count = _forms.lists_of(form), _forms.row_of(form), _forms.length_of(form)
        leaves, treedef = _numbers(lists.values, caller)
        one = lambda x: at(_combine(how, x, lists.owner, lists.rows, lists.lengths, True), row)
        results = _forms.read(form, lambda: [one(x) for x in leaves])
    result = treedef.unflatten(results)
    return result if initial is None else _or_initial(result, count, initial)


def _or_initial(result: Any, count: Any, initial: Any) -> Any:
    leaves, treedef = flatten(result)
    defaults = treedef.flatten_up_to(lift(initial), "initial", is_traced)
    return treedef.unflatten(
        jnp.where(count == 0, d, x) for d, x in zip(defaults, leaves, strict=True)
    )


def sum(xs: Any, initial: Any = None) -> Any:
    """Add the elements, leaf by leaf. An empty list gives `initial`, or 0.

    `initial` is only the answer for an empty list: it is not added to the others. An empty Python
    list has no shape to go by, so its 0 is a scalar.

    >>> fd.unpack(fd.seq.map(fd.seq.sum, fd.pack([[1.0, 2.0], []])))
    [3.0, 0.0]
    """
    return _reduce("sum", xs, initial)


def mean(xs: Any, initial: Any = None) -> Any:
    """Average the elements, leaf by leaf. An empty list gives `initial`, or 0."""
    return _reduce("mean", xs, initial)


def max(xs: Any, initial: Any = None) -> Any:
    """The greatest element, entry by entry. An empty list gives `initial`, or -inf.

    Ties share the gradient equally.
    """
    return _reduce("max", xs, initial)


def min(xs: Any, initial: Any = None) -> Any:
    """The least element, entry by entry. An empty list gives `initial`, or +inf."""
    return _reduce("min", xs, initial)


def softmax(xs: Any) -> Any:
    """The softmax over the elements of this list, leaf by leaf and entry by entry.

    >>> fd.unpack(fd.seq.map(fd.seq.softmax, fd.pack([[1.0, 1.0], [5.0]])))
    [[0.5, 0.5], [1.0]]
    """
    stop = functools.partial(tree_map, jax.lax.stop_gradient)
    top = max(seq_map(lambda x: stop(lift(x)), xs))
    weights = seq_map(lambda x: tree_map(lambda a, b: jnp.exp(a - b), lift(x), top), xs)
    total = sum(weights)
    return seq_map(lambda w: tree_map(jnp.divide, w, total), weights)


def segment(xs: Any, ids: Any, *, like: Any, reduce: str = "sum", initial: Any = None) -> Any:
    """Return a list as long as `like`, with each of `xs` combined at its entry of `ids`.

    An id outside `like`, a negative one too, is dropped, as in `jax.ops.segment_sum`. A place that
    receives nothing holds the reduction of an empty list.

    Args:
        xs: What to combine, such as a message for each bond.
        ids: For each of `xs`, an integer position in `like`.
        like: The list to combine into, such as the atoms. Only its length is read.
        reduce: "sum", "mean", "max" or "min".
        initial: What a place that receives nothing holds. An empty Python list of `xs` has no shape
            to go by, so without this its places hold scalars.

    >>> fd.seq.segment(jnp.array([1.0, 2.0, 4.0]), jnp.array([2, 0, 2]), like=jnp.zeros(3)).tolist()
    [2.0, 0.0, 5.0]
    """
    caller = "seq.segment"
    if reduce not in _OF_NOTHING:
        raise ValueError(f"{caller} has no reduce={reduce!r}. Use one of {list(_OF_NOTHING)}.")
    for each in (xs, ids, like):
        _forms.check_list(each, caller)
    if any(_forms.is_python(x) and not x for x in (xs, ids)):
        seq_map(lambda x, i: x, xs, ids)  # Both must be empty.
        return seq_map(lambda _: _reduce(reduce, [], initial), like)
    if _forms.is_python(like) and not like:
        return []
    found = _segment(xs, ids, like, reduce)
    if initial is None:
        return found
    counts = _segment(seq_map(lambda _: 1, ids), ids, like, "sum")
    return seq_map(lambda x, count: _or_initial(x, count, initial), found, counts)


def _segment(xs: Any, ids: Any, like: Any, reduce: str) -> Any:
    caller = "seq.segment"
    if _forms.is_python(xs):
        xs = ragged(dense(_stacked(xs, caller), len(xs)))
    target = _forms.form_of(like, caller) if is_ragged(like) else dense(None, len(like))
    length = _forms.length_of(target)

    def checked(i: Any) -> Any:
        if not is_traced(i) or jnp.ndim(i) or not jnp.issubdtype(i.dtype, jnp.integer):
            raise TypeError(f"{caller} needs one integer for each id. For an enum, use fd.ordinal.")
        return jnp.where((i >= 0) & (i < length), i.astype(np.int32), -1)

    ids = seq_map(checked, ragged(_forms.form_of(ids, caller)))
    source = _forms.zipped([_forms.form_of(x, caller) for x in (xs, ids)], caller)
    lists, into = _forms.lists_of(source), _forms.lists_of(target)
    values, ids = lists.values
    leaves, treedef = _numbers(values, caller)

    def combine(slots: Any, size: int) -> list[Any]:
        slots = jnp.where(lists.valid & (ids >= 0), slots, size)
        counts = jax.ops.segment_sum(jnp.ones_like(slots), slots, size)
        return [_combine(reduce, x, slots, size, counts) for x in leaves]

    if isinstance(source, Row) and isinstance(target, Row) and source.depth == target.depth:
        columns = combine(at(into.offsets, lists.owner) + ids, into.capacity)
        return _forms.holding(target, into.holding(treedef.unflatten(columns)))
    if isinstance(target, Row):
        into = _forms.alone(dataclasses.replace(target, lists=into.holding(None)))
    size, row = into.capacity, _forms.row_of(source)
    own_part = lambda x: at(x.reshape(lists.rows, size, *x.shape[1:]), row)
    table = lambda: [own_part(x) for x in combine(lists.owner * size + ids, lists.rows * size)]
    result = into.holding(treedef.unflatten(_forms.read(source, table)))
    if _forms.is_python(like):
        return [tree_map(lambda x, i=i: x[i], result.values) for i in range(len(like))]
    return ragged(result) if is_ragged(like) else _forms.array_if_plain(result, len(like))
