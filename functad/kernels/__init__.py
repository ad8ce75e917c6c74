"""Cell kernels: the function of one cell becomes a forward and a backward kernel."""

from functad.kernels._stencil import stencil

__all__ = ["stencil"]
