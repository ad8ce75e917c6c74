"""Run a dense optimiser on the touched rows only, or find that it cannot be done.

The update is traced at the tables' true shapes, so its constants and its choices by shape are the
dense optimiser's. That jaxpr is then run with each array that has a table's row axis as a `Part`:
the touched rows, and what all other rows hold if that is known. It is known for the gradient (zero)
and what is computed from it, so a global norm is exact. It is not for parameters and state, so a
reduction over those is refused.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval as pe

from functad.core import ELEMENTWISE, evaluate, is_custom, source_line, trace
from functad.sparse import Broadcasts, Repeats, Rows, elementwise, located, merge, pruned, put, take

_ADVICE = (
    "Give the table an optimiser that acts row by row (SGD, Adagrad, Adam) through "
    "optax.partition, or train it without sparse=."
)
_KEEPS_ZERO = frozenset({"abs", "add", "convert_element_type", "neg", "sign", "sqrt", "sub"})


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    name: str
    given: Rows
    merged: Rows

    @classmethod
    def of(cls, name: str, rows: Rows) -> "Table":
        repeats = isinstance(rows, Repeats)
        return cls(name, rows, merge(rows.indices, rows.values, rows.shape) if repeats else rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given.shape

    def refuse(self, cause: str, advice: str = _ADVICE) -> NoReturn:
        raise ValueError(
            f"This optimiser cannot be applied by rows to {self.name}: {cause}. {advice}"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    table: Table
    rows: Any
    axis: int = 0
    rest: Any = None  # Every untouched row, if they are known to be alike.
    zero: bool = False  # Whether that is known to be zero.
    repeats: Any = None  # The rows before merging, as long as they are only scaled.
    reads: frozenset[int] = frozenset()  # The inputs that it depends on,
    always: frozenset[int] = frozenset()  # and those that no switch can cut it off from.

    def map(self, fn: Callable[[Any], Any], axis: int, zero: bool) -> "Part":
        rest = None if self.rest is None else fn(self.rest)
        return Part(self.table, fn(self.rows), axis, rest, zero, None, self.reads, self.always)


def _is_part(x: Any) -> bool:
    return isinstance(x, Part)


class _Interpreter:
    def __init__(self) -> None:
        self.broadcasts = Broadcasts()
        self.switches: dict[int, Any] = {}  # Numbers made of a condition, such as `1 - emit`.

    def is_switch(self, x: Any) -> bool:
        return not _is_part(x) and (id(x) in self.switches or jnp.result_type(x) == jnp.bool_)

    def rule(self, eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, part = eqn.primitive.name, next(filter(_is_part, inputs), None)
        # Calls are opened even without a part, to see the broadcasts inside `zeros_like`.
        if name == "jit" and (part or not any(_explicit(v) for v in eqn.outvars)):
            rule = lambda inner, inputs: self.rule(located(inner, eqn), inputs)
            return evaluate(eqn.params["jaxpr"], inputs, rule)
        if part is None:
            outs = self.broadcasts.bind(eqn, inputs)
            passes = name in ("convert_element_type", "broadcast_in_dim", "sub", "mul")
            if passes and any(map(self.is_switch, inputs)):
                self.switches[id(outs[0])] = outs[0]
            return outs
        if is_custom(eqn):
            return evaluate(eqn.params["call_jaxpr"], inputs, self.rule)
        if name == "cond":
            branches = [evaluate(b, inputs[1:], self.rule) for b in eqn.params["branches"]]
            return [self.choose(eqn, inputs[0], cases) for cases in zip(*branches, strict=True)]
        if name == "select_n":
            return [self.choose(eqn, inputs[0], inputs[1:])]
        if name in ELEMENTWISE:
            return [self.elementwise(eqn, inputs)]
        if name in _REDUCTIONS:
            return [_reduce(eqn, part)]
        if name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
            return [_rearrange(eqn, part)]
        return part.table.refuse(f"it applies {_where(eqn)} to the whole table")

    def rows_of(self, x: Any, like: Part, where: str) -> tuple[Any, Any]:
        """The touched rows of any value that has `like`'s row axis, and the rest."""
        if _is_part(x):
            if x.table is not like.table or x.axis != like.axis:
                like.table.refuse(f"{where} mixes different rows")
            return x.rows, x.rest
        small = self.broadcasts.small(x)
        if not jnp.ndim(small) or small.shape[like.axis] == 1:
            return small, small
        if like.axis or small.size == math.prod(like.table.shape):
            like.table.refuse(f"{where} needs an array of the table's size, such as noise")
        return take(small, like.table.merged.indices), None  # A rate for each row.

    def combine(self, eqn: core.JaxprEqn, fn: Callable, inputs: Sequence[Any], zero: bool) -> Part:
        parts = [x for x in inputs if _is_part(x)]
        first = parts[0]
        rows, rests = zip(*(self.rows_of(x, first, _where(eqn)) for x in inputs), strict=True)
        out = fn(rows)
        if zero:
            rest = jnp.zeros(_resized(out.shape, first.axis, 1), out.dtype)
        else:
            rest = None if any(x is None for x in rests) else fn(rests)
        reads = frozenset().union(*(x.reads for x in parts))
        always = frozenset().union(*(x.always for x in parts))
        return Part(first.table, out, first.axis, rest, zero, None, reads, always)

    def elementwise(self, eqn: core.JaxprEqn, inputs: list[Any]) -> Part:
        name, zeros = eqn.primitive.name, [_is_part(x) and x.zero for x in inputs]
        scaled = name == "mul" or (name == "div" and _is_part(inputs[0]))
        zero = (
            any(zeros[: 1 if name == "div" else 2])
            if scaled
            else all(zeros) and name in _KEEPS_ZERO
        )
        out = self.combine(eqn, functools.partial(elementwise, eqn), inputs, zero)
        if name == "mul" and any(map(self.is_switch, inputs)):
            out = dataclasses.replace(out, always=frozenset())
        part, *others = sorted(inputs, key=_is_part, reverse=True)
        linear = (scaled or name == "neg") and not any(_is_part(x) or jnp.ndim(x) for x in others)
        if linear and part.repeats is not None:
            repeats = elementwise(eqn, [part.repeats if x is part else x for x in inputs])
            out = dataclasses.replace(out, repeats=repeats)
        return out

    def choose(self, eqn: core.JaxprEqn, which: Any, cases: Sequence[Any]) -> Any:
        if all(case is cases[0] for case in cases) and _is_part(cases[0]):
            return cases[0]
        select = lambda xs: lax.select_n(*jnp.broadcast_arrays(*xs))
        if not any(map(_is_part, (which, *cases))):
            return lax.select_n(which, *cases)
        out = self.combine(eqn, select, [which, *cases], all(_is_part(x) and x.zero for x in cases))
        if _is_part(which):
            return out
        always = frozenset.intersection(*(x.always if _is_part(x) else frozenset() for x in cases))
        return dataclasses.replace(out, always=always)


def _explicit(var: Any) -> bool:
    return any(var.aval.sharding.spec)


def _where(eqn: core.JaxprEqn) -> str:
    return f"`{eqn.primitive.name}` at {source_line(eqn)}"


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _extreme(dtype: Any, sign: int) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
    return sign > 0 if dtype == jnp.bool_ else sign * jnp.inf


_REDUCTIONS: dict[str, Callable[[Any], Any]] = {  # Each one's identity, for a dtype.
    "reduce_sum": lambda dtype: 0,
    "reduce_max": lambda dtype: _extreme(dtype, -1),
    "reduce_min": lambda dtype: _extreme(dtype, 1),
    "reduce_and": lambda dtype: True,
    "reduce_or": lambda dtype: False,
}


def _reduce(eqn: core.JaxprEqn, x: Part) -> Any:
    name, axes = eqn.primitive.name, eqn.params["axes"]
    reduce = lambda rows: getattr(lax, name)(rows, axes)
    if x.axis not in axes:
        return x.map(reduce, x.axis - sum(a < x.axis for a in axes), x.zero)
    if x.rest is None:
        x.table.refuse(f"{_where(eqn)} reduces over all rows of its parameters or state")
    count, dtype = x.table.shape[0], x.rows.dtype
    real = x.table.merged.indices < count
    others = count - jnp.sum(real)
    rest = x.rest * others.astype(dtype) if name == "reduce_sum" and not x.zero else x.rest
    identity = jnp.asarray(_REDUCTIONS[name](dtype), dtype)
    real = real.reshape(_resized((1,) * x.rows.ndim, x.axis, len(real)))
    both = reduce(jnp.where(real, x.rows, identity)), reduce(jnp.where(others > 0, rest, identity))
    return getattr(lax, name)(jnp.stack(both), (0,))


def _rearrange(eqn: core.JaxprEqn, x: Part) -> Part:
    name, params = eqn.primitive.name, eqn.params
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape  # type: ignore
    if name == "transpose":
        order = list(params["permutation"])
        return x.map(lambda rows: lax.transpose(rows, order), order.index(x.axis), x.zero)
    if name == "broadcast_in_dim":
        axes = [params["broadcast_dimensions"][x.axis]]
        fn = lambda rows, shape: lax.broadcast_in_dim(rows, shape, params["broadcast_dimensions"])
    else:
        before = (
            math.prod(old[: x.axis])
            if params.get("dimensions") is None or name == "squeeze"
            else -1
        )
        axes, fn = [a for a in range(len(new)) if math.prod(new[:a]) == before], jnp.reshape
    for axis in axes:
        if new[axis] == old[x.axis]:
            resize = lambda rows, a=axis: fn(rows, _resized(new, a, rows.shape[x.axis]))
            return x.map(resize, axis, x.zero)
    x.table.refuse(f"{_where(eqn)} mixes different rows")


def update_by_rows(
    update: Callable[[list[Any]], tuple[list[Any], list[Any]]],
    inputs: list[Any],
    tables: list[Table | None],
) -> tuple[list[Any], list[Any]]:
    """Run `update([*grads, *state, *params]) -> updates, state`, where some grads are `Rows`.

    `tables` says for each input whose rows lie along its first axis, if anyone's do.
    """
    chosen = {i: table for i, table in enumerate(tables) if table}
    dense = lambda given: update([given.get(i, x) for i, x in enumerate(inputs)])
    shapes = {i: jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in chosen}
    traced = trace(dense, shapes)
    jaxpr = traced.jaxpr.jaxpr
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)

    def run() -> tuple[list[Any], list[Any]]:
        parts = {i: _part(i, inputs[i], table) for i, table in chosen.items()}
        interpreter = _Interpreter()
        outs = evaluate(jaxpr, [*traced.closure, *parts.values()], interpreter.rule)
        grads = len(traced.out.unflatten(outs)[0])
        _refuse_accumulation(outs, grads)
        results = []
        for i, out in enumerate(outs):
            if i not in parts:
                if _is_part(out):
                    out.table.refuse("it keeps rows of it outside the state of that parameter")
                results.append(out)
            elif out is parts[i] and i >= grads:
                results.append(None)
            else:
                rows = interpreter.rows_of(out, parts[i], "its result")[0]
                rows = jnp.broadcast_to(rows, parts[i].rows.shape)
                if i < grads:
                    results.append(_update(chosen[i], out, rows))
                else:
                    results.append(put(inputs[i], chosen[i].merged.indices, rows))
        return results[:grads], results[grads:]

    updates, state = pruned(run)
    return updates, [inputs[len(updates) + i] if x is None else x for i, x in enumerate(state)]


def _part(i: int, x: Any, table: Table) -> Part:
    source = frozenset({i})
    if not isinstance(x, Rows):
        return Part(table, take(x, table.merged.indices), reads=source, always=source)
    # In half precision, adding repeats to the table one by one would round each away.
    repeats = x.values if isinstance(x, Repeats) and x.dtype.itemsize >= 4 else None
    rest = jnp.zeros((1, *x.shape[1:]), x.dtype)
    return Part(table, table.merged.values, 0, rest, True, repeats, source, source)


def _update(table: Table, out: Any, rows: Any) -> Rows:
    if _is_part(out) and out.repeats is not None:
        return Repeats._of(table.given.indices, out.repeats, table.shape)
    return table.merged._with(rows)


def _refuse_accumulation(outs: list[Any], grads: int) -> None:
    """Refuse an optimiser that can both hold an update back and clear the state that holds it.

    It would release only the rows of the batch on which it happens to act.
    """
    cut = [(i, x.table) for i, x in enumerate(outs) if _is_part(x) and i in x.reads - x.always]
    for table in {t for i, t in cut if i < grads} & {t for i, t in cut if i >= grads}:
        table.refuse(
            "it collects gradients over several steps, as MultiSteps does, and would lose all "
            "but the last batch's rows",
            "Add the Rows of those batches instead (a + b), and make one update with the sum.",
        )
