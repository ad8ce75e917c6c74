"""A check that only the running program can make, and that no result has to depend on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching

from functad.core._composite import Composite

check_p = Composite("functad_check")


def report_if(bad: Array, report: Callable[[], None]) -> None:
    """Call `report()` on the host if any entry of `bad` is true: now, or when the program runs.

    It is an effect, so it is never dropped as dead code, and it cannot be exported. `report` is
    part of the program's identity: give equal checks equal reports.
    """
    check_p.bind(bad, report=report)


def _expand(bad: Array, *, report: Callable[[], None]) -> list[Array]:
    # Inside a cond, so that a sound run never waits for the host.
    lax.cond(jnp.any(bad), lambda: jax.debug.callback(report), lambda: None)
    return []


def _now(bad: Array, *, report: Callable[[], None]) -> list[Array]:
    if jnp.any(bad):
        report()
    return []


def _types(bad: Any, **params: Any) -> tuple[list, core.Effects]:
    return [], jax.make_jaxpr(lambda bad: _expand(bad, **params))(bad).effects


def _batch(operands: Sequence[Array], _: Sequence[int], **params: Any) -> tuple[list, list]:
    return check_p.bind(*operands, **params), []


check_p.def_expand(_expand)
check_p.def_impl(_now)
check_p.def_effectful_abstract_eval(_types)
batching.primitive_batchers[check_p] = _batch
