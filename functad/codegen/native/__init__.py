# ruff: noqa: E402
"""Machine code for CPUs: LLVM compiles a kernel, and XLA calls it on its own threads.

Import this where it is needed, and catch `Unsupported`: the import raises that without a fit
llvmlite, and so does `host()` if the system or XLA's foreign function interface does not fit.
"""

from functad.codegen.native._target import AVX2, AVX512, NEON, Target, check_llvm, host, use_target

check_llvm()

from functad.codegen.native._runtime import Kernel, assembly, compilations, compile_kernel

__all__ = [
    "AVX2",
    "AVX512",
    "NEON",
    "Kernel",
    "Target",
    "assembly",
    "compilations",
    "compile_kernel",
    "host",
    "use_target",
]
