"""Selectors: run the user's function on a stand-in struct, and see which parts come back."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from functad.tree._flatten import Treedef, Wrapped, flatten, refuse_cycle
from functad.tree._leaves import describe, is_traced
from functad.tree._nodes import node_of

T = TypeVar("T")
Selector = Callable[[Any], Any]

_ADVICE = "A selector only picks fields, items or a tuple of them: lambda p: (p.table, p.head)."


def _stand_in(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), x.dtype if hasattr(x, "dtype") else type(x))


def _run(selector: Selector, tree: Any, name: str) -> Any:
    if not callable(selector):
        raise TypeError(f"{name} must be a function, but is {describe(selector)}. {_ADVICE}")
    try:
        return selector(tree)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{name} failed with {error!r}. {_ADVICE}") from error


def select(selector: Selector, leaves: list[Any], treedef: Treedef, name: str) -> list[bool]:
    """For each leaf of a flattened struct, whether it is in a part that the selector picks."""
    stand_ins = [_stand_in(x) for x in leaves]
    picked = {id(x) for x in flatten(_run(selector, treedef.unflatten(stand_ins), name))[0]}
    if not picked <= set(map(id, stand_ins)):
        raise ValueError(f"{name} returned a value that is no part of the struct. {_ADVICE}")
    return [id(x) in picked for x in stand_ins]


def replace(tree: T, selector: Selector, value: Any) -> T:
    """Return a copy with the selected part replaced. For a tuple of parts, give a tuple of values.

    >>> fd.tree.replace({"w": [1.0, 2.0], "n": 3}, lambda p: (p["w"][1], p["n"]), (5.0, 4))
    {'w': [1.0, 5.0], 'n': 4}
    """
    refuse_cycle(tree, "struct")
    # Equal static leaves are one object, so they need stand-ins only if one of them is wanted.
    for mark_statics in (False, True):
        places: dict[int, tuple[tuple[int, ...], Any]] = {}
        picked = _run(selector, _mark(tree, (), places, mark_statics), "The selector")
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
    if any(place[:i] in changes for place in changes for i in range(len(place))):
        raise ValueError("The selector picks a part and something inside it. Pick only one.")
    return _rebuild(tree, (), changes)


class _Static:
    def __eq__(self, other: object = None) -> bool:
        raise TypeError("a selector that picks a static leaf cannot also test one")

    __bool__ = __eq__


def _mark(x: Any, place: tuple[int, ...], places: dict, mark_statics: bool) -> Any:
    # A wrapper has no parts to name, and all empty tuples are one object.
    end = isinstance(x, Wrapped) or (type(x) is tuple and not x)
    if not end and (node := node_of(x)):
        children, aux = node.split(x)
        marked = [_mark(c, (*place, i), places, mark_statics) for i, c in enumerate(children)]
        x = node.build(aux, marked)
    elif is_traced(x):
        x = _stand_in(x)
    elif mark_statics:
        x = _Static()
    else:
        return x
    places[id(x)] = place, x
    return x


def _rebuild(x: Any, place: tuple[int, ...], changes: dict) -> Any:
    if place in changes:
        return changes[place]
    if (node := node_of(x)) is None:
        return x
    children, aux = node.split(x)
    return node.build(aux, [_rebuild(c, (*place, i), changes) for i, c in enumerate(children)])
