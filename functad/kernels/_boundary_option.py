"""Check the `boundary` option of `fd.stencil`, and turn it into a `Field` for each array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.kernels._boundary import Field, Rule, Sides
from functad.kernels._cell import is_symbolic
from functad.tree import is_inexact, is_tracer

NAMES = ("zero", "edge", "reflect", "symmetric", "wrap")

FieldBoundary = Rule | tuple[Rule | Sides, ...]
Boundary = FieldBoundary | list[FieldBoundary]


def parse_boundary(boundary: Boundary, ndim: int) -> tuple[Sides, ...] | list[tuple[Sides, ...]]:
    """The rules on both sides of each axis: for all fields, or as a list for each argument."""
    if isinstance(boundary, list):
        return [_by_axis(entry, ndim) for entry in boundary]
    return _by_axis(boundary, ndim)


def _by_axis(boundary: Any, ndim: int) -> tuple[Sides, ...]:
    if not isinstance(boundary, tuple):
        return (_sides(boundary),) * ndim
    if len(boundary) != ndim:
        pair = f", or {(boundary,) * ndim} for the two ends of each axis" * (len(boundary) == 2)
        raise ValueError(
            f"boundary={boundary} has {len(boundary)} entries, but the grid has {ndim} axes. A "
            f"tuple has one entry a grid axis. Use a list for one entry a field argument{pair}."
        )
    return tuple(map(_sides, boundary))


def _sides(entry: Any) -> Sides:
    pair = entry if isinstance(entry, tuple) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"The boundary of an axis is a rule or a (low, high) pair, not {entry}.")
    low, high = map(_rule, pair)
    if (low == "wrap") != (high == "wrap"):
        raise ValueError(
            f"The boundary {entry} wraps at one end only, but 'wrap' joins the two ends of an "
            "axis. Use it for both ends or for neither."
        )
    return low, high


def _rule(rule: Any) -> Rule:
    if is_tracer(rule):
        raise TypeError(
            "A boundary constant is part of the program, so it cannot be a traced value. Pass the "
            "value in the first argument, and choose it in the cell by fd.cell_index()."
        )
    if isinstance(rule, np.generic | np.ndarray | jax.Array) and rule.ndim == 0:
        rule = rule.item()
    if isinstance(rule, str) and rule in NAMES:
        return 0 if rule == "zero" else rule
    if isinstance(rule, int | float | complex):
        return rule
    raise ValueError(
        f"Unknown boundary {rule!r}. Use a number or one of {', '.join(map(repr, NAMES))}. A tuple "
        "has one entry a grid axis, and a list around it all has one entry a field argument."
    )


def fit_boundary(
    sides: tuple[Sides, ...], radius: tuple[int, ...], array: jax.Array, name: str
) -> Field:
    """The boundary of the field `array`, with each constant in the array's dtype."""
    grid = array.shape[: len(radius)]
    for axis, (size, r) in enumerate(zip(grid, radius, strict=True)):
        if "reflect" in sides[axis] and not is_symbolic([size]) and 0 < size <= r:
            raise ValueError(
                f'A radius of {r} is too wide for boundary="reflect" on axis {axis} of the grid '
                f"{grid}. Use a radius of at most {size - 1}, or another boundary."
            )

    def fitted(rule: Rule) -> Rule:
        if isinstance(rule, str):
            return rule
        if (constant := _in_dtype(rule, array)) is None:
            raise ValueError(
                f"{name} has dtype {array.dtype}, which cannot hold the boundary constant {rule}. "
                "Cast it, or pass it as an argument of its own and give `boundary` as a list, with "
                "one entry a field argument."
            )
        return constant

    return Field(tuple((fitted(low), fitted(high)) for low, high in sides))


def _in_dtype(constant: complex, array: jax.Array) -> Rule | None:
    """The constant as the array would hold it, or None if that is more than a rounding."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return 0 if constant == 0 else None
    if not jnp.issubdtype(array.dtype, jnp.complexfloating):
        if constant.imag:
            return None
        constant = constant.real
    try:
        with np.errstate(all="ignore"):  # Overflow is looked for below.
            held = np.array(constant).astype(array.dtype).item()
    except OverflowError:
        return None
    if is_inexact(array):
        return held if np.isfinite(held) == np.isfinite(complex(constant)) else None
    return held if held == constant else None
