"""Lists of leaves with `None` in place of those left out, which JAX's transforms pass over."""

from collections.abc import Sequence
from typing import Any


def only(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The flagged values, each in its place."""
    return [x if on else None for x, on in zip(values, flags, strict=True)]


def fill(some: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    """`some`, with its holes filled from `rest`."""
    return [other if x is None else x for x, other in zip(some, rest, strict=True)]


def scatter(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """One entry a flag: the next of `values` where it is set, and a hole where it is not."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]
