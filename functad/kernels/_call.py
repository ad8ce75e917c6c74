"""One pass of a stencil over flat operands, and what their axes mean."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from functad.kernels._cell import Cell

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """The parameters of a stencil primitive.

    Operands are the shared leaves, the fields and, going back, the cotangents of the outputs marked
    in `given`. Results are the cell's outputs or, going back, the gradients marked in `wanted`.
    Each `vmap`, outermost first, has an entry in `mapped` that marks the operands to which it adds
    a leading axis. Every result has all those axes.
    """

    cell: Cell
    backend: str
    given: tuple[bool, ...] | None = None
    wanted: tuple[bool, ...] = ()
    mapped: tuple[tuple[bool, ...], ...] = ()

    @property
    def backward(self) -> bool:
        return self.given is not None

    @property
    def fields(self) -> range:
        """The positions of the fields among the operands."""
        return range(self.cell.num_shared, len(self.cell.jaxpr.in_avals))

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
            found = dict(zip(self.operand_axes(i), x.shape, strict=False)) | found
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
