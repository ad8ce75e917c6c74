"""`check_grads`: reverse mode against central differences.

A probe moves one argument leaf along a direction `v`, weighs one output leaf by a random `w`, and
compares the slope of that scalar with `<pullback(w), v>`. No one step suits every function, so a
probe walks a ladder of steps. It passes once two neighbouring steps agree with the gradient. It
fails only on evidence: the differences settle, within their own error, on another value.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import function_name
from functad.transforms._linear import linearize
from functad.transforms._partition import all_arguments
from functad.transforms._tangents import flat_call
from functad.tree import describe

_RATIO = 3.0  # Between neighbouring steps.
_EACH_ELEMENT = 32  # A leaf up to this size is probed one element at a time.
_RANDOM_PROBES = 3


@dataclasses.dataclass(frozen=True)
class _Sample:
    """One step of one probe."""

    claimed: float
    measured: float
    tolerance: float
    rounding: float

    def agrees(self, rung: int) -> bool:
        if self.claimed == self.measured == 0:  # A small step may just have been rounded away.
            return rung >= 0
        # Where rounding is larger than the tolerance, agreement is luck.
        return abs(self.claimed - self.measured) <= self.tolerance >= self.rounding


def check_grads(
    f: Callable[..., Any], args: Sequence[Any], *, rtol: float | None = None, seed: int = 0
) -> None:
    """Raise `AssertionError`, naming the worst path, if the gradients of `f(*args)` are wrong.

    Every float leaf of the arguments is checked against every float leaf of the result, by finite
    differences. The pullback is run twice and must give the same answer, and the forward rule must
    give the value of `f`. An error that is smaller than the rounding of `f` cannot be seen, so
    prefer small arguments, and float64 where you can.

    Args:
        f: A deterministic function that returns any struct, and is smooth at `args`.
        args: A tuple with its arguments.
        rtol: The relative error to allow. By default the cube root of the dtype's epsilon: 0.5% in
            float32, and 6e-6 in float64.
        seed: Picks the random directions.

    >>> fd.check_grads(lambda p: jnp.sin(p["x"]) * p["y"], ({"x": jnp.arange(3.0), "y": 2.0},))
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is {describe(args)}. Pass a tuple: fd.check_grads(f, (x,)).")
    part = all_arguments(f, args)
    part.refuse_only_integers()
    rng = np.random.default_rng(seed)
    primals = [jnp.asarray(x) for x in part.primals]
    call = flat_call(part)
    # A GPU's default matrix product is coarser than its dtype.
    with jax.default_matmul_precision("highest"):
        values, linear, residuals, (frame, _) = linearize(call, primals)
        inputs, outputs = part.names(), frame.names("result")
        if not values:
            raise TypeError(f"{function_name(f)} returned no float, so there is nothing to check.")
        for name, value, plain in zip(outputs, values, call(*primals)[0], strict=True):
            if not _close(value, plain):
                raise AssertionError(
                    f"{name} has another value when it is differentiated. Make the forward rule "
                    "return what the function returns, and the function deterministic."
                )
        weights = [jnp.asarray(_random(rng, y) * np.isfinite(_wide(y)), y.dtype) for y in values]
        alone = [[w if w is chosen else None for w in weights] for chosen in weights]
        gradients = [linear.pull(residuals, cotangents) for cotangents in alone]
        for output, cotangents, first in zip(outputs, alone, gradients, strict=True):
            _check_repeat(first, linear.pull(residuals, cotangents), inputs, output)
        faults = []
        for i, name in enumerate(inputs):
            moved = lambda x, i=i: call(*primals[:i], x, *primals[i + 1 :])[0]
            leaf = _Leaf(moved, primals[i], weights, [g[i] for g in gradients], rtol)
            for element, direction in leaf.directions(rng):
                faults += [(s, name, element, outputs[j]) for j, s in leaf.probe(direction)]
    if faults:
        raise AssertionError(_report(faults))


class _Leaf:
    """The probes of one argument leaf. Sums are taken on the host, in double precision."""

    def __init__(
        self, fun: Callable, x: jax.Array, weights: list, gradients: list, rtol: float | None
    ) -> None:
        self.fun, self.like, self.x = fun, x, _wide(x)
        self.weights, self.gradients = [*map(_wide, weights)], [*map(_wide, gradients)]
        self.eps = [max(_eps(x), _eps(w)) for w in weights]
        self.rtol = [eps ** (1 / 3) if rtol is None else rtol for eps in self.eps]

    def directions(self, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
        finite = np.isfinite(self.x)
        scale = np.where(finite, np.maximum(abs(self.x), 1), 0)
        if self.x.size <= _EACH_ELEMENT:
            for index in np.ndindex(self.x.shape):
                direction = np.zeros_like(self.x)
                direction[index] = scale[index] * (0.6 + 0.8j if np.iscomplexobj(self.x) else 1)
                yield str(list(index)) if index else "", direction
            return
        # Along the gradient the slope is steepest, so an error in its size stands out from noise.
        steepest = np.conj(sum(g / (abs(g).max() or 1) for g in self.gradients))
        yield "", scale * np.sign(steepest) * rng.uniform(0.5, 1, self.x.shape)
        for _ in range(_RANDOM_PROBES):
            yield "", scale * _random(rng, self.like) / 2

    def probe(self, direction: np.ndarray) -> list[tuple[int, _Sample]]:
        """The output leaves whose gradient is wrong along `direction`, with the evidence."""
        best = max(self.eps) ** (1 / 3)
        top, bottom = (int(math.log(x / best, _RATIO)) for x in (0.5, _eps(self.like) / 8))
        ladder: dict[int, list[_Sample]] = {}
        doubted = set(range(len(self.weights)))
        for rung in sorted(range(bottom, max(top, 0) + 1), key=abs):
            ladder[rung] = self._sample(direction, best * _RATIO**rung)
            for near in ladder.keys() & {rung - 1, rung + 1}:
                doubted -= {j for j in doubted if all(ladder[r][j].agrees(r) for r in (rung, near))}
            if not doubted:
                return []
        found = {j: _evidence([ladder[rung][j] for rung in sorted(ladder)]) for j in doubted}
        return [(j, sample) for j, sample in found.items() if sample]

    def _sample(self, direction: np.ndarray, step: float) -> list[_Sample]:
        ends = [jnp.asarray(self.x + s * direction, self.like.dtype) for s in (step, -step)]
        samples = []
        try:
            highs, lows = (list(map(_wide, self.fun(x))) for x in ends)
        except (ArithmeticError, ValueError):  # The step left the function's domain.
            highs = lows = [np.full(w.shape, np.nan) for w in self.weights]
        with np.errstate(all="ignore"):
            # The step that was really taken, after rounding.
            taken = np.where(direction == 0, 0, _wide(ends[0]) - _wide(ends[1])) / (2 * step)
            for j, (w, g) in enumerate(zip(self.weights, self.gradients, strict=True)):
                high, low = (np.where(w == 0, 0, w * y[j]) for y in (highs, lows))
                claimed, measured = (g * taken).sum().real, (high - low).sum().real / (2 * step)
                size = max(abs(claimed), np.linalg.norm(g * taken))
                # The gradient has rounding of its own, at the scale of its largest element.
                floor = 16 * self.eps[j] * abs(g).max(initial=0) * abs(taken).max(initial=0)
                changed = np.where(high != low, high, 0) if (high != low).any() else high
                rounding = self.eps[j] * np.linalg.norm(changed) / step
                lost = not taken.any() and direction.any()
                sample = claimed, math.nan if lost else measured, self.rtol[j] * size + floor
                samples.append(_Sample(*map(float, (*sample, rounding))))
        return samples


def _evidence(ladder: list[_Sample]) -> _Sample | None:
    """The step with the most trustworthy difference, if that contradicts the gradient."""
    rated = []
    for low, sample, high in zip(ladder, ladder[1:], ladder[2:], strict=False):
        gaps = abs(sample.measured - low.measured), abs(sample.measured - high.measured)
        if math.isfinite(sum(gaps)):
            rated.append((sample, max(gaps) + sample.rounding))
    settled = [(s, error) for s, error in rated if error < abs(s.measured) / 4]
    if settled:
        sample, error = min(settled, key=lambda pair: pair[1] / abs(pair[0].measured))
    elif rated:  # The slope may be zero.
        sample, error = min(rated, key=lambda pair: pair[1])
    else:
        return None
    return sample if abs(sample.claimed - sample.measured) > sample.tolerance + 2 * error else None


def _check_repeat(first: list, second: list, inputs: list[str], output: str) -> None:
    for name, a, b in zip(inputs, first, second, strict=True):
        if not np.isfinite(_wide(a)).all():
            raise AssertionError(
                f"The gradient of {output} for {name} is not finite. Look for 0 * inf in the "
                "backward pass, or check at a point where the function is smooth."
            )
        if not _close(a, b):
            raise AssertionError(
                f"The gradient of {output} for {name} changed when the pullback was called again. "
                "A backward rule must not change its residuals, or keep state between calls."
            )


def _report(faults: list[tuple[_Sample, str, str, str]]) -> str:
    off = lambda s: abs(s.claimed - s.measured) / max(abs(s.claimed), abs(s.measured))
    # Rank by the tolerance, which scales with the leaf, and not by a slope that may be near zero.
    rank = lambda s: abs(s.claimed - s.measured) / max(s.tolerance, 1e-300)
    sample, name, element, output = max(faults, key=lambda fault: rank(fault[0]))
    others = list(dict.fromkeys(fault[1] for fault in faults if fault[1] != name))
    return (
        f"The gradient of {output} for {name}{element} is {100 * off(sample):.3g}% off: along a "
        f"test direction, reverse mode gives {sample.claimed:.6g} and finite differences give "
        f"{sample.measured:.6g}. Correct the backward rule, or check at a point where the function "
        "is smooth." + f" {len(others)} more of the leaves are off, by less." * bool(others)
    )


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _eps(x: Any) -> float:
    return float(jnp.finfo(jnp.result_type(x)).eps)


def _random(rng: np.random.Generator, like: Any) -> np.ndarray:
    """Of size 1.2 to 2: near 0 would hide an element, and near 1 a rule that ignores the weight."""
    size = rng.uniform(1.2, 2, like.shape)
    if np.iscomplexobj(like):
        return size * np.exp(2j * np.pi * rng.random(like.shape))
    return size * rng.choice([-1, 1], like.shape)


def _close(a: Any, b: Any) -> bool:
    """Equal but for rounding: a GPU may add in another order each time."""
    slack, a, b = math.sqrt(_eps(a)), _wide(a), _wide(b)
    scale = abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=slack * scale, equal_nan=True)
