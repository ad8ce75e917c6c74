"""JAX's transforms, over structs."""

from functad.transforms._check import check_grads
from functad.transforms._custom import custom_vjp
from functad.transforms._jacobian import hessian, jacfwd, jacrev
from functad.transforms._jit import RecompileWarning, jit
from functad.transforms._jvp import jvp
from functad.transforms._pullback import Pullback, vjp
from functad.transforms._vmap import vmap

__all__ = [
    "Pullback",
    "RecompileWarning",
    "check_grads",
    "custom_vjp",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "vjp",
    "vmap",
]
