"""What `custom_vjp` and `custom_jvp` share: turning one call into arguments that JAX can take.

Each call makes a fresh rule of JAX's own, for a function of three pytrees:

    floats    the float leaves of the arguments that are differentiated
    frame     the rest of those arguments (see `Frame`)
    tracers   the tracers in the arguments that are not differentiated

JAX may run a rule long after the call, when the tracers of that call are no longer valid. So every
tracer goes through those three, and the rules close over none.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax
from jax.tree_util import KeyPath, keystr

from functad.core import argument_name, fill, function_name, wraps
from functad.transforms._static import Chosen
from functad.transforms._tangents import Frame
from functad.tree import PyTree, Treedef, describe, flatten, is_traced, is_tracer, refuse_changes

P = ParamSpec("P")
R = TypeVar("R")
Floats = list[jax.Array]
Tracers = list[jax.Array | None]


class CustomFunction(Generic[P, R]):
    """A function that stands in for `fun`, and has a derivative rule of the user's."""

    def __init__(
        self,
        f: Callable[P, R],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        wraps(f)(self)  # type: ignore
        self._fun = f
        self._constant = Chosen.of(f, nondiff_argnums, nondiff_argnames, "nondiff")

    def __getattr__(self, name: str) -> Any:
        # As in JAX, stacked decorators let the inner one's rules be set too, such as `def_vmap`.
        if name.startswith("def"):
            return getattr(self._fun, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<fd.{type(self).__name__} of {function_name(self._fun)}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else jax.tree_util.Partial(self, instance)


class Invocation:
    """One call of a custom function, and the way from JAX's arguments back to the user's.

    Attributes:
        inputs: The arguments for JAX: `floats, frame, tracers`.
        avals: The types of the floats.
    """

    def __init__(
        self, function: CustomFunction, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> None:
        self.fun = function._fun
        self.name = function_name(self.fun)
        args = _by_position(self.fun, args, kwargs)
        self._is_constant, _ = function._constant.flags(args, ())
        self.positions = [i for i, flag in enumerate(self._is_constant) if not flag]
        floats, frame = Frame.split(tuple(args[i] for i in self.positions), self.show)
        self.avals = [jax.typeof(x) for x in floats]

        constants = tuple(x for x, flag in zip(args, self._is_constant, strict=True) if flag)
        leaves, self._constants_treedef = flatten(constants)
        tracers = [jax.lax.stop_gradient(x) if is_tracer(x) else None for x in leaves]
        self._known = [None if is_tracer(x) else x for x in leaves]
        self._untouched = None if any(map(is_tracer, leaves)) else constants
        self.inputs = floats, frame, tracers
        self._result: Treedef | None = None  # Of what `fun` returned, if it has run.

    def show(self, path: KeyPath) -> str:
        """Print a path into the differentiated arguments."""
        if not path:
            return "the arguments"
        return argument_name(self.fun, self.positions[path[0].idx]) + keystr(path[1:])

    def constants(self, tracers: Tracers) -> tuple[PyTree, ...]:
        """The arguments that are not differentiated. Without tracers, they are the same objects."""
        if self._untouched is not None:
            return self._untouched
        return self._constants_treedef.unflatten(fill(tracers, self._known))

    def arguments(self, floats: Floats, frame: Frame, tracers: Tracers) -> list[PyTree]:
        """All the arguments, in their order."""
        differentiated = iter(frame.fill(floats))
        constants = iter(self.constants(tracers))
        return [next(constants if flag else differentiated) for flag in self._is_constant]

    @contextlib.contextmanager
    def unchanged(self, args: Sequence[PyTree]) -> Iterator[None]:
        """JAX may run the function, or a rule in its place, so no change can be written back."""
        with refuse_changes(args, "args", f"{self.name}, which has a custom rule,"):
            yield

    def primal(self) -> Callable[[Floats, Frame, Tracers], tuple[Floats, Frame]]:
        """The function itself, for JAX."""

        def primal(floats: Floats, frame: Frame, tracers: Tracers) -> tuple[Floats, Frame]:
            args = self.arguments(floats, frame, tracers)
            with self.unchanged(args):
                floats, outputs = Frame.split(self.fun(*args), "result")
            self._result = outputs.treedef
            return floats, outputs

        return named(primal, self.name)

    def split_pair(self, pair: PyTree, rule: str, second: str) -> tuple[Floats, Frame, PyTree]:
        """Check that a rule returned `(out, second)`. Return the floats and frame of `out` too."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"The {rule} rule of {self.name} returned {describe(pair)}. Return a pair "
                f"(out, {second}), with None for no {second}."
            )
        out = pair[0]
        if self._result is not None and flatten(out)[1] != self._result:
            # JAX needs the function's own structure, but dicts may differ in their order.
            name = f"The {rule} rule of {self.name}: its output"
            leaves = self._result.flatten_up_to(out, name, lambda _: False)
            if all(map(is_traced, leaves)):
                out = self._result.unflatten(leaves)
        return *Frame.split(out, "result"), pair[1]


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Give a function the name that JAX should show in programs and errors."""
    function.__name__ = function.__qualname__ = name
    return function


def _by_position(
    fun: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[PyTree, ...]:
    """As in JAX, the rules get every argument by position, defaults included."""
    try:
        signature = inspect.signature(fun)
    except (TypeError, ValueError):
        extra = list(kwargs)
    else:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
        extra = [name for name in bound.kwargs if name in kwargs]
    if extra:
        raise TypeError(
            f"{function_name(fun)} got {extra} as keywords that have no position, so its rules "
            "cannot give derivatives for them. Make them ordinary parameters."
        )
    return args
