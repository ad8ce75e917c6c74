"""Run one pass on one device: pick the backend by the platform, and map it over batch axes."""

import dataclasses
import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from functad.codegen import TooLarge, Unsupported
from functad.core import draws_by_batch, fill, only, warn
from functad.kernels._cell import Cell, is_symbolic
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
    if spec.cell.is_symbolic or is_symbolic(sizes.values()):
        return _run_symbolic(spec, Xla(platform == "cpu", padded), operands)
    try:
        if backend := choose(spec, platform, padded):
            # A native kernel loops over batch axes itself.
            together = 1 if isinstance(backend, _Pallas | Cropped) else sys.maxsize
            # Under a `jit` of its own, a trace that fails half way leaves nothing behind.
            return jax.jit(lambda *xs: _map(spec, backend, together, *xs))(*operands)
    except Unsupported as error:
        refuse_or_warn(spec, platform, error)
    xla = Xla(platform == "cpu", padded)
    together = xla.block_cells(spec.cell) // math.prod(sizes[axis] for axis in spec.grid_axes)
    if any(map(draws_by_batch, spec.cell.jaxpr.eqns)):
        together = 1
    return _map(spec, xla, together, *operands)


def _run_symbolic(spec: Pass, xla: Xla, operands: Sequence[Any]) -> list:
    """Run a pass whose shapes are symbolic. Only XLA can: a kernel is compiled for fixed sizes."""
    if spec.backend not in ("auto", "xla"):
        raise Unsupported(
            f'backend="{spec.backend}" compiles a stencil for fixed sizes, but these shapes are '
            'symbolic. Use backend="auto" or "xla", or export for fixed shapes.'
        )
    return _map(spec, xla, 1, *operands)


def choose(spec: Pass, platform: str, padded: tuple[int, ...] = ()) -> Any:
    """The compiled backend to use, or `None` for XLA. Raises `Unsupported` if it cannot be used."""
    name = _backend_name(spec, platform)
    if name == "native":
        return _native(spec, platform, padded)
    pallas = _pallas(spec, platform) if name == "pallas" else None
    return Cropped(pallas, padded) if pallas and padded else pallas


def _backend_name(spec: Pass, platform: str) -> str:
    if spec.backend != "auto":
        return spec.backend
    return {"cpu": "native" if has_llvm() else "xla", "cuda": "pallas"}.get(platform, "xla")


@functools.cache
def has_llvm() -> bool:
    """Cached, so that a system without native kernels is warned only once."""
    try:
        importlib.import_module("functad.codegen.native").host()
    except Unsupported as error:
        warn(f"Stencils and particle kernels run on XLA, which is slower: {error}.")
        return False
    return True


def _native(spec: Pass, platform: str, padded: tuple[int, ...]) -> Any:
    if platform != "cpu":
        raise Unsupported(f"native kernels run on a CPU, and this is a {platform} device")
    module = importlib.import_module("functad.kernels.native")  # Loads LLVM.
    return module.Native(module.check(spec), padded)


def pallas_target(backend: str, platform: str) -> Any:
    """The launcher. Where there is none, "auto" gets `None` and a named backend an error."""
    module = importlib.import_module("functad.kernels.pallas")  # Slow to import.
    target = module.INTERPRET if platform == "cpu" else None
    if platform == "cuda":
        target = module.choose_target()
    if target is None and backend != "auto":
        raise Unsupported(f"this JAX has no Pallas compiler for this {platform} device")
    return target


def _pallas(spec: Pass, platform: str) -> _Pallas | None:
    if (target := pallas_target(spec.backend, platform)) is None:
        return None
    module = importlib.import_module("functad.kernels.pallas")
    if spec.backend == "auto" and module.is_mostly_products(spec.cell):
        return None
    module.check(spec.cell, target)
    return _Pallas(module, target)


def refuse_or_warn(spec: Pass, platform: str, error: Unsupported) -> None:
    compiler = "Pallas" if _backend_name(spec, platform) == "pallas" else "The native backend"
    cause = f"{compiler} cannot compile this stencil: {str(error).rstrip('.')}."
    if spec.backend != "auto":
        raise Unsupported(f'{cause} Use backend="auto" or "xla", or change the cell.') from error
    # On a CPU, XLA is a usual place for a cell with an FFT, say. But a user who widens a cell by a
    # little should learn why it got slower.
    if platform != "cpu" or isinstance(error, TooLarge):
        warn(f'{cause} It runs on XLA instead; pass backend="xla" to silence this warning.')


def _map(spec: Pass, backend: Any, together: int, *operands: Any) -> list[Any]:
    """Peel off the outermost batch axis, running up to `together` of its entries at once."""
    if not spec.mapped:
        return _unbatched(spec, backend, operands)
    marks, inner = spec.mapped[0], dataclasses.replace(spec, mapped=spec.mapped[1:])
    rows = only(operands, marks)

    def one(row: list[Any]) -> list[Any]:
        return _map(inner, backend, together, *fill(row, operands))

    size, *others = (spec.sizes(operands)[axis] for axis in spec.batch_axes)
    if is_symbolic([size, *others]):
        return lax.map(one, rows)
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
