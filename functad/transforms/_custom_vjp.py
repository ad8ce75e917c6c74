"""`custom_vjp` over structs. `_custom.py` says how a call is handed to JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.tree_util import KeyPath

from functad.core import function_name
from functad.transforms._custom import CustomFunction, Floats, Invocation, P, R, Tracers, named
from functad.transforms._tangents import Frame
from functad.tree import PyTree, Wrapped, checked_wrap, describe, unwrap


class _Rules(NamedTuple):
    fwd: Callable[..., tuple[PyTree, PyTree]]
    bwd: Callable[..., tuple[PyTree, ...]]
    symbolic_zeros: bool
    optimize_remat: bool


class custom_vjp(CustomFunction[P, R]):
    """Give a function of structs its own reverse rule, with `.defvjp(fwd, bwd)`.

    `fwd(*args)` returns `(out, residuals)`, and the residuals may be any struct. Then
    `bwd(residuals, cotangent)` returns a tuple with one gradient an argument, in which `None` for
    any part means zero. Static leaves reach `f` and `fwd` as they are, and can be residuals. The
    cotangent has the types of a gradient of `out`, with zeros for the outputs that are left out.

    Args:
        f: The function.
        nondiff_argnums: Arguments that have no gradient. `bwd` gets them before the residuals, and
            returns nothing for them.
        nondiff_argnames: The same, by name.

    >>> @fd.custom_vjp
    ... def clip_gradient(x, limit):
    ...     return x
    >>> clip_gradient.defvjp(
    ...     lambda x, limit: (x, limit), lambda limit, g: (jnp.clip(g, -limit, limit), None)
    ... )
    >>> float(fd.grad(lambda x: 100 * clip_gradient(x, 2))(1.0))
    2.0
    """

    _rules: _Rules | None = None

    def defvjp(
        self,
        fwd: Callable[..., tuple[R, PyTree]],
        bwd: Callable[..., tuple[PyTree, ...]],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Set the forward and backward rules.

        Args:
            fwd: The forward rule.
            bwd: The backward rule.
            symbolic_zeros: As in JAX, `fwd` gets each traced leaf as a `CustomVJPPrimal`, which
                says whether it is differentiated, and `bwd` gets a `SymbolicZero` for each output
                that is left out.
            optimize_remat: As in JAX, run `f` in place of `fwd` where no residual is needed.
        """
        self._rules = _Rules(fwd, bwd, symbolic_zeros, optimize_remat)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        rules = self._rules
        if rules is None:
            name = function_name(self._fun)
            raise AttributeError(f"{name} has no rule yet. Call {name}.defvjp(fwd, bwd) first.")
        call = Invocation(self, args, kwargs)
        flat: Any = jax.custom_vjp(call.primal())
        flat.defvjp(
            _forward(call, rules),
            _backward(call, rules),
            symbolic_zeros=rules.symbolic_zeros,
            optimize_remat=rules.optimize_remat,
        )
        floats, outputs = flat(*call.inputs)
        return outputs.fill(floats)


class _Saved(NamedTuple):
    """What the forward rule leaves for the backward rule."""

    residuals: Wrapped
    inputs: Frame
    outputs: Frame
    tracers: Tracers


def _forward(call: Invocation, rules: _Rules) -> Callable[..., Any]:
    def forward(floats: Floats, inputs: Frame, tracers: Tracers) -> tuple[Any, _Saved]:
        # Only the differentiated arguments reach the user as `CustomVJPPrimal`s.
        plain = (inputs, tracers)
        plain_inputs, tracers = (
            custom_vjp_primal_tree_values(plain) if rules.symbolic_zeros else plain
        )
        args = call.arguments(floats, inputs, tracers)
        with call.unchanged(args):
            floats, outputs, residuals = call.split_pair(rules.fwd(*args), "forward", "residuals")
        residuals = checked_wrap(residuals, "residuals")
        saved = _Saved(residuals, _bookkeeping(plain_inputs), _bookkeeping(outputs), tracers)
        return (floats, outputs), saved

    return named(forward, f"{call.name}_fwd")


def _backward(call: Invocation, rules: _Rules) -> Callable[..., Any]:
    rule = f"the backward rule of {call.name}"

    def name(path: KeyPath) -> str:
        return f"In {rule}, the gradient for {call.show(path)}"

    def backward(saved: _Saved, cotangents: tuple[Floats, Frame]) -> tuple[Any, None, None]:
        cotangent = saved.outputs.gradient(cotangents[0])
        found = rules.bwd(*call.constants(saved.tracers), unwrap(saved.residuals), cotangent)
        count = len(call.positions)
        if not isinstance(found, tuple | list) or len(found) != count:
            raise TypeError(
                f"With {count} arguments, {rule} must return a tuple of {count} gradients, but it "
                f"returned {describe(found)}. Give None for an argument without one, and write "
                "(gradient,) for a single argument."
            )
        # JAX lets a rule return a wider float than its argument, as in mixed precision.
        return saved.inputs.read(tuple(found), call.avals, name, any_precision=True), None, None

    return named(backward, f"{call.name}_bwd")


def _bookkeeping(frame: Frame) -> Frame:
    """The frame without its integer data, which a gradient does not need and JAX would store."""
    pairs = zip(frame.rest, frame.treedef.layout, strict=True)
    return Frame([x if x is None or layout else () for x, layout in pairs], frame.treedef)
