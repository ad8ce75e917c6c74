"""Sum a gradient's repeats and update its rows in several arrays, all as one operation.

On one CPU that is one kernel, which reads and writes each touched row once. XLA would gather each
array's rows into a copy, compute on the copies, and scatter them back.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.codegen import with_kernel
from functad.core import abstract, cast, evaluate, wait_for, wide
from functad.sparse._merge import is_plain_rows, merge_plainly, row_numbers
from functad.sparse._native import as_matrix, suits
from functad.sparse._order import Write
from functad.sparse._repeats import ready_of
from functad.sparse._rows import Rows
from functad.sparse._table import put, take

Formula = Callable[[jax.Array, list[jax.Array], list[jax.Array]], list[jax.Array]]
"""A function of scalars: the gradient's entry, and those of the tables and the other arrays."""


def can_fuse(gradient: Rows, *tables: jax.Array) -> bool:
    """Whether `fused_write` takes these, and is likely to run as a kernel."""
    terms = gradient._terms()
    return (
        is_plain_rows(terms, gradient.shape)
        and suits(terms[0].places.corners, *tables)
        and all(jnp.shape(x) == gradient.shape for x in tables)
    )


def fused_write(
    formula: Formula,
    gradient: Rows,
    slots: int,
    tables: Sequence[jax.Array],
    others: Sequence[jax.Array],
    written: int,
) -> Write:
    """Replace the touched entries of the first `written` tables by the formula's first results.

    Any further result comes as an array with a row for each of the merged gradient's `slots`.
    `others` broadcast to the shape of such an array.
    """
    terms = gradient._terms()

    def on_scalars(total: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        entry = total.astype(gradient.dtype)
        return formula(entry, list(rest[: len(tables)]), list(rest[len(tables) :]))

    def finish(waited: list[jax.Array], ready: jax.Array) -> list[jax.Array]:
        values = [cast(x, wide(gradient.dtype)) for x in waited[: len(terms)]]
        arrays = [*tables, *waited[len(terms) :]]
        return _update_p.bind(
            ready + ready_of(gradient),
            row_numbers(terms),
            *values,
            *arrays,
            formula=jax.make_jaxpr(on_scalars)(*(abstract(x, ()) for x in (values[0], *arrays))),
            slots=slots,
            lists=len(terms),
            tables=len(tables),
            written=written,
        )

    return Write([*(term.values for term in terms), *others], finish)


def _broadcastable(x: jax.Array, row: tuple[int, ...]) -> jax.Array:
    """A matrix whose axes are the slots and the entries of a row, or have length 1."""
    count = x.shape[0] if x.ndim else 1
    if math.prod(x.shape[1:]) == 1:
        return jnp.reshape(x, (count, 1))
    return as_matrix(jnp.broadcast_to(x, (count, *row)))


def _update_plainly(
    ready: jax.Array,
    ids: jax.Array,
    *operands: jax.Array,
    formula: core.ClosedJaxpr,
    slots: int,
    lists: int,
    tables: int,
    written: int,
) -> list[jax.Array]:
    arrays = operands[lists:]
    shape = arrays[0].shape
    ids, sums = merge_plainly(ids, *operands[:lists], shape=shape, slots=slots)
    rows = [sums, *(take(x, ids) for x in arrays[:tables]), *arrays[tables:]]
    on_rows = functools.partial(evaluate, formula)
    for _ in shape:
        on_rows = jax.vmap(on_rows)
    done, new = wait_for(on_rows([jnp.broadcast_to(x, sums.shape) for x in rows]))
    real = jnp.expand_dims(ids < shape[0], range(1, len(shape)))
    replaced = [put(arrays[i], ids + ready + done, new[i]) for i in range(written)]
    return [*replaced, *(jnp.where(real, x, jnp.zeros_like(x)) for x in new[written:])]


def _update_natively(
    ready: jax.Array,
    ids: jax.Array,
    *operands: jax.Array,
    formula: core.ClosedJaxpr,
    slots: int,
    lists: int,
    tables: int,
    written: int,
) -> list[jax.Array]:
    from functad.codegen import native

    arrays = operands[lists:]
    count, *row = arrays[0].shape
    results = native.update_rows(
        formula,
        native.group_rows(ids, count, slots),
        [as_matrix(x) for x in operands[:lists]],
        [as_matrix(x) for x in arrays[:tables]],
        [_broadcastable(x, tuple(row)) for x in arrays[tables:]],
        written,
        after=[ready],
    )
    return [x.reshape(len(x), *row) for x in results]


_update_p = with_kernel("functad_update_rows", _update_plainly, _update_natively)
