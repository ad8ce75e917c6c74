"""`map` and `leaves` over the data of a struct.

The data are the traced leaves, less the bookkeeping: the offsets and tags that say how a `Ragged`
is laid out. Bookkeeping passes through a `map` unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax.typing import ArrayLike

from functad.tree._flatten import flatten
from functad.tree._leaves import PyTree, is_tracer, show

T = TypeVar("T")


class Whole:
    """A container that `map` and `leaves` treat as one leaf, while `jit` traces its parts."""

    __slots__ = ()

    def _map(self, fn: Callable[..., Any], *rest: PyTree) -> PyTree:
        """What `map(fn, self, *rest)` gives."""
        return fn(self, *rest)


def is_whole(x: object) -> bool:
    return isinstance(x, Whole)


def leaves(tree: PyTree) -> list[Any]:
    """List the traced leaves: arrays and Python floats. A `Rows` is one leaf.

    >>> fd.tree.leaves({"w": 1.5, "depth": 3, "name": "a"})
    [1.5]
    """
    found, treedef = flatten(tree, is_whole)
    return [x for x, layout in zip(found, treedef.layout, strict=True) if not layout]


def map(fn: Callable[..., Any], tree: T, *rest: PyTree) -> T:
    """Apply `fn` to each traced leaf, and to what `rest` holds there. All else is kept.

    Where a later struct has `None`, as a gradient has for an integer array, `fn` gets `None`.
    Of a `Ragged`, `fn` sees the flat columns, padding included, and not the offsets.

    >>> fd.tree.map(lambda p, g: p - g, {"w": 1.5, "depth": 3}, {"w": 1.0, "depth": None})
    {'w': 0.5, 'depth': 3}
    """
    return _map(fn, tree, rest, with_path=False)


def map_with_path(fn: Callable[..., Any], tree: T, *rest: PyTree) -> T:
    """As `map`, with each leaf's key path as the first argument.

    >>> fd.tree.map_with_path(lambda path, x: jax.tree_util.keystr(path), {"w": [1.5]})
    {'w': ["['w'][0]"]}
    """
    return _map(fn, tree, rest, with_path=True)


def _map(
    fn: Callable[..., Any], tree: PyTree, rest: tuple[PyTree, ...], *, with_path: bool
) -> PyTree:
    found, treedef = flatten(tree, is_whole)
    others = [treedef.flatten_up_to(other, f"rest[{i}]") for i, other in enumerate(rest)]
    results = []
    for i, (x, *more) in enumerate(zip(found, *others, strict=True)):
        if not treedef.layout[i]:
            leaf_fn = functools.partial(fn, treedef.paths[i]) if with_path else fn
            results.append(x._map(leaf_fn, *more) if is_whole(x) else leaf_fn(x, *more))
        elif any(_differs(x, other) for other in more):
            raise ValueError(
                f"{show('struct', treedef.paths[i])} differs between the structs, so their "
                "Ragged lists do not line up. Pass lists of the same lengths and capacity."
            )
        else:
            results.append(x)
    return treedef.unflatten(results)


def _differs(x: ArrayLike, other: ArrayLike) -> bool:
    """Whether two bookkeeping arrays are known to differ. Of traced ones, nothing is known."""
    known = other is not x and hasattr(other, "dtype") and not (is_tracer(x) or is_tracer(other))
    return known and not np.array_equal(x, other)
