"""Run a transfer on one device: pick the backend by the platform, and map it over batch axes."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from functad.codegen import STRUCTURES, Unsupported
from functad.core import fill, only, warn
from functad.kernels._dispatch import has_llvm
from functad.kernels.particles import _xla
from functad.kernels.particles._scalarize import scalarized
from functad.kernels.particles._transfer import Transfer

Backend = Callable[[Array, Sequence[Array]], list[Array]]
"""From the int32 corners of one or more particles, and the inputs, to the results."""


def choose(spec: Transfer, platform: str, exported: bool) -> Callable[..., list[Array]]:
    """The function from the operands of `spec` to its results."""
    try:
        if backend := _compiled(spec, platform, exported):
            return functools.partial(_run, spec, backend, _all_at_once)
    except Unsupported as error:
        _refuse_or_warn(spec, error)
    backend = functools.partial(_xla.run, spec, in_order=platform == "cpu")
    return functools.partial(_run, spec, backend, lax.map)


def _compiled(spec: Transfer, platform: str, exported: bool) -> Backend | None:
    """The compiled backend that is to be used, if any. Raises `Unsupported` if it cannot be."""
    is_auto = spec.backend == "auto"
    if spec.backend == "native" or (is_auto and platform == "cpu" and not exported and has_llvm()):
        if platform != "cpu" or exported:
            raise Unsupported("native kernels run only on the CPU of the process that made them")
        native = importlib.import_module("functad.kernels.particles.native")  # It loads LLVM.
        return functools.partial(native.run, scalarized(spec, STRUCTURES, "cpu"))
    return None


def _refuse_or_warn(spec: Transfer, error: Unsupported) -> None:
    cause = (
        f"This particle function cannot be compiled: {str(error).rstrip('.')}. If it needs an "
        "operation that kernels lack, such as an SVD, compute that before the call and pass the "
        "result in with the particles."
    )
    if spec.backend != "auto":
        raise Unsupported(f'{cause} Or use backend="auto" or "xla".') from error
    warn(f'{cause} It runs on XLA instead; pass backend="xla" to silence this warning.')


def _all_at_once(fun: Callable[..., list[Array]], rows: list[Array | None]) -> list[Array]:
    return jax.vmap(fun)(rows)


def _run(spec: Transfer, backend: Backend, mapper: Callable, *operands: Array) -> list[Array]:
    """Peel off the batch axes, outermost first, each with `mapper`."""
    if 0 in spec.sizes(operands).values() or not spec.outputs:
        return [jnp.zeros(shape, dtype) for shape, dtype in spec.result_types(operands)]
    if not spec.mapped:
        return backend(_as_int32(spec, operands[0]), operands[1:])
    inner = dataclasses.replace(spec, mapped=spec.mapped[1:])
    rows = only(operands, spec.mapped[0])
    return mapper(lambda row: _run(inner, backend, mapper, *fill(row, operands)), rows)


def _as_int32(spec: Transfer, corners: Array) -> Array:
    """Corners that name the same cells. A plain cast could bring a far one back into the grid."""
    if jnp.iinfo(corners.dtype).max > jnp.iinfo(jnp.int32).max:
        if spec.boundary == "wrap":
            corners %= jnp.array(spec.grid, corners.dtype)
        else:
            lowest = max(jnp.iinfo(corners.dtype).min, -(2**30))
            corners = jnp.clip(corners, lowest, 2**30)
    return corners.astype(jnp.int32)
