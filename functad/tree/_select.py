"""Selectors: functions such as `lambda p: p.table`, which name parts of a struct.

A selector is run on a copy of the struct in which every part is a new, distinct object, a
*token*. The identities of the objects that it returns then say which parts it picked, even where
the real struct holds one array in two places.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from functad.tree._flatten import flatten
from functad.tree._leaves import PyTree, describe, is_traced
from functad.tree._nodes import Node
from functad.tree._treedef import SHARED, TRACED, Entry, Treedef
from functad.tree._wrap import Wrapped

T = TypeVar("T")
Selector = Callable[[PyTree], PyTree]

_ADVICE = "A selector only picks fields, items or a tuple of them: lambda p: (p.table, p.head)."


def _token(x: ArrayLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), getattr(x, "dtype", type(x)))


class _StaticStandIn:
    """Stands in for a static leaf. Its value is not there, so a test on it must fail loudly."""

    def __eq__(self, other: object = None) -> bool:
        raise TypeError("a selector that picks a static leaf cannot also test one")

    __bool__ = __eq__


def _run(selector: Selector, tree: PyTree, name: str) -> PyTree:
    if not callable(selector):
        raise TypeError(f"{name} must be a function, but is {describe(selector)}. {_ADVICE}")
    try:
        return selector(tree)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{name} failed with {error!r}. {_ADVICE}") from error


def select(
    selector: Selector, leaves: list[Any], treedef: Treedef, name: str, *, trainable: bool = False
) -> list[bool]:
    """For each leaf of a flattened struct, whether it is in a part that the selector picks.

    With `trainable`, picking an NNX module picks only its `nnx.Param`s. Any other variable must be
    picked by itself.
    """
    tokens = [_token(x) for x in leaves]
    picked, parts = flatten(_run(selector, treedef.unflatten(tokens), name), share=False)
    if not set(map(id, picked)) <= set(map(id, tokens)):
        raise ValueError(f"{name} returned a value that is no part of the struct. {_ADVICE}")
    ids = {id(x) for x, ok in zip(picked, parts.trainable, strict=True) if ok or not trainable}
    return [id(x) in ids for x in tokens]


def replace(tree: T, selector: Selector, value: PyTree) -> T:
    """Return a copy with the selected part replaced. For a tuple of parts, give a tuple of values.

    >>> fd.tree.replace({"w": [1.0, 2.0], "n": 3}, lambda p: (p["w"][1], p["n"]), (5.0, 4))
    {'w': [1.0, 5.0], 'n': 4}
    """
    leaves, treedef = flatten(tree, _has_no_parts, use_roles=False)
    # Static leaves get tokens only if one is picked, so that a selector can otherwise test them.
    for mark_statics in (False, True):
        marked, places = _tokens(treedef, leaves, mark_statics)
        picked = _run(selector, marked, "The selector")
        many = id(picked) not in places and isinstance(picked, tuple | list)
        parts = picked if many else [picked]
        if all(id(part) in places for part in parts):
            break
    else:
        raise ValueError(f"The selector returned a value that is no part of the struct. {_ADVICE}")
    values = value if many else [value]
    if not isinstance(values, tuple | list) or len(values) != len(parts):
        raise ValueError(
            f"The selector picks {len(parts)} parts, but the value is {describe(value)}. "
            "Give a tuple with one value a part."
        )
    changes = {places[id(part)][0]: new for part, new in zip(parts, values, strict=True)}
    _refuse_nested(treedef.entries, changes)
    return _rebuild(treedef, leaves, lambda place, x: changes.get(place, x))


def _has_no_parts(x: PyTree) -> bool:
    # A wrapper has no parts to name. All empty tuples are one object, so each needs a token.
    return isinstance(x, Wrapped) or (type(x) is tuple and not x)


def _tokens(
    treedef: Treedef, leaves: Sequence[Any], mark_statics: bool
) -> tuple[PyTree, dict[int, tuple[int, PyTree]]]:
    """The struct of tokens, and for the id of each token, its place and itself."""
    places: dict[int, tuple[int, PyTree]] = {}

    def mark(place: int, part: PyTree) -> PyTree:
        if is_traced(part):
            part = _token(part)
        elif not isinstance(treedef.entries[place][0], Node):
            if not mark_statics:
                return part
            part = _StaticStandIn()
        places[id(part)] = place, part
        return part

    return _rebuild(treedef, leaves, mark), places


def _rebuild(
    treedef: Treedef, leaves: Sequence[Any], swap: Callable[[int, PyTree], PyTree]
) -> PyTree:
    """As `unflatten`, with `swap(place, part)` for each part. A place is the index of an entry."""
    next_leaf = iter(leaves).__next__
    finished: list[PyTree] = []
    objects: list[PyTree] = []
    for place, entry in enumerate(treedef.entries):
        if entry[0] is SHARED:
            part = objects[entry[2]]
        elif isinstance(entry[0], Node):
            node, aux, count = entry
            children = [finished.pop() for _ in range(count)][::-1]
            part = swap(place, node.build(aux, children))
            if node.mutable:
                objects.append(part)
        else:
            part = swap(place, next_leaf() if entry is TRACED else entry[2])
        finished.append(part)
    return finished[0]


def _refuse_nested(entries: Sequence[Entry], changes: dict[int, PyTree]) -> None:
    changed: list[bool] = []  # For each finished part, whether it or anything in it is changed.
    for place, entry in enumerate(entries):
        count = entry[2] if isinstance(entry[0], Node) else 0
        inside = any([changed.pop() for _ in range(count)])
        if inside and place in changes:
            raise ValueError("The selector picks a part and something inside it. Pick only one.")
        changed.append(inside or place in changes)
