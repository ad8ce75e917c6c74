# ruff: noqa: E402
"""Machine code for CPUs: LLVM compiles a kernel, and XLA calls it on its own threads.

Import this where it is needed, and catch `Unsupported`: the import raises that without a fit
llvmlite, and so does `host()` if the system or XLA's foreign function interface does not fit.

A driver writes its loops with `Code`, and in the innermost asks an `Emitter` for the values of a
`CellProgram`, one cell in each vector lane. `Sums` adds up what all cells share.
"""

from functad.codegen.native._target import AVX2, AVX512, NEON, Target, check_llvm, host, use_target

check_llvm()

from functad.codegen.native._arithmetic import convert, multiply_add
from functad.codegen.native._code import (
    Code,
    Index,
    Int,
    Pointer,
    Value,
    Variable,
    constant,
    held_as,
    round_up,
)
from functad.codegen.native._emit import Emitter
from functad.codegen.native._layers import rows_times_matrix, sum_outer_products, sum_rows
from functad.codegen.native._memory import (
    Cells,
    concatenated,
    load,
    load_channels,
    prefetch,
    put,
    store,
    store_channels,
    transposed,
)
from functad.codegen.native._rows import group_rows, take_rows, update_rows
from functad.codegen.native._runtime import Kernel, assembly, compilations, compile_kernel
from functad.codegen.native._sums import SumLayout, Sums

__all__ = [
    "AVX2",
    "AVX512",
    "NEON",
    "Cells",
    "Code",
    "Emitter",
    "Index",
    "Int",
    "Kernel",
    "Pointer",
    "SumLayout",
    "Sums",
    "Target",
    "Value",
    "Variable",
    "assembly",
    "compilations",
    "compile_kernel",
    "concatenated",
    "constant",
    "convert",
    "group_rows",
    "held_as",
    "host",
    "load",
    "load_channels",
    "multiply_add",
    "prefetch",
    "put",
    "round_up",
    "rows_times_matrix",
    "store",
    "store_channels",
    "sum_outer_products",
    "sum_rows",
    "take_rows",
    "transposed",
    "update_rows",
    "use_target",
]
