"""Host arrays: anything with `shape`, `dtype` and slicing. Only plain boxes are ever asked for."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import warn
from functad.tiling._layout import Box, Tile, patch_shape
from functad.tree import describe, is_inexact, is_tracer

Volume = Any
"""Anything with `shape`, `dtype` and slicing."""


def is_volume(x: Volume) -> bool:
    return all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))


def volume_type(x: Volume, name: str) -> jax.ShapeDtypeStruct:
    """The shape of a volume, and the dtype that its tiles have on the device."""
    if not is_volume(x) or not len(x.shape) or 0 in x.shape:
        fix = "Pass other values in params, the first argument."
        if hasattr(x, "dataobj"):
            fix = "Pass its .dataobj."
        raise TypeError(
            f"{name} is {describe(x)}, but each argument after the first must be a volume: an "
            f"array with shape, dtype and slicing, and at least one cell. {fix}"
        )
    dtype = x.dtype
    if not isinstance(x, np.ndarray | jax.Array) and not is_tracer(x):
        # A NIfTI file may say int16 and yield scaled floats.
        dtype = np.asarray(x[(slice(0, 1),) * len(x.shape)]).dtype
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Pass .filled(0) and .mask as two volumes.")
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise TypeError(f"{name} holds {dtype}, but a volume must hold numbers. Convert it first.")
    native = dtype if dtype.isnative else dtype.newbyteorder()
    return jax.ShapeDtypeStruct(tuple(map(int, x.shape)), jax.dtypes.canonicalize_dtype(native))


def on_host(x: Volume) -> Any:
    """Slicing a JAX array would compile a program for each box."""
    return np.asarray(x) if isinstance(x, jax.Array) else x


def read(volume: Volume, tile: Tile, dtype: np.dtype) -> np.ndarray:
    """A fresh copy of a tile's patch."""
    patch = _aligned(patch_shape(tile.axes) + tuple(volume.shape[len(tile.axes) :]), dtype)
    for source, target in tile.pieces():
        fix = "Turn on jax_enable_x64, or rescale the volume."
        patch[target] = _in_range(np.asarray(volume[source]), dtype, "A volume", fix)
    return patch


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts at a multiple of 64 bytes: XLA's CPU client copies any other."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, offset=-room.ctypes.data % 64)


def add(volume: np.ndarray, tile: Tile, patch: np.ndarray) -> None:
    """The transpose of `read`."""
    for target, source in tile.pieces():
        volume[target] += patch[source]


def _in_range(x: np.ndarray, dtype: np.dtype, name: str, fix: str) -> np.ndarray:
    """`x` in this dtype. A float may be rounded, but nothing may wrap round or become infinite."""
    with np.errstate(over="ignore"):
        new = x.astype(dtype, copy=False)
    if not np.can_cast(x.dtype, dtype):
        lost = np.isfinite(x) & ~np.isfinite(new) if is_inexact(new) else new != x
        if lost.any():
            raise ValueError(f"{name} holds {x[lost][0]}, which does not fit {new.dtype}. {fix}")
    return new


def fingerprint(tile: Tile, patch: np.ndarray) -> int:
    """The tile's share of a checksum of the volume, which is the same however that is tiled."""
    own = patch[tile.in_patch(tile.box)]
    bits = np.real(own)
    bits = bits.view(f"u{bits.dtype.itemsize}")
    total = 0
    for axis, part in enumerate(tile.box):
        planes = bits.sum(tuple(d for d in range(bits.ndim) if d != axis), np.uint64)
        total += int(planes @ (2 * np.arange(part.start, part.stop, dtype=np.uint64) + 1))
    return total + (fingerprint(tile, np.imag(patch)) if np.iscomplexobj(own) else 0)


@dataclasses.dataclass
class Writer:
    """Writes tiles to a volume, which may be one that is being read.

    Nothing can tell whether two objects stand for one file. So, with `hold`, the cells of a tile
    that are in a later tile's halo are written only once that tile has been read.
    """

    volume: Volume
    name: str
    hold: bool
    waiting: dict[tuple[int, ...], list[tuple[Box, np.ndarray]]] = dataclasses.field(
        default_factory=dict
    )

    def write(self, tile: Tile, patch: np.ndarray) -> None:
        fix = f"Give {self.name} a wider dtype, or cast the result in the function."
        for box, reader in tile.by_last_reader() if self.hold else [(tile.box, tile.index)]:
            cells = _in_range(patch[tile.in_patch(box)], self.volume.dtype, "The result", fix)
            # A view would keep the whole patch alive.
            self.waiting.setdefault(reader, []).append(
                (box, cells if reader == tile.index else cells.copy())
            )
        for box, cells in self.waiting.pop(tile.index, []):
            self.volume[box] = cells


def writer(out: Volume, name: str, like: Any, others: Sequence[tuple[str, Volume]]) -> Writer:
    """Refuse a destination that cannot take the result. `others` are the volumes in use."""
    writable = is_volume(out) and hasattr(out, "__setitem__") and not isinstance(out, jax.Array)
    if not writable or (isinstance(out, np.ndarray) and not out.flags.writeable):
        raise TypeError(
            f"{name} is {describe(out)}, which cannot be written to. Pass a NumPy array, a memmap "
            "opened with mode 'w+' or 'r+', or a zarr array."
        )
    floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (like, out))
    if tuple(out.shape) != like.shape or not (
        floats or np.can_cast(like.dtype, out.dtype, "same_kind")
    ):
        raise ValueError(
            f"{name} is {describe(out)}, but the result is {describe(like)}. Give it that shape, "
            "and a dtype of the same kind."
        )
    if is_inexact(out) and not np.can_cast(like.dtype, out.dtype):
        warn(
            f"{name} is {describe(out)}, so the result, {describe(like)}, is rounded. To say that "
            "this is meant, cast the result in the function."
        )
    for other_name, other in others:
        if _overlap(out, other):
            raise ValueError(
                f"{name} shares its storage with {other_name}, so tiles would overwrite cells that "
                "are still needed. Write to a separate array."
            )
    arrays = (np.ndarray, jax.Array)
    return Writer(
        out, name, hold=not all(isinstance(x, arrays) for x in (out, *dict(others).values()))
    )


def _overlap(a: Volume, b: Volume) -> bool:
    """Whether NumPy's own arrays, or its maps of a file, share bytes.

    One may hold the other's cells in any order, so holding borders back would not be enough.
    """
    if not isinstance(a, np.ndarray):
        return False
    if isinstance(b, np.ndarray) and np.shares_memory(a, b):
        return True
    mapped, other = _whole_map(a), _whole_map(b)
    path = getattr(b, "file_like", None) if other is None else other.filename  # A nibabel proxy's.
    if (
        mapped is None
        or mapped is other
        or not all(
            isinstance(p, str | os.PathLike) and os.path.exists(p) for p in (mapped.filename, path)
        )
    ):
        return False
    apart = other is not None and (
        mapped.offset + mapped.nbytes <= other.offset
        or other.offset + other.nbytes <= mapped.offset
    )
    return os.path.samefile(mapped.filename, path) and not apart  # type: ignore


def _whole_map(x: Volume) -> Any:
    while isinstance(getattr(x, "base", None), np.ndarray):
        x = x.base
    return x if isinstance(x, np.memmap) else None
