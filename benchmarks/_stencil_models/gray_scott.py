"""One step of the Gray-Scott model: two chemicals that react and diffuse on a torus."""

import numpy as np

from ._model import Model, scalars, uniform
from ._plain import box, correlate, pad, rolls, slices

LAPLACIAN = np.array([[0.05, 0.2, 0.05], [0.2, -1, 0.2], [0.05, 0.2, 0.05]], np.float32)


def react(p, u, v, laplacian_u, laplacian_v):
    reaction = u * v * v
    return (
        u + p["spread_u"] * laplacian_u - reaction + p["feed"] * (1 - u),
        v + p["spread_v"] * laplacian_v + reaction - (p["feed"] + p["kill"]) * v,
    )


def cell(p, u, v):
    return react(p, u[1, 1], v[1, 1], (LAPLACIAN * u).sum(), (LAPLACIAN * v).sum())


# The same in plain JAX.


def laplacian(neighbours):
    nw, n, ne, w, centre, e, sw, s, se = neighbours
    return 0.05 * (nw + ne + sw + se) + 0.2 * (n + w + e + s) - centre


def by_slices(p, u, v):
    return react(p, u, v, *(laplacian(slices(x, box(1, 2), "wrap")) for x in (u, v)))


def by_rolls(p, u, v):
    return react(p, u, v, *(laplacian(rolls(x, box(1, 2))) for x in (u, v)))


def by_conv(p, u, v):
    return react(p, u, v, *(correlate(pad(x, 1, 2, "wrap"), LAPLACIAN, "VALID") for x in (u, v)))


MODEL = Model(
    cell,
    radius=1,
    boundary="wrap",
    grid=(1024, 1024),
    params=scalars(spread_u=0.8, spread_v=0.4, feed=0.055, kill=0.062),
    fields=lambda grid: (uniform(0, *grid), uniform(1, *grid) / 2),
    plain={"rolls": by_rolls, "slices": by_slices, "conv": by_conv},
    operations=2 * 11 + 13,
)
