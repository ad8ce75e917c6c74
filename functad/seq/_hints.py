"""Read type annotations, which settle what the data leaves open when it is packed.

A list that is empty in every item has no element to look at, and a batch may lack one case of a
union. With the annotation, such a batch gets the same columns as any other, and so the same
compiled program. `None` stands for no annotation throughout.
"""

import collections.abc
import contextlib
import functools
import sys
import types
import typing

from jax.tree_util import GetAttrKey, SequenceKey

Hint = object
"""A class, or one of `typing`'s forms, such as `list[int]` or `int | None`."""

_LIST_LIKE = (collections.abc.Sequence, collections.abc.MutableSequence, collections.abc.Iterable)


@functools.cache
def field_hints(cls: type) -> dict[str, Hint]:
    """Resolved field by field, so that a name that is not defined loses only its own field."""
    hints = {}
    for base in reversed(cls.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        with contextlib.suppress(NameError):
            for name, hint in getattr(base, "__annotations__", {}).items():
                holder = types.SimpleNamespace(__annotations__={name: hint})
                with contextlib.suppress(NameError, TypeError, AttributeError, SyntaxError):
                    hints |= typing.get_type_hints(holder, scope, {base.__name__: base})
    return hints


def options(hint: Hint) -> list[Hint]:
    """The members of a union, or the hint alone."""
    # What a `type` statement makes. Python 3.11 has no such class, and `typing_extensions` its own.
    if type(hint).__name__ == "TypeAliasType":
        return options(hint.__value__)  # type: ignore
    if isinstance(hint, typing.NewType):
        return options(hint.__supertype__)
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for arg in typing.get_args(hint) for option in options(arg)]
    if origin is typing.Literal:
        return list(dict.fromkeys(map(type, typing.get_args(hint))))
    return [] if hint is None or hint is typing.Any or hint is object else [hint]


def class_of(hint: Hint) -> type | None:
    cls = typing.get_origin(hint) or hint
    if cls in _LIST_LIKE:
        return list
    return cls if isinstance(cls, type) else None


def element_hint(hint: Hint) -> Hint:
    """The element type of `list[X]` or `tuple[X, ...]`."""
    args = typing.get_args(hint)
    return args[0] if len(args) == 1 or args[1:] == (...,) else None


def is_variable_tuple(hint: Hint) -> bool:
    """Whether a tuple with this annotation may have any length."""
    return class_of(hint) is list or typing.get_args(hint)[1:] == (...,)


def child_hint(
    cls: type,
    hint: Hint,
    key: object,
    fields: collections.abc.Callable[[type], dict[str, Hint]] = field_hints,
) -> Hint:
    """The annotation of the child of a `cls` at the path entry `key`."""
    args = typing.get_args(hint)
    if isinstance(key, GetAttrKey):
        return fields(cls).get(key.name)  # type: ignore
    if cls is tuple and isinstance(key, SequenceKey):
        return args[key.idx] if key.idx < len(args) else None  # type: ignore
    return args[1] if issubclass(cls, dict) and len(args) == 2 else None


def is_record(cls: type) -> bool:
    """Whether this is a dataclass or a named tuple."""
    return hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields")
