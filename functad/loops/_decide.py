"""A hard decision with a surrogate derivative."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def decide(logits: ArrayLike) -> jax.Array:
    """Return exactly 1.0 where `logits > 0` and 0.0 elsewhere, with the sigmoid's derivative.

    A step has no useful derivative, so this one is a surrogate (a "straight-through" estimate). It
    says which way to move a logit, and will not agree with finite differences.

    >>> fd.decide(jnp.array([-2.0, 0.0, 3.0])).tolist()
    [0.0, 0.0, 1.0]
    >>> fd.grad(fd.decide)(0.0).item()
    0.25
    """
    logits = jnp.asarray(logits)
    if logits.dtype == bool or jnp.iscomplexobj(logits):
        raise TypeError(
            f"decide takes real logits, but got {logits.dtype}. Pass the score itself, as in "
            "decide(x - threshold): a comparison has already lost its derivative."
        )
    return _step(logits if jnp.issubdtype(logits.dtype, jnp.floating) else logits.astype(float))


@jax.custom_jvp
def _step(logits: jax.Array) -> jax.Array:
    return (logits > 0).astype(logits.dtype)


@_step.defjvp
def _step_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (logits,), (tangent,) = primals, tangents
    # s * (1 - s) would round to zero for large positive logits, and not for negative ones.
    tail = jnp.exp(jnp.where(logits > 0, -logits, logits))
    return _step(logits), tangent * (tail / ((1 + tail) * (1 + tail)))
