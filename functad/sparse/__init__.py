"""Gradients of a table that hold only the rows which the loss looked up."""

from functad.sparse import _broadcasts as broadcasts
from functad.sparse._broadcasts import Broadcast, pruned
from functad.sparse._fused import fused_write
from functad.sparse._grad import grad, gradient_method, value_and_grad
from functad.sparse._order import Write, finish_in_order
from functad.sparse._repeats import Repeats
from functad.sparse._rows import Rows
from functad.sparse._touched import Touched, add_rows, update_write

__all__ = [
    "Broadcast",
    "Repeats",
    "Rows",
    "Touched",
    "Write",
    "add_rows",
    "broadcasts",
    "finish_in_order",
    "fused_write",
    "grad",
    "gradient_method",
    "pruned",
    "update_write",
    "value_and_grad",
]
