"""Follow tables into `checkpoint`, `scan`, `cond`, `while` and `custom_jvp`.

Each rule builds the same construct again round a rewritten body. The new body closes over the views
and takes its share of the probes, and it returns the corners that it touched beside its outputs.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import primitives

from functad.core import Loop, bind_loop, compat, fill, loop_p, only, rebind
from functad.sparse._rewrite import Outcome, Probes, Rewrite, Rule, Sites, Value, below, within
from functad.sparse._view import View, is_view
from functad.tree import is_inexact

State = list[jax.Array | None]
"""A loop's carry, with `None` for each view that is closed over instead."""


def _run_to_arrays(
    rewrite: Rewrite,
    eqn: core.JaxprEqn,
    body: core.ClosedJaxpr | core.Jaxpr,
    inputs: Sequence[Value],
    probes: Probes,
) -> tuple[list[jax.Array], Sites]:
    """Run a body whose outputs cannot be views."""
    outs, corners = rewrite.run(body, inputs, probes)
    return rewrite.densify(eqn, outs, compat.closed(body).jaxpr.outvars), corners


def _checkpoint(
    rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes
) -> Outcome:
    def body() -> Outcome:
        return _run_to_arrays(rewrite, eqn, eqn.params["jaxpr"], inputs, probes)

    prevent_cse = bool(eqn.params["prevent_cse"])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])()  # type: ignore


class Carry:
    """A loop's carry. A view that the body hands on untouched is left out, and so stays a view.

    `ins` and `outs` are the body's variables for the carry.
    """

    def __init__(
        self,
        rewrite: Rewrite,
        eqn: core.JaxprEqn,
        values: Sequence[Value],
        ins: Sequence[core.Var | None],
        outs: Sequence[core.Var | core.Literal],
    ) -> None:
        self.rewrite = rewrite
        self.eqn = eqn
        self.values = values
        self.atoms = outs
        self.fixed = [is_view(x) and i is o for x, i, o in zip(values, ins, outs, strict=True)]
        self.init = self.drop(values)

    def drop(self, values: Sequence[Value]) -> State:
        moving = only(values, [not fixed for fixed in self.fixed])
        return self.rewrite.densify(self.eqn, moving, self.atoms)

    def fill(self, state: State) -> list[Value]:
        return fill(state, self.values)


def _scan(rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes) -> Outcome:
    """Each step's probes are further xs, and its corners further ys."""
    jaxpr = eqn.params["jaxpr"]
    body = compat.closed(jaxpr).jaxpr
    num_consts, num_carry = compat.scan_counts(eqn)
    first_x = num_consts + num_carry
    carried = slice(num_consts, first_x)
    carry = Carry(rewrite, eqn, inputs[carried], body.invars[carried], body.outvars[:num_carry])
    stacked = probes if isinstance(probes, dict) else None

    def step(state: State, given: tuple[list[jax.Array], Sites | None]) -> tuple[State, Outcome]:
        xs, own_probes = given
        args = [*inputs[:num_consts], *carry.fill(state), *xs]
        outs, corners = rewrite.run(jaxpr, args, probes if stacked is None else own_probes)
        ys = rewrite.densify(eqn, outs[num_carry:], body.outvars[num_carry:])
        return carry.drop(outs[:num_carry]), (ys, corners)

    xs = rewrite.densify(eqn, inputs[first_x:], eqn.invars[first_x:])
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    if xs:  # `scan` takes a symbolic length only from its xs.
        del options["length"]
    state, (ys, corners) = lax.scan(step, carry.init, (xs, stacked), **options)
    return [*carry.fill(state), *ys], corners


def _loop(
    rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes
) -> Outcome | None:
    """`fd.loop` and `fd.scan`, as `_scan` does it. The loop keeps its checkpoints."""
    loop = Loop(**eqn.params)
    if loop.recording is not None:  # A derivative has been taken, and its tape holds no rows.
        return None
    consts, state, xs = loop.split(inputs)
    _, state_atoms, xs_atoms = loop.split(eqn.invars)
    stacked = isinstance(probes, dict)

    def shifted(corners: Sites, sign: int) -> Sites:
        """A step that `until` skips gives zeros, so corners travel as offsets from padding."""
        return {key: x + sign * rewrite.counts[key[-1]] for key, x in corners.items()}

    def step(i: jax.Array, state: list[jax.Array], entry: tuple) -> tuple[list[jax.Array], Outcome]:
        x, own = entry
        outs, corners = rewrite.run(loop.body, [*consts, i, *state, *x], own if stacked else probes)
        outs = rewrite.densify(eqn, outs, loop.body.jaxpr.outvars)
        return outs[: loop.num_state], (outs[loop.num_state :], shifted(corners, -1))

    def is_done(state: list[jax.Array]) -> jax.Array:
        return rewrite.run(loop.until, [*consts, *state], None)[0][0]  # type: ignore

    last, (ys, corners) = bind_loop(
        step,
        rewrite.densify(eqn, state, state_atoms),
        (rewrite.densify(eqn, xs, xs_atoms), probes if stacked else None),
        loop.schedule,
        until=loop.until and is_done,
        bits=loop.bits,
    )
    return [*last, *ys], shifted(corners, 1)


def untouched(rewrite: Rewrite, like: Sites) -> Sites:
    """The corners of lookups that did not run: all padding."""
    return {key: jnp.full_like(x, rewrite.counts[key[-1]]) for key, x in like.items()}


def _cond(rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes) -> Outcome:
    """Each branch returns corners for the lookups of all, since their types must agree."""
    index, *operands = inputs
    bodies = eqn.params["branches"]

    def branch(n: int, all_sites: Sites) -> Outcome:
        outs, corners = _run_to_arrays(rewrite, eqn, bodies[n], operands, below(probes, n))
        return outs, untouched(rewrite, all_sites) | within(n, corners)

    all_sites: Sites = {}
    for n in range(len(bodies)):
        all_sites |= jax.eval_shape(functools.partial(branch, n, {}))[1]
    return lax.switch(index, [functools.partial(branch, n, all_sites) for n in range(len(bodies))])


def _while(rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes) -> Outcome:
    """JAX has no reverse mode for `while`, so its lookups touch no row.

    They share the spare probe. If the loss needs their derivative, JAX then raises the same error
    as for a dense gradient. Without a probe, that part of the gradient would silently be lost.
    """
    cond_end = eqn.params["cond_nconsts"]
    body_end = cond_end + eqn.params["body_nconsts"]
    body = compat.closed(eqn.params["body_jaxpr"]).jaxpr
    carried = body.invars[eqn.params["body_nconsts"] :]
    carry = Carry(rewrite, eqn, inputs[body_end:], carried, body.outvars)

    def goes_on(state: State) -> jax.Array:
        args = [*inputs[:cond_end], *carry.fill(state)]
        return rewrite.run(eqn.params["cond_jaxpr"], args, None)[0][0]

    def step(state: State) -> State:
        args = [*inputs[cond_end:body_end], *carry.fill(state)]
        new = carry.drop(rewrite.run(eqn.params["body_jaxpr"], args, rewrite.spare)[0])
        going = goes_on(state)
        if jnp.ndim(going) == 0:
            return new

        # Under `vmap` each example has its own condition, and those that have ended are held.
        def new_if_going(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(going, range(going.ndim, new.ndim)), new, old)

        return jax.tree.map(new_if_going, new, state)

    return carry.fill(lax.while_loop(lambda state: jnp.any(goes_on(state)), step, carry.init)), {}


def _custom_jvp(
    rewrite: Rewrite, eqn: core.JaxprEqn, inputs: list[Value], probes: Probes
) -> Outcome | None:
    """The user's rule looks rows up in the table's tangent, so that is where the probes go.

    The call becomes a new `custom_jvp` function of the inputs and the probes. Its rule runs the
    user's, with the probes' tangents added to what is read from the table's tangent.
    """
    num_consts = eqn.params["num_consts"]
    tracked = [is_view(x) and x.has_gradient for x in inputs]
    if not any(tracked) or any(tracked[:num_consts]):  # The user's rule does not cover a closure.
        return None
    moving = [
        n >= num_consts and is_inexact(x) and not (is_view(x) and x.stopped)
        for n, x in enumerate(inputs)
    ]
    jvp = _jvp_jaxpr(eqn, moving)
    count = len(eqn.outvars)

    def run_jvp(rewrite: Rewrite, inputs: list[Value], tangents: list, probes: Probes) -> Outcome:
        values = [x.but(probed=False) if is_view(x) else x for x in inputs]
        slopes = [_tangent(x, t) for x, t, on in zip(inputs, tangents, moving, strict=True) if on]
        return _run_to_arrays(rewrite, eqn, jvp, values + slopes, probes)

    # JAX may call these after this trace has ended, so all that they read comes in as arguments.
    later = functools.partial(Rewrite, rewrite.rules, rewrite.counts)
    no_tangents = [None] * len(inputs)

    @jax.custom_jvp
    def call(inputs: list[Value], probes: Probes, spare: jax.Array | None) -> Sequence[Value]:
        return run_jvp(later(), inputs, no_tangents, None)[0][:count]

    def call_jvp(primals: tuple, tangents: tuple) -> tuple[Sequence[Value], list]:
        probes, spare = jax.tree.map(_or_zeros, primals[1:], tangents[1:])
        outs = run_jvp(later(spare), primals[0], tangents[0], probes)[0]
        slopes = iter(outs[count:])
        return outs[:count], [
            next(slopes) if is_inexact(atom.aval) else SymbolicZero(atom.aval.to_tangent_aval())
            for atom in eqn.outvars
        ]

    call.defjvp(call_jvp, symbolic_zeros=True)
    _, corners = run_jvp(rewrite, inputs, no_tangents, None)
    return call(inputs, probes, rewrite.spare), corners


def _jvp_jaxpr(eqn: core.JaxprEqn, moving: Sequence[bool]) -> core.ClosedJaxpr:
    """From the inputs and the `moving` ones' tangents, the outputs and the floats' tangents."""

    def jvp(primals: list[jax.Array], tangents: list[jax.Array | None]) -> list[jax.Array]:
        def call(chosen: list[jax.Array | None]) -> tuple[list[jax.Array], list[jax.Array]]:
            outs = rebind(eqn, fill(chosen, primals))
            return list(filter(is_inexact, outs)), outs

        _, slopes, outs = jax.jvp(call, (only(primals, moving),), (tangents,), has_aux=True)
        return [*outs, *slopes]

    types = [atom.aval for atom in eqn.invars]
    return jax.make_jaxpr(jvp)(types, only(types, moving))


def _tangent(primal: Value, tangent: Value | SymbolicZero | None) -> Value:
    """The tangent for the user's rule. A table has one of its own only in a second derivative."""
    if not isinstance(primal, View):
        return _or_zeros(primal, tangent)  # type: ignore
    if is_view(tangent) and not isinstance(tangent.table, SymbolicZero):
        return primal.but(table=tangent.table)
    return primal.but(zero=True)


def _or_zeros(primal: jax.Array, tangent: jax.Array | SymbolicZero | None) -> jax.Array:
    is_zero = tangent is None or isinstance(tangent, SymbolicZero)
    return jnp.zeros_like(primal) if is_zero else tangent  # type: ignore


RULES: dict[str, Rule] = {
    loop_p.name: _loop,
    primitives.remat_p.name: _checkpoint,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "custom_jvp_call": _custom_jvp,
}
