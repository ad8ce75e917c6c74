"""Run a jaxpr with its tables as `View`s, adding a probe to the rows of each lookup.

A probe is an array of zeros, one row for each row that is read. Differentiating with respect to
the probes in place of the table gives the gradient of exactly those rows, and JAX does it through
`scan`, `cond` and `checkpoint` as it does for any other input. A first, abstract run without
probes finds the lookups and their shapes, and the tables that are used whole.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import evaluate, rebind
from functad.sparse import _lookup, _view
from functad.sparse._lazy import Broadcasts, located
from functad.sparse._table import placed, under
from functad.sparse._view import View, is_view

Sites = dict[tuple[int, ...], Any]
"""One array a lookup. The key is its place among nested equations, then its table's number."""

Probes = Sites | jax.Array | None
"""One for each lookup; or one scalar for all; or none."""

Rule = Callable[["Rewrite", core.JaxprEqn, list[Any], Probes], tuple[Sequence[Any], Sites] | None]
"""Gives the outputs and touched rows of an equation with a view among its inputs, or None."""


def below(probes: Probes, place: int) -> Probes:
    """The probes of the lookups inside one equation or branch."""
    if not isinstance(probes, dict):
        return probes
    return {key[1:]: probe for key, probe in probes.items() if key[0] == place}


def within(place: int, ids: Sites) -> Sites:
    return {(place, *key): rows for key, rows in ids.items()}


@dataclasses.dataclass
class Rewrite:
    rules: dict[str, Rule]
    counts: dict[int, int]  # Each table's number of rows.
    spare: Any = None  # The probe of lookups that JAX cannot differentiate: see `_while`.
    whole: dict[int, core.JaxprEqn] = dataclasses.field(default_factory=dict)
    indexed: set[int] = dataclasses.field(default_factory=set)  # By indices that are arrays.
    broadcasts: Broadcasts = dataclasses.field(default_factory=Broadcasts)

    def run(self, jaxpr: Any, args: Sequence[Any], probes: Probes) -> tuple[list[Any], Sites]:
        """The outputs, which may be views, and the rows that each lookup touches."""
        places, ids = itertools.count(), {}

        def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            place = next(places)
            if any(map(is_view, inputs)):
                if found := self._with_views(eqn, inputs, below(probes, place)):
                    ids.update(within(place, found[1]))
                    return found[0]
                inputs = self.densify(eqn, inputs, eqn.invars)
            # Only the predicates that `select_n` gets under `vmap` need to be kept small.
            if eqn.outvars and getattr(eqn.outvars[0].aval, "dtype", None) == jnp.bool_:
                return self.broadcasts.bind(eqn, inputs)
            return rebind(eqn, inputs)

        return evaluate(jaxpr, args, rule), ids

    def densify(self, eqn: core.JaxprEqn, values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
        """`values` as arrays, noting that `eqn` uses the tables among them whole."""
        for x in filter(is_view, values):
            if x.number is not None and not x.stopped:
                self.whole.setdefault(x.number, eqn)
        pairs = zip(values, atoms, strict=True)
        return [placed(x.dense(), v.aval.sharding) if is_view(x) else x for x, v in pairs]

    def _with_views(self, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Any:
        name = eqn.primitive.name
        if name in self.rules:
            known = len(self.whole)
            found = self.rules[name](self, eqn, inputs, probes)
            self.whole |= {n: located(self.whole[n], eqn) for n in list(self.whole)[known:]}
            return found
        if name in _lookup.RULES:
            with under(jax.typeof(inputs[0].table).sharding):
                return self._lookup(eqn, inputs, probes)
        view = None
        if name == "select_n" and not is_view(inputs[0]):
            view = _view.select(self.broadcasts.small(inputs[0]), *inputs[1:])
        elif name in _view.RULES:
            view = _view.RULES[name](eqn, *inputs)
        return view and ([view], {})

    def _lookup(self, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Any:
        view: View = inputs[0]
        windows = _lookup.RULES[eqn.primitive.name](eqn, *inputs)
        if windows is None:
            return None
        if _lookup.every_row(view, windows):
            lanes = _lookup.pick_lanes(view, windows)
            return lanes and ([lanes], {})
        if view.number is None or view.stopped:
            out, ids = _lookup.read(view, windows, None)[0], {}
        else:
            key = (view.number,)
            out, rows = _lookup.read(view, windows, probes[key] if type(probes) is dict else probes)
            ids = {key: rows}
            if eqn.primitive.name != "slice":
                self.indexed.add(view.number)
        return [placed(out, eqn.outvars[0].aval.sharding)], ids  # type: ignore
