"""The sparse derivative of a function from a list of arrays to a vector.

Columns that share no row can be computed by one `jvp`, on the sum of their unit vectors, and rows
that share no column by one pullback (Curtis, Powell and Reid, 1974). Such a group is a *colour*.
Each entry of the matrix is then read from the result for its colour.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO
from jax.extend import core
from jax.extend.core import primitives

from functad.core import (
    Traced,
    compat,
    default_platform,
    equations,
    is_custom,
    source_line,
    trace,
    warn,
    without_dead_code,
)
from functad.jacobians._colours import (
    Colouring,
    by_columns,
    by_rows,
    by_symmetry,
    coordinates,
    fewest_possible,
)
from functad.jacobians._detect import find_pattern
from functad.jacobians._facts import Pattern, dimensions
from functad.transforms import fits_one_chunk, forward_pass, in_chunks, linearize
from functad.tree import ravel, static_field

Function = Callable[[list[Array]], Array]

_MANY_COLOURS = 64  # From here on, a traced index is worth a warning.
_FEW_COLOURS = 16
_MOST_UNROLLED = 2000  # Equations, in the sweeps of all colours.
_MOST_CONSTANTS = 2**20  # Larger seeds would make the program slow to compile.


class Plan(NamedTuple):
    """All that is worked out while tracing."""

    pattern: Pattern
    colouring: Colouring


class _Indices:
    """A pattern's indices. They leave the compiled program as a static value, so none is copied."""

    __slots__ = ("_on_device", "_on_host", "structure")

    def __init__(self, pattern: Pattern) -> None:
        self._on_host = np.stack(coordinates(pattern), axis=1)
        self._on_device: Array | None = None
        parts = jnp.zeros(0), jnp.zeros((0, 2), jnp.int32)
        blank = BCOO(parts, shape=dimensions(pattern), indices_sorted=True, unique_indices=True)
        self.structure = jax.tree.structure(blank)  # To skip the constructor's checks at each call.

    def on_device(self) -> Array:
        if self._on_device is None or self._on_device.is_deleted():  # A matrix was donated.
            with jax.ensure_compile_time_eval():
                self._on_device = jnp.array(self._on_host)
        return self._on_device


@dataclasses.dataclass(frozen=True)
class Entries:
    data: Array
    indices: _Indices = static_field()

    def matrix(self) -> BCOO:
        return self.indices.structure.unflatten([self.data, self.indices.on_device()])


def jacobian_entries(fun: Function, primals: list[Array]) -> Entries:
    return _assemble(fun, primals, make_plan(fun, primals))


def hessian_entries(fun: Function, primals: list[Array]) -> Entries:
    def gradient(primals: list[Array]) -> Array:
        return ravel(jax.grad(fun)(primals))[0]

    symmetric = not _has_users_rule(trace(fun, primals).jaxpr)
    return _assemble(gradient, primals, make_plan(gradient, primals, symmetric))


def _has_users_rule(jaxpr: core.ClosedJaxpr) -> bool:
    """Such a rule need not be its function's true derivative, so the Hessian may be asymmetric."""
    own = os.path.dirname(jax.__file__) + os.sep
    calls = (compat.closed(e.params["call_jaxpr"]) for e in equations(jaxpr) if is_custom(e))
    return any(not (call.jaxpr.debug_info.func_filename or "").startswith(own) for call in calls)


def make_plan(fun: Function, primals: list[Array], symmetric: bool = False) -> Plan:
    """The pattern, and its colouring in whichever mode needs fewer sweeps and can run."""
    forward = trace(lambda xs, ts: jax.jvp(fun, (xs,), (ts,))[1], primals, primals)
    needed = without_dead_code(forward.jaxpr)
    if any(eqn.primitive is primitives.custom_lin_p for eqn in equations(needed)):
        # A `custom_vjp` has only a reverse rule, so the pattern too must be read from that.
        transposed, spread_by = _pattern(_reverse_program(fun, primals), primals, 1)
        pattern = transposed.T.tocsr()
        colouring = by_rows(pattern)
    else:
        pattern, spread_by = _pattern(forward, primals, len(primals))
        if symmetric:
            pattern = pattern + pattern.T
            pattern.sort_indices()
            colouring = by_symmetry(pattern)
        else:
            colouring = _cheaper_colouring(pattern, functools.partial(_has_reverse, fun, primals))
    rows, columns = dimensions(pattern)
    if spread_by and (colouring.size > _MANY_COLOURS or 4 * pattern.nnz > rows * columns):
        warn(
            f"The index of {spread_by.primitive.name} at {source_line(spread_by)} is traced, so "
            f"the pattern must hold for every value of it. It has {pattern.nnz:,} of the {rows:,} "
            f"x {columns:,} entries, and takes {colouring.size:,} sweeps. If the indices (or the "
            "lengths of a Ragged) are fixed, compute them beforehand, and close over them. Those "
            "of a sort or an argmax change with the values, so there the pattern cannot be sparser."
        )
    return Plan(pattern, colouring)


def _pattern(
    linear: Traced, primals: list[Array], seeds: int
) -> tuple[Pattern, core.JaxprEqn | None]:
    """The pattern of `linear(primals, seeds)`, whose closure is known unless it is traced."""
    inputs = [*linear.closure, *[None] * len(primals)]
    return find_pattern(without_dead_code(linear.jaxpr), inputs, seeds)


def _reverse_program(fun: Function, primals: list[Array]) -> Traced:
    def pull_back(primals: list[Array], cotangent: Array) -> Array:
        return ravel(jax.vjp(fun, primals)[1](cotangent))[0]

    return trace(pull_back, primals, jax.eval_shape(fun, primals))


def _has_reverse(fun: Function, primals: list[Array]) -> bool:
    try:
        _reverse_program(fun, primals)
    except (ValueError, NotImplementedError):  # As for `lax.while_loop`.
        return False
    return True


def _cheaper_colouring(pattern: Pattern, has_reverse: Callable[[], bool]) -> Colouring:
    """Forward mode wins a tie, since it keeps nothing. A side that cannot win is not coloured."""
    least_forward, least_reverse = fewest_possible(pattern)
    if least_reverse < least_forward and has_reverse():
        reverse = by_rows(pattern)
        if reverse.size < least_forward:
            return reverse
        return min(by_columns(pattern), reverse, key=lambda colouring: colouring.size)
    forward = by_columns(pattern)
    if forward.size <= least_reverse or _is_symmetric(pattern):
        return forward
    reverse = by_rows(pattern)
    return reverse if reverse.size < forward.size and has_reverse() else forward


def _is_symmetric(pattern: Pattern) -> bool:
    return dimensions(pattern)[0] == dimensions(pattern)[1] and (pattern != pattern.T).nnz == 0


def _assemble(fun: Function, primals: list[Array], plan: Plan) -> Entries:
    pattern, colouring = plan

    def call(*primals: Array) -> tuple[list[Array], None]:
        return [fun(list(primals))], None

    if colouring.reverse:
        (result,), linear, residuals, _ = linearize(call, primals)
        run = functools.partial(linear.pull, residuals)
        seeded = [result]
    else:
        run, (result,), _ = forward_pass(call, primals)  # type: ignore
        seeded = primals
    colours = np.split(colouring.colours, np.cumsum([x.size for x in seeded])[:-1])
    dtype = ravel([primals, result])[0].dtype

    def along(seeds: list[Array]) -> Array:
        pairs = zip(seeds, seeded, strict=True)
        return ravel(run([_typed(seed, like) for seed, like in pairs]))[0].astype(dtype)

    def for_colour(colour: Array) -> list[Array]:
        return [along([jnp.asarray(own) == colour for own in colours])]

    count = colouring.size
    if not pattern.nnz:
        data = jnp.zeros(0, dtype)
    elif count * colouring.colours.size <= _MOST_CONSTANTS and fits_one_chunk(for_colour, count):
        # With constant seeds, the compiler works out the linear parts of the function beforehand.
        pairs = zip(colours, seeded, strict=True)
        seeds = [(own == np.arange(count)[:, None]).astype(x.dtype) for own, x in pairs]
        if _worth_unrolling(trace(for_colour, jnp.int32(0)).jaxpr, count):
            data = _entries_of_each([along([*row]) for row in zip(*seeds, strict=True)], colouring)
        else:
            data = _entries(jax.vmap(along)(seeds), colouring)
    else:
        data = _entries(in_chunks(for_colour, count, None)[0], colouring)
    return Entries(data, _Indices(pattern))


def _worth_unrolling(sweep: core.ClosedJaxpr, count: int) -> bool:
    """On a CPU, a few short sweeps run faster apart than under `vmap`, and compile quickly."""
    names = [eqn.primitive.name for eqn in equations(sweep)]
    if default_platform() != "cpu" or sweep.effects or {"scan", "while"} & set(names):
        return False
    return count <= _FEW_COLOURS and count * len(names) <= _MOST_UNROLLED


def _entries_of_each(results: list[Array], colouring: Colouring) -> Array:
    """A conditional stops XLA from fusing the sweeps into the gather, which has no vector code."""
    read = functools.partial(_entries, colouring=colouring)
    either = jax.lax.optimization_barrier(jnp.ones((), bool))
    return jax.lax.cond(either, read, read, jnp.stack(results))


def _typed(seed: Array, like: Array) -> Array:
    """With the shape, dtype and sharding of `like`."""
    return jnp.zeros_like(like) + seed.reshape(like.shape).astype(like.dtype)


def _entries(compressed: Array, colouring: Colouring) -> Array:
    """Each entry of the pattern, from the results of all the colours."""
    index: tuple[np.ndarray, ...] = (colouring.sweeps, colouring.places)
    if compressed.size < 2**31:  # One index an entry is faster to read than two.
        index = (colouring.sweeps * np.int32(compressed.shape[1]) + colouring.places,)
        compressed = compressed.ravel()
    return compressed.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
