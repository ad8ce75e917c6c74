"""The cell compiler: a jaxpr becomes a program of scalar operations, and that machine code."""

from functad.codegen._elementwise import LIBRARY
from functad.codegen._graph import (
    BOOL,
    COMPARISONS,
    INT,
    Graph,
    Node,
    Unsupported,
    array,
    copy,
    is_float,
    needed,
    too_large,
    widened,
)
from functad.codegen._scalarize import check_type, scalarize

__all__ = [
    "BOOL",
    "COMPARISONS",
    "INT",
    "LIBRARY",
    "Graph",
    "Node",
    "Unsupported",
    "array",
    "check_type",
    "copy",
    "is_float",
    "needed",
    "scalarize",
    "too_large",
    "widened",
]
