"""`tiled`: check the call, sweep over the tiles, and join the results to JAX's derivatives."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from functad.core import equations, evaluate, fill, function_name, jvp_jaxpr, only, scatter
from functad.tiling import _volumes
from functad.tiling._derivative import Job, Runner, refuse_tracing, sweep_p, typed
from functad.tiling._invocation import Invocation
from functad.tiling._options import Options
from functad.tiling._plan import plan
from functad.tiling._stream import Plan
from functad.tiling._sweeps import Jvp, Sweep, Vjp, values_of
from functad.tiling.cutting import nonlinear_rules
from functad.tree import PyTree, describe, is_inexact, is_tracer


def tiled(
    f: Callable[..., Any],
    *,
    halo: int | Sequence[int] | None = None,
    tile: Sequence[int] | None = None,
    memory: int | str | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    out: PyTree = None,
    progress: bool = False,
    align: int | Sequence[int] | None = None,
) -> Callable[..., Any]:
    """Run `f(params, *volumes)` tile by tile, on volumes that stay on the host or on disk.

    `f` gives a value, or a struct of them, for each cell. A volume is anything with `shape`,
    `dtype` and slicing, grid axes first. Values and gradients are those of the whole volume, and
    a volume's gradient is a NumPy array. Call the result outside `jit` and `vmap`.

    Args:
        f: A local function: each cell of the result depends only on cells nearby.
        halo: How far that is, for all axes or for each. It is worked out from the program. Give
            it for a warp, whose indices are then checked against it, and for a callback.
        tile: The shape of a tile, without its halo. It is rounded up to the alignment.
        memory: Bytes, or a string such as "2GB", from which to pick the tile. The default is
            500 MB. It covers all but the volumes, their gradients and the results themselves.
        reduce: Return the sum or the mean of each leaf over all cells and channels, added up in
            float64, in place of host volumes.
        out: Where to write the result: an array, or a struct of them shaped as the result.
        progress: Count the tiles on standard error.
        align: The product of the strides inside a callback, for all axes or for each. Those of
            JAX's own operations are worked out.

    >>> @fd.stencil(radius=(1,), boundary="edge")
    ... def slope(scale, x):
    ...     return scale * (x[2] - x[0])
    >>> total = fd.tiled(slope, tile=(10,), reduce="sum")
    >>> fd.grad(total)(0.5, np.arange(100.0)).item()
    198.0
    """
    if not callable(f):
        raise TypeError(f"tiled takes a function f(params, *volumes), but got {describe(f)}.")
    options = Options.of(halo, align, tile, memory, reduce)
    if reduce and out is not None:
        raise ValueError("With reduce there is no volume to write to out. Leave out one of them.")

    @functools.wraps(f, updated=())
    def wrapped(params: PyTree = None, *volumes: PyTree) -> PyTree:
        if is_tracer(jnp.zeros(())):
            refuse_tracing(function_name(f), "is being called under jit, scan or checkpoint")
        call = Invocation(f, params, volumes)
        results = _results(call, options, out, progress)
        if reduce == "mean":
            results = list(map(_mean, results, call.jaxpr.out_avals))
        return call.whole.out.unflatten(results)

    return wrapped


def _results(call: Invocation, options: Options, out: PyTree, progress: bool) -> list[Any]:
    """Compute the results now. Those that have a derivative come back as tracers."""
    leaves = [*call.shared, *call.volumes]
    inputs = _concrete(call, leaves)
    wanted = tuple(is_tracer(x) and is_inexact(x) for x in leaves)
    values = values_of(call.jaxpr, len(call.shared), options.reduce)
    moved = jvp_jaxpr(call.jaxpr, wanted).moved if any(wanted) else (False,) * len(values.results)
    linear = not any(moved) or not nonlinear_rules(equations(call.jaxpr))
    # The gradient of a single real sum is fixed up to a factor, so one sweep can find both.
    real = [x.dtype.kind != "c" for x in compress(call.jaxpr.out_avals, moved)]  # type: ignore
    at_once = options.reduce and real == [True] and linear and not any(wanted[len(call.shared) :])
    first = Vjp(values, wanted, moved, with_values=at_once) if any(moved) else values
    if any(moved) and not _has_reverse_mode(call, first):
        first, at_once = Jvp(values, wanted, moved), False
    usual = plan(call, options, first, wanted if any(moved) else (False,) * len(wanted), inputs)

    def plan_for(sweep: Sweep) -> Plan:
        if sweep.order <= first.order:
            return usual
        return plan(call, options, sweep, tuple(map(is_inexact, call.jaxpr.in_avals)), inputs)

    runner = Runner(call.name, plan_for, progress, len(inputs), linear, any(moved) and not at_once)
    held = only(inputs, [not flag for flag in wanted])
    gradient = None
    if at_once:
        seed = np.ones((), first.inputs[-1].type.dtype)
        found = runner(first, [*inputs, seed])
        alone = Vjp(values, wanted, moved)
        known = list(map(typed, found, alone.results))
        gradient = Job(runner, alone, [*held, seed], (True,) * len(known), known)
        found = found[len(known) :]
    else:
        found = runner(values, inputs, _writers(call, out, inputs[len(call.shared) :]))
    results = [
        x if x.dtype == np.int64 and options.reduce else typed(x, port)
        for x, port in zip(found, values.results, strict=True)
    ]
    results = [x[()] if isinstance(x, np.ndarray) and options.reduce else x for x in results]
    if not any(moved):
        return results

    # `out` may be no array, or have another dtype. It may also be written again while the loss's
    # backward pass still needs these values, so they are copied.
    known = list(compress(results, moved))
    if out is not None:
        ports = compress(values.results, moved)
        known = [
            np.array(np.asarray(x), port.type.dtype) for x, port in zip(known, ports, strict=True)
        ]
    job = Job(runner, values, held, moved, known, gradient)
    return fill(scatter(sweep_p.bind(*compress(leaves, wanted), job=job), moved), results)


def _has_reverse_mode(call: Invocation, sweep: Sweep) -> bool:
    """Whether it can be traced. Through `lax.while_loop`, JAX has only forward mode."""
    if not any(eqn.primitive.name == "while" for eqn in equations(call.jaxpr)):
        return True
    try:
        on_whole = sweep.on_tile(functools.partial(evaluate, call.jaxpr), ())  # type: ignore
        jax.eval_shape(on_whole, [port.type for port in sweep.inputs])
    except ValueError:
        return False
    return True


def _concrete(call: Invocation, leaves: Sequence[Any]) -> list[Any]:
    """The values behind the tracers of a derivative. Those of `vmap` stand for no one value."""
    values = [x.to_concrete_value() if is_tracer(x) else x for x in leaves]
    if any(x is None for x in values):
        refuse_tracing(call.name, "is being called under vmap")
    count = len(call.shared)
    # `array` copies, so a pullback is safe from later writes to NumPy parameters.
    return [x if isinstance(x, jax.Array) else jnp.array(x) for x in values[:count]] + values[
        count:
    ]


def _writers(call: Invocation, out: PyTree, volumes: Sequence[Any]) -> list[_volumes.Writer | None]:
    """For each leaf of the result, where the user wants it, if anywhere."""
    taken = list(zip(call.names, volumes, strict=True))
    writers: list[_volumes.Writer | None] = []
    given = call.whole.out.flatten_up_to(out, "out")
    for path, x, like in zip(call.whole.out.paths, given, call.jaxpr.out_avals, strict=True):
        if x is not None and any(x is other for other in given[: len(writers)]):
            raise ValueError(
                f"out{keystr(path)} is also where another result goes. Give each its own."
            )
        writers.append(None if x is None else _volumes.writer(x, "out" + keystr(path), like, taken))
        if x is not None:
            taken.append(("out" + keystr(path), x))
    return writers


def _mean(total: Any, like: Any) -> jax.Array:
    """A count of cells may not fit JAX's 32 bits, so it is divided on the host."""
    return jnp.asarray(total / float(like.size), float if total.dtype == np.int64 else total.dtype)
