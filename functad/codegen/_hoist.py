"""Take out of a cell the work on shared values that XLA should do once, before the kernel.

The compiler computes scalars that all cells share only once in any case. What moves here is work on
large arrays, such as normalising weights, and operations that the compiler lacks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.codegen._scalarize import can_hold, has_rule
from functad.core import abstract, compat, evaluate, rebind, uses, within, without_dead_code

_LARGE = 96
_FREE = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "iota")


class Hoisted(NamedTuple):
    """`cell(*shared, *before(*shared), *rest)` equals the original `jaxpr(*shared, *rest)`."""

    before: core.ClosedJaxpr
    cell: core.ClosedJaxpr


def hoist(jaxpr: core.ClosedJaxpr, num_shared: int) -> Hoisted | None:
    """Split a jaxpr whose first inputs are shared by all cells, if there is anything to move."""
    closed = _inlined(jaxpr, num_shared)
    inner = closed.jaxpr
    uniform = {*inner.constvars, *inner.invars[:num_shared]}
    movable, moved = [], set()
    for n, eqn in enumerate(inner.eqns):
        # A backward rule must see each cell's cotangent, not their sum.
        if not uses(eqn, "custom_vjp_call") and uniform.issuperset(_variables(eqn.invars)):
            uniform.update(eqn.outvars)
            movable.append(eqn)
            if _is_worth_moving(eqn):
                moved.add(n)
    if not moved:
        return None
    staying = [eqn for n, eqn in enumerate(inner.eqns) if n not in moved]
    read = {v for eqn in staying for v in _variables(eqn.invars)} | set(_variables(inner.outvars))
    passed = [v for n in sorted(moved) for v in inner.eqns[n].outvars if v in read]
    shared, rest = inner.invars[:num_shared], inner.invars[num_shared:]
    info = inner.debug_info.with_unknown_names()

    def part(invars: list[Any], eqns: list[Any], outvars: list[Any]) -> core.ClosedJaxpr:
        new = core.Jaxpr(inner.constvars, invars, outvars, eqns, inner.effects, info)
        return without_dead_code(core.ClosedJaxpr(new, closed.consts))

    cell = part([*shared, *passed, *rest], staying, inner.outvars)
    return Hoisted(part(list(shared), movable, passed), cell)


def _variables(atoms: Any) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_worth_moving(eqn: core.JaxprEqn) -> bool:
    if not all(map(has_rule, within(eqn))):
        return True
    if eqn.primitive.name == "random_unwrap":
        return True
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(can_hold(x) for x in avals if _is_plain(x)):
        return True
    # Computed integers are likely to be indices, which are cheapest as constants in the kernel.
    large = any(x.size >= _LARGE and x.dtype.kind in "fV" for x in avals if _is_plain(x))
    return large and eqn.primitive.name not in _FREE


def _is_plain(aval: Any) -> bool:
    return not jnp.issubdtype(aval.dtype, jax.dtypes.extended)


def _inlined(jaxpr: core.ClosedJaxpr, num_shared: int) -> core.ClosedJaxpr:
    """The jaxpr without its calls of `jit`, each of which may mix shared values and others.

    A shared random key is taken apart and put together again, so that a kernel gets its integers.
    """

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "jit":
            return evaluate(eqn.params["jaxpr"], operands, rule)
        return rebind(eqn, operands)

    def rebuilt(x: Any) -> Any:
        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        return jax.random.wrap_key_data(jax.random.key_data(x), impl=jax.random.key_impl(x))

    def run(*xs: Any) -> list[Any]:
        return evaluate(jaxpr, [*map(rebuilt, xs[:num_shared]), *xs[num_shared:]], rule)

    traced = jax.make_jaxpr(run)(*map(abstract, jaxpr.in_avals))
    return without_dead_code(compat.closed(traced))
