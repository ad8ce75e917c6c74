"""Which `seq.map` we are inside, and which arrays belong to whose lists."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

# Part of the key of JAX's caches, since a function traces differently at another depth.
_depth = jax.make_user_context(0)
_noted = threading.local()


@dataclasses.dataclass(frozen=True)
class Axis:
    """The name of a map's `vmap` axis, with the depth at which that `vmap` itself runs."""

    depth: int
    outer: int


def depth() -> int:
    """How many maps enclose the running code."""
    return _depth.value


@contextlib.contextmanager
def at_depth(level: int) -> Iterator[None]:
    outermost = not hasattr(_noted, "arrays")
    if outermost:
        _noted.arrays = {}
    try:
        with _depth(level):
            yield
    finally:
        if outermost:
            del _noted.arrays


def note(item: Any, columns: Sequence[Any], level: int) -> None:
    """Record the arrays of a list in use. Tracing reveals a closure, but not what it is made of."""
    if (arrays := getattr(_noted, "arrays", None)) is not None:
        arrays.update({id(x): (x, False, level) for x in columns})
        arrays[id(item)] = item, True, level


def is_item(x: Any, level: int | None = None) -> bool:
    """Whether `x` is the row number of a list (of the map at `level`)."""
    _, item, found = getattr(_noted, "arrays", {}).get(id(x), (None, False, None))
    return item and level in (None, found)


def is_column(x: Any, level: int) -> bool:
    """Whether each item of the map at `level` reads only its own part of `x`."""
    return getattr(_noted, "arrays", {}).get(id(x), ())[1:] == (False, level)
