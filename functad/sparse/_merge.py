"""Sum the gradients of lookups that read the same row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.codegen import with_kernel
from functad.core import abstract, cast, wide
from functad.sparse._native import as_matrix, suits
from functad.sparse._sizes import is_static
from functad.sparse._table import Block, Places, add_at, put

_MOST_LISTS = 4  # A kernel asks of each row which list it is in. With more, joining is cheaper.


class Term(NamedTuple):
    """An array of a table's shape that is zero but for `values`, summed at a list of places."""

    places: Places
    values: jax.Array


def sum_terms(terms: Sequence[Term], shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """The sum of the terms, as an array of this shape and dtype."""
    if wide(dtype) != dtype and len(terms) == 1 and _is_few_entries(terms[0].places, shape):
        return _sum_by_entry(terms[0], shape, dtype)
    # In half precision, the sum would stop growing after a few hundred repeats.
    total = jnp.zeros(shape, wide(dtype))
    for term in terms:
        total = add_at(total, *term)
    return total.astype(dtype)


def _is_few_entries(places: Places, shape: tuple[int, ...]) -> bool:
    """Whether the places are few, and each is `table[i, j, ...]` for two or more leading axes."""
    depth = len(places.block.axes)
    if depth == 1 or places.block.shape != (1,) * (depth - 1) + shape[depth:]:
        return False
    entries = math.prod(shape[:depth])
    return is_static(entries, places.count) and 4 * places.count < entries < 2**30


def _sum_by_entry(term: Term, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """Merge the entries as the rows of a longer table, so that only they are held in float32."""
    depth = len(term.places.block.axes)
    long_shape = (math.prod(shape[:depth]), *shape[depth:])
    strides = [math.prod(shape[axis + 1 : depth]) for axis in range(depth)]
    ids = (term.places.corners * np.array(strides, np.int32)).sum(-1, dtype=jnp.int32)
    ids = jnp.where(term.places.rows < shape[0], ids, long_shape[0])
    values = term.values.reshape(ids.size, *long_shape[1:])
    ids, sums = merge(
        [Term(Places.whole_rows(ids, long_shape), values)], long_shape, dtype, ids.size
    )
    return put(jnp.zeros(long_shape, dtype), ids, sums).reshape(shape)


@jax.jit(static_argnames=("shape", "dtype", "slots"))
def merge(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: jnp.dtype, slots: int
) -> tuple[jax.Array, jax.Array]:
    """The rows that the terms touch, ascending and then padded to `slots`, and the sum in each."""
    if not is_plain_rows(terms, shape) or not jnp.issubdtype(dtype, jnp.floating):
        return _merge_by_sorting(terms, shape, dtype, slots)
    values = [cast(term.values, wide(dtype)) for term in terms]
    ids, sums = _merge_p.bind(row_numbers(terms), *values, shape=shape, slots=slots)
    return ids, sums.astype(dtype)


def row_numbers(terms: Sequence[Term]) -> jax.Array:
    return jnp.concatenate([term.places.rows for term in terms])


def is_plain_rows(terms: Sequence[Term], shape: tuple[int, ...]) -> bool:
    """Whether the terms are a few lists of whole rows, of a kind that a kernel can sum."""
    whole = Block((0,), shape[1:])
    return (
        len(terms) <= _MOST_LISTS
        and is_static(shape[0])
        and 0 < shape[0] < 2**31
        and all(p.block == whole and p.corners.ndim == 2 and suits(p.corners, x) for p, x in terms)
    )


def merge_plainly(
    ids: jax.Array, *values: jax.Array, shape: tuple[int, ...], slots: int
) -> Sequence[jax.Array]:
    """`merge` in plain JAX, for whole rows whose numbers are given end to end."""
    terms = [Term(Places.whole_rows(ids, shape), jnp.concatenate(values))]
    return _merge_by_sorting(terms, shape, values[0].dtype, slots)


def _merge_natively(
    ids: jax.Array, *values: jax.Array, shape: tuple[int, ...], slots: int
) -> Sequence[jax.Array]:
    from functad.codegen import native

    groups = native.group_rows(ids, shape[0], slots)
    unchanged = jax.make_jaxpr(lambda total: total)(abstract(values[0], ()))
    matrices = [as_matrix(x) for x in values]
    [sums] = native.update_rows(unchanged, groups, matrices, [], [], written=0)
    return groups.rows, sums.reshape(slots, *shape[1:])


_merge_p = with_kernel("functad_merge_rows", merge_plainly, _merge_natively)


def _merge_by_sorting(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: jnp.dtype, slots: int
) -> tuple[jax.Array, jax.Array]:
    ids = row_numbers(terms)
    if slots == 0:
        return ids[:0], jnp.zeros((0, *shape[1:]), dtype)
    distinct, targets = _distinct(ids, shape[0], slots)
    targets = jnp.where(ids < shape[0], targets, slots)  # Padding stays out of every sum.
    shares = lax.split(targets, [term.places.count for term in terms])
    moved = [
        Term(term.places.in_rows(rows), term.values)
        for term, rows in zip(terms, shares, strict=True)
    ]
    return distinct, sum_terms(moved, (slots, *shape[1:]), dtype)


def _distinct(ids: jax.Array, padding: int, slots: int) -> tuple[jax.Array, jax.Array]:
    """As `jnp.unique` with `return_inverse`, `size` and `fill_value`, but faster."""

    def without_repeats(ascending: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_first = jnp.concatenate([jnp.ones(1, bool), ascending[1:] != ascending[:-1]])
        ranks = jnp.cumsum(is_first, dtype=ids.dtype) - 1
        return jnp.full(slots, padding, ids.dtype).at[ranks].set(ascending, mode="drop"), ranks

    def by_search(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """On a CPU, sorting one array and searching it takes half the time of sorting pairs."""
        distinct, _ = without_repeats(lax.sort(ids, is_stable=False))
        return distinct, jnp.searchsorted(distinct, ids, method="scan").astype(ids.dtype)

    def by_pairs(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        ascending, order = lax.sort_key_val(ids, lax.iota(ids.dtype, ids.size))
        distinct, ranks = without_repeats(ascending)
        return distinct, jnp.zeros_like(ranks).at[order].set(ranks, unique_indices=True)

    if not is_static(slots):  # The search must know how many halvings it takes.
        return by_pairs(ids)
    return lax.platform_dependent(ids, cpu=by_search, default=by_pairs)
