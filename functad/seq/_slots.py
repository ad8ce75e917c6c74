"""Run code in some slots of a map only, so that the others reach no value and no gradient.

A *slot* is one position of a map's `vmap`. It is *live* if the code is meant to run there, and not
if it is padding, or its item takes another case of `fd.match`.

Under `vmap` every slot computes, and masking the results is not enough: code that runs on zeros can
have an infinite slope, and zero times that is NaN. So a slot that is not live gets a copy of the
inputs of the first one that is. Its derivatives are then as finite as the real ones, so its zero
cotangent adds exactly zero, and it looks up no rows of a table that a real slot does not. If no
slot is live there is nothing to copy, and a gate on the inputs stops the gradient instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from functad.core import abstract, gate, has_narrow, with_wide_sums
from functad.seq import _roles, _scope
from functad.seq._batched import are_batched
from functad.seq._collective import Collective, by_slot, refuse_batched_columns
from functad.seq._columns import Array, at, where, zero_unless
from functad.seq._repeated import Layout, Repeated, copied, has_repeated, with_live_rows
from functad.seq._roles import Role
from functad.tree import is_inexact, is_tracer


@dataclasses.dataclass(frozen=True)
class Body:
    """The code for one slot."""

    fun: Callable[..., list[jax.Array]]
    """`fun(real, *inputs)`. `real` is false in a copy, be it in this map or in one further out."""
    jaxpr: core.ClosedJaxpr
    """The user's code that `fun` runs."""
    needs_real: bool
    """Whether `fun` reads `real`, which only a custom derivative rule makes it do."""
    roles: Sequence[Role | None]
    """For each input, what part of an inner list it is, if any."""
    column_out: Sequence[bool]
    """For each result, whether it is a column of an inner list, which all slots share."""
    out: Sequence[jax.ShapeDtypeStruct]
    takes_repeated: bool = False
    """Whether an input of `fun` may be a `Repeated` (see `_repeated.py`)."""

    def stacked(self, size: int) -> list[jax.ShapeDtypeStruct]:
        """The types of the results of `size` slots."""
        pairs = zip(self.out, self.column_out, strict=True)
        return [x if column else abstract(x, (size, *x.shape)) for x, column in pairs]


def run_slots(
    body: Body,
    depth: int,
    size: int,
    inputs: Sequence[Any],
    batched: Sequence[bool],
    live: Array | None,
    real: ArrayLike = True,
) -> list[jax.Array]:
    """`vmap` the body over `size` slots, as the map at `depth`.

    Args:
        batched: Which inputs have a first axis over the slots.
        live: Which slots count, or `None` for all.
        real: False for a live slot whose item is itself a copy.
    """
    if has_repeated(inputs):
        body, inputs, batched = _with_tables(body, inputs, batched, live)
    masked = live is not None
    first = jnp.argmax(live) if masked else 0

    def all_slots(
        real_outside: ArrayLike, live: jax.Array, first: jax.Array, real: ArrayLike, *xs: jax.Array
    ) -> list[jax.Array]:
        inputs = _with_copies(body, xs, batched, live, first) if masked else xs
        real = jnp.broadcast_to(live & real & real_outside if body.needs_real else True, (size,))
        run = functools.partial(_vmap, body, depth, real, inputs, batched)
        results = with_wide_sums(run) if has_narrow(body.jaxpr) else run()
        return _without_copies(body, results, live) if masked else results

    # To the enclosing map, this whole map is code that runs if any of our slots is live.
    whole = dataclasses.replace(
        body,
        fun=all_slots,
        roles=[None] * 3 + [*body.roles],
        column_out=[False] * len(body.out),
        out=body.stacked(size),
        takes_repeated=False,
    )
    if masked:
        return run_if(whole, at(live, first), [live, first, real, *inputs])
    return run_if(whole, None, [True, first, real, *inputs])


def run_if(
    body: Body, live: ArrayLike | None, inputs: Sequence[ArrayLike], real: ArrayLike = True
) -> list[jax.Array]:
    """Run the body if the scalar `live` is true or `None`. Otherwise its results mean nothing."""
    depth = _scope.depth()
    masked = live is not None
    if depth == 0:
        if live is not None:
            inputs = [gate(live, x) if is_tracer(x) and is_inexact(x) else x for x in inputs]
        return body.fun(real, *inputs)

    # Inside a map a gate would be batched, and give each slot its own copy of the parameters. So
    # the body becomes a map of its own, over the same slots, of which fewer are live.
    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        item, real, live, *inputs = operands
        if batched[0]:
            real = real & (item == jnp.arange(size))
        live_slots = by_slot(live, batched[2], size) if masked else None
        return run_slots(body, depth, size, inputs, batched[3:], live_slots, real)

    roles = zip(inputs, body.roles, strict=True)
    item = next((x for x, role in roles if role == _roles.item_of(depth)), np.int32(0))
    column_in = [False] * 3 + [role == _roles.column_of(depth) for role in body.roles]
    op = Collective(run, depth, column_in, body.column_out, body.out, body.jaxpr, body.needs_real)
    op = dataclasses.replace(op, takes_repeated=body.takes_repeated)
    return op(item, real, live if masked else True, *inputs)


def _with_tables(
    body: Body, inputs: Sequence[Any], batched: Sequence[bool], live: Array | None
) -> tuple[Body, list[jax.Array], list[bool]]:
    """The same map with arrays alone for inputs: a shared table and a row for each `Repeated`."""
    if not body.takes_repeated:
        return body, [copied(x) for x in inputs], [*batched]
    if live is not None:
        inputs = [with_live_rows(x, live) if isinstance(x, Repeated) else x for x in inputs]
    layout, tables, rows = Layout.of(inputs)

    def fun(real: ArrayLike, *arrays: jax.Array) -> list[jax.Array]:
        return body.fun(real, *layout.values(arrays))

    roles = [*body.roles, *[None] * len(rows)]
    flags = [flag and i is None for flag, i in zip(batched, layout.rows, strict=True)]
    new = dataclasses.replace(body, fun=fun, roles=roles, takes_repeated=False)
    return new, [*tables, *rows], flags + [True] * len(rows)


def _with_copies(
    body: Body,
    inputs: Sequence[jax.Array],
    batched: Sequence[bool],
    live: jax.Array,
    first: jax.Array,
) -> list[jax.Array]:
    """The inputs, with those of the `first` live slot in each slot that is not live."""
    copied = []
    for x, is_batched, role in zip(inputs, batched, body.roles, strict=True):
        if is_batched and _has_wide_rows(x):
            x = _gather_copies(x, live, first)
        elif is_batched:
            x = where(live, x, at(jax.lax.stop_gradient(x), first))
        if role and role.is_item:
            # With no live slot, item -1 has empty lists, which pass every check on lengths.
            x = jnp.where(at(live, first), x, -1)
        copied.append(x)
    return copied


def _has_wide_rows(x: jax.Array) -> bool:
    return is_inexact(x) and x.ndim > 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= 32


@jax.custom_jvp
def _gather_copies(x: jax.Array, live: jax.Array, first: jax.Array) -> jax.Array:
    """It reads `x` once. A select reads it twice, and XLA then computes it twice in each layer."""
    return at(x, jnp.where(live, jnp.arange(x.shape[0]), first))


_gather_copies.defjvps(lambda tangent, _, x, live, first: zero_unless(live, tangent), None, None)


def _vmap(
    body: Body, depth: int, real: jax.Array, inputs: Sequence[jax.Array], batched: Sequence[bool]
) -> list[jax.Array]:
    def one_slot(real: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        results = body.fun(real, *inputs)
        if any(are_batched([x for x, on in zip(results, body.column_out, strict=True) if on])):
            refuse_batched_columns()
        return results

    in_axes = [0, *(0 if flag else None for flag in batched)]
    out_axes = [None if column else 0 for column in body.column_out]
    name = _scope.MapAxis(depth, outer=_scope.depth())
    with _scope.at_depth(depth), _scope.with_custom_rules(body.needs_real):
        return jax.vmap(one_slot, in_axes, out_axes, name)(real, *inputs)


def _without_copies(body: Body, results: Sequence[jax.Array], live: jax.Array) -> list[jax.Array]:
    """Mask those results of the slots that are not live which could do harm."""

    def masked(x: jax.Array) -> jax.Array:
        if not is_inexact(x):  # It may be the length of a new list.
            return zero_unless(live, x)
        # Whatever reads a list leaves its padding out, so that gets a zero cotangent. Only a user's
        # backward rule can return a list with something else in its padding.
        return gate(live, x) if _scope.has_custom_rules() else x

    return [x if column else masked(x) for x, column in zip(results, body.column_out, strict=True)]
