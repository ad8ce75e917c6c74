"""A loop's state as flat arrays, in the types that its body gives back."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.tree_util import keystr

from functad.core import Traced, trace
from functad.tree import (
    DictNode,
    Node,
    PyTree,
    RecordNode,
    Treedef,
    describe,
    flatten,
    refuse_changes,
)

Step = Callable[[Array, PyTree, PyTree], tuple[PyTree, PyTree]]
"""`(i, state, x) -> (state, y)`, on structs."""

_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def flatten_numbers(struct: PyTree, name: str) -> tuple[list[Any], Treedef]:
    """As `flatten`, but Python ints and bools are leaves too, since they may differ by step."""
    leaves, treedef = flatten(struct, lambda x: type(x) in (int, bool), name)
    treedef.check_static(name, hashable=False)
    return leaves, treedef


def trace_step(
    step: Step, state: list[Array], treedef: Treedef, entry: PyTree
) -> tuple[list[Array], Traced]:
    """Trace `(i, state leaves, x) -> (state leaves, y)`, and give the first state the same types.

    As in `lax.scan`, a Python number takes the dtype that the body gives it.
    """

    def flat(i: Array, state: list[Array], x: PyTree) -> tuple[list[Array], PyTree]:
        try:
            with refuse_changes(x, "xs", "The body of this scan"):
                new, y = step(i, treedef.unflatten(state), x)
        except _NEEDS_VALUE as error:
            error.add_note(
                "One trace of a loop's body serves all steps, so Python and NumPy cannot see i or "
                "the state. Index with jnp.asarray(table)[i], and choose with jnp.where."
            )
            raise
        ys, structure = flatten_numbers(y, "y")
        pairs = zip(_align(new, treedef), state, strict=True)
        leaves = [_adopt(after, jax.typeof(before)) for after, before in pairs]
        return leaves, structure.unflatten(map(jnp.asarray, ys))

    counter = jax.ShapeDtypeStruct((), jnp.result_type(int), weak_type=True)
    while True:  # Each round settles at least one type for good.
        traced = trace(flat, counter, state, entry)
        results = traced.jaxpr.out_avals[: len(state)]
        promoted = list(map(_adopt, state, results))  # type: ignore
        if all(map(operator.is_, promoted, state)):
            break
        state = promoted
    for path, old, new in zip(treedef.paths, state, results, strict=True):
        _check_unchanged("state" + keystr(path), jax.typeof(old), new)  # type: ignore
    return state, traced


def _check_unchanged(name: str, old: ShapedArray, new: ShapedArray) -> None:
    if old.shape != new.shape:
        what = "shape"
        fix = "Start from an array of the shape that the body returns."
    elif old.dtype != new.dtype:
        what = "dtype"
        fix = f"Cast the result with .astype, or start from {new.dtype}."
    else:
        return
    raise TypeError(
        f"The loop's body changes the {what} of {name}, from {describe(old)} to {describe(new)}. "
        f"{fix}"
    )


def _adopt(x: Any, other: ShapedArray) -> Array:
    """`x` with what it can safely take from the other type. It is `x` itself if that is nothing."""
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    own = jax.typeof(x)
    loose = own.weak_type and own.dtype != other.dtype and jnp.issubdtype(other.dtype, jnp.number)
    if loose and jnp.result_type(x, other.dtype) == other.dtype:
        x = x.astype(other.dtype)
    # Inside `shard_map`, zeros are the same on all devices, and what they become is not.
    if missing := other.manual_axis_type.varying - own.manual_axis_type.varying:
        x = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
    if own.shape == other.shape and any(other.sharding.spec) and not any(own.sharding.spec):
        x = jax.sharding.reshard(x, other.sharding)
    return x


def _align(result: PyTree, treedef: Treedef) -> list[Any]:
    """The leaves of the body's result, in the state's order."""
    leaves, found = flatten_numbers(result, "state")
    if found == treedef:
        return leaves
    before, after = _outline(treedef), _outline(found)
    for place in before | after:
        old, new = (side.get(place, (None, "nothing")) for side in (before, after))
        if old[0] != new[0]:
            raise TypeError(
                f"The loop's body changes the structure of the state: state{place[0]} goes in as "
                f"{old[1]} and comes out as {new[1]}. Return the next state with the same "
                "containers and static values, and hold anything that changes in an array."
            )
    return treedef.flatten_up_to(result, "state")


def _outline(treedef: Treedef) -> dict[tuple[str, int], tuple[Hashable, str]]:
    """What is at each path, to compare and to print. The order of keys does not count."""
    outline: dict[tuple[str, int], tuple[Hashable, str]] = {}
    for path, position in treedef.positions():
        if isinstance(position, str):
            entry = "leaf", "an array"
        elif isinstance(node := position[0], Node):
            aux = None if isinstance(node, DictNode | RecordNode) else position[1]
            entry = (node.cls, aux), f"a {node.cls.__name__} of {len(position[2])}"
        else:
            entry = position, describe(position[2])
        depth = 0
        while (keystr(path), depth) in outline:  # A wrapper shares its path with what it holds.
            depth += 1
        outline[keystr(path), depth] = entry
    return outline
