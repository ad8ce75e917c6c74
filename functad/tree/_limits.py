"""Refuse a struct that contains itself, or is far too large or too deep to be meant.

A struct that holds one list twice counts that list twice, so 40 small lists can stand for 2**40
nodes. The count here visits each object once, and so finds that out without walking them all.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax.tree_util import KeyPath

from functad.tree._leaves import Naming, PyTree, show
from functad.tree._nodes import FREE, KEPT, Node, extend, node_of

MAX_NODES = 10_000_000
MAX_DEPTH = 2_000

IsLeaf = Callable[[PyTree], bool] | None
"""Says which further things a walk should treat as leaves."""


class _Visit(NamedTuple):
    """A container whose children are being counted."""

    container: PyTree
    node: Node
    aux: object
    children: Iterator[tuple[int, PyTree]]
    count_before: int


def refuse_cycle(tree: PyTree, name: Naming) -> None:
    """Raise if the struct contains itself."""
    _count(tree, None, name, open_static_fields=False)


def check_size(
    tree: PyTree, is_leaf: IsLeaf, name: Naming, *, open_static_fields: bool = False
) -> None:
    """Raise if the struct contains itself, or has more than `MAX_NODES` nodes."""
    if _count(tree, is_leaf, name, open_static_fields) > MAX_NODES:
        raise ValueError(
            f"There are more than {MAX_NODES:,} nodes in {show(name, ())}, which is the limit for "
            "a struct. A part counts once for each place that holds it. Hold many numbers in one "
            "array, or pass a long list through fd.pack."
        )


def too_deep(name: Naming) -> ValueError:
    return ValueError(
        f"The nesting of {show(name, ())} is more than {MAX_DEPTH:,} levels deep, which is the "
        "limit for a struct. Hold the links of a chain in a list, or its numbers in one array."
    )


def _count(tree: PyTree, is_leaf: IsLeaf, name: Naming, open_static_fields: bool) -> int:
    """The number of containers and leaves in a struct."""
    count = 0
    # Each finished container is kept with its size, so that no other object can take its id.
    sizes: dict[int, tuple[int, PyTree]] = {}
    stack: list[_Visit] = []
    depths: dict[int, int] = {}  # Where each unfinished container is on the stack.
    trail: list[int] = []  # For each of those, which of its children is being counted.

    def path(depth: int) -> KeyPath:
        keys = [v.node.keys(v.aux)[i] for v, i in zip(stack[:depth], trail, strict=False)]
        return functools.reduce(extend, keys, ())

    def enter(x: PyTree) -> None:
        nonlocal count
        if id(x) in depths:
            raise ValueError(
                f"{show(name, path(len(stack)))} refers back to {show(name, path(depths[id(x)]))}, "
                "which makes a cycle. A struct must be a tree: hold an index in place of the back "
                "reference."
            ) from None
        if id(x) in sizes:
            count += sizes[id(x)][0]
            return
        if not (is_leaf and is_leaf(x)) and (node := node_of(x)):
            children, aux = node.split(x)
            roles = (not open_static_fields and node.roles(aux)) or [FREE] * len(children)
            walked = [None if role == KEPT else c for c, role in zip(children, roles, strict=True)]
            depths[id(x)] = len(stack)
            stack.append(_Visit(x, node, aux, enumerate(walked), count))
            trail.append(0)
        count += 1

    enter(tree)
    while stack:
        # Only a class that makes up new children at each visit can get this deep.
        if len(stack) > 500 * MAX_DEPTH:
            raise too_deep(name)
        if child := next(stack[-1].children, None):
            trail[-1] = child[0]
            enter(child[1])
        else:
            done = stack.pop()
            trail.pop()
            del depths[id(done.container)]
            sizes[id(done.container)] = count - done.count_before, done.container
    return count
