"""Sparse Jacobians and Hessians: find the pattern, colour it, and take one derivative a colour."""

from functad.jacobians._sparse import sparse_hessian, sparse_jacobian

__all__ = ["sparse_hessian", "sparse_jacobian"]
