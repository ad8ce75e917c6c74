"""`Rows`: a table's gradient as the rows that are not zero."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.sparse._table import index_dtype
from functad.tree import Whole, describe, is_traced


@dataclasses.dataclass(frozen=True, eq=False)
class Rows(Whole):
    """An array of `shape` that is zero outside some rows. A pytree, and one leaf to `fd.tree`.

    Attributes:
        indices: The rows, ascending and each once, then padded with `shape[0]`.
        values: One row for each index; zero in the padding.
        shape: The shape of the table.

    `Rows` can be added, and multiplied or divided by a scalar. Those that you build yourself may
    have their indices in any order, and repeated: repeats are summed, and an index outside
    the table, even a negative one, is padding.

    >>> rows = fd.grad(lambda e: e[jnp.array([7, 1, 7])].sum(), sparse=True)(jnp.ones((10, 1)))
    >>> rows.indices.tolist(), (0.5 * rows).values.tolist()
    ([1, 7, 10], [[0.5], [1.0], [0.0]])
    """

    indices: jax.Array
    values: jax.Array
    shape: tuple[int, ...]

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to `__rmul__`.

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
        indices, values, shape = jnp.asarray(indices), jnp.asarray(values), tuple(map(int, shape))
        whole = indices.ndim == 1 and (
            jnp.issubdtype(indices.dtype, jnp.integer) or not len(indices)
        )
        if not whole or not shape or values.shape != (len(indices), *shape[1:]):
            raise ValueError(
                f"Rows of a table of shape {shape} got indices {describe(indices)} and values "
                f"{describe(values)}. Pass a vector of integers, and one row of the table for each."
            )
        vars(self).update(vars(merge(_checked(indices, shape[0]), values, shape, len(indices))))

    @classmethod
    def _of(cls, indices: Any, values: Any, shape: tuple[int, ...]) -> Self:
        self = object.__new__(cls)
        vars(self).update(indices=indices, values=values, shape=shape)
        return self

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _with(self, values: Any) -> Self:
        """The same rows with other values. The padding stays zero whatever is given for it."""
        real = jnp.expand_dims(self.indices < self.shape[0], range(-self.ndim + 1, 0))
        return self._of(self.indices, jnp.where(real, values, 0), self.shape)

    def __add__(self, other: Any) -> "Rows":
        if type(other) in (int, float) and other == 0:  # The start of Python's `sum`.
            return self
        if not isinstance(other, Rows) or other.shape != self.shape:
            raise TypeError(
                f"Cannot add {describe(other)} to Rows of shape {self.shape}. Add Rows of the same "
                "shape, update a table with fd.apply_updates, or call .todense() first."
            )
        indices = jnp.concatenate([self.indices, other.indices])
        return merge(indices, jnp.concatenate([self.values, other.values]), self.shape)

    __radd__ = __add__

    def __mul__(self, scale: Any) -> "Rows":
        return self._with(self.values * _scalar(scale))

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> "Rows":
        return self._with(self.values / _scalar(scale))

    def __neg__(self) -> "Rows":
        return self * -1

    def __sub__(self, other: "Rows") -> "Rows":
        return self + -other

    def todense(self) -> jax.Array:
        """The whole array. For `Rows` that `vmap` made, one such array an example."""
        dense = lambda i, v: jnp.zeros(self.shape, self.dtype).at[i].add(v, mode="drop")
        for _ in self.indices.shape[1:]:
            dense = jax.vmap(dense)
        return dense(self.indices, self.values)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`, with the axes after the first flattened into columns.

        Values narrower than float32, which SciPy lacks, are widened.
        """
        from scipy import sparse

        count, width = self.shape[0], math.prod(self.shape[1:])
        real = np.asarray(self.indices) < count
        rows = np.asarray(self.indices)[real]
        values = np.asarray(self.values)[real].astype(jnp.promote_types(self.dtype, "float32"))
        places = np.repeat(rows, width), np.tile(np.arange(width), len(rows))
        return sparse.csr_array((values.ravel(), places), shape=(count, width))


class Repeats(Rows):
    """Rows as they were looked up: in any order, repeated, and with anything in the padding.

    Only `train_step` sees these. Plain SGD can add them to the table without merging them.
    """


def _register(cls: type[Rows]) -> None:
    keys = [jax.tree_util.GetAttrKey(name) for name in ("indices", "values")]
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda rows: (list(zip(keys, (rows.indices, rows.values), strict=True)), rows.shape),
        lambda shape, parts: cls._of(*parts, shape=shape),
    )


_register(Rows)
_register(Repeats)


def _scalar(x: Any) -> Any:
    if not (isinstance(x, int) or is_traced(x)) or np.ndim(x):
        raise TypeError(
            f"Rows can be scaled by a scalar, but not by {describe(x)}. Work on .values instead."
        )
    return x


def _checked(indices: jax.Array, count: int) -> jax.Array:
    """Row numbers in the table's own type, with those outside it as padding."""
    if not indices.size:
        return indices.astype(index_dtype(count))
    inside = (indices >= 0) & (indices <= min(count - 1, jnp.iinfo(indices.dtype).max))
    return jnp.where(inside, indices.astype(index_dtype(count)), count)


def merge(ids: Any, values: Any, shape: tuple[int, ...], size: int | None = None) -> Rows:
    """Sum the rows that have one id. An id of `shape[0]` drops its row, even if that is NaN."""
    size = min(len(ids), shape[0]) if size is None else size
    return Rows._of(*_merge(ids, values, shape[0], size), shape=shape)


@jax.jit(static_argnums=(2, 3))
def _merge(ids: Any, values: Any, count: int, size: int) -> tuple[Any, Any]:
    if not size:
        return ids[:0], values[:0]

    def distinct(ascending: Any) -> tuple[Any, Any]:
        first = jnp.concatenate([jnp.ones(1, bool), ascending[1:] != ascending[:-1]])
        ranks = jnp.cumsum(first, dtype=ids.dtype) - 1
        return jnp.full(size, count, ids.dtype).at[ranks].set(ascending, mode="drop"), ranks

    def by_search(ids: Any) -> tuple[Any, Any]:
        """On a CPU, sorting one array and searching it takes half the time of sorting pairs."""
        unique, _ = distinct(lax.sort(ids, is_stable=False))
        return unique, jnp.searchsorted(unique, ids, method="scan").astype(ids.dtype)

    def by_pairs(ids: Any) -> tuple[Any, Any]:
        ascending, order = lax.sort_key_val(ids, lax.iota(ids.dtype, len(ids)))
        unique, ranks = distinct(ascending)
        return unique, jnp.zeros_like(ranks).at[order].set(ranks, unique_indices=True)

    unique, slots = lax.platform_dependent(ids, cpu=by_search, default=by_pairs)
    slots = jnp.where(ids < count, slots, size)
    # A sum in half precision would stop growing after a few hundred repeats.
    wide = values.astype(jnp.promote_types(values.dtype, "float32"))
    sums = jnp.zeros((size, *values.shape[1:]), wide.dtype).at[slots].add(wide, mode="drop")
    return unique, sums.astype(values.dtype)
