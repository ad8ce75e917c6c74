"""The CPUs that kernels are compiled for."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from functad.codegen._graph import Unsupported
from functad.codegen.native import _abi

OLDEST_LLVM = 22  # That of llvmlite 0.50. Masked loads and stores changed their operands in it.


@dataclass(frozen=True)
class Target:
    """A CPU in LLVM's words, and what a kernel's layout depends on."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


AVX2 = Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma", 32, 16, True)
AVX512 = Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512f,+avx512vl", 64, 32, True)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, True)

_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def host() -> Target:
    """This machine's CPU. Raises `Unsupported`, with the cause, if kernels cannot run here."""
    return _chosen.get() or detect()


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Make `host()` return `target`, for tests.

    LLVM splits vectors that are too wide for the CPU, so `replace(host(), vector_bytes=64)` runs
    AVX-512's layout anywhere. Functions that JAX has already traced keep their kernels.
    """
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def detect() -> Target:
    check_llvm()
    _abi.version()
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if os.name != "posix" or not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise Unsupported(
            f"native kernels need Linux or macOS on x86-64 or AArch64, and this is {triple}"
        )
    cpu = llvm.get_host_cpu_name()
    try:
        has = llvm.get_host_cpu_features()
    except RuntimeError:  # Some systems do not tell; the CPU's name then implies its features.
        has = llvm.FeatureMap()
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, has.flatten(), NEON.vector_bytes, NEON.registers, True)
    wide = all(has.get(f"avx512{part}") for part in ("f", "vl", "dq", "bw"))
    vector_bytes = 64 if wide else 32 if has.get("avx2") else 16
    registers = 32 if wide else 16
    return Target(triple, cpu, has.flatten(), vector_bytes, registers, has.get("fma", False))


def check_llvm() -> None:
    fix = "Run `pip install --upgrade llvmlite`"
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
    except (ImportError, OSError) as error:
        raise Unsupported(f"native kernels cannot use llvmlite ({error}). {fix}") from error
    if llvm.llvm_version_info[0] < OLDEST_LLVM:
        raise Unsupported(
            f"native kernels need LLVM {OLDEST_LLVM} or later, and llvmlite has "
            f"{llvm.llvm_version_info[0]}. {fix}"
        )


def runs_here(target: Target) -> bool:
    """Whether this CPU has every instruction that `target` names."""
    here = detect()
    wanted = {feature for feature in target.features.split(",") if feature.startswith("+")}
    return target.triple == here.triple and wanted <= set(here.features.split(","))
