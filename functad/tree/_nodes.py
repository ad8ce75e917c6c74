"""How each kind of container is taken apart and put together, one level at a time."""

import abc
import collections
import dataclasses
import functools
import itertools
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from functad.tree._leaves import slot_names

# How a child is treated: by its own type, as static whatever it is, or as bookkeeping.
FREE, KEPT, LAYOUT = range(3)


def static_field(**kwargs: Any) -> Any:
    """Declare a dataclass field that is never traced or trained.

    Takes the keywords of `dataclasses.field`. The value must be hashable to pass through `fd.jit`,
    and a gradient keeps it as it is.

    >>> import dataclasses
    >>> @dataclasses.dataclass
    ... class Layer:
    ...     w: float
    ...     rate: float = fd.static_field(default=0.5)
    >>> fd.grad(lambda p: p.w * p.rate)(Layer(2.0)).rate
    0.5
    """
    # JAX and Equinox read the first key, Flax the second.
    metadata = {**(kwargs.pop("metadata", None) or {}), "static": True, "pytree_node": False}
    return dataclasses.field(metadata=metadata, **kwargs)


LAYOUT_FIELD = {"functad_layout": True}
"""Field metadata for offsets and tags: traced, but kept in gradients and skipped by `map`."""


class Node(abc.ABC):
    """The rules for one container type. `aux` is hashable and says all but the children."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    @abc.abstractmethod
    def split(self, x: Any) -> tuple[Sequence[Any], Hashable]:
        """The children and `aux`."""

    @abc.abstractmethod
    def build(self, aux: Any, children: list[Any]) -> Any:
        """The inverse of `split`."""

    @abc.abstractmethod
    def keys(self, aux: Any) -> Sequence[Any]:
        """One path entry for each child."""

    def roles(self, aux: Any) -> Sequence[int] | None:
        """One role for each child, or `None` if all are `FREE`."""
        return None

    def align(self, aux: Any, other: Any) -> Sequence[Any] | None:
        """The children of `other` in the order of `aux`, or `None` if it is built otherwise."""
        if type(other) is not self.cls:
            return None
        children, other_aux = self.split(other)
        if aux == other_aux:
            return children
        mine, theirs = self.keys(aux), dict(zip(self.keys(other_aux), children, strict=True))
        return [theirs[key] for key in mine] if set(mine) == set(theirs) else None


class SequenceNode(Node):
    def split(self, x: Any) -> tuple[Sequence[Any], Hashable]:
        return x, len(x)

    def build(self, aux: int, children: list[Any]) -> Any:
        return children if self.cls is list else tuple.__new__(self.cls, children)

    def keys(self, aux: int) -> Sequence[Any]:
        names = getattr(self.cls, "_fields", None)
        return [GetAttrKey(n) for n in names] if names else [SequenceKey(i) for i in range(aux)]


class DictNode(Node):
    def split(self, x: Any) -> tuple[Sequence[Any], Hashable]:
        # With their types, since 1, True and an IntEnum member are equal.
        return list(x.values()), (tuple(x), tuple(map(type, x)), getattr(x, "default_factory", 0))

    def build(self, aux: Any, children: list[Any]) -> Any:
        items = zip(aux[0], children, strict=True)
        return self.cls(aux[2], items) if self.cls is collections.defaultdict else self.cls(items)

    def keys(self, aux: Any) -> Sequence[Any]:
        return [DictKey(key) for key in aux[0]]


class RecordNode(Node):
    """A dataclass or a namespace: whatever attributes the instance has."""

    def __init__(self, cls: type, kept: frozenset[str] = frozenset()) -> None:
        super().__init__(cls)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self.slots = slot_names(cls)
        self.special = {f.name: LAYOUT for f in fields if f.metadata.get("functad_layout")}
        self.special |= dict.fromkeys(kept | _static_names(fields), KEPT)
        # A cached value would stand in for the computation that the gradient must go through.
        self.ignored = {"__orig_class__"} | {
            name
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, functools.cached_property)
        }
        # `init=False` with a default leaves the value on the class.
        self.defaults = {
            f.name: f.default for f in fields if not f.init and f.default is not dataclasses.MISSING
        }

    def attributes(self, x: Any) -> dict[str, Any]:
        found = getattr(x, "__dict__", {})
        if self.slots:
            found = {name: getattr(x, name) for name in self.slots if hasattr(x, name)} | found
        if self.defaults:
            found = found | {k: v for k, v in self.defaults.items() if k not in found}
        if not self.ignored.isdisjoint(found):
            found = {k: v for k, v in found.items() if k not in self.ignored}
        return found

    def split(self, x: Any) -> tuple[Sequence[Any], tuple[str, ...]]:
        found = self.attributes(x)
        return list(found.values()), tuple(found)

    def build(self, aux: tuple[str, ...], children: list[Any]) -> Any:
        base = types.SimpleNamespace if issubclass(self.cls, types.SimpleNamespace) else object
        x = base.__new__(self.cls)  # pyright: ignore[reportArgumentType]
        if self.slots:
            for name, child in zip(aux, children, strict=True):
                object.__setattr__(x, name, child)
        else:
            x.__dict__.update(zip(aux, children, strict=True))
        return x

    def keys(self, aux: tuple[str, ...]) -> Sequence[Any]:
        return [GetAttrKey(name) for name in aux]

    def roles(self, aux: tuple[str, ...]) -> Sequence[int] | None:
        return [self.special.get(name, FREE) for name in aux] if self.special else None


class PytreeNode(Node):
    """A class registered with JAX, by its own rules. `aux` is a one-level treedef."""

    def split(self, x: Any) -> tuple[Sequence[Any], Hashable]:
        visits = itertools.count()
        return jax.tree.flatten(x, is_leaf=lambda _: next(visits) > 0)

    def build(self, aux: Any, children: list[Any]) -> Any:
        return aux.unflatten(children)

    def keys(self, aux: Any) -> Sequence[Any]:
        try:
            dummy = aux.unflatten([object()] * aux.num_leaves)
            keyed, _ = jax.tree_util.flatten_one_level_with_keys(dummy)
            return [key for key, _ in keyed]
        except Exception:  # Its constructor wants real arrays.
            return [jax.tree_util.FlattenedIndexKey(i) for i in range(aux.num_leaves)]


def _static_names(fields: Sequence[dataclasses.Field]) -> frozenset[str]:
    return frozenset(f.name for f in fields if f.metadata.get("static"))


def _registered(x: Any) -> Node:
    """JAX would call a registered dataclass's `__post_init__` again, so we rebuild it ourselves."""
    cls = type(x)
    # Those with a metaclass (Equinox, Flax NNX) keep state of their own, and rebuild without init.
    if dataclasses.is_dataclass(cls) and type(cls) in (type, abc.ABCMeta):
        keyed = list(jax.tree_util.flatten_one_level_with_keys(x)[0])
        if all(isinstance(k, GetAttrKey) and getattr(x, k.name, k) is v for k, v in keyed):
            declared = frozenset(f.name for f in dataclasses.fields(cls))
            return RecordNode(cls, declared - {k.name for k, _ in keyed})
    return PytreeNode(cls)


NODES: dict[type, Node] = {cls: SequenceNode(cls) for cls in (list, tuple)}
NODES |= {cls: DictNode(cls) for cls in (dict, collections.OrderedDict, collections.defaultdict)}


def node_of(x: Any) -> Node | None:
    """The rules for `x`, or `None` for a leaf."""
    cls = type(x)
    if node := NODES.get(cls):
        return node
    if hasattr(cls, "functad_node"):
        node = cls.functad_node(cls)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        node = SequenceNode(cls)
    elif x is not None and jax.tree_util.is_tree_node(cls):
        node = _registered(x)
    elif dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace):
        node = RecordNode(cls)
    else:
        return None
    return NODES.setdefault(cls, node)
