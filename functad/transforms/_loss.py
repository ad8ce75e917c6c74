"""Check what a loss function returned."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from functad.core import function_name
from functad.tree import Wrapped, describe, is_traced, wrap


def split_aux(fun: Callable[..., Any], result: Any, has_aux: bool) -> tuple[Any, Wrapped]:
    """The main result, and the auxiliary one (or `None`) as a pytree."""
    if not has_aux:
        return result, wrap(None)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"With has_aux=True, {function_name(fun)} must return a pair (result, aux), but it "
            f"returned {describe(result)}. Return a pair, or drop has_aux."
        )
    aux = wrap(result[1])
    aux._treedef.check_static("aux", hashable=False)
    return result[0], aux


def check_scalar(fun: Callable[..., Any], loss: Any) -> Any:
    """Return `loss` if it is a real scalar."""
    if type(loss) is int and loss == 0:  # The sum of an empty Python list.
        return 0.0
    if is_traced(loss) and jnp.shape(loss) == ():
        if jnp.issubdtype(getattr(loss, "dtype", type(loss)), jnp.floating):
            return loss
        fix = "Return a real float, such as the cast or the squared magnitude of this value."
    elif isinstance(loss, tuple):
        fix = "To return further values beside the loss, pass has_aux=True."
    else:
        fix = "Reduce it with jnp.sum or seq.mean, or use fd.vjp or fd.jacrev for many outputs."
    raise TypeError(
        f"A gradient needs a real scalar loss, but {function_name(fun)} returned "
        f"{describe(loss)}. {fix}"
    )
