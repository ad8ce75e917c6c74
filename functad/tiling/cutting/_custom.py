"""Functions with a derivative rule of their own, which may look farther than the function does.

Each tile pulls back only the cotangent of its own cells, and the tiles' gradients are added up.
That is right for a rule that is linear in its cotangent. Such a rule is turned into a forward rule,
by transposing it, and cut like any other code. A rule that is not linear, such as one that clips,
is right only if each cell's cotangent reaches it in one piece, from one tile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad

from functad.core import (
    compat,
    equations,
    evaluate,
    fill,
    has_linear_rule,
    jvp_jaxpr,
    only,
    pull_back,
    rebind,
    report_if,
    scatter,
    within,
    without_dead_code,
)
from functad.tiling.cutting import _callbacks
from functad.tiling.cutting._control import arrays_of, conformed, holding, joined
from functad.tiling.cutting._cutter import Cutter
from functad.tiling.cutting._values import Cut, NotLocal, Value, Whole, where
from functad.tree import is_inexact

Eqn = core.JaxprEqn
Flags = Sequence[bool]


def _is_vjp(eqn: Eqn) -> bool:
    return eqn.primitive is primitives.custom_vjp_call_p


def _name(eqn: Eqn) -> str:
    inner = eqn.params.get("call_jaxpr")
    return compat.closed(inner).jaxpr.debug_info.func_src_info if inner else where(eqn)


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _differentiable(eqn: Eqn) -> list[bool]:
    return [
        is_inexact(x) and n >= eqn.params.get("num_consts", 0)
        for n, x in enumerate(_types(eqn.invars))
    ]


def _backward(eqn: Eqn, moving: Flags) -> core.ClosedJaxpr:
    """`(*inputs, *cotangents of the float results) -> gradients of the moving inputs`."""
    results = _types(eqn.outvars)
    trace = jax.make_jaxpr(
        lambda xs, cts: pull_back(functools.partial(rebind, eqn), xs, moving, cts)
    )
    return without_dead_code(
        trace(_types(eqn.invars), only(results, list(map(is_inexact, results))))
    )


def _forward(eqn: Eqn, moving: Flags, backward: core.ClosedJaxpr) -> core.ClosedJaxpr | None:
    """A backward rule as `(*inputs, *tangents) -> (*results, *tangents)`, if it is linear."""
    types = _types(eqn.invars)

    def both(xs: list[Array], tangents: list[Array]) -> list[Array]:
        pull = jax.linear_transpose(
            lambda *cts: evaluate(backward, [*xs, *cts]), *backward.in_avals[len(xs) :]
        )
        return [*evaluate(eqn.params["call_jaxpr"], xs), *pull(tangents)]

    try:
        return jax.make_jaxpr(both)(types, list(compress(types, moving)))
    except Exception:  # JAX has many ways to say that an operation is not linear.
        return None


def nonlinear_rules(eqns: Any) -> list[str]:
    """The names of the `custom_vjp` functions among these equations whose rules are not linear."""

    def is_nonlinear(eqn: Eqn) -> bool:
        moving = _differentiable(eqn)
        if not any(moving) or _callbacks.holds_callback(eqn):
            return False
        backward = _backward(eqn, moving)
        taken_on_trust = any(map(_callbacks.is_callback, equations(backward)))
        return not taken_on_trust and _forward(eqn, moving, backward) is None

    return [_name(eqn) for eqn in eqns if _is_vjp(eqn) and is_nonlinear(eqn)]


def _values_only(cutter: Cutter) -> Cutter:
    return dataclasses.replace(cutter, setting=dataclasses.replace(cutter.setting, order=0))


def _check_zero(cutter: Cutter, eqn: Eqn, inputs: list[Value], backward: core.ClosedJaxpr) -> None:
    """Transposition overlooks a term that a rule adds whatever the cotangent, so test for one."""
    if all(map(has_linear_rule, filter(_is_vjp, within(eqn)))):
        return
    report = cutter.setting.report(
        f"a derivative rule in {_name(eqn)} gives a gradient where its cotangent is zero, which "
        "each tile would add again. Add that term to the loss instead"
    )

    def at_zero(*xs: Array) -> list[Array]:
        zeros = [ad.zeros_like_aval(aval) for aval in backward.in_avals[len(xs) :]]
        for gradient in evaluate(backward, [*lax.stop_gradient(xs), *zeros]):
            report_if(abs(gradient) > 0, report)
        return []

    _values_only(cutter).run_function(at_zero, inputs)


def unseen_rules(
    cutter: Cutter, eqn: Eqn, inputs: list[Value], results: Sequence[Value]
) -> list[Value]:
    """Guard the rules in an equation that is not opened: a stencil, or one on shared values."""
    moving = [x.moving and flag for x, flag in zip(inputs, _differentiable(eqn), strict=True)]
    if not cutter.setting.order or cutter.pretend or not any(moving):
        return list(results)
    if not any(map(_is_vjp, within(eqn))) or _callbacks.holds_callback(eqn):
        return list(results)
    _check_zero(cutter, eqn, inputs, _backward(eqn, moving))
    if not (names := nonlinear_rules(within(eqn))):
        return list(results)
    if not all(isinstance(x, Cut) for x in results):
        raise _shared(names[0])
    return [x.but(rule=names[0]) for x in results]  # type: ignore


def _shared(name: str) -> NotLocal:
    return NotLocal(
        f"the derivative rule of {name} is not linear in its cotangent, and acts on a value that "
        "all cells share, of whose gradient a tile has only a part. Apply it before the tiled call",
        certain=True,
    )


def rule(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    """For `custom_jvp`, `custom_vjp` and `custom_linear_solve`."""
    if _callbacks.holds_callback(eqn):
        return _callbacks.rule(cutter, eqn, inputs)
    moving = [x.moving and flag for x, flag in zip(inputs, _differentiable(eqn), strict=True)]
    if not cutter.setting.order or not any(moving):
        return _run_primal(cutter, eqn, inputs)
    if _is_vjp(eqn):
        derivative = _backward(eqn, moving)
    else:
        plain = jax.make_jaxpr(functools.partial(rebind, eqn))(_types(eqn.invars))
        derivative, moved = jvp_jaxpr(plain, moving)
    if any(map(_callbacks.is_callback, equations(derivative))):
        return _callbacks.rule(cutter, eqn, inputs)
    staged = _Staged(cutter, inputs, moving)
    primal = staged.trace(lambda inner, xs, _: _run_primal(inner, eqn, xs), [], 0)
    try:
        if not _is_vjp(eqn):
            return _with_jvp(eqn, staged, primal, derivative, moved)  # type: ignore
        _check_zero(cutter, eqn, inputs, derivative)
        if (forward := _forward(eqn, moving, derivative)) is None:
            return _with_vjp(eqn, staged, primal, derivative)
        return _with_jvp(eqn, staged, primal, forward, list(map(is_inexact, _types(eqn.outvars))))
    except NotLocal as error:
        message = f"in the derivative rule of {_name(eqn)}, {error}"
        raise NotLocal(message, certain=error.certain) from None


def _run_primal(cutter: Cutter, eqn: Eqn, inputs: list[Value]) -> list[Value]:
    if eqn.primitive is not primitives.linear_solve_p:
        return cutter.run(eqn.params["call_jaxpr"], inputs)
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    operands = [*inputs[first : first + counts.solve], *inputs[sum(counts) :]]
    return cutter.run(eqn.params["jaxprs"].solve, operands)


@dataclasses.dataclass
class _Piece:
    """A function or its rule, cut: `(*closure, *moving inputs, *further inputs) -> results`."""

    jaxpr: core.ClosedJaxpr
    closure: list[Array]
    results: list[Value]


@dataclasses.dataclass
class _Staged:
    """Traces the pieces of a new custom function now, since JAX would call its rule too late."""

    cutter: Cutter
    inputs: list[Value]
    moving: Flags

    @property
    def arguments(self) -> list[Value]:
        return list(compress(self.inputs, self.moving))

    def trace(
        self, fun: Callable[..., Sequence[Value]], further: Sequence[Value], order: int
    ) -> _Piece:
        inner = self.cutter.nested(setting=dataclasses.replace(self.cutter.setting, order=order))
        results: list[Value] = []

        def on_arrays(arrays: list[Array], more: list[Array]) -> list[Array]:
            own = scatter(list(map(holding, self.arguments, arrays)), self.moving)
            found = fun(inner, fill(own, self.inputs), list(map(holding, further, more)))
            results.extend(map(inner.sure, found))
            return arrays_of(results)

        types = ([jax.typeof(x.array) for x in some] for some in (self.arguments, further))
        return _Piece(*compat.open_constants(jax.make_jaxpr(on_arrays)(*types)), results)


def _with_jvp(
    eqn: Eqn, staged: _Staged, primal: _Piece, jvp: core.ClosedJaxpr, moved: Flags
) -> list[Value]:
    like = [*primal.results, *compress(primal.results, moved)]

    def cut_jvp(inner: Cutter, xs: list[Value], tangents: list[Value]) -> list[Value]:
        found = conformed(inner, eqn, inner.run(without_dead_code(jvp), [*xs, *tangents]), like)
        for x, other in zip(found, like, strict=True):
            if isinstance(other, Whole) and not other.fault and (isinstance(x, Cut) or x.fault):
                raise NotLocal("a value that all cells share depends on the volume", certain=True)
        return found

    derivative = staged.trace(cut_jvp, staged.arguments, staged.cutter.setting.order - 1)
    count = len(primal.results)

    @jax.custom_jvp
    def fun(closures: tuple[list, list], xs: list[Array]) -> list[Array]:
        return evaluate(primal.jaxpr, [*closures[0], *xs])

    @fun.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list, list]:
        (_, closure), xs = primals
        found = evaluate(derivative.jaxpr, [*closure, *xs, *tangents[1]])
        zeros = [ad.zeros_like_aval(jax.typeof(x).to_tangent_aval()) for x in found[:count]]
        return found[:count], fill(scatter(found[count:], moved), zeros)

    arrays = fun(
        lax.stop_gradient((primal.closure, derivative.closure)), arrays_of(staged.arguments)
    )
    slopes = fill(scatter(derivative.results[count:], moved), primal.results)
    join = functools.partial(joined, staged.cutter, eqn)
    every = zip(primal.results, derivative.results, slopes, strict=False)
    return [
        holding(functools.reduce(join, xs), array) for xs, array in zip(every, arrays, strict=True)
    ]


def _with_vjp(eqn: Eqn, staged: _Staged, primal: _Piece, backward: core.ClosedJaxpr) -> list[Value]:
    """A rule that is not linear must work cell by cell."""
    floats = list(map(is_inexact, _types(eqn.outvars)))
    outputs = list(compress(primal.results, floats))
    if not all(isinstance(x, Cut) for x in outputs):
        raise _shared(_name(eqn))
    given = [x for x in (*staged.inputs, *outputs) if isinstance(x, Cut)]

    def cut_backward(inner: Cutter, xs: list[Value], cotangents: list[Value]) -> list[Value]:
        # Marked so, any operation that moves entries along the axis refuses them.
        marked = [x.but(rule=_name(eqn)) if isinstance(x, Cut) else x for x in (*xs, *cotangents)]
        found = conformed(inner, eqn, inner.run(backward, marked), staged.arguments)
        for x, argument in zip(found, staged.arguments, strict=True):
            if isinstance(argument, Whole) and (isinstance(x, Cut) or x.fault):
                raise getattr(x, "fault", None) or _shared(_name(eqn))
        return found

    derivative = staged.trace(cut_backward, outputs, staged.cutter.setting.order - 1)

    def values(closures: tuple[list, list], xs: list[Array]) -> list[Array]:
        return evaluate(primal.jaxpr, [*closures[0], *xs])

    def gradients(saved: Any, cotangents: list[Array]) -> tuple[None, list[Array]]:
        (_, closure), xs = saved
        return None, evaluate(derivative.jaxpr, [*closure, *xs, *compress(cotangents, floats)])

    values.__name__ = values.__qualname__ = _name(eqn).split(" at ")[0]
    fun = jax.custom_vjp(values)
    fun.defvjp(lambda *args: (values(*args), args), gradients)
    arrays = fun(
        lax.stop_gradient((primal.closure, derivative.closure)), arrays_of(staged.arguments)
    )

    def result(x: Value, array: Array) -> Value:
        if not isinstance(x, Cut):
            return holding(x, array)
        # The rule may read any operand, also one that the function's value does not.
        low = max(math.ceil(y.low / y.place.scale * x.place.scale) for y in given)
        high = max(math.ceil(y.high / y.place.scale * x.place.scale) for y in given)
        return x.but(array=array, low=low, high=high, rule=_name(eqn), source=None)

    return list(map(result, primal.results, arrays))
