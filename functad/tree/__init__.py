"""Work with structs: pytrees, plain dataclasses and namespaces, nested at will."""

from functad.tree._flatten import unwrap, wrap
from functad.tree._map import leaves, map, map_with_path
from functad.tree._select import replace
from functad.tree._store import from_dict, to_dict

__all__ = ["from_dict", "leaves", "map", "map_with_path", "replace", "to_dict", "unwrap", "wrap"]
