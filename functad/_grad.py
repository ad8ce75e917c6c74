"""`grad` and `value_and_grad`: above `transforms` and `sparse`, since they need both."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax

from functad._sparse_loop import loop_rule
from functad.sparse._control import RULES
from functad.sparse._gradient import sparse_value_and_grad
from functad.transforms._loss import check_scalar, split_aux
from functad.transforms._mesh import with_auto_axes
from functad.transforms._partition import Argnums, Partition
from functad.tree._flatten import unwrap
from functad.tree._select import Selector

P = ParamSpec("P")

_RULES = {**RULES, "custom_vjp_call": loop_rule}


def value_and_grad(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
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
    return differentiate(f, argnums, has_aux, wrt=wrt, frozen=frozen, sparse=sparse)


def differentiate(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None,
    frozen: Selector | None,
    sparse: bool | Selector,
    merged: bool = True,
) -> Callable[P, tuple[Any, Any]]:
    """`value_and_grad`. Unless `merged`, a table gets `Repeats` in place of `Rows`."""

    @with_auto_axes
    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        part = Partition(f, args, argnums, wrt=wrt, frozen=frozen)

        def loss(primals: list[Any]) -> tuple[Any, Any]:
            value, aux = split_aux(f, f(*part.arguments(primals), **kwargs), has_aux)  # type: ignore
            return check_scalar(f, value), aux

        if sparse is False or sparse is None:
            (value, aux), cotangents = jax.value_and_grad(loss, has_aux=True)(part.primals)
        else:
            (value, aux), cotangents = sparse_value_and_grad(loss, part, sparse, _RULES, merged)
        return (value, unwrap(aux)) if has_aux else value, part.gradient(cotangents)

    return wrapped


def grad(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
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
        wrt: Selects the parts to differentiate; the rest gets `None`. With a tuple of `argnums`,
            a selector receives the tuple of those arguments.
        frozen: Selects parts not to differentiate.
        sparse: Selects tables whose gradient is `Rows`, which holds only the rows that `f` looks
            up; any other use of such a table is an error. `True` gives `Rows` for every array that
            is only indexed along axis 0. Either way `f` is traced, as under `jit`.

    >>> fd.grad(lambda p: p["n"] * p["w"] ** 2)({"w": 3.0, "n": 2})
    {'w': Array(12., dtype=float32, weak_type=True), 'n': None}
    """
    both = value_and_grad(f, argnums, has_aux, wrt=wrt, frozen=frozen, sparse=sparse)

    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped
