"""`Rows`: a table's gradient, as only the rows that are not zero.

A `Rows` stands for the sum of its *slots*, each an index and a row of values. It is *merged* if its
indices are ascending and distinct, as they are in a gradient. JAX can take a `Rows` apart and build
another from the pieces, which it may have joined end to end (`all_gather`), stacked (`vmap`) or
left without indices (`jvp`). So nothing is assumed of one that JAX has built. Whatever uses it
checks its shapes, and merges it again if repeats would matter.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from functad.core import wide
from functad.sparse._guard import guard_for, taken_back
from functad.sparse._merge import Term, merge, sum_terms
from functad.sparse._sharding import replicated
from functad.sparse._sizes import clamped, index_dtype, is_static
from functad.sparse._table import Places
from functad.tree import FREE, LAYOUT, Node, Whole, describe, is_traced, is_tracer

if TYPE_CHECKING:
    import scipy.sparse


class _RowsNode(Node):
    """What functad's own transforms see of `Rows`. They need no guard, and store none.

    The indices are layout, as the offsets of a `Ragged` are: a tangent or a gradient keeps them.
    """

    def split(self, x: "Rows") -> tuple[Sequence[jax.Array], Hashable]:
        return [x.indices, x.values], x.shape

    def build(self, aux: tuple[int, ...], children: list[jax.Array]) -> "Rows":
        return Rows._of(children[0], children[1], aux)

    def keys(self, aux: tuple[int, ...]) -> Sequence[Hashable]:
        return [GetAttrKey("indices"), GetAttrKey("values")]

    def roles(self, aux: tuple[int, ...]) -> Sequence[int]:
        return [LAYOUT, FREE]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows(Whole):
    """An array of `shape` that is zero outside some rows. A pytree, and one leaf to `fd.tree`.

    Attributes:
        indices: The rows, ascending and each once, then padded with `shape[0]`.
        values: One row for each index; zero in the padding.
        shape: The shape of the table.

    `Rows` can be added, and multiplied or divided by a scalar. Those that you build yourself may
    have their indices in any order, and repeated: repeats are summed, and an index outside
    the table, even a negative one, is padding. Arithmetic through `jax.tree` is an error.

    >>> rows = fd.grad(lambda e: e[jnp.array([7, 1, 7])].sum(), sparse=True)(jnp.ones((10, 1)))
    >>> rows.indices.tolist(), (0.5 * rows).values.tolist()
    ([1, 7, 10], [[0.5], [1.0], [0.0]])
    """

    indices: jax.Array
    values: jax.Array
    shape: tuple[int, ...]

    functad_node = _RowsNode
    functad_guarded = True  # `fd.tree.wrap` leaves it whole.
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to `__rmul__`.
    _is_merged = False  # True only if it is known to be.

    def __init__(
        self, indices: ArrayLike | Sequence, values: ArrayLike | Sequence, shape: Sequence[int]
    ) -> None:
        shape = tuple(int(n) if is_static(n) else n for n in shape)
        ids = _as_array(indices)
        rows = _as_array(values)
        is_vector = ids.ndim == 1 and (jnp.issubdtype(ids.dtype, jnp.integer) or ids.size == 0)
        if not is_vector or not shape or rows.shape != (ids.size, *shape[1:]):
            raise ValueError(
                f"Rows of a table of shape {shape} got indices {describe(ids)} and values "
                f"{describe(rows)}. Pass a vector of integers, and one row of the table for each."
            )
        given = Rows._of(_row_numbers(ids, shape[0]), _on_device(rows), shape)
        vars(self).update(vars(given._merged()))

    @staticmethod
    def _of(
        indices: jax.Array, values: jax.Array, shape: tuple[int, ...], *, merged: bool = False
    ) -> "Rows":
        """`Rows` of these parts as they are."""
        self = object.__new__(Rows)
        vars(self).update(indices=indices, values=values, shape=shape, _is_merged=merged)
        return self

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __add__(self, other: "Rows | int") -> "Rows":
        if type(other) in (int, float) and other == 0:  # The start of Python's `sum`.
            return self
        if not isinstance(other, Rows) or other.shape != self.shape:
            raise TypeError(
                f"Cannot add {describe(other)} to Rows of shape {self.shape}. Add Rows of the same "
                "shape, update a table with fd.apply_updates, or call .todense() first."
            )
        if self._stack() != other._stack():
            raise ValueError(
                f"Cannot add Rows that are stacked differently: the leading axes are "
                f"{self._stack()} and {other._stack()}. Add them inside the vmap or scan."
            )

        def add(first: Rows, second: Rows) -> Rows:
            terms = [*first._terms(), *second._terms()]
            return merged_rows(terms, self.shape, jnp.result_type(first.dtype, second.dtype))

        return _for_each(add, self, other)

    __radd__ = __add__

    def __mul__(self, scale: ArrayLike) -> "Rows":
        self._stack()
        return self._with(self.values * _scalar(scale))

    __rmul__ = __mul__

    def __truediv__(self, scale: ArrayLike) -> "Rows":
        self._stack()
        return self._with(self.values / _scalar(scale))

    def __neg__(self) -> "Rows":
        return self * -1

    def __sub__(self, other: "Rows") -> "Rows":
        return self + -other

    def todense(self) -> jax.Array:
        """The whole array. For `Rows` that `vmap` or `scan` has stacked, a stack of such arrays."""
        return _for_each(lambda rows: sum_terms(rows._terms(), self.shape, self.dtype), self)

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """A `scipy.sparse.csr_array`, with the axes after the first flattened into columns.

        Values narrower than float32, which SciPy lacks, are widened.
        """
        from scipy import sparse

        self._refuse_stack("The argument of to_scipy")
        count = self.shape[0]
        width = math.prod(self.shape[1:])
        indices = np.asarray(self.indices)
        real = (indices >= 0) & (indices < count)
        values = np.asarray(self.values)[real].astype(wide(self.dtype))
        rows = np.repeat(indices[real], width)
        columns = np.tile(np.arange(width), real.sum())
        return sparse.csr_array((values.ravel(), (rows, columns)), shape=(count, width))

    # The rest is for functad's own use.

    def _stack(self, name: str = "This value") -> tuple[int, ...]:
        """The leading axes along which JAX has stacked these. Raises if the parts do not fit."""
        indices = self.indices
        if not is_traced(indices) or not jnp.issubdtype(jnp.result_type(indices), jnp.integer):
            raise TypeError(
                f"{name} is Rows whose indices are {describe(indices)}, and no integers. JAX gives "
                "a tangent no indices: use fd.jvp, or fd.Rows(primal.indices, tangent.values, "
                "primal.shape). To cast Rows, cast only its values."
            )
        slots_last = indices.ndim > 0 and np.shape(self._guard())[:-1] == indices.shape[:-1]
        if not slots_last or np.shape(self.values) != (*indices.shape, *self.shape[1:]):
            raise ValueError(
                f"{name} is Rows of a table of shape {self.shape}, but a transform has left it "
                f"with indices {describe(indices)} and values {describe(self.values)}, and its "
                "slots are no longer followed by its rows. Stack Rows along axis 0 only, or call "
                ".todense() inside the transform."
            )
        return indices.shape[:-1]

    def _refuse_stack(self, name: str) -> None:
        if stack := self._stack(name):
            raise ValueError(
                f"{name} is a stack of Rows with the leading axes {stack}, as vmap and scan make, "
                "but only one can be used here. Use it inside the transform, or sum the stack: "
                "fd.Rows(r.indices.ravel(), r.values.reshape(-1, *r.shape[1:]), r.shape)."
            )

    def _guard(self) -> Any:
        """The guard leaf: the one that JAX gave back, or else a new one that fits the indices."""
        parts = vars(self)
        return parts["_given_guard"] if "_given_guard" in parts else guard_for(self.indices)

    def _terms(self) -> list[Term]:
        """Terms whose sum this is. They may repeat rows, and hold anything in their padding."""
        rows = replicated(jnp.asarray(self.indices))
        if not self._is_merged:
            rows = _row_numbers(rows, self.shape[0])
        return [Term(Places.whole_rows(rows, self.shape), replicated(jnp.asarray(self.values)))]

    def _merged(self) -> "Rows":
        """The same array with each row once, in as many slots."""
        if self._is_merged:
            return self
        return merged_rows(self._terms(), self.shape, self.dtype, self.indices.size)

    def _with(self, values: jax.Array) -> "Rows":
        """The same rows with other values. The padding stays zero whatever is given for it."""
        real = jnp.expand_dims(self.indices < self.shape[0], range(1 - self.ndim, 0))
        zeroed = jnp.where(real, values, jnp.zeros((), values.dtype))
        return Rows._of(self.indices, zeroed, self.shape, merged=self._is_merged)

    def _with_terms(self, values: Sequence[jax.Array]) -> "Rows":
        """The same places with other values, one array for each of `_terms()`."""
        return self._with(*values)

    def _after(self, ready: jax.Array | int) -> "Rows":
        """The same, but a write to these rows waits for `ready`, a zero from `wait_for`."""
        return Rows._of(self.indices + ready, self.values, self.shape, merged=self._is_merged)


def merged_rows(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype, slots: int | None = None
) -> Rows:
    """The sum of the terms. By default it has a slot for each place, up to the table's length."""
    if slots is None:
        slots = jax.core.min_dim(sum(term.places.count for term in terms), shape[0])
    indices, values = merge(terms, shape, dtype, slots)
    return Rows._of(indices, values, shape, merged=True)


def _for_each(fun: Callable[..., Any], *stacks: Rows) -> Any:
    """`fun` of each `Rows` in stacks of one shape, stacked alike."""
    for _ in stacks[0]._stack():
        fun = jax.vmap(fun)
    return fun(*stacks)


def _scalar(x: ArrayLike) -> ArrayLike:
    if not (isinstance(x, int) or is_traced(x) or not is_static(x)) or np.ndim(x):  # type: ignore
        raise TypeError(
            f"Rows can be scaled by a scalar, but not by {describe(x)}. Work on .values instead."
        )
    return x


def _as_array(x: ArrayLike | Sequence) -> jax.Array | np.ndarray:
    """`x` as an array. Host data stays in NumPy, since JAX would cut its integers to 32 bits."""
    leaves = jax.tree.leaves(x)
    on_device = any(isinstance(leaf, jax.Array) or is_tracer(leaf) for leaf in leaves)
    return jnp.asarray(x) if on_device else np.asarray(x)


def _on_device(values: jax.Array | np.ndarray) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    narrowed = dtype != values.dtype and jnp.issubdtype(dtype, jnp.integer)
    if narrowed and (values.astype(dtype) != values).any():
        raise ValueError(
            f"The values of Rows are {describe(values)}, and some do not fit {dtype}. Turn on "
            "jax_enable_x64, or pass floats."
        )
    return jnp.asarray(values)


def _row_numbers(indices: jax.Array | np.ndarray, count: int) -> jax.Array:
    """Indices of any integer dtype as row numbers, with those outside the table as padding."""
    dtype = index_dtype(count)
    if indices.size == 0:
        return jnp.asarray(indices, dtype)
    if isinstance(indices, np.ndarray):
        fits = (indices >= 0) & (indices <= np.iinfo(dtype).max)
        indices = np.where(fits, indices.astype(dtype), -1)
    rows, inside = clamped(jnp.asarray(indices), count)
    return jnp.where(inside, rows, count)


def _flatten(rows: Rows) -> tuple[list[tuple[Hashable, object]], tuple[int, ...]]:
    # The guard comes first, so that it fails before any work is done on the others.
    leaves = {"guard": rows._guard(), "indices": rows.indices, "values": rows.values}
    return [(GetAttrKey(name), leaf) for name, leaf in leaves.items()], rows.shape


def _unflatten(shape: tuple[int, ...], leaves: Iterable) -> Rows:
    guard, indices, values = taken_back(*leaves)
    rows = Rows._of(indices, values, shape)
    vars(rows)["_given_guard"] = guard
    return rows


jax.tree_util.register_pytree_with_keys(Rows, _flatten, _unflatten)
jax.export.register_pytree_node_serialization(
    Rows,
    serialized_name="functad.Rows",
    serialize_auxdata=lambda shape: json.dumps(shape).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)
