"""A 27-8-1 network on each 3x3x3 window of a volume."""

import jax
import jax.numpy as jnp

from ._model import Model, normal
from ._plain import box, pad, slices, windows


def cell(p, window):
    return jnp.tanh(window.ravel() @ p["w"] + p["b"]) @ p["v"]


# The same in plain JAX.


def on_stack(p, stack):
    hidden = jnp.tanh(p["w"].T @ stack.reshape(27, -1) + p["b"][:, None])
    return (p["v"] @ hidden).reshape(stack.shape[-3:])


def by_slices(p, x):
    return on_stack(p, jnp.stack(slices(x, box(1, 3), "edge")))


def by_axis(p, x):
    """Builds the windows one axis at a time, from 9 slices in place of 27."""
    stack = pad(x, 1, 3, "edge")
    for axis in (-1, -2, -3):
        size = x.shape[axis]
        parts = [jax.lax.slice_in_dim(stack, k, k + size, axis=stack.ndim + axis) for k in range(3)]
        stack = jnp.stack(parts)
    return on_stack(p, stack)


def by_conv(p, x):
    kernel = p["w"].reshape(3, 3, 3, 1, -1)
    padded = pad(x, 1, 3, "edge")[None, ..., None]
    layout = ("NDHWC", "DHWIO", "NDHWC")
    h = jax.lax.conv_general_dilated(padded, kernel, (1, 1, 1), "VALID", dimension_numbers=layout)
    return jnp.tanh(h[0] + p["b"]) @ p["v"]


MODEL = Model(
    cell,
    radius=1,
    boundary="edge",
    grid=(96, 96, 96),
    params={"w": normal(0, 27, 8) / 5, "b": normal(1, 8) / 5, "v": normal(2, 8) / 3},
    fields=lambda grid: (normal(3, *grid),),
    plain={
        "by axis": by_axis,
        "slices": by_slices,
        "windows": windows(cell, 1, 3, "edge"),
        "conv": by_conv,
    },
    operations=2 * 27 * 8 + 8 + 2 * 8,
)
