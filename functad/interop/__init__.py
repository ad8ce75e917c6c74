"""Stitch gradients to PyTorch, in both directions. PyTorch is imported on first use.

`_tensors.py` moves single arrays across, and `_jax_to_torch.py` is the whole of one direction. The
other modules make up `torch_to_jax`: start at `_torch_to_jax.py`.
"""

from functad.interop._jax_to_torch import jax_to_torch
from functad.interop._torch_to_jax import torch_to_jax

__all__ = ["jax_to_torch", "torch_to_jax"]
