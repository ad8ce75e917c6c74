"""Lists in which `None`, a *hole*, marks a value that is left out.

A derivative is often wanted for only some of a function's arrays. JAX takes `None` for an empty
pytree, so a list with holes can be passed to a transform as it is, and every value keeps its index.
"""

from collections.abc import Sequence
from typing import Any


def only(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """`values`, with a hole wherever the flag is false.

    >>> only([1, 2, 3], [True, False, True])
    [1, None, 3]
    """
    return [x if on else None for x, on in zip(values, flags, strict=True)]


def fill(some: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    """`some`, with each hole filled by the value that `rest` has at that index.

    >>> fill([1, None, 3], [7, 8, 9])
    [1, 8, 3]
    """
    return [other if x is None else x for x, other in zip(some, rest, strict=True)]


def scatter(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Spread `values` over the places whose flag is true. It undoes `itertools.compress`.

    >>> scatter([1, 3], [True, False, True])
    [1, None, 3]
    """
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]
