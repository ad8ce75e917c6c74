"""Run one linear pass for many rows, a chunk at a time.

Temporary memory is one chunk's intermediates. All chunks have one width, so the pass compiles
once; the last overlaps its neighbour, so each is written straight into the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from functad.core import Program, compat, evaluate, lift_literals
from functad.tree import is_tracer

# What one chunk's intermediates may take. A CPU is fastest while they stay in its cache, and an
# accelerator needs wide chunks to fill it.
_CPU_BYTES = 16 << 20
_ACCELERATOR_BYTES = 512 << 20


def check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is None:
        return
    whole = hasattr(chunk_size, "__index__") and not isinstance(chunk_size, bool)
    if not whole or chunk_size < 1:
        raise (ValueError if whole else TypeError)(
            f"chunk_size is {chunk_size!r}, but counts the rows that are computed at once. "
            "Pass an integer of at least 1, or None to have one picked that bounds memory."
        )


def sweep(
    row: Callable[[Any], list[Any]], count: int, chunk_size: int | None, *, axis: int = 0
) -> list[Any]:
    """`row(i)` for `i` in `range(count)`, each of its arrays stacked on `axis` (0 or -1)."""
    jaxpr, inputs = compat.open_constants(jax.make_jaxpr(row)(jnp.int32(0)))
    if count == 0:
        return _empty(jaxpr, 0, axis)
    limit = _default_chunk(jaxpr, inputs) if chunk_size is None else int(chunk_size)
    if limit >= count:
        return _chunk(jaxpr, inputs, 0, count, axis)
    if not any(map(is_tracer, inputs)):
        jaxpr, numbers = lift_literals(jaxpr)
        inputs = numbers + inputs
    width = math.ceil(count / math.ceil(count / limit))
    return _chunks(Program(jaxpr), count, width, axis, inputs)


def _chunk(jaxpr: Any, inputs: Sequence[Any], start: Any, width: int, axis: int) -> list[Any]:
    rows = start + jnp.arange(width, dtype=jnp.int32)
    return jax.vmap(lambda i: evaluate(jaxpr, [*inputs, i]), out_axes=axis)(rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _chunks(program: Program, count: int, width: int, axis: int, inputs: list[Any]) -> list[Any]:
    def step(results: list[Any], start: Any) -> tuple[list[Any], None]:
        pairs = zip(results, _chunk(program.jaxpr, inputs, start, width, axis), strict=True)
        return [lax.dynamic_update_slice_in_dim(x, new, start, axis) for x, new in pairs], None

    starts = jnp.minimum(jnp.arange(0, count, width, dtype=jnp.int32), count - width)
    return lax.scan(step, _empty(program.jaxpr, count, axis), starts)[0]


def _empty(jaxpr: Any, count: int, axis: int) -> list[Any]:
    # Made from the rows' own types, which carry their sharding.
    zeros = lambda: [ad.zeros_like_aval(aval) for aval in jaxpr.out_avals]
    return jax.vmap(zeros, axis_size=count, out_axes=axis)()


def _default_chunk(jaxpr: Any, inputs: Sequence[Any]) -> int:
    budget = _CPU_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_BYTES
    # Every chunk reads all residuals, so one much smaller than they are saves little and is slow.
    budget = max(budget, sum(_bytes(jax.typeof(x)) for x in inputs))
    return max(1, budget // max(1, _peak_bytes(jaxpr, [False] * len(inputs) + [True])))


def _peak_bytes(jaxpr: Any, varies: Sequence[bool]) -> int:
    """The most that the values which differ between rows take at once, ignoring fusion."""
    jaxpr = compat.closed(jaxpr).jaxpr
    variables = lambda atoms: [v for v in atoms if isinstance(v, core.Var)]
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
    sizes = {v: 0 for v, flag in zip(jaxpr.invars, varies, strict=True) if flag}
    live = peak = 0
    for i, eqn in enumerate(jaxpr.eqns):
        flags = [isinstance(v, core.Var) and v in sizes for v in eqn.invars]
        if not any(flags):
            continue
        made = {v: _bytes(v.aval) for v in eqn.outvars}
        needs = [sum(made.values())]
        for inner in core.jaxprs_in_params(eqn.params):
            inner_flags = flags if eqn.primitive.name == "jit" else [True] * len(inner.invars)
            needs.append(_peak_bytes(inner, inner_flags))
        peak, live = max(peak, live + max(needs)), live + needs[0]
        sizes |= made
        for v in {*variables(eqn.invars), *made}:
            if last_use.get(v, i) == i:
                live -= sizes.pop(v, 0)
    return peak


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
