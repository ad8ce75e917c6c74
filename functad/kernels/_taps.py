"""Find which window entries a cell reads, so that no window need be built.

Indexing, reshaping and joining windows only moves entries about. Those equations are run here, on
the entries' numbers. Each value that they hand to the rest of the cell becomes a `Tap`, which is
read straight from the field: `w[1, 1, 0]` is one shifted slice, and `w.ravel()` a stack of them.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import partial_eval as pe

from functad.core import abstract, compat, evaluate, rebind, uses, wide, widen
from functad.kernels._cell import Cell, is_symbolic
from functad.kernels._unroll import MOVES, SMALL, entries, unrolled
from functad.tree import is_inexact

_UNROLL = 32  # A tap of more runs than this is added back by a loop, to bound the compile time.
_CHEAP = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "integer_pow", "square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
}

Shape = tuple[int, ...]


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

    def reach(self, cell: Cell, field: int) -> Shape:
        """How far from itself the cell reads a field, along each axis."""
        positions = [start[1:] for tap in self.taps if tap.field == field for start in tap.starts]
        return tuple(np.abs(np.array([cell.radius, *positions]) - cell.radius).max(0).tolist())

    def is_light(self) -> bool:
        """Whether the cell does only cheap arithmetic on scalars."""
        return all(tap.shape == () for tap in self.taps) and all(
            eqn.primitive.name in _CHEAP and not eqn.outvars[0].aval.shape  # type: ignore
            for eqn in self.varying()
        )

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
    return _with_small_taps_apart(Plan(constants, list(taps.values()), body))


def _with_small_taps_apart(plan: Plan) -> Plan:
    """The plan in which each entry of a small tap is a tap of its own. See `_unroll.py`."""

    def is_small(tap: Tap) -> bool:
        return not is_symbolic(tap.shape) and 0 < math.prod(tap.shape) <= SMALL and tap.width == 1

    def parts(tap: Tap) -> list[Tap]:
        return [Tap(tap.field, (at,), 1, ()) for at in tap.starts] if is_small(tap) else [tap]

    types = {
        part: abstract(v.aval, part.shape)
        for tap, v in zip(plan.taps, plan.tap_vars, strict=True)
        for part in parts(tap)
    }

    def body(shared: list[Array], values: list[Array]) -> list[Array]:
        found = dict(zip(types, values, strict=True))
        taps = [
            entries(map(found.get, parts(tap)), tap.shape) if is_small(tap) else found[tap]
            for tap in plan.taps
        ]
        return unrolled(plan.body, [*shared, *taps])

    shared = [abstract(v.aval) for v in plan.body.invars[: -len(plan.taps) or None]]
    jaxpr, constants = compat.open_constants(jax.make_jaxpr(body)(shared, list(types.values())))
    return Plan([*constants, *plan.constants], list(types), jaxpr.jaxpr)


def narrowed(plan: Plan, cuts: Sequence[Shape]) -> Plan:
    """The plan for windows that lack `cuts[field][axis]` entries at each end of an axis."""

    def moved(tap: Tap) -> Tap:
        starts = np.array(tap.starts, int).reshape(-1, 1 + len(cuts[0])) - (0, *cuts[tap.field])
        return dataclasses.replace(tap, starts=tuple(map(tuple, starts.tolist())))

    return plan._replace(taps=[*map(moved, plan.taps)])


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


def add_back(parts: Sequence[tuple[Tap, Array]], field: Array, cells: Shape) -> Array:
    """The transpose of `read`, for one field's taps and their cotangents.

    JAX's own would be a scatter, which needs atomics on a GPU.
    """
    channels = math.prod(field.shape[len(cells) :])
    total = jnp.zeros((channels, *field.shape[: len(cells)]), wide(field.dtype))
    runs: dict[tuple[Shape, int], Array] = {}

    def add_run(total: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        start, run = step
        run += _run_at(total, start, run.shape)
        return lax.dynamic_update_slice(total, run, list(start), allow_negative_indices=False), None

    for tap, cotangent in parts:
        cotangent = cotangent.reshape(len(tap.starts), tap.width, *cells)
        if len(tap.starts) > _UNROLL:
            total, _ = lax.scan(add_run, total, (jnp.asarray(_starts(tap, cells)), cotangent))
            continue
        for start, run in zip(tap.starts, cotangent, strict=True):
            key = start, tap.width
            runs[key] = runs[key] + run if key in runs else run
    for (start, _), run in runs.items():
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
    if not known or eqn.primitive.name not in MOVES:
        return None
    if any(is_symbolic(v.aval.shape) for v in eqn.outvars):  # type: ignore
        return None
    fields, numbers = zip(*(moved[v] for v in eqn.invars), strict=True)
    out = MOVES[eqn.primitive.name](*numbers, **eqn.params)
    # A broadcast that repeats entries is left to the cell: as a tap it would read them many times.
    repeats = eqn.primitive.name == "broadcast_in_dim" and out.size > numbers[0].size
    if repeats or len(set(fields)) > 1:
        return None
    return [(fields[0], np.asarray(x)) for x in (out if eqn.primitive.multiple_results else [out])]


def _tap(cell: Cell, field: int, numbers: np.ndarray) -> Tap:
    channels = max(1, int(np.prod(cell.window_avals[field].shape[cell.ndim :])))
    position, channel = np.divmod(numbers.ravel(), channels)
    breaks = 1 + np.flatnonzero((np.diff(position) != 0) | (np.diff(channel) != 1))
    width = max(1, int(np.gcd.reduce(np.array([*breaks, numbers.size]))))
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
