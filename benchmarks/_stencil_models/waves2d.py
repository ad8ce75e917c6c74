"""One leapfrog step of damped waves on a membrane, whose speed differs from place to place."""

import jax.numpy as jnp

from ._model import Model, normal, scalars, uniform
from ._plain import correlate, faces, shifts, slices


def advance(p, now, before, speed, laplacian):
    return now + (1 - p["damping"]) * (now - before) + (speed * p["dt"]) ** 2 * laplacian


def cell(p, u, before, speed):
    laplacian = u[0, 1] + u[2, 1] + u[1, 0] + u[1, 2] - 4 * u[1, 1]
    return advance(p, u[1, 1], before[1, 1], speed[1, 1], laplacian)


# The same in plain JAX.


def by_slices(p, u, before, speed):
    return advance(p, u, before, speed, sum(slices(u, faces(2))) - 4 * u)


def by_shifts(p, u, before, speed):
    return advance(p, u, before, speed, sum(shifts(u, faces(2))) - 4 * u)


def by_conv(p, u, before, speed):
    kernel = jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]], u.dtype)
    return advance(p, u, before, speed, correlate(u, kernel, "SAME"))


MODEL = Model(
    cell,
    radius=1,
    boundary="zero",
    grid=(1024, 1024),
    params=scalars(dt=0.3, damping=0.01),
    fields=lambda grid: (normal(0, *grid), normal(1, *grid), 1 + uniform(2, *grid)),
    plain={"slices": by_slices, "shifts": by_shifts, "conv": by_conv},
    operations=5 + 7,
)
