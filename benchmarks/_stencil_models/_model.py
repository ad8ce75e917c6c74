"""What the benchmarks need to know of a cell, its inputs, and the loss that they differentiate."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

import functad as fd


@dataclasses.dataclass(frozen=True)
class Model:
    cell: Callable
    radius: int
    boundary: str
    grid: tuple[int, ...]  # An ordinary size.
    params: dict[str, np.ndarray]
    fields: Callable[[tuple[int, ...]], tuple[np.ndarray, ...]]  # The inputs, on any grid.
    plain: dict[str, Callable]  # The plain JAX forms by name, with the usual winner first.
    operations: int  # For one cell's value. A sum, a product and an `exp` each count as one.

    def stencil(self, backend="auto"):
        ndim = len(self.grid)
        return fd.stencil(
            self.cell, radius=self.radius, ndim=ndim, boundary=self.boundary, backend=backend
        )


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def uniform(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def scalars(**values):
    return {name: np.array(value, np.float32) for name, value in values.items()}


def volume(size):
    return normal(3, size, size, size)


def loss(out):
    """Half the sum of squares, of JAX arrays or of PyTorch tensors."""
    return sum((x * x).sum() for x in (out if isinstance(out, tuple) else [out])) / 2


def jax_step(form):
    """A jitted `(params, *fields) -> loss, (parameter gradients, *field gradients)`."""

    def step(*args):
        return jax.value_and_grad(lambda args: loss(form(*args)))(args)

    return jax.jit(step)
