"""Apply the backward rule of a `custom_vjp` inside a map as a Python loop would: once an element.

Left to itself, `vmap` does something else in three cases:

- It runs the rule in padding slots too, and adds their gradients to that of a shared argument. A
  user's rule may return a nonzero gradient for a zero cotangent.
- If no argument differs by slot, it runs the rule once, on the sum of the cotangents. Clipping a
  sum is not the same as clipping its terms.
- If one result is shared and another is not, it counts the shared one's cotangent once a slot. The
  columns of an inner list are such shared results.

None of that matters for a rule that is linear and has one result, which is left to JAX. Any other
becomes a collective, so that we can `vmap` its two passes ourselves: every slot gets its own
cotangents, and only the gradients of real slots are summed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import (
    abstract,
    can_descend,
    descend,
    evaluate,
    fill,
    gate,
    has_linear_rule,
    only,
    rebind,
    within,
)
from functad.seq import _scope
from functad.seq._batched import are_batched, report_batched
from functad.seq._collective import Collective, TrialAxis, by_slot, collective_p, sum_slots
from functad.seq._columns import zero_unless
from functad.tree import PyTree, is_inexact


@dataclasses.dataclass
class Rules:
    """The equations of a jaxpr that `vmap` would get wrong, and those that enclose one."""

    equations: set[core.JaxprEqn] = dataclasses.field(default_factory=set)
    linear: set[core.JaxprEqn] = dataclasses.field(default_factory=set)
    """Those of them whose rule is linear, and so gives zero in a padding slot."""

    @staticmethod
    def of(jaxpr: core.ClosedJaxpr) -> "Rules":
        rules = Rules()
        rules._search(jaxpr.jaxpr)
        return rules

    def _search(self, jaxpr: core.Jaxpr) -> bool:
        found = [eqn for eqn in jaxpr.eqns if self._needs_help(eqn)]
        self.equations.update(found)
        return bool(found)

    def _needs_help(self, eqn: core.JaxprEqn) -> bool:
        if eqn.primitive is collective_p:
            return eqn.params["op"].needs_real
        if _is_rule(eqn):
            if not has_linear_rule(eqn):
                return True
            self.linear.add(eqn)
            return sum(is_inexact(v.aval) for v in eqn.outvars) > 1
        if eqn.primitive.name == "functad_torch":  # PyTorch code may have such a rule inside.
            return True
        if eqn.primitive in (primitives.custom_jvp_call_p, primitives.while_p):
            return False  # A backward pass never reaches the rules inside these.
        return any([self._search(inner) for inner in core.jaxprs_in_params(eqn.params)])


def _is_rule(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is primitives.custom_vjp_call_p


def has_collective(eqn: core.JaxprEqn) -> bool:
    return any(inner.primitive is collective_p for inner in within(eqn))


def apply_by_slot(
    rules: Rules,
    columns: set[core.Var],
    real: ArrayLike,
    eqn: core.JaxprEqn,
    inputs: list[jax.Array],
) -> list[jax.Array]:
    """The results of an equation in one slot. `columns` is from `find_columns`."""
    if eqn not in rules.equations:
        return rebind(eqn, inputs)
    if eqn.primitive is collective_p:
        return rebind(eqn, [inputs[0], real, *inputs[2:]])
    if can_descend(eqn):
        return descend(eqn, inputs, functools.partial(apply_by_slot, rules, columns, real))
    # This is the `custom_vjp` itself, or a primitive that we cannot enter and so treat as one rule.
    column_in = [isinstance(v, core.Var) and v in columns for v in eqn.invars]
    column_out = [v in columns for v in eqn.outvars]
    run = functools.partial(_run, _Rule(eqn, _scope.depth(), column_in, column_out))
    out = [abstract(v.aval) for v in eqn.outvars]  # type: ignore
    op = Collective(run, _scope.depth(), [False, False, *column_in], column_out, out)
    # Without `real`, a rule on shared arguments alone is not batched, and runs once.
    return op(np.int32(0), True if eqn in rules.linear else real, *inputs)


def find_columns(
    rules: Rules, jaxpr: core.ClosedJaxpr, is_column: Sequence[bool], batched: Sequence[bool]
) -> set[core.Var]:
    """Which operands and results of the `rules` are columns, given that for the jaxpr's inputs.

    A column is made from columns, and does not differ by slot. `vmap` can follow both properties
    through any primitive, so we trace one for each, and see what it batches.
    """
    from_columns = _reached(rules, jaxpr, is_column, TrialAxis(columns=True))
    return from_columns and from_columns - _reached(rules, jaxpr, batched, TrialAxis(columns=False))


def _reached(
    rules: Rules, jaxpr: core.ClosedJaxpr, sources: Sequence[bool], axis: TrialAxis
) -> set[core.Var]:
    reached: set[core.Var] = set()

    def watch(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        if eqn not in rules.equations:
            return rebind(eqn, inputs)
        results = descend(eqn, inputs, watch) if can_descend(eqn) else rebind(eqn, inputs)

        def record(batched: list[bool]) -> None:
            pairs = zip([*eqn.invars, *eqn.outvars], batched, strict=True)
            reached.update(v for v, flag in pairs if flag and isinstance(v, core.Var))

        report_batched([*inputs, *results], record)
        return results

    def run(inputs: list[jax.Array]) -> None:
        evaluate(jaxpr, inputs, watch)

    pairs = zip(jaxpr.in_avals, sources, strict=True)
    inputs = [abstract(x, (1, *x.shape) if flag else x.shape) for x, flag in pairs]
    jax.eval_shape(jax.vmap(run, (_axes(sources),), axis_name=axis, axis_size=1), inputs)
    return reached


class _Rule(NamedTuple):
    eqn: core.JaxprEqn
    depth: int
    column_in: list[bool]
    column_out: list[bool]


class _Split(NamedTuple):
    """A list of values, as two lists with holes: those that differ by slot, and the others."""

    each: PyTree
    shared: PyTree

    @staticmethod
    def of(values: Sequence[jax.Array], batched: Sequence[bool]) -> "_Split":
        return _Split(only(values, batched), only(values, [not flag for flag in batched]))

    def merged(self) -> list[jax.Array]:
        return fill(self.each, self.shared)


_SPLIT_AXES = _Split(each=0, shared=None)


def _axes(batched: Sequence[bool]) -> list[int | None]:
    return [0 if flag else None for flag in batched]


def _wanted(eqn: core.JaxprEqn, perturbed: Sequence[bool]) -> list[bool]:
    """The operands to differentiate, given those for which a gradient is asked.

    JAX keeps one structure of residuals for a `custom_vjp`, even if its jaxpr is differentiated in
    several ways. So we take all floats, except where the rule could tell the difference: one with
    `symbolic_zeros` sees what is perturbed, and any rule refuses a gradient for its closure.
    """
    if any(inner.params.get("symbolic_zeros") for inner in within(eqn) if _is_rule(inner)):
        exact = len(perturbed)
    else:
        exact = eqn.params["num_consts"] if _is_rule(eqn) else 0
    return [is_inexact(v.aval) and (i >= exact or perturbed[i]) for i, v in enumerate(eqn.invars)]


def _run(rule: _Rule, size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
    """The equation in all slots, as a `custom_vjp` from outside the `vmap`."""
    eqn = rule.eqn
    real = by_slot(operands[1], batched[1], size)
    batched = batched[2:]
    out_axes = _axes([not column for column in rule.column_out])
    name = _scope.MapAxis(rule.depth, outer=_scope.depth())

    def over_slots(fun: Callable, in_axes: tuple, out_axes: PyTree, *args: PyTree) -> PyTree:
        with _scope.at_depth(rule.depth):  # JAX may call our two passes after the map has ended.
            return jax.vmap(fun, in_axes, out_axes, name, size)(*args)

    def own_results(real: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        """The gate batches a result wherever `real` is, in the maps further out too."""
        pairs = zip(results, rule.column_out, strict=True)
        return [gate(real, x) if is_inexact(x) and not column else x for x, column in pairs]

    def primal(real: jax.Array, inputs: list[jax.Array]) -> list[jax.Array]:
        def one_slot(real: jax.Array, inputs: list[jax.Array]) -> list[jax.Array]:
            return own_results(real, rebind(eqn, inputs))

        return over_slots(one_slot, (0, _axes(batched)), out_axes, real, inputs)

    def forward(real: CustomVJPPrimal, primals: list[CustomVJPPrimal]) -> tuple[list, PyTree]:
        wanted = _wanted(eqn, [x.perturbed for x in primals])

        def one_slot(real: jax.Array, inputs: list[jax.Array]) -> tuple[list, _Split, Callable]:
            results, pullback = jax.vjp(
                lambda chosen: rebind(eqn, fill(chosen, inputs)), only(inputs, wanted)
            )
            residuals, treedef = jax.tree.flatten(pullback)
            saved = _Split.of(residuals, are_batched(residuals))
            return own_results(real, results), saved, jax.tree_util.Partial(treedef.unflatten)

        inputs = [x.value for x in primals]
        results, saved, rebuild = over_slots(
            one_slot, (0, _axes(batched)), (out_axes, _SPLIT_AXES, None), real.value, inputs
        )
        return results, (real.value, saved, rebuild)

    def backward(residuals: PyTree, cotangents: list[jax.Array]) -> tuple[None, list]:
        real, saved, rebuild = residuals
        zeros = [ad.Zero(v.aval.to_tangent_aval()) for v in eqn.outvars]
        given = only(cotangents, [not isinstance(x, SymbolicZero) for x in cotangents])

        def one_slot(real: jax.Array, saved: _Split, given: list[jax.Array]) -> _Split:
            (gradients,) = rebuild(saved.merged())(fill(given, zeros))
            varies = are_batched([0.0 if x is None else x for x in gradients])
            each = [flag or not column for flag, column in zip(varies, rule.column_in, strict=True)]
            found = _Split.of(gradients, each)
            return found._replace(each=jax.tree.map(lambda x: zero_unless(real, x), found.each))

        found = over_slots(one_slot, (0, _SPLIT_AXES, out_axes), _SPLIT_AXES, real, saved, given)
        pairs = zip(found.each, batched, strict=True)
        summed = [x if x is None or flag else sum_slots(x) for x, flag in pairs]
        return None, fill(summed, found.shared)

    call = jax.custom_vjp(primal)
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(real, operands[2:])
