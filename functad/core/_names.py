"""Point errors and warnings at the user's own argument names and lines."""

import functools
import inspect
import os
import types
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar

import jax
from jax.tree_util import KeyPath, keystr

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


def function_name(fun: Callable[..., object]) -> str:
    """The name of a function, or of the class of a callable object."""
    name = getattr(fun, "__name__", None)
    return name if isinstance(name, str) else type(fun).__name__


def wraps(fun: Callable[..., object]) -> Callable[[Wrapper], Wrapper]:
    """As `functools.wraps`, for any callable. It copies no attributes, which may be arrays."""
    # An Equinox module that has been rebuilt may have a placeholder for each of these.
    names = [
        name
        for name in ("__module__", "__name__", "__qualname__", "__doc__")
        if isinstance(getattr(fun, name, None), str)
    ]
    if isinstance(fun, types.FunctionType):
        names = functools.WRAPPER_ASSIGNMENTS
    return functools.partial(functools.update_wrapper, wrapped=fun, assigned=names, updated=())  # type: ignore


def _positional_names(fun: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _name_at(names: Sequence[str], index: int) -> str:
    return names[index] if index < len(names) else f"args[{index}]"


def argument_name(fun: Callable[..., object], index: int) -> str:
    """What `fun` calls its argument at this position."""
    return _name_at(_positional_names(fun), index)


def call_naming(fun: Callable[..., object]) -> Callable[[KeyPath], str]:
    """A function that prints a path into `(args, kwargs)` with the names of `fun`'s parameters."""
    names = _positional_names(fun)

    def show(path: KeyPath) -> str:
        if len(path) < 2:
            return "the arguments"
        is_keyword = path[0].idx == 1
        argument = path[1].key if is_keyword else _name_at(names, path[1].idx)
        return argument + keystr(path[2:])

    return show


def resolve_argnums(argnums: int | Sequence[int], count: int, option: str) -> tuple[int, ...]:
    """Positions of arguments, made positive and checked against a call with `count` of them."""
    given: list[Any] = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not all(isinstance(n, Integral) and -count <= int(n) < count for n in given):
        raise TypeError(
            f"{option}={argnums!r} does not fit a call with {count} positional arguments. "
            "Give positions as integers, and pass those arguments by position."
        )
    numbers = tuple(int(n) % count for n in given)
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"{option}={argnums!r} names an argument twice. Name each once.")
    return numbers


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside functad and JAX."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__))
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
