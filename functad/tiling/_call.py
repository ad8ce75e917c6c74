"""One call of a tiled function as flat leaves, and the function traced on grids of other sizes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import keystr

from functad.core import (
    Traced,
    abstract,
    argument_name,
    compat,
    derivative,
    equations,
    evaluate,
    function_name,
    trace,
)
from functad.kernels import Pass as Cell
from functad.tiling._locality import has_own_rule
from functad.tiling._volumes import is_volume, volume_type
from functad.tree import flatten, is_tracer, node_of


class Call:
    """`f(params, *volumes)`. The `shared` leaves are what `f` closes over, then those of `params`.

    `f` is traced at each call, since what it closes over may have changed, or be differentiated.
    """

    def __init__(self, f: Callable[..., Any], params: Any, volumes: Sequence[Any]) -> None:
        self.f, self.name = f, function_name(f)
        self.params, self.params_def = flatten(params, name=argument_name(f, 0))
        self.params_def.check_static(argument_name(f, 0))
        is_leaf = lambda x: is_volume(x) or node_of(x) is None
        self.volumes, self.volumes_def = flatten(tuple(volumes), is_leaf, "volumes")
        if not self.volumes:
            raise TypeError(
                f"The tiled {self.name} got no volume. It takes the parameters first and then the "
                "volumes: pass None first if there are no parameters."
            )
        paths = self.volumes_def.paths
        self.names = [argument_name(f, path[0].idx + 1) + keystr(path[1:]) for path in paths]
        self.types = list(map(volume_type, self.volumes, self.names))
        try:
            self.whole = self.trace(())
        except (TypeError, ValueError):
            self.grid(min(3, *(x.ndim for x in self.types)), guessed=True)
            raise
        self.shared = [*self.whole.closure, *self.params]

    def grid(self, rank: int, guessed: bool = False) -> tuple[int, ...]:
        """The first `rank` axes, which all volumes must share."""
        grid = self.types[0].shape[:rank]
        for name, x in zip(self.names, self.types, strict=True):
            if x.ndim < rank:
                raise ValueError(
                    f"{name} has shape {x.shape}, but the grid has {rank} axes. Give tile and halo "
                    "one entry a grid axis, and put all volumes on that grid."
                )
            if x.shape[:rank] != grid:
                raise ValueError(
                    f"{name} has shape {x.shape} and {self.names[0]} has {self.types[0].shape}"
                    + (f", and {self.name} failed on them (see above). If they are" * guessed)
                    + (", so they are" * (not guessed))
                    + " on different grids: resample or crop them to one, with channels last."
                )
        return grid

    def types_on(self, grid: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        return [abstract(x, grid + x.shape[len(grid) :]) for x in self.types]

    def trace(self, grid: tuple[int, ...]) -> Traced:
        def flat(params: list, volumes: list) -> Any:
            return self.f(self.params_def.unflatten(params), *self.volumes_def.unflatten(volumes))

        return trace(flat, [abstract(x) for x in self.params], self.types_on(grid))

    def on(self, grid: tuple[int, ...]) -> "Resized":
        """`f` on another grid, taking this call's `shared` leaves or those of a later call."""
        try:
            traced = self.trace(grid)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"{self.name} must work on a grid of any size, but fails on {grid} (see above). If "
                "it holds an array of the grid's size, in params or by closing over it, pass that "
                "as a volume. If the last of these axes holds channels, give tile one entry for "
                "each grid axis only."
            ) from error
        find = lambda x: next((n for n, y in enumerate(self.whole.closure) if _same(x, y)), None)
        # Equal constants may differ in a later call, so each is first sought in its own place.
        sources = [
            n if n < len(self.whole.closure) and _same(x, self.whole.closure[n]) else find(x)
            for n, x in enumerate(traced.closure)
        ]
        own = [x if n is None else None for x, n in zip(traced.closure, sources, strict=True)]
        return Resized(traced.jaxpr, sources, own, len(self.whole.closure))

    def key(self, wanted: Sequence[bool]) -> Hashable:
        """Equal for calls of one function that can share compiled programs."""
        jaxpr = self.whole.jaxpr
        key = self.params_def, self.volumes_def, tuple(jaxpr.in_avals), outline(jaxpr, sizes=True)
        if not any(wanted) or not any(map(has_own_rule, equations(jaxpr))):
            return key
        # A custom rule may close over a number that has changed, which only its derivative shows.
        return key, outline(derivative(jaxpr, wanted), sizes=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Resized:
    """`(shared, volumes) -> result leaves` on one grid."""

    jaxpr: core.ClosedJaxpr
    sources: list[int | None]  # For each constant, its place in `shared`.
    own: list[Any]  # The constants that are made for this grid alone.
    closed_over: int

    def __call__(self, shared: Sequence[Any], volumes: Sequence[Any]) -> list[Any]:
        pairs = zip(self.sources, self.own, strict=True)
        closure = [x if n is None else shared[n] for n, x in pairs]
        return evaluate(self.jaxpr, [*closure, *shared[self.closed_over :], *volumes])


def _same(a: Any, b: Any) -> bool:
    if a is b or is_tracer(a) or is_tracer(b) or jax.typeof(a) != jax.typeof(b):
        return a is b
    return _bytes(a) == _bytes(b)


def _bytes(x: Any) -> bytes:
    is_key = jax.numpy.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()


_SHAPING = ("broadcast_in_dim", "reshape", "squeeze")


def outline(jaxpr: Any, *, sizes: bool = False) -> tuple:
    """A program's operations and numbers; with `sizes`, its wiring and all plain options too."""
    return tuple(_outline(jaxpr, sizes))


def _outline(jaxpr: Any, sizes: bool) -> Iterator[Hashable]:
    closed, numbers = compat.closed(jaxpr), {}

    def atoms(atoms: Sequence[Any]) -> Iterator[Hashable]:
        for atom in atoms:
            if isinstance(atom, core.Literal):
                yield np.asarray(atom.val).tobytes()
            elif sizes:
                yield numbers.setdefault(atom, len(numbers))

    yield from (id(x) if is_tracer(x) else _bytes(x) for x in closed.consts)
    yield from atoms(closed.jaxpr.invars)
    for eqn in closed.jaxpr.eqns:
        if sizes or eqn.primitive.name not in _SHAPING:
            yield eqn.primitive.name
        yield from atoms([*eqn.invars, *eqn.outvars])
        for name, value in eqn.params.items():
            for part in value if name == "branches" else [value]:
                if isinstance(part, Cell):
                    # Cells are interned, so their identity also stands for their rules.
                    yield part.radius, part.boundary, sizes and part.jaxpr
                    part = part.jaxpr
                if isinstance(part, core.Jaxpr | core.ClosedJaxpr):
                    yield from _outline(part, sizes)
                elif name in ("length", "y") or (sizes and _plain(part)):
                    yield name, part
    yield from atoms(closed.jaxpr.outvars)


def _plain(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_plain, x))
    return isinstance(x, int | float | str | np.generic | np.dtype)
