"""Arguments that an option chooses by position or name, and those that are static as a whole.

`static_argnums` and its kin put the argument in a `_Static`, a container whose one child is a
static field. From there on it is an ordinary struct, and its value is part of the `Treedef`.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from functad.core import function_name
from functad.transforms._compiler import Arguments
from functad.tree import KEPT, Node, PyTree

Argnums = int | Sequence[int] | None
Argnames = str | Iterable[str] | None


class Chosen(NamedTuple):
    """Some of a function's arguments, each known by position, by name or both."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]
    any: bool

    @staticmethod
    def of(fun: Callable[..., Any], argnums: Argnums, argnames: Argnames, option: str) -> "Chosen":
        """Read the options `{option}_argnums` and `{option}_argnames`.

        An argument is chosen however it is passed, if the function's signature tells both.
        """
        numbers = _integers(argnums, f"{option}_argnums")
        names = (argnames,) if isinstance(argnames, str) else tuple(argnames or ())
        if not numbers and not names:
            return Chosen((), (), False)
        try:
            parameters = list(inspect.signature(fun).parameters.values())
        except (TypeError, ValueError):
            return Chosen(numbers, names, True)
        _check_fit(parameters, numbers, names, f"{function_name(fun)}'s {option}")
        either = {i: p.name for i, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD}
        both = {i: name for i, name in either.items() if i in numbers or name in names}
        return Chosen(
            tuple(sorted({*numbers, *both})), tuple(sorted({*names, *both.values()})), True
        )

    def flags(
        self, args: Sequence[PyTree], kwargs: Iterable[str]
    ) -> tuple[tuple[bool, ...], dict[str, bool]]:
        """For each argument of a call, whether it is chosen."""
        count = len(args)
        by_position = tuple(i in self.numbers or i - count in self.numbers for i in range(count))
        return by_position, {name: name in self.names for name in kwargs}

    def overlaps(self, other: "Chosen") -> bool:
        return bool({*self.numbers, *self.names} & {*other.numbers, *other.names})


def _integers(argnums: Any, option: str) -> tuple[int, ...]:
    if argnums is None:
        return ()
    try:
        return tuple(map(operator.index, argnums if isinstance(argnums, Iterable) else [argnums]))
    except TypeError:
        raise TypeError(f"{option} is {argnums!r}. Give an integer, or a tuple of them.") from None


def _check_fit(
    parameters: list[inspect.Parameter], numbers: Sequence[int], names: Sequence[str], option: str
) -> None:
    kinds = [p.kind for p in parameters]
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        for number in numbers:
            if not -count <= number < count:
                raise ValueError(
                    f"{option}_argnums has {number}, but the function takes {count} arguments by "
                    "position. Count them from 0."
                )
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        for name in names:
            if name not in named:
                raise ValueError(
                    f"{option}_argnames has {name!r}, but the function takes only {named} by name."
                )


class _StaticNode(Node):
    def split(self, x: "_Static") -> tuple[Sequence[PyTree], None]:
        return [x.value], None

    def build(self, aux: None, children: list[PyTree]) -> "_Static":
        return _Static(children[0])

    def keys(self, aux: None) -> Sequence[None]:
        return [None]

    def roles(self, aux: None) -> Sequence[int]:
        return [KEPT]


class _Static:
    """An argument that is static as a whole."""

    functad_node = _StaticNode

    def __init__(self, value: object) -> None:
        self.value = value


def hold_static(chosen: Chosen, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> Arguments:
    """The arguments, with the chosen ones made static."""
    by_position, by_name = chosen.flags(args, kwargs)
    return (
        tuple(_Static(x) if flag else x for x, flag in zip(args, by_position, strict=True)),
        {name: _Static(x) if by_name[name] else x for name, x in kwargs.items()},
    )


def release_static(args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> Arguments:
    """The inverse of `hold_static`."""
    return tuple(map(_released, args)), {name: _released(x) for name, x in kwargs.items()}


def _released(x: PyTree) -> PyTree:
    return x.value if isinstance(x, _Static) else x


def only_static(args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> Arguments:
    """The arguments that `hold_static` made static, with `None` for the others."""
    return (
        tuple(x if isinstance(x, _Static) else None for x in args),
        {name: x if isinstance(x, _Static) else None for name, x in kwargs.items()},
    )


def insert_static(
    static: Arguments, args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> Arguments:
    """Fill in the result of `only_static`: JAX calls a compiled program without those."""
    held, held_by_name = static
    if len(args) == held.count(None):
        next_argument = iter(args).__next__
        args = [next_argument() if x is None else x for x in held]
    # The keywords keep their first order, since a dict's order is part of its structure.
    known = {name: x for name, x in held_by_name.items() if x is not None or name in kwargs}
    return release_static(args, known | kwargs)
