"""The gradient of a scalar function of structs.

`fd.grad` and `fd.value_and_grad` themselves are in `sparse/_grad.py`, which adds `sparse=`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from functad.transforms._loss import check_scalar, split_aux
from functad.transforms._mesh import with_auto_axes
from functad.transforms._partition import Argnums, Partition
from functad.tree import Selector, unwrap

Loss = Callable[[list[Any]], tuple[Any, Any]]
"""From the differentiated leaves to `(value, aux)`."""

Method = Callable[[Loss, Partition], tuple[tuple[Any, Any], list[Any]]]
"""Finds `(value, aux)` and one gradient for each differentiated leaf."""


def dense_gradient(loss: Loss, part: Partition) -> tuple[tuple[Any, Any], list[Any]]:
    return jax.value_and_grad(loss, has_aux=True)(part.primals)


def differentiate(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None,
    frozen: Selector | None,
    method: Method = dense_gradient,
) -> Callable[..., tuple[Any, Any]]:
    """`value_and_grad` over structs, with `method` doing the work on flat leaves."""

    @with_auto_axes
    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        part = Partition(f, args, argnums, wrt=wrt, frozen=frozen)

        def loss(primals: list[Any]) -> tuple[Any, Any]:
            value, aux = split_aux(f, f(*part.arguments(primals), **kwargs), has_aux)
            return check_scalar(f, value), aux

        (value, aux), cotangents = method(loss, part)
        return (value, unwrap(aux)) if has_aux else value, part.gradient(cotangents)

    return wrapped
