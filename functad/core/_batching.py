"""`vmap` for the batching rule of a primitive that carries a jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import _compat as compat
from functad.core._derivatives import Flags, Flat
from functad.core._holes import fill, only
from functad.core._jaxpr import evaluate

AxisData = Any
"""What JAX tells a batching rule about the mapped axis. Its class is not public."""


def to_front(operands: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], Flags]:
    """The operands of a batching rule with the batch axis first, and which of them have it."""
    pairs = zip(operands, dims, strict=True)
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    return moved, tuple(dim is not None for dim in dims)


def batch_flat(
    fun: Flat,
    axis: AxisData,
    types: Sequence[Any],
    batched: Sequence[bool],
    at_least: Sequence[bool] = (),
) -> tuple[core.ClosedJaxpr, Flags]:
    """Trace `fun`, mapped over the first axis of the `batched` inputs. Say which results have it.

    `types` include that axis. A result that is the same for all examples does not get it, unless
    `at_least` marks it. The axis keeps its name, which collectives in `fun` wait for.
    """
    forced = dict(enumerate(at_least))
    flags: list[bool] = []

    def mapped(inputs: list[Any]) -> list[Any]:
        def one_example(chosen: list[Any]) -> tuple[list[Any], list[Any]]:
            outs = fun(fill(chosen, inputs))
            flags.extend(compat.is_batched(x) or forced.get(n, False) for n, x in enumerate(outs))
            return only(outs, flags), only(outs, [not flag for flag in flags])

        both = jax.vmap(one_example, 0, (0, None), axis.name, axis.size, axis.spmd_name)
        return fill(*both(only(inputs, batched)))

    return jax.make_jaxpr(mapped)(list(types)), tuple(flags)


def batch_through(
    fun: Flat, axis: AxisData, operands: Sequence[Any], dims: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """The batching rule of a primitive that computes the same as `fun`."""
    operands, batched = to_front(operands, dims)
    jaxpr, flags = batch_flat(fun, axis, [jax.typeof(x) for x in operands], batched)
    return evaluate(jaxpr, operands), [0 if flag else None for flag in flags]
