"""`gate(live, x)`: the value `x`, through which derivatives pass only where `live` is true.

Under `jit`, code runs even if its result is not wanted: for padding, or for a case that is not
taken. That result gets a zero cotangent, but zero times an infinite slope is NaN, and a user's
backward rule may return a nonzero gradient for a zero cotangent. A gate on the code's inputs
selects zero in place of whatever comes back.

It is a primitive, and not `jnp.where` with `stop_gradient`, so that it costs nothing going forward,
and so that the row-sparse pass can tell a gated table from one that is used whole.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

gate_p = core.Primitive("functad_gate")


def gate(live: ArrayLike, x: ArrayLike) -> jax.Array:
    """`live` is boolean, and its shape is that of the leading axes of `x` (most often none).

    Under `vmap`, a batched `live` makes the result batched, since each example has its own mask.
    """
    return gate_p.bind(live, x)


def _tangent(tangent: jax.Array, live: jax.Array, x: jax.Array) -> jax.Array:
    live = jnp.reshape(live, jnp.shape(live) + (1,) * (jnp.ndim(x) - jnp.ndim(live)))
    return jnp.where(live, tangent, jnp.zeros_like(tangent))


def _batch(args: Sequence[jax.Array], dims: Sequence[int]) -> tuple[jax.Array, int]:
    live, x = args
    live_dim, x_dim = dims
    if live_dim is None:  # The batch axis goes behind the axes that `live` covers.
        return gate(live, jnp.moveaxis(x, x_dim, jnp.ndim(live))), jnp.ndim(live)
    live = jnp.moveaxis(live, live_dim, 0)
    x = jax.lax.broadcast(x, live.shape[:1]) if x_dim is None else jnp.moveaxis(x, x_dim, 0)
    return gate(live, x), 0


gate_p.def_impl(lambda live, x: x)
gate_p.def_abstract_eval(lambda live, x: x)
mlir.register_lowering(gate_p, lambda ctx, live, x: [x])
ad.defjvp(gate_p, None, _tangent)
batching.primitive_batchers[gate_p] = _batch
