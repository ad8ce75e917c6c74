"""A 5x5 bilateral filter: a mean of the neighbours, weighted by how near and how alike they are."""

import jax
import jax.numpy as jnp
import numpy as np

from ._model import Model, scalars, uniform
from ._plain import box, pad, slices, windows

SQUARED_DISTANCE = np.square(np.mgrid[-2:3, -2:3], dtype=np.float32).sum(0)


def cell(p, window):
    far = SQUARED_DISTANCE / (2 * p["sigma_space"] ** 2)
    unlike = (window - window[2, 2]) ** 2 / (2 * p["sigma_value"] ** 2)
    weights = jnp.exp(-far - unlike)
    return (weights * window).sum() / weights.sum()


# The same in plain JAX.


def weight(p, squared_distance, difference, exp=jnp.exp):
    space = -0.5 / p["sigma_space"] ** 2
    value = -0.5 / p["sigma_value"] ** 2
    return exp(space * squared_distance + value * difference * difference)


def weighted_mean(p, x, neighbours, exp=jnp.exp):
    total = norm = 0
    for (i, j), y in zip(box(2, 2), neighbours, strict=True):
        w = weight(p, i * i + j * j, y - x, exp)
        total, norm = total + w * y, norm + w
    return total / norm


def by_slices(p, x):
    return weighted_mean(p, x, slices(x, box(2, 2), "reflect"))


def by_stack(p, x):
    stack = jnp.stack(slices(x, box(2, 2), "reflect"))
    weights = weight(p, SQUARED_DISTANCE.reshape(25, 1, 1), stack - x)
    return (weights * stack).sum(0) / weights.sum(0)


def by_scan(p, x):
    """One neighbour at a time, computed again going back, so that all stays in the cache."""
    padded = pad(x, 2, 2, "reflect")

    @jax.checkpoint
    def add_neighbour(sums, offset):
        y = jax.lax.dynamic_slice(padded, offset + 2, x.shape)
        w = weight(p, offset @ offset, y - x)
        return (sums[0] + w * y, sums[1] + w), None

    zeros = jnp.zeros_like(x)
    (total, norm), _ = jax.lax.scan(add_neighbour, (zeros, zeros), jnp.array(box(2, 2)))
    return total / norm


MODEL = Model(
    cell,
    radius=2,
    boundary="reflect",
    grid=(512, 512),
    params=scalars(sigma_space=1.5, sigma_value=0.3),
    fields=lambda grid: (uniform(0, *grid),),
    plain={
        "scan": by_scan,
        "slices": by_slices,
        "stack": by_stack,
        "windows": windows(cell, 2, 2, "reflect"),
    },
    operations=25 * 8,
)
