"""The gradient of a scalar function of structs.

`fd.grad` and `fd.value_and_grad` themselves are in `sparse/_grad.py`, which adds `sparse=`. It does
so with its own `Method`: the step that differentiates a function of a flat list of arrays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from functad.core import wraps
from functad.transforms._loss import check_scalar
from functad.transforms._mesh import with_auto_axes
from functad.transforms._partition import Argnums, Extras, Partition, check_holomorphic
from functad.tree import PyTree, Selector

Loss = Callable[[list[jax.Array]], tuple[Any, Extras]]
"""From the differentiated leaves to the value, and to what is not differentiated."""

Method = Callable[[Loss, Partition], tuple[tuple[jax.Array, Any], list[Any]]]
"""Finds the result of the loss, and one gradient for each differentiated leaf."""


def dense_gradient(loss: Loss, part: Partition) -> tuple[tuple[jax.Array, Extras], list[jax.Array]]:
    """The `Method` that gives each leaf an array of its own shape."""
    return jax.value_and_grad(loss, has_aux=True)(part.primals)


def differentiate(
    f: Callable[..., PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None,
    frozen: Selector | None,
    method: Method = dense_gradient,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`value_and_grad` over structs, with `method` doing the work on flat leaves."""
    options = {"has_aux": has_aux, "wrt": wrt, "frozen": frozen, "allow_int": allow_int}

    @with_auto_axes
    @wraps(f)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        part = Partition(f, args, argnums, kwargs, **options)

        def loss(primals: list[jax.Array]) -> tuple[ArrayLike, Extras]:
            value, extras = part.call(primals)
            return check_scalar(f, value, holomorphic), extras

        def real_part(primals: list[jax.Array]) -> tuple[ArrayLike, Any]:
            # In JAX's convention, the gradient of the real part is the complex derivative.
            value, extras = loss(primals)
            return jnp.real(value), (value, extras)

        if holomorphic:
            check_holomorphic(part.primals, part.names)
            (_, (value, extras)), cotangents = method(real_part, part)
        else:
            (value, extras), cotangents = method(loss, part)
        aux = part.finish(extras)
        return (value, aux) if has_aux else value, part.gradient(cotangents)

    return wrapped
