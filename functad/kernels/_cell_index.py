"""`fd.cell_index`: a cell's position, which reaches it as one more field for each grid axis.

A cell is first traced without those fields. If it asks for its position, that trace is abandoned
and the cell is traced again with them.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

import jax
from jax import Array

from functad.kernels._boundary import Field

# None outside a cell, and empty in a cell that is being traced without its position.
_index: contextvars.ContextVar[tuple[Array, ...] | None] = contextvars.ContextVar(
    "cell_index", default=None
)
# JAX caches the trace of a jitted helper or a loop's body, along with what it closes over. Under a
# new number it traces them again, so that they cannot hold the position from an earlier trace.
_trace_number = jax.make_user_context(0)
_numbers = itertools.count(1)


class NeedsIndex(Exception):
    """The cell asked for its position, so it must be traced again."""


def cell_index() -> tuple[Array, ...]:
    """Inside the cell of a stencil: its position, as one int32 scalar for each grid axis.

    It is the position in the whole grid, also when the grid is sharded or `fd.tiled` cuts it up.

    >>> @fd.stencil(radius=0, ndim=2)
    ... def ramp(slope, x):
    ...     row, column = fd.cell_index()
    ...     return x[0, 0] + slope * row + column
    >>> ramp(10.0, jnp.zeros((2, 3))).tolist()
    [[0.0, 1.0, 2.0], [10.0, 11.0, 12.0]]
    """
    index = _index.get()
    if index is None:
        raise RuntimeError(
            "fd.cell_index() was called outside the cell of an fd.stencil. A function with a "
            "custom derivative rule is traced again later, so call fd.cell_index() before it and "
            "pass it the position."
        )
    if not index:
        raise NeedsIndex
    return index


@contextlib.contextmanager
def providing_index(index: tuple[Array, ...]) -> Iterator[None]:
    """Make `cell_index` return `index`, or raise `NeedsIndex` if that is empty."""
    token = _index.set(index)
    try:
        with _trace_number(next(_numbers)) if index else contextlib.nullcontext():
            yield
    finally:
        _index.reset(token)


def index_field(axis: int, ndim: int) -> Field:
    """The field of each cell's coordinate. With "edge", its halos too vary only along `axis`."""
    return Field((("edge", "edge"),) * ndim, along=axis)
