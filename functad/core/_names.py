"""Point errors and warnings at the user's own argument names and lines."""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import KeyPath, keystr


def function_name(fun: Callable[..., Any]) -> str:
    return getattr(fun, "__name__", type(fun).__name__)


def argument_name(fun: Callable[..., Any], index: int) -> str:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[index] if index < len(names) else f"args[{index}]"


def call_naming(fun: Callable[..., Any]) -> Callable[[KeyPath], str]:
    """Prints paths into `(args, kwargs)`."""

    def show(path: KeyPath) -> str:
        if len(path) < 2:
            return "the arguments"
        root = path[1].key if path[0].idx else argument_name(fun, path[1].idx)
        return root + keystr(path[2:])

    return show


def resolve_argnums(argnums: Any, count: int, option: str) -> tuple[int, ...]:
    """Positions of arguments, made positive and checked against a call with `count` of them."""
    numbers = tuple(argnums) if isinstance(argnums, tuple | list) else (argnums,)
    if not all(isinstance(n, int) and -count <= n < count for n in numbers):
        raise TypeError(
            f"{option}={argnums!r} does not fit a call with {count} positional arguments. "
            "Give positions as integers, and pass those arguments by position."
        )
    numbers = tuple(n % count for n in numbers)
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"{option}={argnums!r} names an argument twice. Name each once.")
    return numbers


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside functad and JAX."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__))
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
