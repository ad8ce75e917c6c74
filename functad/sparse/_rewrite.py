"""Run a jaxpr with its tables as `View`s, adding a probe to what each lookup reads.

A *probe* is an array of zeros, one for each entry that a lookup reads. It changes no value, but its
gradient is the gradient of those entries. So the loss is differentiated with respect to the probes
in place of the table, and JAX does that through `scan`, `cond` and `checkpoint` as it does for any
other input. The table itself is a constant, and no array of its size is made.

An equation with a view among its inputs does one of four things. It makes another view
(`_view.py`), is a lookup (`_lookup.py`), passes the view to a body of its own (`_control.py`), or
uses the table *whole*, which is noted. A first, abstract run without probes finds those uses, and
the shape of each lookup.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import evaluate, located, rebind
from functad.sparse import _broadcasts, _lookup, _view
from functad.sparse._broadcasts import Broadcast, Zeros, full, small
from functad.sparse._sharding import placed, under
from functad.sparse._view import View, is_view

Value = jax.Array | View

Sites = dict[tuple, jax.Array]
"""One array for each lookup: its probe, or the corners of the blocks that it touched.

A key is the lookup's place among nested equations, then its `Block`, then its table's number. The
array of a lookup in a loop has a leading axis for the steps.
"""

Probes = Sites | jax.Array | None
"""One probe for each lookup, or one scalar for them all, or none."""

Outcome = tuple[Sequence[Value], Sites]
"""The outputs of an equation or a jaxpr, and the corners of each lookup in it."""

Rule = Callable[["Rewrite", core.JaxprEqn, list[Any], Probes], Outcome | None]
"""Runs an equation that has a view among its inputs. `None` means that it uses the table whole."""

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}  # Plain calls, and where their body is.


def below(probes: Probes, place: int) -> Probes:
    """The probes of the lookups inside one equation or branch."""
    if not isinstance(probes, dict):
        return probes
    return {key[1:]: probe for key, probe in probes.items() if key[0] == place}


def within(place: int, corners: Sites) -> Sites:
    """The inverse of `below`: the sites of one equation or branch, as its parent knows them."""
    return {(place, *key): x for key, x in corners.items()}


@dataclasses.dataclass
class Rewrite:
    """One run of the loss.

    Attributes:
        rules: The rule for each primitive that has a body.
        counts: The length of each table, by its number.
        spare: The probe of lookups that JAX cannot differentiate, as `_control._while` explains.
        whole: For each table that has been used whole, the first equation that did so.
    """

    rules: dict[str, Rule]
    counts: dict[int, int]
    spare: jax.Array | None = None
    whole: dict[int, core.JaxprEqn] = dataclasses.field(default_factory=dict)

    def run(
        self, jaxpr: core.ClosedJaxpr | core.Jaxpr, args: Sequence[Any], probes: Probes
    ) -> tuple[list[Any], Sites]:
        """The jaxpr's outputs, which may be views, and the corners that each lookup touches."""
        places = itertools.count()
        corners: Sites = {}

        def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Value | Broadcast]:
            place = next(places)
            if any(map(is_view, inputs)):
                if outcome := self._with_views(eqn, inputs, below(probes, place)):
                    corners.update(within(place, outcome[1]))
                    return outcome[0]
                inputs = self.densify(eqn, inputs, eqn.invars)
            if _broadcasts.makes_zeros(eqn):
                return [_broadcasts.zeros(eqn, inputs)]
            # Under `vmap`, `cond` chooses between tables by a mask broadcast to their size.
            if eqn.outvars and getattr(eqn.outvars[0].aval, "dtype", None) == jnp.bool_:
                return _broadcasts.bind(eqn, inputs)
            return rebind(eqn, [full(x) for x in inputs])

        return [full(x) for x in evaluate(jaxpr, args, rule)], corners

    def densify(self, eqn: core.JaxprEqn, values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
        """`values` as arrays of the types of `atoms`, noting that `eqn` uses any tables whole."""
        for x in values:
            if is_view(x) and x.has_gradient:
                self.whole.setdefault(x.number, eqn)
        return [
            placed(x.dense(), atom.aval.sharding) if is_view(x) else x
            for x, atom in zip(values, atoms, strict=True)
        ]

    def _with_views(self, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Outcome | None:
        name = eqn.primitive.name
        if name in _CALLS or name in self.rules:
            return self._with_body(eqn, inputs, probes)
        if name in _lookup.RULES:
            with under(jax.typeof(inputs[0].table).sharding):
                return self._look_up(eqn, inputs, probes)
        view = None
        if name == "select_n":
            cases = inputs[1:]
            # A gate in a custom_jvp rule, as in `seq.fold`, chooses between a tangent and zeros.
            if tangent := next((x for x in cases if is_view(x) and x.zero), None):
                cases = [tangent.but(stopped=True) if isinstance(x, Zeros) else x for x in cases]
            view = _view.select(small(inputs[0]), cases)
        elif name in _view.RULES:
            view = _view.RULES[name](eqn, *map(full, inputs))
        return view and ([view], {})

    def _with_body(self, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Outcome | None:
        name = eqn.primitive.name
        before = set(self.whole)
        if name in _CALLS:
            outcome = self.run(eqn.params[_CALLS[name]], inputs, probes)
        else:
            outcome = self.rules[name](self, eqn, [full(x) for x in inputs], probes)
        for number in self.whole.keys() - before:
            self.whole[number] = located(self.whole[number], eqn)
        return outcome

    def _look_up(self, eqn: core.JaxprEqn, inputs: list[Any], probes: Probes) -> Outcome | None:
        view: View = inputs[0]
        slices = _lookup.RULES[eqn.primitive.name](eqn, *inputs)
        if slices is None:
            return None
        if _lookup.spans_every_row(view, slices):
            picked = _lookup.pick_repeats(view, slices)
            return picked and ([picked], {})
        key = (_lookup.block_of(view, slices), view.number)
        probe = None
        if view.has_gradient:
            probe = probes[key] if isinstance(probes, dict) else probes
        out, corners = _lookup.look_up(view, slices, probe)
        out = placed(out, eqn.outvars[0].aval.sharding)  # type: ignore
        return [out], {key: corners} if view.has_gradient else {}
