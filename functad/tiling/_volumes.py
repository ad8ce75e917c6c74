"""Host arrays: anything with `shape`, `dtype` and slicing. Only plain boxes are ever asked for."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.tiling._layout import Tile
from functad.tree import describe, is_tracer


def is_volume(x: Any) -> bool:
    return all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))


def volume_type(x: Any, name: str) -> jax.ShapeDtypeStruct:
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


def on_host(x: Any) -> Any:
    """Slicing a JAX array would compile a program for each box."""
    return np.asarray(x) if isinstance(x, jax.Array) else x


def read(volume: Any, tile: Tile, dtype: Any) -> np.ndarray:
    """A fresh copy of a tile's window."""
    window = np.empty(tile.window + tuple(volume.shape[len(tile.axes) :]), dtype)
    for source, target in tile.pieces():
        window[target] = np.asarray(volume[source])
    return window


def add(volume: np.ndarray, tile: Tile, window: np.ndarray) -> None:
    """The transpose of `read`."""
    for target, source in tile.pieces():
        volume[target] += window[source]


def check_out(out: Any, name: str, like: Any, others: Sequence[tuple[str, Any]]) -> None:
    """Refuse a destination that cannot take the result, or that is also something else."""
    writable = is_volume(out) and hasattr(out, "__setitem__") and not isinstance(out, jax.Array)
    if not writable or (isinstance(out, np.ndarray) and not out.flags.writeable):
        raise TypeError(
            f"{name} is {describe(out)}, which cannot be written to. Pass a NumPy array, a memmap "
            "opened with mode 'w+' or 'r+', or a zarr array."
        )
    fits = np.can_cast(like.dtype, out.dtype, "same_kind") or all(
        jnp.issubdtype(x.dtype, jnp.floating) for x in (like, out)
    )
    if tuple(out.shape) != like.shape or not fits:
        raise ValueError(
            f"{name} is {describe(out)}, but the result is {describe(like)}. Give it that shape, "
            "and a dtype of the same kind."
        )
    for other_name, other in others:
        if _overlap(out, other):
            raise ValueError(
                f"{name} shares its storage with {other_name}, so tiles would overwrite cells that "
                "are still needed. Write to a separate array."
            )


def _overlap(a: Any, b: Any) -> bool:
    if hasattr(a, "store_path") and hasattr(b, "store_path"):  # One zarr array, opened twice.
        return str(a.store_path) == str(b.store_path)
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return a is b
    if np.shares_memory(a, b):
        return True
    # Two maps of one file. Views of one map were settled above.
    a, b = _whole_map(a), _whole_map(b)
    if (
        a is None
        or b is None
        or a is b
        or not all(os.path.exists(x.filename or "") for x in (a, b))
    ):
        return False
    apart = a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    return os.path.samefile(a.filename, b.filename) and not apart


def _whole_map(x: Any) -> Any:
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x if isinstance(x, np.memmap) else None
