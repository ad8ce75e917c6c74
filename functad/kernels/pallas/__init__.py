"""GPU kernels for a cell and for its gradient, compiled from the cell's jaxpr."""

from functad.kernels.pallas._backward import backward
from functad.kernels.pallas._devices import choose_target
from functad.kernels.pallas._forward import check, forward, is_mostly_products
from functad.kernels.pallas._interpret import Interpreter

INTERPRET = Interpreter()

__all__ = ["INTERPRET", "backward", "check", "choose_target", "forward", "is_mostly_products"]
