"""Run code in some lanes only, so that the others reach no value and no gradient.

A lane that is off (padding, an untaken case) computes a copy of a lane that is on. Its derivatives
are then as finite as the real ones, so its zero cotangent adds exactly zero, and it looks up no
rows of its own. If no lane is on there is nothing to copy, and a gate stops the gradient instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from functad.seq import _scope
from functad.seq._collective import Op, by_lane, collective_p, refuse_batched_columns
from functad.seq._columns import at, where, zero_unless
from functad.transforms._gate import gate
from functad.transforms._jaxpr import abstract, equations, evaluate, rebind
from functad.tree._leaves import is_inexact, is_tracer


@dataclasses.dataclass(frozen=True)
class Body:
    """The code for one lane: `fun(real, *inputs)`, where `real` is false in a copy."""

    fun: Callable[..., list[Any]]
    is_item: Sequence[bool]
    column_out: Sequence[bool]
    out: Sequence[jax.ShapeDtypeStruct]

    @staticmethod
    def of(jaxpr: Any, is_item: Sequence[bool], column_out: Sequence[bool]) -> "Body":
        fun = lambda real, *inputs: evaluate(jaxpr, inputs, functools.partial(_rule, real))
        return Body(fun, is_item, column_out, [abstract(aval) for aval in jaxpr.out_avals])

    def stacked(self, lanes: int) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(self.out, self.column_out, strict=True)
        return [x if column else abstract(x, (lanes, *x.shape)) for x, column in pairs]


def run_lanes(
    body: Body, depth: int, lanes: int, live: Any, inputs: list, batched: list, real: Any = True
) -> list[Any]:
    """`vmap` the body as the map at `depth`. Only `live` lanes count; `None` is all lanes."""

    def fun(_: Any, live: Any, first: Any, real: Any, *inputs: Any) -> list[Any]:
        xs = list(inputs)
        if masked:
            for i, x in enumerate(inputs):
                if batched[i]:
                    xs[i] = where(live, x, at(jax.lax.stop_gradient(x), first))
                if body.is_item[i]:
                    xs[i] = jnp.where(at(live, first), xs[i], -1)
        in_axes = [0, *(0 if flag else None for flag in batched)]
        out_axes = [None if column else 0 for column in body.column_out]
        name, real = _scope.Axis(depth, _scope.depth()), jnp.broadcast_to(live & real, (lanes,))
        try:
            with _scope.at_depth(depth):
                results = jax.vmap(body.fun, in_axes, out_axes, name)(real, *xs)
        except ValueError as error:
            if "out_axes" in str(error) and any(body.column_out):
                refuse_batched_columns()
            raise
        pairs = zip(results, body.column_out, strict=True)
        # Whatever reads a float selects by lane itself, but an integer may be a list's length.
        keep = lambda x, column: column or not masked or is_inexact(x)
        return [x if keep(x, column) else zero_unless(live, x) for x, column in pairs]

    masked = live is not None
    whole = Body(fun, [False] * 3 + [*body.is_item], [False] * len(body.out), body.stacked(lanes))
    if not masked:
        return guard(whole, None, [True, 0, real, *inputs])
    first = jnp.argmax(live)
    return guard(whole, at(live, first), [live, first, real, *inputs])


def guard(body: Body, live: Any, inputs: list[Any]) -> list[Any]:
    """Run the body where the scalar `live` is true (`None`: always). Else its results are junk."""
    depth = _scope.depth()
    if depth == 0:
        gated = lambda x: live is not None and is_tracer(x) and is_inexact(x)
        return body.fun(True, *(gate(live, x) if gated(x) else x for x in inputs))
    # In a map, a gate would be batched, and give each lane a copy of the parameters.
    masked = live is not None

    def run(lanes: int, args: list[Any], batched: list[bool]) -> list[Any]:
        real = args[0] == jnp.arange(lanes) if batched[0] else True
        on = by_lane(args[1], batched[1], lanes) if masked else None
        return run_lanes(body, depth, lanes, on, args[2:], batched[2:], real)

    item = next((x for x in inputs if _scope.is_item(x, depth)), np.int32(0))
    column_in = [False, False, *(_scope.is_column(x, depth) for x in inputs)]
    op = Op(run, depth, column_in, body.column_out, body.out)
    return op(item, live if masked else True, *inputs)


def _within(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    return [inner for jaxpr in core.jaxprs_in_params(eqn.params) for inner in equations(jaxpr)]


def _has_lists(eqn: core.JaxprEqn) -> bool:
    return any(inner.primitive is collective_p for inner in _within(eqn))


def _rule(real: Any, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Two of JAX's batching rules need help when lists are involved."""
    if _scope.depth() == 0 or not _has_lists(eqn):
        return rebind(eqn, inputs)
    custom = primitives.custom_vjp_call_p
    if any(e.primitive is custom and _has_lists(e) for e in (eqn, *_within(eqn))):
        return _without_copies(eqn, real, inputs)
    if eqn.primitive is primitives.cond_p and _is_batched(inputs[0]):
        return _cond(eqn, inputs[0], inputs[1:])
    if eqn.primitive is primitives.jit_p:
        return evaluate(eqn.params["jaxpr"], inputs, functools.partial(_rule, real))
    return rebind(eqn, inputs)


def _cond(eqn: core.JaxprEqn, index: Any, inputs: list[Any]) -> list[Any]:
    """JAX would broadcast every operand of a batched `cond`, the flat columns too."""
    results = []
    for i, branch in enumerate(eqn.params["branches"]):
        body = Body.of(branch, [False] * len(inputs), [False] * len(eqn.outvars))
        results.append(guard(body, index == i, inputs))
    return [jax.lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _is_batched(x: Any) -> bool:
    seen = []
    probe = jax.custom_batching.custom_vmap(lambda x: x)
    probe.def_vmap(lambda _, batched, x: seen.append(batched[0]) or (x, batched[0]))
    probe(x)
    return any(seen)


def _without_copies(eqn: core.JaxprEqn, real: Any, inputs: list[Any]) -> list[Any]:
    """JAX sums a custom rule's gradients over the lanes, and a copy would count its list again."""
    floats = [i for i, x in enumerate(inputs) if is_inexact(x)]
    wanted = [j for j, v in enumerate(eqn.outvars) if is_inexact(v.aval)]
    depth = _scope.depth()

    def backward(saved: Any, cotangents: list[Any]) -> tuple[None, list[Any]]:
        real, inputs = saved

        def fun(values: list[Any]) -> list[Any]:
            changed = dict(zip(floats, values, strict=True))
            results = rebind(eqn, [changed.get(i, x) for i, x in enumerate(inputs)])
            return [results[j] for j in wanted]

        with _scope.at_depth(depth):
            (found,) = jax.vjp(fun, [inputs[i] for i in floats])[1]([cotangents[j] for j in wanted])
        masked = {i: _if_real(real, g) for i, g in zip(floats, found, strict=True)}
        return None, [masked.get(i) for i in range(len(inputs))]

    call = jax.custom_vjp(lambda real, inputs: rebind(eqn, inputs))
    call.defvjp(lambda real, inputs: (rebind(eqn, inputs), (real, inputs)), backward)
    return call(real, inputs)


@jax.custom_batching.custom_vmap
def _if_real(real: Any, x: Any) -> Any:
    """Zero in copies if `x` differs by lane. A column does not, and is right as it is."""
    return x


@_if_real.def_vmap
def _(lanes: int, batched: list[bool], real: Any, x: Any) -> tuple[Any, bool]:
    return (zero_unless(real, x) if all(batched) else x), batched[1]
