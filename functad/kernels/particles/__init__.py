"""Particles and a grid: the function of one particle becomes a transfer, in either direction."""

from functad.kernels.particles import _derivative  # noqa: F401  It registers the rules.
from functad.kernels.particles._calls import from_grid, to_grid

__all__ = ["from_grid", "to_grid"]
