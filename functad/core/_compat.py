"""Everything that differs between the supported releases of JAX, so that no other file need ask.

Each function tests for the feature itself, and not for a version number. It then also works on a
nightly build, and shows which branch to delete when the oldest release is dropped.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def closed(jaxpr: Any) -> core.ClosedJaxpr:
    """The jaxpr in a form that has `.jaxpr` and `.consts`.

    Older releases have two classes, `Jaxpr` and `ClosedJaxpr`. Newer ones have one for both.
    """
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carried values among the operands of a `scan` equation."""
    if "ft_in" in eqn.params:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
        return consts, carry
    return eqn.params["num_consts"], eqn.params["num_carry"]


def open_constants(jaxpr: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Return the same program with its constants as its first inputs, and those constants."""
    old = jaxpr.jaxpr
    inputs = [*old.constvars, *old.invars]
    info = old.debug_info.with_unknown_names()  # The old names are too few for the new inputs.
    return closed(core.Jaxpr([], inputs, old.outvars, old.eqns, old.effects, info)), [*jaxpr.consts]


def is_batched(x: object) -> bool:
    """Whether the innermost `vmap` has batched `x`. Call it directly in the mapped function.

    JAX has no public way to ask, so this reads an attribute of the tracer. If a release renames
    that, the answer is always no, and the caller's `out_axes=None` raises: nothing is silent.
    """
    return getattr(x, "batch_dim", None) is not None


def expand_function(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """What newer releases turn an equation into, for one of their "hijax" primitives.

    Some functions of `jax.numpy`, such as `searchsorted`, stay one equation there until lowering.
    """
    return eqn.primitive.to_lojax if eqn.primitive.name == "call_hi_primitive" else None


def def_dce_rule(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """Tell JAX how to drop the unused results of a primitive: by `rule(used, eqn)`.

    `used` has a flag for each result. Newer releases pass a third argument, between those two.
    """
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


# The lowest compute capability for which Mosaic GPU compiles. On an older GPU it aborts the
# process, so we cannot try it and see, and must go by the version.
MOSAIC_FROM = (8, 0) if jax.__version_info__ >= (0, 11, 2) else (9, 0)
