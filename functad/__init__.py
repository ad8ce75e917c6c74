"""Function transforms on JAX for structs, ragged lists, huge tables and voxel kernels."""

import importlib
from typing import Any

_HOMES = {
    "tree": "static_field",
    "_grad": "grad value_and_grad",
    "transforms": "jit vmap RecompileWarning vjp jvp Pullback jacrev jacfwd hessian custom_vjp "
    "check_grads",
    "seq._public": "Ragged pack unpack batches one_hot ordinal match",
    "sparse": "Rows",
    "optim": "optimizer apply_updates train_step",
    "kernels": "stencil",
    "loops": "loop decide",
    "tiling": "tiled",
    "interop": "torch_to_jax jax_to_torch",
}


def __getattr__(name: str) -> Any:
    if name in ("tree", "seq"):
        return importlib.import_module(f"functad.{name}")
    if name == "static_field":
        return importlib.import_module("functad.tree._nodes").static_field
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"functad.{home}"), name)
    raise AttributeError(name)
