"""`View`: a table that the loss has cast, transposed, repeated or gated, but has not yet read.

JAX does such things to a whole table before a lookup. Flax casts it. Under `vmap`, `lax.cond`
repeats it for every example, and stops its gradient in the examples that take another branch.
`seq.map` does the like with a gate. None of that is computed here. It is noted in the view, and
applied later to the few rows that a lookup reads.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


def _static(default: object = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array of `shape`, made from a table without reading it.

    Attributes:
        table: The table.
        number: Which table it is, counting the differentiated leaves.
        axes: For each axis, the table's axis that it is, or `None` if the table repeats along it.
        casts: The dtypes to which the table has been cast, in order.
        live: In which repeats gradients pass, if not in all. It has length 1 in the table's axes.
        stopped: Whether `stop_gradient` has been applied.
        probed: Whether lookups count towards the gradient that is being taken. Unlike `stopped`,
            this does not affect any outer derivative.
        zero: Whether it reads as zeros. It then stands for the table's tangent.
    """

    table: jax.Array
    number: int = _static()
    shape: tuple[int, ...] = _static()
    axes: tuple[int | None, ...] = _static()
    casts: tuple[jnp.dtype, ...] = _static(())
    live: jax.Array | None = None
    stopped: bool = _static(False)
    probed: bool = _static(True)
    zero: bool = _static(False)

    @classmethod
    def of(cls, table: jax.Array, number: int) -> "View":
        return cls(table, number, jnp.shape(table), tuple(range(jnp.ndim(table))))

    @property
    def has_gradient(self) -> bool:
        return self.probed and not self.stopped

    @property
    def dtype(self) -> jnp.dtype:
        return self.casts[-1] if self.casts else jax.typeof(self.table).dtype

    def but(self, **changes: object) -> "View":
        return dataclasses.replace(self, **changes)

    def cast(self, x: jax.Array) -> jax.Array:
        """Values from the table, cast as the view has been."""
        for dtype in self.casts:
            x = x.astype(dtype)
        return x

    def arrange(self, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Turn `x`, whose last axes are the table's, into `shape`, whose last are the view's."""
        lead = len(shape) - len(self.axes)
        own = {lead + at: lead + axis for at, axis in enumerate(self.axes) if axis is not None}
        x = lax.transpose(x, [*range(lead), *own.values()])
        return lax.broadcast_in_dim(x, shape, [*range(lead), *own])

    def dense(self) -> jax.Array:
        """The array that the view stands for."""
        table = jnp.zeros_like(self.table) if self.zero else self.table
        return self.stop_unless(self.live, self.arrange(self.cast(table), self.shape))

    def stop_unless(self, live: jax.Array | None, x: jax.Array) -> jax.Array:
        """`x`, through which gradients pass only where `live`, and nowhere if `stopped`."""
        # A tangent must stay linear, since JAX cannot transpose `stop_gradient`.
        stop = jnp.zeros_like if self.zero else lax.stop_gradient
        if self.stopped:
            return stop(x)
        return x if live is None else jnp.where(live, x, stop(x))

    def gated(self, live: jax.Array) -> "View | None":
        """The view, live only where `live` holds. `None` if that differs within the table."""
        if any(n != 1 and axis is not None for n, axis in zip(live.shape, self.axes, strict=True)):
            return None
        return self.but(live=live if self.live is None else self.live & live)


def is_view(x: object) -> TypeGuard[View]:
    return isinstance(x, View)


def select(which: jax.Array, cases: Sequence[View | jax.Array]) -> View | None:
    """A choice, for each repeat, between views of one table that differ only in being live."""
    views = [case for case in cases if is_view(case)]
    forms = {(view.number, view.axes, view.casts, view.probed, view.zero) for view in views}
    if len(views) < len(cases) or len(forms) > 1:
        return None
    which = jnp.expand_dims(which, range(jnp.ndim(which), len(views[0].shape)))
    live = jnp.zeros(which.shape, bool)
    for n, view in enumerate(views):
        if not view.stopped:
            chosen = which.astype(jnp.int32) == n
            live |= chosen if view.live is None else chosen & view.live
    return views[0].but(live=None, stopped=all(view.stopped for view in views)).gated(live)


def _cast(eqn: core.JaxprEqn, view: View) -> View | None:
    dtype = eqn.params["new_dtype"]
    return view.but(casts=(*view.casts, dtype)) if jnp.issubdtype(dtype, jnp.inexact) else None


def _moved(eqn: core.JaxprEqn, view: View, sources: Sequence[int | None]) -> View | None:
    """The result of `eqn`, whose axes are `sources` of this view. `None` is a new axis."""
    shape = eqn.outvars[0].aval.shape  # type: ignore
    axes = tuple(None if source is None else view.axes[source] for source in sources)
    lengths = {axis: n for axis, n in zip(axes, shape, strict=True) if axis is not None}
    if lengths != dict(enumerate(jnp.shape(view.table))):  # An axis was squeezed or stretched.
        return None
    if view.live is None:
        return view.but(shape=shape, axes=axes)
    kept = [source for source in sources if source is not None]
    live = lax.transpose(view.live, kept + [a for a in range(view.live.ndim) if a not in kept])
    live = live.reshape([1 if source is None else view.live.shape[source] for source in sources])
    return view.but(shape=shape, axes=axes, live=live)


def _broadcast(eqn: core.JaxprEqn, view: View) -> View | None:
    sources = {int(new): old for old, new in enumerate(eqn.params["broadcast_dimensions"])}
    return _moved(eqn, view, [sources.get(axis) for axis in range(len(eqn.params["shape"]))])


def _squeeze(eqn: core.JaxprEqn, view: View) -> View | None:
    kept = [axis for axis in range(len(view.shape)) if axis not in eqn.params["dimensions"]]
    return _moved(eqn, view, kept)


def _transpose(eqn: core.JaxprEqn, view: View) -> View | None:
    return _moved(eqn, view, eqn.params["permutation"])


def _stop_gradient(eqn: core.JaxprEqn, view: View) -> View:
    return view.but(stopped=True)


def _gate(eqn: core.JaxprEqn, live: jax.Array, view: View) -> View | None:
    return view.gated(jnp.expand_dims(live, range(jnp.ndim(live), len(view.shape))))


def _unchanged(eqn: core.JaxprEqn, view: View) -> View:
    return view


RULES: dict[str, Callable[..., View | None]] = {
    "convert_element_type": _cast,
    "broadcast_in_dim": _broadcast,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "stop_gradient": _stop_gradient,
    "functad_gate": _gate,
    # Where the table lies does not change its rows.
    **dict.fromkeys(("copy", "name", "reshard", "sharding_constraint"), _unchanged),
}
"""The view that each primitive makes of a view, or `None` where its result is no view after all."""
