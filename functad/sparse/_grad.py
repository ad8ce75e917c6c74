"""`grad` and `value_and_grad`: the gradient of `transforms`, with the option `sparse=`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from functad.core import wraps
from functad.sparse._control import RULES
from functad.sparse._gradient import sparse_value_and_grad
from functad.transforms import (
    Argnums,
    Method,
    dense_gradient,
    differentiate,
)
from functad.tree import Selector

P = ParamSpec("P")


def value_and_grad(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    sparse: bool | Selector = False,
) -> Callable[P, tuple[Any, Any]]:
    """As `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`.

    >>> value, gradient = fd.value_and_grad(lambda w: w**2)(3.0)
    >>> float(value), float(gradient)
    (9.0, 6.0)
    """
    method = gradient_method(sparse)
    return differentiate(
        f, argnums, has_aux, holomorphic, allow_int, wrt=wrt, frozen=frozen, method=method
    )


def gradient_method(sparse: bool | Selector, *, merged: bool = True) -> Method:
    """How to differentiate for this `sparse=`. Unless `merged`, a table gets `Repeats`."""
    if sparse is False or sparse is None:
        return dense_gradient
    return functools.partial(sparse_value_and_grad, sparse=sparse, rules=RULES, merged=merged)


def grad(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    sparse: bool | Selector = False,
) -> Callable[P, Any]:
    """Make a function that returns the gradient of `f`, in the types of the argument it is for.

    Float arrays and Python floats get arrays; integers, strings and enums get `None`; static
    fields are kept. Other arguments reach `f` untouched.

    Args:
        f: Returns a real scalar, or `(scalar, aux)` with `has_aux`.
        argnums: The argument to differentiate, or a tuple of them.
        has_aux: Return `(gradient, aux)`.
        holomorphic: A promise that `f` is holomorphic. Its inputs and its result must be complex.
        allow_int: Give integers zeros of JAX's dtype `float0` in place of `None`, and accept an
            argument that holds only integers.
        wrt: Selects the parts to differentiate; the rest gets `None`. With a tuple of `argnums`,
            a selector receives the tuple of those arguments.
        frozen: Selects parts not to differentiate.
        sparse: Selects tables whose gradient is `Rows`, which holds only the rows that `f` looks
            up; any other use of such a table is an error. `True` gives `Rows` for every array that
            is only indexed along axis 0. Either way `f` is traced, as under `jit`.

    >>> fd.grad(lambda p: p["n"] * p["w"] ** 2)({"w": 3.0, "n": 2})
    {'w': Array(12., dtype=float32, weak_type=True), 'n': None}
    """
    both = value_and_grad(
        f, argnums, has_aux, holomorphic, allow_int, wrt=wrt, frozen=frozen, sparse=sparse
    )

    @wraps(f)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped
