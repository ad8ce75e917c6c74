"""List functions that give the same values on a Python list, an array and a `Ragged`.

`__all__` is public as `fd.seq`. The other names here are public at the top of the package.

To read the code, begin with `_columns.py`, which says how lists are stored, and then `_map.py`,
which works through a nested map. The modules fall in four groups:

    storage      _values, _casts, _hints, _columns, _to_columns, _from_columns, _from_lengths,
                 _ragged, _pack, _like, _arrow, _loads, _shapes, _batches, _parts
    tracing      _scope, _roles, _batched, _collective, _slots, _custom_rules, _body, _purity,
                 _repeated, _pairs
    functions    _forms, _zip, _map, _reduce, _running, _totals, _segment, _rearrange, _concat,
                 _order, _match, _scan, _dense
    trees        _links, _trees, _levels, _fold
"""

from functad.seq._batches import batches as batches
from functad.seq._dense import dense
from functad.seq._fold import fold
from functad.seq._map import map
from functad.seq._match import match as match
from functad.seq._order import reverse, slice, sort
from functad.seq._pack import pack as pack
from functad.seq._parts import stacked_parts as stacked_parts
from functad.seq._ragged import Ragged as Ragged
from functad.seq._ragged import unpack as unpack
from functad.seq._rearrange import concat, filter, flatten, indices, length, split_key, stack, take
from functad.seq._reduce import max, mean, min, softmax, sum
from functad.seq._scan import scan
from functad.seq._segment import segment
from functad.seq._totals import argmax, argmin, cumsum, logsumexp, prod
from functad.seq._values import one_hot as one_hot
from functad.seq._values import ordinal as ordinal

__all__ = [
    "argmax",
    "argmin",
    "concat",
    "cumsum",
    "dense",
    "filter",
    "flatten",
    "fold",
    "indices",
    "length",
    "logsumexp",
    "map",
    "max",
    "mean",
    "min",
    "prod",
    "reverse",
    "scan",
    "segment",
    "slice",
    "softmax",
    "sort",
    "split_key",
    "stack",
    "sum",
    "take",
]
