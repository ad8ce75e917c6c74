"""Let the elements of an item read its large arrays without a copy for each element.

An inner map repeats what differs by item for that item's elements. For a matrix of weights, as when
each item has its own gradient, that would be elements times weights. So a large array stays a
`Repeated`: the table with one row an item, and the row of each slot. An equation that reads one

- runs once a row, if nothing else in it differs by slot, as a transpose of the weights does;
- runs in *tiles*, if its other values are small, as in a matrix product or a lookup. A tile is some
  slots of one item, which share one copy of the row. There are about two tiles an item;
- or else gets the copies, which are then no larger than its result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from functad.core import abstract, fill, only, rebind
from functad.seq import _scope
from functad.seq._batched import are_batched
from functad.seq._collective import Collective
from functad.seq._columns import Array, arange, at, is_symbolic, lay_out, order_of, where
from functad.tree import is_inexact

LARGE = 128  # Entries in a row. Copies of a smaller one cost no more than a layer's activations.
CROWD = 3  # Slots for each row. With fewer, tiles would save nothing.
OUTWEIGH = 4  # Tiles are for a row this many times as large as what a slot has of its own.


class Repeated(NamedTuple):
    """Stands for `table[row]`. Outside the `vmap` of a map, `row` has an entry for each slot."""

    table: jax.Array
    row: jax.Array


Value = jax.Array | Repeated


def has_repeated(values: Sequence[Value]) -> bool:
    return any(isinstance(x, Repeated) for x in values)


def copied(x: Value) -> jax.Array:
    return at(*x) if isinstance(x, Repeated) else x


class Layout(NamedTuple):
    """How to pass values as arrays: each table in its place, and the distinct rows at the end."""

    rows: list[int | None]

    @staticmethod
    def of(values: Sequence[Value]) -> tuple["Layout", list[jax.Array], list[jax.Array]]:
        """The layout, the tables and plain values, and the rows."""
        rows = {id(x.row): x.row for x in values if isinstance(x, Repeated)}
        places = [[*rows].index(id(x.row)) if isinstance(x, Repeated) else None for x in values]
        tables = [x.table if isinstance(x, Repeated) else x for x in values]
        return Layout(places), tables, [*rows.values()]

    def values(self, arrays: Sequence[jax.Array]) -> list[Value]:
        rows = arrays[len(self.rows) :]
        pairs = zip(arrays, self.rows, strict=False)
        return [x if i is None else Repeated(x, rows[i]) for x, i in pairs]


def for_elements(values: Sequence[Value], by_item: Sequence[bool], owner: Array) -> list[Value]:
    """The values, with those that differ by item repeated for the slots that have these owners."""
    layout, tables, rows = Layout.of(values)
    moved = layout.values([*tables, *(at(row, owner) for row in rows)])

    def repeat(x: Value) -> Value:
        if isinstance(x, Repeated):
            return x
        if any(map(is_symbolic, (*x.shape, *owner.shape))) or not is_inexact(x):
            return at(x, owner)
        pays = math.prod(x.shape[1:]) >= LARGE and len(owner) >= CROWD * len(x)
        return Repeated(x, owner) if pays else at(x, owner)  # type: ignore

    return [repeat(x) if flag else x for x, flag in zip(moved, by_item, strict=True)]


def with_live_rows(x: Repeated, live: Array) -> Repeated:
    """Put a copy in each row that no live slot reads, as `_slots.py` does for slots."""
    read = jnp.zeros(len(x.table), bool).at[x.row].max(live, mode="drop")
    first = at(jax.lax.stop_gradient(x.table), jnp.argmax(read))
    return Repeated(where(read, x.table, first), x.row)


def pass_on(op: Collective, inputs: Sequence[Value]) -> list[jax.Array]:
    """Call a collective whose `run` takes a `Repeated` as a batched operand."""
    layout, tables, rows = Layout.of(inputs)

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        flags = [flag or i is not None for flag, i in zip(batched, layout.rows, strict=False)]
        return op.run(size, layout.values(operands), flags)  # type: ignore

    column_in = [*op.column_in, *[False] * len(rows)]
    return dataclasses.replace(op, run=run, column_in=column_in)(*tables, *rows)


def apply(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
    """The results of an equation of plain JAX in one slot. Call it directly under the `vmap`."""
    largest = max((x for x in inputs if isinstance(x, Repeated)), key=lambda x: x.table.size)
    by_row = [isinstance(x, Repeated) and x.row is largest.row for x in inputs]
    arrays = [x.table if on else copied(x) for x, on in zip(inputs, by_row, strict=True)]  # type: ignore
    by_slot = are_batched(arrays)

    def one_row(rows: list[jax.Array], others: list[jax.Array]) -> list[jax.Array]:
        return rebind(eqn, fill(rows, others))

    if not any(by_slot):
        tables = jax.vmap(one_row, (0, None))(only(arrays, by_row), arrays)
        return [Repeated(table, largest.row) for table in tables]
    out = [abstract(v.aval) for v in eqn.outvars]  # type: ignore
    others = [x for x, on in zip(arrays, by_slot, strict=True) if on]
    if largest.table[0].size < OUTWEIGH * sum(x.size for x in (*others, *out)):
        return list(rebind(eqn, [copied(x) for x in inputs]))

    def run(size: int, operands: list[jax.Array], _: list[bool]) -> list[jax.Array]:
        _item, row, *arrays = operands
        return _in_tiles(lambda xs: rebind(eqn, xs), row, arrays, by_row, by_slot)

    op = Collective(run, _scope.depth(), [False] * (2 + len(arrays)), [False] * len(out), out)
    return list(op(np.int32(0), largest.row, *arrays))


def _in_tiles(
    fun: Callable[[list[jax.Array]], list[jax.Array]],
    row: jax.Array,
    arrays: list[jax.Array],
    by_row: list[bool],
    by_slot: list[bool],
) -> list[jax.Array]:
    """`fun` for each slot, on that slot's `row` of the tables and its entry of the others."""
    count = len(arrays[by_row.index(True)])
    row = jnp.clip(row, 0, count - 1)
    slots, place = _tiles(row, count)
    tile_row = at(row, slots[:, 0])
    tiled = [
        at(x, tile_row) if is_table else at(x, slots) if differs else x
        for x, is_table, differs in zip(arrays, by_row, by_slot, strict=True)
    ]
    in_tile = jax.vmap(fun, ([0 if flag else None for flag in by_slot],))
    axes = [0 if any(flags) else None for flags in zip(by_row, by_slot, strict=True)]
    results = jax.vmap(in_tile, (axes,))(tiled)
    return [at(x.reshape(slots.size, *x.shape[2:]), place) for x in results]


def _tiles(row: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The slots of each tile, and the place of each slot. Spare places repeat a real slot."""
    size = len(row)
    width = -(-size // count)
    order = order_of(row, count)
    lengths = jnp.zeros(count, np.int32).at[row].add(1)
    ends = jnp.cumsum(lengths, dtype=np.int32)
    starts = ends - lengths
    tiles = lay_out(-(-lengths // width), size // width + count, None, size)
    first = at(starts, tiles.owner) + tiles.positions * width
    sorted_place = jnp.minimum(first[:, None] + arange(width), at(ends, tiles.owner)[:, None] - 1)
    rank = jnp.zeros(size, np.int32).at[order].set(arange(size))
    return at(order, sorted_place), at(tiles.offsets, row) * width + rank - at(starts, row)
