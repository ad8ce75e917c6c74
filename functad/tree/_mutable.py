"""Carry a function's changes to Flax NNX variables and modules back to the caller.

A transform gives its function copies of the arguments, which hold tracers. An NNX layer changes its
copy in place: batch normalisation updates its statistics, and dropout counts its draws. So a
transform takes three steps, or those changes would be lost:

1. Inside the trace, it makes a `Watch` on the copies, and runs the function.
2. `watch.changes()` is a pytree, which leaves the trace beside the function's result.
3. Outside, `write_back` applies it to the caller's own objects.

`flatten` and `unflatten` list the *mutable objects* of a struct in the same order, so an object's
number in that list identifies it on both sides.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from functad.tree import _peers
from functad.tree._flatten import flatten
from functad.tree._leaves import Naming, PyTree, show
from functad.tree._nodes import NODES, node_of
from functad.tree._treedef import Treedef
from functad.tree._wrap import Wrapped

Mutable = Any
"""An NNX variable or module."""


class Change(NamedTuple):
    """The new contents of one mutable object, less their arrays.

    Attributes:
        target: The object's number.
        treedef: The structure of its contents.
        links: For each leaf, the number of the mutable object that it is, or `None` for an array.
    """

    target: int
    treedef: Treedef
    links: tuple[int | None, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """What a function did to the mutable objects in its arguments: one list of arrays a change."""

    arrays: list[list[Any]]
    made: tuple[Change, ...] = dataclasses.field(metadata={"static": True})


class Watch:
    """Remembers what some mutable objects hold now, to find out later which have changed."""

    def __init__(self, objects: Sequence[Mutable]) -> None:
        self._objects = objects
        self._numbers = {id(x): number for number, x in enumerate(objects)}
        self._before = [self._contents(x) for x in objects]

    def _contents(self, x: Mutable) -> tuple[list[Any], Treedef]:
        """Flatten `x`, with the other watched objects as leaves: they report their own changes."""
        return flatten(x, lambda part: part is not x and id(part) in self._numbers)

    def changes(self) -> Changes:
        arrays = []
        made = []
        for number, (old_leaves, old_treedef) in enumerate(self._before):
            leaves, treedef = self._contents(self._objects[number])
            if treedef != old_treedef or not all(map(operator.is_, leaves, old_leaves)):
                arrays.append([x for x in leaves if id(x) not in self._numbers])
                made.append(
                    Change(number, treedef, tuple(self._numbers.get(id(x)) for x in leaves))
                )
        return Changes(arrays, tuple(made))


def write_back(objects: Sequence[Mutable], changes: Changes | None) -> None:
    """Make the changes to `objects`, which are the originals of the copies that were watched."""
    if changes is None:
        return
    if len({id(objects[change.target]) for change in changes.made}) < len(changes.made):
        raise ValueError(
            "The function changes one NNX variable through two of its arguments, which share "
            "parameters but are differentiated apart. Pass nnx.clone(model) for one of them."
        )
    for (target, treedef, links), arrays in zip(changes.made, changes.arrays, strict=True):
        next_array = iter(arrays).__next__
        new = treedef.unflatten([next_array() if n is None else objects[n] for n in links])
        node, aux, _ = treedef.entries[-1]
        children = [str(getattr(key, "name", getattr(key, "idx", ""))) for key in node.keys(aux)]
        _peers.assign(objects[target], new, children)


def mutable_objects(tree: PyTree) -> list[Mutable]:
    """The mutable objects in `tree`, in no fixed order.

    `tree` may be any argument that a transform passes on untouched, so a cycle is no error here.
    """
    if _peers.nnx() is None:
        return []
    seen: dict[int, PyTree] = {}
    pending = [tree]
    while pending:
        x = pending.pop()
        # `unwrap` makes new objects each time, so nothing in a wrapper can be changed.
        if id(x) not in seen and (node := node_of(x)) and not isinstance(x, Wrapped):
            seen[id(x)] = x
            # Equinox refuses to take apart a `State` that has been used. It holds no NNX object.
            with contextlib.suppress(ValueError):
                pending += node.split(x)[0]
    return [x for x in seen.values() if NODES[type(x)].mutable]


def shared_state(parameters: Iterable[Mutable], others: Iterable[Mutable]) -> list[Mutable]:
    """The objects in both the parameters and the other arguments, such as one random stream.

    These must stay one object when the parameters are copied. But if an `nnx.Param` is in both, the
    other argument is a fixed version of the model, such as a target network. It must then get no
    gradient, so nothing is shared.
    """
    ids = set(map(id, parameters))
    both = [x for x in others if id(x) in ids]
    return [] if any(NODES[type(x)].trains for x in both) else both


def copy(
    tree: PyTree,
    replacements: dict[int, Mutable],
    originals: list[Mutable] | None = None,
    copies: list[Mutable] | None = None,
) -> PyTree:
    """A new struct with the same leaves, in which `replacements` gives some objects, by their ids.

    The other mutable objects are copied. They are put in `originals`, and the new ones in `copies`.
    """
    leaves, treedef = flatten(tree, lambda x: id(x) in replacements, objects=originals)
    return treedef.unflatten([replacements.get(id(x), x) for x in leaves], copies)


@contextlib.contextmanager
def refuse_changes(tree: PyTree, name: Naming, who: str) -> Iterator[None]:
    """Raise if the block changes an NNX variable or module in `tree`.

    This is for a transform that cannot write changes back. Inside the trace, give it the copies
    that the user's function gets. `who` names that function, as in "A stencil's cell".
    """
    objects = mutable_objects(tree)
    watch = Watch(objects)
    yield
    if made := watch.changes().made:
        changed = objects[made[0].target]
        leaves, treedef = flatten(tree, lambda x: x is changed, name)
        paths = [path for path, x in zip(treedef.paths, leaves, strict=True) if x is changed]
        raise ValueError(
            f"{who} changes {show(name, paths[0] if paths else ())}, a Flax NNX "
            f"{type(changed).__name__}, and the change would be lost. Call model.eval() first, or "
            "make the change outside and pass random keys in as arrays."
        )
