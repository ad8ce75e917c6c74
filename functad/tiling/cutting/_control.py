"""Loops, branches and checkpoints: each is built again round its body, cut."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad

from functad.core import Loop, bind_loop, compat, loop_p, rebind
from functad.tiling.cutting._cutter import Cutter, Rule
from functad.tiling.cutting._passing import first_cut, lined_up, with_params
from functad.tiling.cutting._values import (
    Cut,
    Needs,
    NotLocal,
    Value,
    Whole,
    runs_over_axis,
    where,
)

Eqn = core.JaxprEqn
Body = Callable[[Cutter, list[Value]], list[Value]]
"""From the state of a loop to the next one, and then perhaps further results."""

_EXACT_STEPS = 64  # After so many steps of uneven growth, a loop's margins are bounded instead.


def holding(like: Value, array: Array) -> Value:
    """A value of which the same is known as of `like`, in another trace."""
    if isinstance(like, Cut):
        return like.but(array=array, unsure=None, source=None)
    return Whole(array, moving=like.moving, end=like.end, fault=like.fault)


def joined(cutter: Cutter, eqn: Eqn, x: Value, other: Value) -> Value:
    """`x`, of which no more is known than also holds for `other`."""
    moving = x.moving or other.moving
    if isinstance(x, Whole) and isinstance(other, Whole):
        fault = x.fault or other.fault or (runs_over_axis(eqn) if x.end * other.end < 0 else None)
        return dataclasses.replace(x, moving=moving, end=x.end or other.end, fault=fault)
    x = cutter.part(x, (other if isinstance(other, Cut) else x).place, eqn)  # type: ignore
    if isinstance(other, Whole):
        cutter.anywhere(other, where(eqn))
        return x.but(moving=moving)
    low, high = max(x.low, other.low), max(x.high, other.high)
    return x.but(low=low, high=high, moving=moving, rule=x.rule or other.rule)


def conformed(
    cutter: Cutter, eqn: Eqn, results: Sequence[Value], like: Sequence[Value]
) -> list[Value]:
    """A body's results, checked, and cut wherever `like` is. Further results stay as they are."""
    found = [cutter.sure(x) for x in results]
    for n, other in enumerate(like):
        if isinstance(other, Cut):
            found[n] = cutter.part(found[n], other.place, eqn)
    return found


def arrays_of(values: Sequence[Value]) -> list[Array]:
    return [jnp.asarray(x.array) for x in values]


def _facts(x: Value) -> tuple:
    if isinstance(x, Cut):
        return x.place, x.moving, x.rule
    return x.end, x.moving, x.fault is not None


def _margins(state: Sequence[Value]) -> list[int]:
    return [m for x in state if isinstance(x, Cut) for m in (x.low, x.high)]


def _widened(state: Sequence[Value], growth: Sequence[int], times: int) -> list[Value]:
    more = iter(growth)
    return [
        x.but(low=x.low + times * next(more), high=x.high + times * next(more))
        if isinstance(x, Cut)
        else x
        for x in state
    ]


def _preview(
    cutter: Cutter, eqn: Eqn, body: Body, state: Sequence[Value]
) -> tuple[list[Value], int]:
    """What is known of a body's results, and the alignment that it needs. Their arrays are dead."""
    scratch, found = cutter.nested(needs=Needs(lookup=cutter.needs.lookup)), []

    def run(arrays: list[Array]) -> None:
        results = body(scratch, list(map(holding, state, arrays)))
        found.extend(conformed(scratch, eqn, results, state))

    jax.eval_shape(run, [x.array for x in state])
    return found, scratch.needs.align


def _settled(
    cutter: Cutter, eqn: Eqn, body: Body, state: list[Value], steps: int | None
) -> list[Value]:
    """The first state, with margins and facts that hold before each of `steps` steps."""

    def after(state: list[Value]) -> tuple[list[Value], int]:
        results, align = _preview(cutter, eqn, body, state)
        return [joined(cutter, eqn, *pair) for pair in zip(state, results, strict=False)], align

    # First find which leaves lie along the axis. Steps are counted only after that.
    while list(map(_facts, new := after(state)[0])) != list(map(_facts, state)):
        pairs = zip(state, new, strict=True)
        state = [_with_own_margins(cutter, eqn, old, fresh) for old, fresh in pairs]
    scales = [x.place.scale for x in state if isinstance(x, Cut) for _ in "lh"]
    done = 0
    while steps is None or done < steps - 1:
        new, align = after(state)
        growth = [b - a for a, b in zip(_margins(state), _margins(new), strict=True)]
        if not any(growth):
            break
        done += 1
        if steps is None:
            if done > len(state) + 2:
                raise _stops_at_run_time(eqn)
            state = new
            continue
        left = steps - 1 - done
        # A margin after a step is the largest of some margins before it, each plus a constant. So
        # growth that is the same in the first and in the last step is no more in those between.
        if left and all(g % (align * scale) == 0 for g, scale in zip(growth, scales, strict=True)):
            end = _widened(new, growth, left)
            if _margins(after(_widened(new, growth, left - 1))[0]) == _margins(end):
                return end
        if left and done > _EXACT_STEPS + len(state):
            # No later step adds more cells than the most that this one added.
            cells = align * max(
                math.ceil(g / s / align) for g, s in zip(growth, scales, strict=True)
            )
            cutter.needs.loose = True
            return _widened(new, [math.ceil(cells * scale) for scale in scales], left)
        state = new
    return state


def _with_own_margins(cutter: Cutter, eqn: Eqn, old: Value, new: Value) -> Value:
    if not isinstance(new, Cut):
        return new
    own = cutter.part(old, new.place, eqn)
    return new.but(low=own.low, high=own.high)


def _stops_at_run_time(eqn: Eqn) -> NotLocal:
    return NotLocal(
        f"{where(eqn)} stops at a step that is found at run time (until=), so tiles could stop at "
        "different steps, or need any halo. Run a fixed number of steps",
        certain=True,
    )


def _same_everywhere(eqn: Eqn, test: Value) -> Array:
    if isinstance(test, Cut) or test.fault or test.end:
        raise _stops_at_run_time(eqn)
    return test.array


def _shifted(x: Value, by: int, array: Array) -> Value:
    """`x` with the axis of a loop's steps added in front (1), or taken away (-1)."""
    x = holding(x, array)
    return x.but(place=x.place._replace(dim=x.dim + by)) if isinstance(x, Cut) else x


def _stepping(
    cutter: Cutter,
    eqn: Eqn,
    operands: tuple[list[Value], list[Value], list[Value]],
    steps: int,
    body: Callable[[Cutter, Any, list[Value], list[Value]], list[Value]],
    rebuild: Callable[[Callable[..., Any], list[Value], list[Array]], tuple[list, list]],
) -> tuple[list[Value], list[Value]]:
    """What `lax.scan` and `fd.loop` share: the state before any step, and the results."""
    _, state, xs = operands
    if any(isinstance(x, Cut) and x.dim == 0 for x in xs):
        raise runs_over_axis(eqn)

    def any_step(inner: Cutter, state: list[Value]) -> list[Value]:
        entries = [_shifted(x, -1, jnp.zeros(x.array.shape[1:], x.array.dtype)) for x in xs]
        return body(inner, jnp.int32(0), state, entries)

    state = _settled(cutter, eqn, any_step, state, steps)
    found: list[Value] = []

    def step(i: Any, arrays: list[Array], entry: list[Array]) -> tuple[list, list]:
        inner = cutter.nested()
        entries = [_shifted(x, -1, array) for x, array in zip(xs, entry, strict=True)]
        results = body(inner, i, list(map(holding, state, arrays)), entries)
        found[:] = conformed(inner, eqn, results, state)
        return arrays_of(found[: len(state)]), arrays_of(found[len(state) :])

    last, ys = rebuild(step, state, arrays_of(xs))
    stacked = [_shifted(y, 1, array) for y, array in zip(found[len(state) :], ys, strict=True)]
    return state, [*map(holding, found, last), *stacked]


def _scan(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    fixed, carried = compat.scan_counts(eqn)
    consts, state, xs = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]
    params = eqn.params
    if not params["length"]:
        empty = [Whole(ad.zeros_like_aval(y.aval)) for y in eqn.outvars[carried:]]
        return [*state, *empty]
    if not carried and any(isinstance(x, Cut) and x.dim == 0 for x in xs):
        return _map(cutter, eqn, inputs, fixed)

    def body(inner: Cutter, _: Any, state: list[Value], x: list[Value]) -> list[Value]:
        return inner.run(params["jaxpr"], [*consts, *state, *x])

    def rebuild(step: Callable[..., Any], state: list[Value], xs: list[Array]) -> tuple[list, list]:
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        return lax.scan(functools.partial(step, None), arrays_of(state), xs, **options)

    return _stepping(cutter, eqn, (consts, state, xs), params["length"], body, rebuild)[1]


def _map(cutter: Cutter, eqn: Eqn, inputs: list[Value], fixed: int) -> list[Value]:
    """`lax.map` along the axis: fewer steps of the same body."""
    dims = [None] * fixed + [0] * (len(inputs) - fixed)
    arrays, joint = lined_up(cutter, eqn, inputs, dims, first_cut(inputs)[1])
    place = joint.place._replace(dim=0)
    shorter = with_params(eqn, length=cutter.length(place) * place.outer)
    return [joint.but(array=y, place=place) for y in rebind(shorter, arrays)]


def _loop(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    loop = Loop(**eqn.params)
    if loop.recording is not None:
        cutter.needs.loose = True
        return cutter.run_function(functools.partial(loop_p.expand, **eqn.params), inputs)
    consts, *_ = operands = loop.split(inputs)

    def body(inner: Cutter, i: Array, state: list[Value], x: list[Value]) -> list[Value]:
        return inner.run(loop.body, [*consts, Whole(i), *state, *x])

    def rebuild(step: Callable[..., Any], state: list[Value], xs: list[Array]) -> tuple[list, list]:
        def is_done(arrays: list[Array]) -> Array:
            (test,) = cutter.nested().run(loop.until, [*consts, *map(holding, state, arrays)])  # type: ignore
            return _same_everywhere(eqn, test)

        until = loop.until and is_done
        return bind_loop(step, arrays_of(state), xs, loop.schedule, until=until, bits=loop.bits)

    before, results = _stepping(cutter, eqn, operands, loop.schedule.steps, body, rebuild)
    if loop.until is not None:  # Any earlier state may be the last.
        cutter.needs.loose = True
        results[: len(before)] = [
            joined(cutter, eqn, *pair) for pair in zip(results, before, strict=False)
        ]
    return results


def _while(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """The margins must stop growing. Under `vmap` each cell may stop at its own step."""
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(inner: Cutter, state: list[Value]) -> Value:
        return inner.sure(inner.run(params["cond_jaxpr"], [*inputs[:first], *state])[0])

    def body(inner: Cutter, state: list[Value]) -> list[Value]:
        going = test(inner, state)
        new = inner.run(params["body_jaxpr"], [*inputs[first:second], *state])
        if isinstance(going, Whole):
            _same_everywhere(eqn, going)
            return new
        return [joined(inner, eqn, x, going) for x in new]

    state = _settled(cutter, eqn, body, inputs[second:], None)

    def traced(fun: Body) -> tuple[core.ClosedJaxpr, list[Any]]:
        def on_arrays(*arrays: Array) -> list[Array]:
            return arrays_of(fun(cutter.nested(), list(map(holding, state, arrays))))

        return compat.open_constants(jax.make_jaxpr(on_arrays)(*arrays_of(state)))

    condition, its = traced(lambda inner, now: [test(inner, now)])
    step, consts = traced(lambda inner, now: conformed(inner, eqn, body(inner, now), state))
    counts = {"cond_nconsts": len(its), "body_nconsts": len(consts)}
    rebuilt = with_params(eqn, cond_jaxpr=condition, body_jaxpr=step, **counts)
    return list(map(holding, state, rebind(rebuilt, [*its, *consts, *arrays_of(state)])))


def _cond(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    index, *operands = inputs
    assert isinstance(index, Whole)
    branches = eqn.params["branches"]
    previews = [
        _preview(cutter, eqn, lambda inner, _, b=b: inner.run(b, operands), [])[0] for b in branches
    ]
    like = [
        next((x for x in xs if isinstance(x, Cut)), xs[0]) for xs in zip(*previews, strict=True)
    ]
    found: list[list[Value]] = []

    def branch(jaxpr: core.ClosedJaxpr) -> list[Array]:
        inner = cutter.nested()
        found.append(conformed(inner, eqn, inner.run(jaxpr, operands), like))
        return arrays_of(found[-1])

    functions = [functools.partial(branch, jaxpr) for jaxpr in branches]
    if platforms := eqn.params.get("branches_platforms"):  # From `lax.platform_dependent`.
        named = {
            name: f
            for names, f in zip(platforms, functions, strict=True)
            for name in names or ["default"]
        }
        arrays = lax.platform_dependent(**named)
    else:
        arrays = lax.switch(cutter.anywhere(index, where(eqn)), functions)
    join = functools.partial(joined, cutter, eqn)
    return [holding(functools.reduce(join, xs), y) for *xs, y in zip(*found, arrays, strict=True)]


def _checkpoint(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    found: list[Value] = []

    def body() -> list[Array]:
        inner = cutter.nested()
        found[:] = map(inner.sure, inner.run(eqn.params["jaxpr"], inputs))
        return arrays_of(found)

    options = {"prevent_cse": bool(eqn.params["prevent_cse"]), "policy": eqn.params["policy"]}
    arrays = jax.checkpoint(body, **options)()  # type: ignore
    return list(map(holding, found, arrays))


RULES: dict[str, Rule] = {
    "scan": _scan,
    loop_p.name: _loop,
    "while": _while,
    "cond": _cond,
    core.primitives.remat_p.name: _checkpoint,
}
