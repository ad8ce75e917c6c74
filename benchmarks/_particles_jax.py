"""The step of `examples/mpm.py` in plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import mpm
import numpy as np
from jax import lax

OFFSETS = np.int32(mpm.OFFSETS)
BASIS = np.float32(np.c_[OFFSETS.reshape(27, 3), np.ones(27)])
INSIDE = "promise_in_bounds"


def strides(shape):
    return np.int32([shape[1] * shape[2], shape[2], 1])


def grid_velocity(grid, shape):
    """From and to one row a cell."""
    velocity = grid[:, :3] / (grid[:, 3:] + 1e-10) + mpm.GRAVITY
    is_floor = (jnp.arange(len(grid)) % shape[2] < mpm.FLOOR)[:, None] & (np.arange(3) == 2)
    return jnp.where(is_floor & (velocity < 0), 0, velocity)


def mapped(stiffness, particles, shape):
    """The example's own particle functions, under `vmap`."""
    first = mpm.corner(particles.x).astype(int) @ strides(shape)
    cells = first[:, None, None, None] + OFFSETS @ strides(shape)
    windows = jax.vmap(mpm.spread, (None, 0))(stiffness, particles)
    grid = jnp.zeros((math.prod(shape), 4)).at[cells].add(windows, mode=INSIDE)
    windows = grid_velocity(grid, shape).at[cells].get(mode=INSIDE)
    return jax.vmap(mpm.move, (None, 0, 0))(None, particles, windows)


def windows_of(x, shape):
    """The cells (27, n), their weights (27, n, 1), and the position within the window (n, 3)."""
    first = mpm.corner(x)
    t = x - first
    w = jnp.stack([0.5 * (1.5 - t) ** 2, 0.75 - (t - 1) ** 2, 0.5 * (t - 0.5) ** 2])
    weights = (w[:, None, None, :, 0] * w[:, None, :, 1] * w[:, :, 2]).reshape(27, -1, 1)
    cells = (OFFSETS.reshape(27, 3) @ strides(shape))[:, None] + first.astype(int) @ strides(shape)
    return cells, weights, t


def spread(stiffness, shape, grid, p):
    cells, weights, t = windows_of(p.x, shape)
    pressure = (jnp.log(jnp.linalg.det(p.F))[:, None, None] - 1) * mpm.EYE
    affine = p.C - 4 * stiffness * (p.F @ p.F.mT + pressure)
    at_corner = p.v - jnp.einsum("nab,nb->na", affine, t)
    mass = jnp.broadcast_to(np.float32([0, 0, 0, 1]), (len(t), 1, 4))
    moments = jnp.concatenate([jnp.concatenate([affine, at_corner[..., None]], 2), mass], 1)
    return grid.at[cells].add(weights * jnp.einsum("kb,nab->kna", BASIS, moments), mode=INSIDE)


def move(velocity, shape, p):
    cells, weights, t = windows_of(p.x, shape)
    moments = jnp.einsum("kb,kna->nab", BASIS, weights * velocity.at[cells].get(mode=INSIDE))
    v = moments[..., 3]
    C = 4 * (moments[..., :3] - v[..., None] * t[:, None])
    return mpm.Particle(p.x + v, v, C, p.F + C @ p.F)


def by_hand(stiffness, particles, shape, chunk=None):
    """With the work on windows as two large matrix products.

    With `chunk`, that many particles at a time, which are computed again going back.
    """
    grid = jnp.zeros((math.prod(shape), 4))
    if chunk is None:
        velocity = grid_velocity(spread(stiffness, shape, grid, particles), shape)
        return move(velocity, shape, particles)
    p = jax.tree.map(lambda x: x.reshape(-1, math.gcd(chunk, len(x)), *x.shape[1:]), particles)
    again = functools.partial(jax.checkpoint, prevent_cse=False)
    grid, _ = lax.scan(again(lambda grid, p: (spread(stiffness, shape, grid, p), None)), grid, p)
    p = lax.map(again(functools.partial(move, grid_velocity(grid, shape), shape)), p)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), p)
