"""`jvp` over structs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

from functad.transforms._linear import push
from functad.transforms._pullback import all_arguments
from functad.transforms._tangents import Frame, flat_call
from functad.tree import describe, unwrap


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `f(*primals)` and its derivative along `tangents`, and then `aux` with `has_aux`.

    A tangent is shaped as its primal. `None` for any part holds that part constant, so a gradient
    is a valid tangent. The output's tangent has `None` for integers and static leaves.

    >>> out, tangent = fd.jvp(lambda x, n: x**n, (3.0, 2), (1.0, None))
    >>> float(out), float(tangent)
    (9.0, 6.0)
    """
    both = isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)
    if not both or len(primals) != len(tangents):
        raise TypeError(
            f"primals is {describe(primals)} and tangents is {describe(tangents)}, but each needs "
            "one entry an argument. For one argument, write fd.jvp(f, (x,), (tangent,))."
        )
    part = all_arguments(f, primals)
    values = [jnp.asarray(x) for x in part.primals]

    def name(path: KeyPath) -> str:
        return f"tangents{keystr(path)} (for {part.show(path)})"

    frame = Frame.split(tuple(primals), part.show)[1]
    directions = frame.read(tuple(tangents), [jax.typeof(x) for x in values], name)
    outs, slopes, (outputs, aux) = push(flat_call(part, {}, has_aux), values, directions)
    result = outputs.fill(outs), outputs.gradient(slopes)
    return (*result, unwrap(aux)) if has_aux else result
