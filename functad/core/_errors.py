"""Errors that only the running program can find."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.tree import is_tracer


def fail_if(bad: Any, message: str) -> Any:
    """Raise if `bad`: now if it is known, else when the program runs.

    Returns an int32 zero, which the caller must use so that the check is not dropped as dead code.
    """
    if not is_tracer(bad):
        if bad:
            raise ValueError(message)
        return np.int32(0)

    def fail() -> np.int32:
        raise ValueError(message)

    @jax.custom_batching.custom_vmap
    def check(bad: Any) -> Any:
        call_back = lambda: jax.pure_callback(fail, jax.ShapeDtypeStruct((), np.int32))
        return jax.lax.cond(bad, call_back, lambda: np.int32(0))

    # A batched cond would run both branches.
    check.def_vmap(lambda _, batched, bad: (jnp.asarray(fail_if(jnp.any(bad), message)), False))
    return check(bad)
