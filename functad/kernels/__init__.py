"""Cell kernels: the function of one cell becomes a forward and a backward kernel."""

from functad.kernels import _derivative  # noqa: F401  It registers the rules.
from functad.kernels._cell_index import cell_index
from functad.kernels._pass import Pass
from functad.kernels._plain import plain_stencil
from functad.kernels._primitive import stencil_p, stencil_vjp_p
from functad.kernels._stencil import stencil
from functad.kernels.particles import from_grid, plain_transfer, to_grid, transfer_p

__all__ = [
    "Pass",
    "cell_index",
    "from_grid",
    "plain_stencil",
    "plain_transfer",
    "stencil",
    "stencil_p",
    "stencil_vjp_p",
    "to_grid",
    "transfer_p",
]
