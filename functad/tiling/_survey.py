"""Find how each grid axis can be cut, and cut the program for a choice of tiles."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend import core

from functad.core import Flags, equations
from functad.kernels import stencil_p
from functad.tiling._invocation import Grid, Invocation
from functad.tiling._layout import Axis, round_up
from functad.tiling._options import Options, along
from functad.tiling.cutting import Findings, NotLocal, Setting, Twins, WrongBorder, cut_axis


class Choice(NamedTuple):
    """One way to cut an axis, for tiles of any length."""

    axis: Axis
    reach: int | None = None  # See `Setting`.
    callback: str | None = None


@dataclasses.dataclass
class Survey:
    """The analysis of one call, for derivatives up to `order` in the `moving` inputs."""

    call: Invocation
    options: Options
    moving: Flags
    order: int
    choices: list[list[Choice]] = dataclasses.field(default_factory=list)  # The best first.
    refusal: ValueError | None = None  # Why some axis has to stay whole.
    failures: list[str] = dataclasses.field(default_factory=list)  # Of checks, as the tiles run.

    def run(self) -> None:
        stencils = (e for e in equations(self.call.jaxpr) if e.primitive is stencil_p)
        cells = max((eqn.params["spec"].cell.ndim for eqn in stencils), default=0)
        # If nothing says where the channels begin, any of the first three axes may be cut.
        *likely, last = [rank] if (rank := self.options.rank or cells) else [3, 2, 1]
        for rank in likely:
            try:
                return self._for_rank(rank)
            except ValueError:
                continue
        self._for_rank(last)

    def _for_rank(self, rank: int) -> None:
        grid = self.call.grid(rank)
        self.call.check_results(grid)
        self.choices, self.refusal = [], None
        tile = self.options.tile or (0,) * rank
        # Along an axis that the tile spans the function may do as it likes. If it spans them all,
        # look at them all the same, so that a reduction is not first refused on a large volume.
        fits = all(t >= n for t, n in zip(tile, grid, strict=True))
        jaxpr, needed, short = self.call.jaxpr, [0] * rank, False
        for n, size in enumerate(grid):
            whole = Choice(Axis(size, 0, False, size, least=size))
            halo = along(self.options.halo, n)
            if size == 1 or (tile[n] >= size and not fits):
                self.choices.append([whole])
                continue
            try:
                found = self._along(jaxpr, grid, n)
            except NotLocal as error:
                self.refusal = self.refusal or self._not_local(n, error)
                if error.certain or 0 < tile[n] < size - 2 * (halo or 0):
                    raise self._not_local(n, error) from None
                self.choices.append([whole])
                continue
            best = found[0][1]
            jaxpr, needed[n] = best.jaxpr, best.halo
            short |= halo is not None and halo < best.halo and not best.needs.loose
            self.choices.append([self._choice(n, *pair) for pair in found])
        if short:
            raise ValueError(
                f"halo={self.options.halo} is too small: {self.call.name} looks {tuple(needed)} "
                "cells away, over all its steps. Give at least that, or leave halo out."
            )

    def _not_local(self, axis: int, error: NotLocal) -> ValueError:
        return ValueError(f"{self.call.name} is not local along axis {axis}: {error}.")

    def _along(self, jaxpr: core.ClosedJaxpr, grid: Grid, n: int) -> list[tuple[Setting, Findings]]:
        """The ways in which axis `n` can be cut: with patches that slide, or wrap, or both."""
        halo = along(self.options.halo, n)

        def attempt(periodic: bool) -> tuple[Setting, Findings]:
            @functools.cache
            def with_reach(reach: int | None) -> tuple[Setting, Findings]:
                setting = self._setting(grid, n, grid[n], periodic, reach)
                return setting, self._cut(jaxpr, n, setting)

            found = with_reach(halo)[1]
            if halo is None or not found.needs.lookup or found.halo <= halo:
                return with_reach(halo)
            # Computed indices may stray by as much as the other operations leave of the halo.
            too_far = bisect.bisect_right(range(halo), halo, key=lambda r: with_reach(r)[1].halo)
            return with_reach(max(too_far - 1, 0))

        try:
            sliding = attempt(False)
        except WrongBorder:
            return [attempt(True)]
        _, found = sliding
        if not (found.needs.lookup or found.needs.callback or 2 * found.halo >= grid[n]):
            return [sliding]
        try:
            wrapping = attempt(True)
        except NotLocal:
            return [sliding]
        if found.needs.callback:
            return [sliding, wrapping]
        # Patches that wrap serve a warp whether it wraps or not.
        return [wrapping if found.needs.lookup or wrapping[1].halo < found.halo else sliding]

    def _choice(self, n: int, setting: Setting, found: Findings) -> Choice:
        needs, tile = found.needs, self.options.tile
        align = math.lcm(needs.align, along(self.options.align, n) or 1)
        halo = round_up(max(found.halo, along(self.options.halo, n) or 0), align)
        lead = 0 if tile or setting.periodic else halo
        length = round_up(tile[n] if tile else setting.size, align)
        axis = Axis(setting.size, halo, setting.periodic, length, lead, align, needs.least)
        return Choice(axis, setting.reach, needs.callback)

    def _setting(
        self, grid: Grid, n: int, patch: int, periodic: bool, reach: int | None
    ) -> Setting:
        def traced_with(length: int) -> core.ClosedJaxpr:
            return self.call.jaxpr_on((*grid[:n], length, *grid[n + 1 :]))

        def report(cause: str) -> Callable[[], None]:
            message = f"In the tiled {self.call.name}, along axis {n}: {cause}."
            return functools.partial(self.failures.append, message)

        twins = Twins(self.call.jaxpr, traced_with, grid[n], along(self.options.align, n) or 1)
        return Setting(grid[n], patch, periodic, self.order, reach, report, twins)

    def _cut(self, jaxpr: core.ClosedJaxpr, n: int, setting: Setting) -> Findings:
        shared, count = len(self.call.shared), len(self.moving)
        inputs = range(len(jaxpr.in_avals))
        moving = [k < count and self.moving[k] for k in inputs]
        return cut_axis(jaxpr, n, [shared <= k < count for k in inputs], moving, setting)

    def program(self, choices: Sequence[Choice]) -> core.ClosedJaxpr:
        """`(*shared, *patches, *starts) -> results`, with a start for each axis that is cut."""
        jaxpr, grid = self.call.jaxpr, [choice.axis.size for choice in choices]
        for n, (axis, reach, _) in enumerate(choices):
            if axis.count == 1:
                continue
            try:
                found = self._cut(
                    jaxpr, n, self._setting(tuple(grid), n, axis.patch, axis.periodic, reach)
                )
                # The survey was made with the other axes whole, so make sure that it still holds.
                needs = found.needs
                if found.halo > axis.halo or axis.align % needs.align or needs.least > axis.patch:
                    raise NotLocal("it looks farther once other axes are cut. Give a larger halo")
            except NotLocal as error:
                raise self._not_local(n, error) from None
            jaxpr, grid[n] = found.jaxpr, axis.patch
        return jaxpr
