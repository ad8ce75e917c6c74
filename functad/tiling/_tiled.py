"""`tiled`: check the call, and join the forward and backward passes by `jax.custom_vjp`."""

import functools
import numbers
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import keystr

from functad.core import fill, function_name, only
from functad.tiling import _volumes
from functad.tiling._call import Call
from functad.tiling._plan import Options, plan
from functad.tiling._program import wide
from functad.tiling._stream import Pass
from functad.tree import describe, is_inexact, is_tracer


def tiled(
    f: Callable[..., Any],
    *,
    halo: int | Sequence[int] | None = None,
    tile: Sequence[int] | None = None,
    memory: int | str | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    out: Any = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Run `f(params, *volumes)` tile by tile, on volumes that stay on the host or on disk.

    `f` gives a value, or a struct of them, for each cell. A volume is anything with `shape`,
    `dtype` and slicing, grid axes first. Values and gradients are those of the whole volume, and
    a volume's gradient is a NumPy array. Call the result outside `jit` and `vmap`.

    Args:
        f: A local function: each cell of the result depends only on cells nearby.
        halo: How far that is, for all axes or for each. It is worked out for stencils, loops,
            convolutions and elementwise operations; otherwise give it, and it is tested.
        tile: The shape of a tile, without its halo.
        memory: Bytes, or a string such as "2GB", from which to pick the tile. The default is
            500 MB. It covers all but the volumes, their gradients and the results themselves.
        reduce: Return the sum or the mean of each leaf over all cells and channels, added up in
            float64, in place of host volumes.
        out: Where to write the result: an array, or a struct of them shaped as the result.
        progress: Count the tiles on standard error.

    >>> @fd.stencil(radius=(1,), boundary="edge")
    ... def slope(scale, x):
    ...     return scale * (x[2] - x[0])
    >>> total = fd.tiled(slope, tile=(10,), reduce="sum")
    >>> fd.grad(total)(0.5, np.arange(100.0)).item()
    198.0
    """
    if not callable(f):
        raise TypeError(f"tiled takes a function f(params, *volumes), but got {describe(f)}.")
    options = _options(halo, tile, memory, reduce)
    if reduce and out is not None:
        raise ValueError("With reduce there is no volume to write to out. Leave out one of them.")

    @functools.wraps(f, updated=())
    def wrapped(params: Any = None, *volumes: Any) -> Any:
        if is_tracer(jnp.zeros(())):
            raise _traced(f, "is being called under jit, scan or checkpoint")
        call = Call(f, params, volumes)
        leaves = [*call.shared, *call.volumes]
        wanted = tuple(is_tracer(x) and is_inexact(x) for x in leaves)
        inputs = _concrete(call, leaves)
        run = Pass(
            plan(call, options, inputs, wanted),
            call.types,
            call.whole.jaxpr.out_avals,
            wanted,
            bool(reduce),
            call.name if progress else None,
        )
        outs = None if reduce else _destinations(call, out, inputs[len(call.shared) :])
        primals = only(leaves, wanted)
        results = _evaluate(f, run, inputs, primals, outs, reduce == "mean", out is not None)
        return call.whole.out.unflatten(results)

    return wrapped


def _options(halo: Any, tile: Any, memory: Any, reduce: Any) -> Options:
    if reduce not in (None, "sum", "mean"):
        raise ValueError(f'reduce is {reduce!r}. Use "sum", "mean" or None.')
    if isinstance(halo, numbers.Integral):
        (halo,) = _sizes([halo], "halo", 0)
    elif halo is not None:
        halo = _sizes(halo, "halo", 0)
    if tile is not None:
        tile = _sizes(tile, "tile", 1)
        if isinstance(halo, tuple) and len(halo) != len(tile):
            raise ValueError(f"halo={halo} and tile={tile} must both have one entry a grid axis.")
    return Options(halo, tile, None if memory is None else _bytes(memory), reduce)


def _sizes(sizes: Any, name: str, least: int) -> tuple[int, ...]:
    listed = isinstance(sizes, Sequence | np.ndarray) and len(sizes)
    if not listed or not all(isinstance(n, numbers.Integral) and int(n) >= least for n in sizes):
        raise ValueError(
            f"{name} is {sizes!r}. Give one integer of {least} or more for each grid axis, as in "
            f"{name}=(32, 32, 32)."
        )
    return tuple(map(operator.index, sizes))


def _bytes(memory: Any) -> int:
    size = memory
    pattern = r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.strip().lower())):
        size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not isinstance(size, numbers.Real) or not 1 <= float(size) < np.inf:
        raise ValueError(f'memory is {memory!r}. Give a number of bytes, or "500MB" or "2GiB".')
    return int(float(size))


def _traced(f: Any, how: str) -> TypeError:
    return TypeError(
        f"The tiled {function_name(f)} {how}, but it reads host arrays and compiles its own tiles. "
        "Call it outside jit and vmap, under one fd.grad or fd.vjp at most, and train it with "
        "fd.train_step(..., jit=False)."
    )


def _concrete(call: Call, leaves: Sequence[Any]) -> list[Any]:
    """The values behind the tracers of a derivative. Those of `vmap` stand for no one value."""
    values = [x.to_concrete_value() if is_tracer(x) else x for x in leaves]
    if any(x is None for x in values):
        raise _traced(call.f, "is being called under vmap")
    count = len(call.shared)
    # `array` copies, so a pullback is safe from later writes to NumPy parameters.
    shared = [x if isinstance(x, jax.Array) else jnp.array(x) for x in values[:count]]
    return shared + [_volumes.on_host(x) for x in values[count:]]


def _destinations(call: Call, out: Any, volumes: Sequence[Any]) -> list[Any]:
    """One host array a result leaf: the user's, or else a new one."""
    taken, outs = list(zip(call.names, volumes, strict=True)), []
    given = call.whole.out.flatten_up_to(out, "out")
    for path, x, like in zip(call.whole.out.paths, given, call.whole.jaxpr.out_avals, strict=True):
        if x is not None:
            _volumes.check_out(x, "out" + keystr(path), like, taken)
            taken.append(("out" + keystr(path), x))
        outs.append(np.empty(like.shape, like.dtype) if x is None else x)
    return outs


def _evaluate(
    f: Any, run: Pass, inputs: list, primals: list, outs: Any, mean: bool, lent: bool
) -> list[Any]:
    """The result leaves, joined to the tracers in `primals` by a rule that streams tiles too."""
    moved, count = run.plan.moved, len(inputs) - len(run.types)
    scales = [1 / x.size if mean else 1 for x in run.results]

    def seeds(cotangents: Sequence[Any]) -> list[Any]:
        if not run.reduce:
            return jax.tree.map(np.asarray, list(cotangents))
        scaled = lambda ct, scale, x: np.asarray(np.asarray(ct) * scale, wide(x.dtype))
        return list(
            map(
                lambda ct, *rest: ct if ct is None else scaled(ct, *rest),
                cotangents,
                scales,
                run.results,
            )
        )

    def finish(gradients: Sequence[Any]) -> list[Any]:
        types = [*inputs[:count], *run.types]
        narrow = [
            g if g is None else g.astype(x.dtype, copy=False)
            for g, x in zip(gradients, types, strict=True)
        ]
        return [*jax.tree.map(jnp.asarray, narrow[:count]), *narrow[count:]]

    # The gradient of a single sum is fixed up to a factor, so the forward pass can take it along.
    at_once = run.reduce and sum(moved) == 1 and not any(run.wanted[count:])
    watch = any(moved) and not at_once
    sums, early, checksum = run.run(
        inputs, seeds(only([1] * len(moved), moved)) if at_once else None, outs, watch
    )
    results = outs or list(map(functools.partial(_scalar, mean), sums, run.results))
    if not any(moved):
        return results

    # `out` may be no array, or have another dtype. It may also be written again while the loss's
    # backward pass still needs these values, so they are copied.
    host = np.array if lent else np.asarray
    values = [
        None if not on else x if run.reduce else host(np.asarray(x), like.dtype)
        for x, like, on in zip(results, run.results, moved, strict=True)
    ]

    def fwd(primals: list) -> Any:
        if any(is_tracer(x.value) for x in primals if x is not None):
            raise _traced(f, "is being differentiated twice")
        return values, None

    def bwd(_: Any, cotangents: list) -> tuple[list[Any]]:
        cotangents = [None if isinstance(ct, SymbolicZero) else ct for ct in cotangents]
        given = jax.tree.leaves(cotangents)
        if not given:
            return ([None] * len(inputs),)
        if at_once and not jnp.iscomplexobj(given[0]):
            return (jax.tree.map(lambda g: (g * given[0]).astype(g.dtype), finish(early)),)
        if any(map(is_tracer, [*given, jnp.zeros(())])):
            raise _traced(f, "has its pullback called under jit or vmap (as jacrev does)")
        _, gradients, again = run.run(inputs, seeds(cotangents), None, watch)
        if again != checksum:
            raise RuntimeError(
                f"A volume of the tiled {function_name(f)} was changed between the forward pass "
                "and the backward pass, which reads it again. Leave it as it is until the "
                "gradient has been taken, or pass a copy."
            )
        return (finish(gradients),)

    join = jax.custom_vjp(lambda primals: values)
    join.defvjp(fwd, bwd, symbolic_zeros=True)
    return fill(join(primals), results)


def _scalar(mean: bool, total: np.ndarray, like: Any) -> Any:
    if total.dtype == np.int64 and not mean:
        return total[()]  # A count of cells may not fit JAX's 32 bits.
    dtype = float if total.dtype == np.int64 else wide(like.dtype)
    return jnp.asarray(total / like.size if mean else total, dtype)
