"""Function transforms on JAX for structs, ragged lists, huge tables and voxel kernels."""

from functad import seq, tree
from functad._grad import grad, value_and_grad
from functad.interop import jax_to_torch, torch_to_jax
from functad.kernels import stencil
from functad.loops import decide, loop
from functad.optim import apply_updates, optimizer, train_step
from functad.seq._batches import batches
from functad.seq._match import match
from functad.seq._pack import pack
from functad.seq._ragged import Ragged, unpack
from functad.seq._values import one_hot, ordinal
from functad.sparse import Rows
from functad.tiling import tiled
from functad.transforms import (
    Pullback,
    RecompileWarning,
    check_grads,
    custom_vjp,
    hessian,
    jacfwd,
    jacrev,
    jit,
    jvp,
    vjp,
    vmap,
)
from functad.tree._nodes import static_field

__all__ = [
    "Pullback",
    "Ragged",
    "RecompileWarning",
    "Rows",
    "apply_updates",
    "batches",
    "check_grads",
    "custom_vjp",
    "decide",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jax_to_torch",
    "jit",
    "jvp",
    "loop",
    "match",
    "one_hot",
    "optimizer",
    "ordinal",
    "pack",
    "seq",
    "static_field",
    "stencil",
    "tiled",
    "torch_to_jax",
    "train_step",
    "tree",
    "unpack",
    "value_and_grad",
    "vjp",
    "vmap",
]
