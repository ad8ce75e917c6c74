"""`View`: a table that has been cast, repeated for the lanes of a `vmap` or gated, but not read.

Under `vmap`, `lax.cond` broadcasts a table to every lane and stops its gradient in the lanes that
take another branch; `seq.map` does the like with a gate. None of that is computed here. It is
noted, and applied to the rows that a lookup reads.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    table: Any
    number: int | None = _static()  # Which table; None if its lookups need no probe.
    shape: tuple[int, ...] = _static()
    axes: tuple[int | None, ...] = _static()  # The table's axis for each axis, or None for lanes.
    casts: tuple[Any, ...] = _static(())
    live: Any = None  # Where gradients pass, if not everywhere. It has length 1 in table axes.
    stopped: bool = _static(False)  # They pass nowhere.
    zero: bool = _static(False)  # Stands for the table's tangent: reads zeros.

    @classmethod
    def of(cls, table: Any, number: int) -> "View":
        return cls(table, number, jnp.shape(table), tuple(range(jnp.ndim(table))))

    def but(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def arrange(self, x: Any, shape: tuple[int, ...]) -> Any:
        """Turn `x`, whose last axes are the table's, into `shape`, whose last are the view's."""
        lead = len(shape) - len(self.axes)
        for dtype in self.casts:
            x = x.astype(dtype)
        x = lax.transpose(x, [*range(lead), *(lead + t for t in self.axes if t is not None)])
        own = [lead + a for a, t in enumerate(self.axes) if t is not None]
        return lax.broadcast_in_dim(x, shape, [*range(lead), *own])

    def dense(self) -> Any:
        x = self.arrange(jnp.zeros_like(self.table) if self.zero else self.table, self.shape)
        return lax.stop_gradient(x) if self.stopped else x

    def gated(self, live: Any) -> "View | None":
        """The view, live only where `live` holds; None if that differs within the table."""
        if any(n != 1 and t is not None for n, t in zip(live.shape, self.axes, strict=True)):
            return None
        return self.but(live=live if self.live is None else self.live & live)


def is_view(x: Any) -> bool:
    return isinstance(x, View)


def _cast(eqn: core.JaxprEqn, view: View) -> View | None:
    dtype = eqn.params["new_dtype"]
    return view.but(casts=(*view.casts, dtype)) if jnp.issubdtype(dtype, jnp.inexact) else None


def _moved(view: View, sources: list[int | None], shape: tuple[int, ...]) -> View | None:
    """The view whose axes are `sources` of this one; None is a new axis."""
    axes = tuple(None if a is None else view.axes[a] for a in sources)
    sizes = {t: n for t, n in zip(axes, shape, strict=True) if t is not None}
    if sizes != dict(enumerate(jnp.shape(view.table))):
        return None
    live = view.live
    if live is not None:
        kept = [a for a in sources if a is not None]
        live = lax.transpose(live, kept + [a for a in range(live.ndim) if a not in kept])
        live = live.reshape([1 if a is None else view.live.shape[a] for a in sources])
    return view.but(shape=shape, axes=axes, live=live)


def _shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape  # type: ignore


def _broadcast(eqn: core.JaxprEqn, view: View) -> View | None:
    sources = {int(d): a for a, d in enumerate(eqn.params["broadcast_dimensions"])}
    return _moved(view, [sources.get(d) for d in range(len(_shape(eqn)))], _shape(eqn))


def _squeeze(eqn: core.JaxprEqn, view: View) -> View | None:
    kept = [a for a in range(len(view.shape)) if a not in eqn.params["dimensions"]]
    return _moved(view, list(kept), _shape(eqn))


def _gate(eqn: core.JaxprEqn, live: Any, view: View) -> View | None:
    return view.gated(jnp.expand_dims(live, range(jnp.ndim(live), len(view.shape))))


def select(which: Any, *cases: Any) -> View | None:
    """A choice, for each lane, between views of one table that differ only in being live."""
    form = lambda v: (id(v.table), v.number, v.axes, v.casts, v.zero) if is_view(v) else None
    if len(set(map(form, cases))) > 1 or is_view(which):
        return None
    which = jnp.expand_dims(which, range(jnp.ndim(which), len(cases[0].shape)))
    live = jnp.zeros(which.shape, bool)
    for n, case in enumerate(cases):
        if not case.stopped:
            chosen = which.astype(jnp.int32) == n
            live |= chosen if case.live is None else chosen & case.live
    return cases[0].but(live=None, stopped=all(case.stopped for case in cases)).gated(live)


# Each returns None where the result is no view after all.
RULES: dict[str, Callable[..., View | None]] = {
    "convert_element_type": _cast,
    "broadcast_in_dim": _broadcast,
    "squeeze": _squeeze,
    "transpose": lambda eqn, view: _moved(view, list(eqn.params["permutation"]), _shape(eqn)),
    "stop_gradient": lambda eqn, view: view.but(stopped=True),
    "functad_gate": _gate,
    # Where the table lies does not change its rows.
    **dict.fromkeys(("copy", "name", "reshard", "sharding_constraint"), lambda eqn, view: view),
}
