"""What pattern detection knows about one array of a linear program, and how patterns combine.

The *seeds* are the entries of the program's tangents, or of its cotangent. An array that depends on
them is described by a `Pattern`: a boolean matrix with a row for each of its entries, flattened,
and a column for each seed. An array that does not is `Known`, `PartlyKnown`, or `None` for unknown.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend import core
from scipy import sparse

Pattern = sparse.csr_array
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """An array that follows from the program's constants alone.

    If it is `rounded`, it comes from float arithmetic, and the compiled program may get other last
    bits. So no index or condition may be worked out from it.
    """

    value: np.ndarray
    rounded: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class PartlyKnown:
    """An index array with some known entries, as that of `x[jnp.arange(n), labels]`."""

    value: np.ndarray
    known: np.ndarray


Fact = Pattern | Known | PartlyKnown | None


class TooDense(ValueError):
    """A pattern would have more entries than an int32 can count."""


def shape_of(atom: core.Var | core.Literal) -> Shape:
    return getattr(atom.aval, "shape", ())


def dimensions(pattern: Pattern) -> tuple[int, int]:
    """Its `shape`, which to a type checker may be `None`."""
    return pattern.shape  # type: ignore


def patterns(facts: Iterable[Fact]) -> list[Pattern]:
    return [fact for fact in facts if isinstance(fact, Pattern)]


def numbered(shape: Shape, first: int = 0) -> np.ndarray:
    """An array whose entries count up from `first`."""
    return np.arange(first, first + math.prod(shape), dtype=np.int32).reshape(shape)


def empty(rows: int, seeds: int) -> Pattern:
    return Pattern((rows, seeds), dtype=bool)


def union(parts: Iterable[Pattern]) -> Pattern:
    return functools.reduce(operator.add, parts)


def stacked(parts: Sequence[Pattern]) -> Pattern:
    return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")  # type: ignore


def take(pattern: Pattern, rows: np.ndarray) -> Pattern:
    """These rows, flattened. Row -1 is an entry that depends on nothing."""
    rows = rows.ravel()
    count, seeds = dimensions(pattern)
    indptr = np.append(pattern.indptr, pattern.indptr[-1:])
    if np.diff(indptr)[rows].sum(dtype=np.int64) >= 2**31:
        raise TooDense
    return Pattern((pattern.data, pattern.indices, indptr), shape=(count + 1, seeds))[rows]


def link(targets: np.ndarray, sources: np.ndarray, shape: tuple[int, int]) -> Pattern:
    """The pattern in which each target depends on its source. Pairs with a -1 are left out."""
    targets, sources = (x.ravel() for x in np.broadcast_arrays(targets, sources))
    real = (targets >= 0) & (sources >= 0)
    return Pattern((np.ones(real.sum(), bool), (targets[real], sources[real])), shape=shape)


def merge(pattern: Pattern, targets: np.ndarray, count: int) -> Pattern:
    """`count` rows, each the union of those that have it as their target."""
    return link(targets, numbered(targets.shape), (count, targets.size)) @ pattern


def collapsed(shape: Shape, axes: Iterable[int]) -> Shape:
    chosen = set(axes)
    return tuple(1 if axis in chosen else size for axis, size in enumerate(shape))


def merge_along(pattern: Pattern, shape: Shape, axes: Iterable[int]) -> tuple[Pattern, np.ndarray]:
    """The union along these axes, and its rows' numbers, in a shape that broadcasts to `shape`."""
    groups = numbered(collapsed(shape, axes))
    if groups.shape == shape:
        return pattern, groups
    return merge(pattern, np.broadcast_to(groups, shape), groups.size), groups


def mix(pattern: Pattern, shape: Shape, axes: Iterable[int], result: Shape) -> Pattern:
    """The pattern of a result whose entries depend on all the operand's along these axes."""
    merged, groups = merge_along(pattern, shape, axes)
    return take(merged, np.broadcast_to(groups, result))


def on_everything(facts: Sequence[Fact], result: Shape) -> Pattern:
    """The pattern of a result whose entries depend on all entries of all these arrays."""
    whole = stacked(patterns(facts))
    return mix(whole, dimensions(whole)[:1], [0], (math.prod(result),))


def either(a: Fact, b: Fact) -> Fact:
    """What holds for an array that is one of these two. It is `a` itself if `b` adds nothing."""
    if isinstance(a, Pattern) and isinstance(b, Pattern):
        both = a + b
        return a if both.nnz == a.nnz else both
    if found := patterns([a, b]):
        return found[0]
    if isinstance(a, Known) and isinstance(b, Known) and a.rounded >= b.rounded:
        is_same = a.value is b.value or np.array_equal(a.value == b.value, np.ones(a.value.shape))
        return a if is_same else None
    return None
