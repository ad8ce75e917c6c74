"""Pad a field by its boundary rule, and fold the padding's gradient back.

`jnp.pad` and its transpose copy the volume once an axis or more, and so does writing the faces in
place. These forms each fuse into one pass.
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


def planes(x: Any, indices: Sequence[int] | np.ndarray, axis: int) -> Any:
    parts = [lax.slice_in_dim(x, int(i), int(i) + 1, axis=axis) for i in indices]
    return lax.concatenate(parts, axis)


def pad(x: Any, widths: Sequence[int], boundary: str) -> Any:
    """As `numpy.pad`, with one width an axis."""
    if boundary == "zero" or not any(widths):
        return jnp.pad(x, [(r, r) for r in widths])
    shape = [size + 2 * r for size, r in zip(x.shape, widths, strict=True)]

    def source(axis: int) -> Any:
        size, r = x.shape[axis], widths[axis]
        i = lax.broadcasted_iota("int32", shape, axis) - r
        if r == 0 or boundary == "edge":
            return jnp.clip(i, 0, size - 1)
        if boundary == "wrap":
            return lax.rem(i + math.ceil(r / size) * size, np.int32(size))
        return size - 1 - abs(size - 1 - abs(i))

    index = tuple(map(source, range(x.ndim)))
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
                here = lax.broadcasted_iota("int32", out.shape, axis) == int(target)
                out = jnp.where(here, out + planes(halo, [i], axis), out)
    return out
