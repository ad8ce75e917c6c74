"""The native backend: a stencil's two passes as machine code for this CPU.

`_job.py` says what a kernel computes, `_kernel.py` writes it, and `_plan.py` cuts a grid into tasks
for it. A kernel knows neither the grid's size nor its boundary rules, which are its operands, so
one serves all grids.
"""

from functad.kernels.native._backend import Native, check

__all__ = ["Native", "check"]
