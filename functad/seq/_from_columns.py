"""Turn columns back into Python objects: the inverse of `_to_columns.py`."""

import itertools

import numpy as np

from functad.seq._columns import Array, Lists
from functad.seq._trees import Tree, unpacked
from functad.seq._values import Code, Tagged, Text
from functad.tree import PyTree, flatten, is_tracer

_Packed = Lists | Code | Tagged | Text | Tree


def elements_of(values: PyTree, count: int) -> list[PyTree]:
    """The first `count` elements of a struct of columns."""
    leaves, treedef = flatten(values, lambda x: isinstance(x, _Packed))
    columns = [_entries(x, count) for x in leaves]
    # The range gives the number of elements even if they have no columns, as `None` has none.
    return [treedef.unflatten(row) for _, *row in zip(range(count), *columns, strict=True)]


def _entries(x: Array | _Packed, count: int) -> list[PyTree]:
    if isinstance(x, Code | Text) and x.cls is None:  # In a gradient.
        return [None] * count
    if isinstance(x, _Packed) and is_tracer(flatten(x)[0][0]):
        raise TypeError("Cannot unpack a traced Ragged. Use seq.map, or unpack it outside jit.")
    if isinstance(x, Text):
        return x.decode(count)
    if isinstance(x, Code):
        return list(map(list(x.cls).__getitem__, x.code[:count].tolist()))
    if isinstance(x, Tagged):
        cases = [elements_of(case, count) for case in x.cases]
        return [cases[tag][i] for i, tag in enumerate(x.tag[:count].tolist())]
    if isinstance(x, Tree):
        return unpacked(_lists(x._entries, count))
    if isinstance(x, Lists):
        return _lists(x, count)
    if not isinstance(x, np.ndarray):  # Random keys, and tracers.
        return list(x[:count])
    # A narrow scalar stays a NumPy one, so that packing it again gives the same dtype.
    plain = x.ndim == 1 and (x.dtype.kind == "b" or x.dtype.itemsize >= 4)
    return x[:count].tolist() if plain else list(x[:count].copy())


def _lists(lists: Lists, count: int) -> list[PyTree]:
    ends = lists.offsets[: count + 1].tolist()
    if lists.kind is np.ndarray and hasattr(lists.values, "dtype"):
        return [lists.values[a:b].copy() for a, b in itertools.pairwise(ends)]
    flat = elements_of(lists.values, ends[-1])
    kind = tuple if lists.kind is tuple else list
    return [kind(flat[a:b]) for a, b in itertools.pairwise(ends)]
