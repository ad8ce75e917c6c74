"""What a PyTorch function will return. JAX must know that while tracing, before the function runs.

The user may declare it as `out_shape`. Otherwise we run the function once on dummy values. Either
way it is a promise, against which every real result is checked.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from functad.core import default_platform
from functad.interop import _random, _tensors
from functad.interop._autograd import Runner, Tape
from functad.interop._tensors import Device, Tensor, torch
from functad.tree import PyTree, Treedef, describe, flatten, is_inexact, show


@dataclasses.dataclass(frozen=True)
class Promise:
    """The structure, shapes and dtypes of a result."""

    treedef: Treedef
    types: tuple[jax.ShapeDtypeStruct, ...]
    declared: bool

    @staticmethod
    def of(tape: Tape) -> "Promise":
        """The promise that this run keeps."""
        dtypes = [_tensors.numpy_dtype(x) for x in tape.outs]
        return Promise(tape.out, _jax_types(tape.outs, dtypes, tape.out, "result"), declared=False)

    @property
    def floats(self) -> list[int]:
        return [i for i, x in enumerate(self.types) if is_inexact(x)]

    @property
    def is_loss(self) -> bool:
        """Whether one real scalar is all that has a gradient."""
        floats = [self.types[i] for i in self.floats]
        return len(floats) == 1 and not floats[0].shape and floats[0].dtype.kind != "c"

    def enforce(self, tape: Tape) -> None:
        """Put the tape's outputs in the promised order and dtypes, or say how they differ."""
        source = "out_shape says" if self.declared else "dummy arguments gave"
        if tape.out != self.treedef:
            result = tape.out.unflatten(tape.outs)
            found = self.treedef.flatten_up_to(result, "result", lambda _: False)
            if not self.declared or len(found) != len(tape.outs):
                raise ValueError(
                    f"The result has other leaves or Python values than {source}. Return "
                    "whatever depends on the arguments as tensors, always in one structure."
                )
            tape.outs = found
        for i, (x, promised) in enumerate(zip(tape.outs, self.types, strict=True)):
            where = _tensors.leaf_path("result", self.treedef, i)
            if not _fits(x, promised):
                raise ValueError(
                    f"{where()} is {describe(x)}, but {source} {describe(promised)}. Give the "
                    "right out_shape; under jit, pad or reduce a result whose shape depends on "
                    "values."
                )
            tape.outs[i] = _tensors.narrow(x, promised.dtype, where)


def _fits(x: Tensor, promised: jax.ShapeDtypeStruct) -> bool:
    if not _tensors.is_tensor(x) or x.shape != promised.shape:
        return False
    dtype = _tensors.numpy_dtype(x)
    return dtype == promised.dtype or dtype.kind == promised.dtype.kind in "iu"


def _jax_types(
    leaves: Sequence[PyTree], dtypes: Sequence[np.dtype], treedef: Treedef, name: str
) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(
        jax.ShapeDtypeStruct(
            tuple(x.shape), _tensors.jax_dtype(dtype, _tensors.leaf_path(name, treedef, i))
        )
        for i, (x, dtype) in enumerate(zip(leaves, dtypes, strict=True))
    )


def from_out_shape(out_shape: PyTree) -> Promise:
    leaves, treedef = flatten(out_shape, name="out_shape")
    if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
        raise TypeError(
            f"out_shape is {describe(out_shape)}. Give the result's struct, with a "
            "jax.ShapeDtypeStruct(shape, dtype) for each tensor."
        )
    dtypes = [np.dtype(x.dtype) for x in leaves]
    return Promise(treedef, _jax_types(leaves, dtypes, treedef, "out_shape"), declared=True)


def from_dummies(
    runner: Runner, treedef: Treedef, types: Sequence[jax.ShapeDtypeStruct]
) -> Promise:
    device = torch.device("cpu" if default_platform() == "cpu" else "cuda")
    dummies = _dummies(types, device)
    try:
        with _random.forked(device):  # Tracing must not change which numbers a real call draws.
            tape = runner.run(treedef, dummies, ())
    except Exception as error:
        error.add_note(
            f"torch_to_jax called {runner.name} on dummy values on {device}, to learn the shapes "
            "of its results. If it cannot run on those, pass out_shape."
        )
        raise
    # The compiler drops a call whose result is empty, so a wrong guess would never be noticed.
    for path, x in zip(tape.out.paths, tape.outs, strict=True):
        if not x.numel() and all(dummy.numel() for dummy in dummies):
            raise ValueError(
                f"{show('result', path)} is empty for dummy arguments, so its shape may depend "
                "on values. Under jit, pad or reduce it; if it is always empty, pass out_shape."
            )
    return Promise.of(tape)


def _dummies(types: Sequence[jax.ShapeDtypeStruct], device: Device) -> list[Tensor]:
    """Floats inside (0, 1) suit logarithms and probabilities, and 0 is always an index."""
    generator = torch.Generator().manual_seed(0)
    dummies = []
    for x in types:
        if is_inexact(x):
            dummy = torch.empty(x.shape).uniform_(0.25, 0.75, generator=generator)
        else:
            dummy = torch.full(x.shape, x.dtype == bool)
        dummies.append(dummy.to(device, _tensors.torch_dtype(x.dtype)))
    return dummies
