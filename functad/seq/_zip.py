"""Line several lists up element by element, as one list of tuples.

Lists that come from one another share their offsets, and line up as they are. Others may have been
packed apart, or be an array or a list of an outer map. Their lengths are checked, and their
elements are moved into the slots of the first.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from functad.core import abstract, fail_if
from functad.seq._collective import Collective
from functad.seq._columns import Lists, arange, at, gather, has_lists, zero_unless
from functad.seq._forms import Form, alone, is_own, length_of, lists_of
from functad.seq._pairs import paired
from functad.seq._ragged import InnerList
from functad.tree import PyTree, flatten, is_tracer


def zipped(forms: Sequence[Form], caller: str) -> Form:
    """One list of tuples. It is flat across the items of the map wherever it can be."""
    forms = [paired(form) for form in forms]
    own = [form for form in forms if isinstance(form, InnerList) and form.own]
    # `spread` cannot move inner lists, so with those every list is padded to the longest.
    if own and not any(has_lists(lists_of(form).values) for form in forms if not is_own(form)):
        base = own[0]
        columns = [_in_flat_slots(base, forms, i, caller) for i in range(len(forms))]
        return dataclasses.replace(
            base, lists=dataclasses.replace(base.lists, values=tuple(columns))
        )
    first = alone(forms[0])
    others = [_in_single_slots(first, forms, i, caller) for i in range(1, len(forms))]
    return dataclasses.replace(first, values=(first.values, *others))


def _in_flat_slots(base: InnerList, forms: Sequence[Form], i: int, caller: str) -> PyTree:
    """The elements of `forms[i]`, in the slots of `base`."""
    form = forms[i]
    lists = lists_of(form)
    target = base.lists
    if is_own(form) and _same_layout(lists, target):
        return lists.values
    # Adding the check's zero to the indices keeps the compiler from dropping the check.
    zero = _check_length(forms[0] if i else base, forms, i, caller)
    if is_own(form):
        index = at(lists.offsets, target.owner) + target.positions + zero
        return gather(lists.values, index, target.valid)
    checked = dataclasses.replace(target, offsets=target.offsets + zero)
    return spread(alone(form), dataclasses.replace(base, lists=checked))


def _in_single_slots(target: Lists, forms: Sequence[Form], i: int, caller: str) -> PyTree:
    """The elements of `forms[i]`, in the slots of the single list `target`."""
    form = forms[i]
    if isinstance(form, Lists) and _same_layout(form, target):
        return form.values
    zero = _check_length(forms[0], forms, i, caller)
    return gather(alone(form).values, arange(target.capacity) + zero, target.valid)


def _same_layout(a: Lists, b: Lists) -> bool:
    return a.capacity == b.capacity and (a.offsets is b.offsets or (a.full and b.full))


def _check_length(other: Form, forms: Sequence[Form], i: int, caller: str) -> jax.Array | np.int32:
    """Fail unless `forms[i]` is as long as `other`, and return zero."""
    expected = length_of(other)
    found = length_of(forms[i])
    bad = expected != found
    for form in forms:
        if isinstance(form, InnerList):  # Item -1 stands in for code that no item runs.
            bad &= form.item >= 0
    return fail_if(bad, unequal(caller, max(i, 1), expected, found))


def unequal(
    caller: str, index: int, first: ArrayLike | None = None, other: ArrayLike | None = None
) -> str:
    """The message for a list whose length, `other`, is not that of the `first`."""
    known = all(x is not None and not is_tracer(x) for x in (first, other))
    found = f"has {other} elements and list 0 has {first}" if known else "differs from list 0"
    return (
        f"{caller} needs lists of equal length, but list {index} {found}. Pass lists that belong "
        "together; to read one list from another, close over it and use seq.take."
    )


def spread(single: Lists, target: InnerList) -> PyTree:
    """Each item has a `single` list of its own. Return their elements in the slots of `target`."""
    leaves, treedef = flatten(single.values)

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        _, owner, positions, *columns = operands
        picked = [
            at(x, owner, positions) if is_batched else at(x, positions)
            for x, is_batched in zip(columns, batched[3:], strict=True)
        ]
        return [zero_unless(owner < size, x) for x in picked]

    op = Collective(
        run,
        target.depth,
        column_in=[False, True, True] + [False] * len(leaves),
        column_out=[True] * len(leaves),
        out=[abstract(x, (target.lists.capacity, *x.shape[1:])) for x in leaves],
    )
    return treedef.unflatten(op(target.item, target.lists.owner, target.lists.positions, *leaves))
