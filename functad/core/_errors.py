"""Errors that only the running program can find.

A compiled program raises by calling back into Python. The callback sits in a `cond`, so a program
that passes its checks never leaves the device.

`fail_if` is a pure value: it costs nothing where its result is unused, and may stand anywhere, a
stencil's cell included. `report_if` is an effect, for a check that no result depends on.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching
from jax.typing import ArrayLike

from functad.core._composite import Composite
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


check_p = Composite("functad_check")


def report_if(bad: jax.Array, report: Callable[[], None]) -> None:
    """Call `report()` on the host if any entry of `bad` is true: now, or when the program runs.

    It is an effect, so it is never dropped as dead code, and it cannot be exported. `report` is
    part of the program's identity: give equal checks equal reports.
    """
    check_p.bind(bad, report=report)


def _expand(bad: jax.Array, *, report: Callable[[], None]) -> list[jax.Array]:
    # Inside a cond, so that a sound run never waits for the host.
    jax.lax.cond(jnp.any(bad), lambda: jax.debug.callback(report), lambda: None)
    return []


def _now(bad: jax.Array, *, report: Callable[[], None]) -> list[jax.Array]:
    if jnp.any(bad):
        report()
    return []


def _types(bad: ShapedArray, *, report: Callable[[], None]) -> tuple[list, core.Effects]:
    return [], jax.make_jaxpr(lambda bad: _expand(bad, report=report))(bad).effects


def _batch(operands: Sequence[jax.Array], _: Sequence[int], **params: object) -> tuple[list, list]:
    return check_p.bind(*operands, **params), []


check_p.def_expand(_expand)
check_p.def_impl(_now)
check_p.def_effectful_abstract_eval(_types)
batching.primitive_batchers[check_p] = _batch
