"""Work with structs: pytrees, plain dataclasses and namespaces, nested at will.

`__all__` is public. The other names here are for the other folders of functad, and may change.
"""

from functad.tree._fingerprint import Fact as Fact
from functad.tree._fingerprint import Fingerprint as Fingerprint
from functad.tree._fingerprint import facts as facts
from functad.tree._fingerprint import is_library as is_library
from functad.tree._flatten import flatten as flatten
from functad.tree._leaves import Naming as Naming
from functad.tree._leaves import PyTree as PyTree
from functad.tree._leaves import describe as describe
from functad.tree._leaves import holds_arrays as holds_arrays
from functad.tree._leaves import is_inexact as is_inexact
from functad.tree._leaves import is_traced as is_traced
from functad.tree._leaves import is_tracer as is_tracer
from functad.tree._leaves import show as show
from functad.tree._limits import check_size as check_size
from functad.tree._limits import refuse_cycle as refuse_cycle
from functad.tree._map import Whole as Whole
from functad.tree._map import is_whole as is_whole
from functad.tree._map import leaves, map, map_with_path
from functad.tree._mutable import Changes as Changes
from functad.tree._mutable import Mutable as Mutable
from functad.tree._mutable import Watch as Watch
from functad.tree._mutable import copy as copy
from functad.tree._mutable import mutable_objects as mutable_objects
from functad.tree._mutable import refuse_changes as refuse_changes
from functad.tree._mutable import shared_state as shared_state
from functad.tree._mutable import write_back as write_back
from functad.tree._nodes import FREE as FREE
from functad.tree._nodes import KEPT as KEPT
from functad.tree._nodes import LAYOUT as LAYOUT
from functad.tree._nodes import LAYOUT_FIELD as LAYOUT_FIELD
from functad.tree._nodes import DictNode as DictNode
from functad.tree._nodes import Node as Node
from functad.tree._nodes import RecordNode as RecordNode
from functad.tree._nodes import node_of as node_of
from functad.tree._nodes import static_field as static_field
from functad.tree._select import Selector as Selector
from functad.tree._select import replace
from functad.tree._select import select as select
from functad.tree._store import from_dict, to_dict
from functad.tree._treedef import Treedef as Treedef
from functad.tree._vector import is_rows as is_rows
from functad.tree._vector import norm, ravel, vdot
from functad.tree._wrap import Wrapped as Wrapped
from functad.tree._wrap import checked_wrap as checked_wrap
from functad.tree._wrap import unwrap, wrap

__all__ = [
    "from_dict",
    "leaves",
    "map",
    "map_with_path",
    "norm",
    "ravel",
    "replace",
    "to_dict",
    "unwrap",
    "vdot",
    "wrap",
]
