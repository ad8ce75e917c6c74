"""The primitive for an operation on all the items of a map at once.

A map is a `vmap` with one lane an item. In a lane, an inner list is the whole flat column, which
is not batched, and the lane's item number, which is. Only the lane's own part of a column means
anything to it, so all lanes can share one array, as a result and as a cotangent too.

An `Op` waits in the jaxpr until that `vmap` reaches it. Only then is it known which operands
differ by item, and it turns into plain JAX on flat arrays. A derivative taken outside the map sees
just that. One taken inside, for each item, makes a new `Op` from the derivative of the flat form.

Lanes that hold no item are copies of one that does: lane i is real only if its item number is i.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from functad.core import abstract
from functad.seq import _scope
from functad.seq._columns import at, zero_unless
from functad.tree import is_inexact

Run = Callable[[int, list[Any], list[bool]], list[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """`run(lanes, operands, batched)` gives columns as they are, and other results by lane.

    Operand 0 is the item number, or a constant where no list of this map is involved.
    """

    run: Run
    depth: int
    column_in: Sequence[bool]
    column_out: Sequence[bool]
    out: Sequence[jax.ShapeDtypeStruct]
    tangent_of: "tuple[Op, list[int], list[int]] | None" = None

    def __call__(self, *operands: Any) -> list[Any]:
        return collective_p.bind(*operands, op=self)

    def __repr__(self) -> str:
        return f"Op(depth={self.depth})"


def by_lane(x: Any, batched: bool, lanes: int) -> Any:
    return x if batched else jax.lax.broadcast(x, (lanes,))


def refuse_batched_columns() -> NoReturn:
    raise TypeError(
        "Inside seq.map, a list went through lax.cond, lax.switch or lax.while_loop with a "
        "condition that differs by item, which copies the whole batch for each item. "
        "Use fd.match(condition, {True: ..., False: ...}), or jnp.where inside the inner seq.map."
    )


def _varying(op: Op, lanes: int, args: list, batched: list, moving: list, wanted: list) -> Any:
    """`op`'s results `wanted` as a function of its operands `moving`."""

    def fun(values: list[Any]) -> list[Any]:
        changed = dict(zip(moving, values, strict=True))
        results = op.run(lanes, [changed.get(i, x) for i, x in enumerate(args)], batched)
        return [results[j] for j in wanted]

    return fun


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op) -> tuple[list, list]:
    count = len(primals)
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(t)]
    wanted = [j for j, aval in enumerate(op.out) if is_inexact(aval)]

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        xs, ts, flags = args[:count], args[count:], batched[:count]
        for k, i in enumerate(moving):
            if flags[i] != batched[count + k]:
                xs[i] = by_lane(xs[i], flags[i], lanes)
                ts[k], flags[i] = by_lane(ts[k], batched[count + k], lanes), True
        fun = _varying(op, lanes, xs, flags, moving, wanted)
        return jax.jvp(fun, ([xs[i] for i in moving],), (ts,))[1]

    column_in = [*op.column_in, *(op.column_in[i] for i in moving)]
    column_out, out = [op.column_out[j] for j in wanted], [op.out[j] for j in wanted]
    linear = Op(run, op.depth, column_in, column_out, out, (op, moving, wanted))
    results = op(*primals)
    found = dict(zip(wanted, linear(*primals, *(tangents[i] for i in moving)), strict=True))
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    return results, [found[j] if j in found else zero(x) for j, x in enumerate(results)]


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    wanted = [j for j, ct in enumerate(cotangents) if type(ct) is not ad.Zero]
    given = [cotangents[j] for j in wanted]
    if op.tangent_of and linear[0] >= len(op.tangent_of[0].column_in):
        # Straight from the original, which may hold a custom_vjp and so have no forward mode.
        base, moving, results = op.tangent_of
        count = len(base.column_in)
        moving, wanted = [moving[i - count] for i in linear], [results[j] for j in wanted]
        found = _pull_back(base, operands[:count], moving, wanted, given)
    else:
        point = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
        found = _pull_back(op, point, linear, wanted, given)
    by_operand = dict(zip(linear, found, strict=True))
    return [by_operand.get(i) for i in range(len(operands))]


def _pull_back(op: Op, point: Sequence, moving: list, wanted: list, cotangents: list) -> list[Any]:
    count = len(point)

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        xs, flags = args[:count], batched[:count]
        item = xs[0] if flags[0] else jnp.arange(lanes)
        for i in moving:
            if not op.column_in[i]:  # Each item has a gradient of its own.
                xs[i], flags[i] = by_lane(xs[i], flags[i], lanes), True
        cts = []
        for j, ct, flag in zip(wanted, args[count:], batched[count:], strict=True):
            if op.column_out[j] and flag:
                refuse_batched_columns()
            real = item == jnp.arange(lanes)
            cts.append(ct if op.column_out[j] else zero_unless(real, by_lane(ct, flag, lanes)))
        fun = _varying(op, lanes, xs, flags, moving, wanted)
        (found,) = jax.vjp(fun, [xs[i] for i in moving])[1](cts)
        return [
            (g.sum(0) if flags[i] else g) if op.column_in[i] else at(g, item)
            for i, g in zip(moving, found, strict=True)
        ]

    column_in = [*op.column_in, *(op.column_out[j] for j in wanted)]
    column_out, out = [op.column_in[i] for i in moving], [abstract(point[i]) for i in moving]
    return Op(run, op.depth, column_in, column_out, out)(*point, *cotangents)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, op: Op) -> Any:
    batched = [dim is not None for dim in dims]
    args = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)
    ]
    ours = isinstance(axis.name, _scope.Axis)
    if ours and axis.name.depth == op.depth:
        with _scope.at_depth(axis.name.outer):
            return op.run(axis.size, args, batched), [None if c else 0 for c in op.column_out]
    if not any(batched):
        return op(*args), [None] * len(op.out)
    if batched[0]:
        if ours:
            raise TypeError(
                "A custom derivative rule uses a list of an outer seq.map from inside an inner "
                "one. Pass it what it needs from that list, or move the rule to the outer map."
            )
        args[0], batched[0] = args[0][0], False

    # The user's own vmap, inside the map: it goes inside the operation.
    def run(lanes: int, xs: list[Any], flags: list[bool]) -> list[Any]:
        in_axes = [
            int(flag) if mapped else None for mapped, flag in zip(batched, flags, strict=True)
        ]
        out_axes = [0 if column else 1 for column in op.column_out]
        one = lambda ys: op.run(lanes, list(ys), list(flags))
        return jax.vmap(one, (in_axes,), out_axes, axis.name, axis.size)(xs)

    out = [abstract(aval, (axis.size, *aval.shape)) for aval in op.out]
    return Op(run, op.depth, op.column_in, op.column_out, out)(*args), [0] * len(out)


def _alone(*args: Any, op: Op) -> list[Any]:
    """Where `vmap` skipped an operation because nothing in it differs by item."""
    with _scope.at_depth(0):
        results = op.run(1, list(args), [False] * len(args))
    return [x if column else x[0] for x, column in zip(results, op.column_out, strict=True)]


collective_p = core.Primitive("functad_collective")
collective_p.multiple_results = True
collective_p.def_impl(_alone)
collective_p.def_abstract_eval(
    lambda *_, op: [jax.core.ShapedArray(x.shape, x.dtype, weak_type=x.weak_type) for x in op.out]
)
mlir.register_lowering(collective_p, mlir.lower_fun(_alone))
ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose
batching.fancy_primitive_batchers[collective_p] = _batch
