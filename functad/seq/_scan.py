"""`seq.scan`: the one list function that goes in order.

It is a `lax.scan` over the slots of the list. Inside a map the steps cannot be flat, so each item's
list is cut out and padded to the longest. A padding step runs as an untaken case of `fd.match`
does: it reaches no gradient, and the carry passes through it unchanged.

`lax.scan` needs a carry of one type, where a Python loop lets the first steps promote it. So the
step is traced beforehand, until the type of the carry stops changing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.typing import ArrayLike

from functad.core import Traced, abstract, broadcast_wide, cast, fill, is_narrow, only, trace, widen
from functad.seq import _forms
from functad.seq._casts import as_array, cast_exactly
from functad.seq._columns import (
    Array,
    Index,
    Lists,
    arange,
    cut_out,
    has_lists,
    is_lists,
    join,
    zero_unless,
)
from functad.seq._forms import AnyList
from functad.seq._map import in_place_of
from functad.seq._match import select
from functad.seq._purity import refuse_writes, trace_pure
from functad.seq._ragged import InnerList, is_ragged, ragged
from functad.seq._values import lift
from functad.seq._zip import spread
from functad.tree import PyTree, Treedef, checked_wrap, describe, flatten, is_tracer, show, unwrap

Step = Callable[[Any, Any], tuple[PyTree, PyTree]]

_WHAT = "The function of seq.scan"


def scan(fn: Step, init: PyTree, xs: AnyList) -> tuple[PyTree, AnyList]:
    """Run `fn(carry, x) -> carry, y` over the elements in order, and return `carry, ys`.

    Python numbers in the carry become arrays. On packed lists the carry must keep its structure
    and shapes, except that a scalar start is broadcast. The start is cast to the dtype that the
    steps give, and it is an error if that would change its value. All lists take as many steps as
    the longest may have.

    >>> total, ys = fd.seq.scan(lambda c, x: (c + x, c), 0, fd.pack([1.0, 2.0, 3.0]))
    >>> float(total), fd.unpack(ys)
    (6.0, [0.0, 1.0, 3.0])
    """

    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        result = fn(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"seq.scan's function returned {describe(result)}. Return a pair (carry, y), "
                "with None for y if there is none."
            )
        return _numbers_as_arrays(result[0]), result[1]

    carry = _numbers_as_arrays(init)
    if _forms.is_python(xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, ys
    form = _forms.form_of(xs, "seq.scan")
    carry, ys = _scan(step, lift(carry), _forms.alone(form))
    if isinstance(form, InnerList) and form.own and not has_lists(ys.values):
        # Back in the flat slots of `xs`, so that what follows does no work on padding.
        return carry, in_place_of(form, form.lists.holding(spread(ys, form)))
    return carry, ragged(ys) if is_ragged(xs) else _forms.array_if_plain(ys, xs.shape[0])


def _numbers_as_arrays(carry: PyTree) -> PyTree:
    leaves, treedef = flatten(carry, lambda x: type(x) in (int, bool))
    return treedef.unflatten([as_array(x, "The carry of seq.scan") for x in leaves])


class _Slot(NamedTuple):
    """What `lax.scan` gives one step."""

    live: ArrayLike
    number: Index
    entries: list[Array | None]
    """The element's entry of each column, or `None` for an inner list."""


class _Carry(NamedTuple):
    """The start of the carry, in the types that the steps give."""

    leaves: list[jax.Array]
    treedef: Treedef
    moving: list[bool]
    """False for offsets that no step changes. They stay outside the loop, and so stay the same
    objects, by which a carried list is still known to be as long as the others."""

    def with_moving(self, moving: list[jax.Array]) -> PyTree:
        return self.treedef.unflatten(fill(moving, self.leaves))

    def moving_of(self, carry: PyTree) -> list[jax.Array]:
        return only(flatten(carry)[0], self.moving)


def _scan(step: Step, init: PyTree, lists: Lists) -> tuple[PyTree, Lists]:
    parts, treedef = flatten(lists.values, is_lists)
    columns = only(parts, [not is_lists(part) for part in parts])

    def advance(carry: PyTree, slot: _Slot) -> tuple[PyTree, PyTree]:
        inner = [ragged(cut_out(part, slot.number)) if is_lists(part) else None for part in parts]
        carry, y = lift(step(carry, treedef.unflatten(fill(slot.entries, inner))))
        ys, out = flatten(y, is_ragged)
        ys = [
            ragged(_forms.alone(_forms.form_of(y, "seq.scan"))) if is_ragged(y) else y for y in ys
        ]
        return carry, out.unflatten(ys)

    first = _Slot(True, np.int32(0), [None if x is None else x[0] for x in columns])
    start, sample = _settle(init, lambda carry: advance(carry, first))
    if not lists.full:
        refuse_writes(_WHAT, sample)

    def body(moving: list[jax.Array], slot: _Slot) -> tuple[list[jax.Array], PyTree]:
        old = start.with_moving(moving)
        if lists.full:
            new, y = advance(old, slot)
            return start.moving_of(new), checked_wrap(y, "y")
        new, y = _forms.when(slot.live, trace(lambda: advance(old, slot)))
        y = jax.tree.map(lambda x: zero_unless(slot.live, x), checked_wrap(y, "y"))
        return start.moving_of(select([slot.live], [new, old], "The steps of seq.scan")), y

    moving = only(start.leaves, start.moving)
    slots = _Slot(lists.valid, arange(lists.capacity), columns)
    scan = _scan_with_wide_closure if any(map(is_narrow, sample.closure)) else jax.lax.scan
    moving, ys = scan(body, moving, slots)
    ys, out = flatten(unwrap(ys), is_ragged)
    values = out.unflatten([join(unwrap(y)) if is_ragged(y) else y for y in ys])
    return start.with_moving(moving), lists.holding(values)


def _scan_with_wide_closure(body: Step, init: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which would sum the steps' gradients for a narrow float in its own dtype."""
    one_step = jax.tree.map(lambda x: abstract(x, x.shape[1:]), xs)
    traced = trace(body, jax.tree.map(abstract, init), one_step)
    closure = traced.closure
    widened = [widen(x) if is_tracer(x) and is_narrow(x) else None for x in closure]

    def narrow_body(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        pairs = zip(widened, closure, strict=True)
        inputs = [old if wide is None else cast(wide, old.dtype) for wide, old in pairs]
        return traced.out.unflatten(traced(*inputs, *flatten((carry, x))[0]))

    return jax.lax.scan(narrow_body, init, xs)


def _settle(init: PyTree, step: Callable[[PyTree], tuple[PyTree, PyTree]]) -> tuple[_Carry, Traced]:
    """Promote the start until a step keeps its types. Also returns the trace of that step."""
    leaves, treedef = flatten(init)
    # A promotion can pass from one leaf to the next at each step, but no further than that.
    for _ in range(len(leaves) + 2):
        traced = trace_pure(_WHAT, lambda leaves=leaves: step(treedef.unflatten(leaves)))
        found = traced.out.unflatten([0.0] * len(traced.jaxpr.out_avals))[0]
        if flatten(found)[1] != treedef:
            before = treedef.unflatten([0.0] * len(leaves))
            raise TypeError(
                f"seq.scan's carry starts as {before!r} and becomes {found!r}. "
                "Start it in the structure that each step returns."
            )
        names = [f"seq.scan's {show('carry', path)}" for path in treedef.paths]
        # The carry's leaves are the first of the step's results.
        promoted = list(map(_promote, leaves, traced.jaxpr.out_avals, names))
        if all(x is y for x, y in zip(leaves, promoted, strict=True)):
            same = _forms.unchanged(traced, traced.closure)
            triples = zip(leaves, same, treedef.layout, strict=False)
            return _Carry(
                leaves, treedef, [not (layout and x is y) for x, y, layout in triples]
            ), traced
        leaves = promoted
    raise TypeError("seq.scan's carry changes its dtype at every step. Cast it to one dtype.")


def _promote(x: jax.Array, aval: jax.core.ShapedArray, name: str) -> jax.Array:
    """A leaf of the start, in the type that the first step gives it."""
    if x.shape not in ((), aval.shape):
        raise TypeError(
            f"{name} starts as {describe(x)} and becomes {describe(aval)}. "
            "Start it in the shape that each step returns."
        )
    return broadcast_wide(cast_exactly(x, aval.dtype, f"The start of {name}"), aval.shape)
