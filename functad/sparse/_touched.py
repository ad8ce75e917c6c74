"""Read and write the rows that a gradient touches, in a table or in an optimiser's state.

Most steps touch few rows, which are gathered and scattered. A step may also touch much of its
table: a large batch on a small table does, and so does a hash grid, whose few rows are its levels.
Copies of those rows would then outweigh a dense step, so the arrays are used whole, under a mask.
"""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from functad.core import cast, wide
from functad.sparse._fused import can_fuse, fused_write
from functad.sparse._merge import row_numbers, sum_terms
from functad.sparse._order import Write
from functad.sparse._repeats import Repeats, ready_of
from functad.sparse._rows import Rows
from functad.sparse._sizes import surely_at_least
from functad.sparse._table import add_at, put, take
from functad.tree import PyTree

# Adam holds about four copies of the touched rows at once, where a dense step holds one table.
_COPIES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Touched(abc.ABC):
    """A list of slots that holds each touched row once, and perhaps other rows as well."""

    given: Rows
    gradient: jax.Array  # The sum in each slot.
    real: jax.Array  # Whether each slot holds a touched row.

    @staticmethod
    def of(rows: Rows) -> "Touched":
        terms = rows._terms()
        count = rows.shape[0]
        lookups = sum(term.places.count for term in terms)
        on_mesh = any(not jax.typeof(term.values).sharding.mesh.empty for term in terms)
        # On a mesh, the whole gradient would be built on every device.
        if on_mesh or not surely_at_least(_COPIES * lookups, count):
            merged = rows._merged()
            return _Gathered(rows, merged.values, merged.indices < count, merged)
        real = jnp.zeros(count, bool).at[row_numbers(terms)].set(True, mode="drop")
        return _Masked(rows, sum_terms(terms, rows.shape, rows.dtype), real)

    def as_stored(self, new: jax.Array, old: jax.Array) -> jax.Array:
        """New values for the touched slots, as `put` takes them. `old` is from `take`."""
        return new

    def fuses(self, array: jax.Array) -> bool:
        """Whether `fused_write` can read and write this array, by these slots."""
        return False

    @abc.abstractmethod
    def take(self, array: jax.Array) -> jax.Array:
        """The row of `array` for each slot."""

    @abc.abstractmethod
    def put(self, array: jax.Array, rows: jax.Array) -> Write:
        """`array` with its touched rows replaced, by `rows` of its dtype from `as_stored`."""

    @abc.abstractmethod
    def update(self, rows: jax.Array) -> Write | jax.Array:
        """An update, by rows or dense, that adds these rows, one a slot, to the touched rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Gathered(Touched):
    merged: Rows

    def fuses(self, array: jax.Array) -> bool:
        return can_fuse(self.given, array)

    def take(self, array: jax.Array) -> jax.Array:
        return take(array, self.merged.indices)

    def put(self, array: jax.Array, rows: jax.Array) -> Write:
        ids = self.merged.indices + ready_of(self.given)
        return _scatter(rows, lambda rows, ready: put(array, ids + ready, rows))

    def update(self, rows: jax.Array) -> Write:
        return update_write(self.merged._with(rows)._after(ready_of(self.given)))


class _Masked(Touched):
    def as_stored(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return self._where_touched(new, cast(old, new.dtype))

    def take(self, array: jax.Array) -> jax.Array:
        return array

    def put(self, array: jax.Array, rows: jax.Array) -> Write:
        return Write(rows)

    def update(self, rows: jax.Array) -> Write | jax.Array:
        if not isinstance(self.given, Repeats):  # The caller gave `Rows`, and expects them back.
            merged = self.given._merged()
            return update_write(merged._with(take(rows, merged.indices)))
        return self._where_touched(rows, jnp.zeros_like(rows))

    def _where_touched(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(lax.expand_dims(self.real, range(1, new.ndim)), new, old)


def update_write(update: Rows) -> Write:
    """The update itself, with indices that wait for the other writes' values."""
    if isinstance(update, Repeats):
        values = [term.values for term in update.terms]
        return _scatter(values, lambda values, ready: update._with_terms(values)._after(ready))

    def finish(values: jax.Array, ready: jax.Array) -> Rows:
        return Rows._of(update.indices + ready, values, update.shape, merged=update._is_merged)

    return _scatter(update.values, finish)


def add_rows(table: jax.Array, update: Rows) -> Write:
    """`table + update` in the table's dtype, rounded once as the dense sum would be."""
    table = jnp.asarray(table)
    if can_fuse(update, table):
        return _add_fused(table, update)
    if wide(jnp.result_type(table.dtype, update.dtype)) != table.dtype:
        # Added one at a time to a narrower table, small repeats would each be rounded away.
        touched = Touched.of(update)
        old = touched.take(table)
        return touched.put(table, touched.as_stored(cast(old + touched.gradient, table.dtype), old))
    terms = update._terms()

    def finish(values: list[jax.Array], ready: jax.Array) -> jax.Array:
        total = table
        for (places, _), x in zip(terms, values, strict=True):
            total = add_at(total, places.in_rows(places.rows + ready + ready_of(update)), x)
        return total

    return _scatter([term.values for term in terms], finish)


def _add_fused(table: jax.Array, update: Rows) -> Write:
    def add(entry: jax.Array, old: list[jax.Array], _: list[jax.Array]) -> list[jax.Array]:
        return [cast(old[0] + entry, table.dtype)]

    slots = min(sum(term.places.count for term in update._terms()), len(table))
    write = fused_write(add, update, slots, [table], [], written=1)
    return _scatter(write.values, lambda values, ready: write.finish(values, ready)[0])


def _scatter(values: PyTree, finish: Callable[[PyTree, jax.Array], PyTree]) -> Write:
    """A write of rows, which waits for them in the shape in which XLA scatters them.

    That has an axis of length 1 for the row. In any other shape, they would be stored twice.
    """

    def finish_flat(values: PyTree, ready: jax.Array) -> PyTree:
        return finish(jax.tree.map(lambda x: lax.squeeze(x, (1,)), values), ready)

    return Write(jax.tree.map(lambda x: lax.expand_dims(x, (1,)), values), finish_flat)
