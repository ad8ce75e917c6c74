"""The one walk over structs: it lists the traced leaves, and puts all else in a `Treedef`.

Every call of a compiled function starts here, so the walk is written for speed. It keeps its own
stack in place of recursion, so that a long chain of structs does not reach Python's limit.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.core

from functad.tree._fingerprint import is_library, is_opaque
from functad.tree._leaves import Naming, PyTree, is_traced
from functad.tree._limits import MAX_DEPTH, IsLeaf, check_size, too_deep
from functad.tree._nodes import FREE, KEPT, LAYOUT, NODES, node_of
from functad.tree._treedef import BOOKKEEPING, SHARED, STATIC, TRACED, Entry, Treedef

# The types that are known to be traced leaves, and static leaves that need no fingerprint. The
# walk adds those that it meets.
_TRACED_TYPES: set[type] = {float}
_STATIC_TYPES: set[type] = {int, bool, str, type(None)}

# Counting a struct's nodes takes a walk of its own, which is made only for one that is this large.
_NODES_BEFORE_CHECK = 200_000


class _Decided:
    """Takes the place of a child whose entry is known from its role."""

    __slots__ = ("entry", "leaf")

    def __init__(self, entry: Entry, leaf: object = None) -> None:
        self.entry = entry
        self.leaf = leaf


def flatten(
    tree: PyTree,
    is_leaf: IsLeaf = None,
    name: Naming = "struct",
    *,
    objects: list[Any] | None = None,
    share: bool = True,
    use_roles: bool = True,
) -> tuple[list[Any], Treedef]:
    """The traced leaves of a struct, and all else.

    Args:
        tree: The struct.
        is_leaf: Says which further things to list as leaves.
        name: What an error calls the struct.
        objects: An empty list, to be given the struct's mutable objects (see `Node.mutable`).
        share: If false, a mutable object is walked again at each place that holds it.
        use_roles: If false, static fields are walked as any other field is.
    """
    leaves: list[Any] = []
    entries: list[Entry] = []
    watched: list[object] = []
    objects = [] if objects is None else objects
    numbers: dict[int, int] = {}  # From the id of a mutable object to its place in `objects`.
    # For each container that is being walked: its entry, itself, and the siblings still to come.
    stack: list[tuple[Entry, PyTree, Iterator[PyTree]]] = []
    siblings: Iterator[PyTree] = iter((tree,))
    size_checked = False
    while True:
        for x in siblings:
            cls = type(x)
            if cls in _TRACED_TYPES:
                leaves.append(x)
                entries.append(TRACED)
            elif cls is _Decided:
                entries.append(x.entry)
                if x.entry is BOOKKEEPING:
                    leaves.append(x.leaf)
            elif is_leaf is not None and is_leaf(x):
                leaves.append(x)
                entries.append(TRACED)
            elif cls in _STATIC_TYPES:
                entries.append((STATIC, cls, x))
            elif node := NODES.get(cls) or node_of(x):
                if node.mutable and id(x) in numbers:
                    entries.append((SHARED, None, numbers[id(x)]))
                    continue
                if node.holds_flat and is_leaf is None and (inner := node.flattened(x)):
                    leaves += inner[0]
                    entries += (*inner[1].entries, (node, None, 1))
                    watched += inner[1].watched
                    continue
                children, aux = node.split(x)
                if not node.simple:
                    if (statics := node.statics(aux)) is not None:
                        watched.append(statics)
                    if use_roles and (roles := node.roles(aux)):
                        children = _apply_roles(children, roles, is_leaf, watched)
                stack.append(((node, aux, len(children)), x, siblings))
                siblings = iter(children)
                break  # Walk the children first. This loop takes up the siblings again later.
            elif is_traced(x):
                if issubclass(cls, jax.Array | jax.core.Tracer):
                    _TRACED_TYPES.add(cls)
                leaves.append(x)
                entries.append(TRACED)
            else:
                entries.append((STATIC, cls, x))
                if is_opaque(cls):
                    _STATIC_TYPES.add(cls)
                else:
                    watched.append(x)
        else:  # The innermost container is finished.
            if not stack:
                return leaves, Treedef(entries, watched)
            entry, container, siblings = stack.pop()
            entries.append(entry)
            if entry[0].mutable:
                if share:
                    numbers[id(container)] = len(objects)
                objects.append(container)

        if len(stack) > MAX_DEPTH or (len(entries) > _NODES_BEFORE_CHECK and not size_checked):
            check_size(tree, is_leaf, name, open_static_fields=not use_roles)  # It names a cycle.
            size_checked = True
            if len(stack) > MAX_DEPTH:
                raise too_deep(name)


def _apply_roles(
    children: Sequence[PyTree], roles: Sequence[int], is_leaf: IsLeaf, watched: list[object]
) -> list[PyTree]:
    """The children, with a `_Decided` for each whose role decides what it is."""
    children = [*children]
    for i, role in enumerate(roles):
        if role == FREE:
            continue
        x = children[i]
        cls = type(x)
        if role == LAYOUT:
            if (
                cls in _TRACED_TYPES
                or (is_leaf and is_leaf(x))
                or (is_traced(x) and not node_of(x))
            ):
                children[i] = _Decided(BOOKKEEPING, x)
        elif role == KEPT or (cls is float and not (is_leaf and is_leaf(x))):
            children[i] = _Decided((KEPT if role == KEPT else STATIC, cls, x))
            # Of floats, only 0.0 and -0.0 are equal without being the same.
            exact = cls in _STATIC_TYPES or (cls is float and x) or (cls is type and is_library(x))
            if not (exact or is_opaque(cls)):
                watched.append(x)
    return children
