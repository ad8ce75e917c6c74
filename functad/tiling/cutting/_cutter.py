"""The state of one cut: where the patch lies, and how to get its part of a full-size array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from functad.core import cast, evaluate, located, rebind, report_if, widen
from functad.tiling.cutting._values import (
    Cut,
    Maker,
    Needs,
    NotLocal,
    Place,
    Setting,
    Value,
    Whole,
    lift,
    nearest_ratio,
    shape_of,
    where,
    whole_shape,
    with_size,
)

Rule = Callable[["Cutter", core.JaxprEqn, list[Value]], Sequence[Value]]


@dataclasses.dataclass
class Cutter:
    """One is made for each trace, since what it remembers holds that trace's values."""

    setting: Setting
    start: Array  # Where the patch starts in the volume.
    dispatch: Rule
    needs: Needs = dataclasses.field(default_factory=Needs)
    pretend: bool = False  # Only the places of results matter: see `_operand_to_cut`.
    parts: dict[tuple[Whole, Place], Cut] = dataclasses.field(default_factory=dict)

    def nested(self, **changes: Any) -> "Cutter":
        """A cutter for a function that is traced inside this one's trace."""
        return dataclasses.replace(self, parts={}, **changes)

    def run(
        self,
        jaxpr: core.Jaxpr | core.ClosedJaxpr,
        inputs: Sequence[Value],
        caller: core.JaxprEqn | None = None,
    ) -> list[Value]:
        """Cut a jaxpr. Errors blame `caller` for equations that are not from the user's code."""

        def rule(eqn: core.JaxprEqn, values: list[Any]) -> Sequence[Value]:
            return self.dispatch(
                self, located(eqn, caller) if caller else eqn, list(map(lift, values))
            )

        return list(map(lift, evaluate(jaxpr, inputs, rule)))

    def run_function(self, fun: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        """Cut `fun`, which is written for whole arrays. A rule can so be made from simpler ones."""
        types = [jax.ShapeDtypeStruct(whole_shape(x), jax.typeof(x.array).dtype) for x in inputs]
        return self.run(jax.make_jaxpr(fun)(*types), inputs)

    # Where the patch lies, in the entries of an array.

    def lost(self, place: Place) -> int:
        """How many fewer entries the patch has than the whole array."""
        return int((self.setting.size - self.setting.patch) * place.scale)

    def length(self, place: Place) -> int:
        return place.length - self.lost(place)

    def period(self, place: Place) -> int:
        return int(self.setting.size * place.scale)

    def offset(self, place: Place) -> Array:
        """The entry of the whole array that is the patch's first."""
        if max(place.length * place.outer, self.setting.size) >= 2**31:
            raise NotLocal("it needs positions along an axis too long for 32-bit integers")
        forward = self.start // place.scale.denominator * place.scale.numerator
        return self.lost(place) - forward if place.flipped else forward

    def positions(self, place: Place) -> Array:
        """For each of the patch's entries along `place.dim`, its index in the whole array."""
        found = self.offset(place) + lax.iota("int32", self.length(place))
        if self.setting.periodic:
            if place.length > self.period(place):
                raise NotLocal("it uses positions in a periodic axis that has been padded")
            found = jnp.minimum(found % self.period(place), place.length - 1)
        if place.outer == 1:
            return found
        return (place.length * lax.iota("int32", place.outer)[:, None] + found).ravel()

    def admit(self, place: Place, entries: int = 1) -> Place:
        """Note what the patches must satisfy for an array to lie so, with this many entries."""
        self.needs.align = math.lcm(self.needs.align, place.scale.denominator)
        spare = math.floor((place.length - entries) / place.scale)
        self.needs.least = max(self.needs.least, self.setting.size - spare)
        return place

    def is_most(self, x: Cut, entries: int) -> bool:
        """Whether so many entries of `x` are its bulk, and not a few at a fixed position.

        Either answer is safe. The wrong one leads to a refusal, or to a halo as wide as the volume.
        """
        return 2 * entries > self.setting.size * x.place.scale

    # Checks that run with the program.

    def check(self, bad: Cut, report: Callable[[], None]) -> None:
        """Report if any entry of `bad` is true. Its margins are another patch's to check."""
        place, length = bad.place, self.length(bad.place)
        index = jnp.tile(lax.iota("int32", length), place.outer)
        after_low, before_high = index >= bad.low, index < length - bad.high
        if not self.setting.periodic:
            after_low |= self.offset(place) == 0
            before_high |= self.offset(place) == self.lost(place)
        right = lax.broadcast_in_dim(after_low & before_high, bad.array.shape, [place.dim])
        report_if(bad.array & right, report)

    def too_far(self) -> Callable[[], None]:
        return self.setting.report(
            f"{self.needs.lookup} got an index more than {self.setting.reach} cells from its own "
            "cell, which is all that the halo leaves for it. Give a larger halo"
        )

    def sure(self, x: Value) -> Value:
        """`x`, checked for entries that were looked up beyond the halo."""
        if not isinstance(x, Cut) or x.unsure is None:
            return x
        self.check(x.but(array=x.unsure), self.too_far())
        return x.but(unsure=None)

    # The patch's part of an array that does not come from the volumes.

    def part(self, x: Value, place: Place, eqn: core.JaxprEqn | None = None) -> Cut:
        """`x` as it lies at `place`, which is how `eqn` (or else a result) uses it."""
        user = where(eqn) if eqn else "a result"
        if isinstance(x, Cut):
            if x.place != place:
                raise NotLocal(
                    f"{user} pairs cells that are far apart, as after a flip, a transposition or a "
                    "change of scale. Give a tile that spans this axis"
                )
            return x
        self.anywhere(x, user)
        if self.pretend:
            return Cut(x.array, place)
        if (x, place) not in self.parts:
            self.parts[x, place] = self._make_part(x, self.admit(place)).but(moving=x.moving)
        return self.parts[x, place]

    def anywhere(self, x: Whole, user: str) -> Array:
        """The array of a value that must be right in every patch."""
        if x.fault:
            raise x.fault
        if x.end:
            raise NotLocal(
                f"{user} spreads cells at a fixed position (as in x - x[0]) over the grid. Read "
                "them beforehand, and pass them in params"
            )
        return x.array

    def _make_part(self, x: Whole, place: Place) -> Cut:
        if x.maker is None:
            return self._sliced(x.array, place)
        eqn = x.maker.eqn
        if (made := self._generated(x.maker, place)) is not None:
            return Cut(made, place)
        found = None
        if choice := self._operand_to_cut(x.maker, place):
            inputs: list[Value] = list(x.maker.inputs)
            try:
                inputs[choice[0]] = self.part(inputs[choice[0]], choice[1], eqn)
                found = self.sure(self.dispatch(self, eqn, inputs)[x.maker.position])
            except NotLocal:
                if x.constant is None:
                    raise
        # A constant's slice has no margins.
        if not isinstance(found, Cut) or ((found.low or found.high) and x.constant is not None):
            if x.constant is None:
                raise NotLocal(
                    f"{where(eqn)} makes an array of the grid's size whose entries depend on their "
                    "position, and no part of it can be made alone. Make noise and the like "
                    "beforehand, and pass it as a volume"
                )
            return self._sliced(x.constant, place)
        return found

    def _sliced(self, array: Any, place: Place) -> Cut:
        if self.setting.periodic or place.outer > 1:
            return Cut(jnp.take(array, self.positions(place), place.dim, mode="clip"), place)
        offset, length = self.offset(place), self.length(place)
        return Cut(lax.dynamic_slice_in_dim(array, offset, length, place.dim), place)

    def _generated(self, maker: Maker, place: Place) -> Array | None:
        """The patch's part, if the equation itself brings the axis into being."""
        eqn, name = maker.eqn, maker.eqn.primitive.name
        aval: Any = eqn.outvars[maker.position].aval
        shape = with_size(aval.shape, place.dim, self.length(place) * place.outer)
        if name == "iota" and eqn.params["dimension"] == place.dim:
            return lax.broadcast_in_dim(
                self.positions(place).astype(aval.dtype), shape, [place.dim]
            )
        if name in ("empty", "empty2"):
            return jnp.zeros(shape, aval.dtype)
        if name == "broadcast_in_dim":
            sizes = dict(
                zip(eqn.params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True)
            )
            if sizes.get(place.dim, 1) != 1:
                return None
        elif name != "iota":
            return None
        smaller = eqn.replace(params=eqn.params | {"shape": shape})
        if name == "iota":
            return rebind(smaller, [])[0]
        (x,) = maker.inputs
        return cast(rebind(smaller, [widen(x.array)])[0], aval.dtype)  # Its transpose is a sum.

    def _operand_to_cut(self, maker: Maker, place: Place) -> tuple[int, Place] | None:
        """An operand, and a place for it, with which the equation's result comes to lie at `place`.

        The rules only go forward, so each candidate is tried, on shapes alone.
        """

        def lands(n: int, guess: Place, landed: list[bool]) -> None:
            same_length = dataclasses.replace(self.setting, patch=self.setting.size)
            trial = self.nested(setting=same_length, needs=Needs(), pretend=True)
            inputs: list[Value] = list(maker.inputs)
            inputs[n] = Cut(inputs[n].array, guess)
            result = trial.dispatch(trial, maker.eqn, inputs)[maker.position]
            landed.append(isinstance(result, Cut) and result.place == place)

        for n, operand in enumerate(maker.inputs):
            for guess in _guesses(whole_shape(operand), place):
                landed: list[bool] = []
                try:
                    jax.eval_shape(functools.partial(lands, n, guess, landed))
                except NotLocal:
                    continue
                if landed[0]:
                    return n, guess
        return None


def _guesses(shape: Sequence[int], place: Place) -> Iterator[Place]:
    """The places at which an operand might lie, the likeliest first."""
    dims = sorted(range(len(shape)), key=lambda dim: dim != place.dim)
    outers = dict.fromkeys([place.outer, 1])
    for flipped, outer, dim in itertools.product([place.flipped, not place.flipped], outers, dims):
        length, rest = divmod(shape[dim], outer)
        if length > 1 and not rest:
            scale = place.scale * nearest_ratio(length, place.length)
            yield Place(dim, length, scale, outer, flipped)
