"""Apply a pass's rule inside `jit`, `scan`, `cond`, `jax.checkpoint` and functad's loops.

The equation is written again with the public function that made it, so the rule may close over
values from outside, which the equation did not have as operands.
"""

import functools
from collections.abc import Sequence

import jax
from jax.extend import core
from jax.extend.core import primitives

from functad.core import _compat as compat
from functad.core._jaxpr import Rule, evaluate
from functad.core._loop import Loop, bind_loop, loop_p


def can_descend(eqn: core.JaxprEqn) -> bool:
    """Whether `descend` takes this equation."""
    # The `cond` of `lax.platform_dependent` is resolved while compiling, and must stay as it is.
    # A recording loop belongs to a derivative that has already been taken.
    fixed = eqn.params.get("branches_platforms") or eqn.params.get("recording") is not None
    return eqn.primitive in _DESCENTS and not fixed


def descend(eqn: core.JaxprEqn, inputs: Sequence[jax.Array], rule: Rule) -> list[jax.Array]:
    """The results of the equation, with `rule` giving those of each equation in its body."""
    return _DESCENTS[eqn.primitive](eqn, list(inputs), rule)


def _jit(eqn: core.JaxprEqn, inputs: list[jax.Array], rule: Rule) -> list[jax.Array]:
    return evaluate(eqn.params["jaxpr"], inputs, rule)


def _checkpoint(eqn: core.JaxprEqn, inputs: list[jax.Array], rule: Rule) -> list[jax.Array]:
    body = functools.partial(evaluate, eqn.params["jaxpr"], rule=rule)
    prevent_cse = bool(eqn.params["prevent_cse"])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(inputs)


def _cond(eqn: core.JaxprEqn, inputs: list[jax.Array], rule: Rule) -> list[jax.Array]:
    branches = [functools.partial(evaluate, branch, rule=rule) for branch in eqn.params["branches"]]
    return jax.lax.switch(inputs[0], branches, inputs[1:])


def _scan(eqn: core.JaxprEqn, inputs: list[jax.Array], rule: Rule) -> list[jax.Array]:
    num_consts, num_carry = compat.scan_counts(eqn)
    consts = inputs[:num_consts]
    init = inputs[num_consts : num_consts + num_carry]
    xs = inputs[num_consts + num_carry :]

    def step(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = evaluate(eqn.params["jaxpr"], [*consts, *carry, *x], rule)
        return results[:num_carry], results[num_carry:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = jax.lax.scan(step, init, xs, **options)
    return [*carry, *ys]


def _loop(eqn: core.JaxprEqn, inputs: list[jax.Array], rule: Rule) -> list[jax.Array]:
    loop = Loop(**eqn.params)
    consts, init, xs = loop.split(inputs)

    def step(i: jax.Array, state: list[jax.Array], x: list[jax.Array]) -> tuple[list, list]:
        results = evaluate(loop.body, [*consts, i, *state, *x], rule)
        return results[: loop.num_state], results[loop.num_state :]

    until = loop.until and functools.partial(loop.is_done, consts)
    state, ys = bind_loop(step, init, xs, loop.schedule, until=until, bits=loop.bits)
    return [*state, *ys]


_DESCENTS = {
    loop_p: _loop,
    primitives.jit_p: _jit,
    primitives.remat_p: _checkpoint,
    primitives.cond_p: _cond,
    primitives.scan_p: _scan,
}
