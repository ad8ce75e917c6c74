"""The derivative of a loop, in both modes.

Forward mode is another loop, which carries each leaf's tangent beside it and keeps nothing. JAX
makes reverse mode from forward mode, in two steps, and the rules here follow them:

1. The jvp of a loop is one `loop_jvp_p` equation, which gives the results and their tangents.
2. JAX splits off what does not depend on the tangents ("partial evaluation"). That part is the loop
   itself, now recording a tape. What remains is a `loop_jvp_p` that reads the tape, and is linear.
3. Its transpose is the backward pass in `_backward.py`.

A second derivative treats the tape as a cache of what follows from the first state. So only the
tape's first slot has a tangent, and only that slot is read by what is differentiated.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from functad.core import (
    AxisData,
    Composite,
    Flags,
    Loop,
    batch_through,
    bind_loop,
    compat,
    evaluate,
    fill,
    jvp_through,
    loop_p,
    nonzero,
    only,
    or_zeros,
    refuse_custom_vjp,
    scatter,
)
from functad.loops._activity import Derivative, active_operands
from functad.loops._backward import Backward
from functad.loops._forward import state_types, ys_types
from functad.loops._primitive import drop_unused, effects_of
from functad.loops._shortcut import shortcut
from functad.loops._tape import Keep, Leaves, Tape, load, write, zeros

loop_jvp_p = Composite("functad_loop_jvp")
"""Its parameters are a `Loop`'s, and `derivative`. It has two forms:

    (*consts, *state, *xs, *tangents) -> (*state, *ys, *tangents)
    (*consts, *xs, *tape, *tangents) -> tangents                      if `recording` is set
"""


def _result_flags(loop: Loop, derivative: Derivative) -> Flags:
    """Which of the last state's leaves, and which ys, have a tangent."""
    return (*loop.split(derivative.moving)[1], *derivative.moved[loop.num_state :])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[list, list]:
    recorded = Loop(**params)
    loop = dataclasses.replace(recorded, recording=None)
    given = nonzero(tangents)
    derivative = Derivative.of(loop, [x is not None for x in given])
    found = loop_jvp_p.bind(*primals, *jax.tree.leaves(given), derivative=derivative, **vars(loop))
    count = len(loop.body.out_avals)
    outs, slopes = found[:count], scatter(found[count:], _result_flags(loop, derivative))
    if recorded.recording is not None:
        tape = derivative.primal_loop(recorded).bind(*primals)[count:]
        outs += tape
        slopes += _tape_tangents(recorded, Tape.of(recorded, tape), loop.split(given)[1])
    return outs, or_zeros(slopes, outs)


def _tape_tangents(loop: Loop, tape: Tape, first: Leaves) -> Leaves:
    """One entry for each array of the tape: the first state's tangent, in slot 0."""
    found = []
    for how, buffer, tangent in zip(loop.recording, tape.buffers, first, strict=True):
        if how is Keep.BITS and tangent is not None:
            raise NotImplementedError(
                "This second derivative moves the first value of a leaf that bits= picks, and a "
                "stored bit cannot carry a tangent. Leave out bits= to differentiate twice."
            )
        if buffer is not None:
            found.append(None if tangent is None else write(zeros(jax.typeof(buffer)), tangent, 0))
    return found + [None] * len(jax.tree.leaves((tape.starts, tape.ran)))


def _parts(loop: Loop, derivative: Derivative, operands: Sequence[Any]) -> tuple[list, list]:
    """The operands of a `loop_jvp_p` before its tangents, and one tangent or `None` an operand."""
    count = len(operands) - sum(derivative.perturbed)
    return list(operands[:count]), scatter(operands[count:], derivative.perturbed)


def _with_tape(loop: Loop, known: Sequence[Array]) -> tuple[Leaves, Leaves, Tape]:
    """The consts, the xs and the tape, from the operands of the form that has a tape."""
    end = len(loop.body.in_avals) - 1 - loop.num_state
    return [*known[: loop.num_consts]], [*known[loop.num_consts : end]], Tape.of(loop, known[end:])


def _expand(*operands: Array, derivative: Derivative, **params: Any) -> list[Array]:
    """Forward mode: one loop whose state holds the leaves and their tangents."""
    loop = Loop(**params)
    refuse_custom_vjp(derivative.jaxpr, loop.body, "The body of this loop")
    known, tangents = _parts(loop, derivative, operands)
    if loop.recording is None:
        consts, state, xs = loop.split(known)
    else:
        consts, xs, tape = _with_tape(loop, known)
        state = load(loop.recording, tape.buffers, 0, state_types(loop))
    of_consts, of_state, of_xs = loop.split(tangents)
    size = loop.num_state
    count = len(derivative.moved)
    moving = only(state_types(loop), loop.split(derivative.moving)[1])

    def or_zero(tangents: Leaves) -> Leaves:
        return fill(tangents, [aval and zeros(aval.to_tangent_aval()) for aval in moving])

    def step(i: Array, both: Leaves, entry: tuple[Leaves, Leaves]) -> tuple[Leaves, Any]:
        slopes = jax.tree.leaves([of_consts, both[size:], entry[1]])
        outs = evaluate(derivative.jaxpr, [*consts, i, *both[:size], *entry[0], *slopes])
        new = scatter(outs[count:], derivative.moved)
        # A leaf that is overwritten by a constant has lost its tangent.
        return [*outs[:size], *or_zero(new[:size])], (outs[size:count], new[size:])

    both, (ys, of_ys) = bind_loop(
        step,
        [*state, *or_zero(of_state)],
        (xs, of_xs),
        loop.schedule,
        until=loop.until and (lambda both: loop.is_done(consts, both[:size])),
        bits=[*loop.bits, *[False] * size],
    )
    results = [*both[:size], *ys] if loop.recording is None else []
    return [*results, *jax.tree.leaves([both[size:], of_ys])]


def _types(*_: Any, derivative: Derivative, **params: Any) -> tuple[list[Any], core.Effects]:
    loop = Loop(**params)
    results = [*state_types(loop), *ys_types(loop)]
    tangents = [x.to_tangent_aval() for x in compress(results, _result_flags(loop, derivative))]
    return results * (loop.recording is None) + tangents, effects_of(
        loop
    ) | derivative.jaxpr.effects


def _record(
    loop: Loop, derivative: Derivative, primals: Sequence[Array]
) -> tuple[Loop, list, list]:
    """Run the loop with a tape: its parameters then, its results, and what its derivative reads."""
    loop = dataclasses.replace(loop, recording=derivative.keeping(loop))
    found = derivative.primal_loop(loop).bind(*primals)
    consts, _, xs = loop.split(primals)
    count = len(loop.body.out_avals)
    return loop, found[:count], [*consts, *xs, *found[count:]]


def _split_known(trace: Any, *tracers: Any, derivative: Derivative, **params: Any) -> list[Any]:
    loop = Loop(**params)
    values = [tracer.pval.get_known() for tracer in tracers]
    count = len(tracers) - sum(derivative.perturbed)
    known = [x is not None for x in values]
    results = []
    if loop.recording is None and all(known[:count]) and not all(known):
        loop, results, residuals = _record(loop, derivative, values[:count])
        tracers = (*residuals, *tracers[count:])
    params = vars(loop) | {"derivative": derivative}
    return [*results, *trace.default_process_primitive(loop_jvp_p, tracers, params)]


def _values_only(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """The equation of the loop itself, which gives the first results of this `loop_jvp_p`."""
    params = dict(eqn.params)
    loop = params.pop("derivative").primal_loop(Loop(**params))
    return eqn.replace(
        primitive=loop_p,
        params=vars(loop),
        invars=eqn.invars[: len(loop.body.in_avals) - 1],
        outvars=eqn.outvars[: len(loop.body.out_avals)],
        effects=effects_of(loop),
    )


def _split_for_checkpoint(
    saveable: Any, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: core.JaxprEqn
) -> tuple[Any, ...]:
    """Inside `jax.checkpoint` the first pass keeps no tape, and the second runs all this again."""
    known = None
    if eqn.params["recording"] is None and not any(unknown[: len(eqn.params["body"].in_avals) - 1]):
        known = _values_only(eqn)
    count = len(known.outvars) if known else 0
    if not any(unknown):
        known, count = eqn, len(eqn.outvars)
    pairs = zip(eqn.invars, instantiated, strict=True)
    residuals = [x for x, done in pairs if not done and isinstance(x, core.Var)]
    unknown_results = [n >= count for n in range(len(eqn.outvars))]
    return known, eqn, unknown_results, [True] * len(eqn.outvars), residuals


def _drop_unused(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    count = len(eqn.params["body"].out_avals)
    if eqn.params["recording"] is not None or any(used[count:]):
        return [True] * len(eqn.invars), eqn
    values = _values_only(eqn)
    needed, smaller = drop_unused(used[:count], values)
    return needed + [False] * (len(eqn.invars) - len(needed)), smaller


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    derivative: Derivative = params.pop("derivative")
    loop = Loop(**params)
    known, tangents = _parts(loop, derivative, operands)
    if any(map(ad.is_undefined_primal, known)):
        raise TypeError(
            "The derivative of this loop is transposed with respect to the point at which it is "
            "taken, but is linear only in the tangents. Use vjp."
        )
    residuals = known
    if loop.recording is None:
        loop, results, residuals = _record(loop, derivative, known)
        cotangents = cotangents[len(results) :]
    given = scatter(nonzero(cotangents), _result_flags(loop, derivative))
    key = loop.recording, tuple(x is not None for x in given)
    if key not in derivative.compiled:
        derivative.compiled[key] = jax.jit(functools.partial(_backward, loop, _bare(derivative)))
    found = derivative.compiled[key](residuals, given)
    found = only(found, [ad.is_undefined_primal(x) for x in tangents])
    return [None] * len(known) + list(compress(found, derivative.perturbed))


def _bare(derivative: Derivative) -> Derivative:
    """A copy without the cache, which would otherwise hold itself in a cycle."""
    return dataclasses.replace(derivative)


def _backward(loop: Loop, derivative: Derivative, residuals: Leaves, given: Leaves) -> Leaves:
    """One cotangent or `None` for each operand of the loop."""
    of_state, of_ys = given[: loop.num_state], given[loop.num_state :]
    flags = ([x is not None for x in some] for some in (of_state, of_ys))
    active = active_operands(loop, derivative.moving, *flags)
    if not any(active):
        return [None] * len(active)
    passes = Backward(loop, derivative.primal_loop(loop), derivative.moving, active)
    args = *_with_tape(loop, residuals), of_state, of_ys
    return scatter(shortcut(passes.from_tape, passes.from_first_state, *args), active)


def _as_function(params: dict[str, Any]) -> Any:
    return lambda operands: _expand(*operands, **params)


def _second_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(_as_function(params), primals, tangents)


def _batch(axis: AxisData, operands: Sequence[Array], dims: Sequence, **params: Any) -> Any:
    if all(dim is None for dim in dims) and not params["body"].effects:
        results = loop_jvp_p.bind(*operands, **params)
        return results, [None] * len(results)
    return batch_through(_as_function(params), axis, operands, dims)


ad.primitive_jvps[loop_p] = _jvp
loop_jvp_p.def_expand(_expand)
loop_jvp_p.def_effectful_abstract_eval(_types)
ad.primitive_jvps[loop_jvp_p] = _second_jvp
ad.primitive_transposes[loop_jvp_p] = _transpose
batching.fancy_primitive_batchers[loop_jvp_p] = _batch
compat.def_dce_rule(loop_jvp_p, _drop_unused)
partial_eval.custom_partial_eval_rules[loop_jvp_p] = _split_known
partial_eval.partial_eval_jaxpr_custom_rules[loop_jvp_p] = _split_for_checkpoint
