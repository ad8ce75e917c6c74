"""Warn when a function keeps compiling, and name the argument that is to blame."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from functad.core import warn
from functad.tree import Fact, Naming, Node, Treedef, describe, show

PATIENCE = 8


class RecompileWarning(UserWarning):
    """A function under `fd.jit` keeps compiling; the message names the argument that changes."""


class _Seen(NamedTuple):
    """What one path held at one compile: to compare, and to print."""

    fact: Fact
    text: str


class History:
    """What the arguments of one function were at each of its first few compiles."""

    def __init__(self, function_name: str, name: Naming) -> None:
        self._function_name = function_name
        self._name = name
        self._compiles: list[dict[str, _Seen]] | None = []

    def add(self, treedef: Treedef, leaves: Sequence[jax.Array], statics: dict[str, Fact]) -> None:
        """Note a compile, and warn if it is the one too many. `statics` are further facts."""
        if self._compiles is None or jax.config.jax_disable_jit:  # type: ignore
            return
        seen = {path: _Seen(fact, describe(fact.head)) for path, fact in statics.items()}
        types = map(str, map(jax.typeof, leaves))
        for path, position in treedef.positions():
            if isinstance(position, str):
                text = next(types)
                entry = _Seen(Fact(str, text), text)
            elif isinstance(position[0], Node):
                node, aux, children = position
                entry = _Seen(Fact(node.cls, aux), f"a {node.cls.__name__} of {len(children)}")
            else:
                entry = _Seen(Fact(*position[1:]), describe(position[2]))
            seen[show(self._name, path)] = entry
        self._compiles.append(seen)
        if len(self._compiles) == PATIENCE:
            compiles, self._compiles = self._compiles, None
            self._warn(compiles)

    def _warn(self, compiles: list[dict[str, _Seen]]) -> None:
        changes = collections.Counter(
            path
            for before, after in itertools.pairwise(compiles)
            for path, entry in after.items()
            if path in before and not entry.fact.matches(before[path].fact)
        )
        if not changes:  # JAX's own settings changed, or its caches were cleared.
            return
        path = max(changes, key=changes.__getitem__)
        values = ", ".join([seen[path].text for seen in compiles if path in seen][-3:])
        warn(
            f"{self._function_name} has compiled {PATIENCE} times, because {path} keeps changing "
            f"(..., {values}). Pass a changing integer as an array, make a function once and not "
            "for each call, and pass lists of varying length through fd.batches or fd.pack.",
            RecompileWarning,
        )
