"""The cell compiler: a jaxpr becomes a program of scalar operations, and that machine code.

A kernel's driver makes a `Graph` and input nodes (`table` for shared arrays, `inputs` for the
rest), and calls `scalarize`. Results that each cell stores become nodes by `dense`, and results
that are summed over cells become terms by `summands`. Together they are a `CellProgram`, which
`codegen.native` and the Pallas backend translate. `_graph.py` lists the operations.
"""

from functad.codegen._control import Loop
from functad.codegen._elementwise import LIBRARY
from functad.codegen._graph import (
    BOOL,
    COMMUTATIVE,
    COMPARISONS,
    INT,
    STRUCTURES,
    Graph,
    Node,
    TooLarge,
    Unsupported,
    array,
    copy,
    is_float,
    length,
    needed,
    too_large,
    total,
    widened,
)
from functad.codegen._hoist import hoist
from functad.codegen._products import Matrix
from functad.codegen._program import CellProgram, instructions_of
from functad.codegen._scalarize import can_hold, check_type, inputs, scalarize
from functad.codegen._two_forms import on_one_device, with_kernel
from functad.codegen._values import (
    Each,
    Outer,
    Scatter,
    Term,
    Value,
    check_size,
    dense,
    entries,
    summands,
    table,
)

__all__ = [
    "BOOL",
    "COMMUTATIVE",
    "COMPARISONS",
    "INT",
    "LIBRARY",
    "STRUCTURES",
    "CellProgram",
    "Each",
    "Graph",
    "Loop",
    "Matrix",
    "Node",
    "Outer",
    "Scatter",
    "Term",
    "TooLarge",
    "Unsupported",
    "Value",
    "array",
    "can_hold",
    "check_size",
    "check_type",
    "copy",
    "dense",
    "entries",
    "hoist",
    "inputs",
    "instructions_of",
    "is_float",
    "length",
    "needed",
    "on_one_device",
    "scalarize",
    "summands",
    "table",
    "too_large",
    "total",
    "widened",
    "with_kernel",
]
