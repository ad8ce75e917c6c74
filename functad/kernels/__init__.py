"""Cell kernels: the function of one cell becomes a forward and a backward kernel."""

from functad.kernels._cell import Cell
from functad.kernels._primitive import mapped_stencil_p, stencil_p
from functad.kernels._stencil import stencil

__all__ = ["Cell", "mapped_stencil_p", "stencil", "stencil_p"]
