"""One step of acoustic waves with an eighth-order Laplacian of 25 points, as in seismic imaging."""

import jax.numpy as jnp
import numpy as np

from ._model import Model, normal, scalars, uniform
from ._plain import correlate, faces, shifts, slices
from .waves2d import advance

WEIGHTS = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]  # Of a second derivative, by distance.
SECOND = np.array(WEIGHTS[:0:-1] + WEIGHTS, np.float32)


def cell(p, u, before, speed):
    laplacian = SECOND @ (u[:, 4, 4] + u[4, :, 4] + u[4, 4, :])
    return advance(p, u[4, 4, 4], before[4, 4, 4], speed[4, 4, 4], laplacian)


# The same in plain JAX.

STAR = [offset for distance in range(1, 5) for offset in faces(3, distance)]


def star_laplacian(u, neighbours):
    """The neighbours are in the order of `STAR`: six at each distance."""
    rings = [sum(neighbours[6 * k : 6 * k + 6]) for k in range(4)]
    return 3 * WEIGHTS[0] * u + sum(w * ring for w, ring in zip(WEIGHTS[1:], rings, strict=True))


def by_slices(p, u, before, speed):
    return advance(p, u, before, speed, star_laplacian(u, slices(u, STAR)))


def by_shifts(p, u, before, speed):
    return advance(p, u, before, speed, star_laplacian(u, shifts(u, STAR)))


def by_conv(p, u, before, speed):
    kernels = [SECOND.reshape(shape) for shape in [(9, 1, 1), (1, 9, 1), (1, 1, 9)]]
    return advance(p, u, before, speed, sum(correlate(u, k, "SAME") for k in kernels))


def band(size):
    """The second derivative along one axis, as a matrix."""
    return sum(w * np.eye(size, k=k, dtype=np.float32) for k, w in enumerate(SECOND, -4))


def by_matrices(p, u, before, speed):
    """More operations, but at the speed of matrix products."""
    a, b, c = map(band, u.shape)
    return advance(p, u, before, speed, jnp.tensordot(a, u, 1) + b @ u + u @ c)


MODEL = Model(
    cell,
    radius=4,
    boundary="zero",
    grid=(96, 96, 96),
    params=scalars(dt=0.2, damping=0.01),
    fields=lambda grid: (normal(0, *grid), normal(1, *grid), 1 + uniform(2, *grid)),
    plain={"slices": by_slices, "shifts": by_shifts, "matrices": by_matrices, "conv": by_conv},
    operations=24 + 5 + 7,
)
