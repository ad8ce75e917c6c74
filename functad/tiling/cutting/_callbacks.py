"""Callbacks and hand-written kernels, which cannot be seen into: the user states their halo.

Such an equation is made for fixed shapes, and its Python may hold on to them. So it is not changed,
but replaced by its *twin*: the same equation in a trace of the function on the patch's shapes.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import ceil
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from functad.core import Composite, equations, is_custom, jvp_through, rebind, within
from functad.tiling.cutting._cutter import Cutter
from functad.tiling.cutting._passing import first_cut
from functad.tiling.cutting._sliding import moved
from functad.tiling.cutting._values import (
    Cut,
    NotLocal,
    Place,
    Value,
    Whole,
    runs_over_axis,
    shape_of,
    where,
)

Eqn = core.JaxprEqn
_CALLBACKS = (
    "pure_callback",
    "io_callback",
    "buffer_callback",
    "ffi_call",
    "pallas_call",
    "functad_torch",
)

twin_p = Composite("functad_twin")
"""A twin with its number, by which the cut along the next axis finds the next twin."""


def _twin_jvp(
    primals: Sequence, tangents: Sequence, *, twin: Eqn, number: int
) -> tuple[list, list]:
    return jvp_through(functools.partial(rebind, twin), primals, tangents)


twin_p.def_expand(lambda *operands, twin, number: rebind(twin, operands))
twin_p.def_effectful_abstract_eval(
    lambda *_, twin, number: ([v.aval for v in twin.outvars], twin.effects)
)
ad.primitive_jvps[twin_p] = _twin_jvp


def is_callback(eqn: Eqn) -> bool:
    return eqn.primitive.name in _CALLBACKS or eqn.primitive is twin_p


def holds_callback(eqn: Eqn) -> bool:
    return any(map(is_callback, within(eqn)))


class Twins:
    """Finds the twins for one axis. `trace(length)` is the program with that axis so long."""

    def __init__(
        self,
        whole: core.ClosedJaxpr,
        trace: Callable[[int], core.ClosedJaxpr],
        size: int,
        align: int,
    ) -> None:
        self._whole = _candidates(whole)
        self._at = functools.cache(lambda length: _candidates(trace(length)))
        self._size = size
        # A step that strides by powers of two also divide.
        self.step = align << max((size // (2 * align)).bit_length() - 1, 0)

    def number(self, eqn: Eqn) -> int | None:
        if eqn.primitive is twin_p:
            return eqn.params["number"]
        return next((n for n, other in enumerate(self._whole) if other.params is eqn.params), None)

    def at(self, number: int, length: int) -> Eqn:
        found = self._at(length)
        if [e.primitive for e in found] != [e.primitive for e in self._whole]:
            raise _unlike(self._whole[number])
        return found[number]

    def shorter(self, number: int) -> Eqn:
        """The twin on an axis that is shorter by `step`, which shows what lies along the axis."""
        return self.at(number, self._size - self.step)


def _candidates(jaxpr: core.ClosedJaxpr) -> list[Eqn]:
    return [eqn for eqn in equations(jaxpr) if is_callback(eqn) or is_custom(eqn)]


def _unlike(eqn: Eqn) -> NotLocal:
    return NotLocal(
        f"{where(eqn)} does not get arrays of matching shapes when the function runs on a tile. If "
        "it has strides, give their product as align="
    )


def rule(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    twins: Twins = cutter.setting.twins
    own = eqn.params["twin"] if eqn.primitive is twin_p else eqn
    if cutter.setting.reach is None:
        raise NotLocal(
            f"its halo cannot be worked out, because of {where(own)}. Pass halo=, the farthest "
            "that a result's cell looks along each axis (0 for cell-by-cell work)"
        )
    number = twins.number(eqn)
    if number is None or twins.step >= cutter.setting.size:
        raise _unlike(own)
    cutter.needs.callback = cutter.needs.callback or where(own)
    shorter = twins.shorter(number)
    if (len(shorter.invars), len(shorter.outvars)) != (len(own.invars), len(own.outvars)):
        raise _unlike(own)
    like = first_cut(inputs)[1]

    def place_of(atom: Any, other: Any) -> Place | None:
        pairs = list(zip(shape_of(atom), shape_of(other), strict=True))
        dims = [d for d, (a, b) in enumerate(pairs) if a != b]
        if len(dims) != 1:
            return None
        size, less = pairs[dims[0]]
        if size == like.place.length * like.place.outer:
            return like.place._replace(dim=dims[0])
        return Place(dims[0], size, Fraction(size - less, twins.step), 1, like.place.flipped)

    operands: list[Value] = []
    for x, atom, other in zip(inputs, own.invars, shorter.invars, strict=True):
        if isinstance(x, Whole) and (place := place_of(atom, other)):
            x = cutter.part(x, place, own)
        elif isinstance(x, Whole):
            cutter.anywhere(x, where(own))
        operands.append(x)
    same_length = cutter.setting.patch == cutter.setting.size
    twin = own if same_length else twins.at(number, cutter.setting.patch)
    if _shapes(twin.invars) != [jax.typeof(x.array).shape for x in operands]:
        raise _unlike(own)
    arrays = twin_p.bind(*(x.array for x in operands), twin=twin, number=number)

    # It adds no margins here: its own reach is part of the halo that the user gave.
    cuts = [x for x in operands if isinstance(x, Cut)]
    for x in cuts:
        if x.rule:
            moved(cutter, own, x, x.place.length, 0, 0)
    results: list[Value] = []
    for array, atom, other in zip(arrays, own.outvars, shorter.outvars, strict=True):
        if (place := place_of(atom, other)) is None:
            results.append(Whole(array, fault=runs_over_axis(own)))
            continue
        if array.shape[place.dim] != cutter.length(cutter.admit(place)) * place.outer:
            raise _unlike(own)
        low = max(ceil(x.low / x.place.scale * place.scale) for x in cuts)
        high = max(ceil(x.high / x.place.scale * place.scale) for x in cuts)
        results.append(Cut(array, place, low, high))
    return results


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return list(map(shape_of, atoms))
