"""Reductions over a list, and the softmax.

Inside a map, the lists of all items are reduced at once, by a segment sum (or max, or min) over the
flat column. Each item then reads its own entry. Floats are combined in float32 at least.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from functad import tree
from functad.core import broadcast_wide, cast, wide, widen
from functad.seq import _forms
from functad.seq._casts import promotable
from functad.seq._columns import Array, Index, Lists, at, where
from functad.seq._forms import AnyList
from functad.seq._map import map_lists
from functad.seq._row_sums import segment_sum
from functad.seq._running import segment_prod
from functad.seq._values import Opaque, lift
from functad.tree import PyTree, Treedef, flatten, is_inexact, is_traced, show

OF_NOTHING = {"sum": 0.0, "mean": 0.0, "max": -np.inf, "min": np.inf, "prod": 1.0}
"""The reductions, each with its value for an empty list."""


def sum(xs: AnyList, initial: PyTree = None) -> PyTree:
    """Add the elements, leaf by leaf. An empty list gives `initial`, or 0.

    `initial` is only the answer for an empty list: it is not added to the others. An empty Python
    list has no shape to go by, so its 0 is a scalar.

    >>> fd.unpack(fd.seq.map(fd.seq.sum, fd.pack([[1.0, 2.0], []])))
    [3.0, 0.0]
    """
    return reduce_list("sum", xs, initial)


def mean(xs: AnyList, initial: PyTree = None) -> PyTree:
    """Average the elements, leaf by leaf. An empty list gives `initial`, or 0."""
    return reduce_list("mean", xs, initial)


def max(xs: AnyList, initial: PyTree = None) -> PyTree:
    """The greatest element, entry by entry. An empty list gives `initial`, or -inf.

    Ties share the gradient equally.
    """
    return reduce_list("max", xs, initial)


def min(xs: AnyList, initial: PyTree = None) -> PyTree:
    """The least element, entry by entry. An empty list gives `initial`, or +inf."""
    return reduce_list("min", xs, initial)


def softmax(xs: AnyList) -> AnyList:
    """The softmax over the elements of this list, leaf by leaf and entry by entry.

    >>> fd.unpack(fd.seq.map(fd.seq.softmax, fd.pack([[1.0, 1.0], [5.0]])))
    [[0.5, 0.5], [1.0]]
    """
    # Subtracting the greatest keeps `exp` finite. It changes no result, so it needs no gradient.
    top = max(map_lists(lambda x: tree.map(jax.lax.stop_gradient, lift(x)), xs))

    def weight(x: jax.Array, top: jax.Array) -> jax.Array:
        dtype = wide(float_dtype(top))  # Unsigned integers would wrap round below the top.
        return jnp.exp(cast(x, dtype) - cast(top, dtype))

    def share(weight: jax.Array, total: jax.Array, top: jax.Array) -> jax.Array:
        return cast(weight / total, float_dtype(top))

    weights = map_lists(lambda x: tree.map(weight, lift(x), top), xs)
    total = sum(weights)
    return map_lists(lambda w: tree.map(share, w, total, top), weights)


def reduce_list(how: str, xs: AnyList, initial: PyTree) -> PyTree:
    caller = f"seq.{how}"
    if _forms.is_empty_python(xs):
        return lift(OF_NOTHING[how] if initial is None else initial, "initial")
    if _forms.is_python(xs):
        leaves, treedef = flatten(stacked(xs, caller))
        reduced = [getattr(jnp, how)(widen(x), axis=0) for x in leaves]
        return treedef.unflatten(map(_narrow_again, reduced, leaves))
    if _forms.is_sharded(xs):
        lists = _forms.shards_of(xs)
        leaves, treedef = numbers_of(lists.values, caller)
        count = lists.offsets[:, -1].sum()
        owner = lists.owner.reshape(-1)
        results = [combine(how, x.reshape(-1, *x.shape[2:]), owner, 1, count)[0] for x in leaves]
    else:
        form = _forms.form_of(xs, caller)
        lists = _forms.lists_of(form)
        leaves, treedef = numbers_of(lists.values, caller)
        count = _forms.length_of(form)

        def own_entry(x: Array) -> jax.Array:
            of_all = combine(how, x, lists.owner, lists.rows, lists.lengths, lists.longest)
            return at(of_all, _forms.row_of(form))

        results = _forms.read(form, lambda: [own_entry(x) for x in leaves])
    result = treedef.unflatten(results)
    return result if initial is None else or_initial(result, count, initial)


def combine(
    how: str, x: Array, ids: Array, size: int, counts: Array, longest: int | None = None
) -> jax.Array:
    """`size` entries, each of which combines the `counts` entries of `x` that have its id.

    An entry whose id is `size` is left out. If the ids are in order, `longest` bounds the counts.
    """
    if how == "mean":
        dtype = float_dtype(x)
    else:  # `jnp.sum` widens bools and small integers.
        dtype = jax.eval_shape(jnp.sum, x).dtype if how in ("sum", "prod") else x.dtype
    x = jnp.asarray(x).astype(wide(dtype))
    name = "sum" if how == "mean" else how
    if size == 1:  # A plain reduction is faster than a scatter.
        result = getattr(jnp, name)(where(ids == 0, x, _identity(how, x.dtype)), 0, keepdims=True)
    elif how == "prod":
        result = segment_prod(x, ids, counts, longest)
    else:
        by_segment = segment_sum if name == "sum" else getattr(jax.ops, f"segment_{name}")
        result = by_segment(x, ids, size, indices_are_sorted=longest is not None)
    if how == "mean":
        result = result / jnp.maximum(counts, 1).reshape(-1, *[1] * (x.ndim - 1)).astype(x.dtype)
    elif how in ("max", "min") and _lacks_infinity(dtype):  # The cast would make NaN of it.
        result = jnp.where(
            jnp.isinf(result), jnp.sign(result) * float(jnp.finfo(dtype).max), result
        )
    return result.astype(dtype)


def live_copy(xs: AnyList) -> AnyList:
    """The same list, for a product, whose slope depends on the other elements.

    A reduction runs on the lists of all items, even those that take another case of `fd.match`. An
    infinity there would give them a NaN gradient. A map shuts those lists off.
    """
    return xs if _forms.is_python(xs) else map_lists(lambda x: x, xs)


def or_initial(result: PyTree, count: Index, initial: PyTree) -> PyTree:
    """`initial` if `count` is zero, and else the result, in a dtype that holds both."""
    leaves, treedef = flatten(result)
    defaults = treedef.flatten_up_to(lift(initial, "initial"), "initial", is_traced)

    def choose(default: jax.Array, x: jax.Array) -> jax.Array:
        default, x = promotable([default, x], "initial")
        shape = jnp.broadcast_shapes(default.shape, x.shape)
        return jnp.where(count == 0, broadcast_wide(default, shape), x)

    return treedef.unflatten(map(choose, defaults, leaves))


def numbers_of(values: PyTree, caller: str) -> tuple[list[Array], Treedef]:
    """The leaves of an element, or of a struct of columns, which must all be numbers."""

    def is_packed(x: object) -> bool:
        return isinstance(x, Lists | Opaque)

    leaves, treedef = flatten(values, is_packed)
    odd = [treedef.paths[i] for i, x in enumerate(leaves) if is_packed(x)]
    odd += [path for path, x, kept in treedef.statics() if x is not None and not kept]
    if odd:
        raise TypeError(
            f"{caller} combines numbers, but {show('xs[i]', odd[0])} is a list, an enum, a union "
            "or a string. Pick the numbers with seq.map first; for lists, see seq.flatten."
        )
    return leaves, treedef


def stacked(xs: AnyList, caller: str) -> PyTree:
    """A Python list as columns. Scalars broadcast, since an empty inner list sums to a scalar."""
    first, treedef = numbers_of(lift(xs[0], "xs[0]"), caller)
    rows = [first]
    for i in range(1, len(xs)):
        leaves, other = numbers_of(lift(xs[i], f"xs[{i}]"), caller)
        same = other == treedef  # If not, dicts may still differ only in their order.
        rows.append(leaves if same else treedef.flatten_up_to(other.unflatten(leaves), f"xs[{i}]"))
        if len(leaves) != len(first) or not all(map(is_traced, rows[-1])):
            raise ValueError(
                f"{caller}: xs[{i}] and xs[0] hold numbers in different places. Give all elements "
                "one structure; for the reduction of an empty inner list, pass `initial`."
            )
    columns = []
    for path, column in zip(treedef.paths, zip(*rows, strict=True), strict=True):
        shapes = {x.shape for x in column} - {()}
        if len(shapes) > 1:
            raise ValueError(
                f"{caller}: {show('xs[i]', path)} has shapes {sorted(shapes)}. "
                "Give all elements one shape, or reduce each with seq.map first."
            )
        shape = next(iter(shapes), ())
        entries = promotable(column, show("xs[i]", path))
        columns.append(jnp.stack([broadcast_wide(x, shape) for x in entries]))
    return treedef.unflatten(columns)


def _narrow_again(result: jax.Array, x: jax.Array) -> jax.Array:
    return cast(result, x.dtype) if is_inexact(x) else result


def float_dtype(x: Array) -> DTypeLike:
    return x.dtype if is_inexact(x) else jnp.result_type(float)


def _lacks_infinity(dtype: DTypeLike) -> bool:
    """As most 8-bit floats do."""
    return jnp.issubdtype(dtype, jnp.floating) and not np.isinf(np.float32(np.inf).astype(dtype))


def _identity(how: str, dtype: DTypeLike) -> jax.Array | bool:
    if how in ("sum", "mean", "prod") or jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(OF_NOTHING[how]).astype(dtype)
    if dtype == jnp.bool_:
        return how == "min"
    return jnp.array(jnp.iinfo(dtype).min if how == "max" else jnp.iinfo(dtype).max, dtype)
