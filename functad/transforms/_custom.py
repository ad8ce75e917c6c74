"""`custom_vjp` over structs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
from jax.tree_util import KeyPath, keystr

from functad.core import argument_name, function_name
from functad.transforms._tangents import Frame
from functad.tree import Wrapped, describe, flatten, is_traced, unwrap, wrap

P = ParamSpec("P")
R = TypeVar("R")


class custom_vjp(Generic[P, R]):
    """Give a function of structs its own reverse rule, with `.defvjp(fwd, bwd)`.

    `fwd(*args)` returns `(out, residuals)`, and the residuals may be any struct. Then
    `bwd(residuals, cotangent)` returns a tuple with one gradient an argument, in which `None` for
    any part means zero. Static leaves reach `f` and `fwd` as they are, and can be residuals. The
    cotangent has the types of a gradient of `out`, with zeros for the outputs that are left out.

    >>> @fd.custom_vjp
    ... def clip_gradient(x, limit):
    ...     return x
    >>> clip_gradient.defvjp(
    ...     lambda x, limit: (x, limit), lambda limit, g: (jnp.clip(g, -limit, limit), None)
    ... )
    >>> float(fd.grad(lambda x: 100 * clip_gradient(x, 2))(1.0))
    2.0
    """

    def __init__(self, f: Callable[P, R]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._fun = f
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., tuple[R, Any]], bwd: Callable[[Any, Any], Any]) -> None:
        """Set the forward and backward rules."""
        self._rules = fwd, bwd

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else jax.tree_util.Partial(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._rules is None:
            name = function_name(self._fun)
            raise AttributeError(f"{name} has no rule yet. Call {name}.defvjp(fwd, bwd) first.")
        call = _Call(self._fun, *self._rules)
        floats, frame = Frame.split(_positional(self._fun, args, kwargs), call.argument)
        call.avals = [jax.typeof(x) for x in floats]
        flat = jax.custom_vjp(call.primal)
        flat.defvjp(call.forward, call.backward)
        floats, frame = flat(floats, frame)
        return frame.fill(floats)


class _Call:
    """The rules of one call, on float leaves and their `Frame`s. JAX may run them much later."""

    def __init__(self, fun: Callable[..., Any], fwd: Callable, bwd: Callable) -> None:
        self.fun, self.fwd, self.bwd = fun, fwd, bwd
        self.avals: list[Any] = []
        self.result: Any = None  # The treedef of what `fun` returned, if it has run.

    def argument(self, path: KeyPath) -> str:
        return argument_name(self.fun, path[0].idx) + keystr(path[1:]) if path else "the arguments"

    def primal(self, floats: list[Any], inputs: Frame) -> tuple[list[Any], Frame]:
        floats, outputs = Frame.split(self.fun(*inputs.fill(floats)), "result")
        self.result = outputs.treedef
        return floats, outputs

    def forward(self, floats: list[Any], inputs: Frame) -> tuple[Any, Any]:
        rule = f"The forward rule of {function_name(self.fun)}"
        pair = self.fwd(*inputs.fill(floats))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{rule} returned {describe(pair)}. Return a pair (out, residuals), with None "
                "for no residuals."
            )
        out, residuals = pair[0], wrap(pair[1])
        residuals._treedef.check_static("residuals", hashable=False)
        if self.result is not None and flatten(out)[1] != self.result:
            # Dicts may differ in order, and static leaves are the function's.
            leaves = self.result.flatten_up_to(out, f"{rule}: its output", lambda _: False)
            if all(map(is_traced, leaves)):
                out = self.result.unflatten(leaves)
        floats, outputs = Frame.split(out, "result")
        return (floats, outputs), (residuals, _bookkeeping(inputs), _bookkeeping(outputs))

    def backward(self, saved: tuple[Wrapped, Frame, Frame], cotangent: Any) -> tuple[Any, None]:
        residuals, inputs, outputs = saved
        found = self.bwd(unwrap(residuals), outputs.gradient(cotangent[0]))
        rule, count = f"the backward rule of {function_name(self.fun)}", len(inputs.treedef.root[2])
        if not isinstance(found, tuple | list) or len(found) != count:
            raise TypeError(
                f"With {count} arguments, {rule} must return a tuple of {count} gradients, but it "
                f"returned {describe(found)}. Give None for an argument without one, and write "
                "(gradient,) for a single argument."
            )
        name = lambda path: f"In {rule}, the gradient for {self.argument(path)}"
        return inputs.read(tuple(found), self.avals, name), None


def _bookkeeping(frame: Frame) -> Frame:
    """The frame without the integer data, which a gradient does not need."""
    pairs = zip(frame.rest, frame.treedef.layout, strict=True)
    return Frame([x if x is None or layout else () for x, layout in pairs], frame.treedef)


def _positional(fun: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple:
    """As in JAX, the rules get every argument by position, defaults included."""
    try:
        signature = inspect.signature(fun)
    except (TypeError, ValueError):
        extra = kwargs
    else:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, extra = bound.args, [name for name in bound.kwargs if name in kwargs]
    if extra:
        raise TypeError(
            f"{function_name(fun)} got {list(extra)} as keywords that have no position, so its "
            "rules cannot return gradients for them. Make them ordinary parameters."
        )
    return args
