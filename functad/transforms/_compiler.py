"""The cache behind `fd.jit` and `fd.train_step`: one `jax.jit` for each structure of the arguments.

A call's arguments are flattened into traced leaves and a `Treedef`. The treedef selects a
*variant*: a jitted function of the leaves alone, which rebuilds the arguments and calls the user's
function. JAX then keeps one compiled program in that variant for each set of shapes.

The invariant is that a variant is used only when all that is static is as it was when the variant
was traced. Equality of treedefs gives that for the arguments, and `BoundState` for the object of a
bound method.
"""

import contextlib
import dataclasses
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functad.core import call_naming, function_name
from functad.transforms._bound import BoundState
from functad.transforms._recompile import History
from functad.tree import (
    Changes,
    Fact,
    Mutable,
    PyTree,
    Treedef,
    Watch,
    Wrapped,
    checked_wrap,
    flatten,
    unwrap,
    write_back,
)

Arguments = tuple[tuple[PyTree, ...], dict[str, PyTree]]
"""A call's positional and keyword arguments."""

Flat = Callable[..., tuple[Wrapped, Changes | None]]
"""From the traced leaves to the result, and to the function's changes to NNX objects."""

_MAX_VARIANTS = 4096


@dataclasses.dataclass
class Variant:
    """The compiled function for one structure of the arguments.

    Attributes:
        jitted: `jax.jit` of a function of the traced leaves.
        donated: For each leaf, whether it is donated. Empty if none is.
        latest: The treedef of the latest call, from which a new trace gets static values. An
            earlier treedef was equal to it once, but its objects may have been changed since.
    """

    jitted: Any
    donated: Sequence[bool]
    latest: Treedef


class Prepared(NamedTuple):
    """A call, flattened and matched with its variant."""

    variant: Variant
    inputs: list[Any]
    objects: list[Mutable]
    arguments: Arguments


class Compiler:
    """Compiles and runs one function of structs. A subclass says how to call `jax.jit`."""

    compiles = True
    """False for a transform that only traces, so that a new trace is no cause for alarm."""

    def __init__(self, function: Callable[[], Any], bound: BoundState) -> None:
        """`function()` gives the user's function, so that it may be held by a weak reference."""
        self.function = function
        self.name = call_naming(function())
        self._bound = bound or None
        self._variants: dict[Hashable, Variant] = {}
        self._history = History(function_name(function()), self.name)

    def compile(self, flat: Flat, treedef: Treedef, leaves: list[Any], arguments: Arguments) -> Any:
        """Return `flat` under `jax.jit`, and for each leaf whether it is donated."""
        raise NotImplementedError

    def apply(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        """Call the user's function, while tracing."""
        return self.function()(*args, **kwargs)

    def prepare(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Prepared:
        """Find or make the variant for a call."""
        arguments = args, kwargs
        objects: list[Mutable] = []
        leaves, treedef = flatten(arguments, None, self.name, objects=objects)
        key = treedef if self._bound is None else self._key(treedef)
        try:
            variant = self._variants.get(key)
        except TypeError:  # A static leaf is unhashable. If that is an error, the check names it.
            variant = None
        if variant is None:
            treedef.check_static(self.name, hashable=self.compiles)
            variant = Variant(None, (), treedef)
            flat = self._flat_function(variant, treedef)
            variant.jitted, variant.donated = self.compile(flat, treedef, leaves, arguments)
            self._remember(key, variant)
        variant.latest = treedef
        inputs = _copy_repeats(leaves, variant.donated) if variant.donated else leaves
        return Prepared(variant, inputs, objects, arguments)

    def finish(self, call: Prepared, out: tuple[Wrapped, Changes | None]) -> PyTree:
        """The result of a call, from the output of its variant."""
        result, changes = out
        write_back(call.objects, changes)
        return unwrap(result)

    def clear(self) -> None:
        self._variants.clear()

    def _key(self, treedef: Treedef) -> Hashable:
        return treedef if self._bound is None else (treedef, self._bound.now())

    def _remember(self, key: Hashable, variant: Variant) -> None:
        if len(self._variants) >= _MAX_VARIANTS:
            self._variants.pop(next(iter(self._variants)), None)
        with contextlib.suppress(TypeError):  # Without a hash, every call is traced anew.
            self._variants[key] = variant

    def _flat_function(self, variant: Variant, treedef: Treedef) -> Flat:
        # Weak references, or a cycle would keep the programs and their constants alive.
        compiler = weakref.proxy(self)
        own_variant = weakref.ref(variant)

        def flat(*leaves: jax.Array) -> tuple[Wrapped, Changes | None]:
            return compiler._trace(own_variant(), leaves)

        return name_after(flat, self.function(), treedef)

    def _trace(
        self, variant: Variant, leaves: Sequence[jax.Array]
    ) -> tuple[Wrapped, Changes | None]:
        treedef = variant.latest
        before = treedef.facts(self.name) if treedef.watched else {}
        if self.compiles:
            self._history.add(
                treedef, leaves, before | (self._bound.facts() if self._bound else {})
            )
        result, changes = call_on_copies(self.apply, treedef, leaves)
        result._treedef.check_static("result", hashable=self.compiles)

        # The function may have filled a cache or a log in a static object. That is no reason to
        # compile again, so the new state selects this variant too. An attribute of an argument
        # that it overwrote is different: the next call may well read the new value.
        if (before or self._bound) and _only_added(before, treedef.facts(self.name)):
            self._remember(self._key(treedef.refreshed()), variant)
        return result, changes


_SHARED: weakref.WeakKeyDictionary[Callable, dict[Hashable, Compiler]] = weakref.WeakKeyDictionary()


def shared_compiler(
    kind: Callable[..., Compiler], f: Callable[..., PyTree], options: PyTree
) -> Compiler:
    """`kind(function, bound, options)`. As in JAX, two wrappers of a function share one."""
    bound = BoundState(f)
    if bound or not isinstance(f, types.FunctionType):
        return kind(lambda: f, bound, options)
    leaves, treedef = flatten(options)
    key = kind, tuple(leaves), treedef
    compilers = _SHARED.setdefault(f, {})
    if key not in compilers:
        compilers[key] = kind(weakref.ref(f), bound, options)
    return compilers[key]


def call_on_copies(
    apply: Callable[[tuple[PyTree, ...], dict[str, PyTree]], PyTree],
    treedef: Treedef,
    leaves: Sequence[jax.Array],
) -> tuple[Wrapped, Changes | None]:
    """Inside a trace, rebuild a call's arguments and make it. Its results come as pytrees."""
    objects: list[Mutable] = []
    args, kwargs = treedef.unflatten(leaves, objects)
    watch = Watch(objects)
    result = checked_wrap(apply(args, kwargs), "result")
    return result, watch.changes() if objects else None


def _only_added(before: dict[str, Fact], after: dict[str, Fact]) -> bool:
    """Whether everything is as it was, but for new values and those that were `None`."""
    return all(
        fact.cls is type(None) or (path in after and fact.matches(after[path]))
        for path, fact in before.items()
    )


class _PathParameter(inspect.Parameter):
    """A parameter that is named by a path, such as `model.rate`. `Parameter` refuses such names."""

    __slots__ = ("_path",)

    def __init__(self, path: str) -> None:
        super().__init__("leaf", inspect.Parameter.POSITIONAL_ONLY)
        self._path = path

    @property
    def name(self) -> str:
        return self._path


def name_after(flat: Flat, fun: Callable[..., PyTree], treedef: Treedef) -> Flat:
    """Name `flat` as `fun`, and its parameters by their paths, which JAX's errors then print."""
    flat.__name__ = flat.__qualname__ = function_name(fun)
    names = list(map(call_naming(fun), treedef.paths))
    if len(set(names)) == len(names):  # Two leaves may print alike.
        flat.__signature__ = inspect.Signature(list(map(_PathParameter, names)))  # type: ignore
    return flat


def _copy_repeats(leaves: list[Any], donated: Sequence[bool]) -> list[Any]:
    """Copy each donated array that is also passed elsewhere: a buffer can be given away once."""
    seen = {id(x) for x, given in zip(leaves, donated, strict=True) if not given}
    inputs = []
    for x, given in zip(leaves, donated, strict=True):
        repeated = given and id(x) in seen and isinstance(x, jax.Array)
        inputs.append(jnp.copy(x) if repeated else x)
        seen.add(id(x))
    return inputs


def positions(flags: Sequence[bool]) -> tuple[int, ...]:
    """The indices of the flags that are set."""
    return tuple(i for i, flag in enumerate(flags) if flag)
