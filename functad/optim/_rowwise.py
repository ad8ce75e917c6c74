"""Run a dense optimiser on the touched rows only, or find that it cannot be done.

The update is traced at the tables' true shapes, so its constants and its choices by shape are the
dense optimiser's. That jaxpr is then run with each array that has a table's rows along one axis as
a `Part`: the touched rows, and what all the other rows hold, if that is known. It is known for the
gradient (zero) and for what is computed from the gradient alone, so a global norm is exact. It is
not known for parameters and state, so a reduction over their rows is refused.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.core import (
    ELEMENTWISE,
    cast,
    evaluate,
    fill,
    is_custom,
    located,
    source_line,
    trace,
    widen,
    without_dead_code,
)
from functad.optim._apply import Updated, added_early
from functad.optim._formula import Applied, Computed, Formula, Gradient, Stored, write_formulas
from functad.sparse import (
    Broadcast,
    Repeats,
    Rows,
    Touched,
    Write,
    broadcasts,
    finish_in_order,
    pruned,
    update_write,
)
from functad.tree import PyTree

_ADVICE = (
    "Give the table an optimiser that acts row by row (SGD, Adagrad, Adam) through "
    "optax.partition, or train it without sparse=."
)
_KEEPS_ZERO = frozenset({"abs", "add", "convert_element_type", "neg", "sign", "sqrt", "sub"})
_KEEPS_SWITCH = frozenset({"broadcast_in_dim", "convert_element_type", "mul", "sub"})
_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A parameter whose gradient is `Rows`."""

    name: str
    gradient: Rows

    @classmethod
    def of(cls, name: str, rows: Rows) -> "Table":
        rows._refuse_stack(f"The gradient of {name}")
        return cls(name, rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape

    @functools.cached_property
    def touched(self) -> Touched:
        return Touched.of(self.gradient)

    def refuse(self, cause: str, advice: str = _ADVICE) -> NoReturn:
        raise ValueError(
            f"This optimiser cannot be applied by rows to {self.name}: {cause}. {advice}"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """An array with a table's rows along one axis, of which only the touched rows are held.

    Attributes:
        table: Whose rows they are.
        rows: The array, with the slots of `table.touched` in place of the table's rows.
        axis: The axis of the rows.
        rest: What each untouched row holds, with length 1 along `axis`, if that is known.
        zero: Whether `rest` is known to be zero.
        unmerged: While the array is only a multiple of the gradient, that multiple of each lookup's
            gradient. Plain SGD then has no need to merge repeated rows.
        reads: The numbers of the inputs that it depends on.
        always: Those of them that no `Switch` can cut it off from.
        stored_over: The state that it replaces, if `rows` have been through `as_stored` for that.
        formula: How each entry of `rows` is made, if by elementwise operations.
    """

    table: Table
    rows: jax.Array
    axis: int = 0
    rest: jax.Array | None = None
    zero: bool = False
    unmerged: list[jax.Array] | None = None
    reads: frozenset[int] = frozenset()
    always: frozenset[int] = frozenset()
    stored_over: "Part | None" = None
    formula: Formula | None = None

    def map(self, fun: Callable[[jax.Array], jax.Array], axis: int) -> "Part":
        """`fun` of the array. It must keep rows apart and zeros zero, and put rows on `axis`."""
        rest = None if self.rest is None else fun(self.rest)
        return Part(
            self.table, fun(self.rows), axis, rest, self.zero, None, self.reads, self.always
        )


class Switch(Broadcast):
    """A number made from a condition, such as `1 - emit`. Multiplying by it can clear a value."""


Value = Part | Broadcast | jax.Array


def update_by_rows(
    update: Callable[[list[jax.Array]], tuple[list[jax.Array], list[jax.Array]]],
    inputs: list[jax.Array | Rows],
    tables: list[Table | None],
) -> tuple[list[jax.Array | Rows | Updated], list[jax.Array]]:
    """Run `update([*grads, *state, *params]) -> updates, state`, where some grads are `Rows`.

    `tables` says for each input whose rows lie along its first axis, if anyone's do. For the
    `Repeats` of `train_step`, a table may be written along with its state, and come back `Updated`.
    """
    chosen = {i: table for i, table in enumerate(tables) if table}

    def on_whole_tables(given: dict[int, jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        return update([given.get(i, x) for i, x in enumerate(inputs)])  # type: ignore

    traced = trace(on_whole_tables, {i: _whole_type(inputs[i]) for i in chosen})
    jaxpr = without_dead_code(traced.jaxpr).jaxpr
    num_grads = len(traced.out.unflatten(jaxpr.outvars)[0])
    num_outs = len(jaxpr.outvars)
    merged: list[int] = []

    def run() -> list[jax.Array | Rows | Updated | None]:
        parts = {i: _as_part(i, inputs[i], table) for i, table in chosen.items()}
        outs = _run_on_parts(jaxpr, traced.closure, parts, num_grads)
        _refuse_accumulation(outs, num_grads)
        fusions = [_Fusion.of(i, outs, parts) for i in parts if i < num_grads]
        fusions = [fusion for fusion in fusions if fusion.replaced]
        writes = [write_of(i, out, parts, fusions) for i, out in enumerate(outs)]
        results = finish_in_order([*writes, *(fusion.write() for fusion in fusions)])
        for by_number in results[num_outs:]:
            results = [by_number.get(i, x) for i, x in enumerate(results[:num_outs])]
        merged.extend(i for i, x in enumerate(results) if isinstance(x, Rows) and x._is_merged)
        return results

    def write_of(i: int, out: Value, parts: dict[int, Part], fusions: list[_Fusion]) -> Write:
        if any(i in fusion.replaced or i in fusion.by_slot for fusion in fusions):
            return Write(None)
        if i in parts and i >= num_grads:
            return _state_of_table(out, parts[i], inputs[i])  # type: ignore
        if i not in parts and isinstance(out, Part):
            out.table.refuse("it keeps rows of it outside the state of that parameter")
        result = _update_of_table(out, parts[i]) if i in parts else broadcasts.full(out)  # type: ignore
        if isinstance(result, Write):
            return result
        if i >= num_grads:
            # State that is only handed on must stay the same array, or `train_step` would copy it.
            handed_on = any(jaxpr.outvars[i] is given for given in jaxpr.invars)
            return Write.unordered(result) if handed_on else Write(result)
        # A table's write waits for the sum of each dense update: here, or in `apply_updates`.
        if any(fusion.updates_table for fusion in fusions):
            return added_early(inputs[num_outs + i], result)  # type: ignore
        return Write.unordered(result)

    results = fill(pruned(run), inputs[:num_outs])
    for i in merged:  # Tracing forgets it, and `apply_updates` would sort the rows again.
        results[i] = Rows._of(results[i].indices, results[i].values, results[i].shape, merged=True)
    return results[:num_grads], results[num_grads:]


@dataclasses.dataclass(frozen=True, eq=False)
class _Fusion:
    """The outputs of one table that are written together, by their numbers.

    Attributes:
        table: Whose they are.
        replaced: Each array that is overwritten, and its new entries. The table itself has the
            number of its update.
        by_slot: The update, if it is handed back as `Rows` instead.
        updates_table: Whether the table is among `replaced`, as the last.
    """

    table: Table
    replaced: dict[int, tuple[Stored, Formula]]
    by_slot: dict[int, Formula]
    updates_table: bool = False

    @classmethod
    def of(cls, number: int, outs: list[Value], parts: dict[int, Part]) -> "_Fusion":
        """For the table whose gradient is input `number`."""
        table = parts[number].table
        own = {i: part for i, part in parts.items() if part.table is table}
        rows = {i: _rows_of(outs[i], own[i], "its result")[0] for i in own if i < len(outs)}
        replaced = {
            i: (old.formula, _formula_of(outs[i], rows[i]))
            for i, old in own.items()
            if i in rows and isinstance(old.formula, Stored) and outs[i] is not old
            if jnp.result_type(rows[i]) == old.rows.dtype
        }
        if jnp.result_type(rows[number]) != table.gradient.dtype:
            return cls(table, replaced, {})
        update = _formula_of(outs[number], rows[number])
        parameter = own[len(outs) + number].formula if len(outs) + number in own else None
        if not isinstance(table.gradient, Repeats) or not isinstance(parameter, Stored):
            return cls(table, replaced, {number: update})
        total = Applied(lambda pair: cast(pair[0] + pair[1], pair[0].dtype), [parameter, update])
        return cls(table, {**replaced, number: (parameter, total)}, {}, updates_table=True)

    def write(self) -> Write:
        """Gives the outputs by their numbers."""
        touched = self.table.touched
        formulas = dict(self.replaced.values()), list(self.by_slot.values())
        write = write_formulas(self.table.gradient, len(touched.real), *formulas)

        def finish(values: PyTree, ready: jax.Array) -> dict[int, jax.Array | Rows | Updated]:
            numbers = [*self.replaced, *self.by_slot]
            results = dict(zip(numbers, write.finish(values, ready), strict=True))
            if self.by_slot:
                update = touched.update(results[numbers[-1]])
                assert isinstance(update, Write)
                results[numbers[-1]] = update.finish(update.values, ready)
            elif self.updates_table:
                results[numbers[-1]] = Updated(results[numbers[-1]])
            return results

        return Write(write.values, finish)


def _run_on_parts(
    jaxpr: core.Jaxpr, closure: Sequence[jax.Array], parts: dict[int, Part], num_grads: int
) -> list[Value]:
    """The optimiser's outputs. Output `i` is the update or the new value of input `i`."""
    old_state = {
        var: parts[i]
        for i, var in enumerate(jaxpr.outvars)
        if i >= num_grads and i in parts and isinstance(var, core.Var)
    }

    def rule(eqn: core.JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        outs = zip(_rule(eqn, operands), eqn.outvars, strict=True)
        return [_as_stored(x, old_state[var]) if var in old_state else x for x, var in outs]

    return evaluate(jaxpr, [*closure, *parts.values()], rule)


def _whole_type(x: jax.Array | Rows) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype)


def _as_part(number: int, x: jax.Array | Rows, table: Table) -> Part:
    source = frozenset({number})
    if not isinstance(x, Rows):
        array = jnp.asarray(x)
        formula = Stored(array) if table.touched.fuses(array) else None
        return Part(table, table.touched.take(array), reads=source, always=source, formula=formula)
    # In half precision, repeats must be summed before anything rounds them.
    terms = [term.values for term in x._terms()]
    unmerged = terms if widen(terms[0]).dtype == x.dtype else None
    rest = jnp.zeros((1, *x.shape[1:]), x.dtype)
    return Part(
        table, table.touched.gradient, 0, rest, True, unmerged, source, source, None, Gradient()
    )


def _as_stored(new: Value, old: Part) -> Value:
    """New state, in the form in which it will be stored.

    An update that is computed from this form has no need of the old state. Otherwise XLA, which is
    about to overwrite the old state, would keep a copy of it.
    """
    if not isinstance(new, Part) or new is old or new.table is not old.table or new.axis != 0:
        return new
    rows = old.table.touched.as_stored(_result_rows(new, old), old.rows)
    return dataclasses.replace(new, rows=rows, stored_over=old)


def _update_of_table(out: Value, gradient: Part) -> Write | jax.Array:
    table = gradient.table
    if isinstance(out, Part) and out.table is table and out.unmerged is not None:
        return update_write(table.gradient._with_terms(out.unmerged))
    return table.touched.update(_result_rows(out, gradient))


def _state_of_table(out: Value, old: Part, array: jax.Array) -> Write:
    if out is old:
        return Write(None)
    touched = old.table.touched
    rows = _result_rows(out, old)
    if not isinstance(out, Part) or out.stored_over is not old:
        rows = touched.as_stored(rows, old.rows)
    # The dense optimiser would change the state's dtype too, as for a gradient that is wider.
    return touched.put(cast(array, rows.dtype), rows)


def _result_rows(out: Value, like: Part) -> jax.Array:
    return jnp.broadcast_to(_rows_of(out, like, "its result")[0], like.rows.shape)


def _refuse_accumulation(outs: list[Value], num_grads: int) -> None:
    """Refuse an optimiser that can both hold an update back and clear the state that holds it.

    It would release only the rows of the batch on which it happens to act.
    """
    switched = {
        i: x.table for i, x in enumerate(outs) if isinstance(x, Part) and i in x.reads - x.always
    }
    held_back = {table for i, table in switched.items() if i < num_grads}
    for i, table in switched.items():
        if i >= num_grads and table in held_back:
            table.refuse(
                "it collects gradients over several steps, as MultiSteps does, and would lose all "
                "but the last batch's rows",
                "Add the Rows of those batches instead (a + b), and make one update with the sum.",
            )


def _rule(eqn: core.JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
    part = next((x for x in inputs if isinstance(x, Part)), None)
    # A call is opened even without a part, to see the broadcast inside `zeros_like`.
    if name == "jit" and (part or not any(map(_is_sharded, eqn.outvars))):
        return evaluate(eqn.params["jaxpr"], inputs, lambda e, xs: _rule(located(e, eqn), xs))
    if name == "pvary":  # Rows may vary between devices where the whole table did not.
        return inputs  # So `broadcasts` casts operands to vary alike where it must.
    if part is None:
        return _without_parts(eqn, inputs)
    if is_custom(eqn):
        return evaluate(eqn.params["call_jaxpr"], inputs, _rule)
    if name == "cond":
        branches = [evaluate(branch, inputs[1:], _rule) for branch in eqn.params["branches"]]
        return [_choose(eqn, inputs[0], cases) for cases in zip(*branches, strict=True)]
    if name == "select_n":
        return [_choose(eqn, inputs[0], inputs[1:])]
    if name in ELEMENTWISE:
        return [_elementwise(eqn, inputs, part)]
    if name in _REDUCTIONS:
        return [_reduce(eqn, part)]
    if name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
        return [_rearrange(eqn, part)]
    return part.table.refuse(f"it applies {_where(eqn)} to the whole table")


def _without_parts(eqn: core.JaxprEqn, inputs: Sequence) -> Sequence[Value]:
    outs = broadcasts.bind(eqn, inputs)
    if eqn.primitive.name in _KEEPS_SWITCH and any(map(_is_switch, inputs)):
        return [Switch(broadcasts.full(outs[0]), broadcasts.small(outs[0]))]
    return outs


def _is_switch(x: Value) -> bool:
    if isinstance(x, Part):
        return False
    return isinstance(x, Switch) or jnp.result_type(broadcasts.full(x)) == jnp.bool_


def _rows_of(x: Value, like: Part, where: str) -> tuple[jax.Array, jax.Array | None]:
    """The touched rows of any value whose axes are those of `like`, and the rest if it is known."""
    if isinstance(x, Part):
        if x.table is not like.table or x.axis != like.axis:
            like.table.refuse(f"{where} mixes different rows")
        return x.rows, x.rest
    small = broadcasts.small(x)
    if jnp.ndim(small) == 0 or small.shape[like.axis] == 1:
        return small, small
    if like.axis or small.size == math.prod(like.table.shape):
        like.table.refuse(f"{where} needs an array of the table's size, such as noise")
    return like.table.touched.take(jnp.asarray(small)), None  # A rate for each row.


def _combine(
    eqn: core.JaxprEqn,
    fun: Callable[[Sequence[jax.Array]], jax.Array],
    inputs: Sequence[Value],
    zero: bool,
) -> Part:
    """An elementwise `fun` of the inputs, whose untouched rows are known to give `zero` or not."""
    parts = [x for x in inputs if isinstance(x, Part)]
    first = parts[0]
    rows, rests = zip(*(_rows_of(x, first, _where(eqn)) for x in inputs), strict=True)
    out = fun(rows)
    if zero:
        rest = jnp.zeros(_resized(out.shape, first.axis, 1), out.dtype)
    else:
        rest = None if any(x is None for x in rests) else fun(rests)
    reads = frozenset().union(*(x.reads for x in parts))
    always = frozenset().union(*(x.always for x in parts))
    formula = Applied(fun, [_formula_of(x, r) for x, r in zip(inputs, rows, strict=True)])
    return Part(first.table, out, first.axis, rest, zero, None, reads, always, None, formula)


def _formula_of(x: Value, rows: jax.Array) -> Formula:
    return x.formula if isinstance(x, Part) and x.formula else Computed(rows)


def _elementwise(eqn: core.JaxprEqn, inputs: list[Value], part: Part) -> Part:
    name = eqn.primitive.name
    zeros = [isinstance(x, Part) and x.zero for x in inputs]
    if name == "mul":
        zero = any(zeros)
    elif name == "div":
        zero = zeros[0]
    else:
        zero = all(zeros) and name in _KEEPS_ZERO
    out = _combine(eqn, functools.partial(broadcasts.elementwise, eqn), inputs, zero)
    if name == "mul" and any(map(_is_switch, inputs)):
        out = dataclasses.replace(out, always=frozenset())
    return dataclasses.replace(out, unmerged=_scaled_terms(eqn, inputs, part))


def _scaled_terms(eqn: core.JaxprEqn, inputs: list[Value], part: Part) -> list[jax.Array] | None:
    """The equation applied to the part's unmerged terms, if it only multiplies them by a scalar."""
    name = eqn.primitive.name
    at = next(n for n, x in enumerate(inputs) if x is part)
    others = [x for n, x in enumerate(inputs) if n != at]
    is_linear = name in ("mul", "neg") or (name == "div" and at == 0)
    if part.unmerged is None or not is_linear or any(isinstance(x, Part) for x in others):
        return None
    scales = [broadcasts.full(x) for x in others]  # type: ignore
    if any(map(jnp.ndim, scales)):
        return None
    return [broadcasts.elementwise(eqn, [*scales[:at], x, *scales[at:]]) for x in part.unmerged]


def _choose(eqn: core.JaxprEqn, which: Value, cases: Sequence[Value]) -> Value:
    def select(operands: Sequence[jax.Array]) -> jax.Array:
        return lax.select_n(*jnp.broadcast_arrays(*operands))

    if isinstance(cases[0], Part) and all(case is cases[0] for case in cases):
        return cases[0]
    if not any(isinstance(x, Part) for x in (which, *cases)):
        return lax.select_n(*map(broadcasts.full, (which, *cases)))  # type: ignore
    zero = all(isinstance(x, Part) and x.zero for x in cases)
    out = _combine(eqn, select, [which, *cases], zero)
    if isinstance(which, Part):
        return out
    # One condition for all rows is a switch: only what every case reads is always read.
    always = [x.always if isinstance(x, Part) else frozenset() for x in cases]
    return dataclasses.replace(out, always=frozenset.intersection(*always))


def _reduce(eqn: core.JaxprEqn, x: Part) -> Part | jax.Array:
    name = eqn.primitive.name
    axes = eqn.params["axes"]
    reduce = getattr(lax, name)
    dtype = x.rows.dtype
    if x.axis not in axes:
        axis = x.axis - sum(a < x.axis for a in axes)
        return x.map(lambda rows: cast(reduce(widen(rows), axes), dtype), axis)
    if x.rest is None:
        x.table.refuse(f"{_where(eqn)} reduces over all rows of its parameters or state")
    rows = widen(x.rows)
    rest = widen(x.rest)
    real = x.table.touched.real
    num_untouched = x.table.shape[0] - jnp.sum(real)
    if name == "reduce_sum" and not x.zero:
        rest *= num_untouched.astype(rest.dtype)
    identity = jnp.asarray(_identity(name, rows.dtype), rows.dtype)
    real = real.reshape(_resized((1,) * rows.ndim, x.axis, real.size))
    touched = reduce(jnp.where(real, rows, identity), axes)
    untouched = reduce(jnp.where(num_untouched > 0, rest, identity), axes)
    return cast(reduce(jnp.stack([touched, untouched]), (0,)), dtype)


def _identity(reduction: str, dtype: jnp.dtype) -> float:
    """The value that leaves a reduction unchanged."""
    if reduction in ("reduce_sum", "reduce_or"):
        return 0
    if dtype == jnp.bool_:
        return reduction != "reduce_max"
    if reduction == "reduce_and":
        return jnp.invert(jnp.zeros((), dtype))  # type: ignore
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if reduction == "reduce_max" else jnp.iinfo(dtype).max
    return -jnp.inf if reduction == "reduce_max" else jnp.inf


def _rearrange(eqn: core.JaxprEqn, x: Part) -> Part:
    """A change of shape, which must leave the table's rows along one axis of their own."""
    name = eqn.primitive.name
    if name == "transpose":
        order = list(eqn.params["permutation"])
        return x.map(lambda rows: lax.transpose(rows, order), order.index(x.axis))
    old = eqn.invars[0].aval.shape  # type: ignore
    new = eqn.outvars[0].aval.shape  # type: ignore
    if name == "broadcast_in_dim":
        kept = eqn.params["broadcast_dimensions"]
        candidates = [kept[x.axis]]
        reshape = functools.partial(lax.broadcast_in_dim, broadcast_dimensions=kept)
    else:
        in_order = name == "squeeze" or eqn.params.get("dimensions") is None
        before = math.prod(old[: x.axis])
        candidates = [a for a in range(len(new)) if in_order and math.prod(new[:a]) == before]
        reshape = jnp.reshape
    axis = next((a for a in candidates if new[a] == old[x.axis]), None)
    if axis is None:
        x.table.refuse(f"{_where(eqn)} mixes different rows")
    return x.map(lambda rows: reshape(rows, _resized(new, axis, rows.shape[x.axis])), axis)


def _is_sharded(var: core.Var) -> bool:
    return any(var.aval.sharding.spec)  # type: ignore


def _where(eqn: core.JaxprEqn) -> str:
    return f"`{eqn.primitive.name}` at {source_line(eqn)}"


def _resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
