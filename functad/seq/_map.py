"""`seq.map`: trace the function for one element, then `vmap` it over a flat column."""

import builtins
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import numpy as np

from functad.core import abstract, fail_if, trace
from functad.seq import _forms, _scope
from functad.seq._body import body_of
from functad.seq._collective import Op, refuse_batched_columns
from functad.seq._columns import Lists, at, is_lists, join, map_columns, zero_unless
from functad.seq._lanes import Body, run_lanes
from functad.seq._ragged import Inner, Ragged, Row, contents, is_ragged, ragged
from functad.seq._values import lift
from functad.tree import flatten, unwrap


def map(fn: Callable[..., Any], xs: Any, *more: Any) -> Any:
    """Apply `fn` to each element, or to the matching elements of equally long lists.

    `fn` may close over anything, call other `seq` functions and return structs. Python lists are
    looped over, and give a list. Arrays give an array, or a `Ragged` if `fn` returns a struct.
    For an array or a `Ragged`, `fn` is traced once and sees a traced element.

    >>> seq = fd.seq
    >>> shares = lambda xs: seq.map(lambda x: x / seq.sum(xs), xs)
    >>> fd.unpack(seq.map(shares, fd.pack([[1.0, 3.0], []])))
    [[0.25, 0.75], []]
    """
    xss = (xs, *more)
    for each in xss:
        _forms.check_list(each, "seq.map")
    if all(builtins.map(_forms.is_sharded, xss)):
        return _forms.by_shard(lambda *parts: map(fn, *parts), *xss)
    sized = [x for x in xss if not is_ragged(x) or (type(x) is not Inner and unwrap(x).full)]
    if len(sized) == len(xss):
        for i, each in enumerate(xss):
            fail_if(len(each) != len(xs), _forms.unequal("seq.map", i, len(xs), len(each)))
        if any(builtins.map(_forms.is_python, xss)):
            return [fn(*row) for row in zip(*builtins.map(_each, xss), strict=True)]
    if any(_forms.is_python(x) and not x for x in xss):
        return _nothing(xss)
    form = _forms.zipped([_forms.form_of(each, "seq.map") for each in xss], "seq.map")
    if isinstance(form, Row):
        with _scope.at_depth(form.depth):
            return _forms.holding(form, _map_flat(fn, form))
    result = _map_single(fn, form)
    return (
        ragged(result)
        if any(builtins.map(is_ragged, xss))
        else _forms.array_if_plain(result, len(xs))
    )


def _each(xs: Any) -> Any:
    return [_forms.element(unwrap(xs), i) for i in range(len(xs))] if is_ragged(xs) else xs


def _nothing(xss: tuple[Any, ...]) -> list[Any]:
    """An empty Python list beside packed ones, which must be empty too."""
    for i, each in enumerate(xss):
        length = _forms.length_of(_forms.form_of(each, "seq.map")) if is_ragged(each) else len(each)
        checked = fail_if(length != 0, _forms.unequal("seq.map", i))
        if isinstance(checked, jax.core.Tracer):
            jax.debug.callback(lambda _: None, checked)
    return []


class _Element:
    """`fn`, traced for one slot. Its inputs are the closure, the slot's number and the columns."""

    def __init__(self, fn: Callable[..., Any], lists: Lists, depth: int) -> None:
        one = lambda x: abstract(x, x.shape[1:])

        def marked(x: Lists) -> Ragged:
            leaves, treedef = flatten(x)
            return Ragged._of([abstract(leaf) for leaf in leaves], treedef)

        values = map_columns(lists.values, one, marked)

        def body(slot: Any, values: Any) -> Any:
            parts, treedef = flatten(values, is_ragged)
            inner = lambda x: ragged(Row(slot, unwrap(x), depth)) if is_ragged(x) else x
            results, out = flatten(fn(*treedef.unflatten(builtins.map(inner, parts))), is_ragged)
            # Lists of an outer map have no column with one entry for each of our elements.
            keep = lambda x: not is_ragged(x) or (type(x) is Inner and contents(x).own)  # type: ignore
            alone = lambda x: ragged(_forms.alone(_forms.form_of(x, "seq.map")))
            return lift(out.unflatten([x if keep(x) else alone(x) for x in results]))

        with _scope.at_depth(depth):
            try:
                self.traced = traced = trace(body, jax.ShapeDtypeStruct((), np.int32), values)
            except jax.errors.TracerBoolConversionError as error:
                error.add_note("In seq.map, branch on an element with fd.match or jnp.where.")
                raise
            self.columns = flatten(lists.values)[0]
            is_item = [*(_scope.is_item(x) for x in traced.closure), True]
        parts = flatten(lists.values, is_lists)[0]
        self.by_slot = [
            flag
            for x in parts
            for flag in ([False] * len(flatten(x)[0]) if is_lists(x) else [True])
        ]
        column_out = _forms.column_flags(traced.out, len(traced.jaxpr.out_avals))
        self.body = body_of(traced.jaxpr, is_item + [False] * len(self.columns), column_out)
        # Not a method: an `Op` keeps it, and must not keep the tracers that we hold.
        self.run = functools.partial(_run, self.body, depth, lists.capacity, self.by_slot)

    def values(self, results: list[Any]) -> Any:
        """The results as a struct of columns."""
        whole = [None if flag else x for x, flag in zip(self.columns, self.by_slot, strict=True)]
        kept = _forms.forwarded(
            self.traced, [None] * (len(self.traced.closure) + 1) + whole, results
        )
        parts, treedef = flatten(self.traced.out.unflatten(kept), is_ragged)
        as_column = lambda x: unwrap(x).lists if type(x) is Inner else join(unwrap(x))
        return treedef.unflatten([as_column(x) if is_ragged(x) else x for x in parts])


def _run(
    body: Body,
    depth: int,
    size: int,
    by_slot: list[bool],
    live: Any,
    flags: list[bool],
    *inputs: list,
) -> list[Any]:
    """The body in every slot. `inputs` is the closure, by slot where flagged, and the columns."""
    closure, columns = inputs
    operands = [*closure, np.arange(size, dtype=np.int32), *columns]
    return run_lanes(body, depth, size, live, operands, [*flags, True, *by_slot])


def _map_single(fn: Callable[..., Any], lists: Lists) -> Lists:
    element = _Element(fn, lists, _scope.depth() + 1)
    closure, live = element.traced.closure, None if lists.full else lists.valid
    results = element.run(live, [False] * len(closure), closure, element.columns)
    result = lists.holding(element.values(results))
    return result if _scope.depth() else _zero_padding(result)


def _zero_padding(lists: Lists) -> Lists:
    """Users can reach the columns of a whole `Ragged`, and should not find copies there."""
    column = lambda x: x if lists.full else zero_unless(lists.valid, x)
    return dataclasses.replace(lists, values=map_columns(lists.values, column, _zero_padding))


def _map_flat(fn: Callable[..., Any], row: Row) -> Lists:
    """The lists of all items in one go: what differs by item is repeated for each element."""
    element = _Element(fn, row.lists, row.depth + 1)
    closure = element.traced.closure
    run_slots, split = element.run, 2 + len(closure)

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        item, owner = args[:2]
        if batched[1] or any(batched[split:]):
            refuse_batched_columns()
        flags = batched[2:split]
        repeated = [
            at(x, owner) if flag else x for x, flag in zip(args[2:split], flags, strict=True)
        ]
        return run_slots(at(item, owner) == owner, flags, repeated, args[split:])

    column_in = [False, True, *(_scope.is_column(x, row.depth) for x in closure)]
    out = element.body.stacked(row.lists.capacity)
    op = Op(run, row.depth, column_in + [True] * len(element.columns), [True] * len(out), out)
    results = op(row.item, row.lists.owner, *closure, *element.columns)
    return row.lists.holding(element.values(results))
