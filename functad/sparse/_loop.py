"""Follow tables into `fd.loop` and `fd.scan`."""

from typing import Any

import jax
from jax import Array
from jax.extend import core

from functad.core import Loop, bind_loop
from functad.sparse._rewrite import Probes, Rewrite, Sites


def loop_rule(rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Any:
    """The same loop round a rewritten body. Each step's probes are xs, and its rows are ys."""
    loop = Loop(**eqn.params)
    if loop.recording is not None:  # A derivative has been taken, and its tape holds no rows.
        return None
    consts, state, xs = loop.split(inputs)
    _, state_atoms, xs_atoms = loop.split(eqn.invars)
    stacked = isinstance(probes, dict)

    def shifted(ids: Sites, sign: int) -> Sites:
        """A step that `until` skips gives zeros, so ids travel as distances from "no row"."""
        return {key: x + sign * rewrite.counts[key[-1]] for key, x in ids.items()}

    def step(i: Array, state: list[Array], entry: Any) -> tuple[list[Array], Any]:
        x, own = entry
        outs, ids = rewrite.run(loop.body, [*consts, i, *state, *x], own if stacked else probes)
        outs = rewrite.densify(eqn, outs, loop.body.jaxpr.outvars)
        return outs[: loop.num_state], (outs[loop.num_state :], shifted(ids, -1))

    def is_done(state: list[Array]) -> jax.Array:
        return rewrite.run(loop.until, [*consts, *state], None)[0][0]

    last, (ys, ids) = bind_loop(
        step,
        rewrite.densify(eqn, state, state_atoms),
        (rewrite.densify(eqn, xs, xs_atoms), probes if stacked else None),
        loop.schedule,
        until=loop.until and is_done,
        bits=loop.bits,
    )
    return [*last, *ys], shifted(ids, 1)
