"""Read and write parts of a table in place, on one device or many.

Everywhere in this folder, a row number equal to the table's length is *padding*: it names no row.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from functad.core import cast, wide
from functad.sparse._narrow import set_narrow_rows, set_rows
from functad.sparse._sharding import everywhere, on_mesh, replicated


class Block(NamedTuple):
    """The part of a row that a lookup reads.

    For `t[i, j]` on a table of shape `(4, 1000, 2)`, `axes` is `(0, 1)` and `shape` is `(1, 2)`.
    """

    axes: tuple[int, ...]  # The axes of the table that are indexed: 0, and each that is cut.
    shape: tuple[int, ...]  # Its length along each axis after the first.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Places:
    """Some blocks of a table. The last axis of `corners` holds a start for each of `block.axes`."""

    corners: jax.Array
    block: Block = dataclasses.field(metadata={"static": True})

    @classmethod
    def whole_rows(cls, rows: jax.Array, table_shape: tuple[int, ...]) -> Self:
        return cls(rows[..., None], Block((0,), table_shape[1:]))

    @property
    def rows(self) -> jax.Array:
        return lax.index_in_dim(self.corners, 0, self.corners.ndim - 1, keepdims=False)

    @property
    def count(self) -> int:
        return math.prod(self.corners.shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values at these places."""
        return (*self.corners.shape[:-1], *self.block.shape)

    def in_rows(self, rows: jax.Array) -> "Places":
        """The same blocks of other rows."""
        corners = jnp.concatenate([rows[..., None], self.corners[..., 1:]], axis=-1)
        return Places(corners, self.block)

    def dimension_numbers(self) -> tuple[tuple[int, ...], ...]:
        """As `lax.gather` and `lax.scatter` both take them."""
        within_block = tuple(range(self.corners.ndim - 1, len(self.shape)))
        return within_block, (0,), self.block.axes


def read(table: jax.Array, places: Places) -> jax.Array:
    """The table's values at the places. Padding reads the last row."""

    def gather(table: jax.Array, places: Places) -> jax.Array:
        dims = lax.GatherDimensionNumbers(*places.dimension_numbers())
        return lax.gather(table, places.corners, dims, (1, *places.block.shape), mode="clip")

    if math.prod(places.shape) == 0:
        return jnp.zeros_like(table, shape=places.shape)
    if places.count == 1:
        # XLA would make this a slice, and repeat the slice in each computation that uses it. Some
        # of those may come after a write, and need a copy of the table. It never repeats a gather.
        twice = Places(jnp.stack([places.corners] * 2), places.block)
        return read(table, twice)[0]
    if wide(table.dtype) != table.dtype:
        # A CPU may gather narrow floats from the table cast to float32. XLA fuses that cast into
        # the gather, unless it can first move it out of a loop, and then it casts the whole table.
        table, places = lax.optimization_barrier((table, places))
    return replicated(on_mesh(gather, table, places, out=everywhere(table)))


def add_at(table: jax.Array, places: Places, values: jax.Array) -> jax.Array:
    """The table with `values` added at the places. Padding is dropped, even if it holds NaN."""

    def scatter(table: jax.Array, places: Places, values: jax.Array) -> jax.Array:
        dims = lax.ScatterDimensionNumbers(*places.dimension_numbers())
        return lax.scatter_add(table, places.corners, values, dims, mode="drop")

    if values.size == 0 or table.size == 0:
        return table
    values = cast(values, table.dtype)
    return on_mesh(scatter, table, places, values, out=jax.typeof(table).sharding)


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows `ids`. Padding reads the last row."""
    return read(table, Places.whole_rows(ids, table.shape))


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """The table with `rows`, of its own dtype, written at `ids`. No row may be named twice."""
    if rows.size == 0:
        return table
    scatter = set_rows if wide(table.dtype) == table.dtype else set_narrow_rows
    return on_mesh(scatter, jnp.asarray(table), ids, rows, out=jax.typeof(table).sharding)
