"""Send each equation to its rule, and cut a whole program."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.core import primitives

from functad.core import (
    ELEMENTWISE,
    Composite,
    check_p,
    expansion,
    is_custom,
    rebind,
    without_dead_code,
)
from functad.tiling.cutting import _callbacks, _control, _custom, _lookups, _passing, _sliding
from functad.tiling.cutting._cutter import Cutter, Rule
from functad.tiling.cutting._values import (
    Cut,
    Maker,
    Needs,
    NotLocal,
    Place,
    Setting,
    Value,
    Whole,
    runs_over_axis,
)
from functad.tree import is_inexact

Eqn = core.JaxprEqn

# Each is replaced by the jaxpr in this parameter.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
}
_REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


class Findings(NamedTuple):
    jaxpr: core.ClosedJaxpr  # Takes the old inputs, cut, and then where the patch starts.
    halo: int
    needs: Needs


def cut_axis(
    jaxpr: core.ClosedJaxpr,
    axis: int,
    volumes: Sequence[bool],
    moving: Sequence[bool],
    setting: Setting,
) -> Findings:
    """Cut `axis` of the inputs that are `volumes`, and of all results. Raises `NotLocal`."""
    place = Place(axis, setting.size, Fraction(1))
    needs, margins = Needs(), [0]

    def on_patch(arrays: list[Array], start: Array) -> list[Array]:
        cutter = Cutter(setting, start, _dispatch, needs)
        inputs = [
            Cut(x, place, moving=on) if is_volume else Whole(x, moving=on)
            for x, is_volume, on in zip(arrays, volumes, moving, strict=True)
        ]
        results = [cutter.part(cutter.sure(x), place) for x in cutter.run(jaxpr, inputs)]
        margins.extend(m for x in results for m in (x.low, x.high))
        return [x.array for x in results]

    types = [
        x.update(shape=(*x.shape[:axis], setting.patch, *x.shape[axis + 1 :])) if is_volume else x  # type: ignore
        for x, is_volume in zip(jaxpr.in_avals, volumes, strict=True)
    ]
    new = jax.make_jaxpr(on_patch)(types, jax.ShapeDtypeStruct((), "int32"))
    if setting.periodic and setting.size % needs.align:
        raise NotLocal(
            f"its strides repeat every {needs.align} cells, which does not divide the periodic "
            f"axis of {setting.size}. Give a tile that spans that axis"
        )
    # Arrays of the whole volume's size were traced too, in case they were needed.
    return Findings(without_dead_code(new), max(margins), needs)


def _dispatch(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    name = eqn.primitive.name
    if name in _CALLS:
        return cutter.run(eqn.params[_CALLS[name]], inputs, eqn)
    if name in ("device_put", "optimization_barrier"):
        return inputs
    avals: list[Any] = [var.aval for var in eqn.outvars]
    if avals and not eqn.effects and all(0 in getattr(aval, "shape", ()) for aval in avals):
        return [Whole(jnp.zeros(aval.shape, aval.dtype)) for aval in avals]
    moving = name != "stop_gradient" and any(x.moving for x in inputs)
    if not any(
        isinstance(x, Cut) or (x.doubled and name in ("gather", "dynamic_slice")) for x in inputs
    ):
        results = _on_whole(eqn, inputs, moving)  # type: ignore
        return _custom.unseen_rules(cutter, eqn, inputs, results)
    if any(isinstance(x, Cut) and x.unsure is not None for x in inputs):
        return _with_unsure(cutter, eqn, inputs)
    results = _rule_for(eqn)(cutter, eqn, inputs)
    if name in _control.RULES:  # Its body has told which results a derivative reaches.
        return list(results)
    if name == "stencil":
        results = _custom.unseen_rules(cutter, eqn, inputs, results)
    return [_moving(x, moving and is_inexact(jax.typeof(x.array))) for x in results]


def _moving(x: Value, moving: bool) -> Value:
    return x if x.moving == moving else dataclasses.replace(x, moving=moving)


def _rule_for(eqn: Eqn) -> Rule:
    name = eqn.primitive.name
    if rule := (_sliding.RULES | _lookups.RULES | _control.RULES).get(name):
        return rule
    if _callbacks.is_callback(eqn):
        return _callbacks.rule
    if is_custom(eqn) or eqn.primitive is primitives.linear_solve_p:
        return _custom.rule
    if eqn.primitive is check_p or name in ("debug_callback", "debug_print"):
        return _effect
    if isinstance(eqn.primitive, Composite):
        return lambda cutter, eqn, inputs: cutter.run(expansion(eqn), inputs)
    return _passing.rule


def _on_whole(eqn: Eqn, inputs: list[Whole], moving: bool) -> list[Value]:
    """An equation that does not touch the bulk of the axis runs as it is."""
    ends = {x.end for x in inputs} - {0}
    fault = next(
        (x.fault for x in inputs if x.fault), runs_over_axis(eqn) if len(ends) > 1 else None
    )
    static = all(x.static for x in inputs) and not eqn.effects
    return [
        Whole(
            y, Maker(eqn, inputs, n), static, moving and is_inexact(jax.typeof(y)), sum(ends), fault
        )
        for n, y in enumerate(rebind(eqn, [x.array for x in inputs]))
    ]


def _with_unsure(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """Put off the check of a lookup while it is cheap to follow where its entries go."""
    name = eqn.primitive.name
    if name not in ELEMENTWISE and name not in _REARRANGING:
        return _dispatch(cutter, eqn, list(map(cutter.sure, inputs)))
    plain = [x.but(unsure=None) if isinstance(x, Cut) else x for x in inputs]
    (result,) = _dispatch(cutter, eqn, plain)
    assert isinstance(result, Cut)
    if name in _REARRANGING:
        (flags,) = _dispatch(cutter, eqn, [plain[0].but(array=inputs[0].unsure)])  # type: ignore
        return [result.but(unsure=flags.array)]
    if name == "select_n" and jax.typeof(inputs[0].array).ndim:
        inputs = [cutter.part(inputs[0], result.place, eqn), *inputs[1:]]
    return [_passing.unsure_after(eqn, inputs, result)]


def _effect(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """A check, or a print, sees the patch."""
    if eqn.primitive is check_p:
        cutter.check(inputs[0], eqn.params["report"])  # type: ignore
    else:
        rebind(eqn, [x.array for x in inputs])
    return []
