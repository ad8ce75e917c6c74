"""`check_grads`: reverse mode against central differences.

Each leaf of the arguments is checked against each leaf of the result. The output leaf is reduced to
a scalar with random weights, and the gradient of that scalar is compared with its slope along some
directions in the argument leaf. `_differences.py` measures those slopes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import function_name
from functad.transforms._differences import LeafCheck, Sample, epsilon, random_weights, widened
from functad.transforms._linear import Arrays, linearize
from functad.transforms._partition import all_arguments
from functad.transforms._tangents import FlatCall, flat_call
from functad.tree import PyTree, describe


class _Fault(NamedTuple):
    """A gradient that finite differences contradict, with the printed paths of where it is."""

    sample: Sample
    leaf: str
    element: str
    output: str


def check_grads(
    f: Callable[..., PyTree], args: Sequence[PyTree], *, rtol: float | None = None, seed: int = 0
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
    inputs = part.names()
    # A GPU's default matrix product is coarser than its dtype.
    with jax.default_matmul_precision("highest"):
        values, linear, residuals, (frame, _) = linearize(call, primals)
        if not values:
            raise TypeError(f"{function_name(f)} returned no float, so there is nothing to check.")
        outputs = frame.names("result")
        _check_values(values, call(*primals)[0], outputs)

        # An element that is not finite has no slope, and gets a weight of zero.
        weights = [
            jnp.asarray(random_weights(rng, y) * np.isfinite(widened(y)), y.dtype) for y in values
        ]
        alone = [[w if w is chosen else None for w in weights] for chosen in weights]
        gradients = [linear.pull(residuals, cotangents) for cotangents in alone]
        for output, cotangents, first in zip(outputs, alone, gradients, strict=True):
            _check_repeat(first, linear.pull(residuals, cotangents), inputs, output)

        faults = []
        for i, leaf in enumerate(inputs):
            of_leaf = [gradient[i] for gradient in gradients]
            check = LeafCheck(_moving_one(call, primals, i), primals[i], weights, of_leaf, rtol)
            for element, direction in check.directions(rng):
                wrong = check.contradictions(direction)
                faults += [_Fault(sample, leaf, element, outputs[j]) for j, sample in wrong.items()]
    if faults:
        raise AssertionError(_report(faults))


def _moving_one(call: FlatCall, primals: Arrays, index: int) -> Callable[[jax.Array], Arrays]:
    """The float results as a function of one primal."""
    return lambda x: call(*primals[:index], x, *primals[index + 1 :])[0]


def _check_values(differentiated: Arrays, plain: Arrays, outputs: list[str]) -> None:
    for name, a, b in zip(outputs, differentiated, plain, strict=True):
        if not _close(a, b):
            raise AssertionError(
                f"{name} has another value when it is differentiated. Make the forward rule "
                "return what the function returns, and the function deterministic."
            )


def _check_repeat(first: Arrays, second: Arrays, inputs: list[str], output: str) -> None:
    for name, a, b in zip(inputs, first, second, strict=True):
        if not np.isfinite(widened(a)).all():
            raise AssertionError(
                f"The gradient of {output} for {name} is not finite. Look for 0 * inf in the "
                "backward pass, or check at a point where the function is smooth."
            )
        if not _close(a, b):
            raise AssertionError(
                f"The gradient of {output} for {name} changed when the pullback was called again. "
                "A backward rule must not change its residuals, or keep state between calls."
            )


def _severity(fault: _Fault) -> float:
    """The error in units of the tolerance. A relative error would favour slopes near zero."""
    return fault.sample.error / max(fault.sample.tolerance, 1e-300)


def _report(faults: list[_Fault]) -> str:
    sample, leaf, element, output = max(faults, key=_severity)
    percent = 100 * sample.error / max(abs(sample.claimed), abs(sample.measured))
    message = (
        f"The gradient of {output} for {leaf}{element} is {percent:.3g}% off: along a test "
        f"direction, reverse mode gives {sample.claimed:.6g} and finite differences give "
        f"{sample.measured:.6g}. Correct the backward rule, or check at a point where the function "
        "is smooth."
    )
    if others := {fault.leaf for fault in faults} - {leaf}:
        message += f" {len(others)} more of the leaves are off, by less."
    return message


def _close(a: jax.Array, b: jax.Array) -> bool:
    """Equal but for rounding: a GPU may add in another order each time."""
    first = widened(a)
    second = widened(b)
    slack = math.sqrt(epsilon(a)) * abs(first[np.isfinite(first)]).max(initial=0)
    same_shape = first.shape == second.shape
    return same_shape and np.allclose(first, second, rtol=0, atol=slack, equal_nan=True)
