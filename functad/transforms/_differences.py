"""Central differences that can be trusted, for `check_grads`.

An argument leaf is moved along a direction `v`, and an output leaf is weighted by `w` and summed.
Reverse mode claims that this scalar has the slope `<pullback(w), v>`. A difference with too long a
step feels the function's curvature, and one with too short a step its rounding, so no one step
suits every function. We try a *ladder* of steps, a factor of 3 apart, outward from the usual one.

The gradient passes once two neighbouring steps agree with it. It fails only on evidence: when the
differences settle, within their own error, on another value. All sums are taken on the host, in
double precision.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_RATIO = 3.0  # Between neighbouring steps.
_EACH_ELEMENT = 32  # A leaf up to this size is moved one element at a time.
_RANDOM_DIRECTIONS = 3


@dataclasses.dataclass(frozen=True)
class Sample:
    """One output's slope along one direction, at one step.

    Attributes:
        claimed: The slope by reverse mode.
        measured: The slope by a central difference.
        tolerance: How far apart they may be.
        rounding: How much of the measured slope may be rounding error.
    """

    claimed: float
    measured: float
    tolerance: float
    rounding: float

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured)

    def agrees(self, rung: int) -> bool:
        """Whether this supports the gradient. Rung 0 is the usual step; shorter ones are below."""
        if self.claimed == self.measured == 0:  # A short step may just have been rounded away.
            return rung >= 0
        # Where rounding is larger than the tolerance, agreement is luck.
        return self.error <= self.tolerance and self.rounding <= self.tolerance


class LeafCheck:
    """Checks the gradients for one argument leaf.

    Args:
        fun: The float leaves of the result, as a function of this leaf.
        leaf: Its value.
        weights: For each output leaf, the weights that reduce it to a scalar.
        gradients: For each output leaf, the gradient of that scalar.
        rtol: The relative error to allow, or `None` to choose it from the dtypes.
    """

    def __init__(
        self,
        fun: Callable[[jax.Array], Sequence[jax.Array]],
        leaf: jax.Array,
        weights: Sequence[jax.Array],
        gradients: Sequence[jax.Array],
        rtol: float | None,
    ) -> None:
        self._fun = fun
        self._leaf = leaf
        self._x = widened(leaf)
        self._weights = [widened(w) for w in weights]
        self._gradients = [widened(g) for g in gradients]
        self._eps = [max(epsilon(leaf), epsilon(w)) for w in weights]
        self._rtol = [eps ** (1 / 3) if rtol is None else rtol for eps in self._eps]

    def directions(self, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
        """The directions to check, each with the printed index of the one element it moves."""
        x = self._x
        scale = np.where(np.isfinite(x), np.maximum(abs(x), 1), 0)
        if x.size <= _EACH_ELEMENT:
            for index in np.ndindex(x.shape):
                direction = np.zeros_like(x)
                direction[index] = scale[index] * (0.6 + 0.8j if np.iscomplexobj(x) else 1)
                yield str(list(index)) if index else "", direction
            return
        # Along the gradient the slope is steepest, so an error in its size stands out from noise.
        steepest = np.conj(sum(g / (abs(g).max() or 1) for g in self._gradients))
        yield "", scale * np.sign(steepest) * rng.uniform(0.5, 1, x.shape)
        for _ in range(_RANDOM_DIRECTIONS):
            yield "", scale * random_weights(rng, self._leaf) / 2

    def contradictions(self, direction: np.ndarray) -> dict[int, Sample]:
        """The numbers of the outputs whose gradient is wrong in this direction, with evidence."""
        usual_step = max(self._eps) ** (1 / 3)  # It balances curvature against rounding.
        highest = int(math.log(0.5 / usual_step, _RATIO))
        lowest = int(math.log(epsilon(self._leaf) / 8 / usual_step, _RATIO))
        ladder: dict[int, list[Sample]] = {}
        doubted = set(range(len(self._weights)))
        for rung in sorted(range(lowest, max(highest, 0) + 1), key=abs):
            ladder[rung] = self._samples(direction, usual_step * _RATIO**rung)
            for near in ladder.keys() & {rung - 1, rung + 1}:
                doubted -= {j for j in doubted if all(ladder[r][j].agrees(r) for r in (rung, near))}
            if not doubted:
                return {}
        found = {j: _evidence([ladder[rung][j] for rung in sorted(ladder)]) for j in doubted}
        return {j: sample for j, sample in found.items() if sample}

    def _samples(self, direction: np.ndarray, step: float) -> list[Sample]:
        """One sample for each output."""
        above = jnp.asarray(self._x + step * direction, self._leaf.dtype)
        below = jnp.asarray(self._x - step * direction, self._leaf.dtype)
        try:
            highs = [widened(y) for y in self._fun(above)]
            lows = [widened(y) for y in self._fun(below)]
        except (ArithmeticError, ValueError):  # The step left the function's domain.
            highs = lows = [np.full(w.shape, np.nan) for w in self._weights]
        with np.errstate(all="ignore"):
            # The direction in which the step really went, after rounding to the leaf's dtype.
            taken = np.where(direction == 0, 0, widened(above) - widened(below)) / (2 * step)
            samples = [self._sample(j, highs[j], lows[j], taken, step) for j in range(len(highs))]
        if direction.any() and not taken.any():  # The step was too short to move the leaf at all.
            return [dataclasses.replace(sample, measured=math.nan) for sample in samples]
        return samples

    def _sample(
        self, output: int, high: np.ndarray, low: np.ndarray, taken: np.ndarray, step: float
    ) -> Sample:
        weights = self._weights[output]
        gradient = self._gradients[output]
        eps = self._eps[output]
        high = np.where(weights == 0, 0, weights * high)
        low = np.where(weights == 0, 0, weights * low)
        claimed = (gradient * taken).sum().real
        measured = (high - low).sum().real / (2 * step)

        # The terms may cancel, so the tolerance follows their size and not only their sum.
        size = max(abs(claimed), np.linalg.norm(gradient * taken))
        # The gradient has rounding of its own, at the scale of its largest element.
        floor = 16 * eps * abs(gradient).max(initial=0) * abs(taken).max(initial=0)
        # Elements that did not move cancel exactly, and add no rounding.
        moved = np.where(high != low, high, 0) if (high != low).any() else high
        rounding = eps * np.linalg.norm(moved) / step
        tolerance = self._rtol[output] * size + floor
        return Sample(float(claimed), float(measured), float(tolerance), float(rounding))


def _evidence(ladder: list[Sample]) -> Sample | None:
    """The step with the most trustworthy difference, if that contradicts the gradient."""
    # A difference is as uncertain as it is far from those at the neighbouring steps.
    rated = []
    for low, sample, high in zip(ladder, ladder[1:], ladder[2:], strict=False):
        gaps = abs(sample.measured - low.measured), abs(sample.measured - high.measured)
        if math.isfinite(sum(gaps)):
            rated.append((sample, max(gaps) + sample.rounding))
    settled = [(sample, doubt) for sample, doubt in rated if doubt < abs(sample.measured) / 4]
    if settled:
        sample, doubt = min(settled, key=lambda pair: pair[1] / abs(pair[0].measured))
    elif rated:  # The slope may be zero.
        sample, doubt = min(rated, key=lambda pair: pair[1])
    else:
        return None
    return sample if sample.error > sample.tolerance + 2 * doubt else None


def widened(x: ArrayLike) -> np.ndarray:
    """`x` on the host, in double precision."""
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def epsilon(x: ArrayLike) -> float:
    """The relative rounding error of the dtype of `x`."""
    return float(jnp.finfo(jnp.result_type(x)).eps)


def random_weights(rng: np.random.Generator, like: ArrayLike) -> np.ndarray:
    """Of size 1.2 to 2: near 0 would hide an element, and near 1 a rule that ignores the weight."""
    shape = np.shape(like)
    size = rng.uniform(1.2, 2, shape)
    if np.iscomplexobj(like):
        return size * np.exp(2j * np.pi * rng.random(shape))
    return size * rng.choice([-1, 1], shape)
