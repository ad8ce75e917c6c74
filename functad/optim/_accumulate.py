"""`accumulate=k`: the mean of a loss and its gradient over `k` parts of a batch, in one loop.

The loop holds one part's intermediates at a time. It adds up dense gradients, and stacks the `Rows`
of a table, which are then merged. Changes to NNX objects are carried from part to part.

How much room a part of a `Ragged` needs depends on its lengths, which the compiled step cannot see.
So `cut_lists` cuts those before the call, and arrays are cut inside it, where that copies nothing.
"""

import functools
import sys
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import abstract, call_naming, cast, fill, only, trace, wide, widen
from functad.seq import Ragged, stacked_parts
from functad.sparse import Rows
from functad.tree import (
    Changes,
    Mutable,
    PyTree,
    Treedef,
    Watch,
    flatten,
    mutable_objects,
    write_back,
)

Batch = tuple[tuple[PyTree, ...], dict[str, PyTree]]
"""The further arguments of a step, by position and by keyword."""

Pair = Callable[..., tuple[PyTree, PyTree]]


def check_count(count: object, jit: bool) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:  # type: ignore
        raise ValueError(
            f"accumulate is {count!r}, but counts parts. Pass an integer of at least 1."
        )
    if count != 1 and not jit:
        raise ValueError("accumulate= makes one compiled loop, so it needs jit=True.")


def cut_lists(batch: Batch, count: int, loss: Callable[..., PyTree]) -> Batch:
    """Check that the batch can be cut in `count`, and replace each `Ragged` by its parts."""
    _refuse_equinox_state(batch)
    stateful = set(map(id, mutable_objects(batch)))
    leaves, treedef = flatten(batch, lambda x: isinstance(x, Ragged | Rows) or id(x) in stateful)
    sizes = {
        i: len(x) if isinstance(x, Ragged) else x.shape[0]
        for i, x in enumerate(leaves)
        if isinstance(x, Ragged) or (id(x) not in stateful and np.ndim(x))
    }
    if not sizes:
        raise ValueError(
            f"accumulate={count} cuts the batch's first axis, but the batch holds no array with an "
            "axis and no Ragged. Pass the data as arguments of the step; fd.pack packs a list."
        )

    def name(i: int) -> str:
        side, key, *rest = treedef.paths[i]
        after_params = type(key)(key.idx + 1) if side.idx == 0 else key
        return call_naming(loss)((side, after_params, *rest))

    first = min(sizes)
    for i, size in sizes.items():
        if size != sizes[first] or isinstance(leaves[i], Rows):
            raise ValueError(
                f"accumulate={count} cuts every array of the batch along its first axis, but "
                f"{name(i)} is no array of the length of {name(first)}, which is {sizes[first]}. "
                "Let the loss close over what all parts share, or make it a frozen parameter."
            )
        if size % count or not size:
            raise ValueError(
                f"accumulate={count} cannot cut {name(i)}, of length {size}, into equal parts. "
                f"Make the batch's length a positive multiple of {count}, or drop this batch."
            )
    return treedef.unflatten(
        stacked_parts(x, count) if isinstance(x, Ragged) else x for x in leaves
    )


def _refuse_equinox_state(batch: Batch) -> None:
    """Its arrays are no examples, and the new `State` comes back inside an `aux` of any form."""
    state = getattr(sys.modules.get("equinox.nn"), "State", None)
    if state and any(type(x) is state for x in flatten(batch, lambda x: type(x) is state)[0]):
        raise ValueError(
            "accumulate= cannot pass an Equinox State from one part to the next. Write the loop "
            "over the parts yourself, with fd.scan."
        )


def mean_gradient(gradient: Pair, count: int, has_aux: bool) -> Pair:
    """`gradient` gives `(value, grads)` for one part. So does the result, for a cut batch."""

    def of_part(*args: PyTree, **keywords: PyTree) -> tuple[PyTree, PyTree]:
        value, grads = gradient(*args, **keywords)
        loss, aux = value if has_aux else (value, None)
        return (loss, grads), aux

    def of_batch(*args: PyTree, **keywords: PyTree) -> tuple[PyTree, PyTree]:
        (loss, grads), aux = _over_parts(of_part, count, args, keywords)
        return (loss, aux) if has_aux else loss, grads

    return of_batch


def mean_loss(loss: Callable[..., PyTree], count: int, has_aux: bool) -> Callable[..., PyTree]:
    """The loss of a cut batch, for a line search."""

    def of_part(*args: PyTree, **keywords: PyTree) -> tuple[PyTree, PyTree]:
        result = loss(*args, **keywords)
        return result[0] if has_aux else result, None

    def of_batch(*args: PyTree, **keywords: PyTree) -> PyTree:
        result = _over_parts(of_part, count, args, keywords)
        return result if has_aux else result[0]

    return of_batch


class _Outcome(NamedTuple):
    """What one part gives. The lists have `None` where an entry is of another kind."""

    dense: list[jax.Array | None]  # For each leaf of what is averaged: the array,
    rows: list[Rows | None]  # or the `Rows`.
    stacked: list[jax.Array]
    state: list[jax.Array | None]  # For each leaf of the arguments: its new value, if it changed.


class _Part:
    """`fun` on the leaves of one part's arguments. It notes the structures that it meets."""

    averaged: Treedef
    stacked: Treedef
    changes: Changes  # With numbers of the arguments' leaves in place of arrays.

    def __init__(self, fun: Pair, arguments: Treedef) -> None:
        self._fun = fun
        self._arguments = arguments

    def __call__(self, inputs: list[jax.Array]) -> _Outcome:
        copies: list[Mutable] = []
        args, keywords = arguments = self._arguments.unflatten(inputs, copies)
        watch = Watch(copies)
        averaged, stacked = self._fun(*args, **keywords)
        after = self._leaves_after(arguments)
        numbers = {id(x): i for i, x in enumerate(after)}
        self.changes = jax.tree.map(lambda x: numbers[id(x)], watch.changes())
        terms, self.averaged = flatten(averaged, lambda x: isinstance(x, Rows))
        stacks, self.stacked = flatten(stacked)
        return _Outcome(
            dense=[None if isinstance(x, Rows) else x for x in terms],
            rows=[x if isinstance(x, Rows) else None for x in terms],
            stacked=stacks,
            state=[None if new is old else new for new, old in zip(after, inputs, strict=True)],
        )

    def _leaves_after(self, arguments: Batch) -> list[jax.Array]:
        leaves, treedef = flatten(arguments)
        if treedef != self._arguments:
            raise ValueError(
                "With accumulate=, each part starts from the state that the last one left, so the "
                "loss may not add or remove NNX variables. Return such values with has_aux=True."
            )
        return leaves


def _over_parts(
    fun: Pair, count: int, args: tuple[PyTree, ...], keywords: dict[str, PyTree]
) -> tuple[PyTree, PyTree]:
    """Of `fun(params, *part)`, the mean of the first result, and the stack of the second."""
    objects: list[Mutable] = []
    leaves, treedef = flatten((args, keywords), objects=objects)
    parts = _stacked_leaves(leaves, (args[1:], keywords), count)
    one_part = _Part(fun, treedef)
    first = fill(jax.tree.map(lambda x: x[0], parts), leaves)
    traced = trace(one_part, first)

    def run(inputs: list[jax.Array]) -> _Outcome:
        return traced.out.unflatten(traced(*traced.closure, *inputs))

    # A line search differentiates this loop, and would keep every part's intermediates.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: tuple[list, list], part: list) -> tuple[tuple[list, list], tuple[list, list]]:
        sums, state = carry
        new = run(fill(part, fill(state, leaves)))
        sums = jax.tree.map(lambda total, x: total + cast(x, total.dtype), sums, new.dense)
        rows = [None if x is None else (x.indices, x.values) for x in new.rows]
        return (sums, new.state), (rows, new.stacked)

    types: _Outcome = traced.out.unflatten(map(abstract, traced.jaxpr.out_avals))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, wide(x.dtype)), types.dense)
    start = only(leaves, [x is not None for x in types.state])
    (sums, state), (rows, stacks) = jax.lax.scan(step, (zeros, start), parts, length=count)
    write_back(objects, jax.tree.map(fill(state, leaves).__getitem__, one_part.changes))
    dense = jax.tree.map(lambda total, x: cast(total / count, x.dtype), sums, types.dense)
    tables = [x and _mean_rows(*x, like.shape) for x, like in zip(rows, types.rows, strict=True)]  # type: ignore
    return one_part.averaged.unflatten(fill(tables, dense)), one_part.stacked.unflatten(stacks)


def _stacked_leaves(leaves: list[jax.Array], batch: Batch, count: int) -> list[jax.Array | None]:
    """For each leaf, its parts along a first axis, or `None` if all parts get the whole of it."""

    def ids(tree: PyTree) -> set[int]:
        return set(map(id, flatten(tree)[0]))

    outer = flatten(batch, lambda x: isinstance(x, Ragged))[0]
    cut_already = ids([x for x in outer if isinstance(x, Ragged)])
    data = ids(batch) - ids(mutable_objects(batch))

    def stacked(x: jax.Array) -> jax.Array | None:
        if id(x) in cut_already:
            return x
        if id(x) not in data:
            return None
        if x.ndim:
            return x.reshape(count, x.shape[0] // count, *x.shape[1:])
        return jax.random.split(x, count) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else None

    return list(map(stacked, leaves))


def _mean_rows(indices: jax.Array, values: jax.Array, shape: tuple[int, ...]) -> Rows:
    terms = widen(values).reshape(indices.size, *shape[1:])
    return Rows(indices.ravel(), cast(terms / len(indices), values.dtype), shape)
