"""Make a `Body` of a traced function: evaluate its jaxpr in one slot of a map.

Most equations go back to JAX as they came, and `vmap` batches them. Two kinds need help: custom
derivative rules (see `_custom_rules.py`), and a `cond` that reads inner lists.
"""

import functools
from collections.abc import Sequence

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import ArrayLike

from functad.core import abstract, descend, evaluate
from functad.seq import _roles, _scope
from functad.seq._batched import are_batched
from functad.seq._custom_rules import Rules, apply_by_slot, find_columns, has_collective
from functad.seq._roles import Role
from functad.seq._slots import Body, run_if


def body_of(
    jaxpr: core.ClosedJaxpr, roles: Sequence[Role | None], column_out: Sequence[bool]
) -> Body:
    """Call this at the depth at which the jaxpr will run."""
    depth = _scope.depth()
    rules = Rules.of(jaxpr) if depth else Rules()
    is_column = [role == _roles.column_of(depth) for role in roles]

    def fun(real: ArrayLike, *inputs: jax.Array) -> list[jax.Array]:
        if depth == 0:  # Outside every map there is no `vmap` of ours to help.
            return evaluate(jaxpr, inputs)
        columns = set()
        if rules.equations and (any(is_column) or any(map(has_collective, jaxpr.eqns))):
            columns = find_columns(rules, jaxpr, is_column, are_batched(inputs))
        return evaluate(jaxpr, inputs, functools.partial(_apply, rules, columns, real))

    out = [abstract(aval) for aval in jaxpr.out_avals]
    return Body(fun, jaxpr, bool(rules.equations), roles, column_out, out)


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
