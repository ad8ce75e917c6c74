"""Kernels as JAX operations.

A kernel is an LLVM module that defines `void task(ptr buffers, i64 phase, i64 index, ptr scratch)`.
`buffers` holds the addresses of the operands and then of the results, all in row-major order.
"""

import ctypes
import functools
import hashlib
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from llvmlite import ir

from functad.codegen._graph import Unsupported
from functad.codegen.native import _handler, _llvm
from functad.codegen.native._target import Target, detect, runs_here
from functad.core import nbytes

_ENTRY = f"""
declare ptr @{_handler.DISPATCH}(ptr, ptr)
define ptr @functad_entry(ptr %frame) {{
  %error = tail call ptr @{_handler.DISPATCH}(ptr %frame, ptr @task)
  ret ptr %error
}}
"""
_MOST_SCRATCH = 2**48  # No machine has more, and times any number of threads it fits 64 bits.

_kernels: dict[str, "Kernel"] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """Loaded machine code. Its name in XLA is a hash of it, so JAX may keep programs on disk."""

    name: str

    def __call__(
        self,
        operands: Sequence[Array | np.ndarray],
        results: Sequence[ShapeDtypeStruct],
        *,
        tasks: Sequence[int],
        scratch: int = 0,
        aliases: dict[int, int] | None = None,
        parallel: bool = True,
    ) -> list[Array]:
        """Run `tasks[p]` tasks in each phase p. A phase ends before the next one starts.

        Results start uninitialised, but `aliases={i: j}` makes result j the memory of operand i.
        Each thread has `scratch` bytes, aligned to 64 and uninitialised. Without `parallel`, the
        calling thread does everything. Under `vmap`, a task sees one entry of the batch.
        """
        if not results:
            return []
        arrays = [jnp.asarray(x) for x in operands]
        sizes = [nbytes(x) for x in (*arrays, *results)]
        scratch = min(scratch + -scratch % _handler.LINE, _MOST_SCRATCH)
        widest = max(tasks, default=0) if parallel else 0
        header = [scratch, widest, len(results[0].shape), len(tasks)]
        plan = np.array([*header, *itertools.accumulate(tasks, initial=0), *sizes], np.int64)
        return _call(self.name, plan, aliases or {}, arrays, results)


def _call(
    name: str,
    plan: np.ndarray,
    aliases: dict[int, int],
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
) -> list[Array]:
    def call(*operands: Array) -> list[Array]:
        bound = jax.ffi.ffi_call(
            name, list(results), vmap_method="expand_dims", input_output_aliases=aliases
        )
        return list(bound(*operands, plan=plan))

    def call_batch(size: int, batched: list[bool], *operands: Array) -> tuple[list, list[bool]]:
        """As "expand_dims", but an operand that becomes a result must have the whole batch."""
        expanded = [
            x if has_axis else jnp.broadcast_to(x, (size if i in aliases else 1, *x.shape))
            for i, (x, has_axis) in enumerate(zip(operands, batched, strict=True))
        ]
        types = [ShapeDtypeStruct((size, *r.shape), r.dtype) for r in results]
        return _call(name, plan, aliases, expanded, types), [True] * len(results)

    if not aliases:
        return call(*operands)
    in_place = jax.custom_batching.custom_vmap(call)
    in_place.def_vmap(call_batch)
    return in_place(*operands)


def compile_kernel(module: ir.Module, target: Target) -> Kernel:
    """Compile and load `module`, unless an equal one is loaded already."""
    text = str(module)
    name = "functad_" + hashlib.sha256(f"{target}{text}".encode()).hexdigest()[:32]
    with _lock:
        if name not in _kernels:
            if not runs_here(target):
                raise Unsupported(f"this CPU cannot run code for {target.cpu} ({target.triple})")
            _load_handler()
            entry = ctypes.CFUNCTYPE(None)(_llvm.load(text + _ENTRY, target, "functad_entry"))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
            _kernels[name] = Kernel(name)
        return _kernels[name]


def compilations() -> int:
    """How many kernels this process has compiled."""
    return len(_kernels)


def assembly(module: ir.Module, target: Target) -> str:
    """The assembly of `module` for any target, whether or not it could run here."""
    return _llvm.assemble(str(module), target)


@functools.cache
def _load_handler() -> None:
    _llvm.load(str(_handler.module()), detect(), _handler.DISPATCH)
