"""The forms a list can take, and the ways from one to another.

Python list    stays one, and is looped over
array          a `Lists` with one row and no padding
Ragged         a `Lists` with one row, or, inside a map, a `Row` of a `Lists` with many
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from functad.core import Traced, abstract, fail_if, trace
from functad.seq import _scope
from functad.seq._body import body_of
from functad.seq._collective import Op
from functad.seq._columns import (
    Lists,
    as_one,
    at,
    dense,
    gather,
    has_lists,
    join,
    map_columns,
    span,
    window,
    zero_unless,
)
from functad.seq._lanes import guard
from functad.seq._pack import columns_of
from functad.seq._ragged import Inner, Ragged, Row, contents, is_ragged, ragged
from functad.seq._values import Opaque
from functad.transforms import NeedsAutoAxes, vmap
from functad.tree import Treedef, describe, flatten, is_tracer, unwrap

Form = Lists | Row


def is_python(xs: Any) -> bool:
    return isinstance(xs, list | tuple | range)


def is_array(xs: Any) -> bool:
    return isinstance(xs, np.ndarray | jax.Array | jax.core.Tracer) or hasattr(type(xs), "aval")


def check_list(xs: Any, caller: str) -> None:
    if is_python(xs) or is_ragged(xs) or (is_array(xs) and xs.ndim):
        return
    if isinstance(xs, Opaque):
        xs._refuse()
    raise TypeError(
        f"{caller} takes a list, an array with a first axis or a Ragged, but got {describe(xs)}. "
        "Pass a generator as list(...), and several arrays as separate arguments of seq.map."
    )


def is_sharded(xs: Any) -> bool:
    return type(xs) is Ragged and unwrap(xs).sharded


def form_of(xs: Any, caller: str) -> Form:
    check_list(xs, caller)
    if is_sharded(xs):
        return as_one(join(shards_of(xs)))
    if is_ragged(xs):
        return contents(xs)
    values, size = columns_of(xs, "xs")
    return dataclasses.replace(dense(values, size), kind=np.ndarray if is_array(xs) else list)


def lists_of(form: Form) -> Lists:
    return form.lists if isinstance(form, Row) else form


def row_of(form: Form) -> Any:
    return form.item if isinstance(form, Row) else np.int32(0)


def holding(form: Form, lists: Lists) -> Ragged:
    """`lists`, as seen from the same place as `form`."""
    return ragged(dataclasses.replace(form, lists=lists) if isinstance(form, Row) else lists)


def length_of(form: Form) -> Any:
    lists = lists_of(form)
    return lists.capacity if lists.full else span(lists, row_of(form))[1]


def array_if_plain(lists: Lists, size: int) -> Any:
    """The result for an array: an array again, unless the elements are structs."""
    return lists.values[:size] if is_array(lists.values) else ragged(lists)


def shards_of(xs: Ragged) -> Lists:
    lists = unwrap(xs)
    if jax.typeof(lists.owner).sharding.mesh.explicit_axes:
        raise NeedsAutoAxes(
            "This batch is sharded on a mesh with Explicit axes. Pass it, and the parameters, as "
            "arguments of fd.jit or fd.train_step, or make the mesh with "
            "axis_types=(jax.sharding.AxisType.Auto, ...)."
        )
    return lists


def by_shard(fun: Callable[..., Any], *xss: Ragged) -> Ragged:
    """`fun`, from lists to a list, on each device's part."""
    parts = [dataclasses.replace(shards_of(xs), sharded=False) for xs in xss]
    result = vmap(lambda *parts: unwrap(fun(*map(ragged, parts))))(*parts)
    return ragged(dataclasses.replace(result, sharded=True))


def column_flags(treedef: Treedef, count: int) -> list[bool]:
    """For each leaf of a result, whether it is one of the shared arrays of an `Inner`."""
    parts = flatten(treedef.unflatten([0.0] * count), lambda x: isinstance(x, Inner))[0]
    inner = lambda x: [False] + [True] * (len(x._held) - 1)
    return [flag for x in parts for flag in (inner(x) if isinstance(x, Inner) else [False])]


def when(live: Any, fun: Callable[[], Any]) -> Any:
    """`fun()`, for those items of the enclosing map for which `live` (`None`: all) is true.

    For the others the result means nothing and the caller must select it away.
    """
    traced = trace(fun)
    closure = traced.closure
    flags = column_flags(traced.out, len(traced.jaxpr.out_avals))
    body = body_of(traced.jaxpr, [_scope.is_item(x) for x in closure], flags)
    return traced.out.unflatten(forwarded(traced, closure, guard(body, live, closure)))


def forwarded(traced: Traced, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
    """An input that is returned unchanged stays the same object, which proves two layouts equal."""
    jaxpr = traced.jaxpr.jaxpr
    given = {id(v): x for v, x in zip(jaxpr.invars, inputs, strict=True) if x is not None}
    return [given.get(id(v), x) for v, x in zip(jaxpr.outvars, results, strict=True)]


def read(form: Form, fun: Callable[[], Any]) -> Any:
    """`fun()`, which reads one item's part of the columns of `form`.

    Bare, its gradient inside a map would be a whole column for each item.
    """
    if not (isinstance(form, Row) and form.own):
        return fun()
    with _scope.at_depth(form.depth):
        ragged(form)._leaves  # noqa: B018  Notes the columns, also for a rule traced late.
        return when(None, fun)


def alone(form: Form) -> Lists:
    """The list by itself, padded to the longest if it is one of many."""
    return read(form, lambda: window(form.lists, form.item)) if isinstance(form, Row) else form


def element(lists: Lists, slot: Any, ok: Any = True) -> Any:
    """The element in a slot; if not `ok`, what `jnp.take` gives out of range."""

    def column(x: Any) -> Any:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return at(x, slot)
        return jnp.asarray(x).at[jnp.where(ok, slot, lists.capacity)].get(mode="fill")

    return map_columns(lists.values, column, lambda x: ragged(window(x, jnp.where(ok, slot, -1))))


def spread(single: Lists, row: Row) -> Any:
    """The elements of each item's `single` list, as columns laid out like `row`."""
    leaves, treedef = flatten(single.values)

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        _, owner, positions, *xs = args
        picked = [
            at(x, owner, positions) if flag else at(x, positions)
            for x, flag in zip(xs, batched[3:], strict=True)
        ]
        return [zero_unless(owner < lanes, x) for x in picked]

    out = [abstract(x, (row.lists.capacity, *x.shape[1:])) for x in leaves]
    op = Op(run, row.depth, [False, True, True] + [False] * len(out), [True] * len(out), out)
    return treedef.unflatten(op(row.item, row.lists.owner, row.lists.positions, *leaves))


def unequal(caller: str, index: int, first: Any = None, other: Any = None) -> str:
    known = all(x is not None and not is_tracer(x) for x in (first, other))
    found = f"has {other} elements and list 0 has {first}" if known else "differs from list 0"
    return (
        f"{caller} needs lists of equal length, but list {index} {found}. Pass lists that belong "
        "together; to read one list from another, close over it and use seq.take."
    )


def zipped(forms: Sequence[Form], caller: str) -> Form:
    """One list of tuples, flat if any of the lists is."""
    rows = [form for form in forms if isinstance(form, Row) and form.own]
    others = [form for form in forms if not any(form is row for row in rows)]
    if not rows or any(has_lists(lists_of(form).values) for form in others):
        base: Form = alone(forms[0])
        rows = []
    else:
        base = rows[0]
    target = lists_of(base)
    columns = []
    for i, form in enumerate(forms):
        lists = lists_of(form)
        flat = any(form is row for row in rows)
        if (flat or not (rows or isinstance(form, Row))) and _same_layout(lists, target):
            columns.append(lists.values)
            continue
        if i == 0 and not rows:
            columns.append(target.values)
            continue
        first, other = length_of(forms[0] if i else base), length_of(form)
        bad = first != other
        for item in (f.item for f in forms if isinstance(f, Row)):
            bad &= item >= 0
        zero = fail_if(bad, unequal(caller, max(i, 1), first, other))
        if flat:
            index = at(lists.offsets, target.owner) + target.positions + zero
            columns.append(gather(lists.values, index, target.valid))
        elif isinstance(base, Row):
            checked = dataclasses.replace(target, offsets=target.offsets + zero)
            columns.append(spread(alone(form), dataclasses.replace(base, lists=checked)))
        else:
            index = np.arange(target.capacity) + zero
            columns.append(gather(alone(form).values, index, target.valid))
    target = dataclasses.replace(target, values=tuple(columns))
    return dataclasses.replace(base, lists=target) if isinstance(base, Row) else target


def _same_layout(a: Lists, b: Lists) -> bool:
    return a.capacity == b.capacity and (a.offsets is b.offsets or (a.full and b.full))
