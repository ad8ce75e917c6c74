"""Read from a class's annotations which of its fields hold children, and replace those.

A class is *recursive* if its annotations lead back to it. A *child* is a dataclass or a named tuple
in a place whose annotation leads back: alone, in a union, or in a list, a tuple or a dict. So in
`Add(left: Add | Leaf)` a `Leaf` is a child too. This depends on the class alone, and not on the
tree that holds it, so a tree has the same nodes whether it is plain or packed.
"""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator

from functad.seq._hints import Hint, class_of, element_hint, field_hints, is_record, options
from functad.seq._values import Opaque, OpaqueList
from functad.tree import LAYOUT_FIELD, PyTree

Change = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Link(Opaque):
    """Stands for a child, which comes `ahead` places after its parent in a list of nodes."""

    ahead: int = dataclasses.field(metadata=LAYOUT_FIELD)

    def _advice(self) -> str:
        return (
            "This is a child in a packed tree, and recursion cannot follow it, since the depth is "
            "not known while tracing. Use seq.fold on the root."
        )


def _unions(hint: Hint) -> Iterator[list[type]]:
    """The record classes of each place in an annotation: itself, and the elements of containers."""
    records = []
    for option in options(hint):
        cls = class_of(option)
        if cls and is_record(cls):
            records.append(cls)
        elif cls and issubclass(cls, list | tuple | dict):
            for arg in typing.get_args(option):
                yield from _unions(arg)
    yield records


def _closure(start: Iterable[type], more: Callable[[type], Iterable[type]]) -> frozenset[type]:
    found = list(dict.fromkeys(start))
    for cls in found:  # It grows as the loop runs.
        found += [other for other in dict.fromkeys(more(cls)) if other not in found]
    return frozenset(found)


def _named_by(cls: type) -> list[type]:
    return [c for hint in field_hints(cls).values() for union in _unions(hint) for c in union]


@functools.cache
def _reached_from(cls: type) -> frozenset[type]:
    return _closure(_named_by(cls), _named_by)


def _leads_back(union: list[type], cls: type) -> bool:
    """Whether these classes lead to `cls`, or to a recursive class from which it inherits."""
    targets = {base for base in cls.__mro__ if is_record(base) and base in _reached_from(base)}
    return any(targets & _reached_from(member) for member in union)


@functools.cache
def _child_classes(cls: type) -> list[type]:
    unions = [union for hint in field_hints(cls).values() for union in _unions(hint)]
    return [member for union in unions if _leads_back(union, cls) for member in union]


def is_recursive(cls: type) -> bool:
    return is_record(cls) and bool(_child_classes(cls))


def node_classes(roots: Iterable[type]) -> frozenset[type]:
    """The classes that the annotations allow in trees with these roots."""
    return _closure(roots, _child_classes)


def rewritten(hint: Hint, change: Callable[[list[type]], Hint]) -> Hint:
    """The annotation with `change(classes)` for the records of each union, unless that is None."""
    *_, records = _unions(hint)
    new = change(records) if records else None
    members = [] if new is None else [new]
    for option in options(hint):
        cls = class_of(option)
        args = typing.get_args(option)
        if cls in records:
            members += [option] if new is None else []
        elif cls and args and issubclass(cls, list | tuple | dict):
            origin: typing.Any = typing.get_origin(option)
            members.append(origin[tuple(rewritten(arg, change) for arg in args)])
        else:
            members.append(option)
    return hint if hint is ... or not members else typing.Union[tuple(members)]  # type: ignore # noqa: UP007


@functools.cache
def linked_hints(cls: type) -> dict[str, Hint]:
    """The annotations of a class's fields once each child is a `Link`."""
    if not is_recursive(cls):
        return field_hints(cls)

    def link(union: list[type]) -> Hint:
        return Link if _leads_back(union, cls) else None

    return {name: rewritten(hint, link) for name, hint in field_hints(cls).items()}


def _has_link(hint: Hint) -> bool:
    return any(Link in union for union in _unions(hint))


def _replacer(hint: Hint) -> Callable[[PyTree, Change], PyTree]:
    """The function that changes the children in a value with this annotation, which has links."""
    is_child = Link in options(hint)
    inside = next(
        (option for option in options(hint) if option is not Link and _has_link(option)), None
    )
    args = typing.get_args(inside)
    by_position = class_of(inside) is tuple and ... not in args
    parts = [_replacer(arg) for arg in (args if by_position else ())]
    each = _replacer(element_hint(inside) or args[-1]) if args else None

    def replace(value: PyTree, change: Change) -> PyTree:
        if is_record(type(value)):
            return change(value) if is_child else value
        if each is None:
            return value
        if isinstance(value, dict):
            return {key: each(x, change) for key, x in value.items()}
        if not isinstance(value, list | tuple | OpaqueList):
            return value
        if by_position and len(parts) == len(value):  # type: ignore
            changed = [part(x, change) for part, x in zip(parts, value, strict=True)]  # type: ignore
        else:
            changed = [each(x, change) for x in value]  # type: ignore
        return tuple(changed) if isinstance(value, tuple) else changed

    return replace


@functools.cache
def _replacers(cls: type) -> dict[str, Callable[[PyTree, Change], PyTree]]:
    return {name: _replacer(hint) for name, hint in linked_hints(cls).items() if _has_link(hint)}


def map_children(node: PyTree, change: Change) -> PyTree:
    """A copy of the node with `change(child)` for each child. No `__init__` runs."""
    replacers = _replacers(type(node))
    if not replacers:
        return node
    fields = {name: replace(getattr(node, name), change) for name, replace in replacers.items()}
    if isinstance(node, tuple):
        return node._replace(**fields)  # type: ignore
    node = copy.copy(node)
    for name, value in fields.items():
        object.__setattr__(node, name, value)
    return node
