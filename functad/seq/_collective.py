"""`Collective`: an operation on all the items of a map at once, as `psum` is on all of a `vmap`.

`_map.py` says why it is needed. In short, the function of a map is traced for one item, and an
operation on that item's list should run once on the flat columns of all items. How to do so depends
on which of its operands differ by item, and only the map's `vmap` knows that. So the operation
waits in the jaxpr as one equation. When the `vmap` reaches it, the batching rule calls `run`, which
writes it out as plain JAX on flat arrays.

A derivative taken outside the map sees only that plain JAX. A derivative taken inside the map, for
each item, meets the equation itself. Its jvp and its transpose are then new collectives, whose
`run` differentiates the `run` of the first.

An operand or result is of one of two kinds:

- A *column* has the data of all items, and each item reads only its own part. So one unbatched
  array serves them all, as a value and as a cotangent too.
- Any other value belongs to one item, and `run` returns it with a first axis over the map's slots.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from functad.core import abstract, broadcast_wide, cast, fill, only, pull_back, widen
from functad.seq import _scope
from functad.seq._columns import at, zero_unless
from functad.tree import PyTree, is_inexact

T = TypeVar("T")

Run = Callable[[int, list[jax.Array], list[bool]], list[jax.Array]]
"""`run(size, operands, batched)` for `size` slots. A batched operand has that first axis."""


class Tangent(NamedTuple):
    """Says that a collective is the jvp of `base`, for tangents of its `moving` operands."""

    base: "Collective"
    moving: list[bool]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Collective:
    """An operation on all the items of the map at `depth`. Call it on one item's operands.

    Operand 0 is the item number, or a constant if no list of this map is involved. A padding slot
    holds a copy of a real item, number and all, so slot i is real only if its item number is i.
    """

    run: Run
    depth: int
    column_in: Sequence[bool]
    column_out: Sequence[bool]
    out: Sequence[jax.ShapeDtypeStruct]
    jaxpr: core.ClosedJaxpr | None = None
    """The user's code that `run` runs, if any."""
    needs_real: bool = False
    """Whether the enclosing map must replace operand 1 by whether the slot is a real one."""
    tangent_of: Tangent | None = None
    takes_repeated: bool = False
    """Whether a batched operand of `run` may be a `Repeated` (see `_repeated.py`)."""

    def __call__(self, *operands: ArrayLike) -> list[jax.Array]:
        return collective_p.bind(*operands, op=self)

    def __repr__(self) -> str:
        return f"Collective(depth={self.depth})"


@dataclasses.dataclass(frozen=True)
class TrialAxis:
    """The axis name of a `vmap` that is traced only to see which values come out batched.

    Under it, a collective batches its columns if `columns` is true, and else its other results.
    """

    columns: bool


def by_slot(x: jax.Array, batched: bool, size: int) -> jax.Array:
    """An operand with a first axis over the slots, whether or not it had one."""
    return x if batched else broadcast_wide(x, (size, *jnp.shape(x)))


def sum_slots(x: jax.Array) -> jax.Array:
    return cast(widen(x).sum(0), x.dtype)


def refuse_batched_columns() -> NoReturn:
    raise TypeError(
        "Inside seq.map, a list went through lax.cond, lax.switch or lax.while_loop with a "
        "condition that differs by item, which copies the whole batch for each item. "
        "Use fd.match(condition, {True: ..., False: ...}), or jnp.where inside the inner seq.map."
    )


def _chosen(values: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(itertools.compress(values, flags))


def _in_place(values: Iterable[T], flags: Iterable[bool]) -> list[Any]:
    """The inverse of `_chosen`, with `None` in the other places."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, op: Collective
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    count = len(primals)
    moving = [type(tangent) is not ad.Zero and is_inexact(tangent) for tangent in tangents]
    floats = [is_inexact(x) for x in op.out]

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        xs = operands[:count]
        flags = batched[:count]
        ts = _in_place(operands[count:], moving)
        for i, tangent_batched in enumerate(_in_place(batched[count:], moving)):
            if moving[i] and flags[i] != tangent_batched:  # `jax.jvp` needs equal shapes.
                xs[i] = by_slot(xs[i], flags[i], size)
                ts[i] = by_slot(ts[i], tangent_batched, size)
                flags[i] = True

        def results(changed: list[jax.Array]) -> list[jax.Array]:
            return _chosen(op.run(size, fill(changed, xs), flags), floats)

        return jax.jvp(results, (only(xs, moving),), (ts,))[1]

    linear = Collective(
        run,
        op.depth,
        column_in=[*op.column_in, *_chosen(op.column_in, moving)],
        column_out=_chosen(op.column_out, floats),
        out=_chosen(op.out, floats),
        tangent_of=Tangent(op, moving),
    )
    results = op(*primals)
    found = _in_place(linear(*primals, *_chosen(tangents, moving)), floats)
    return results, fill(found, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results])


def _transpose(
    cotangents: Sequence[jax.Array], *operands: jax.Array, op: Collective
) -> list[jax.Array | None]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    given = only(cotangents, [type(cotangent) is not ad.Zero for cotangent in cotangents])
    if op.tangent_of and not any(linear[: len(op.tangent_of.moving)]):
        # Pull back through the original, which may hold a custom_vjp and so have no forward mode.
        base, moving = op.tangent_of
        count = len(moving)
        wanted = [bool(flag) for flag in _in_place(linear[count:], moving)]
        given = _in_place(given, map(is_inexact, base.out))
        return [None] * count + _chosen(_gradients(base, operands[:count], wanted, given), moving)
    # The operation is linear in the unknown operands, so its slope is the same at any point.
    point = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    return _gradients(op, point, linear, given)


def _gradients(
    op: Collective,
    point: Sequence[jax.Array],
    wanted: list[bool],
    cotangents: Sequence[PyTree],
) -> list[jax.Array | None]:
    """One item's gradients for the `wanted` operands of `op`, as a collective."""
    count = len(point)
    given = [cotangent is not None for cotangent in cotangents]

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        xs = operands[:count]
        flags = batched[:count]
        item = xs[0] if flags[0] else jnp.arange(size)
        for i in _chosen(range(count), wanted):
            if not op.column_in[i]:  # Each item has a gradient of its own, so needs its own copy.
                xs[i] = by_slot(xs[i], flags[i], size)
                flags[i] = True

        def flat_cotangent(cotangent: jax.Array, is_batched: bool, is_column: bool) -> jax.Array:
            if is_column:
                return refuse_batched_columns() if is_batched else cotangent
            # A padding slot would add the gradient of the item that it copies a second time.
            return zero_unless(item == jnp.arange(size), by_slot(cotangent, is_batched, size))

        flat = map(flat_cotangent, operands[count:], batched[count:], _chosen(op.column_out, given))
        found = pull_back(lambda ys: op.run(size, ys, flags), xs, wanted, _in_place(flat, given))

        def result(i: int) -> jax.Array:
            if op.column_in[i]:
                return sum_slots(found[i]) if flags[i] else found[i]
            return at(found[i], item)  # A padding slot stays a copy of its item.

        return [result(i) for i in _chosen(range(count), wanted)]

    backward = Collective(
        run,
        op.depth,
        column_in=[*op.column_in, *_chosen(op.column_out, given)],
        column_out=_chosen(op.column_in, wanted),
        out=[abstract(x) for x in _chosen(point, wanted)],
    )
    return _in_place(backward(*point, *_chosen(cotangents, given)), wanted)


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, op: Collective
) -> tuple[list[jax.Array], list[int | None]]:
    if isinstance(axis.name, TrialAxis):
        return _trial(op, axis.name)
    batched = [dim is not None for dim in dims]
    operands = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)
    ]
    is_map = isinstance(axis.name, _scope.MapAxis)
    if is_map and axis.name.depth == op.depth:
        with _scope.at_depth(axis.name.outer):
            if not any(batched):
                return _run_once(op, operands), [None] * len(op.out)
            results = op.run(axis.size, operands, batched)
        return results, [None if column else 0 for column in op.column_out]
    if not any(batched):
        return op(*operands), [None] * len(op.out)
    if batched[0]:
        if is_map:
            raise TypeError(
                "A custom derivative rule uses a list of an outer seq.map from inside an inner "
                "one. Pass it what it needs from that list, or move the rule to the outer map."
            )
        # All examples of a `vmap` inside the map belong to one item.
        operands[0] = operands[0][0]
        batched[0] = False
    return _with_vmap_inside(op, axis, batched)(*operands), [0] * len(op.out)


def _with_vmap_inside(op: Collective, axis: Any, mapped: list[bool]) -> Collective:
    """The collective for the user's own `vmap` of `op`, which the map's `vmap` encloses."""

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        def one_example(operands: list[jax.Array]) -> list[jax.Array]:
            return op.run(size, list(operands), list(batched))

        # The axis over the slots, where there is one, comes before the user's.
        in_axes = only([int(flag) for flag in batched], mapped)
        out_axes = [0 if column else 1 for column in op.column_out]
        return jax.vmap(one_example, (in_axes,), out_axes, axis.name, axis.size)(operands)

    out = [abstract(x, (axis.size, *x.shape)) for x in op.out]
    return dataclasses.replace(op, run=run, out=out, tangent_of=None, takes_repeated=False)


def _trial(op: Collective, axis: TrialAxis) -> tuple[list[jax.Array], list[int | None]]:
    dims = [0 if column == axis.columns else None for column in op.column_out]
    results = [jax.lax.empty(x.shape, x.dtype) for x in op.out]
    return [x if dim is None else x[None] for x, dim in zip(results, dims, strict=True)], dims


def _run_once(op: Collective, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Where no operand differs by item, one slot stands for all."""
    results = op.run(1, list(operands), [False] * len(operands))
    return [x if column else x[0] for x, column in zip(results, op.column_out, strict=True)]


def _impl(*operands: jax.Array, op: Collective) -> list[jax.Array]:
    """A collective outlives its map in a `scan` or a `cond` that `vmap` had no reason to enter."""
    with _scope.at_depth(0):
        return _run_once(op, operands)


def _abstract_eval(*_: jax.core.ShapedArray, op: Collective) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype, weak_type=x.weak_type) for x in op.out]


collective_p = core.Primitive("functad_collective")
collective_p.multiple_results = True
collective_p.def_impl(_impl)
collective_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(collective_p, mlir.lower_fun(_impl))
ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose
batching.fancy_primitive_batchers[collective_p] = _batch
