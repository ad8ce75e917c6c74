"""Pad a field by its boundary rule, and fold the padding's gradient back.

`jnp.pad` and its transpose copy the volume once an axis or more, and so does writing the faces in
place. These forms need one pass, or two.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


def sources(size: int, radius: int, boundary: str) -> tuple[np.ndarray, np.ndarray]:
    """The cells that the padding before an axis repeats, and those that the padding after does."""
    padded = np.pad(np.arange(size), radius, boundary)  # type: ignore
    return padded[:radius], padded[radius + size :]


def source(index: Any, size: int, boundary: str) -> tuple[Any, Any]:
    """The cell that a traced place repeats, and whether it does: it may stand for a zero."""
    if boundary == "wrap":
        return index % size, True
    if boundary == "reflect":
        return size - 1 - abs(size - 1 - abs(index)), True
    nearest = jnp.clip(index, 0, size - 1)
    return nearest, boundary == "edge" or nearest == index


def take(x: Any, indices: Any, axis: int, boundary: str) -> Any:
    """The planes at `indices`, which may lie outside the grid."""
    indices, real = source(indices, x.shape[axis], boundary)
    x = jnp.take(x, indices, axis, mode="clip")
    if boundary == "zero":
        x = jnp.where(real.reshape(-1, *[1] * (x.ndim - axis - 1)), x, jnp.zeros((), x.dtype))
    return x


def planes(x: Any, indices: Sequence[int] | np.ndarray, axis: int) -> Any:
    parts = [lax.slice_in_dim(x, int(i), int(i) + 1, axis=axis) for i in indices]
    return lax.concatenate(parts, axis)


def pad(x: Any, widths: Sequence[int], boundary: str) -> Any:
    """As `numpy.pad`, with one width an axis."""
    if boundary == "zero" or not any(widths):
        return jnp.pad(x, [(r, r) for r in widths])
    *leading, length = x.shape
    if any(widths[:-1]):  # Whole rows are picked: an index a cell would outweigh the volume.
        rows = jnp.arange(math.prod(leading), dtype="int32").reshape(leading)
        rows = jnp.pad(rows, [(r, r) for r in widths[:-1]], boundary)
        x = jnp.take(x.reshape(math.prod(leading), length), rows, 0, mode="clip")
    if widths[-1]:
        before, after = (planes(x, i, x.ndim - 1) for i in sources(length, widths[-1], boundary))
        x = lax.concatenate([before, x, after], x.ndim - 1)
    return x


def fold(x: Any, widths: Sequence[int], boundary: str, axis: int = 0) -> Any:
    """The transpose of `pad`, along the axes from `axis` on."""
    if axis == x.ndim:
        return x
    r, size = widths[axis], x.shape[axis] - 2 * widths[axis]
    part = lambda a, b: fold(lax.slice_in_dim(x, a, b, axis=axis), widths, boundary, axis + 1)
    out = part(r, r + size)
    if r and boundary != "zero":
        for start, targets in zip((0, r + size), sources(size, r, boundary), strict=True):
            halo = part(start, start + r)
            for i, target in enumerate(targets):
                # A mask of the volume's size would be lifted out of a loop of stencils, and kept.
                here = (jnp.arange(size) == target).reshape(-1, *[1] * (x.ndim - axis - 1))
                out = jnp.where(here, out + planes(halo, [i], axis), out)
    return out
