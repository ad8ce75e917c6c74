"""The kinds of list that the `seq` functions take, and what is common to reading them.

A Python list is looped over. Any other list is first brought to a *form*, on which one
implementation of each function works:

    an array                    a `Lists` with one row and no padding
    a `Ragged`                  a `Lists` with one row
    a `Ragged` inside a map     an `InnerList`: one row of a `Lists` with a row for each item
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.core
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from functad.core import Traced, trace, with_wide_sums
from functad.seq import _roles, _scope
from functad.seq._body import body_of
from functad.seq._casts import as_array
from functad.seq._columns import (
    Array,
    Index,
    Lists,
    as_one,
    cut_out,
    join,
    one_list,
    span,
)
from functad.seq._ragged import InnerList, Ragged, contents, is_ragged, ragged
from functad.seq._slots import run_if
from functad.seq._to_columns import columns_of, refuse_unless_items
from functad.seq._values import Opaque
from functad.transforms import NeedsAutoAxes, vmap
from functad.tree import PyTree, describe, flatten, unwrap

AnyList = PyTree
"""A struct that is a list: a Python list or tuple, an array with a first axis, or a `Ragged`.

It is no union, since a function returns the kind that it was given, and callers would have to cast.
"""

Form = Lists | InnerList


def is_python(xs: object) -> bool:
    return isinstance(xs, list | tuple | range)


def is_array(xs: object) -> bool:
    return isinstance(xs, np.ndarray | jax.Array | jax.core.Tracer) or hasattr(type(xs), "aval")


def is_list(xs: AnyList) -> bool:
    return is_python(xs) or is_ragged(xs) or (is_array(xs) and xs.ndim > 0)


def is_empty_python(xs: AnyList) -> bool:
    """Such a list needs a case of its own, since nothing says what its elements look like."""
    return is_python(xs) and not xs


def check_list(xs: AnyList, caller: str) -> None:
    if is_list(xs):
        return
    if isinstance(xs, Opaque):
        xs._refuse()
    refuse_unless_items(xs, f"{caller} takes a list, an array or a Ragged. Its argument")
    raise TypeError(
        f"{caller} takes a list, an array with a first axis or a Ragged, but got {describe(xs)}. "
        "Pass a generator as list(...), and several arrays as separate arguments of seq.map."
    )


def static_length(xs: AnyList) -> int | None:
    """The length, if the type says it. Unlike `len`, it takes `jax.export`'s symbolic sizes."""
    if is_ragged(xs):
        data = unwrap(xs)
        return data.capacity if isinstance(data, Lists) and data.full else None
    return len(xs) if is_python(xs) else xs.shape[0]


def form_of(xs: AnyList, caller: str) -> Form:
    check_list(xs, caller)
    if is_sharded(xs):
        return as_one(join(shards_of(xs)))
    if is_ragged(xs):
        return contents(xs)
    return one_list(*columns_of(xs, "xs"), kind=np.ndarray if is_array(xs) else list)


def lists_of(form: Form) -> Lists:
    return form.lists if isinstance(form, InnerList) else form


def row_of(form: Form) -> Index:
    return form.item if isinstance(form, InnerList) else np.int32(0)


def length_of(form: Form) -> Index:
    lists = lists_of(form)
    return lists.capacity if lists.full else span(lists, row_of(form))[1]


def is_own(form: Form) -> bool:
    """Whether this is a list of the innermost map, which can be computed flat with the others'."""
    return isinstance(form, InnerList) and form.own


def array_if_plain(lists: Lists, size: int) -> AnyList:
    """The result for an array of this length: an array again, unless the elements are structs."""
    if not is_array(lists.values):
        return ragged(lists)
    return lists.values if lists.full else lists.values[:size]


def same_kind(xs: AnyList, result: Ragged) -> AnyList:
    """A `result` that is as long as `xs` and has no inner lists, as the same kind of list."""
    if is_ragged(xs):
        return result
    lists = unwrap(result)
    if is_python(xs):
        leaves, treedef = flatten(lists.values)
        return [treedef.unflatten([x[i] for x in leaves]) for i in range(len(xs))]
    return array_if_plain(dataclasses.replace(lists, rank=None), xs.shape[0])


def is_sharded(xs: AnyList) -> bool:
    return type(xs) is Ragged and unwrap(xs).sharded


def shards_of(xs: Ragged) -> Lists:
    lists = unwrap(xs)
    if jax.typeof(lists.owner).sharding.mesh.explicit_axes:
        raise NeedsAutoAxes(
            "This batch is sharded on a mesh with Explicit axes. Pass it, and the parameters, as "
            "arguments of fd.jit or fd.train_step, or make the mesh with "
            "axis_types=(jax.sharding.AxisType.Auto, ...)."
        )
    return lists


def by_shard(fun: Callable[..., Ragged], *xss: Ragged) -> Ragged:
    """Apply `fun`, from lists to a list, to each device's part of sharded batches."""

    def one_shard(*parts: Lists) -> Lists:
        return unwrap(fun(*map(ragged, parts)))

    parts = [dataclasses.replace(shards_of(xs), sharded=False) for xs in xss]
    result = with_wide_sums(lambda: vmap(one_shard)(*parts))
    return ragged(dataclasses.replace(result, sharded=True))


def column_results(traced: Traced) -> list[bool]:
    """For each leaf of a traced function's result, whether it is a column of an inner list."""
    result = traced.out.unflatten([0.0] * len(traced.jaxpr.out_avals))
    flags = []
    for part in flatten(result, lambda x: isinstance(x, InnerList))[0]:
        flags.append(False)  # An ordinary leaf, or the item number, which comes before the columns.
        if isinstance(part, InnerList):
            flags += [True] * len(flatten(part.lists)[0])
    return flags


def unchanged(traced: Traced, inputs: Sequence[Array | None]) -> list[Array | None]:
    """For each result, the one of the `inputs` that it is, if any.

    Two lists are known to have equal lengths only if their offsets are the same object. So offsets
    that a function returns as they came must stay that object, or a check would run for them.
    """
    jaxpr = traced.jaxpr.jaxpr
    given = dict(zip(jaxpr.invars, inputs, strict=True))
    return [None if isinstance(v, core.Literal) else given.get(v) for v in jaxpr.outvars]


def when(live: ArrayLike | None, traced: Traced) -> PyTree:
    """The result of a traced function of no arguments, where the scalar `live` is true or `None`.

    Elsewhere the result means nothing, and the caller must select it away.
    """
    body = body_of(traced.jaxpr, _roles.roles_of(traced.closure), column_results(traced))
    computed = run_if(body, live, traced.closure)
    results = []
    for v, same, x in zip(
        traced.jaxpr.jaxpr.outvars, unchanged(traced, traced.closure), computed, strict=True
    ):
        if isinstance(v, core.Literal):  # JAX holds a constant as a Python number, with no shape.
            x = as_array(v.val, "A constant")
        results.append(x if same is None else same)
    return traced.out.unflatten(results)


def read(form: Form, fun: Callable[[], PyTree]) -> PyTree:
    """`fun()`, which picks one item's part out of the columns of `form`.

    As plain indexing, its gradient inside a map would be a whole column for each item. As a
    collective, it is one column for all.
    """
    if not (isinstance(form, InnerList) and form.own):
        return fun()
    _roles.record(form.item, flatten(form.lists)[0], form.depth)
    with _scope.at_depth(form.depth):
        return when(None, trace(fun))


def alone(form: Form) -> Lists:
    """The list by itself. If it is one of many, it is padded to the longest."""
    if isinstance(form, InnerList):
        return read(form, lambda: cut_out(form.lists, form.item))
    return form
