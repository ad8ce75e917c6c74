"""Pad a field by its boundary rule, and fold the padding's gradient back.

`jnp.pad` and its transpose copy the volume once an axis or more. Here it is copied once, and the
faces are written in place.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


def sources(size: int, radius: int, boundary: str) -> tuple[np.ndarray, np.ndarray]:
    """The cells that the padding before an axis repeats, and those that the padding after does."""
    padded = np.pad(np.arange(size), radius, boundary)  # type: ignore
    return padded[:radius], padded[radius + size :]


def planes(x: Any, indices: Sequence[int] | np.ndarray, axis: int) -> Any:
    parts = [lax.slice_in_dim(x, int(i), int(i) + 1, axis=axis) for i in indices]
    return lax.concatenate(parts, axis)


def pad(x: Any, widths: Sequence[int], boundary: str) -> Any:
    """As `numpy.pad`, with one width an axis."""
    if not any(widths):
        return x
    out = jnp.zeros([n + 2 * r for n, r in zip(x.shape, widths, strict=True)], x.dtype)
    out = lax.dynamic_update_slice(out, x, widths)
    for axis, (size, r) in enumerate(zip(x.shape, widths, strict=True)):
        if r and boundary != "zero":
            for start, indices in zip((0, r + size), sources(size, r, boundary), strict=True):
                face = planes(out, indices + r, axis)
                out = lax.dynamic_update_slice_in_dim(out, face, start, axis)
    return out


def fold(x: Any, widths: Sequence[int], boundary: str) -> Any:
    """The transpose of `pad`."""
    for axis, r in enumerate(widths):
        size = x.shape[axis] - 2 * r
        if r and boundary != "zero":
            targets = r + np.concatenate(sources(size, r, boundary))
            for at, to in zip([*range(r), *range(r + size, 2 * r + size)], targets, strict=True):
                total = planes(x, [to], axis) + planes(x, [at], axis)
                x = lax.dynamic_update_slice_in_dim(x, total, int(to), axis)
    return lax.slice(x, widths, [n - r for n, r in zip(x.shape, widths, strict=True)])
