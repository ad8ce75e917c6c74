"""Run a sweep over all tiles: a thread reads the next patch while the device computes this one."""

import concurrent.futures
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from functad.core import abstract, evaluate, wide
from functad.tiling import _volumes, _workspace
from functad.tiling._layout import Axis, Tile, patch_shape, tile_count, tiles
from functad.tiling._sweeps import Kind, Port, Sweep
from functad.tiling._volumes import Volume, Writer
from functad.tree import PyTree


class _Program(NamedTuple):
    """`run(spare, inputs, where the patch starts, the tile's bounds in it)[0]` is a tile's results.

    They are written over `spare`, the results of an earlier tile. New buffers would come from the
    heap of whichever thread runs the tile, and each of those heaps would keep a few.
    """

    run: jax.stages.Wrapped
    arguments: list[PyTree]  # The types of those after `spare`.
    results: list[jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Tiles, and the function's program for one of their patches."""

    axes: tuple[Axis, ...]
    jaxpr: core.ClosedJaxpr  # See `Survey.program`.
    failures: list[str]  # The program's checks append their messages here.
    padded: bool = False  # See `_workspace.py`.
    _programs: dict[Sweep, _Program] = dataclasses.field(default_factory=dict, init=False)

    def program(self, sweep: Sweep) -> _Program:
        if sweep in self._programs:
            return self._programs[sweep]
        jaxpr = self.jaxpr
        padded = self.padded
        cut = [n for n, axis in enumerate(self.axes) if axis.count > 1]

        @jax.jit
        def compute(inputs: list[Array], starts: Array, bounds: Array) -> list[Array]:
            def on_patch(own: list[Array]) -> list[Array]:
                return evaluate(jaxpr, [*own, *(starts[n] for n in cut)])

            return sweep.on_tile(on_patch, bounds)(inputs)

        def _tile(spare: list[Array], inputs: list[Array], starts: Array, bounds: Array) -> PyTree:
            results = functools.partial(compute, inputs, starts, bounds)
            return _workspace.padded(results, bounds[0, 1]) if padded else (results(), None)

        rank = len(self.axes)
        places = [jax.ShapeDtypeStruct(shape, "int32") for shape in ((rank,), (rank, 2))]
        arguments = [self.types(sweep), *places]
        results = [abstract(x) for x in compute.eval_shape(*arguments)]
        jitted = jax.jit(_tile, donate_argnames="spare", keep_unused=True)
        return self._programs.setdefault(sweep, _Program(jitted, arguments, results))

    def types(self, sweep: Sweep) -> list[jax.ShapeDtypeStruct]:
        """The types of the sweep's inputs for one tile."""
        patch = patch_shape(self.axes)
        return [
            x if kind is Kind.SHARED else abstract(x, patch + x.shape[len(patch) :])
            for kind, x in sweep.inputs
        ]

    def memory_analysis(self, sweep: Sweep) -> Any:
        program = self.program(sweep)
        return program.run.lower(program.results, *program.arguments).compile().memory_analysis()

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

        def collect(tile: Tile, parts: list[Array]) -> None:
            for total, part, port in zip(
                totals, map(np.asarray, parts), sweep.results, strict=True
            ):
                if isinstance(total, Writer):
                    total.write(tile, part)
                elif port.kind is Kind.VOLUME:
                    _volumes.add(total, tile, part)
                else:
                    total += part.sum(tuple(range(part.ndim - total.ndim)), total.dtype)

        self.failures.clear()
        for done, (tile, parts) in enumerate(self._computed(self.program(sweep), read), 1):
            if self.failures:
                raise ValueError(self.failures[0])
            collect(tile, parts)
            _report(label, done, tile_count(self.axes))
        return [_finished(total, port) for total, port in zip(totals, sweep.results, strict=True)]

    def _computed(
        self, program: _Program, read: Callable[[Tile], tuple]
    ) -> Iterator[tuple[Tile, Any]]:
        """Each tile with its results, which last until the next tile is asked for.

        They are handed over while the next tile is being computed.
        """
        waiting = tiles(self.axes)
        with concurrent.futures.ThreadPoolExecutor(1, "functad-read") as reader:

            def read_ahead() -> tuple[Tile, concurrent.futures.Future] | None:
                return next(((tile, reader.submit(read, tile)) for tile in waiting), None)

            coming = read_ahead()
            last = None
            spare = None
            while coming:
                tile, arguments = coming[0], coming[1].result()
                jax.block_until_ready(last)  # Two tiles at work would take twice the memory.
                coming = read_ahead()
                now = tile, program.run(spare or _zeros(program.results), *arguments)[0]
                if last:
                    yield last
                    spare = last[1]
                last = now
        assert last is not None
        yield jax.block_until_ready(last)


def _zeros(types: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    return [np.zeros(x.shape, x.dtype) for x in types]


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
