"""How much of each list column the items take. `fd.batches` and `fd.pack(like=)` size by this.

Each field that is a list, at any depth, is a *level*, and has a capacity of its own. An item's
*load* at a level is its number of elements there.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from functad.seq._columns import Lists, is_lists
from functad.tree import PyTree, flatten, show


class Level(NamedTuple):
    path: str
    """From an item to these lists, such as `.atoms[:].shells`."""
    lists: Lists
    bounds: np.ndarray
    """[items + 1]: the first of these lists that each item has."""

    def loads(self) -> np.ndarray:
        return np.diff(self.lists.offsets[self.bounds])

    def squares(self) -> np.ndarray:
        """The sum of the squared lengths of each item's lists."""
        totals = np.cumsum(np.square(np.asarray(self.lists.lengths, np.int64)))
        return np.diff(np.pad(totals, (1, 0))[self.bounds])

    def longest(self) -> np.ndarray:
        """The length of each item's longest list."""
        lengths = np.pad(self.lists.lengths[: self.bounds[-1]], (0, 1))
        return np.where(np.diff(self.bounds), np.maximum.reduceat(lengths, self.bounds[:-1]), 0)


def lists_in(values: PyTree, path: str = "") -> Iterator[tuple[str, Lists]]:
    """The list columns of a struct of columns, but not those inside them, with their paths."""
    leaves, treedef = flatten(values, is_lists)
    for keys, x in zip(treedef.paths, leaves, strict=True):
        if is_lists(x):  # The cases of a union and the entries of a tree are not the user's fields.
            yield path + re.sub(r"\.cases\[\d+\]|\._entries", "", show("", keys)), x


def levels(values: PyTree, bounds: np.ndarray, path: str = "") -> Iterator[Level]:
    """The levels of the items that start at `bounds`, in the order that `gather` meets them."""
    for name, lists in lists_in(values, path):
        yield Level(name, lists, bounds)
        yield from levels(lists.values, np.asarray(lists.offsets)[bounds], f"{name}[:]")
