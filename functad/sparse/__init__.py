"""Gradients of a table that hold only the rows which the loss looked up."""

from functad.sparse._rows import Rows

__all__ = ["Rows"]
