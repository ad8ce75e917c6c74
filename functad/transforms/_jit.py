"""`jit` over structs: traced leaves go to `jax.jit`, and the `Treedef` is its static argument."""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax
import jax.numpy as jnp

from functad.core import call_naming, function_name, resolve_argnums, warn
from functad.transforms._mesh import with_auto_axes
from functad.tree import Node, Treedef, Wrapped, describe, flatten, unwrap, wrap

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_PATIENCE = 8


class RecompileWarning(UserWarning):
    """A function under `fd.jit` keeps compiling; the message names the argument that changes."""


class Jitted(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __get__(self, instance: None, owner: Any = None) -> "Jitted[P, R]": ...
    @overload
    def __get__(self, instance: object, owner: Any = None) -> Callable[..., R]: ...


def jit(f: Callable[P, R], *, donate_argnums: int | Sequence[int] = ()) -> Jitted[P, R]:
    """Compile a function of structs.

    Arrays and Python floats are traced. Integers, bools, strings, enums, functions and static
    fields select the compiled program, so each new value compiles again; after 8 compiles a
    `RecompileWarning` says which. The result has `.lower(*args)`, as that of `jax.jit` has.

    Args:
        f: The function.
        donate_argnums: Arguments whose arrays may be overwritten, and must not be used afterwards.

    >>> fd.jit(lambda p: p["w"] ** p["n"])({"w": 3.0, "n": 2}).item()
    9.0
    """
    compiled, name = compiler(f), call_naming(f)
    donating = donate_argnums not in ((), [])

    def split(args: tuple, kwargs: dict) -> tuple[tuple, Callable[[Any], Any]]:
        leaves, treedef = flatten((args, kwargs), name=name)
        if not donating:
            return (treedef, (), [], leaves), unwrap
        numbers = resolve_argnums(donate_argnums, len(args), "donate_argnums")
        marks = tuple(i in numbers for i in range(len(args))), False
        mask = tuple(treedef.flatten_up_to(marks, "", lambda x: isinstance(x, bool)))
        return (treedef, mask, *split_donated(leaves, mask)), unwrap

    return over_structs(f, compiled, split)


Split = Callable[[tuple, dict], tuple[tuple, Callable[[Any], Any]]]
"""From a call to `(treedef, donation mask, donated leaves, other leaves)`, and the way back."""


def over_structs(f: Callable[..., Any], compiled: Any, split: Split) -> Any:
    """A function that looks like `f` and calls `compiled`, with `.lower`."""
    name = call_naming(f)

    @with_auto_axes
    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        inputs, finish = split(args, kwargs)
        try:
            return finish(compiled(*inputs))
        except (TypeError, ValueError):
            inputs[0].check_static(name)  # JAX's own message for these has no path.
            raise

    def lower(*args: Any, **kwargs: Any) -> _Lowered:
        inputs, _ = split(args, kwargs)
        inputs[0].check_static(name)
        return _Lowered(compiled.lower(*inputs), split, inputs[0])

    wrapped.lower = with_auto_axes(lower)  # type: ignore
    return wrapped


def split_donated(leaves: list[Any], mask: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    """The donated leaves and the others. A tied array is copied: a buffer can go only once."""
    kept = [x for x, donated in zip(leaves, mask, strict=True) if not donated]
    seen, given = set(map(id, kept)), []
    for x, donated in zip(leaves, mask, strict=True):
        if donated:
            given.append(jnp.copy(x) if id(x) in seen and isinstance(x, jax.Array) else x)
            seen.add(id(x))
    return given, kept


_COMPILERS: weakref.WeakKeyDictionary[Callable, Any] = weakref.WeakKeyDictionary()


def compiler(f: Callable[..., Any]) -> Any:
    """As in JAX, wrapping one function twice shares its compiled programs."""
    if not isinstance(f, types.FunctionType):
        return _new_compiler(lambda: f)
    if f not in _COMPILERS:
        _COMPILERS[f] = _new_compiler(weakref.ref(f))
    return _COMPILERS[f]


def _new_compiler(function: Callable[[], Any]) -> Any:
    history: list[tuple[Treedef, list[str]]] = []

    def flat(treedef: Treedef, mask: tuple[bool, ...], given: list, kept: list) -> Wrapped:
        f, sources = function(), (iter(kept), iter(given))
        leaves = [next(sources[donated]) for donated in mask] if mask else kept
        treedef.check_static(call_naming(f))
        if len(history) < _PATIENCE and not jax.config.jax_disable_jit:  # type: ignore
            history.append((treedef, [str(jax.typeof(x)) for x in leaves]))
            if len(history) == _PATIENCE:
                _warn(f, history)
        args, kwargs = treedef.unflatten(leaves)
        out = wrap(f(*args, **kwargs))
        out._treedef.check_static("result")
        return out

    flat.__name__ = flat.__qualname__ = function_name(function())
    return jax.jit(flat, static_argnums=(0, 1), donate_argnums=2)


def _warn(f: Callable[..., Any], history: list[tuple[Treedef, list[str]]]) -> None:
    seen: dict[tuple, dict[Any, str]] = collections.defaultdict(dict)
    for treedef, avals in history:
        for path, aval in zip(treedef.paths, avals, strict=True):
            seen[path][aval] = aval
        for path, position in treedef.positions():
            if isinstance(position[0], Node):
                seen[path][position[:2]] = f"a {position[0].cls.__name__} of {len(position[2])}"
            elif not isinstance(position, str):
                seen[path][position[1:]] = describe(position[2])
    path = max(seen, key=lambda path: len(seen[path]))
    values = ", ".join(list(seen[path].values())[-3:])
    warn(
        f"{function_name(f)} has compiled {_PATIENCE} times, because {call_naming(f)(path)} keeps "
        f"changing (..., {values}). Pass a changing integer as an array, make a function once and "
        "not for each call, and pass lists of varying length through fd.batches or fd.pack.",
        RecompileWarning,
    )


class _Lowered:
    """JAX's `Lowered`, and then its `Compiled`, which here is called with structs."""

    def __init__(self, stage: Any, split: Split, treedef: Treedef) -> None:
        self._stage, self._split, self._treedef = stage, split, treedef

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Lowered":
        return _Lowered(self._stage.compile(*args, **kwargs), self._split, self._treedef)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (treedef, _, given, kept), finish = self._split(args, kwargs)
        if treedef != self._treedef:
            raise TypeError(
                "The arguments' structure or static leaves differ from those that this program "
                "was compiled for. Lower it again, or call the function itself."
            )
        return finish(self._stage(given, kept))
