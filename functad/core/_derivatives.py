"""Derivatives of flat functions and of jaxprs, in which `None` stands for "no derivative here"."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from functad.core._holes import fill, only

Flat = Callable[[list[Any]], Sequence[Any]]
"""A function from a list of arrays to a list of arrays, such as `partial(rebind, eqn)`."""


def pull_back(
    fun: Flat, primals: Sequence[Any], wanted: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """The gradient of `fun` for each of the `wanted` primals, and `None` for the others.

    A result whose cotangent is `None` is left out, which is not the same as multiplying it by zero:
    its slope may be infinite.
    """
    given = [cotangent is not None for cotangent in cotangents]

    def chosen_results(chosen: list[Any]) -> list[Any]:
        return only(fun(fill(chosen, primals)), given)

    _, pullback = jax.vjp(chosen_results, only(primals, wanted))
    return pullback(list(cotangents))[0]
