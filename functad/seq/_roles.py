"""Tell which of the arrays that a function closed over are parts of an inner list.

An inner list is an item number and some flat columns (see `_map.py`), and both need other treatment
than an ordinary value. A column holds the data of all items, so its gradient is one column too,
whereas a shared parameter has a gradient for each item. An item number marks a slot as padding.

Once known, these roles are plain data: `Body.roles`, and the flags of a `Collective`. This module
is only how they are first found, and it goes by the identity of tracers because nothing else
serves. JAX reveals a closure only as a list of tracers. A tracer takes no attributes, its type
cannot carry a mark, and the equation that made it is private. Marking the uses instead would miss
those inside `scan`, `cond` and other libraries' primitives, whose operands cannot be matched with
the variables of their bodies in any general way.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax

from functad.tree import is_tracer


class Role(NamedTuple):
    """An array is the item number, or a column, of a list of the map at `depth`."""

    depth: int
    is_item: bool


def item_of(depth: int) -> Role:
    return Role(depth, is_item=True)


def column_of(depth: int) -> Role:
    return Role(depth, is_item=False)


# Tracers are not hashable, so `weakref.WeakKeyDictionary` cannot hold them.
_known: dict[int, Role] = {}


def record(item: jax.Array, columns: Sequence[jax.Array], depth: int) -> None:
    """Record the roles of the arrays of an inner list, for as long as those arrays live."""
    for x, role in [(item, item_of(depth)), *((x, column_of(depth)) for x in columns)]:
        if is_tracer(x):
            if id(x) not in _known:
                weakref.finalize(x, _known.pop, id(x))
            _known[id(x)] = role


def roles_of(closure: Sequence[jax.Array]) -> list[Role | None]:
    """The role of each array, or `None` for an ordinary value."""
    return [_known.get(id(x)) for x in closure]
