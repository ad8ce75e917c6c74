"""Split a call into the leaves to differentiate and all else. Every derivative starts here."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.tree_util import keystr

from functad.core import argument_name, only, resolve_argnums
from functad.tree import Selector, flatten, is_inexact, select

Argnums = int | Sequence[int]


class Partition:
    """The differentiated leaves (`primals`) of a call's arguments, and the way back to structs.

    With a tuple of `argnums`, selectors receive the tuple of those arguments.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        args: Sequence[Any],
        argnums: Argnums = 0,
        *,
        wrt: Selector | None = None,
        frozen: Selector | None = None,
        allow_empty: bool = False,
    ) -> None:
        self.fun, self.args = fun, args
        self.single = not isinstance(argnums, tuple | list)
        self.argnums = resolve_argnums(argnums, len(args), "argnums")
        chosen = tuple(args[i] for i in self.argnums)
        self.leaves, self.treedef = flatten(chosen[0] if self.single else chosen, name=self.show)
        self.treedef.check_static(self.show, hashable=False)
        self.active = [is_inexact(x) for x in self.leaves]
        if not allow_empty:
            self._refuse_barren()
        for selector, name, wanted in ((wrt, "wrt", True), (frozen, "frozen", False)):
            if selector is not None:
                picked = select(selector, self.leaves, self.treedef, f"The {name} selector")
                self.active = [a and p == wanted for a, p in zip(self.active, picked, strict=True)]
                if not any(self.active):
                    raise ValueError(
                        f"The {name} selector leaves nothing to differentiate in {self.show(())}. "
                        "Make it leave at least one float array or Python float."
                    )
        self.primals = self.pick(self.leaves)

    def _refuse_barren(self) -> None:
        for i in self.argnums:
            if not any(self.active if self.single else map(is_inexact, flatten(self.args[i])[0])):
                raise TypeError(
                    f"There is nothing to differentiate in {argument_name(self.fun, i)}: it holds "
                    "no float array and no Python float. Write 2.0 for 2, cast integer arrays to "
                    "a float dtype, or name another argument with argnums."
                )

    def show(self, path: tuple) -> str:
        """A path into the differentiated arguments, starting with the argument's name."""
        if self.single:
            return argument_name(self.fun, self.argnums[0]) + keystr(path)
        if not path:
            return "the arguments"
        return argument_name(self.fun, self.argnums[path[0].idx]) + keystr(path[1:])

    def pick(self, per_leaf: Sequence[Any]) -> list[Any]:
        """From one entry a leaf, one entry a primal."""
        return [x for x, active in zip(per_leaf, self.active, strict=True) if active]

    def names(self) -> list[str]:
        """The printed path of each primal."""
        return [self.show(path) for path in self.pick(self.treedef.paths)]

    def arguments(self, primals: Sequence[Any]) -> list[Any]:
        """The call's arguments, the differentiated ones as fresh copies that hold `primals`."""
        rebuilt = self.treedef.unflatten(self._merge(primals, self.leaves))
        args = list(self.args)
        for i, arg in zip(self.argnums, [rebuilt] if self.single else rebuilt, strict=True):
            args[i] = arg
        return args

    def gradient(self, cotangents: Sequence[Any]) -> Any:
        """One value a primal, in the types of the differentiated arguments."""
        rest = only(self.leaves, self.treedef.layout)
        return self.treedef.gradient(self._merge(cotangents, rest))

    def _merge(self, values: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        take = iter(values).__next__
        return [take() if active else x for x, active in zip(rest, self.active, strict=True)]
