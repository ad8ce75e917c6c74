"""The pieces from which a struct is rebuilt as a true pytree that still looks like the struct.

Optax needs a pytree whose leaves are the arrays to train. A user's mask function needs the user's
own struct, with its attributes, keys and methods. Two kinds of object serve both at once:

- A *stand-in* is an instance of a subclass of a dataclass, namespace or dict. The subclass is ours,
  so we can register it with JAX and leave the user's class alone. It shows JAX the entries that we
  choose, in the order that we choose. Other entries, such as a name, ride along unseen.
- An `Untrained` takes the place of a leaf that has no gradient. JAX finds no leaf in it.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath, keystr

from functad.tree import KEPT, DictNode, Node, PyTree, RecordNode, node_of

Key = Hashable
"""One entry of a key path, such as `GetAttrKey("w")`."""


class Untrained:
    """A pytree with no leaves, where the parameters hold something that is not trained.

    It passes attributes on to `value`, which is a static leaf or the shape and dtype of an array.
    So a mask such as `lambda p: Layer(p.w.ndim > 1, p.b.ndim > 1)` still works when `b` is frozen.
    """

    __slots__ = ("functad_path", "functad_value")  # Names that no attribute of `value` has.

    def __init__(self, path: KeyPath, value: object) -> None:
        self.functad_path = path
        self.functad_value: Any = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "functad_")):
            raise AttributeError(name)
        return getattr(self.functad_value, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Untrained):
            return self.functad_value == other
        return (self.functad_path, self.functad_value) == (other.functad_path, other.functad_value)

    def __hash__(self) -> int:
        return hash(self.functad_value)

    def __bool__(self) -> bool:
        return bool(self.functad_value)

    def __len__(self) -> int:
        return len(self.functad_value)

    def __index__(self) -> int:
        return operator.index(self.functad_value)

    def __repr__(self) -> str:
        return f"<untrained params{keystr(self.functad_path)}>"


jax.tree_util.register_pytree_node(Untrained, lambda x: ((), x), lambda x, _: x)


class StandIn:
    """The first base of every stand-in class."""

    __slots__ = ()
    functad_plain: Node  # The rules for the user's class.
    functad_visible: tuple[Key, ...]  # The entries that JAX sees, in its order.

    def __init_subclass__(cls) -> None:
        """Keep the user's own `__init_subclass__`, which may fill a registry, from running."""


class _StandInNode(Node):
    """To `fd.tree`, a stand-in is built as the user's class is, and lines up with one."""

    def __init__(self, cls: type[StandIn]) -> None:
        super().__init__(cls)
        self.plain = cls.functad_plain
        self.own = copy.copy(self.plain)
        self.own.cls = cls

    def split(self, x: PyTree) -> tuple[Sequence[PyTree], Hashable]:
        return self.plain.split(x)

    def build(self, aux: Hashable, children: list[PyTree]) -> PyTree:
        if not isinstance(self.plain, DictNode):
            return self.own.build(aux, children)
        plain = self.plain.build(aux, children)
        factory = [plain.default_factory] if hasattr(plain, "default_factory") else []
        return self.cls(*factory, plain)

    def keys(self, aux: Hashable) -> Sequence[Key]:
        return self.plain.keys(aux)

    def roles(self, aux: Hashable) -> Sequence[int] | None:
        return self.plain.roles(aux)

    def align(self, aux: Hashable, other: PyTree) -> Sequence[PyTree] | None:
        parts = Container.of(other)
        if parts is None or parts.signature != (self.plain.cls, frozenset(self.keys(aux))):
            return None
        return [parts.entries[key] for key in self.keys(aux)]


@functools.cache
def _stand_in_node(plain: Node, visible: tuple[Key, ...]) -> _StandInNode:
    """Make and register the subclass that shows JAX these entries."""
    namespace = {
        "__slots__": (),
        "functad_node": _StandInNode,
        "functad_plain": plain,
        "functad_visible": visible,
    }
    cls = type(plain.cls)(plain.cls.__name__, (StandIn, plain.cls), namespace)
    node = _StandInNode(cls)

    def flatten_with_keys(x: StandIn) -> tuple[list[tuple[Key, PyTree]], Hashable]:
        children, aux = plain.split(x)
        entries = dict(zip(plain.keys(aux), children, strict=True))
        shown = [(key, entries.pop(key)) for key in visible]
        return shown, (aux, tuple(entries.items()))

    def unflatten(static: Any, children: Iterable[PyTree]) -> StandIn:
        aux, hidden = static
        entries = dict(hidden) | dict(zip(visible, children, strict=True))
        return node.build(aux, [entries[key] for key in plain.keys(aux)])

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten)
    return node


@dataclasses.dataclass(frozen=True)
class Container:
    """The outermost level of a struct, taken apart.

    Attributes:
        node: The rules for the user's class, also where this came from a stand-in.
        aux: What `node` needs, besides the entries, to put it together.
        entries: The children, by key.
        visible: For a stand-in, the keys that JAX sees. Otherwise `None`.
    """

    node: Node
    aux: Hashable
    entries: dict[Key, PyTree]
    visible: tuple[Key, ...] | None

    @classmethod
    def of(cls, x: PyTree) -> "Container | None":
        """`x` taken apart, or `None` if it is a leaf or an `Untrained`."""
        node = x.functad_plain if isinstance(x, StandIn) else node_of(x)
        if node is None or isinstance(x, Untrained):
            return None
        children, aux = node.split(x)
        entries = dict(zip(node.keys(aux), children, strict=True))
        return cls(node, aux, entries, x.functad_visible if isinstance(x, StandIn) else None)

    @property
    def signature(self) -> tuple[type, frozenset[Key]]:
        """Equal for two containers whose entries line up."""
        return self.node.cls, frozenset(self.entries)

    @property
    def is_record(self) -> bool:
        return isinstance(self.node, RecordNode)

    @property
    def is_dict(self) -> bool:
        return isinstance(self.node, DictNode)

    @property
    def static_fields(self) -> set[Key]:
        roles = self.node.roles(self.aux) or ()
        return {key for key, role in zip(self.entries, roles, strict=False) if role == KEPT}

    def shows(self, key: Key) -> bool:
        """Whether JAX sees this entry."""
        return self.visible is None or key in self.visible

    def build(self, entries: Mapping[Key, PyTree], visible: Iterable[Key] | None) -> PyTree:
        """A stand-in that shows JAX the `visible` entries or, for `None`, the user's own class."""
        node = self.node if visible is None else _stand_in_node(self.node, tuple(visible))
        return node.build(self.aux, [entries[key] for key in self.entries])
