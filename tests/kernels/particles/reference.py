"""The plain JAX form of both transfers, which defines the answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def cells(corners, size, shape, boundary):
    """An index into the grid for each cell of each window, and whether that cell is there."""
    at = np.asarray(corners, object).T[..., None] + np.indices(size).reshape(len(size), 1, -1)
    lengths = np.reshape(shape, (-1, 1, 1))
    there = np.all((at >= 0) & (at < lengths), 0) | (boundary != "zero")
    at = at % lengths if boundary == "wrap" else np.clip(at, 0, lengths - 1)
    index = tuple(at.astype(np.int32).reshape(len(size), -1, *size))
    # XLA is very slow to fold large constants.
    return jax.lax.optimization_barrier((index, there.reshape(-1, *size)))


def masked(there, x):
    return jnp.where(
        there.reshape(there.shape + (1,) * (x.ndim - there.ndim)), x, jnp.zeros_like(x)
    )


def to_grid(fun, *, size, boundary="zero"):
    def run(shared, particles, *, at, shape):
        index, there = cells(at, size, shape, boundary)
        windows = jax.vmap(functools.partial(fun, shared), axis_size=len(at))(particles)

        def add(x):
            return (
                jnp.zeros(shape + x.shape[1 + len(size) :], x.dtype).at[index].add(masked(there, x))
            )

        return jax.tree.map(add, windows)

    return run


def from_grid(fun, *, size, boundary="zero"):
    def run(shared, particles, *grids, at):
        index, there = cells(at, size, jax.tree.leaves(grids)[0].shape[: len(size)], boundary)
        windows = jax.tree.map(lambda x: masked(there, jnp.asarray(x)[index]), grids)
        return jax.vmap(functools.partial(fun, shared))(particles, *windows)

    return run


def random_corners(count, shape, seed=0):
    """Most windows are inside the grid, and some are partly or wholly outside."""
    rng = np.random.default_rng(seed)
    return rng.integers(-3, np.add(shape, 2), (count, len(shape))).astype(np.int32)
