"""Cover a grid with tiles, each cell once: a cell counted twice would corrupt a gradient."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tiles of one `shape`, side by side from `origin`, with `counts` of them along each axis."""

    shape: Shape
    origin: Shape
    counts: Shape
    threaded: bool

    def corner(self, i: Any) -> list[Any]:
        """Where tile number `i` starts."""
        at = []
        for size, start, count in [*zip(self.shape, self.origin, self.counts, strict=True)][::-1]:
            i, position = divmod(i, count) if count > 1 else (i, 0)
            at.append(start + size * position)
        return [np.int32(a) if isinstance(a, int) else a for a in reversed(at)]

    def sweep(self, step: Callable[[Any, list[Any], Shape], Any], state: Any) -> Any:
        """Apply `step(state, corner, shape)` to each tile in turn."""
        if (count := math.prod(self.counts)) == 1:
            return step(state, self.corner(0), self.shape)

        def visit(state: Any, i: Any) -> tuple[Any, None]:
            if self.threaded:
                # This leaves `i` as it is. Newer XLA compiles a loop without a sort, a scatter or
                # a library call into one function, which runs on one core.
                i = lax.sort(jnp.stack([i, np.int32(count)]))[0]
            return step(state, self.corner(i), self.shape), None

        return lax.scan(visit, state, jnp.arange(count, dtype="int32"))[0]


def cover(grid: Shape, cells: int, cpu: bool) -> list[Tiles]:
    """Tiles of at most `cells`, in one or two shapes, with rows as long as they can be."""
    # A tile has the axes after `axis` in full, and one plane of each before it.
    axis = next(a for a in range(len(grid)) if math.prod(grid[a + 1 :]) <= cells)
    before, size, after = grid[:axis], grid[axis], grid[axis + 1 :]
    most = min(size, cells // math.prod(after))
    # A length that divides the axis saves compiling a second shape for the remainder.
    length = next((t for t in range(most, most // 2, -1) if size % t == 0), most)
    whole, rest = divmod(size, length)
    return [
        Tiles(
            (*(1 for _ in before), thickness, *after),
            (*(0 for _ in before), start, *(0 for _ in after)),
            (*before, count, *(1 for _ in after)),
            threaded=cpu,
        )
        for thickness, start, count in ((length, 0, whole), (rest, size - rest, 1))
        if thickness
    ]
