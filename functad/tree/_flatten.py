"""The one walk over structs: traced leaves on one side, a hashable `Treedef` on the other.

A `Treedef` is nested tuples, so that hashing and comparing it on each call of `fd.jit` runs in C.
Each position is one of:

    TRACED, BOOKKEEPING                      the next leaf
    (STATIC or KEPT, type key, value)        held here; a gradient has None, or keeps it
    (node, aux, positions)                   a container
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.core
from jax.tree_util import KeyPath, keystr

from functad.tree._leaves import describe, holds_arrays, is_traced
from functad.tree._nodes import FREE, KEPT, LAYOUT, NODES, Node, node_of

TRACED, BOOKKEEPING, STATIC = "traced", "bookkeeping", "static"
IsLeaf = Callable[[Any], bool] | None
Naming = str | Callable[[KeyPath], str]
"""How an error prints a path: the root's name, or a function of the path."""

_PLAIN = frozenset({int, bool, str, type(None)})
_ARRAY_TYPES: set[type] = {float}


def show(name: Naming, path: KeyPath) -> str:
    return name + keystr(path) if isinstance(name, str) else name(path)


def flatten(tree: Any, is_leaf: IsLeaf = None, name: Naming = "struct") -> tuple[list, "Treedef"]:
    """The traced leaves of a struct, and all else. `is_leaf` makes further things leaves."""
    leaves: list[Any] = []

    def walk(x: Any) -> Any:
        cls = type(x)
        if cls in _ARRAY_TYPES or (is_leaf is not None and is_leaf(x)):
            leaves.append(x)
            return TRACED
        if cls in _PLAIN:
            return STATIC, cls, x
        node = NODES.get(cls) or node_of(x)
        if node is None:
            if not is_traced(x):
                return STATIC, cls, x
            if issubclass(cls, jax.Array | jax.core.Tracer):
                _ARRAY_TYPES.add(cls)
            leaves.append(x)
            return TRACED
        children, aux = node.split(x)
        roles = node.roles(aux)
        return node, aux, tuple(map(walk_as, children, roles) if roles else map(walk, children))

    def walk_as(x: Any, role: int) -> Any:
        if role == KEPT:
            return KEPT, _type_key(x), x
        position = walk(x)
        return BOOKKEEPING if role == LAYOUT and position is TRACED else position

    try:
        return leaves, Treedef(walk(tree))
    except RecursionError:
        refuse_cycle(tree, name)
        raise
    finally:
        # The closures form a reference cycle, which would keep the leaves' buffers alive.
        leaves = []


def _type_key(x: Any) -> Hashable:
    return (type(x), *map(_type_key, x)) if isinstance(x, tuple) else type(x)


def refuse_cycle(tree: Any, name: Naming) -> None:
    """Raise if the struct contains itself."""
    pending: list[tuple[Any, KeyPath, dict[int, KeyPath]]] = [(tree, (), {})]
    while pending:
        x, path, above = pending.pop()
        if id(x) in above:
            raise ValueError(
                f"{show(name, path)} refers back to {show(name, above[id(x)])}, which makes a "
                "cycle. A struct must be a tree: hold an index in place of the back reference."
            ) from None
        if node := node_of(x):
            children, aux = node.split(x)
            roles, above = node.roles(aux) or [FREE] * len(children), above | {id(x): path}
            for key, child, role in zip(node.keys(aux), children, roles, strict=True):
                if role != KEPT:
                    pending.append((child, extend(path, key), above))


def extend(path: KeyPath, key: Any) -> KeyPath:
    """A node gives `None` as the key of a child that paths should not mention."""
    return path if key is None else (*path, key)


class Treedef:
    """A struct less its traced leaves."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Treedef) and self.root == other.root

    def __hash__(self) -> int:
        try:
            return hash(self.root)
        except TypeError:
            self.check_static("struct")
            raise

    def __repr__(self) -> str:
        return f"Treedef({[keystr(path) for path in self.paths]})"

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return _build(self.root, iter(leaves).__next__, True)

    def gradient(self, leaves: Iterable[Any]) -> Any:
        """As `unflatten`, with `None` for static leaves. Static fields are kept."""
        return _build(self.root, iter(leaves).__next__, False)

    def positions(self) -> Iterator[tuple[KeyPath, Any]]:
        """Every position with its path, parents first."""
        pending = [((), self.root)]
        while pending:
            path, position = pending.pop()
            yield path, position
            if isinstance(position[0], Node):
                node, aux, children = position
                paths = [extend(path, key) for key in node.keys(aux)]
                pending += reversed(list(zip(paths, children, strict=True)))

    @functools.cached_property
    def paths(self) -> list[KeyPath]:
        """The path of each leaf."""
        return [path for path, position in self.positions() if isinstance(position, str)]

    @functools.cached_property
    def layout(self) -> list[bool]:
        """For each leaf, whether it is bookkeeping (see `LAYOUT_FIELD`) and not data."""
        return [position is BOOKKEEPING for position in _ends(self.root) if type(position) is str]

    def statics(self) -> Iterator[tuple[KeyPath, Any, bool]]:
        """The path and value of each static leaf, and whether a static field holds it."""
        for path, position in self.positions():
            if position[0] in (STATIC, KEPT):
                yield path, position[2], position[0] == KEPT

    def check_static(self, name: Naming, *, hashable: bool = True) -> None:
        """Refuse static leaves that hide arrays and, if asked, those that cannot key a cache."""
        if not hashable and all(
            type(end) is str or end[0] == KEPT or not holds_arrays(end[2])
            for end in _ends(self.root)
        ):
            return
        for path, value, kept in self.statics():
            if not kept and holds_arrays(value):
                raise TypeError(
                    f"{show(name, path)} is a {type(value).__qualname__}, which holds arrays but "
                    "is no struct, so they would never be traced or trained. Make the class a "
                    "dataclass, or convert the value to JAX or NumPy arrays; for a partial or a "
                    "bound method, use jax.tree_util.Partial."
                )
            try:
                _ = hashable and hash(value)
            except TypeError:
                raise TypeError(
                    f"{show(name, path)} is static, but its {type(value).__qualname__} is "
                    "unhashable, so it cannot select a compiled program. Use a hashable value (a "
                    "tuple, a frozenset), or make it an array in a field that is not static."
                ) from None

    def flatten_up_to(self, other: Any, name: Naming, prefix: IsLeaf = None) -> list[Any]:
        """What `other` holds at each of this struct's leaves; static leaves are ignored.

        A value for which `prefix` is true (by default `None`) stands for all leaves below it.
        """
        found: list[Any] = []
        _collect(self.root, other, prefix or (lambda x: x is None), found, name, [])
        return found


def _collect(at: Any, x: Any, prefix: Any, found: list, name: Naming, trail: list) -> None:
    if type(at) is str:
        found.append(x)
    elif isinstance(at[0], Node):
        node, aux, positions = at
        count = lambda: sum(type(end) is str for end in _ends(at))
        if prefix(x):
            found += [x] * count()
        elif (children := node.align(aux, x)) is not None:
            for i, (position, child) in enumerate(zip(positions, children, strict=True)):
                _collect(position, child, prefix, found, name, [*trail, (node, aux, i)])
        elif count():
            path = functools.reduce(extend, (n.keys(a)[i] for n, a, i in trail), ())
            entries = ", ".join(str(key) for key in node.keys(aux)[:8] if key is not None)
            raise ValueError(
                f"{show(name, path)} is {describe(x)}, but should be a {node.cls.__name__} with "
                f"{len(positions)} entries ({entries}). Give both structs the same structure."
            )


def _ends(position: Any) -> Iterator[Any]:
    if isinstance(position[0], Node):
        for child in position[2]:
            yield from _ends(child)
    else:
        yield position


def _build(position: Any, take: Callable[[], Any], statics: bool) -> Any:
    if type(position) is str:
        return take()
    kind, aux, rest = position
    if kind is STATIC:
        return rest if statics else None
    if kind == KEPT:
        return rest
    return kind.build(aux, [take() if p is TRACED else _build(p, take, statics) for p in rest])


class _WrappedNode(Node):
    """functad looks through a wrapper, so paths, gradients and selectors see the struct inside."""

    def split(self, x: Any) -> tuple[Sequence[Any], Hashable]:
        return [unwrap(x)], None

    def build(self, aux: None, children: list[Any]) -> Any:
        return self.cls._of(*flatten(children[0]))

    def keys(self, aux: None) -> Sequence[Any]:
        return [None]


class _PathKey(str):
    """A whole path as one key of JAX's."""


class Wrapped:
    """A struct as a true JAX pytree. Subclasses are registered too."""

    __slots__ = ("_leaves", "_treedef")
    functad_node = _WrappedNode
    _leaves: Sequence[Any]
    _treedef: Treedef

    @classmethod
    def _of(cls, leaves: Sequence[Any], treedef: Treedef) -> Self:
        self = object.__new__(cls)
        self._leaves, self._treedef = leaves, treedef
        return self

    def __init_subclass__(cls) -> None:
        _register(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), unwrap(self))  # A `Treedef` compares by identity.

    def __repr__(self) -> str:
        return f"wrap({unwrap(self)!r})"


def _restore(cls: type[Wrapped], tree: Any) -> Wrapped:
    return cls._of(*flatten(tree))


def _register(cls: type[Wrapped]) -> None:
    def with_keys(x: Wrapped) -> tuple[list, Treedef]:
        keys = [_PathKey(keystr(path)) for path in x._treedef.paths]
        return list(zip(keys, x._leaves, strict=True)), x._treedef

    jax.tree_util.register_pytree_with_keys(
        cls,
        with_keys,
        lambda treedef, leaves: cls._of(tuple(leaves), treedef),
        lambda x: (x._leaves, x._treedef),
    )


_register(Wrapped)


def wrap(tree: Any) -> Wrapped:
    """Make a true JAX pytree of a struct, for `lax.scan`, `device_put` and other libraries.

    Its leaves are the struct's traced leaves; static ones ride along.

    >>> from types import SimpleNamespace
    >>> wrapped = fd.tree.wrap(SimpleNamespace(w=1.5, name="a"))
    >>> fd.tree.unwrap(jax.tree.map(lambda x: 2 * x, wrapped))
    namespace(w=3.0, name='a')
    """
    return Wrapped._of(*flatten(tree))


def unwrap(wrapped: Wrapped) -> Any:
    """Return the struct inside the result of `wrap`."""
    if not isinstance(wrapped, Wrapped):
        raise TypeError(f"unwrap takes the result of fd.tree.wrap, but got {describe(wrapped)}.")
    return wrapped._treedef.unflatten(wrapped._leaves)
