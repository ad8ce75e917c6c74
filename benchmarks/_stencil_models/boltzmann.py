"""One step of a D2Q9 lattice Boltzmann fluid: streaming, then the BGK collision.

The field has nine channels, last: how much of the fluid moves with each of nine velocities.
"""

import jax.numpy as jnp
import numpy as np

from ._model import Model, scalars, uniform
from ._plain import rolls, slices

VELOCITIES = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
C = np.array(VELOCITIES, np.float32)
WEIGHTS = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4
W = np.array(WEIGHTS, np.float32)


def cell(p, window):
    f = jnp.stack([window[1 - x, 1 - y, q] for q, (x, y) in enumerate(VELOCITIES)])
    density = f.sum()
    u = f @ C / density
    cu = C @ u
    equilibrium = W * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u @ u))
    return f + p["omega"] * (equilibrium - f)


# The same in plain JAX.

SOURCES = [(-x, -y) for x, y in VELOCITIES]


def collide_planes(p, f):
    """On a list of nine planes, with the products by 0 and 1 left out."""
    density = sum(f)
    ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / density
    uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / density
    rest = 1 - 1.5 * (ux * ux + uy * uy)
    along = [0, ux, uy, -ux, -uy, ux + uy, uy - ux, -ux - uy, ux - uy]
    return [
        x + p["omega"] * (w * density * (rest + cu * (3 + 4.5 * cu)) - x)
        for x, w, cu in zip(f, WEIGHTS, along, strict=True)
    ]


def stream(planes):
    return [rolls(x, [source])[0] for x, source in zip(planes, SOURCES, strict=True)]


def by_rolls(p, f):
    """The usual form, with the channels kept last."""
    f = jnp.stack(stream(jnp.unstack(f, axis=-1)), -1)
    density = f.sum(-1, keepdims=True)
    u = f @ C / density
    cu = u @ C.T
    equilibrium = W * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(-1, keepdims=True))
    return f + p["omega"] * (equilibrium - f)


def by_planes(p, f):
    return jnp.stack(collide_planes(p, stream(jnp.unstack(f, axis=-1))), -1)


def by_slices(p, f):
    planes = [x[..., q] for q, x in enumerate(slices(f, SOURCES, "wrap"))]
    return jnp.stack(collide_planes(p, planes), -1)


def by_channels_first(p, f):
    f = jnp.stack(stream(jnp.unstack(jnp.moveaxis(f, -1, 0))))
    density = f.sum(0)
    u = jnp.tensordot(C.T, f, 1) / density
    cu = jnp.tensordot(C, u, 1)
    equilibrium = W[:, None, None] * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(0))
    return jnp.moveaxis(f + p["omega"] * (equilibrium - f), 0, -1)


MODEL = Model(
    cell,
    radius=1,
    boundary="wrap",
    grid=(512, 512),
    params=scalars(omega=1.6),
    fields=lambda grid: (W * (0.5 + uniform(0, *grid, 9)),),
    plain={
        "rolls": by_rolls,
        "planes": by_planes,
        "slices": by_slices,
        "channels first": by_channels_first,
    },
    operations=8 + 12 + 5 + 4 + 9 * 9,
)
