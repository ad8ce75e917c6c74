"""Keep arrays of a table's size from ever being computed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval as pe

from functad.core import ELEMENTWISE, evaluate, rebind, source_line, trace


def pruned(fun: Callable[[], Any]) -> Any:
    """`fun()`, computing only what its result needs, also outside `jit`."""
    traced = trace(fun)
    jaxpr = traced.jaxpr.jaxpr
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return traced.out.unflatten(evaluate(jaxpr, traced.closure))


def located(eqn: core.JaxprEqn, caller: core.JaxprEqn) -> core.JaxprEqn:
    """`eqn`, at its caller's line if it has none, as inside the functions of `jax.numpy`."""
    return eqn if source_line(eqn) else eqn.replace(source_info=caller.source_info)


def elementwise(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> Any:
    """An elementwise equation on inputs of other shapes, which broadcast together."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, inputs))
    return rebind(eqn, [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in inputs])[0]


class Broadcasts:
    """Remembers the small array that each broadcast one repeats. `pruned` drops the large one."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, Any]] = {}

    def small(self, x: Any) -> Any:
        """`x` with length 1 in the axes along which it is known to repeat."""
        return self._found[id(x)][1] if id(x) in self._found else x

    def bind(self, eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        outs, name = rebind(eqn, inputs), eqn.primitive.name
        known = any(id(x) in self._found for x in inputs)
        if name == "broadcast_in_dim":
            x, dims = self.small(inputs[0]), eqn.params["broadcast_dimensions"]
            sizes = dict(zip(dims, jnp.shape(x), strict=True))
            small = lax.broadcast_in_dim(x, [sizes.get(d, 1) for d in range(outs[0].ndim)], dims)
        elif known and name == "transpose":
            small = lax.transpose(self.small(inputs[0]), eqn.params["permutation"])
        elif known and name in ELEMENTWISE and not _sharded(outs[0]):
            small = elementwise(eqn, [self.small(x) for x in inputs])
        else:
            return outs
        if jnp.shape(small) != jnp.shape(outs[0]):
            self._found[id(outs[0])] = outs[0], small  # Holding it keeps its id its own.
        return outs


def _sharded(x: Any) -> bool:
    return any(jax.typeof(x).sharding.spec)
