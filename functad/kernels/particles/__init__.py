"""Particles and a grid: the function of one particle becomes a transfer, in either direction."""

from functad.kernels.particles import _derivative  # noqa: F401  It registers the rules.
from functad.kernels.particles._calls import from_grid, to_grid
from functad.kernels.particles._plain import plain_transfer
from functad.kernels.particles._primitive import transfer_p

__all__ = ["from_grid", "plain_transfer", "to_grid", "transfer_p"]
