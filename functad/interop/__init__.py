"""Stitch gradients to PyTorch, in both directions. PyTorch is imported on first use."""

from functad.interop._jax_to_torch import jax_to_torch
from functad.interop._torch_to_jax import torch_to_jax

__all__ = ["jax_to_torch", "torch_to_jax"]
