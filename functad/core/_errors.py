"""Errors that only the running program can find.

A compiled program raises by calling back into Python. The callback sits in a `cond`, so a program
that passes its checks never leaves the device.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.tree import is_tracer


def fail_if(bad: ArrayLike, message: str) -> jax.Array | np.int32:
    """Raise a `ValueError` if the scalar `bad` is true: now if it is known, else when it is.

    Returns an int32 zero. The caller must use it, or the compiler drops the check as dead code.
    """
    if is_tracer(bad):
        return _check(message)(bad)
    if bad:
        raise ValueError(message)
    return np.int32(0)


# Cached so that two traces of one program hold the same callback, and compare as equal.
@functools.lru_cache(maxsize=256)
def _check(message: str) -> Callable[[ArrayLike], jax.Array]:
    def fail() -> np.int32:
        raise ValueError(message)

    def call_back() -> jax.Array:
        return jax.pure_callback(fail, jax.ShapeDtypeStruct((), np.int32))

    @jax.custom_batching.custom_vmap
    def check(bad: jax.Array) -> jax.Array:
        return jax.lax.cond(bad, call_back, lambda: np.int32(0))

    @check.def_vmap
    def check_any(size: int, batched: Sequence[bool], bad: jax.Array) -> tuple[jax.Array, bool]:
        # A `cond` on a batched condition would run both branches, and so always fail.
        return check(jnp.any(bad)), False

    return check
