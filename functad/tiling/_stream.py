"""One pass over the tiles: a thread reads the next while the device computes this one."""

import concurrent.futures
import dataclasses
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.tiling import _volumes
from functad.tiling._layout import Tile, tile_count, tiles
from functad.tiling._plan import Plan
from functad.tiling._program import bounds, wide


@dataclasses.dataclass(frozen=True)
class Pass:
    """All that a pass needs but the values of its inputs."""

    plan: Plan
    types: Sequence[Any]  # Of the volumes.
    results: Sequence[Any]
    wanted: Sequence[bool]
    reduce: bool
    label: str | None  # For the progress line.

    def run(
        self, inputs: Sequence[Any], cotangents: Any, outs: Sequence[Any] | None, watch: bool
    ) -> tuple[list[Any], list[Any], int]:
        """The sums (if `reduce`), the gradients, and a checksum of what was read (if `watch`).

        Cells go to `outs`, if given. A gradient is `None` where none is wanted.
        """
        count = len(inputs) - len(self.types)
        shared, volumes = list(inputs[:count]), inputs[count:]
        sums = [np.zeros((), _total(x.dtype)) for x in self.results]
        gradients = [
            np.zeros(x.shape, _total(x.dtype) if n < count else wide(x.dtype))
            if on and cotangents is not None
            else None
            for n, (x, on) in enumerate(zip([*shared, *self.types], self.wanted, strict=True))
        ]
        checksum = 0

        def read(tile: Tile) -> tuple[Any, ...]:
            nonlocal checksum
            windows = [
                _volumes.read(x, tile, t.dtype) for x, t in zip(volumes, self.types, strict=True)
            ]
            for window in windows if watch else ():
                checksum = zlib.crc32(window.view("uint8").data, checksum)
            seeds = cotangents
            if not self.reduce:
                seeds = jax.tree.map(lambda ct: _volumes.read(ct, tile, ct.dtype), cotangents)
            return shared, windows, bounds(tile.inner), seeds

        for tile, (values, parts) in self._computed(read, cotangents is not None):
            for n, value in enumerate(values):
                if self.reduce:
                    sums[n] += np.asarray(value).sum(dtype=sums[n].dtype)
                elif outs:
                    outs[n][tile.core] = np.asarray(value)[tile.inner]
            for n, (total, part) in enumerate(zip(gradients, parts, strict=False)):
                if total is not None and n < count:
                    total += np.asarray(part)
                elif total is not None:
                    _volumes.add(total, tile, np.asarray(part))
        return sums, gradients, checksum

    def _computed(self, read: Any, backward: bool) -> Iterator[tuple[Tile, Any]]:
        """Each tile with its results, handed over while the next one is being computed."""
        total, waiting = tile_count(self.plan.axes), tiles(self.plan.axes)
        with concurrent.futures.ThreadPoolExecutor(1, "functad-read") as reader:
            ahead = lambda: next(((t, reader.submit(read, t)) for t in waiting), None)
            coming, last, done = ahead(), None, 0
            while coming:
                tile, arguments = coming[0], coming[1].result()
                jax.block_until_ready(last)  # Two tiles at work would take twice the memory.
                coming = ahead()
                now = tile, self.plan.program(*arguments)
                if last:
                    yield last
                    self._report(done := done + 1, total, backward)
                last = now
        yield last  # type: ignore
        self._report(total, total, backward)

    def _report(self, done: int, total: int, backward: bool) -> None:
        if self.label and 100 * done // total > 100 * (done - 1) // total:
            line = f"\r{self.label}{' gradient' * backward}: tile {done} of {total}"
            print(line, end="\n" * (done == total), file=sys.stderr, flush=True)


def _total(dtype: Any) -> Any:
    """The dtype of a sum over tiles."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.complex128
    return np.float64 if jnp.issubdtype(dtype, jnp.floating) else np.int64
