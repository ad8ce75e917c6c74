"""`seq.scan`: the one list function that goes in order, and so pads to the longest list."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import trace
from functad.seq import _forms
from functad.seq._columns import has_lists, is_lists, join, window, zero_unless
from functad.seq._match import select
from functad.seq._ragged import Row, is_ragged, ragged
from functad.seq._values import lift
from functad.tree import Treedef, describe, flatten, show, unwrap, wrap


def scan(fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> tuple[Any, Any]:
    """Run `fn(carry, x) -> carry, y` over the elements in order, and return `carry, ys`.

    Python numbers in the carry become arrays. On packed lists the carry must keep its structure
    and shapes, except that a scalar start is broadcast, and all lists take as many steps as the
    longest may have.

    >>> total, ys = fd.seq.scan(lambda c, x: (c + x, c), 0, fd.pack([1.0, 2.0, 3.0]))
    >>> float(total), fd.unpack(ys)
    (6.0, [0.0, 1.0, 3.0])
    """

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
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
    carry, result = _scan(step, lift(carry), _forms.alone(form))
    if isinstance(form, Row) and form.own and not has_lists(result.values):
        return carry, _forms.holding(form, form.lists.holding(_forms.spread(result, form)))
    return carry, ragged(result) if is_ragged(xs) else _forms.array_if_plain(result, len(xs))


def _numbers_as_arrays(carry: Any) -> Any:
    leaves, treedef = flatten(carry, lambda x: type(x) in (int, bool))
    return treedef.unflatten([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves])


def _scan(step: Callable[..., Any], init: Any, lists: Any) -> tuple[Any, Any]:
    parts, treedef = flatten(lists.values, is_lists)
    columns = [None if is_lists(x) else x for x in parts]

    def advance(carry: Any, slot: Any, row: list[Any]) -> tuple[Any, Any]:
        x = [ragged(window(p, slot)) if is_lists(p) else r for p, r in zip(parts, row, strict=True)]
        carry, y = lift(step(carry, treedef.unflatten(x)))
        ys, out = flatten(y, is_ragged)
        alone = lambda y: ragged(_forms.alone(_forms.form_of(y, "seq.scan")))
        return carry, out.unflatten([alone(y) if is_ragged(y) else y for y in ys])

    first = [None if x is None else x[0] for x in columns]
    start, carry_def, fixed = _settle(init, lambda carry: advance(carry, np.int32(0), first)[0])

    def merge(moving: list[Any]) -> Any:
        return carry_def.unflatten(
            s if f else m for s, m, f in zip(start, moving, fixed, strict=True)
        )

    def strip(leaves: list[Any]) -> list[Any]:
        return [None if f else x for x, f in zip(leaves, fixed, strict=True)]

    def body(moving: list[Any], inputs: Any) -> tuple[list[Any], Any]:
        live, slot, row = inputs
        old = merge(moving)
        if lists.full:
            new, y = advance(old, slot, row)
            return strip(flatten(new)[0]), wrap(y)
        new, y = _forms.when(live, lambda: advance(old, slot, row))
        y = jax.tree.map(lambda x: zero_unless(live, x), wrap(y))
        return strip(flatten(select(live, new, old, "The steps of seq.scan"))[0]), y

    slots = np.arange(lists.capacity, dtype=np.int32)
    moving, ys = jax.lax.scan(body, strip(start), (lists.valid, slots, columns))
    ys, out = flatten(unwrap(ys), is_ragged)
    values = out.unflatten([join(unwrap(y)) if is_ragged(y) else y for y in ys])
    return merge(moving), lists.holding(values)


def _settle(init: Any, step: Callable[[Any], Any]) -> tuple[list[Any], Treedef, list[bool]]:
    """The start in the types that a step gives, and which leaves are layouts that never change.

    Those stay out of the loop, so that a carried list is still known to match the others.
    """
    start, treedef = flatten(init)
    for _ in range(len(start) + 2):
        traced = trace(lambda start=start: step(treedef.unflatten(start)))
        if traced.out != treedef:
            before, after = (t.unflatten([0.0] * len(t.layout)) for t in (treedef, traced.out))
            raise TypeError(
                f"seq.scan's carry starts as {before!r} and becomes {after!r}. "
                "Start it in the structure that each step returns."
            )
        avals = traced.jaxpr.out_avals
        grown = [
            _grow(x, aval, treedef, i) for i, (x, aval) in enumerate(zip(start, avals, strict=True))
        ]
        if all(x is y for x, y in zip(start, grown, strict=True)):
            same = _forms.forwarded(traced, traced.closure, [None] * len(start))
            triples = zip(start, same, treedef.layout, strict=True)
            return start, treedef, [layout and x is y for x, y, layout in triples]
        start = grown
    raise TypeError("seq.scan's carry changes its dtype at every step. Cast it to one dtype.")


def _grow(x: Any, aval: Any, treedef: Treedef, index: int) -> Any:
    """`x` in the type `aval`, as the first step of a Python loop would promote it."""
    if x.shape not in ((), aval.shape):
        raise TypeError(
            f"seq.scan: {show('carry', treedef.paths[index])} starts as {describe(x)} and becomes "
            f"{describe(aval)}. Start it in the shape that each step returns."
        )
    if (x.shape, x.dtype) == (aval.shape, aval.dtype):
        return x
    return jnp.broadcast_to(x, aval.shape).astype(aval.dtype)
