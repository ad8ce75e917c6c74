"""List functions that give the same values on a Python list, an array and a `Ragged`."""

from functad.seq._map import map
from functad.seq._rearrange import filter, flatten, length, split_key, stack, take
from functad.seq._reduce import max, mean, min, segment, softmax, sum
from functad.seq._scan import scan

__all__ = [
    "filter",
    "flatten",
    "length",
    "map",
    "max",
    "mean",
    "min",
    "scan",
    "segment",
    "softmax",
    "split_key",
    "stack",
    "sum",
    "take",
]
