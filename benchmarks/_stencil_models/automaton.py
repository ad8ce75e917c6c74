"""One step of a neural cellular automaton with 16 channels, last, and 128 hidden units.

Each cell perceives its own state and that state's two Sobel gradients, and a network turns those
48 numbers into a change of state.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ._model import Model, normal
from ._plain import box, pad, rolls, slices

SOBEL = np.outer([-1, 0, 1], [1, 2, 1]).astype(np.float32) / 8


def update(p, state, perceived):
    return state + jax.nn.relu(perceived @ p["w"] + p["b"]) @ p["v"]


def cell(p, window):
    state = window[1, 1]
    gradients = [jnp.einsum("ij,ijc->c", sobel, window) for sobel in (SOBEL, SOBEL.T)]
    return update(p, state, jnp.concatenate([state, *gradients]))


# The same in plain JAX.

FILTERS = np.stack([np.outer([0, 1, 0], [0, 1, 0]), SOBEL, SOBEL.T], -1).astype(np.float32)


def perceive(neighbours):
    nw, n, ne, w, centre, e, sw, s, se = neighbours
    down = (sw - nw + 2 * (s - n) + se - ne) / 8
    across = (ne - nw + 2 * (e - w) + se - sw) / 8
    return [centre, down, across]


def on_neighbours(p, x, neighbours):
    perceived = jnp.concatenate(perceive(neighbours), -1)
    return update(p, x.reshape(-1, 16), perceived.reshape(-1, 48)).reshape(x.shape)


def by_slices(p, x):
    return on_neighbours(p, x, slices(x, box(1, 2), "wrap"))


def by_rolls(p, x):
    return on_neighbours(p, x, rolls(x, box(1, 2)))


def convolve(x, kernel, groups=1):
    padded = pad(x, 1, 2, "wrap")[None]
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        padded, kernel, (1, 1), "VALID", dimension_numbers=layout, feature_group_count=groups
    )[0]


def by_depthwise_conv(p, x):
    perceived = convolve(x, np.tile(FILTERS[:, :, None], 16), groups=16)
    w = p["w"].reshape(3, 16, -1).swapaxes(0, 1).reshape(48, -1)  # To the convolution's order.
    return update(p | {"w": w}, x, perceived)


def by_conv(p, x):
    """The filters and the first layer are both linear, so they make one convolution."""
    kernel = jnp.einsum("ijf,fch->ijch", FILTERS, p["w"].reshape(3, 16, -1))
    return x + jax.nn.relu(convolve(x, kernel) + p["b"]) @ p["v"]


def coarse(x):
    """Multiples of 1/64, whose sums are exact. Otherwise the order of a sum could move a hidden
    unit across the kink of its ReLU, and the forms' gradients would differ."""
    return np.round(x * 64) / 64


MODEL = Model(
    cell,
    radius=1,
    boundary="wrap",
    grid=(256, 256),
    params={
        "w": coarse(normal(0, 48, 128) / 7),
        "b": coarse(normal(1, 128) / 5) + 2**-16,  # No unit is exactly at the kink.
        "v": normal(2, 128, 16) / 30,
    },
    fields=lambda grid: (coarse(normal(3, *grid, 16)),),
    plain={
        "slices": by_slices,
        "rolls": by_rolls,
        "conv": by_conv,
        "depthwise conv": by_depthwise_conv,
    },
    operations=16 * 14 + 2 * 48 * 128 + 128 + 2 * 128 * 16,
)
