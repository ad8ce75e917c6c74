"""Find which window entries a cell reads, so that no window need be built.

Indexing, reshaping and joining windows only moves entries about. Those equations are run here, on
the entries' numbers. Each value that they hand to the rest of the cell becomes a `Tap`, which is
read straight from the field: `w[1, 1, 0]` is one shifted slice, and `w.ravel()` a stack of them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import partial_eval as pe

from functad.core import abstract, compat, evaluate, rebind, uses, wide, widen
from functad.kernels._cell import Cell, is_symbolic
from functad.tree import is_inexact

_UNROLL = 32  # A tap of more runs than this is added back by a loop, to bound the compile time.

Shape = tuple[int, ...]


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


_MOVES: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    # One that repeats entries is left to the cell: it would read them many times.
    "broadcast_in_dim": lambda x, *, shape, **_: (
        x.reshape(shape) if x.size == np.prod(shape) else None
    ),
}


@dataclasses.dataclass(frozen=True)
class Tap:
    """Entries of one field's window: a run of `width` channels at each of `starts`.

    A start is a channel, counted through all channel axes, and a position in the window.
    """

    field: int
    starts: tuple[tuple[int, ...], ...]
    width: int
    shape: tuple[int, ...]


class Plan(NamedTuple):
    """A cell without windows: `body` takes the constants, the shared leaves, and the taps."""

    constants: list[Any]
    taps: list[Tap]
    body: core.Jaxpr

    @property
    def tap_vars(self) -> Sequence[core.Var]:
        return self.body.invars[len(self.body.invars) - len(self.taps) :]

    def varying(self) -> Iterator[core.JaxprEqn]:
        """The equations that run for each cell, and not once for all."""
        known = set(self.tap_vars)
        for eqn in self.body.eqns:
            if any(isinstance(v, core.Var) and v in known for v in eqn.invars) or has_vjp_rule(eqn):
                known.update(eqn.outvars)
                yield eqn


def has_vjp_rule(eqn: core.JaxprEqn) -> bool:
    """Whether a `custom_vjp` rule takes part. It need not be linear, so each cell must run it."""
    return uses(eqn, "custom_vjp_call") and any(is_inexact(v.aval) for v in eqn.invars)


@functools.lru_cache(maxsize=256)
def split(cell: Cell, outputs: tuple[bool, ...]) -> Plan:
    """The part of the cell that the chosen outputs need."""
    jaxpr, constants = _simplify(cell.jaxpr, outputs)
    count = len(constants) + cell.num_shared
    shared, windows = jaxpr.invars[:count], jaxpr.invars[count:]
    moved = {
        v: (field, np.arange(aval.size).reshape(aval.shape))
        for field, (v, aval) in enumerate(zip(windows, cell.window_avals, strict=True))
        if not is_symbolic(aval.shape)
    }
    # The entries of a window with a symbolic number of channels cannot be numbered.
    taps = {v: _whole_window(cell, field) for field, v in enumerate(windows) if v not in moved}
    rest = []
    for eqn in jaxpr.eqns:
        if (results := _move(eqn, moved)) is None:
            rest.append(eqn)
        else:
            moved.update(zip(eqn.outvars, results, strict=True))
    atoms = [*(v for eqn in rest for v in eqn.invars), *jaxpr.outvars]
    used = dict.fromkeys(v for v in atoms if isinstance(v, core.Var) and v in moved)
    taps |= {v: _tap(cell, *moved[v]) for v in used}
    info = jaxpr.debug_info.with_unknown_names()
    body = core.Jaxpr([], [*shared, *taps], jaxpr.outvars, rest, jaxpr.effects, info)
    return Plan(constants, list(taps.values()), body)


def read(taps: Sequence[Tap], fields: Sequence[Array], cells: Shape) -> list[Array]:
    """Each tap for a block of `cells`, whose axes come last. The `fields` include their halos."""
    blocks = [_channels_first(x, len(cells)) for x in fields]

    def values(tap: Tap) -> Array:
        block = blocks[tap.field]
        # A field that varies along one axis has only one plane across each of the others.
        sizes = [1 if size == 1 else n for size, n in zip(block.shape[1:], cells, strict=True)]
        run = functools.partial(_run_at, block, shape=(tap.width, *sizes))
        # One gather; a stack of slices would be written twice.
        runs = run(tap.starts[0]) if len(tap.starts) == 1 else jax.vmap(run)(_starts(tap, cells))
        return widen(jnp.broadcast_to(runs.reshape(*tap.shape, *sizes), tap.shape + cells))

    return [*map(values, taps)]


def add_back(parts: Sequence[tuple[Tap, Array]], field: Array, cells: Shape, cpu: bool) -> Array:
    """The transpose of `read`, for one field's taps and their cotangents.

    JAX's own would be a scatter, which needs atomics on a GPU.
    """
    channels = math.prod(field.shape[len(cells) :])
    total = jnp.zeros((channels, *field.shape[: len(cells)]), wide(field.dtype))
    runs: dict[tuple[Shape, int], Array] = {}

    def add_run(total: Array, start: Any, run: Array) -> Array:
        run += _run_at(total, start, run.shape)
        return lax.dynamic_update_slice(total, run, list(start), allow_negative_indices=False)

    for tap, cotangent in parts:
        cotangent = cotangent.reshape(len(tap.starts), tap.width, *cells)
        if len(tap.starts) > _UNROLL:
            steps = _starts(tap, cells), cotangent
            total, _ = lax.scan(lambda total, step: (add_run(total, *step), None), total, steps)
            continue
        for start, run in zip(tap.starts, cotangent, strict=True):
            key = start, tap.width
            runs[key] = runs[key] + run if key in runs else run
    for (start, _), run in runs.items():
        if cpu:  # A pad would branch at each element.
            total = add_run(total, start, run)
        else:  # A GPU fuses all the pads into one kernel.
            ends = zip(start, run.shape, total.shape, strict=True)
            total += jnp.pad(run, [(at, size - n - at) for at, n, size in ends])
    return jnp.moveaxis(total, 0, -1).reshape(field.shape)


def cells_first(x: Array, ndim: int) -> Array:
    """Move a block's `ndim` axes from the end to the front."""
    return jnp.moveaxis(x, range(-ndim, 0), range(ndim))


def _channels_first(x: Array, ndim: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:ndim], math.prod(x.shape[ndim:])), -1, 0)


def _starts(tap: Tap, cells: Shape) -> np.ndarray:
    return np.array(tap.starts, np.int32).reshape(-1, 1 + len(cells))


def _run_at(block: Array, start: Any, shape: Shape) -> Array:
    return lax.dynamic_slice(block, list(start), shape, allow_negative_indices=False)


def _whole_window(cell: Cell, field: int) -> Tap:
    shape = cell.window_avals[field].shape
    starts = tuple((0, *position) for position in np.ndindex(cell.window))
    return Tap(field, starts, math.prod(shape[cell.ndim :]), shape)


def _move(eqn: core.JaxprEqn, moved: dict[Any, Any]) -> list[tuple[int, np.ndarray]] | None:
    known = eqn.invars and all(isinstance(v, core.Var) and v in moved for v in eqn.invars)
    if not known or eqn.primitive.name not in _MOVES:
        return None
    if any(is_symbolic(v.aval.shape) for v in eqn.outvars):  # type: ignore
        return None
    fields, numbers = zip(*(moved[v] for v in eqn.invars), strict=True)
    out = _MOVES[eqn.primitive.name](*numbers, **eqn.params)
    if out is None or len(set(fields)) > 1:
        return None
    return [(fields[0], np.asarray(x)) for x in (out if eqn.primitive.multiple_results else [out])]


def _tap(cell: Cell, field: int, numbers: np.ndarray) -> Tap:
    channels = max(1, int(np.prod(cell.window_avals[field].shape[cell.ndim :])))
    position, channel = np.divmod(numbers.ravel(), channels)
    breaks = 1 + np.flatnonzero((np.diff(position) != 0) | (np.diff(channel) != 1))
    width = max(1, int(np.gcd.reduce(np.append(breaks, numbers.size))))
    starts = np.stack([channel, *np.unravel_index(position, cell.window)], 1)[::width]
    return Tap(field, tuple(map(tuple, starts.tolist())), width, numbers.shape)


def _simplify(jaxpr: core.ClosedJaxpr, outputs: tuple[bool, ...]) -> tuple[core.Jaxpr, list[Any]]:
    """Inline `jit`, compute each repeated expression once, and drop what is not needed."""
    seen: dict[Hashable, tuple[list[Any], list[Any]]] = {}

    def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name == "jit":
            return evaluate(eqn.params["jaxpr"], inputs, rule)
        key = eqn.primitive, tuple(eqn.params.items()), *map(id, inputs)
        try:
            hash(key)
        except TypeError:  # The options of a custom rule may hold anything.
            return rebind(eqn, inputs)
        if key not in seen:
            seen[key] = inputs, rebind(eqn, inputs)  # Holding the inputs keeps their ids taken.
        return seen[key][1]

    run = lambda *args: evaluate(jaxpr, args, rule)
    inlined, consts = compat.open_constants(jax.make_jaxpr(run)(*map(abstract, jaxpr.in_avals)))
    return pe.dce_jaxpr(inlined.jaxpr, outputs, instantiate=True)[0], consts
