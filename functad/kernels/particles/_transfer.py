"""One pass over the particles: what the front end hands to a backend.

A value is shared by all particles, belongs to one particle, or lies on the grid. Each kind can be
read and each can be written, and writing is the transpose of reading:

| role     | as an input, a particle sees | as a result, what the particles give is |
|----------|------------------------------|-----------------------------------------|
| SHARED   | the whole value              | summed                                  |
| PARTICLE | its own row                  | stacked                                 |
| GRID     | the window at its corner     | added to the windows at their corners   |

So `to_grid`, `from_grid` and all their derivatives are this one operation, with different jaxprs.
"""

import dataclasses
import enum
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from jax.extend import core

from functad.core import ByValue, Flags, snapshot

Axes = tuple[str, ...]
Shape = tuple[int, ...]

PARTICLES = "particles"
"""The name of the axis along which the particles lie."""

_SMALL = 512


class Role(enum.Enum):
    SHARED = enum.auto()
    PARTICLE = enum.auto()
    GRID = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Transfer(ByValue):
    """The parameter of the primitive.

    The operands are the corners, and then one array for each input of `jaxpr`, which is the
    function of one particle. Each `vmap`, outermost first, has an entry in `mapped` that
    marks the operands to which it adds a leading axis. Every result has all those.
    """

    jaxpr: core.ClosedJaxpr
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    window: Shape
    grid: Shape
    boundary: str
    backend: str
    mapped: tuple[Flags, ...] = ()
    primal: core.ClosedJaxpr | None = None  # If `jaxpr` is a derivative: of which function.

    @property
    def ndim(self) -> int:
        """The number of grid axes."""
        return len(self.window)

    @property
    def batch_axes(self) -> Axes:
        return tuple(f"batch{level}" for level in range(len(self.mapped)))

    def operand_axes(self, i: int) -> Axes:
        """Names for an operand's leading axes. Equal names mark axes that run together."""
        batch = tuple(a for a, marks in zip(self.batch_axes, self.mapped, strict=True) if marks[i])
        return batch + (PARTICLES,) * (i == 0 or self.inputs[i - 1] is Role.PARTICLE)

    def result_axes(self) -> list[Axes]:
        return [self.batch_axes + (PARTICLES,) * (role is Role.PARTICLE) for role in self.outputs]

    def sizes(self, operands: Sequence[Any]) -> dict[str, int]:
        """The length of each named axis."""
        found: dict[str, int] = {}
        for i, x in enumerate(operands):
            found.update(zip(self.operand_axes(i), x.shape, strict=False))
        return found

    def result_types(self, operands: Sequence[Any]) -> list[tuple[Shape, Any]]:
        """The shape and dtype of each result."""
        sizes = self.sizes(operands)
        types = []
        results = zip(self.result_axes(), self.outputs, self.jaxpr.out_avals, strict=True)
        for axes, role, aval in results:
            tail = self.grid + aval.shape[self.ndim :] if role is Role.GRID else aval.shape
            types.append(((*(sizes[axis] for axis in axes), *tail), aval.dtype))
        return types

    def __repr__(self) -> str:
        return f"Transfer(window={self.window}, grid={self.grid}, boundary={self.boundary!r})"


def with_constants(
    jaxpr: core.ClosedJaxpr, closure: Sequence[Any]
) -> tuple[core.ClosedJaxpr, list[Any]]:
    """For a jaxpr whose first inputs are `closure`: one that holds the small NumPy arrays itself.

    These are mostly a window's offsets or an identity matrix. A compiler that knows their entries
    finds the work that the cells of a window have in common. The other values remain inputs.
    """
    known = [isinstance(x, np.ndarray) and x.size <= _SMALL for x in closure]
    others = [not flag for flag in known]
    old = jaxpr.jaxpr
    inputs = [*compress(old.invars, others), *old.invars[len(closure) :]]
    info = old.debug_info.with_unknown_names()
    new = core.Jaxpr(
        [*compress(old.invars, known)], inputs, old.outvars, old.eqns, old.effects, info
    )
    constants = [snapshot(x) for x in compress(closure, known)]
    return core.ClosedJaxpr(new, constants), list(compress(closure, others))
