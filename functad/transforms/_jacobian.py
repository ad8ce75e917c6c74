"""Jacobians and Hessians: one sweep a leaf, with the other leaves left out.

A sweep makes each row of the identity matrix from its number, so the matrix is never built.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from functad.core import Traced, equations, trace
from functad.transforms._linear import linearize, push
from functad.transforms._partition import Argnums, Partition
from functad.transforms._sweep import check_chunk_size, sweep
from functad.transforms._tangents import flat_call
from functad.tree import Selector, describe, unwrap

P = ParamSpec("P")
Pass = Callable[[list[Any]], list[Any]]


def jacrev(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Make a function that returns the Jacobian of `f`, row by row, from one forward pass.

    The layout is JAX's: the output's struct, with the argument's struct at each float leaf, and
    blocks of shape `output leaf + argument leaf`. Integers and static leaves get `None`.

    Args:
        f: Returns a struct with real leaves, or `(struct, aux)` with `has_aux`.
        argnums: The argument to differentiate, or a tuple of them.
        has_aux: Return `(jacobian, aux)`.
        wrt: Selects the parts to differentiate; the rest gets `None`.
        frozen: Selects parts not to differentiate.
        chunk_size: The most rows to compute at once. `None` picks a size that bounds memory.

    >>> fd.jacrev(lambda p: {"y": p["x"] ** 2})({"x": jnp.array([1.0, 2.0])})["y"]["x"].tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    check_chunk_size(chunk_size)

    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        part = Partition(f, args, argnums, wrt=wrt, frozen=frozen)
        primals = [jnp.asarray(x) for x in part.primals]
        _, linear, residuals, (outputs, aux) = linearize(flat_call(part, kwargs, has_aux), primals)
        _refuse_complex(linear.out_avals, lambda: outputs.names("result"), "jacrev", "jacfwd")
        rows = _blocks(functools.partial(linear.pull, residuals), linear.out_avals, chunk_size, 0)
        jacobian = outputs.gradient([part.gradient(blocks) for blocks in rows])
        return (jacobian, unwrap(aux)) if has_aux else jacobian

    return wrapped


def jacfwd(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """As `jacrev`, but column by column: the faster way for more outputs than inputs.

    >>> fd.jacfwd(lambda w: w * jnp.arange(3.0))(2.0).tolist()
    [0.0, 1.0, 2.0]
    """
    check_chunk_size(chunk_size)

    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        part = Partition(f, args, argnums, wrt=wrt, frozen=frozen)
        primals = [jnp.asarray(x) for x in part.primals]
        avals = [jax.typeof(x) for x in primals]
        _refuse_complex(avals, part.names, "jacfwd", "jacrev")
        forward, (outputs, aux) = _forward_pass(flat_call(part, kwargs, has_aux), primals)
        columns = _blocks(forward, avals, chunk_size, -1)
        jacobian = outputs.gradient([part.gradient(row) for row in zip(*columns, strict=True)])
        return (jacobian, unwrap(aux)) if has_aux else jacobian

    return wrapped


def hessian(
    f: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Make a function that returns the Hessian of `f`: `jacfwd` of `jacrev`, with their options.

    >>> float(fd.hessian(lambda p: p["x"] ** 2 * p["y"])({"x": 3.0, "y": 1.0})["x"]["y"])
    6.0
    """
    options: dict[str, Any] = {"wrt": wrt, "frozen": frozen, "chunk_size": chunk_size}
    return jacfwd(jacrev(f, argnums, has_aux, **options), argnums, has_aux, **options)


def _blocks(run: Pass, avals: Sequence[Any], chunk_size: int | None, axis: int) -> list[list[Any]]:
    """For each leaf, the results of `run` on its unit vectors, with the leaf's axes at `axis`."""

    def leaf(k: int, aval: Any) -> list[Any]:
        size = math.prod(aval.shape)

        def row(i: Any) -> list[Any]:
            hit = (jnp.arange(size, dtype=jnp.int32) == i).reshape(aval.shape)
            unit = ad.zeros_like_aval(aval) + hit.astype(
                aval.dtype
            )  # Typed as the leaf is sharded.
            return run([unit if j == k else None for j in range(len(avals))])

        if not aval.shape:
            return row(0)
        shape = lambda x: aval.shape + x.shape[1:] if axis == 0 else x.shape[:-1] + aval.shape
        return [x.reshape(shape(x)) for x in sweep(row, size, chunk_size, axis=axis)]

    return [leaf(k, aval) for k, aval in enumerate(avals)]


def _forward_pass(call: Callable[..., Any], primals: list[Any]) -> tuple[Pass, Any]:
    """A function from tangents or `None`s to the outputs' tangents, and `call`'s aux."""
    try:
        traced = trace(call, *primals)
    except Exception:  # It needs the values, as when it branches on them. A real fault recurs.
        traced = None
    else:
        call = functools.partial(_replay, traced)
    if traced and any(eqn.primitive.name in ("scan", "while") for eqn in equations(traced.jaxpr)):
        # Linearizing a loop stores every step. Forward mode is chosen to avoid just that.
        return lambda tangents: push(call, primals, tangents)[1], call(*primals)[1]
    _, linear, residuals, extra = linearize(call, primals)
    return functools.partial(linear.push, residuals), extra


def _replay(traced: Traced, *primals: Any) -> Any:
    return traced.out.unflatten(traced(*traced.closure, *primals))


def _refuse_complex(
    avals: Sequence[Any], names: Callable[[], list[str]], mode: str, other: str
) -> None:
    for i, aval in enumerate(avals):
        if jnp.issubdtype(aval.dtype, jnp.complexfloating):
            raise TypeError(
                f"{names()[i]} is {describe(aval)}, but {mode} needs it to be real. Split it into "
                f"its real and imaginary parts, or use fd.{other} if the other side is real."
            )
