"""Split a call into the leaves to differentiate and all else. Every derivative starts here.

JAX differentiates a function of a flat list of arrays, the *primals*. A `Partition` picks those out
of the arguments, calls the user's function with other values in their places, and builds the
gradient's struct from one array for each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from functad.core import argument_name, only, resolve_argnums, snapshot
from functad.transforms._loss import split_aux
from functad.tree import (
    Changes,
    Mutable,
    PyTree,
    Selector,
    Treedef,
    Watch,
    Wrapped,
    copy,
    describe,
    flatten,
    is_inexact,
    mutable_objects,
    select,
    shared_state,
    unwrap,
    write_back,
)

Argnums = int | Sequence[int]


class Extras(NamedTuple):
    """What leaves a derivative beside the main result, and is not differentiated."""

    aux: Wrapped
    changes: Changes


class Partition:
    """One call of `fun`, as a function of its differentiated leaves.

    With a tuple of `argnums`, selectors receive the tuple of those arguments. With `every_float`,
    all float leaves are differentiated, whether or not they are parameters, and there may be none.

    Attributes:
        leaves: The traced leaves of the differentiated arguments.
        treedef: The structure of those arguments.
        active: For each leaf, whether it is differentiated.
        primals: The leaves that are.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        args: Sequence[PyTree],
        argnums: Argnums = 0,
        kwargs: dict[str, PyTree] | None = None,
        *,
        has_aux: bool = False,
        wrt: Selector | None = None,
        frozen: Selector | None = None,
        allow_int: bool = False,
        every_float: bool = False,
    ) -> None:
        self.fun = fun
        self.has_aux = has_aux
        self.single = not isinstance(argnums, tuple | list)
        self.argnums = resolve_argnums(argnums, len(args), "argnums")
        self._args = args
        self._kwargs = kwargs or {}
        self._allow_int = allow_int

        chosen = args[self.argnums[0]] if self.single else tuple(args[i] for i in self.argnums)
        self._objects: list[Mutable] = []
        self.leaves, self.treedef = flatten(chosen, name=self.show, objects=self._objects)
        self.treedef.check_static(self.show, hashable=False)
        self.active = [is_inexact(x) for x in self.leaves]
        if not every_float:
            if not allow_int:
                self._refuse_integer_arguments()
            self._apply_selectors(wrt, frozen)
        self.primals = self.pick(self.leaves)

        # Of the other arguments, only those with NNX objects are copied: see `call`.
        others = {i: x for i, x in enumerate(args) if i not in self.argnums} | self._kwargs
        self._borrowed = {key: x for key, x in others.items() if mutable_objects(x)}
        self._borrowed_objects: list[Mutable] = []

    def _refuse_integer_arguments(self) -> None:
        """`grad(f)(2)` is nearly always a slip for `grad(f)(2.0)`, so `None` would be no help."""
        if self.single and any(self.active):
            return
        for i in self.argnums:
            leaves, treedef = flatten(self._args[i])
            if not any(map(is_inexact, leaves)) and not _is_empty(leaves, treedef):
                raise TypeError(
                    f"There is nothing to differentiate in {argument_name(self.fun, i)}: it holds "
                    "no float array and no Python float. Write 2.0 for 2, cast integer arrays to "
                    "a float dtype, or name another argument with argnums."
                )

    def refuse_only_integers(self) -> None:
        """As `_refuse_integer_arguments`, where it is enough that any one argument has a float."""
        if not self.primals and not _is_empty(self.leaves, self.treedef):
            raise TypeError(
                "There is nothing to differentiate in the arguments: they hold no float array and "
                "no Python float. Write 2.0 for 2, or cast integer arrays to a float dtype."
            )

    def _apply_selectors(self, wrt: Selector | None, frozen: Selector | None) -> None:
        if wrt is not None:
            picked = select(wrt, self.leaves, self.treedef, "The wrt selector", trainable=True)
            self._keep_only(picked, "wrt")
        elif self._objects and any(self.active):
            self.active = [
                a and t for a, t in zip(self.active, self.treedef.trainable, strict=True)
            ]
            if not any(self.active):
                raise TypeError(
                    f"There is nothing to differentiate in {self.show(())}: its NNX modules hold "
                    "no nnx.Param. To differentiate another variable, name it with wrt=."
                )
        if frozen is not None:
            picked = select(frozen, self.leaves, self.treedef, "The frozen selector")
            self._keep_only([not flag for flag in picked], "frozen")

    def _keep_only(self, flags: Sequence[bool], selector_name: str) -> None:
        self.active = [active and flag for active, flag in zip(self.active, flags, strict=True)]
        if not any(self.active):
            raise ValueError(
                f"The {selector_name} selector leaves nothing to differentiate in {self.show(())}. "
                "Make it leave at least one float array or Python float."
            )

    def show(self, path: KeyPath) -> str:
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

    def call(self, primals: Sequence[jax.Array]) -> tuple[PyTree, Extras]:
        """Call the function with `primals` in place of the differentiated leaves."""
        copies: list[Mutable] = []
        chosen = self.treedef.unflatten(self._merge(primals, self.leaves), copies)
        given = dict(enumerate(self._args)) | self._kwargs
        given |= zip(self.argnums, [chosen] if self.single else chosen, strict=True)
        if self._borrowed:
            # NNX lets a trace change only the objects that were made inside it.
            copy_of = dict(zip(map(id, self._objects), copies, strict=True))
            shared = shared_state(self._objects, mutable_objects(self._borrowed))
            self._borrowed_objects = []
            new: list[Mutable] = []
            replacements = {id(x): copy_of[id(x)] for x in shared}
            given |= copy(self._borrowed, replacements, self._borrowed_objects, new)
            copies += new
        watch = Watch(copies)
        args = [given.pop(i) for i in range(len(self._args))]
        result, aux = split_aux(self.fun, self.fun(*args, **given), self.has_aux)  # type: ignore
        return result, Extras(aux, watch.changes())

    def snapshot(self) -> None:
        """Copy the NumPy leaves, for a derivative that is used after the caller has gone on."""
        self.leaves = [snapshot(x) for x in self.leaves]
        self.primals = self.pick(self.leaves)

    def finish(self, extras: Extras) -> PyTree:
        """Outside the derivative, write the function's changes back, and return its `aux`."""
        write_back([*self._objects, *self._borrowed_objects], extras.changes)
        return unwrap(extras.aux)

    def gradient(self, cotangents: Sequence[Any], leading: tuple[int, ...] | None = None) -> PyTree:
        """One value a primal, in the types of the differentiated arguments.

        In a Jacobian, each value has the further axes `leading` before those of its primal.
        """
        rest = only(self.leaves, self.treedef.layout)
        gradient = self.treedef.gradient(self._merge(cotangents, rest))
        return self._with_integers(gradient, leading) if self._allow_int else gradient

    def _with_integers(self, gradient: PyTree, leading: tuple[int, ...] | None) -> PyTree:
        """Give integers zeros, as JAX does: `float0`, or in a Jacobian of their own dtype."""
        chosen = self.treedef.unflatten(self.leaves)
        leaves, treedef = flatten(chosen, lambda x: type(x) in (int, bool))
        found = treedef.flatten_up_to(gradient, "the gradient")
        for i, x in enumerate(leaves):
            if found[i] is None and not is_inexact(x):
                found[i] = _integer_zeros(x, leading)
        return treedef.gradient(found)

    def _merge(self, values: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        """One entry a leaf: the next of `values` for a primal, and else the entry of `rest`."""
        next_value = iter(values).__next__
        return [next_value() if on else x for x, on in zip(rest, self.active, strict=True)]


def all_arguments(
    f: Callable[..., PyTree], primals: Sequence[PyTree], has_aux: bool = False
) -> Partition:
    """Differentiate every float of every argument."""
    return Partition(f, primals, tuple(range(len(primals))), has_aux=has_aux, every_float=True)


def _integer_zeros(x: ArrayLike, leading: tuple[int, ...] | None) -> ArrayLike:
    if leading is None or not jnp.issubdtype(jnp.result_type(x), jnp.integer):
        return np.zeros((leading or ()) + jnp.shape(x), jax.dtypes.float0)
    return jnp.zeros(leading + jnp.shape(x), jnp.result_type(x))


def _is_empty(leaves: Sequence[Any], treedef: Treedef) -> bool:
    return not leaves and all(x is None or kept for _, x, kept in treedef.statics())


def is_complex(x: Any) -> bool:
    """Whether an array, a Python number or an abstract value is complex."""
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.complexfloating)


def check_holomorphic(values: Sequence[Any], names: Callable[[], Sequence[str]]) -> None:
    """With `holomorphic=True`, all inputs and outputs must be complex."""
    for i, x in enumerate(values):
        if not is_complex(x):
            raise TypeError(
                f"With holomorphic=True, {names()[i]} must be complex, but it is {describe(x)}. "
                "Cast it to a complex dtype, or drop holomorphic."
            )
