"""Forward mode over structs: `jvp` for one direction, and `linearize` for many."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

from functad.core import snapshot
from functad.transforms import _linear
from functad.transforms._partition import all_arguments
from functad.transforms._reverse_only import complaint
from functad.transforms._tangents import Frame, flat_call
from functad.tree import PyTree, describe, flatten


def jvp(
    f: Callable[..., PyTree],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Return `f(*primals)` and its derivative along `tangents`, and then `aux` with `has_aux`.

    A tangent is shaped as its primal. `None` for any part holds that part constant, so a gradient
    is a valid tangent. The output's tangent has `None` for integers and static leaves.

    >>> out, tangent = fd.jvp(lambda x, n: x**n, (3.0, 2), (1.0, None))
    >>> float(out), float(tangent)
    (9.0, 6.0)
    """
    both = isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)
    if not both or len(primals) != len(tangents):
        raise TypeError(
            f"primals is {describe(primals)} and tangents is {describe(tangents)}, but each needs "
            "one entry an argument. For one argument, write fd.jvp(f, (x,), (tangent,))."
        )
    part = all_arguments(f, primals, has_aux)
    if not part.primals and not _has_float0(tangents):
        part.refuse_only_integers()
    arrays = [jnp.asarray(x) for x in part.primals]

    def name(path: KeyPath) -> str:
        return f"tangents{keystr(path)} (for {part.show(path)})"

    inputs = Frame.of(part.leaves, part.treedef)
    directions = inputs.read(tuple(tangents), [jax.typeof(x) for x in arrays], name)
    values, slopes, (outputs, extras) = _linear.push(flat_call(part), arrays, directions)
    aux = part.finish(extras)
    result = outputs.fill(values), outputs.gradient(slopes)
    return (*result, aux) if has_aux else result


def _has_float0(tangents: PyTree) -> bool:
    """Whether there is a tangent of JAX's type for integers, which shows that those are meant."""
    return any(getattr(x, "dtype", None) == jax.dtypes.float0 for x in flatten(tangents)[0])


def linearize(f: Callable[..., PyTree], *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f(*primals)` once, and return `(out, derivative)`, or `(out, derivative, aux)`.

    `derivative(*tangents)` gives what `jvp` would, without running `f` again. It is a pytree, and
    holds what the forward pass saved, so it takes as much memory as a pullback.

    >>> out, derivative = fd.linearize(lambda p: p["x"] * p["y"], {"x": 2.0, "y": 3.0})
    >>> float(out), float(derivative({"x": 1.0, "y": None}))
    (6.0, 3.0)
    """
    part = all_arguments(f, primals, has_aux)
    part.refuse_only_integers()
    part.snapshot()
    call = flat_call(part)
    arrays = [jnp.asarray(x) for x in part.primals]
    values, linear, residuals, (outputs, extras) = _linear.linearize(call, arrays)
    refusal = complaint(linear.jaxpr.jaxpr, lambda: call(*arrays)[0])
    aux = part.finish(extras)
    # The caller gets the output's NumPy leaves, and may write to them.
    frames = jax.tree.map(snapshot, (Frame.of(part.leaves, part.treedef), outputs))
    program = functools.partial(_derivative, linear, refusal)
    result = outputs.fill(values), jax.tree_util.Partial(program, residuals, *frames)
    return (*result, aux) if has_aux else result


def _derivative(
    linear: _linear.Linear,
    refusal: str | None,
    residuals: list[jax.Array],
    inputs: Frame,
    outputs: Frame,
    *tangents: PyTree,
) -> PyTree:
    directions = inputs.read(tangents, linear.in_avals, "tangents")
    return outputs.gradient(linear.push(residuals, directions, refusal))
