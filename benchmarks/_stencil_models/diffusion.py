"""One step of Perona-Malik diffusion on 7 points: it smooths a volume and keeps its edges."""

import jax.numpy as jnp

from ._model import Model, normal, scalars
from ._plain import faces, slices

FACES = [(0, 1, 1), (2, 1, 1), (1, 0, 1), (1, 2, 1), (1, 1, 0), (1, 1, 2)]


def diffuse(p, centre, neighbours, exp=jnp.exp):
    steps = [x - centre for x in neighbours]
    return centre + p["rate"] * sum(d * exp(-p["sharpness"] * d * d) for d in steps)


def cell(p, window):
    return diffuse(p, window[1, 1, 1], [window[at] for at in FACES])


# The same in plain JAX.


def by_slices(p, x):
    return diffuse(p, x, slices(x, faces(3), "edge"))


def by_fluxes(p, x):
    """Rewritten by hand: what leaves one cell enters the next, which halves the work."""
    total = 0
    for axis in range(3):
        d = jnp.diff(x, axis=axis)
        widths = [(1, 1) if a == axis else (0, 0) for a in range(3)]
        total += jnp.diff(jnp.pad(d * jnp.exp(-p["sharpness"] * d * d), widths), axis=axis)
    return x + p["rate"] * total


MODEL = Model(
    cell,
    radius=1,
    boundary="edge",
    grid=(96, 96, 96),
    params=scalars(rate=0.1, sharpness=0.5),
    fields=lambda grid: (normal(3, *grid),),
    plain={"fluxes": by_fluxes, "slices": by_slices},
    operations=6 * 6 + 1,
)
