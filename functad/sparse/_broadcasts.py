"""Keep arrays of a table's size from ever being computed.

Programs often broadcast a small array to a table's shape: a mask, a learning rate, `zeros_like`. A
pass that runs such a program on a few rows needs the small array, so `bind` keeps the two together.
The large one is traced, in case something needs it, and `pruned` drops it if nothing did.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from functad.core import ELEMENTWISE, evaluate, rebind, trace, without_dead_code
from functad.sparse._sharding import varying_alike
from functad.tree import PyTree, is_inexact


@dataclasses.dataclass(frozen=True, eq=False)
class Broadcast:
    """An array, and the same with length 1 in the axes along which it is known to repeat."""

    full: jax.Array
    small: jax.Array


class Zeros(Broadcast):
    """Floats that are known to be zeros."""


def makes_zeros(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "broadcast_in_dim" or not isinstance(eqn.invars[0], core.Literal):
        return False
    return is_inexact(eqn.invars[0].aval) and not np.any(eqn.invars[0].val)


def zeros(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Zeros:
    (result,) = bind(eqn, inputs)
    return Zeros(full(result), small(result))


def full(x: Broadcast | jax.Array) -> jax.Array:
    return x.full if isinstance(x, Broadcast) else x


def small(x: Broadcast | jax.Array) -> jax.Array:
    return x.small if isinstance(x, Broadcast) else x


def bind(eqn: core.JaxprEqn, inputs: Sequence[Broadcast | jax.Array]) -> list:
    """As `rebind`, but a result that is known to repeat along an axis is a `Broadcast`."""
    name = eqn.primitive.name
    arrays = [full(x) for x in inputs]
    outs = rebind(eqn, varying_alike(arrays) if name in ELEMENTWISE else arrays)
    repeats = any(isinstance(x, Broadcast) for x in inputs)
    if name == "broadcast_in_dim":
        axes = eqn.params["broadcast_dimensions"]
        lengths = dict(zip(axes, jnp.shape(small(inputs[0])), strict=True))
        shape = [lengths.get(axis, 1) for axis in range(outs[0].ndim)]
        reduced = lax.broadcast_in_dim(small(inputs[0]), shape, axes)
    elif repeats and name == "transpose":
        reduced = lax.transpose(small(inputs[0]), eqn.params["permutation"])
    elif repeats and name in ELEMENTWISE and not any(jax.typeof(outs[0]).sharding.spec):
        reduced = elementwise(eqn, [small(x) for x in inputs])
    else:
        return outs
    return outs if jnp.shape(reduced) == jnp.shape(outs[0]) else [Broadcast(outs[0], reduced)]


def elementwise(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> jax.Array:
    """An elementwise equation on inputs of other shapes, which broadcast together."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, inputs))
    alike = varying_alike([jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in inputs])
    return rebind(eqn, alike)[0]


def pruned(fun: Callable[[], PyTree], rule: Callable[..., Sequence] = rebind) -> PyTree:
    """`fun()`, computing only what its result needs, also outside `jit`, and each by `rule`."""
    traced = trace(fun)
    needed = without_dead_code(traced.jaxpr.jaxpr)
    return traced.out.unflatten(evaluate(needed, traced.closure, rule))
