"""Jacobians and Hessians.

The function is linearized once. Then, for each leaf of the output (`jacrev`) or of the input
(`jacfwd`), the linear program is run on each unit vector of that leaf, a chunk at a time (see
`_chunks.py`). The other leaves are left out, so their slopes are never multiplied by zero. Each
unit vector is made from its number, so no identity matrix is built.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import Traced, equations, loop_p, trace, wraps
from functad.transforms._chunks import check_chunk_size, in_chunks
from functad.transforms._linear import SomeArrays, linearize, push
from functad.transforms._partition import Argnums, Extras, Partition, check_holomorphic, is_complex
from functad.transforms._reverse_only import complaint
from functad.transforms._tangents import Aval, FlatCall, Frame, flat_call
from functad.tree import PyTree, Selector, describe

P = ParamSpec("P")
Pass = Callable[[SomeArrays], list[jax.Array]]
Blocks = list[list[jax.Array]]

_LOOPS = ("scan", "while", loop_p.name)


def jacrev(
    f: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, PyTree]:
    """Make a function that returns the Jacobian of `f`, row by row, from one forward pass.

    The layout is JAX's: the output's struct, with the argument's struct at each float leaf, and
    blocks of shape `output leaf + argument leaf`. Integers and static leaves get `None`.

    Args:
        f: Returns a struct with real leaves, or `(struct, aux)` with `has_aux`.
        argnums: The argument to differentiate, or a tuple of them.
        has_aux: Return `(jacobian, aux)`.
        holomorphic: A promise that `f` is holomorphic. Its inputs and outputs must be complex.
        allow_int: Give integers blocks of zeros in place of `None`.
        wrt: Selects the parts to differentiate; the rest gets `None`.
        frozen: Selects parts not to differentiate.
        chunk_size: The most rows to compute at once. `None` picks a size that bounds memory.

    >>> fd.jacrev(lambda p: {"y": p["x"] ** 2})({"x": jnp.array([1.0, 2.0])})["y"]["x"].tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    check_chunk_size(chunk_size)
    options = {"has_aux": has_aux, "wrt": wrt, "frozen": frozen, "allow_int": allow_int}

    @wraps(f)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        part = Partition(f, args, argnums, kwargs, **options)
        primals = [jnp.asarray(x) for x in part.primals]
        _, linear, residuals, (outputs, extras) = linearize(flat_call(part), primals)
        output_names = functools.partial(outputs.names, "result")
        if holomorphic:
            check_holomorphic(primals, part.names)
            check_holomorphic(linear.out_avals, output_names)
        else:
            _refuse_complex(linear.out_avals, output_names, "jacrev", "jacfwd")
        pull = functools.partial(linear.pull, residuals)
        rows = _blocks(pull, linear.out_avals, chunk_size, axis=0)
        return _assemble(part, outputs, linear.out_avals, rows, extras)

    return wrapped


def jacfwd(
    f: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, PyTree]:
    """As `jacrev`, but column by column: the faster way for more outputs than inputs.

    >>> fd.jacfwd(lambda w: w * jnp.arange(3.0))(2.0).tolist()
    [0.0, 1.0, 2.0]
    """
    check_chunk_size(chunk_size)
    options = {"has_aux": has_aux, "wrt": wrt, "frozen": frozen, "allow_int": allow_int}

    @wraps(f)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        part = Partition(f, args, argnums, kwargs, **options)
        primals = [jnp.asarray(x) for x in part.primals]
        if holomorphic:
            check_holomorphic(primals, part.names)
        else:
            _refuse_complex(primals, part.names, "jacfwd", "jacrev")
        forward, values, (outputs, extras) = forward_pass(flat_call(part), primals)
        out_avals = [jax.typeof(x) for x in values]
        if holomorphic:
            check_holomorphic(out_avals, functools.partial(outputs.names, "result"))
        columns = _blocks(forward, [jax.typeof(x) for x in primals], chunk_size, axis=-1)
        rows = [[column[i] for column in columns] for i in range(len(values))]
        return _assemble(part, outputs, out_avals, rows, extras)

    return wrapped


def hessian(
    f: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    chunk_size: int | None = None,
) -> Callable[P, PyTree]:
    """Make a function that returns the Hessian of `f`: `jacfwd` of `jacrev`, with their options.

    >>> float(fd.hessian(lambda p: p["x"] ** 2 * p["y"])({"x": 3.0, "y": 1.0})["x"]["y"])
    6.0
    """
    options: dict[str, Any] = {"wrt": wrt, "frozen": frozen, "chunk_size": chunk_size}
    first = jacrev(f, argnums, has_aux, holomorphic, allow_int, **options)
    return jacfwd(first, argnums, has_aux, holomorphic, allow_int, **options)


def _assemble(
    part: Partition, outputs: Frame, out_avals: Sequence[Aval], rows: Blocks, extras: Extras
) -> PyTree:
    """The Jacobian as structs, and `aux` if there is one. `rows[i][j]` is output i by primal j."""
    pairs = zip(rows, out_avals, strict=True)
    jacobian = outputs.gradient([part.gradient(blocks, aval.shape) for blocks, aval in pairs])
    aux = part.finish(extras)
    return (jacobian, aux) if part.has_aux else jacobian


def _blocks(run: Pass, avals: Sequence[Aval], chunk_size: int | None, axis: int) -> Blocks:
    """For each leaf, the results of `run` on its unit vectors, with the leaf's axes at `axis`."""

    def for_leaf(index: int, aval: Aval) -> list[jax.Array]:
        size = math.prod(aval.shape)

        def on_unit_vector(i: ArrayLike) -> list[jax.Array]:
            is_one = (jnp.arange(size, dtype=jnp.int32) == i).reshape(aval.shape)
            # These zeros have the leaf's whole type, with its sharding and weakness.
            zeros = ad.zeros_like_aval(aval)
            unit = zeros + jnp.where(is_one, 1.0, 0.0)
            return run([unit if j == index else None for j in range(len(avals))])

        if not aval.shape:
            return on_unit_vector(0)
        stacks = in_chunks(on_unit_vector, size, chunk_size, axis=axis)
        if axis == 0:
            return [x.reshape(aval.shape + x.shape[1:]) for x in stacks]
        return [x.reshape(x.shape[:-1] + aval.shape) for x in stacks]

    return [for_leaf(index, aval) for index, aval in enumerate(avals)]


def forward_pass(
    call: FlatCall, primals: list[jax.Array]
) -> tuple[Pass, list[jax.Array], tuple[Frame, Extras]]:
    """A function from tangents or `None`s to the outputs' tangents, and the results of `call`."""
    try:
        traced = trace(call, *primals)
    except Exception:  # It needs the values, as when it branches on them. A real fault recurs.
        traced = None
    else:
        call = functools.partial(_replay, traced)

    def push_again(tangents: SomeArrays) -> list[jax.Array]:
        return push(call, primals, tangents)[1]

    # Linearizing a loop stores every step, and forward mode is chosen to avoid just that.
    if not (traced and any(eqn.primitive.name in _LOOPS for eqn in equations(traced.jaxpr))):
        try:
            values, linear, residuals, extra = linearize(call, primals)
        except (ValueError, NotImplementedError):
            pass  # Some operations have forward mode only. A fault of the function's recurs below.
        else:
            refusal = complaint(linear.jaxpr.jaxpr, lambda: call(*primals)[0])
            return functools.partial(linear.push, residuals, refusal=refusal), values, extra
    values, extra = call(*primals)
    return push_again, values, extra


def _replay(traced: Traced, *primals: jax.Array) -> PyTree:
    """Run the traced program in place of the function, whose Python then runs only once."""
    return traced.out.unflatten(traced(*traced.closure, *primals))


def _refuse_complex(
    values: Sequence[jax.Array | Aval], names: Callable[[], list[str]], mode: str, other: str
) -> None:
    for i, x in enumerate(values):
        if is_complex(x):
            raise TypeError(
                f"{names()[i]} is {describe(x)}, but {mode} needs it to be real. Split it into its "
                f"real and imaginary parts, use fd.{other} if the other side is real, or pass "
                "holomorphic=True."
            )
