"""What lies outside the grid of a stencil, for each field and each side of each axis.

A field is extended as by `numpy.pad`, one axis after another. So a position that is outside the
grid on several axes holds the constant of the last of them that has one there. If none has, it
repeats the cell that is found by applying each axis's rule to that axis's coordinate.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import Array

# "edge", "reflect", "symmetric" or "wrap", as in `numpy.pad`; or the constant that lies outside.
Rule = str | int | float | complex
Sides = tuple[Rule, Rule]  # The rules before the start of an axis, and after its end.


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """How one field of a stencil continues outside the grid.

    `sides` has an entry for each grid axis. "wrap" is on both sides of an axis or on neither, and
    each constant is a Python number that the field's dtype holds exactly.

    If `along` is a grid axis, the field varies only along that axis, so a backend may read one line
    of it. Such a field has no channels and no gradient, and the cell reads only its own entry.
    """

    sides: tuple[Sides, ...]
    along: int | None = None

    def tangent(self) -> "Field":
        """The boundary of this field's tangent or cotangent: the derivative of a constant is 0."""
        return Field(tuple((_tangent(low), _tangent(high)) for low, high in self.sides))

    def line(self, x: Array) -> Array:
        """As little of the field `x` as holds all its values. It broadcasts to the grid."""
        if self.along is None:
            return x
        return x[tuple(slice(None if axis == self.along else 1) for axis in range(x.ndim))]

    def _key(self) -> Hashable:
        # As numbers, 0.0 would equal -0.0, and NaN would not equal itself.
        return repr(self.sides), self.along

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self._key() == other._key()


def is_constant(rule: Rule) -> bool:
    return not isinstance(rule, str)


def _tangent(rule: Rule) -> Rule:
    return 0 if is_constant(rule) else rule


def sources(size: int, radius: int, sides: Sides) -> np.ndarray:
    """For the `2 * radius` positions outside an axis, low ones first: the cell that each repeats.

    The entry is -1 where the position holds that side's constant.

    >>> sources(5, 2, ("reflect", 0.0)).tolist()
    [2, 1, -1, -1]
    """
    outside = np.arange(-radius, 0), np.arange(size, size + radius)
    return np.concatenate(
        [
            repeated(positions, size, rule) if isinstance(rule, str) else np.full(radius, -1)
            for positions, rule in zip(outside, sides, strict=True)
        ]
    )


def repeated(positions: Any, size: Any, rule: str) -> Any:
    """The cells that these positions repeat on an axis of `size`. NumPy or JAX arrays both do."""
    if rule == "edge":
        return positions.clip(0, size - 1)
    if rule == "wrap":
        return positions % size
    # Both mirrors are periodic. "symmetric" repeats the end cell, and "reflect" does not.
    repeats = int(rule == "symmetric")
    period = 2 * (size - 1 + repeats)
    phase = positions % (period + (period == 0))
    return phase.clip(max=period - repeats - phase)
