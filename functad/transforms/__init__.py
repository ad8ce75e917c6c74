"""JAX's transforms, over structs."""

from functad.transforms._check import check_grads
from functad.transforms._custom import custom_vjp
from functad.transforms._grad import Method, dense_gradient, differentiate
from functad.transforms._jacobian import hessian, jacfwd, jacrev
from functad.transforms._jit import RecompileWarning, compiler, jit, over_structs, split_donated
from functad.transforms._jvp import jvp
from functad.transforms._linear import Linear, linearize
from functad.transforms._loss import check_scalar, split_aux
from functad.transforms._mesh import NeedsAutoAxes, with_auto_axes
from functad.transforms._partition import Argnums, Partition
from functad.transforms._pullback import Pullback, vjp
from functad.transforms._vmap import vmap

__all__ = [
    "Argnums",
    "Linear",
    "Method",
    "NeedsAutoAxes",
    "Partition",
    "Pullback",
    "RecompileWarning",
    "check_grads",
    "check_scalar",
    "compiler",
    "custom_vjp",
    "dense_gradient",
    "differentiate",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "over_structs",
    "split_aux",
    "split_donated",
    "vjp",
    "vmap",
    "with_auto_axes",
]
