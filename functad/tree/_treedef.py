"""`Treedef`: all that is left of a struct once its traced leaves are taken out.

It is a flat tuple of *entries*, one for each container and leaf, with children before their parent.
Being flat, it is hashed and compared in C on each call of `fd.jit`, and no walk over it recurses,
however deep the struct is. An entry is one of:

    TRACED, BOOKKEEPING      the next traced leaf
    (STATIC, type, value)    a static leaf, for which a gradient has None
    (KEPT, type, value)      the value of a static field, which a gradient keeps
    (SHARED, None, number)   a further place that holds the mutable object with this number
    (node, aux, count)       a container, whose children are the last `count` finished values

The mutable objects (NNX variables and modules) are numbered in the order of their entries.

Two treedefs are equal only if a function cannot tell their structs apart without looking at the
traced leaves. So a treedef can key any cache of programs. Static values for which `==` does not
show that much are compared by a `Fingerprint` too, taken when the struct was flattened.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.tree_util import KeyPath, keystr

from functad.tree._fingerprint import Fact, Fingerprint, facts
from functad.tree._leaves import Naming, PyTree, describe, holds_arrays, show
from functad.tree._limits import IsLeaf
from functad.tree._nodes import FREE, KEPT, Node, extend

TRACED = "traced"
BOOKKEEPING = "bookkeeping"
STATIC = "static"
SHARED = "shared"

Entry = Any
Position = Any
"""As an entry, but a container has the positions of its children in place of their count."""

_Trail = tuple["_Trail | None", Node, Any, int]
"""The way to a position: the parent's trail, node and aux, and which child this is. A path is made
from it only for an error, since a node's keys are slow to find."""


class Treedef:
    """A struct less its traced leaves.

    Attributes:
        entries: One for each container and leaf, as this module's opening describes.
        watched: The static values that are compared by their fingerprint.
    """

    def __init__(self, entries: Iterable[Entry], watched: Sequence[object] = ()) -> None:
        self.entries = tuple(entries)
        self.watched = watched
        self._fingerprint = Fingerprint(watched) if watched else None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Treedef)
            and self.entries == other.entries
            and self._fingerprint == other._fingerprint
        )

    def __hash__(self) -> int:
        try:
            return hash(self.entries)
        except TypeError:
            self.check_static("struct")
            raise

    def __repr__(self) -> str:
        return f"Treedef({[keystr(path) for path in self.paths]})"

    def refreshed(self) -> "Treedef":
        """The treedef that the same struct has now, after any changes to its static objects."""
        return Treedef(self.entries, self.watched)

    # Putting a struct together

    def unflatten(self, leaves: Iterable[Any], objects: list[Any] | None = None) -> PyTree:
        """The struct that holds `leaves`. Its mutable objects are put in the list `objects`."""
        return self._build(leaves, True, [] if objects is None else objects)

    def gradient(self, leaves: Iterable[Any]) -> PyTree:
        """As `unflatten`, with `None` for static leaves. Static fields are kept.

        A shared object has its gradient at its first place and `None` at the others, as in NNX.
        Otherwise an optimiser would count it twice in a norm.
        """
        return self._build(leaves, False, [])

    def _build(self, leaves: Iterable[Any], statics: bool, objects: list[Any]) -> PyTree:
        next_leaf = iter(leaves).__next__
        finished: list[PyTree] = []
        for entry in self.entries:
            if type(entry) is str:
                finished.append(next_leaf())
                continue
            kind, aux, rest = entry
            if kind is STATIC:
                finished.append(rest if statics else None)
            elif kind is SHARED:
                finished.append(objects[rest] if statics else None)
            elif kind is KEPT:
                finished.append(rest)
            else:
                first = len(finished) - rest
                finished[first:] = (kind.build(aux, finished[first:]),)
                if kind.mutable:
                    objects.append(finished[-1])
        return finished[0]

    # Looking at the parts

    @functools.cached_property
    def root(self) -> Position:
        """The entries, nested as the struct is."""
        finished: list[Position] = []
        for entry in self.entries:
            if isinstance(entry[0], Node):
                node, aux, count = entry
                first = len(finished) - count
                finished[first:] = [(node, aux, tuple(finished[first:]))]
            else:
                finished.append(entry)
        return finished[0]

    def positions(self) -> Iterator[tuple[KeyPath, Position]]:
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
        return [entry is BOOKKEEPING for entry in self.entries if type(entry) is str]

    @functools.cached_property
    def has_mutable_objects(self) -> bool:
        return any(isinstance(entry[0], Node) and entry[0].mutable for entry in self.entries)

    @functools.cached_property
    def trainable(self) -> list[bool]:
        """For each leaf, whether it may be a parameter. In an NNX module, only `nnx.Param` is."""
        if not self.has_mutable_objects:
            return [True] * len(self.layout)

        def flags(node: Node, aux: object, count: int, above: bool) -> list[bool]:
            return [above if node.trains is None else node.trains] * count

        return self._pass_down(True, flags)

    @functools.cached_property
    def roles(self) -> list[int]:
        """For each leaf, the role that its container gives it."""
        return self._pass_down(FREE, lambda node, aux, count, _: node.roles(aux) or [FREE] * count)

    def _pass_down(
        self, start: object, to_children: Callable[[Node, Any, int, Any], Sequence[object]]
    ) -> list[Any]:
        """What reaches each leaf, if each container turns its own value into one for each child."""
        # Read backward, the entries list each parent before its children, the last child first.
        pending = [start]
        found = []
        for entry in reversed(self.entries):
            value = pending.pop()
            if type(entry) is str:
                found.append(value)
            elif isinstance(entry[0], Node):
                node, aux, count = entry
                pending += to_children(node, aux, count, value)
        return found[::-1]

    def statics(self) -> Iterator[tuple[KeyPath, Any, bool]]:
        """The path and value of each static leaf, and whether a static field holds it."""
        for path, position in self.positions():
            if position[0] in (STATIC, KEPT):
                yield path, position[2], position[0] == KEPT

    def facts(self, name: Naming) -> dict[str, Fact]:
        """The present state of all that is static, down to the attributes of objects, by path."""
        found = {}
        for path, position in self.positions():
            if isinstance(position[0], Node):
                node, aux, _ = position
                value = node.statics(aux)
                where = None if value is None else f"the static part of {show(name, path)}"
            else:
                value = position[2]
                where = show(name, path) if position[0] in (STATIC, KEPT) else None
            if where is not None:
                found |= {where + inside: fact for inside, fact in facts(value).items()}
        return found

    # Checking

    def check_static(self, name: Naming, *, hashable: bool = True) -> None:
        """Refuse static leaves that hide arrays and, if asked, those that cannot key a cache."""
        # Paths are slow to make, so first see whether there is anything to report.
        statics = [entry for entry in self.entries if entry[0] in (STATIC, KEPT)]
        if not any(_fault(value, kind == KEPT, hashable) for kind, _, value in statics):
            return
        for path, value, kept in self.statics():
            if fault := _fault(value, kept, hashable):
                raise TypeError(f"{show(name, path)} {fault}") from None

    def flatten_up_to(self, other: PyTree, name: Naming, prefix: IsLeaf = None) -> list[Any]:
        """What `other` holds at each of this struct's leaves; static leaves are ignored.

        A value for which `prefix` is true (by default `None`) stands for all leaves below it.
        """
        stands_for_all = prefix or _is_none
        found = []
        pending: list[tuple[Position, PyTree, _Trail | None]] = [(self.root, other, None)]
        while pending:
            position, x, trail = pending.pop()
            if type(position) is str:
                found.append(x)
            elif isinstance(position[0], Node):
                node, aux, inside = position
                if stands_for_all(x):
                    found += [x] * _count_leaves(position)
                elif (children := node.align(aux, x)) is not None:
                    for i in reversed(range(len(inside))):
                        pending.append((inside[i], children[i], (trail, node, aux, i)))
                elif _count_leaves(position):
                    keys = ", ".join(str(key) for key in node.keys(aux)[:8] if key is not None)
                    raise ValueError(
                        f"{show(name, _path(trail))} is {describe(x)}, but should be a "
                        f"{node.cls.__name__} with {len(inside)} entries ({keys}). Give both "
                        "structs the same structure."
                    )
        return found


def _path(trail: _Trail | None) -> KeyPath:
    keys = []
    while trail:
        trail, node, aux, index = trail
        keys.append(node.keys(aux)[index])
    return functools.reduce(extend, reversed(keys), ())


def _count_leaves(position: Position) -> int:
    pending = [position]
    for part in pending:  # It grows as the loop runs.
        if isinstance(part[0], Node):
            pending += part[2]
    return sum(type(part) is str for part in pending)


def _is_none(x: object) -> bool:
    return x is None


def _fault(value: object, kept: bool, hashable: bool) -> str | None:
    """What is wrong with a static value, as the rest of a sentence that begins with its path."""
    if not kept and holds_arrays(value):
        return (
            f"is a {type(value).__qualname__}, which holds arrays but is no struct, so they would "
            "never be traced or trained. Make the class a dataclass, or convert the value to JAX "
            "or NumPy arrays; for a partial or a bound method, use jax.tree_util.Partial."
        )
    try:
        _ = hashable and hash(value)
    except TypeError:
        return (
            f"is static, but its {type(value).__qualname__} is unhashable, so it cannot select a "
            "compiled program. Use a hashable value (a tuple, a frozenset), or make it an array in "
            "a field that is not static."
        )
    return None
