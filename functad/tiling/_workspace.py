"""Memory that a tile takes on a CPU beyond XLA's own count, and how to give it back.

On a CPU, XLA takes a program's temporary buffers from `malloc` in one block, the *workspace*, on
whichever thread of its pool runs the program. glibc gives each thread its own heap, and keeps freed
blocks of up to 32 MiB there. So a stream of tiles leaves one or two dead workspaces for each
thread. `malloc_trim` does not shorten those heaps, and `mallopt` would change the allocator for the
whole process, for good.

A larger block is mapped when it is asked for and unmapped when it is freed, and its pages take no
memory until they are touched. So we pad the workspace past that size, with a buffer in a branch
that never runs.
"""

import os
import platform
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives

from functad.core import default_platform, equations, evaluate, nbytes

_ALWAYS_MAPPED = 32 << 20  # glibc's largest M_MMAP_THRESHOLD.
_NEGLIGIBLE = 1 << 20  # Not worth compiling the program a second time.
_THREAD_SCRATCH = 2 << 20  # What a thread keeps after even a small convolution.


def convolution_scratch(jaxpr: core.ClosedJaxpr) -> int:
    """An estimate of the bytes that convolutions take from `malloc`, outside the workspace.

    They copy about as much as they read and write, and the allocator keeps that.
    """
    if default_platform() != "cpu":
        return 0
    sizes = [
        nbytes(*(v.aval for v in (*eqn.invars, *eqn.outvars)))
        for eqn in equations(jaxpr)
        if eqn.primitive is primitives.conv_general_dilated_p
    ]
    return max(sizes) + _THREAD_SCRATCH * (os.cpu_count() or 1) if sizes else 0


def is_kept(size: int) -> bool:
    """Whether the allocator would hold on to freed workspaces of this many bytes."""
    on_glibc = default_platform() == "cpu" and platform.libc_ver()[0] == "glibc"
    return on_glibc and _NEGLIGIBLE < size <= _ALWAYS_MAPPED


def padded(compute: Callable[[], list[Array]], positive: Array) -> tuple[list[Array], Array]:
    """The results of `compute()`, in a padded workspace. XLA must not know `positive`'s value.

    The program has to return the second result too, or XLA would drop the padding.
    """
    traced, types = jax.make_jaxpr(compute, return_shape=True)()

    def run() -> tuple[list[Array], Array]:
        return evaluate(traced, []), positive

    def never() -> tuple[list[Array], Array]:
        # A sort is never fused, so its operand needs a buffer.
        padding = lax.sort(lax.iota("int32", _ALWAYS_MAPPED // 4 + 1) * positive, is_stable=False)
        return [jnp.zeros_like(x) for x in types], padding[0]

    return lax.cond(positive > 0, run, never)
