"""Give equal programs one jaxpr object, so that JAX's caches, which go by identity, find them.

A cell is traced anew on each call: it may close over anything, and a trace kept from an earlier
call would hold old values and give them no gradient. Compiling anew is what must be avoided.
"""

import functools
from collections.abc import Hashable

from jax.extend import core

from functad.core import Program, derivative, equations, is_custom
from functad.tree import is_inexact


def intern(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """An earlier jaxpr with the same values and derivatives, if there is one; else this one."""
    try:
        key = Program(jaxpr, rules=False)
        if any(map(is_custom, equations(jaxpr))):
            # Custom rules are fresh closures each time, so compare what they compute.
            key = (
                key,
                Program(derivative(jaxpr, [is_inexact(x) for x in jaxpr.in_avals]), rules=False),
            )
        return _slot(key).setdefault("jaxpr", jaxpr)
    except (TypeError, ValueError, NotImplementedError):
        return jaxpr  # It has no derivative.


@functools.lru_cache(maxsize=512)
def _slot(key: Hashable) -> dict[str, core.ClosedJaxpr]:
    return {}
