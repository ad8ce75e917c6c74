"""Loop over a range in runs of one length, and read and write a run of an array."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Runs:
    """Runs that cover `range(size)`. The last one moves back to fit, so one body serves all."""

    size: int
    length: int
    threaded: bool

    @classmethod
    def cover(cls, size: int, most: int, threaded: bool, multiple: int = 1) -> "Runs":
        """As few runs as have about `most` entries each, with as little overlap as can be."""
        count = -(-size // most)
        return cls(size, min(size, -(-size // (count * multiple)) * multiple), threaded)

    def sweep(self, step: Callable[[Any, Any, Any], Any], state: Any) -> Any:
        """Apply `step(state, start, done)` to each run, where the earlier ones ended at `done`."""
        if (count := -(-self.size // self.length)) == 1:
            return step(state, np.int32(0), np.int32(0))
        # Newer XLA compiles a loop without a sort, a scatter or a library call into one function,
        # which runs on one core.
        least = _least_by_sort if self.threaded else lax.min

        def visit(state: Any, done: Any) -> tuple[Any, None]:
            return step(state, least(done, np.int32(self.size - self.length)), done), None

        return lax.scan(visit, state, lax.iota("int32", count) * self.length)[0]


def _least_by_sort(a: Any, b: Any) -> Any:
    """XLA neither simplifies a sort nor fuses it."""
    return lax.sort(jnp.stack([a, b]))[0]


def zero_after(x: Any) -> Any:
    """A zero that XLA cannot make before `x`.

    An array of plain zeros is made when the program starts, and takes up memory from then on. On a
    CPU, XLA drops an `optimization_barrier` too early to prevent that.
    """
    return _least_by_sort(np.int32(0), (x.ravel()[:1] == 0).sum(dtype="int32"))


def take(x: Any, start: Any, length: int, axis: int = -1) -> Any:
    return lax.dynamic_slice_in_dim(x, start, length, axis % x.ndim, allow_negative_indices=False)


def put(x: Any, part: Any, start: Any, axis: int = -1) -> Any:
    return lax.dynamic_update_slice_in_dim(x, part, start, axis, allow_negative_indices=False)


def add_at(total: Any, x: Any, start: Any, axis: int = -1) -> Any:
    return put(total, take(total, start, x.shape[axis], axis) + x, start, axis)
