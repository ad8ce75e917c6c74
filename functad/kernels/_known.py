"""Make the small integer arrays that a cell closes over part of its program.

They are nearly always indices, as in `window[1 - X, 1 - Y, Q]`. A kernel that knows them reads only
those entries, and going back adds only to those. Floats stay inputs, since they may be parameters
that change from call to call, and each new value would be compiled.
"""

from collections.abc import Sequence
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from functad.core import Composite, compat
from functad.tree import is_tracer

_SMALL = 1024

known_p = Composite("functad_known")
known_p.def_abstract_eval(lambda *, numbers, shape, dtype: [jax.core.ShapedArray(shape, dtype)])
known_p.def_expand(
    lambda *, numbers, shape, dtype: [jnp.asarray(np.reshape(numbers, shape), dtype)]
)


def with_known_integers(
    jaxpr: core.ClosedJaxpr, closure: Sequence[Any]
) -> tuple[core.ClosedJaxpr, list[Any]]:
    """The jaxpr without those of its leading inputs, `closure`, that it now holds; and the rest."""
    old = jaxpr.jaxpr
    known = {v: x for v, x in zip(old.invars, closure, strict=False) if _is_known(x, v.aval)}
    if not known:
        return jaxpr, list(closure)

    def equation(var: Any) -> core.JaxprEqn:
        numbers = tuple(np.ravel(known[var]).tolist())
        options = {"numbers": numbers, "shape": var.aval.shape, "dtype": var.aval.dtype}
        (eqn,) = jax.make_jaxpr(lambda: known_p.bind(**options))().eqns
        return eqn.replace(outvars=[var])

    inputs = [v for v in old.invars if v not in known]
    new = old.replace(invars=inputs, eqns=[*map(equation, known), *old.eqns])
    rest = [x for v, x in zip(old.invars, closure, strict=False) if v not in known]
    return compat.closed(new), rest


def _is_known(x: Any, aval: Any) -> bool:
    """A scalar or a uint32 array is more likely a step count or a raw random key than an index."""
    if is_tracer(x) or aval.weak_type or not aval.shape or not 0 < aval.size <= _SMALL:
        return False
    return jnp.issubdtype(aval.dtype, jnp.signedinteger) or aval.dtype == bool
