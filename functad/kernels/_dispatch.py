"""Run one pass on one device: pick the backend by the platform, and map it over batch axes."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from functad.codegen import Unsupported
from functad.core import draws_by_batch, fill, only, warn
from functad.kernels._cell import Cell
from functad.kernels._halos import Cropped
from functad.kernels._pass import Pass
from functad.kernels._xla import Xla


@dataclasses.dataclass(frozen=True)
class _Pallas:
    module: Any
    target: Any

    def forward(self, cell: Cell, *args: Any) -> list[Any]:
        return self.module.forward(cell, *args, target=self.target)

    def backward(self, cell: Cell, *args: Any) -> list[Any]:
        return self.module.backward(cell, *args, target=self.target)


def run(spec: Pass, platform: str, operands: Sequence[Any], padded: tuple[int, ...] = ()) -> list:
    """The results of `spec`. Along the grid axes in `padded`, the fields include their halos."""
    sizes = spec.sizes(operands)
    if 0 in sizes.values():
        return [jnp.zeros(shape, dtype) for shape, dtype in spec.result_types(operands)]
    try:
        if pallas := choose_pallas(spec, platform):
            backend = Cropped(pallas, padded) if padded else pallas
            # Under a `jit` of its own, a trace that fails half way leaves nothing behind.
            return jax.jit(lambda *xs: _map(spec, backend, 1, *xs))(*operands)
    except Unsupported as error:
        refuse_or_warn(spec, error)
    xla = Xla(platform == "cpu", padded)
    together = xla.tile_cells(spec.cell) // math.prod(sizes[axis] for axis in spec.grid_axes)
    if any(map(draws_by_batch, spec.cell.jaxpr.eqns)):
        together = 1
    return _map(spec, xla, together, *operands)


def choose_pallas(spec: Pass, platform: str) -> _Pallas | None:
    """The Pallas backend if it is to be used. Raises `Unsupported` if it should be but cannot."""
    if spec.backend == "xla" or (spec.backend == "auto" and platform != "cuda"):
        return None
    module = importlib.import_module("functad.kernels.pallas")  # Slow to import.
    target = module.INTERPRET if platform == "cpu" else None
    if platform == "cuda":
        target = module.choose_target()
    if target is None:
        if spec.backend == "auto":
            return None
        raise Unsupported(f"this JAX has no Pallas compiler for this {platform} device")
    module.check(spec.cell, target)
    return _Pallas(module, target)


def refuse_or_warn(spec: Pass, error: Unsupported) -> None:
    cause = f"Pallas cannot compile this stencil: {str(error).rstrip('.')}."
    if spec.backend == "pallas":
        raise Unsupported(f'{cause} Use backend="auto" or "xla", or change the cell.') from error
    warn(f'{cause} It runs as XLA tiles instead; pass backend="xla" to silence this warning.')


def _map(spec: Pass, backend: Any, together: int, *operands: Any) -> list[Any]:
    """Peel off the outermost batch axis, running up to `together` of its entries at once."""
    if not spec.mapped:
        return _unbatched(spec, backend, operands)
    marks, inner = spec.mapped[0], dataclasses.replace(spec, mapped=spec.mapped[1:])
    rows = only(operands, marks)
    size, *others = (spec.sizes(operands)[axis] for axis in spec.batch_axes)

    def one(row: list[Any]) -> list[Any]:
        return _map(inner, backend, together, *fill(row, operands))

    chunk = together // math.prod(others)
    mapper = functools.partial(lax.map, one, batch_size=chunk if chunk > 1 else None)
    return jax.vmap(one)(rows) if chunk >= max(size, 2) else mapper(rows)


def _unbatched(spec: Pass, backend: Any, operands: Sequence[Any]) -> list[Any]:
    first, last = spec.fields.start, spec.fields.stop
    inputs = spec.cell, list(operands[:first]), list(operands[first:last])
    if spec.given is None:
        return list(backend.forward(*inputs))
    take = iter(operands[last:]).__next__
    cotangents = [take() if given else None for given in spec.given]
    gradients = backend.backward(*inputs, cotangents, spec.wanted)
    return [gradients[i] for i in spec.sources]
