"""Which `seq.map` we are inside, and which arrays belong to whose lists."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from functad.tree import is_tracer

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
        for x in filter(is_tracer, (item, *columns)):
            arrays[id(x)] = weakref.ref(x), x is item, level


def _role(x: Any) -> tuple[bool, int | None]:
    reference, item, level = getattr(_noted, "arrays", {}).get(id(x), (lambda: None, False, None))
    return (item, level) if reference() is x else (False, None)


def is_item(x: Any, level: int | None = None) -> bool:
    """Whether `x` is the row number of a list (of the map at `level`)."""
    item, found = _role(x)
    return item and level in (None, found)


def is_column(x: Any, level: int) -> bool:
    """Whether each item of the map at `level` reads only its own part of `x`."""
    return _role(x) == (False, level)
