"""Run code in some lanes only, so that the others reach no value and no gradient.

A lane that is off (padding, an untaken case) computes a copy of a lane that is on. Its derivatives
are then as finite as the real ones, so its zero cotangent adds exactly zero, and it looks up no
rows of its own. If no lane is on there is nothing to copy, and a gate stops the gradient instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import abstract, gate
from functad.seq import _scope
from functad.seq._collective import Op, by_lane, refuse_batched_columns
from functad.seq._columns import at, where, zero_unless
from functad.tree import is_inexact, is_tracer


@dataclasses.dataclass(frozen=True)
class Body:
    """The code for one lane: `fun(real, *inputs)`, where `real` is false in a copy."""

    fun: Callable[..., list[Any]]
    is_item: Sequence[bool]
    column_out: Sequence[bool]
    out: Sequence[jax.ShapeDtypeStruct]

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
