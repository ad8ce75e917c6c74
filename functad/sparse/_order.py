"""Make the writes to a table wait for everything that reads it, so that XLA does not copy it.

A step often has reads that its writes do not depend on: the loss's value when the gradient is
constant, a metric, or the lookup in one table that gives another table's gradient. The zero from
`core.wait_for`, added to the row numbers of a write, puts the write after them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from functad.core import wait_for
from functad.tree import PyTree


class Write(NamedTuple):
    """A result in two steps: `values` may read tables, and `finish(values, ready)` writes one."""

    values: PyTree
    finish: Callable[[PyTree, jax.Array], PyTree] = lambda values, ready: values

    @classmethod
    def unordered(cls, result: PyTree) -> "Write":
        """A result that nothing waits for. To wait for an array is to store it, unfused."""
        return cls(None, lambda values, ready: result)


def finish_in_order(writes: Sequence[Write]) -> list[PyTree]:
    """The result of each write. None of them starts until the values of all have been computed."""
    ready, values = wait_for([write.values for write in writes])
    return [write.finish(x, ready) for write, x in zip(writes, values, strict=True)]
