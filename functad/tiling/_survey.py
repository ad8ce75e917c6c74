"""Find a call's grid and how far its function reaches on each axis; refuse what is not local."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jax.tree_util import keystr

from functad.core import equations
from functad.kernels import stencil_p
from functad.tiling._call import Call, Resized, outline
from functad.tiling._locality import POSITION, Reach, Walker, join
from functad.tree import describe, is_tracer


@dataclasses.dataclass(frozen=True)
class Survey:
    grid: tuple[int, ...]
    reaches: tuple[Reach, ...]

    @property
    def opaque(self) -> str | None:
        return join(*self.reaches).opaque


def survey(call: Call, tile: tuple[int, ...] | None, halo: Any) -> Survey:
    stencils = [e.params["cell"] for e in equations(call.whole.jaxpr) if e.primitive is stencil_p]
    stated = next((len(x) for x in (tile, halo) if isinstance(x, tuple)), 0)
    if rank := stated or max((cell.ndim for cell in stencils), default=0):
        return _survey(call, rank, tile)
    # Nothing says where the channels begin, so any of the first three axes that can be cut will do.
    for rank in (3, 2):
        try:
            return _survey(call, rank, tile)
        except ValueError:
            continue
    return _survey(call, 1, tile)


def _survey(call: Call, rank: int, tile: tuple[int, ...] | None) -> Survey:
    grid = call.grid(rank)
    _check_results(call, call.whole.jaxpr, grid)
    # An axis that the user's tile spans is never cut, so the function may do as it likes there.
    cut = [n > t for n, t in zip(grid, tile or grid, strict=True)]
    cut = cut if any(cut) else [n > 1 for n in grid]
    usual = {n for var in _variables(call.whole.jaxpr) for n in getattr(var.aval, "shape", ())}
    primes = _primes(usual)
    sizes = tuple(next(primes) if on else n for n, on in zip(grid, cut, strict=True))
    fun = call.on(sizes)
    _check_results(call, fun.jaxpr, sizes)
    backward = any(map(is_tracer, [*call.shared, *call.volumes]))

    def follow(axis: int) -> Reach:
        walker = Walker(sizes[axis], usual | set(sizes), backward)
        placed = Reach(fault=POSITION.format("A constant array of the grid's size"))
        inputs = [
            placed if n < len(fun.own) and walker.dims(var) else Reach()
            for n, var in enumerate(fun.jaxpr.jaxpr.invars)
        ]
        reach = join(*walker.walk(fun.jaxpr, inputs))
        if reach.fault:
            raise ValueError(f"{call.name} is not local along axis {axis}: {reach.fault}.")
        if len(reach.periodic) > 1:
            raise ValueError(
                f'{call.name} mixes boundary="wrap" with another boundary along axis {axis}, and '
                "no tile can serve both. Use one kind, split it into two tiled functions, or give "
                "a tile that spans that axis."
            )
        return reach

    found = Survey(grid, tuple(follow(axis) if on else Reach() for axis, on in enumerate(cut)))
    if not found.opaque:
        check_same_program(call, fun)
    return found


def check_same_program(call: Call, fun: Resized) -> None:
    if None in fun.sources or outline(fun.jaxpr) != outline(call.whole.jaxpr):
        raise ValueError(
            f"{call.name} computes with the size of its grid (as in x / x.size), but sees only a "
            'tile. Pass the size in params, or use reduce="mean".'
        )


def _check_results(call: Call, jaxpr: Any, grid: tuple[int, ...]) -> None:
    if not jaxpr.out_avals:
        raise TypeError(f"{call.name} returned no array. Return a value for each cell.")
    for path, aval in zip(call.whole.out.paths, jaxpr.out_avals, strict=True):
        if aval.shape[: len(grid)] != grid:
            raise ValueError(
                f"{call.name} must give a value for each cell, but on the grid {grid} its "
                f"result{keystr(path)} is {describe(aval)}. A reduction over the grid is not "
                'local: return the per-cell values, grid axes first, and pass reduce="sum" or '
                '"mean".'
            )


def _variables(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.jaxpr.invars
    for eqn in equations(jaxpr):
        yield from (*eqn.invars, *eqn.outvars)


def _primes(taken: set[int]) -> Iterator[int]:
    """Primes that are no size in the program, and too far apart for padding to link them."""
    last = 0
    for n in itertools.count(101):
        if n > last + 20 and n not in taken and all(n % d for d in range(2, n)):
            yield (last := n)
