"""`gate(live, x)`: `x`, through which derivatives pass only where `live` is true.

Code that runs for no real element (an empty list, a case that nothing takes) still computes, and
may give 0 * inf going back. A gate selects that away. It is a primitive and not a `where`, so that
the row-sparse pass can tell a gated table from one that is used whole.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

gate_p = core.Primitive("functad_gate")


def gate(live: Any, x: Any) -> jax.Array:
    """`live` is boolean, and its shape is that of the leading axes of `x` (most often none)."""
    return gate_p.bind(live, x)


def _tangent(tangent: Any, live: Any, x: Any) -> jax.Array:
    live = jnp.reshape(live, jnp.shape(live) + (1,) * (jnp.ndim(x) - jnp.ndim(live)))
    return jnp.where(live, tangent, jnp.zeros_like(tangent))


def _batch(args: Any, dims: Any) -> tuple[jax.Array, int]:
    (live, x), (live_dim, x_dim) = args, dims
    if live_dim is None:
        return gate(live, jnp.moveaxis(x, x_dim, jnp.ndim(live))), jnp.ndim(live)
    live = jnp.moveaxis(live, live_dim, 0)
    x = jax.lax.broadcast(x, live.shape[:1]) if x_dim is None else jnp.moveaxis(x, x_dim, 0)
    return gate(live, x), 0


gate_p.def_impl(lambda live, x: x)
gate_p.def_abstract_eval(lambda live, x: x)
mlir.register_lowering(gate_p, lambda ctx, live, x: [x])
ad.defjvp(gate_p, None, _tangent)
batching.primitive_batchers[gate_p] = _batch
