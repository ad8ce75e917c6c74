"""Make a `Body` of a traced function: evaluate its jaxpr in one slot of a map.

Most equations go back to JAX as they came, and `vmap` batches them. Four kinds need help: custom
derivative rules (see `_custom_rules.py`), a `cond` that reads inner lists, whatever reads a large
array of the enclosing item (see `_repeated.py`), and dense layers (see `_products.py`).
"""

import functools
from collections.abc import Sequence

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import ArrayLike

from functad.core import abstract, descend, evaluate
from functad.seq import _repeated, _roles, _scope
from functad.seq._batched import are_batched
from functad.seq._collective import collective_p
from functad.seq._custom_rules import Rules, apply_by_slot, find_columns, has_collective
from functad.seq._products import evaluate_with_products
from functad.seq._repeated import Repeated, Value, copied, has_repeated
from functad.seq._roles import Role
from functad.seq._slots import Body, run_if


def body_of(
    jaxpr: core.ClosedJaxpr, roles: Sequence[Role | None], column_out: Sequence[bool]
) -> Body:
    """Call this at the depth at which the jaxpr will run."""
    depth = _scope.depth()
    rules = Rules.of(jaxpr) if depth else Rules()
    is_column = [role == _roles.column_of(depth) for role in roles]

    def fun(real: ArrayLike, *inputs: Value) -> list[jax.Array]:
        if depth == 0:  # Outside every map there is no `vmap` of ours to help.
            return evaluate(jaxpr, inputs)
        columns = set()
        if rules.equations and (any(is_column) or any(map(has_collective, jaxpr.eqns))):
            batched = are_batched([x.row if isinstance(x, Repeated) else x for x in inputs])
            columns = find_columns(rules, jaxpr, is_column, batched)
        rule = functools.partial(_apply_to_values, rules, columns, real)
        of_lists = [x for x, role in zip(inputs, roles, strict=True) if role]
        return [copied(x) for x in evaluate_with_products(jaxpr, inputs, of_lists, rule)]

    out = [abstract(aval) for aval in jaxpr.out_avals]
    return Body(fun, jaxpr, bool(rules.equations), roles, column_out, out, takes_repeated=depth > 0)


def _apply_to_values(
    rules: Rules, columns: set[core.Var], real: ArrayLike, eqn: core.JaxprEqn, inputs: list[Value]
) -> Sequence[Value]:
    """As `_apply`, where an input may be a `Repeated`."""
    if has_repeated(inputs):
        if eqn.primitive is primitives.jit_p:
            rule = functools.partial(_apply_to_values, rules, columns, real)
            return evaluate(eqn.params["jaxpr"], inputs, rule)
        if eqn.primitive is collective_p and eqn.params["op"].takes_repeated:
            second = real if eqn in rules.equations else inputs[1]
            return _repeated.pass_on(eqn.params["op"], [inputs[0], second, *inputs[2:]])  # type: ignore
        if not (eqn in rules.equations or eqn.effects or has_collective(eqn)):
            return _repeated.apply(eqn, inputs)
    return _apply(rules, columns, real, eqn, [copied(x) for x in inputs])


def _apply(
    rules: Rules,
    columns: set[core.Var],
    real: ArrayLike,
    eqn: core.JaxprEqn,
    inputs: list[jax.Array],
) -> list[jax.Array]:
    if eqn.primitive is primitives.jit_p and has_collective(eqn):  # It may hold such a `cond`.
        return descend(eqn, inputs, functools.partial(_apply, rules, columns, real))
    if eqn.primitive is primitives.cond_p and has_collective(eqn) and are_batched(inputs[:1])[0]:
        return _cond_by_slot(eqn, columns, real, inputs)
    return apply_by_slot(rules, columns, real, eqn, inputs)


def _cond_by_slot(
    eqn: core.JaxprEqn, columns: set[core.Var], real: ArrayLike, inputs: list[jax.Array]
) -> list[jax.Array]:
    """Run each branch in the slots that take it. `vmap` would give every slot its own columns."""
    index, *operands = inputs
    column = _roles.column_of(_scope.depth())
    roles = [column if isinstance(v, core.Var) and v in columns else None for v in eqn.invars[1:]]
    results = [
        run_if(body_of(branch, roles, [False] * len(eqn.outvars)), index == i, operands, real)
        for i, branch in enumerate(eqn.params["branches"])
    ]
    return [jax.lax.select_n(index, *cases) for cases in zip(*results, strict=True)]
