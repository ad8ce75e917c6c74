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
from functad.kernels._dispatch import has_llvm, pallas_target
from functad.kernels.particles import _xla
from functad.kernels.particles._scalarize import scalarized
from functad.kernels.particles._transfer import Transfer

Backend = Callable[[Array, Sequence[Array]], list[Array]]
"""From the int32 corners of one or more particles, and the inputs, to the results."""


def choose(spec: Transfer, platform: str, exported: bool) -> Callable[..., list[Array]]:
    """The function from the operands of `spec` to its results."""
    in_xla = functools.partial(_xla.run, spec, in_order=platform == "cpu")
    on_xla = functools.partial(_run, spec, in_xla, lax.map)
    name = _backend_name(spec, platform, exported)
    # Most refusals come here, and not inside the partitioner, where the message would be buried.
    try:
        backend = _COMPILED[name](spec, platform) if name in _COMPILED else None
    except Unsupported as error:
        _refuse_or_warn(spec, error)
        return on_xla
    if backend is None:
        return on_xla
    mapper = _all_at_once if name == "native" else lax.map

    def run(*operands: Array) -> list[Array]:
        try:  # Under a `jit` of its own, a trace that fails half way leaves nothing behind.
            return jax.jit(functools.partial(_run, spec, backend, mapper))(*operands)
        except Unsupported as error:
            _refuse_or_warn(spec, error)
            return on_xla(*operands)

    return run


def _backend_name(spec: Transfer, platform: str, exported: bool) -> str:
    if spec.backend != "auto":
        return spec.backend
    if platform == "cpu":
        return "native" if not exported and has_llvm() else "xla"
    return "pallas" if platform == "cuda" else "xla"


def _native(spec: Transfer, platform: str) -> Backend:
    if platform != "cpu":
        raise Unsupported(f"native kernels run on a CPU, and this is a {platform} device")
    module = importlib.import_module("functad.kernels.particles.native")  # Loads LLVM.
    return functools.partial(module.run, scalarized(spec, STRUCTURES, "cpu"))


def _pallas(spec: Transfer, platform: str) -> Backend | None:
    """`None` on a device that Pallas does not support."""
    if (target := pallas_target(spec.backend, platform)) is None:
        return None
    module = importlib.import_module("functad.kernels.particles._pallas")
    return functools.partial(module.run, scalarized(spec, (), "cuda"), target=target)


_COMPILED = {"native": _native, "pallas": _pallas}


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
