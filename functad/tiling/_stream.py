"""Run a sweep over all tiles: a thread reads the next patch while the device computes this one."""

import concurrent.futures
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from functad.core import abstract, evaluate, wide
from functad.tiling import _volumes
from functad.tiling._layout import Axis, Tile, patch_shape, tile_count, tiles
from functad.tiling._sweeps import Kind, Port, Sweep
from functad.tiling._volumes import Volume, Writer


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Tiles, and the function's program for one of their patches."""

    axes: tuple[Axis, ...]
    jaxpr: core.ClosedJaxpr  # See `Survey.program`.
    failures: list[str]  # The program's checks append their messages here.
    _programs: dict[Sweep, Any] = dataclasses.field(default_factory=dict)

    def program(self, sweep: Sweep) -> Any:
        """Compiled: `(inputs, where the patch starts, the tile's bounds in it) -> results`."""
        jaxpr = self.jaxpr
        cut = [n for n, axis in enumerate(self.axes) if axis.count > 1]

        def _tile(inputs: list[Array], starts: Array, bounds: Array) -> list[Array]:
            def on_patch(own: list[Array]) -> list[Array]:
                return evaluate(jaxpr, [*own, *(starts[n] for n in cut)])

            return sweep.on_tile(on_patch, bounds)(inputs)

        return self._programs.setdefault(sweep, jax.jit(_tile))

    def types(self, sweep: Sweep) -> list[jax.ShapeDtypeStruct]:
        """The types of the sweep's inputs for one tile."""
        patch = patch_shape(self.axes)
        return [
            x if kind is Kind.SHARED else abstract(x, patch + x.shape[len(patch) :])
            for kind, x in sweep.inputs
        ]

    def memory_analysis(self, sweep: Sweep) -> Any:
        rank = len(self.axes)
        places = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((rank,), (rank, 2)))
        return self.program(sweep).lower(self.types(sweep), *places).compile().memory_analysis()

    def run(
        self,
        sweep: Sweep,
        inputs: Sequence[Any],
        *,
        writers: Sequence[Writer | None] = (),
        label: str | None = None,
        seen: Callable[[int, Tile, np.ndarray], None] | None = None,
    ) -> list[Any]:
        """The results on the host: sums in 64 bits, and volumes, or the `writers`' if given.

        `seen(n, tile, patch)` is told of each patch that is read from input `n`.
        """
        ports = list(enumerate(sweep.inputs))
        inputs = [
            jnp.asarray(x, port.type.dtype) if port.kind is Kind.SHARED else _volumes.on_host(x)
            for x, port in zip(inputs, sweep.inputs, strict=True)
        ]
        given = dict(enumerate(writers))
        totals = [given.get(n) or _blank(port) for n, port in enumerate(sweep.results)]

        def read(tile: Tile) -> tuple[list[Any], np.ndarray, np.ndarray]:
            arguments = list(inputs)
            for n, port in ports:
                if port.kind is not Kind.SHARED:
                    arguments[n] = _volumes.read(inputs[n], tile, port.type.dtype)
                    if seen:
                        seen(n, tile, arguments[n])
            starts = [
                span.start % axis.size for span, axis in zip(tile.spans, self.axes, strict=True)
            ]
            bounds = [(part.start, part.stop) for part in tile.in_patch(tile.box)]
            return arguments, np.array(starts).astype("int32"), np.array(bounds, "int32")

        self.failures.clear()
        for done, (tile, parts) in enumerate(self._computed(self.program(sweep), read), 1):
            if self.failures:
                raise ValueError(self.failures[0])
            for total, part, port in zip(
                totals, map(np.asarray, parts), sweep.results, strict=True
            ):
                if isinstance(total, Writer):
                    total.write(tile, part)
                elif port.kind is Kind.VOLUME:
                    _volumes.add(total, tile, part)
                else:
                    total += part.sum(tuple(range(part.ndim - total.ndim)), total.dtype)
            _report(label, done, tile_count(self.axes))
        return [_finished(total, port) for total, port in zip(totals, sweep.results, strict=True)]

    def _computed(
        self, program: Callable[..., Any], read: Callable[[Tile], tuple]
    ) -> Iterator[tuple[Tile, Any]]:
        """Each tile with its results, handed over while the next one is being computed."""
        waiting = tiles(self.axes)
        with concurrent.futures.ThreadPoolExecutor(1, "functad-read") as reader:

            def read_ahead() -> tuple[Tile, concurrent.futures.Future] | None:
                return next(((tile, reader.submit(read, tile)) for tile in waiting), None)

            coming = read_ahead()
            last = None
            while coming:
                tile, arguments = coming[0], coming[1].result()
                jax.block_until_ready(last)  # Two tiles at work would take twice the memory.
                coming = read_ahead()
                now = tile, program(*arguments)
                if last:
                    yield last
                last = now
        assert last is not None
        yield jax.block_until_ready(last)


def _blank(port: Port) -> Any:
    shape, dtype = port.type.shape, port.type.dtype
    if port.kind is Kind.CELLS:
        return Writer(np.empty(shape, dtype), "the result", hold=False)
    if port.kind is Kind.VOLUME:
        return np.zeros(shape, wide(dtype))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.zeros(shape, np.complex128)
    return np.zeros(shape, np.float64 if jnp.issubdtype(dtype, jnp.floating) else np.int64)


def _finished(total: Any, port: Port) -> Volume:
    if isinstance(total, Writer):
        return total.volume
    return total.astype(port.type.dtype, copy=False) if port.kind is Kind.VOLUME else total


def _report(label: str | None, done: int, total: int) -> None:
    if label and 100 * done // total > 100 * (done - 1) // total:
        print(
            f"\r{label}: tile {done} of {total}",
            end="\n" * (done == total),
            file=sys.stderr,
            flush=True,
        )
