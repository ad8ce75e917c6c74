"""Gradients of a table that hold only the rows which the loss looked up."""

from functad.sparse._grad import grad, gradient_method, value_and_grad
from functad.sparse._lazy import Broadcasts, elementwise, located, pruned
from functad.sparse._rows import Repeats, Rows, merge
from functad.sparse._table import put, take

__all__ = [
    "Broadcasts",
    "Repeats",
    "Rows",
    "elementwise",
    "grad",
    "gradient_method",
    "located",
    "merge",
    "pruned",
    "put",
    "take",
    "value_and_grad",
]
