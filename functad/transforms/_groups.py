"""Options for a result whose structure is not known yet: `out_axes` and `out_shardings`.

JAX wants such an option before it traces the function, as a prefix of the result's pytree. A struct
is no pytree, and its leaves are known only after the trace. But the option's distinct values, its
*labels*, are known. So the traced function returns one list of leaves for each label, and JAX is
given the tuple of labels.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from functad.tree import Naming, PyTree, Treedef, Wrapped, describe, flatten, show

Groups = tuple[list[Any], ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Order:
    """How to put a result together again: its structure, and the group of each leaf."""

    treedef: Treedef
    groups: tuple[int, ...]


class Grouping:
    """Sorts the leaves of a result by what `option` gives for them."""

    def __init__(self, option: PyTree, is_label: Callable[[PyTree], bool], name: str) -> None:
        self._option = option
        self._is_label = is_label
        self._name = name
        found: Sequence[Hashable] = flatten(option, is_label)[0]
        self.labels = tuple(dict.fromkeys(filter(is_label, found)))

    def split(self, result: Wrapped) -> tuple[Groups, Order]:
        """One list of leaves for each label, and the way back."""
        treedef = result._treedef
        labels = labels_of(self._option, treedef, self._is_label, self._name)
        order = Order(treedef, tuple(map(self.labels.index, labels)))
        groups: Groups = tuple([] for _ in self.labels)
        for leaf, group in zip(result._leaves, order.groups, strict=True):
            groups[group].append(leaf)
        return groups, order

    @staticmethod
    def join(groups: Groups, order: Order) -> Wrapped:
        """The inverse of `split`."""
        sources = [iter(group) for group in groups]
        return Wrapped._of([next(sources[group]) for group in order.groups], order.treedef)


def labels_of(
    option: PyTree, treedef: Treedef, is_label: Callable[[PyTree], bool], name: Naming
) -> list[Any]:
    """What an option gives for each leaf. One label may stand for all the leaves of a part."""
    labels = treedef.flatten_up_to(option, name, is_label)
    for i, label in enumerate(labels):
        if not is_label(label):
            raise TypeError(
                f"{show(name, treedef.paths[i])} is {describe(label)}, but is for one array. Give "
                "an integer as an axis, a sharding as a sharding, or None."
            )
    return labels
