"""JAX's transforms, over structs.

Each one flattens its arguments (see `functad/tree`), gives JAX a function of the traced leaves, and
builds structs from the results. `_partition.py` does that for the derivatives, and `_compiler.py`
for `jit` and `checkpoint`.
"""

from functad.transforms._bound import BoundState
from functad.transforms._check import check_grads
from functad.transforms._chunks import fits_one_chunk, in_chunks
from functad.transforms._compiler import (
    Arguments,
    Compiler,
    Flat,
    Prepared,
    call_on_copies,
    name_after,
    positions,
)
from functad.transforms._custom_jvp import custom_jvp
from functad.transforms._custom_vjp import custom_vjp
from functad.transforms._grad import Method, dense_gradient, differentiate
from functad.transforms._jacobian import forward_pass, hessian, jacfwd, jacrev
from functad.transforms._jit import compiled_function, jit
from functad.transforms._jvp import jvp
from functad.transforms._jvp import linearize as linearize_structs
from functad.transforms._linear import Linear, linearize
from functad.transforms._loss import check_scalar, split_aux
from functad.transforms._mesh import NeedsAutoAxes, with_auto_axes
from functad.transforms._partition import Argnums, Partition
from functad.transforms._pullback import Pullback, vjp
from functad.transforms._recompile import RecompileWarning
from functad.transforms._staged import checkpoint, eval_shape
from functad.transforms._vmap import vmap

__all__ = [
    "Argnums",
    "Arguments",
    "BoundState",
    "Compiler",
    "Flat",
    "Linear",
    "Method",
    "NeedsAutoAxes",
    "Partition",
    "Prepared",
    "Pullback",
    "RecompileWarning",
    "call_on_copies",
    "check_grads",
    "check_scalar",
    "checkpoint",
    "compiled_function",
    "custom_jvp",
    "custom_vjp",
    "dense_gradient",
    "differentiate",
    "eval_shape",
    "fits_one_chunk",
    "forward_pass",
    "hessian",
    "in_chunks",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "linearize_structs",
    "name_after",
    "positions",
    "split_aux",
    "vjp",
    "vmap",
    "with_auto_axes",
]
