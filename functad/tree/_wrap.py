"""`wrap` and `unwrap`: a struct as a true JAX pytree, and back.

A plain dataclass is a leaf to JAX, and registering the user's class would change how all other
code sees it. A `Wrapped` is a registered pytree that holds the struct's leaves and its `Treedef`.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.tree_util import keystr

from functad.tree._flatten import flatten
from functad.tree._leaves import PyTree, describe, is_traced
from functad.tree._nodes import Key, Node
from functad.tree._treedef import Treedef


class _WrappedNode(Node):
    """functad looks through a wrapper, so paths, gradients and selectors see the struct inside."""

    holds_flat = True

    def split(self, x: "Wrapped") -> tuple[Sequence[PyTree], None]:
        return [unwrap(x)], None

    def build(self, aux: None, children: list[PyTree]) -> "Wrapped":
        return self.cls._of(*flatten(children[0], _guards_itself))

    def keys(self, aux: None) -> Sequence[Key]:
        return [None]

    def flattened(self, x: "Wrapped") -> tuple[Sequence[Any], Treedef] | None:
        # JAX may have put anything in place of the leaves. And the numbers of mutable objects would
        # be wrong in a larger struct.
        leaves = x._leaves
        usable = all(map(is_traced, leaves)) and not x._treedef.has_mutable_objects
        return (leaves, x._treedef) if usable else None


class _PathKey(str):
    """A whole path as one key of JAX's, so that JAX prints the struct's own paths."""


class Wrapped:
    """A struct as a true JAX pytree. Subclasses are registered too."""

    __slots__ = ("_leaves", "_treedef")
    functad_node = _WrappedNode
    _leaves: Sequence[Any]
    _treedef: Treedef

    @classmethod
    def _of(cls, leaves: Sequence[Any], treedef: Treedef) -> Self:
        self = object.__new__(cls)
        self._leaves = leaves
        self._treedef = treedef
        return self

    def __init_subclass__(cls) -> None:
        _register(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        # The nodes in a `Treedef` compare by identity, so a copy of one would equal no other.
        return _restore, (type(self), unwrap(self))

    def __repr__(self) -> str:
        return f"wrap({unwrap(self)!r})"


def _guards_itself(x: object) -> bool:
    """Whether JAX must take this apart itself, as `Rows`, whose own leaves refuse arithmetic."""
    return getattr(type(x), "functad_guarded", False)


def _restore(cls: type[Wrapped], tree: PyTree) -> Wrapped:
    return cls._of(*flatten(tree, _guards_itself))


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


def wrap(tree: PyTree) -> Wrapped:
    """Make a true JAX pytree of a struct, for `lax.scan`, `device_put` and other libraries.

    Its leaves are the struct's traced leaves; static ones ride along.

    >>> from types import SimpleNamespace
    >>> wrapped = fd.tree.wrap(SimpleNamespace(w=1.5, name="a"))
    >>> fd.tree.unwrap(jax.tree.map(lambda x: 2 * x, wrapped))
    namespace(w=3.0, name='a')
    """
    return Wrapped._of(*flatten(tree, _guards_itself))


def unwrap(wrapped: Wrapped) -> PyTree:
    """Return the struct inside the result of `wrap`."""
    if not isinstance(wrapped, Wrapped):
        raise TypeError(f"unwrap takes the result of fd.tree.wrap, but got {describe(wrapped)}.")
    return wrapped._treedef.unflatten(wrapped._leaves)


def checked_wrap(tree: PyTree, name: str, *, hashable: bool = False) -> Wrapped:
    """As `wrap`, but refuse an object that hides arrays, since they could not leave a transform."""
    leaves, treedef = flatten(tree, name=name)
    treedef.check_static(name, hashable=hashable)
    return Wrapped._of(leaves, treedef)
