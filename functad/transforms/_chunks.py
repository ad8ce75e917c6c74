"""Run one linear pass for many rows of a Jacobian, a chunk of rows at a time.

`in_chunks` maps the pass over one chunk with `vmap`, and loops over the chunks. So its temporary
memory is that of one chunk's intermediates. All chunks have one width, so the pass compiles once.
The last chunk overlaps its neighbour in place of padding, so each is written straight into the
result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import (
    Program,
    compat,
    default_platform,
    equations,
    evaluate,
    lift_literals,
    nbytes,
)
from functad.tree import is_tracer

# What one chunk's intermediates may take. A CPU is fastest while they stay in its cache, and an
# accelerator needs wide chunks to fill it.
_CPU_BYTES = 16 << 20
_ACCELERATOR_BYTES = 512 << 20


def check_chunk_size(chunk_size: Any) -> None:
    """Raise unless it is a positive integer or `None`."""
    if chunk_size is None:
        return
    whole = hasattr(chunk_size, "__index__") and not isinstance(chunk_size, bool)
    if not whole or chunk_size < 1:
        raise (ValueError if whole else TypeError)(
            f"chunk_size is {chunk_size!r}, but counts the rows that are computed at once. "
            "Pass an integer of at least 1, or None to have one picked that bounds memory."
        )


def in_chunks(
    row: Callable[[jax.Array], list[jax.Array]],
    count: int,
    chunk_size: int | None,
    *,
    axis: int = 0,
) -> list[jax.Array]:
    """`row(i)` for `i` in `range(count)`, each of its arrays stacked on `axis` (0 or -1)."""
    jaxpr, inputs = compat.open_constants(jax.make_jaxpr(row)(jnp.int32(0)))
    if count == 0:
        return _empty(jaxpr, 0, axis)
    if chunk_size is None and _has_symbolic_sizes(jaxpr, count):  # Its memory cannot be known.
        return _chunk(jaxpr, inputs, 0, count, axis)
    limit = _default_chunk(jaxpr, inputs) if chunk_size is None else int(chunk_size)
    if jax.export.is_symbolic_dim(count):
        return _chunks(Program(jaxpr), count, jax.core.min_dim(limit, count), axis, inputs)
    if limit >= count:
        return _chunk(jaxpr, inputs, 0, count, axis)
    if not any(map(is_tracer, inputs)):
        # Outside `jit`, a number in the program would compile the loop again for each value.
        jaxpr, numbers = lift_literals(jaxpr)
        inputs = numbers + inputs
    width = math.ceil(count / math.ceil(count / limit))  # The least that needs no more chunks.
    return _chunks(Program(jaxpr), count, width, axis, inputs)


def fits_one_chunk(row: Callable[[jax.Array], list[jax.Array]], count: int) -> bool:
    """Whether `in_chunks` would by default compute all these rows at once."""
    return count <= _default_chunk(*compat.open_constants(jax.make_jaxpr(row)(jnp.int32(0))))


def _has_symbolic_sizes(jaxpr: core.ClosedJaxpr, count: int) -> bool:
    """Whether `jax.export` is tracing with sizes that are not known yet."""
    avals = [*jaxpr.in_avals, *(v.aval for eqn in equations(jaxpr) for v in eqn.outvars)]
    sizes = [count, *(size for aval in avals for size in getattr(aval, "shape", ()))]
    return any(map(jax.export.is_symbolic_dim, sizes))


def _chunk(
    jaxpr: core.ClosedJaxpr, inputs: Sequence[jax.Array], start: ArrayLike, width: int, axis: int
) -> list[jax.Array]:
    rows = start + jnp.arange(width, dtype=jnp.int32)
    return jax.vmap(lambda i: evaluate(jaxpr, [*inputs, i]), out_axes=axis)(rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _chunks(
    program: Program, count: int, width: int, axis: int, inputs: list[jax.Array]
) -> list[jax.Array]:
    """The loop over chunks. Programs that compute the same share its compiled code."""

    def step(results: list[jax.Array], start: jax.Array) -> tuple[list[jax.Array], None]:
        pairs = zip(results, _chunk(program.source, inputs, start, width, axis), strict=True)
        return [lax.dynamic_update_slice_in_dim(x, new, start, axis) for x, new in pairs], None

    steps = jax.core.max_dim(1, (count + width - 1) // width)  # A symbolic size needs the bound.
    starts = jnp.minimum(jnp.arange(steps, dtype=jnp.int32) * width, count - width)
    return lax.scan(step, _empty(program.source, count, axis), starts)[0]


def _empty(jaxpr: core.ClosedJaxpr, count: int, axis: int) -> list[jax.Array]:
    """Zeros for the whole result. They are made from the rows' own types, which hold shardings."""

    def zero_row() -> list[jax.Array]:
        return [ad.zeros_like_aval(aval) for aval in jaxpr.out_avals]

    return jax.vmap(zero_row, axis_size=count, out_axes=axis)()


def _default_chunk(jaxpr: core.ClosedJaxpr, inputs: Sequence[jax.Array]) -> int:
    """How many rows fit the budget for intermediates."""
    budget = _CPU_BYTES if default_platform() == "cpu" else _ACCELERATOR_BYTES
    # Every chunk reads all residuals, so one much smaller than they are saves little and is slow.
    budget = max(budget, nbytes(*map(jax.typeof, inputs)))
    return max(1, budget // max(1, _peak_bytes(jaxpr, [False] * len(inputs) + [True])))


def _variables(atoms: Sequence[core.Var | core.Literal]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _peak_bytes(program: core.Jaxpr | core.ClosedJaxpr, varies: Sequence[bool]) -> int:
    """The most that the values which differ between rows take at once, ignoring fusion."""
    jaxpr = compat.closed(program).jaxpr
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
    # The live values that differ between rows. The inputs belong to the caller, and count as 0.
    sizes = {v: 0 for v, flag in zip(jaxpr.invars, varies, strict=True) if flag}
    live = peak = 0
    for i, eqn in enumerate(jaxpr.eqns):
        flags = [isinstance(v, core.Var) and v in sizes for v in eqn.invars]
        if not any(flags):
            continue
        made = {v: nbytes(v.aval) for v in eqn.outvars}
        needs = [sum(made.values())]
        for inner in core.jaxprs_in_params(eqn.params):
            # Only a `jit` has the same inputs inside as outside. Of others, assume the worst.
            inner_flags = flags if eqn.primitive.name == "jit" else [True] * len(inner.invars)
            needs.append(_peak_bytes(inner, inner_flags))
        peak = max(peak, live + max(needs))
        live += needs[0]
        sizes |= made
        for v in {*_variables(eqn.invars), *made}:
            if last_use.get(v, i) == i:
                live -= sizes.pop(v, 0)
    return peak
