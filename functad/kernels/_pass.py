"""One pass of a stencil over flat operands, and what their axes mean."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from functad.core import ByValue, Carrier, Flags
from functad.kernels._boundary import Field
from functad.kernels._cell import Cell

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Origin(Carrier):
    """For a pass that computes tangents: the pass whose derivative it is."""

    spec: "Pass"
    primals: tuple[int, ...]  # For each operand of that pass, its place among ours,
    tangents: tuple[int | None, ...]  # and the place of its tangent.
    moved: Flags  # Which results of that pass have a tangent: one of our results.


@dataclasses.dataclass(frozen=True, eq=False)
class Pass(ByValue):
    """The parameter of a stencil's primitives: one pass over the grid, forward or backward.

    Operands are the shared leaves, the fields and, going back, the cotangents of the outputs marked
    in `given`. Results are the cell's outputs or, going back, the gradients marked in `wanted`.
    Each `vmap`, outermost first, has an entry in `mapped` that marks the operands to which it adds
    a leading axis. Every result has all those axes.
    """

    cell: Cell
    backend: str
    given: Flags | None = None
    wanted: Flags = ()
    mapped: tuple[Flags, ...] = ()
    pullback: core.ClosedJaxpr | None = None  # What custom rules compute, to tell two cells apart.
    origin: Origin | None = None

    def under_vmap(self, batched: Flags) -> "Pass":
        """The pass with one more batch axis, outermost, which these operands have."""
        origin = self.origin
        if origin is not None:
            marks = tuple(batched[i] for i in origin.primals)
            origin = dataclasses.replace(origin, spec=origin.spec.under_vmap(marks))
        return dataclasses.replace(self, mapped=(batched, *self.mapped), origin=origin)

    @property
    def backward(self) -> bool:
        return self.given is not None

    @property
    def fields(self) -> range:
        """The positions of the fields among the operands."""
        return range(self.cell.num_shared, len(self.cell.jaxpr.in_avals))

    @property
    def cotangent_field(self) -> Field:
        """A boundary for a cotangent that a cell reads. Any does: it reads only its own entry."""
        return self.cell.fields[0].tangent()

    def field(self, i: int) -> Field | None:
        """The boundary of an operand, or None if all cells share it."""
        if i < self.fields.start:
            return None
        return self.cell.fields[i - self.fields.start] if i in self.fields else self.cotangent_field

    @property
    def grid_axes(self) -> Axes:
        return tuple(f"grid{axis}" for axis in range(self.cell.ndim))

    @property
    def batch_axes(self) -> Axes:
        return tuple(f"batch{level}" for level in range(len(self.mapped)))

    @property
    def sources(self) -> list[int]:
        """For each gradient, the position of the operand that it is for."""
        return [i for i, want in enumerate(self.wanted) if want]

    def operand_axes(self, i: int) -> Axes:
        """Names for an operand's leading axes. Equal names mark axes that run together."""
        batch = tuple(a for a, marks in zip(self.batch_axes, self.mapped, strict=True) if marks[i])
        return batch + (self.grid_axes if i >= self.cell.num_shared else ())

    def result_axes(self) -> list[Axes]:
        if not self.backward:
            return [self.batch_axes + self.grid_axes] * len(self.cell.out_avals)
        return [self.batch_axes + self.grid_axes * (i in self.fields) for i in self.sources]

    def sizes(self, operands: Sequence[Any]) -> dict[str, int]:
        """The length of each named axis."""
        found: dict[str, int] = {}
        for i, x in enumerate(operands):
            found = dict(zip(self.operand_axes(i), np.shape(x), strict=False)) | found
        return found

    def result_types(self, operands: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each result."""
        sizes = self.sizes(operands)
        tails = [(aval.shape, aval.dtype) for aval in self.cell.out_avals]
        if self.backward:
            tails = [
                (operands[i].shape[len(self.operand_axes(i)) :], operands[i].dtype)
                for i in self.sources
            ]
        return [
            ((*(sizes[a] for a in axes), *shape), dtype)
            for axes, (shape, dtype) in zip(self.result_axes(), tails, strict=True)
        ]
