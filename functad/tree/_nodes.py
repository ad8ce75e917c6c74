"""How each kind of container is taken apart and put together, one level at a time.

A `Node` holds the rules for one container type. It splits a container into its children and `aux`,
which is JAX's word for everything else: the length of a list, the keys of a dict, the names of a
dataclass's fields. `node_of` finds the rules for a value, and keeps them for its type.
"""

import abc
import collections
import dataclasses
import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

from functad.tree import _peers
from functad.tree._fingerprint import Fingerprint, is_immutable
from functad.tree._leaves import PyTree, slot_names

Key: TypeAlias = Hashable
"""One entry of a path, such as `GetAttrKey("w")`, or `None` for a child that paths leave out."""

# The role of a child says how the walk over a struct treats it.
FREE = 0  # Its own type decides.
KEPT = 1  # It is in a static field: static whatever it is, and kept in a gradient.
LAYOUT = 2  # It is bookkeeping: see `LAYOUT_FIELD`.
HYPERPARAMETER = 3  # As `FREE`, but a Python float is static.

LAYOUT_FIELD = {"functad_layout": True}
"""Field metadata for offsets and tags: traced, but kept in gradients and skipped by `map`."""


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


def extend(path: KeyPath, key: Key) -> KeyPath:
    """The path of a child, given its parent's path and its key."""
    return path if key is None else (*path, key)


class Node(abc.ABC):
    """The rules for one container type.

    Attributes:
        cls: The type.
        mutable: Whether it is an NNX variable or module. Such an object is the same thing wherever
            a struct holds it, and a change that a function makes to it must reach the caller.
        trains: Whether the floats inside are parameters, or `None` to let the parent decide.
        simple: Whether `roles` and `statics` always give `None`, so that a walk need not ask.
        holds_flat: Whether `flattened` may spare a walk the inside of the container.
    """

    simple = False
    holds_flat = False

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.mutable = _peers.is_mutable(cls)
        self.trains = _peers.trains(cls)
        self.class_attributes = _class_attributes(cls)

    @abc.abstractmethod
    def split(self, x: PyTree) -> tuple[Sequence[PyTree], Hashable]:
        """The children and `aux`."""

    @abc.abstractmethod
    def build(self, aux: Any, children: list[PyTree]) -> PyTree:
        """The inverse of `split`."""

    @abc.abstractmethod
    def keys(self, aux: Any) -> Sequence[Any]:
        """One path entry for each child."""

    def roles(self, aux: Any) -> Sequence[int] | None:
        """One role for each child, or `None` if all are `FREE`."""
        return None

    def statics(self, aux: Any) -> object:
        """What a function can read from the container besides its children, or `None`.

        Comparing `aux` with `==` cannot tell 1 from True, or see that an object in it has changed.
        So the walk also takes a fingerprint of these values.
        """
        if not self.class_attributes:
            return None
        return {name: getattr(self.cls, name, None) for name in self.class_attributes}

    def flattened(self, x: PyTree) -> tuple[Sequence[Any], Any] | None:
        """The leaves and `Treedef` of the only child, if the container holds it in that form."""
        return None

    def align(self, aux: Hashable, other: PyTree) -> Sequence[PyTree] | None:
        """The children of `other` in the order of `aux`, or `None` if it is built otherwise."""
        if type(other) is not self.cls:
            return None
        children, other_aux = self.split(other)
        if aux == other_aux:
            return children
        keys = self.keys(aux)
        by_key = dict(zip(self.keys(other_aux), children, strict=True))
        return [by_key[key] for key in keys] if set(keys) == set(by_key) else None


def _class_attributes(cls: type) -> tuple[str, ...]:
    """The public settings that the user's class holds for all its instances, as in a `ClassVar`."""
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    return tuple(
        name
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "functad", "flax", "equinox")
        for name, value in vars(base).items()
        if not (name.startswith("_") or name in fields or hasattr(type(value), "__get__"))
    )


class SequenceNode(Node):
    """A list, a tuple or a named tuple. `aux` is its length."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.simple = not self.class_attributes

    def split(self, x: Sequence[PyTree]) -> tuple[Sequence[PyTree], int]:
        return x, len(x)

    def build(self, aux: int, children: list[PyTree]) -> Sequence[PyTree]:
        return children if self.cls is list else tuple.__new__(self.cls, children)

    def keys(self, aux: int) -> Sequence[Key]:
        names = getattr(self.cls, "_fields", None)
        return [GetAttrKey(n) for n in names] if names else [SequenceKey(i) for i in range(aux)]


_SIMPLE_KEYS = frozenset({str, int})


class DictNode(Node):
    """A dict, in its own order. `aux` is its keys, and a `defaultdict`'s factory."""

    def split(self, x: dict) -> tuple[Sequence[PyTree], tuple]:
        factory = 0 if type(x) is dict else getattr(x, "default_factory", 0)
        return [*x.values()], (tuple(x), factory)

    def build(self, aux: Any, children: list[PyTree]) -> PyTree:
        keys, factory = aux
        items = zip(keys, children, strict=True)
        return self.cls(factory, items) if self.cls is collections.defaultdict else self.cls(items)

    def keys(self, aux: tuple) -> Sequence[Key]:
        return [DictKey(key) for key in aux[0]]

    def statics(self, aux: tuple) -> object:
        # 1, True and a member of an IntEnum are equal, so other keys need a fingerprint.
        return None if _SIMPLE_KEYS.issuperset(map(type, aux[0])) else aux[0]


class RecordNode(Node):
    """A dataclass or a namespace. `aux` is the names of the attributes that the instance has."""

    def __init__(self, cls: type, kept: frozenset[str] = frozenset()) -> None:
        super().__init__(cls)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self.slots = slot_names(cls)
        self.special = {f.name: LAYOUT for f in fields if f.metadata.get("functad_layout")}
        self.special |= dict.fromkeys(kept | _static_names(fields), KEPT)
        self.simple = not self.special and not self.class_attributes
        self._roles: dict[tuple[str, ...], list[int]] = {}
        # A cached value would stand in for the computation that the gradient must go through.
        self.ignored = {"__orig_class__"} | {
            name
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, functools.cached_property)
        }
        # A field with `init=False` and a default is stored on the class, not on the instance.
        self.defaults = {
            f.name: f.default for f in fields if not f.init and f.default is not dataclasses.MISSING
        }

    def attributes(self, x: object) -> dict[str, PyTree]:
        """The children, by name."""
        found = getattr(x, "__dict__", {})
        if self.slots:
            found = {name: getattr(x, name) for name in self.slots if hasattr(x, name)} | found
        if self.defaults:
            found = found | {k: v for k, v in self.defaults.items() if k not in found}
        if not self.ignored.isdisjoint(found):
            found = {k: v for k, v in found.items() if k not in self.ignored}
        return found

    def split(self, x: object) -> tuple[Sequence[PyTree], tuple[str, ...]]:
        found = self.attributes(x)
        return list(found.values()), tuple(found)

    def build(self, aux: tuple[str, ...], children: list[PyTree]) -> PyTree:
        # `__init__` is not called: `__post_init__` would apply its changes a second time.
        base = types.SimpleNamespace if issubclass(self.cls, types.SimpleNamespace) else object
        x = base.__new__(self.cls)  # pyright: ignore[reportArgumentType]
        if self.slots:
            for name, child in zip(aux, children, strict=True):
                object.__setattr__(x, name, child)
        else:
            x.__dict__.update(zip(aux, children, strict=True))
        return x

    def keys(self, aux: tuple[str, ...]) -> Sequence[Key]:
        return [GetAttrKey(name) for name in aux]

    def roles(self, aux: tuple[str, ...]) -> Sequence[int] | None:
        if self.special and aux not in self._roles:
            self._roles[aux] = [self.special.get(name, FREE) for name in aux]
        return self._roles.get(aux)


_LEAF = jax.tree.structure(0)
_MOST_KNOWN = 1024


class PytreeNode(Node):
    """A class registered with JAX, by its own rules. `aux` is JAX's treedef of this one level."""

    def __init__(self, cls: type, roles: Sequence[int] | None = None) -> None:
        super().__init__(cls)
        self._roles = roles
        # A model's layers hold the same sizes and strides at every call. If those cannot change,
        # `aux` and its fingerprint are made once. The key is the ids of the values, which `aux`
        # keeps in use; the values themselves would take 1 for True.
        self._known: dict[tuple[int, ...], Hashable] = {}
        self._fingerprints: dict[int, tuple[Hashable, Fingerprint]] = {}

    def split(self, x: PyTree) -> tuple[Sequence[PyTree], Hashable]:
        children, own = jax.tree_util.flatten_one_level(x)
        children = list(children)
        # NNX makes new tuples at each call, which would only fill the table.
        reusable = type(own) is tuple and not self.mutable
        key = (len(children), *map(id, own)) if reusable else None  # type: ignore
        if (known := self._known.get(key)) is not None:  # type: ignore
            return children, known
        aux = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry, (self.cls, own), [_LEAF] * len(children)
        )
        if key and is_immutable(own):  # type: ignore
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
                self._fingerprints.clear()
            self._fingerprints[id(aux)] = aux, Fingerprint(own)  # type: ignore
            self._known[key] = aux
        return children, aux

    def build(self, aux: Any, children: list[PyTree]) -> PyTree:
        return aux.unflatten(children)

    def keys(self, aux: Any) -> Sequence[Key]:
        try:
            dummy = aux.unflatten([object()] * aux.num_leaves)
            keyed, _ = jax.tree_util.flatten_one_level_with_keys(dummy)
            return [key for key, _ in keyed]
        except Exception:  # Its constructor wants real arrays.
            return [jax.tree_util.FlattenedIndexKey(i) for i in range(aux.num_leaves)]

    def roles(self, aux: Any) -> Sequence[int] | None:
        return self._roles

    def statics(self, aux: Any) -> object:
        known = self._fingerprints.get(id(aux))
        own = known[1] if known else aux.node_data()[1]
        return (own, super().statics(aux)) if self.class_attributes else own


def _static_names(fields: Iterable[dataclasses.Field]) -> frozenset[str]:
    return frozenset(f.name for f in fields if f.metadata.get("static"))


def _registered(x: PyTree) -> Node:
    """The rules for an instance of a class that is registered with JAX."""
    cls = type(x)
    if not dataclasses.is_dataclass(cls):
        return PytreeNode(cls)
    keyed = list(jax.tree_util.flatten_one_level_with_keys(x)[0])
    if not all(isinstance(k, GetAttrKey) for k, _ in keyed):
        return PytreeNode(cls)
    names = [key.name for key, _ in keyed]
    # JAX would call `__post_init__` again, so we rebuild a plain dataclass ourselves. One with a
    # metaclass (Equinox, Flax NNX) keeps state of its own, and already rebuilds without init.
    if type(cls) in (type, abc.ABCMeta) and all(getattr(x, k.name, k) is v for k, v in keyed):
        return RecordNode(cls, frozenset(f.name for f in dataclasses.fields(cls)) - set(names))
    if floats := _peers.hyperparameter_fields(cls) & set(names):
        return PytreeNode(cls, [HYPERPARAMETER if name in floats else FREE for name in names])
    return PytreeNode(cls)


NODES: dict[type, Node] = {cls: SequenceNode(cls) for cls in (list, tuple)}
NODES |= {cls: DictNode(cls) for cls in (dict, collections.OrderedDict, collections.defaultdict)}


def node_of(x: object) -> Node | None:
    """The rules for `x`, or `None` for a leaf."""
    cls = type(x)
    if node := NODES.get(cls):
        return node
    if hasattr(cls, "functad_node"):
        node = cls.functad_node(cls)  # type: ignore
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        node = SequenceNode(cls)
    elif x is not None and jax.tree_util.is_tree_node(cls):
        node = _registered(x)
    elif dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace):
        node = RecordNode(cls)
    else:
        return None
    return NODES.setdefault(cls, node)
