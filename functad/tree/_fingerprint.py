"""A record of all that a function could read from some static values, taken at one moment.

Python's `==` cannot decide whether a compiled program may be used again. It takes 1 for True and
0.0 for -0.0, and it takes an object for itself whatever has happened to its attributes. A
*fingerprint* is a flat list of the types and contents of the values, of everything that their
attributes hold, and of their classes' attributes. If two fingerprints are equal, then nothing that
can be reached from the values has changed.

Three kinds of thing are not looked into, and count as the same while they are equal:

- Functions and modules. What they hold is a constant of the program, as a global is in JAX.
- Hashable objects of the standard library, JAX and a few others, such as a path, a logger or a
  mesh. Their attributes are caches and handles, which change while their meaning does not.
- Arrays, except for small NumPy arrays. Reading them on each call would cost too much.
"""

import collections
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from functad.tree._leaves import slot_names

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "ml_dtypes", "equinox", "functad"}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_OPENED = (*_SEQUENCES, types.MappingProxyType, functools.partial, types.MethodType, type)
_NUMBERS = (float, complex, np.generic)
_LARGEST_ARRAY_READ = 1 << 16  # In bytes.
_MANY_GROUPS = 10_000

# The types for which a value's type and `==` say everything. `is_opaque` adds those that it meets.
_OPAQUE: set[type] = {int, bool, str, bytes, type(None), types.FunctionType}


def is_library(cls: type) -> bool:
    """Whether this class is from one of the libraries whose hashable objects do not change."""
    return str(cls.__module__).partition(".")[0] in _LIBRARIES


def is_opaque(cls: type) -> bool:
    """Whether values of this type need no fingerprint, because `==` is enough."""
    if cls in _OPAQUE:
        return True
    if issubclass(cls, _NUMBERS) and not issubclass(cls, enum.Enum):
        return False
    closed = is_library(cls) and cls.__hash__ is not None and not issubclass(cls, _OPENED)
    # The type of `jnp.float32`, and the table of attributes that every NNX module holds. Opening
    # them would be right too, but slow.
    common = cls is type(jnp.float32) or cls.__module__ == "flax.typing"
    if (closed and not _is_array(cls)) or common or issubclass(cls, enum.Enum | types.ModuleType):
        _OPAQUE.add(cls)
    return cls in _OPAQUE


def _is_array(cls: type) -> bool:
    return hasattr(cls, "__array__")


class _Same:
    """Equal only for the same object, which it keeps alive. An array's own `==` is elementwise."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _equal(a: Sequence[object], b: Sequence[object]) -> bool:
    try:
        return a == b
    except (TypeError, ValueError):  # An object's own `__eq__` could not decide.
        return False


class _Parts(NamedTuple):
    """One level of a value: what to compare directly, and what to look into, with its names."""

    head: object
    keys: tuple = ()
    values: tuple = ()


def _parts(x: Any) -> _Parts:
    """Take one level of `x` apart."""
    cls = type(x)
    if isinstance(x, np.generic):
        return _Parts((x.dtype, x.tobytes()))
    if isinstance(x, float | complex):
        return _Parts(repr(x))  # It tells 0.0 from -0.0, and is equal for two NaNs.
    if isinstance(x, np.ndarray) and x.nbytes <= _LARGEST_ARRAY_READ:
        return _Parts((x.dtype, x.shape, x.tobytes()))
    if _is_array(cls):
        return _Parts(_Same(x))
    if isinstance(x, types.MethodType):
        return _Parts(None, (".__func__", ".__self__"), (x.__func__, x.__self__))

    keys: tuple = ()
    values: tuple = ()
    head = None
    if isinstance(x, dict | types.MappingProxyType):
        keys = tuple(x)
        values = tuple(x.values())
    elif isinstance(x, _SEQUENCES):
        values = tuple(x)
    elif isinstance(x, functools.partial):
        keys = (".func", ".args", ".keywords")
        values = (x.func, x.args, x.keywords)
    elif cls.__hash__ is not None:
        head = x  # It may have state that is no attribute, or be compared with `is`.
    attributes = _attributes(x)
    return _Parts(head, (*keys, *attributes), (*values, *attributes.values()))


def _attributes(x: object) -> dict[str, object]:
    """The attributes of an object and of its classes, without running any property."""
    found: dict[str, object] = {}
    cls = x if isinstance(x, type) else type(x)
    for base in reversed(cls.__mro__):
        if not is_library(base):
            # Python adds some of the names in double underscores later, when they are first used.
            # A cached property has no value until the instance has one. An enum's `_names_` are
            # its own tables of its members, which never change and are slow to read.
            found |= {
                name: value
                for name, value in vars(base).items()
                if (name[:2] != "__" or name == "__call__")
                and type(value) is not functools.cached_property
                and not (isinstance(base, enum.EnumType) and name[0] == name[-1] == "_")
            }
    if isinstance(x, type):
        return found
    own = getattr(x, "__dict__", {})
    if dataclasses.is_dataclass(cls) and cls.__eq__ is not object.__eq__:
        # Equal instances differ in private records that are no fields, such as a Flax module's id.
        own = {k: v for k, v in own.items() if k[:1] != "_" or k in cls.__dataclass_fields__}
    return found | {k: getattr(x, k) for k in slot_names(cls) if hasattr(x, k)} | own


class Fingerprint:
    """The state of `values` now."""

    __slots__ = ("_record",)

    def __init__(self, values: Iterable[object]) -> None:
        record: list[object] = []
        # The place in the record of each object that was opened, so that a cycle ends. The object
        # is kept, so that no other can take its id.
        opened: dict[int, tuple[int, object]] = {}
        groups = [tuple(values)]
        for group in groups:  # It grows as the loop runs.
            kinds = tuple(map(type, group))
            record.append(kinds)
            if _OPAQUE.issuperset(kinds):  # A quick way to what the loop below would record.
                record += group
                continue
            for x in group:
                cls = type(x)
                if cls in _OPAQUE:
                    record.append(x)
                elif cls is tuple and len(groups) < _MANY_GROUPS:
                    # Whether two equal tuples are one object is an accident, so it is not noted.
                    groups.append(x)  # type: ignore
                elif cls is float:
                    record.append(repr(x))
                elif id(x) in opened:
                    record.append(opened[id(x)][0])
                elif is_opaque(cls):
                    record.append(x)
                else:
                    head, keys, parts = _parts(x)
                    record.append(head)
                    if parts:
                        opened[id(x)] = len(record), x
                    groups += keys, parts
        self._record = record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and _equal(self._record, other._record)

    def __hash__(self) -> int:
        return len(self._record)  # Some of the contents cannot be hashed.


def is_immutable(values: tuple, depth: int = 4) -> bool:
    """Whether the fingerprint of these values can never change."""
    return all(
        depth > 0 and is_immutable(x, depth - 1)
        if type(x) is tuple
        else type(x) is float or is_opaque(type(x))
        for x in values
    )


class Fact(NamedTuple):
    """The type and the directly compared part of one value that a fingerprint covers."""

    cls: type
    head: object

    def matches(self, other: "Fact") -> bool:
        return _equal(self, other)


def facts(value: object) -> dict[str, Fact]:
    """What a fingerprint of `value` covers, by path. It is slower, but can say what changed."""
    found: dict[str, Fact] = {}
    opened: dict[int, object] = {}
    pending = collections.deque([("", value)])
    while pending:
        path, x = pending.popleft()
        head, keys, parts = _Parts(x) if is_opaque(type(x)) else _parts(x)
        found[path] = Fact(type(x), head)
        if parts and id(x) not in opened:
            opened[id(x)] = x
            pending += zip(_paths(path, x, keys, len(parts)), parts, strict=True)
    return found


def _paths(path: str, x: object, keys: Sequence[object], count: int) -> list[str]:
    """The path of each part of `x`. A container's items come first, and then its attributes."""
    if isinstance(x, dict | types.MappingProxyType):
        items = [f"{path}[{key!r}]" for key in keys[: len(x)]]
        keys = keys[len(x) :]
    else:
        items = [f"{path}[{i}]" for i in range(count - len(keys))]
    return items + [f"{path}.{str(key).lstrip('.')}" for key in keys]
