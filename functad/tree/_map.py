"""`map` and `leaves` over the data of a struct."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from functad.tree._flatten import flatten, show
from functad.tree._leaves import is_tracer

T = TypeVar("T")


class Whole:
    """A container that `map` and `leaves` treat as one leaf, while `jit` traces its parts."""

    __slots__ = ()

    def _map(self, fn: Callable[..., Any], *rest: Any) -> Any:
        """What `map(fn, self, *rest)` gives."""
        return fn(self, *rest)


def is_whole(x: Any) -> bool:
    return isinstance(x, Whole)


def leaves(tree: Any) -> list[Any]:
    """List the traced leaves: arrays and Python floats. A `Rows` is one leaf.

    >>> fd.tree.leaves({"w": 1.5, "depth": 3, "name": "a"})
    [1.5]
    """
    found, treedef = flatten(tree, is_whole)
    return [x for x, layout in zip(found, treedef.layout, strict=True) if not layout]


def map(fn: Callable[..., Any], tree: T, *rest: Any) -> T:
    """Apply `fn` to each traced leaf, and to what `rest` holds there. All else is kept.

    Where a later struct has `None`, as a gradient has for an integer array, `fn` gets `None`.
    Of a `Ragged`, `fn` sees the flat columns, padding included, and not the offsets.

    >>> fd.tree.map(lambda p, g: p - g, {"w": 1.5, "depth": 3}, {"w": 1.0, "depth": None})
    {'w': 0.5, 'depth': 3}
    """
    return _map(lambda _: fn, tree, rest)


def map_with_path(fn: Callable[..., Any], tree: T, *rest: Any) -> T:
    """As `map`, with each leaf's key path as the first argument.

    >>> fd.tree.map_with_path(lambda path, x: jax.tree_util.keystr(path), {"w": [1.5]})
    {'w': ["['w'][0]"]}
    """
    return _map(lambda path: lambda *xs: fn(path(), *xs), tree, rest)


def _map(fn_at: Callable[[Callable[[], Any]], Callable[..., Any]], tree: Any, rest: tuple) -> Any:
    found, treedef = flatten(tree, is_whole)
    others = [treedef.flatten_up_to(other, f"rest[{i}]") for i, other in enumerate(rest)]

    def at(i: int, x: Any, *more: Any) -> Any:
        if treedef.layout[i]:
            if any(_differs(x, other) for other in more):
                raise ValueError(
                    f"{show('struct', treedef.paths[i])} differs between the structs, so their "
                    "Ragged lists do not line up. Pass lists of the same lengths and capacity."
                )
            return x
        fn = fn_at(lambda: treedef.paths[i])
        return x._map(fn, *more) if is_whole(x) else fn(x, *more)

    return treedef.unflatten([at(i, *xs) for i, xs in enumerate(zip(found, *others, strict=True))])


def _differs(x: Any, other: Any) -> bool:
    known = other is not x and hasattr(other, "dtype") and not (is_tracer(x) or is_tracer(other))
    return known and not np.array_equal(x, other)
