"""What a recursive struct becomes when packed: a list of its nodes, linked by position.

The root comes first, and every child after its parent. A `Link` counts from its parent, so a tree
is an ordinary inner list, which `filter`, `take` and `fd.batches` move without knowing what it is.
`Node(1, [Node(2, []), Node(3, [])])` is

    Tree([Entry(1, Node(1, [Link(1), Link(2)])), Entry(0, Node(2, [])), Entry(0, Node(3, []))])

Nothing here uses recursion, so a tree may be as deep as memory allows.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from functad.seq._casts import Where
from functad.seq._columns import Array, lay_out
from functad.seq._hints import Hint, class_of, field_hints, options
from functad.seq._links import Link, is_recursive, map_children, node_classes
from functad.seq._values import Opaque, Tagged
from functad.tree import LAYOUT_FIELD, PyTree, check_size, flatten, show, static_field

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    height: Array = dataclasses.field(metadata=LAYOUT_FIELD)
    """0 for a leaf, and otherwise one more than that of the highest child."""
    node: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Tree(Opaque):
    """A packed tree, or a column of them. It shows the root's attributes, so ours begin with _."""

    _entries: PyTree
    """A `Lists` in a column, and a `Ragged` for one tree."""
    _classes: tuple[type, ...] = static_field()
    _case: int | None = static_field(default=None)
    """Which of the classes the root has, inside a case of `fd.match`."""

    __eq__ = __ne__ = __hash__ = __iter__ = __len__ = __getitem__ = Opaque._refuse  # type: ignore

    def _root(self) -> PyTree:
        """The root node, whose children are links."""
        root = self._entries._first().node
        return root if self._case is None else root.cases[self._case]

    def _alternatives(self) -> list[tuple[Any, PyTree, "Tree"]]:
        """For each class that the root may have: whether it does, the root, and the tree."""
        root = self._root()
        if not isinstance(root, Tagged):
            return [(True, root, self)]
        return [
            (root.tag == i, case, dataclasses.replace(self, _case=i))
            for i, case in enumerate(root.cases)
        ]

    def __getattr__(self, name: str) -> Any:
        classes = () if name.startswith("_") else self._classes
        known = any(hasattr(cls, name) or name in field_hints(cls) for cls in classes)
        if not (known and isinstance(self._entries, Opaque)):
            return super().__getattr__(name)
        root = self._root()
        # A method or a property may fold over `self`, so it gets the whole tree.
        member = inspect.getattr_static(type(root), name, None)
        if isinstance(member, types.FunctionType | property):
            return member.__get__(self)
        return getattr(root, name)

    def _advice(self) -> str:
        names = " | ".join(cls.__name__ for cls in self._classes)
        return f"This is a packed tree of {names}. Use seq.fold, or read a field of its root."


class Walk(NamedTuple):
    """The nodes of some trees, one tree after another, with links for children."""

    nodes: list[PyTree]
    parents: list[int]
    """The position of each node's parent, or -1 for a root."""

    def add(self, root: PyTree, name: Callable[[], str]) -> None:
        nodes, parents = self
        position = len(nodes)
        seen = {id(root)}
        checked = False

        def link(child: PyTree) -> Link:
            nonlocal checked
            if isinstance(child, Opaque):
                raise TypeError(f"{name()} is a plain tree with a packed part. Pack it whole.")
            if id(child) in seen and not checked:  # A cycle, or a subtree that is held twice.
                check_size(root, None, name())
                checked = True
            seen.add(id(child))
            nodes.append(child)
            parents.append(position)
            return Link(len(nodes) - 1 - position)

        originals = []  # They are kept alive, so that no other node can take an id.
        nodes.append(root)
        parents.append(-1)
        while position < len(nodes):
            originals.append(nodes[position])
            nodes[position] = map_children(nodes[position], link)
            position += 1

    def heights(self) -> np.ndarray:
        heights = [0] * len(self.nodes)
        for i in reversed(range(len(heights))):
            if (parent := self.parents[i]) >= 0 and heights[parent] <= heights[i]:
                heights[parent] = heights[i] + 1
        return np.array(heights, np.int32)

    def path(self, i: int) -> str:
        """The way from its root to a node."""
        steps = []
        while (parent := self.parents[i]) >= 0:
            links, treedef = flatten(self.nodes[parent], lambda x: isinstance(x, Link))
            ahead = [x.ahead if isinstance(x, Link) else None for x in links]
            steps.append(show("", treedef.paths[ahead.index(i - parent)]))
            i = parent
        return "".join(reversed(steps))


def bottom_up(nodes: Sequence[PyTree], visit: Callable[[PyTree, int], T]) -> T:
    """`visit(node, position)` of the root, where each link is replaced by its child's result."""
    results = {}
    for i in reversed(range(len(nodes))):
        results[i] = visit(map_children(nodes[i], lambda link, i=i: results.pop(i + link.ahead)), i)
    return results[0]


@dataclasses.dataclass
class Root(Generic[T]):
    """Marks a value that is to be packed as a tree. In an annotation, `T` is its node classes."""

    node: T


def mark_roots(
    values: Sequence[PyTree], hint: Hint, found: Iterable[type]
) -> tuple[Sequence[PyTree], Hint] | None:
    """The values and their annotation with each tree as a `Root`, or None if there is no tree."""
    declared = {option: class_of(option) for option in options(hint)}
    recursive = [cls for cls in (*found, *declared.values()) if cls and is_recursive(cls)]
    if not recursive:
        return None
    classes = tuple(node_classes(recursive))
    others = [option for option, cls in declared.items() if not (cls and issubclass(cls, classes))]
    marked = [Root(x) if isinstance(x, classes) else x for x in values]
    return marked, typing.Union[(Root[typing.Union[classes]], *others)]  # type: ignore # noqa: UP007


def tree_column(
    roots: Sequence[Root],
    hint: Hint,
    where: Where,
    node_column: Callable[[Sequence[PyTree], Hint, Where], PyTree],
) -> Tree:
    """A column of trees. `node_column` makes columns of nodes whose children are links."""
    walk = Walk([], [])
    starts = [0]
    for i, root in enumerate(roots):
        walk.add(root.node, lambda i=i: where(i))
        starts.append(len(walk.nodes))

    def where_node(j: int) -> str:
        return where(int(np.searchsorted(starts, j, side="right")) - 1) + walk.path(j)

    nodes = node_column(walk.nodes, typing.get_args(hint)[0], where_node)
    lengths = np.diff(starts)
    entries = Entry(walk.heights(), nodes)
    classes = nodes.classes if isinstance(nodes, Tagged) else (type(nodes),)
    return Tree(lay_out(lengths, starts[-1], entries, int(lengths.max(initial=0))), classes)


def unpacked(trees: Iterable[Sequence[Entry]]) -> list[PyTree]:
    """The plain trees that these lists of entries stand for."""
    # A slot that holds another case of a union has no nodes.
    nodes = ([entry.node for entry in tree] for tree in trees)
    return [bottom_up(tree, lambda node, _: node) if tree else None for tree in nodes]
