"""Transfers as machine code for a CPU. Importing this raises `Unsupported` without llvmlite."""

from functad.kernels.particles.native._kernel import run

__all__ = ["run"]
