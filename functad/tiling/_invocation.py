"""One call of a tiled function: its arguments as flat leaves, and its trace on the whole volume."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.tree_util import keystr

from functad.core import Traced, abstract, argument_name, function_name, trace, without_dead_code
from functad.tiling._volumes import is_volume, volume_type
from functad.tree import PyTree, describe, flatten, node_of, refuse_changes

Grid = tuple[int, ...]


class Invocation:
    """`f(params, *volumes)`. The `shared` leaves are what `f` closes over, then those of `params`.

    `f` is traced at each call, since what it closes over may have changed, or be differentiated.
    Tracing needs only shapes, so it costs nothing that grows with the volume.
    """

    def __init__(self, f: Callable[..., PyTree], params: PyTree, volumes: Sequence[PyTree]) -> None:
        self.f = f
        self.name = function_name(f)
        self.params, self.params_def = flatten(params, name=argument_name(f, 0))
        self.params_def.check_static(argument_name(f, 0), hashable=False)
        self.volumes, self.volumes_def = flatten(tuple(volumes), _is_volume_or_leaf, "volumes")
        if not self.volumes:
            raise TypeError(
                f"The tiled {self.name} got no volume. It takes the parameters first and then the "
                "volumes: pass None first if there are no parameters."
            )
        paths = self.volumes_def.paths
        self.names = [argument_name(f, path[0].idx + 1) + keystr(path[1:]) for path in paths]
        self.types = list(map(volume_type, self.volumes, self.names))
        try:
            self.whole = self._trace(())
        except (TypeError, ValueError):
            self.grid(min(3, *(x.ndim for x in self.types)), guessed=True)
            raise
        if not self.whole.jaxpr.out_avals:
            raise TypeError(f"{self.name} returned no array. Return a value for each cell.")
        self.shared = [*self.whole.closure, *self.params]
        # An equation that reaches no result may do as it likes.
        self.jaxpr = without_dead_code(self.whole.jaxpr)
        self.jaxpr_on = functools.cache(self._jaxpr_on)

    def grid(self, rank: int, guessed: bool = False) -> Grid:
        """The first `rank` axes, which all volumes must share."""
        grid = self.types[0].shape[:rank]
        for name, x in zip(self.names, self.types, strict=True):
            if x.ndim < rank:
                raise ValueError(
                    f"{name} has shape {x.shape}, but the grid has {rank} axes. Give tile and halo "
                    "one entry a grid axis, and put all volumes on that grid."
                )
            if x.shape[:rank] != grid:
                so = f"and {self.name} failed on them (see above). If" if guessed else "so"
                raise ValueError(
                    f"{name} has shape {x.shape} and {self.names[0]} has {self.types[0].shape}, "
                    f"{so} they are on different grids: resample or crop them to one, with "
                    "channels last."
                )
        return grid

    def check_results(self, grid: Grid) -> None:
        for path, aval in zip(self.whole.out.paths, self.jaxpr.out_avals, strict=True):
            if aval.shape[: len(grid)] != grid:  # type: ignore
                raise ValueError(
                    f"{self.name} must give a value for each cell, but on the grid {grid} its "
                    f"result{keystr(path)} is {describe(aval)}. A reduction over the grid is not "
                    'local: return the per-cell values, grid axes first, and pass reduce="sum" or '
                    '"mean".'
                )

    def _trace(self, grid: Grid) -> Traced:
        def flat(params: list[jax.Array], volumes: list[jax.Array]) -> PyTree:
            struct = self.params_def.unflatten(params)
            with refuse_changes(struct, argument_name(self.f, 0), f"The tiled {self.name}"):
                return self.f(struct, *self.volumes_def.unflatten(volumes))

        types = [abstract(x, grid + x.shape[len(grid) :]) for x in self.types]
        return trace(flat, [abstract(x) for x in self.params], types)

    def _jaxpr_on(self, grid: Grid) -> core.ClosedJaxpr:
        """The function traced on another grid. Only one that holds a callback needs this."""
        try:
            return without_dead_code(self._trace(grid).jaxpr)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"{self.name} holds a callback, so it must work on a grid of any size, but it "
                f"fails on {grid} (see above). If it holds an array of the grid's size, pass that "
                "as a volume. If it has strides, give their product as align=."
            ) from error


def _is_volume_or_leaf(x: object) -> bool:
    return is_volume(x) or node_of(x) is None
