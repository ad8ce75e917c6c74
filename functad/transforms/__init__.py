"""JAX's transforms, over structs."""

from functad.transforms._jit import RecompileWarning, jit
from functad.transforms._vmap import vmap

__all__ = ["RecompileWarning", "jit", "vmap"]
