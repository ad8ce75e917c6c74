"""The ways to reach a cell's neighbours in plain JAX.

An *offset* is a neighbour's position less the cell's own. `slices`, `shifts` and `rolls` each take
a field and some offsets, and give one array an offset, which holds that neighbour of every cell.
"""

import itertools

import jax
import jax.numpy as jnp


def box(radius, ndim):
    """The offsets of a whole window, in the order of `window.ravel()`."""
    return list(itertools.product(range(-radius, radius + 1), repeat=ndim))


def faces(ndim, distance=1):
    """The two offsets along each axis."""
    return [
        tuple(step if a == axis else 0 for a in range(ndim))
        for axis in range(ndim)
        for step in (-distance, distance)
    ]


def pad(x, radius, ndim, mode):
    return jnp.pad(x, [(radius, radius)] * ndim + [(0, 0)] * (x.ndim - ndim), mode)


def cut(padded, radius, offsets):
    """Slices of a padded JAX array or PyTorch tensor."""

    def along(axis, step):
        return slice(radius + step, padded.shape[axis] - radius + step)

    return [padded[tuple(itertools.starmap(along, enumerate(offset)))] for offset in offsets]


def slices(x, offsets, mode="constant"):
    """Slices of one padded copy. `mode` is that of `jnp.pad`."""
    radius = max(abs(step) for offset in offsets for step in offset)
    return cut(pad(x, radius, len(offsets[0]), mode), radius, offsets)


def shifts(x, offsets):
    """Zeros outside the grid, with no padded copy: what is added at one end is cut at the other."""
    return [jax.lax.pad(x, 0.0, [(-step, step, 0) for step in offset]) for offset in offsets]


def rolls(x, offsets):
    """A grid that wraps round."""
    axes = tuple(range(len(offsets[0])))
    return [jnp.roll(x, tuple(-step for step in offset), axes) for offset in offsets]


def correlate(x, kernel, padding):
    """A convolution of one channel."""
    return jax.lax.conv(x[None, None], kernel[None, None], (1,) * x.ndim, padding)[0, 0]


def windows(cell, radius, ndim, mode):
    """Builds every window of the grid, and maps the cell over them."""

    def form(p, *fields):
        grid = fields[0].shape[:ndim]
        stacks = [jnp.stack(slices(x, box(radius, ndim), mode), ndim) for x in fields]
        flat = [s.reshape(-1, *[2 * radius + 1] * ndim, *s.shape[ndim + 1 :]) for s in stacks]
        out = jax.vmap(lambda *seen: cell(p, *seen))(*flat)
        return jax.tree.map(lambda y: y.reshape(*grid, *y.shape[1:]), out)

    return form
