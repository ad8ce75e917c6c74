"""`Repeats`: the form in which a table's gradient goes from the loss to the optimiser."""

import functools
from collections.abc import Hashable, Sequence
from typing import Self

import jax
import numpy as np

from functad.sparse._merge import Term
from functad.sparse._rows import Rows, merged_rows
from functad.tree import RecordNode


@jax.tree_util.register_pytree_node_class
class Repeats(Rows):
    """The gradient of each lookup as it came, before any repeated rows have been summed.

    Only `train_step` sees these. Plain SGD can add them straight to the table, so it sorts nothing
    and, for a lookup such as `table[i, j]`, touches only the entries that were read. Any other code
    can treat them as `Rows`: `indices` and `values` merge them.
    """

    terms: list[Term]
    ready: jax.Array
    """A zero from `wait_for`. It is kept apart so that merging need not wait, but only writing."""

    functad_node = staticmethod(functools.partial(RecordNode, kept=frozenset({"shape", "_dtype"})))

    def __init__(
        self, terms: Sequence[Term], ready: jax.Array, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        vars(self).update(terms=list(terms), ready=ready, shape=shape, _dtype=dtype)

    def tree_flatten(self) -> tuple[tuple, Hashable]:
        return (self.terms, self.ready), (self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, aux: tuple, children: Sequence) -> Self:
        return cls(*children, *aux)

    @property
    def indices(self) -> jax.Array:  # type: ignore
        return self._merged().indices

    @property
    def values(self) -> jax.Array:  # type: ignore
        return self._merged().values

    @property
    def dtype(self) -> np.dtype:
        """The table's. The terms are in float32 at least, since they have yet to be summed."""
        return vars(self)["_dtype"]

    def _stack(self, name: str = "This value") -> tuple[int, ...]:
        return self.terms[0].places.corners.shape[:-2]

    def _terms(self) -> list[Term]:
        return self.terms

    def _merged(self) -> Rows:
        return merged_rows(self.terms, self.shape, self.dtype)

    def _with(self, values: jax.Array) -> Rows:
        return self._merged()._with(values)

    def _with_terms(self, values: Sequence[jax.Array]) -> Rows:
        terms = [Term(term.places, x) for term, x in zip(self.terms, values, strict=True)]
        return Repeats(terms, self.ready, self.shape, values[0].dtype)

    def _after(self, ready: jax.Array | int) -> Rows:
        return Repeats(self.terms, self.ready + ready, self.shape, self.dtype)


def ready_of(rows: Rows) -> jax.Array | int:
    """What a write to these rows must wait for, beyond their indices."""
    return rows.ready if isinstance(rows, Repeats) else 0
