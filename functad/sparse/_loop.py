"""Row-sparse lookups inside `fd.loop`: above `sparse` and `loops`, since it needs both."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from functad.core import only
from functad.loops import Keep, find, run
from functad.sparse._control import Carry, untouched
from functad.sparse._rewrite import Probes, Rewrite, Sites
from functad.sparse._view import is_view


def loop_rule(rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Any:
    """The loop as a scan of checkpointed steps, which also keeps one state a step."""
    if (loop := find(eqn)) is None:
        return None
    fixed, atoms = len(inputs) - len(loop.keep), eqn.outvars[: len(loop.keep)]
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]  # type: ignore
    counter = jax.ShapeDtypeStruct((), jnp.int32)
    body = jax.make_jaxpr(loop.body)(shapes[:fixed], counter, shapes[fixed:])
    until = loop.until and jax.make_jaxpr(loop.until)(shapes[:fixed], shapes[fixed:])
    same = [atom if how is Keep.ONCE else None for atom, how in zip(atoms, loop.keep, strict=True)]
    carry, consts = Carry(rewrite, eqn, inputs[fixed:], same, atoms), inputs[:fixed]
    stacked = isinstance(probes, dict)

    def advance(state: list[Any], i: Any, probes: Probes) -> tuple[list[Any], Sites]:
        outs, ids = rewrite.run(body, [*consts, i, *carry.fill(state)], probes)
        return carry.drop(outs), ids

    def step(state: list[Any], given: Any) -> tuple[list[Any], Sites]:
        go = lambda: advance(state, given[0], given[1] if stacked else probes)
        if not until:
            return go()
        done = rewrite.run(until, [*consts, *carry.fill(state)], None)[0][0]
        return lax.cond(done, lambda: (state, untouched(rewrite, jax.eval_shape(go)[1])), go)

    xs = lax.iota(jnp.int32, loop.steps), probes if stacked else None
    state, ids = lax.scan(jax.checkpoint(step, prevent_cse=False), carry.init, xs)  # type: ignore
    if not loop.checkpoints and not loop.checked:
        return carry.fill(state), ids

    # To keep less, run the loop's own sweeps. The scan above then serves only to find the rows.
    # These functions outlive this trace, so all that they read must come in as constants.
    views = only(inputs[fixed:], carry.fixed)
    flat, treedef = jax.tree.flatten((consts, views, probes, rewrite.spare))
    rules, counts = rewrite.rules, rewrite.counts

    def call(jaxpr: Any, flat: list[Any], counter: list[Any], state: list[Any]) -> list[Any]:
        consts, views, probes, spare = treedef.unflatten(flat)
        if stacked and counter:
            probes = {key: x[counter[0]] for key, x in probes.items()}
        full = [x if view is None else view for x, view in zip(state, views, strict=True)]
        args = [*consts, *map(jnp.int32, counter), *full]
        outs = Rewrite(rules, counts, spare).run(jaxpr, args, probes if counter else None)[0]
        if not counter:
            return outs
        outs = [x if view is None else old for x, old, view in zip(outs, state, views, strict=True)]
        return [x.dense() if is_view(x) else x for x in outs]

    sweeps = dataclasses.replace(
        loop,
        body=lambda flat, i, state: call(body, flat, [i], state),
        until=until and (lambda flat, state: call(until, flat, [], state)[0]),
    )
    init = [
        jnp.zeros((), t) if x is None else x for x, t in zip(carry.init, loop.dtypes, strict=True)
    ]
    state, strays = run(sweeps, flat, init)  # type: ignore
    return [*carry.fill(carry.drop(state)), *strays], ids
