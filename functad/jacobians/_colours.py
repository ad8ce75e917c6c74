"""Colour a pattern, and say where in the sweeps' results each of its entries is to be read.

Both colourings are greedy: each column in turn takes the lowest colour that it may ("What Color Is
Your Jacobian?", Gebremedhin, Manne and Pothen, 2005). A set of colours is the bits of one integer,
so the time follows the number of entries, even if a row is full.
"""

from typing import NamedTuple

import numpy as np

from functad.jacobians._facts import Pattern, dimensions


class Colouring(NamedTuple):
    reverse: bool  # Whether rows are coloured, and not columns.
    colours: np.ndarray  # One for each of those.
    sweeps: np.ndarray  # For each entry of the pattern, the colour whose result holds it,
    places: np.ndarray  # and its place in that result.

    @property
    def size(self) -> int:
        """The number of colours."""
        return int(self.colours.max(initial=-1)) + 1


def fewest_possible(pattern: Pattern) -> tuple[int, int]:
    """Lower bounds on the colours of the columns and of the rows: the fullest row and column."""
    return np.diff(pattern.indptr).max(initial=0), np.bincount(pattern.indices).max(initial=0)


def coordinates(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = pattern.tocoo().coords
    return rows.astype(np.int32), columns.astype(np.int32)


def by_columns(pattern: Pattern) -> Colouring:
    rows, columns = coordinates(pattern)
    colours = _colour_rows(pattern.T.tocsr())
    return Colouring(False, colours, colours[columns], rows)


def by_rows(pattern: Pattern) -> Colouring:
    rows, columns = coordinates(pattern)
    colours = _colour_rows(pattern)
    return Colouring(True, colours, colours[rows], columns)


def by_symmetry(pattern: Pattern) -> Colouring:
    """For a symmetric matrix, where it is enough that an entry or its mirror image can be read.

    Two columns that share row `i` may have one colour, if column `i` has a lower one. So of an
    entry and its mirror image, the one in the column of lower colour is always alone in its sum.
    """
    starts = list(map(int, pattern.indptr))
    colours = [-1] * dimensions(pattern)[0]
    in_row = [0] * dimensions(pattern)[0]  # The colours that each row has so far.
    for column in np.argsort(-np.diff(pattern.indptr), kind="stable").tolist():
        rows = pattern.indices[starts[column] : starts[column + 1]].tolist()
        taken = in_row[column]
        for row in rows:
            taken |= in_row[row] if colours[row] < 0 else in_row[row] & ((2 << colours[row]) - 1)
        free = ~taken & (taken + 1)
        colours[column] = free.bit_length() - 1
        for row in rows:
            in_row[row] |= free
    found = np.array(colours, np.int32)
    i, j = coordinates(pattern)
    return Colouring(
        False, found, np.minimum(found[i], found[j]), np.where(found[j] <= found[i], i, j)
    )


def _colour_rows(pattern: Pattern) -> np.ndarray:
    """Colours for the rows, such that no column has one twice."""
    heights = np.bincount(pattern.indices, minlength=dimensions(pattern)[1])
    # The given order suits a grid. Elsewhere it is better to begin with the most crowded rows.
    first = _greedy(pattern, np.arange(dimensions(pattern)[0]))
    if first.max(initial=0) < max(1, heights.max(initial=0)):
        return first
    second = _greedy(pattern, np.argsort(-(pattern @ heights), kind="stable"))
    return min(first, second, key=np.max)


def _greedy(pattern: Pattern, order: np.ndarray) -> np.ndarray:
    starts = list(map(int, pattern.indptr))
    indices = pattern.indices
    colours = [0] * dimensions(pattern)[0]
    in_column = [0] * dimensions(pattern)[1]  # The colours that each column has so far.
    for row in order.tolist():
        columns = indices[starts[row] : starts[row + 1]].tolist()
        taken = 0
        for column in columns:
            taken |= in_column[column]
        free = ~taken & (taken + 1)
        colours[row] = free.bit_length() - 1
        for column in columns:
            in_column[column] |= free
    return np.array(colours, np.int32)
