"""Refuse a constant index past a window, which JAX would silently clamp to the nearest entry."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from functad.core import evaluate, rebind, source_line, uses
from functad.kernels._cell import is_symbolic
from functad.tree import is_tracer


@dataclasses.dataclass(frozen=True)
class _Unknown:
    """A value that is not known while tracing."""

    from_window: bool


@dataclasses.dataclass
class _Constant:
    """A value that depends on no input. It is computed only if it turns out to be an index."""

    compute: Callable[[], Any]


def check_indices(jaxpr: core.ClosedJaxpr, closure: Sequence[Any], num_shared: int) -> None:
    """Raise `IndexError` if the cell looks up an entry that is not there."""
    if not any(uses(eqn, "dynamic_slice", "gather") for eqn in jaxpr.eqns):
        return
    inputs: list[Any] = [_Unknown(n >= num_shared) for n in range(len(jaxpr.in_avals))]
    # An index that is written as a list or a NumPy array is one of the cell's constants.
    inputs[: len(closure)] = [_Unknown(False) if is_tracer(x) else x for x in closure]
    evaluate(jaxpr, inputs, _rule)


def _value(x: Any) -> Any:
    return x.compute() if isinstance(x, _Constant) else x


def _rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    unknown = [x for x in inputs if isinstance(x, _Unknown)]
    if eqn.primitive.name == "jit":
        return evaluate(eqn.params["jaxpr"], inputs, _rule)
    if not unknown and eqn.primitive.name != "dim_as_value":  # A symbolic size is not known.

        @functools.cache
        def results() -> list[Any]:
            with jax.ensure_compile_time_eval():
                return rebind(eqn, list(map(_value, inputs)))

        return [_Constant(lambda n=n: results()[n]) for n in range(len(eqn.outvars))]
    result = _Unknown(any(x.from_window for x in unknown))
    if inputs and isinstance(inputs[0], _Unknown) and inputs[0].from_window:
        _check(eqn, inputs[1:])
    for inner in core.jaxprs_in_params(eqn.params):  # The body of a loop, or a branch.
        if not inner.constvars:
            evaluate(inner, [result] * len(inner.invars), _rule)
    return [result] * len(eqn.outvars)


def _check(eqn: core.JaxprEqn, indices: list[Any]) -> None:
    """Only plain indexing counts: with another `mode`, or a longer slice, clamping is asked for."""
    starts: dict[int, Any] = {}
    if eqn.primitive.name == "dynamic_slice":
        starts = {a: _value(x) for a, x in enumerate(indices) if not isinstance(x, _Unknown)}
    elif (
        eqn.primitive.name == "gather"
        and not isinstance(indices[0], _Unknown)
        and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    ):
        columns = np.moveaxis(np.asarray(_value(indices[0])), -1, 0)
        starts = dict(zip(eqn.params["dimension_numbers"].start_index_map, columns, strict=True))
    shape = eqn.invars[0].aval.shape  # type: ignore
    for axis, start in starts.items():
        if is_symbolic([shape[axis]]):
            continue
        outside = [int(i) for i in np.ravel(start) if not 0 <= i < shape[axis]]
        if outside and eqn.params["slice_sizes"][axis] == 1:
            # JAX has already added the length to a negative index.
            index = outside[0] - shape[axis] * (outside[0] < 0)
            raise IndexError(
                f"Index {index} is outside axis {axis} of a window (or a value made from one) of "
                f"shape {shape}, at {source_line(eqn)}. A window's entries run from 0 to "
                "2 * radius, with the cell itself at radius, or to size - 1 for a particle. "
                "Correct the index, or widen the window."
            )
