"""All that differs between the JAX releases we support. Ask what is present, not which version."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def closed(jaxpr: Any) -> core.ClosedJaxpr:
    """A jaxpr with `.jaxpr` and `.consts`. Newer releases have one class for both forms."""
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
        return consts, carry
    return eqn.params["num_consts"], eqn.params["num_carry"]


def open_constants(jaxpr: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[Any]]:
    """The same program with its constants as leading inputs, and their values."""
    old = jaxpr.jaxpr
    inputs, info = [*old.constvars, *old.invars], old.debug_info.with_unknown_names()
    return closed(core.Jaxpr([], inputs, old.outvars, old.eqns, old.effects, info)), [*jaxpr.consts]


def is_batched(x: object) -> bool:
    """Whether a value has the axis of the innermost `vmap`, which must be directly inside a trace.

    JAX has no public way to ask. If this wrongly said no, `out_axes=None` would raise.
    """
    return getattr(x, "batch_dim", None) is not None


def def_dce_rule(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """Register `rule(used results, eqn)`. Newer releases pass one more argument in between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


# The oldest GPU that Mosaic GPU compiles for. On an older one it aborts the process, so there is
# nothing to ask but the version.
MOSAIC_FROM = (8, 0) if jax.__version_info__ >= (0, 11, 2) else (9, 0)
