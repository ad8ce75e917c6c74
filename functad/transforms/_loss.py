"""Check what a function returned, before it is differentiated."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import ArrayLike

from functad.core import function_name
from functad.tree import PyTree, Wrapped, checked_wrap, describe, is_traced, wrap


def split_aux(fun: Callable[..., PyTree], result: PyTree, has_aux: bool) -> tuple[PyTree, Wrapped]:
    """The main result, and the auxiliary one (or `None`) as a pytree."""
    if not has_aux:
        return result, wrap(None)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"With has_aux=True, {function_name(fun)} must return a pair (result, aux), but it "
            f"returned {describe(result)}. Return a pair, or drop has_aux."
        )
    return result[0], checked_wrap(result[1], "aux")


def check_scalar(fun: Callable[..., PyTree], loss: PyTree, holomorphic: bool = False) -> ArrayLike:
    """Return `loss` if it is a real scalar, or with `holomorphic` a complex one."""
    if type(loss) is int and loss == 0 and not holomorphic:  # The sum of an empty Python list.
        return 0.0
    if is_traced(loss) and jnp.shape(loss) == ():
        dtype = getattr(loss, "dtype", type(loss))
        if jnp.issubdtype(dtype, jnp.complexfloating if holomorphic else jnp.floating):
            return loss
        fix = "Return a real float, such as the cast or the squared magnitude of this value."
        if holomorphic:
            fix = "For a real loss, drop holomorphic."
        elif jnp.issubdtype(dtype, jnp.complexfloating):
            fix += " For a holomorphic function, pass holomorphic=True."
    elif isinstance(loss, tuple):
        fix = "To return further values beside the loss, pass has_aux=True."
    else:
        fix = "Reduce it with jnp.sum or seq.mean, or use fd.vjp or fd.jacrev for many outputs."
    raise TypeError(
        f"A gradient needs a {'complex' if holomorphic else 'real'} scalar loss, but "
        f"{function_name(fun)} returned {describe(loss)}. {fix}"
    )
