"""Run a transfer on one device: pick the backend by the platform, and map it over batch axes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from functad.core import fill, only
from functad.kernels.particles import _xla
from functad.kernels.particles._transfer import Transfer

Backend = Callable[[Array, Sequence[Array]], list[Array]]
"""From the int32 corners of one or more particles, and the inputs, to the results."""


def choose(spec: Transfer, platform: str) -> Callable[..., list[Array]]:
    """The function from the operands of `spec` to its results."""
    backend = functools.partial(_xla.run, spec, in_order=platform == "cpu")
    return functools.partial(_run, spec, backend)


def _run(spec: Transfer, backend: Backend, *operands: Array) -> list[Array]:
    if 0 in spec.sizes(operands).values():
        return [jnp.zeros(shape, dtype) for shape, dtype in spec.result_types(operands)]
    if not spec.mapped:
        return backend(_as_int32(spec, operands[0]), operands[1:])
    inner = dataclasses.replace(spec, mapped=spec.mapped[1:])
    rows = only(operands, spec.mapped[0])
    return lax.map(lambda row: _run(inner, backend, *fill(row, operands)), rows)


def _as_int32(spec: Transfer, corners: Array) -> Array:
    """Corners that name the same cells. A plain cast could bring a far one back into the grid."""
    if jnp.iinfo(corners.dtype).max > jnp.iinfo(jnp.int32).max:
        if spec.boundary == "wrap":
            corners %= jnp.array(spec.grid, corners.dtype)
        else:
            lowest = max(jnp.iinfo(corners.dtype).min, -(2**30))
            corners = jnp.clip(corners, lowest, 2**30)
    return corners.astype(jnp.int32)
