"""The program of one cell: what the front end hands to a backend.

A backend is an object with two plain traceable functions, which are never differentiated:

    forward(cell, shared, fields) -> one array an output, of shape grid + the leaf's shape
    backward(cell, shared, fields, cotangents, wanted) -> one gradient for each of shared + fields

Fields are unpadded, of shape grid + channels. A cotangent is `None` where it is zero or the output
is not float, and a gradient is `None` where `wanted` is false.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import core

from functad.core import Carrier, equations
from functad.kernels._boundary import Field


def is_symbolic(shape: Iterable[Any]) -> bool:
    """Whether a size is unknown, as under `jax.export` with symbolic shapes."""
    return any(map(jax.export.is_symbolic_dim, shape))


@dataclasses.dataclass(frozen=True)
class Cell(Carrier):
    """A function of one cell, traced.

    `jaxpr` has no constants. It takes `num_shared` leaves that all cells share, closed-over values
    included, and then one window a field, of shape `window + channels`. It gives the leaves of the
    cell's result. Cells are equal if they hold the same jaxpr object and the same options.
    """

    jaxpr: core.ClosedJaxpr
    num_shared: int
    radius: tuple[int, ...]
    fields: tuple[Field, ...]  # One for each window.

    @property
    def ndim(self) -> int:
        """The number of grid axes."""
        return len(self.radius)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(2 * r + 1 for r in self.radius)

    @property
    def shared_avals(self) -> list[Any]:
        return list(self.jaxpr.in_avals[: self.num_shared])

    @property
    def window_avals(self) -> list[Any]:
        return list(self.jaxpr.in_avals[self.num_shared :])

    @property
    def out_avals(self) -> list[Any]:
        return list(self.jaxpr.out_avals)

    @property
    def is_symbolic(self) -> bool:
        """Whether any of the cell's values has a symbolic shape."""
        inner = (v.aval for eqn in equations(self.jaxpr) for v in eqn.outvars)
        return any(is_symbolic(getattr(a, "shape", ())) for a in (*self.jaxpr.in_avals, *inner))

    def __repr__(self) -> str:
        return f"Cell(radius={self.radius}, fields={self.fields})"
