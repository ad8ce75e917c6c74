"""Function transforms on JAX for structs, ragged lists, huge tables and voxel kernels."""

from functad import seq, tree
from functad.interop import jax_to_torch, torch_to_jax
from functad.jacobians import sparse_hessian, sparse_jacobian
from functad.kernels import cell_index, from_grid, stencil, to_grid
from functad.loops import decide, loop, scan
from functad.optim import apply_updates, optimizer, train_step
from functad.seq import Ragged, batches, match, one_hot, ordinal, pack, unpack
from functad.sparse import Rows, grad, value_and_grad
from functad.tiling import tiled
from functad.transforms import (
    Pullback,
    RecompileWarning,
    check_grads,
    checkpoint,
    custom_jvp,
    custom_vjp,
    eval_shape,
    hessian,
    jacfwd,
    jacrev,
    jit,
    jvp,
    vjp,
    vmap,
)
from functad.transforms import linearize_structs as linearize
from functad.tree import static_field

__all__ = [
    "Pullback",
    "Ragged",
    "RecompileWarning",
    "Rows",
    "apply_updates",
    "batches",
    "cell_index",
    "check_grads",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "decide",
    "eval_shape",
    "from_grid",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jax_to_torch",
    "jit",
    "jvp",
    "linearize",
    "loop",
    "match",
    "one_hot",
    "optimizer",
    "ordinal",
    "pack",
    "scan",
    "seq",
    "sparse_hessian",
    "sparse_jacobian",
    "static_field",
    "stencil",
    "tiled",
    "to_grid",
    "torch_to_jax",
    "train_step",
    "tree",
    "unpack",
    "value_and_grad",
    "vjp",
    "vmap",
]
