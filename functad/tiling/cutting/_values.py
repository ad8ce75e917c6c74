"""What is known of each array while a program is cut along one grid axis."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core

from functad.core import rebind, source_line
from functad.tree import is_tracer

_LARGEST_CONSTANT = 2**25  # The most entries of an array that is computed while analysing.


class NotLocal(Exception):
    """The program cannot be cut along this axis. The message gives the cause and the fix."""

    def __init__(self, message: str, *, certain: bool = False) -> None:
        super().__init__(message)
        self.certain = certain  # No cleverer analysis would help: every cell depends on all.


class WrongBorder(NotLocal):
    """Patches that slide inward will not do where those that wrap round might, or the reverse."""


def where(eqn: core.JaxprEqn) -> str:
    return f"{eqn.primitive.name} at {source_line(eqn) or 'an unknown line'}"


def runs_over_axis(eqn: core.JaxprEqn) -> NotLocal:
    return NotLocal(
        f"{where(eqn)} runs over the whole axis, which makes every cell depend on all the others. "
        'Return the per-cell values, and get sums from reduce="sum" or "mean"; pass such a '
        "statistic back in through params",
        certain=True,
    )


def not_understood(eqn: core.JaxprEqn, cause: str = "has no rule for this axis") -> NotLocal:
    return NotLocal(
        f"{where(eqn)} {cause}. Give a tile that spans this axis; or, if the step is local all "
        "the same, put it in jax.pure_callback and give halo="
    )


def wrong_border(eqn: core.JaxprEqn) -> NotLocal:
    return WrongBorder(
        f'it mixes boundary="wrap" (or a roll) with another boundary, at {where(eqn)}, and no tile '
        "can serve both. Use one kind, split it into two tiled functions, or give a tile that "
        "spans that axis"
    )


@dataclasses.dataclass(frozen=True)
class Setting:
    """How one axis is cut."""

    size: int  # The volume's length along it.
    patch: int  # A patch's length. To analyse a program, cut it to its own length.
    periodic: bool  # A patch wraps round at the volume's borders, instead of sliding inward.
    order: int  # How many times the result will be differentiated.
    reach: int | None  # How many cells a computed index may stray. `None`: no halo was given.
    report: Callable[[str], Callable[[], None]]  # What to call if a run-time check fails.
    twins: Any  # See `Twins`.


@dataclasses.dataclass
class Needs:
    """What the rules ask of the patches, besides a halo."""

    align: int = 1  # A patch starts at a multiple of this, and ends as far from the volume's end.
    least: int = 1  # The shortest patch on which every operation is well formed.
    lookup: str | None = None  # An operation whose indices are checked as it runs.
    callback: str | None = None  # An operation that is taken on the user's word.
    loose: bool = False  # The margins may be wider than they need be.


class Place(NamedTuple):
    """How an array lies along the grid axis."""

    dim: int
    length: int  # Its entries along the axis, for the whole volume.
    scale: Fraction  # Entries for each cell: 1/2 after pooling by 2.
    outer: int = 1  # After a reshape, `dim` may hold this many runs of `length`, end to end.
    flipped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """A patch's part of an array that lies along the grid axis."""

    array: Array
    place: Place
    low: int = 0  # The margins, in entries.
    high: int = 0
    moving: bool = False  # A derivative passes through it.
    rule: str | None = None  # A derivative rule before it that needs each cotangent in one piece.
    unsure: Array | None = None  # Entries looked up beyond the halo: an error, unless dropped.
    source: "tuple[Cut, int] | None" = None  # It is a slice of that array, from that entry.

    @property
    def dim(self) -> int:
        return self.place.dim

    def but(self, **changes: Any) -> "Cut":
        return dataclasses.replace(self, **changes)


class Maker(NamedTuple):
    """The equation that made a `Whole`, its inputs, and which of its results this is."""

    eqn: core.JaxprEqn
    inputs: "Sequence[Whole]"
    position: int


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """An array that has its full size: a parameter, a constant, or a few planes at a border.

    `jnp.zeros(x.shape)` is one too, until it meets a `Cut`. Its `maker` then makes just the
    patch's part, and the full-size array is dead code.
    """

    array: Array
    maker: Maker | None = None
    static: bool = False  # It depends on no input of the program.
    moving: bool = False
    end: int = 0  # It is right only in a patch that touches the volume's low (-1) or high (1) end.
    fault: NotLocal | None = None  # It is wrong in any patch, so no result may depend on it.
    source: tuple[Cut, int] | None = None
    doubled: Cut | None = None  # It is that array twice over, as in a roll by a traced amount.

    @functools.cached_property
    def constant(self) -> np.ndarray | None:
        """Its value, if that is known while tracing and is not too large."""
        if not self.static or math.prod(jax.typeof(self.array).shape) > _LARGEST_CONSTANT:
            return None
        if self.maker is None:
            return self.array  # type: ignore
        inputs = [x.constant for x in self.maker.inputs]
        if any(x is None for x in inputs):
            return None
        with jax.ensure_compile_time_eval():
            return rebind(self.maker.eqn, inputs)[self.maker.position]


Value = Cut | Whole


def lift(x: Any) -> Value:
    """Literals and constants reach a rule bare."""
    return x if isinstance(x, Cut | Whole) else Whole(x, static=not is_tracer(x))


def whole_shape(x: Value) -> tuple[int, ...]:
    shape = jax.typeof(x.array).shape
    return with_size(shape, x.dim, x.place.length * x.place.outer) if isinstance(x, Cut) else shape


def with_size(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def shape_of(atom: core.Var | core.Literal) -> tuple[int, ...]:
    return atom.aval.shape  # type: ignore


def nearest_ratio(a: int, b: int) -> Fraction:
    """`a / b` as a whole number or one over a whole number: padding does not change the scale."""
    return Fraction(round(a / b)) if a >= b else Fraction(1, round(b / a))
