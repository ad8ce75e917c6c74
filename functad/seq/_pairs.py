"""Run a map over an outer list flat: all pairs of an item's elements, and no padding between.

In `seq.map(lambda x: seq.map(lambda y: x * y, ys), xs)`, `ys` has a row for each item, and the
inner map needs one for each `x`. So `ys` is laid out again, with a copy of its item's list for each
slot of `xs`. For `xs = ys = [[a, b], [c]]` that is `[[a, b], [a, b], [c]]`. It is then a list of
the innermost map like any other.

The number of pairs must be known while tracing. `Lists.squares` bounds the sum of the squared
lengths, and by the Cauchy-Schwarz inequality two such bounds give one for the sum of the products.
Where that saves little over padding each list to the longest, the caller pads.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from functad.seq import _roles, _scope
from functad.seq._columns import (
    SAVING,
    Lists,
    at,
    gather,
    has_lists,
    is_symbolic,
    lay_out,
    zero_unless,
)
from functad.seq._ragged import InnerList
from functad.tree import flatten


class _Map(NamedTuple):
    """The flat map whose function is being traced."""

    lists: Lists
    slot: jax.Array
    depth: int
    trace: object
    """Only code in this very trace may use the map's tracers. JAX caches the trace of a jitted
    function, and would hand them to the next map. And under `grad`, each slot needs a gradient of
    its own for the outer list."""
    layouts: list[tuple[Lists, Lists]]
    """Outer lists with their pairs. Lists that share offsets must go on sharing them."""


_current = contextvars.ContextVar[_Map | None]("current_map", default=None)


@contextlib.contextmanager
def _entered(running: _Map | None) -> Iterator[None]:
    if running:
        running = running._replace(trace=core.get_opaque_trace_state(), layouts=[*running.layouts])
    token = _current.set(running)
    try:
        yield
    finally:
        _current.reset(token)


def in_map(lists: Lists | None, slot: jax.Array) -> contextlib.AbstractContextManager[None]:
    """Trace one `slot` of a flat map over `lists`, or of any other map if that is None."""
    return _entered(lists and _Map(lists, slot, _scope.depth(), None, []))


def _running() -> _Map | None:
    running = _current.get()
    return running if running and running.trace == core.get_opaque_trace_state() else None


def carried_over() -> "contextlib._GeneratorContextManager[None]":
    """A decorator for a function that we are about to trace, as part of the present trace."""
    return _entered(_running())


def paired(form: Lists | InnerList) -> Lists | InnerList:
    """A list of the map one level out as a list of the innermost. Any other stays as it is."""
    running = _running()
    if not (running and isinstance(form, InnerList) and not form.own):
        return form
    outer = form.lists
    capacity = _pairs(running.lists, outer)
    if form.depth != running.depth - 1 or capacity is None or has_lists(outer.values):
        return form
    _roles.record(form.item, flatten(outer)[0], form.depth)
    item = running.lists.owner
    pairs = next((new for old, new in running.layouts if old.offsets is outer.offsets), None)
    if pairs is None:
        lengths = zero_unless(running.lists.valid, at(outer.lengths, item))
        pairs = lay_out(lengths, capacity, None, outer.longest)
        running.layouts.append((outer, pairs))
    shift = at(outer.offsets, item) - pairs.offsets[:-1]
    index = at(shift, pairs.owner) + np.arange(pairs.capacity, dtype=np.int32)
    values = gather(outer.values, index, pairs.valid)
    lists = dataclasses.replace(pairs, values=values, kind=outer.kind)
    _roles.record(running.slot, flatten(lists)[0], running.depth)
    return InnerList(running.slot, lists, running.depth)


def _pairs(xs: Lists, ys: Lists) -> int | None:
    """A bound on the number of pairs in all items, or None if padding is about as good."""
    if any(map(is_symbolic, (xs.capacity, ys.capacity, xs.longest, ys.longest))):
        return None
    squares = [min(x.squares or math.inf, x.capacity * x.longest) for x in (xs, ys)]
    bound = min(math.isqrt(int(math.prod(squares))), ys.capacity * xs.longest)
    padded = xs.capacity * min(ys.longest, ys.capacity)
    return max(bound, 1) if SAVING * bound <= padded else None
