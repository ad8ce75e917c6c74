"""Colour a pattern with asdex, and say where in the sweeps' results each entry is to be read."""

from typing import NamedTuple

import asdex
import numpy as np

from functad.jacobians._facts import Pattern


class Colouring(NamedTuple):
    reverse: bool  # Whether rows are coloured, and not columns.
    colours: np.ndarray  # One for each of those.
    count: int
    sweeps: np.ndarray  # For each entry of the pattern, the colour whose result holds it,
    places: np.ndarray  # and its place in that result.


def fewest_possible(pattern: Pattern) -> tuple[int, int]:
    """Lower bounds on the colours of the columns and of the rows: the fullest row and column."""
    return np.diff(pattern.indptr).max(initial=0), np.bincount(pattern.indices).max(initial=0)


def by_columns(pattern: Pattern) -> Colouring:
    rows, columns = _coordinates(pattern)
    colours, count = _distinct_in_groups(rows, columns, pattern.shape)
    return Colouring(False, colours, count, colours[columns], rows)


def by_rows(pattern: Pattern) -> Colouring:
    rows, columns = _coordinates(pattern)
    colours, count = _distinct_in_groups(columns, rows, pattern.shape[::-1])
    return Colouring(True, colours, count, colours[rows], columns)


def by_symmetry(pattern: Pattern) -> Colouring:
    """For a symmetric matrix, where it is enough that an entry or its mirror image can be read."""
    size = pattern.shape[0]
    if pattern.nnz in (0, size * size):
        return by_columns(pattern)
    rows, columns = _coordinates(pattern)
    sparsity = asdex.SparsityPattern.from_coo(rows, columns, pattern.shape)
    colours, count, _ = asdex.color_symmetric(sparsity, postprocess=False)
    sums = rows.astype(np.int64) * count + colours[columns]
    _, which, terms = np.unique(sums, return_inverse=True, return_counts=True)
    alone = terms[which] == 1
    sweeps = colours[np.where(alone, columns, rows)]
    return Colouring(False, colours, count, sweeps, np.where(alone, rows, columns))


def _coordinates(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = pattern.tocoo().coords
    return rows.astype(np.int32), columns.astype(np.int32)


def _distinct_in_groups(
    groups: np.ndarray, members: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, int]:
    """Colours for `shape[1]` members, such that no group has one twice, and how many there are."""
    if np.bincount(groups).max(initial=0) == shape[1]:  # The search would take quadratic time.
        return np.arange(shape[1], dtype=np.int32), shape[1]
    if not len(members):
        return np.zeros(shape[1], np.int32), 0
    return asdex.color_cols(asdex.SparsityPattern.from_coo(groups, members, shape))
