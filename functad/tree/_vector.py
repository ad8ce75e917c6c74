"""A struct as one vector: `ravel`, `vdot` and `norm`.

The vector is made of the struct's float leaves, in order. Integers, static leaves and `None` are no
part of it, and neither is a variable of an NNX module that is no parameter. So a struct and its
gradient give vectors of one length. `Rows` count as the dense array that they stand for.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.typing import ArrayLike, DTypeLike

from functad.tree._flatten import flatten
from functad.tree._leaves import PyTree, describe, is_inexact, show
from functad.tree._map import is_whole
from functad.tree._treedef import Treedef

T = TypeVar("T")

Leaf = Any
"""An array, a Python float or `Rows`. That class is in a folder above, so it is not named here."""


def _floats(tree: PyTree, name: str) -> tuple[list[Leaf], Treedef, list[int]]:
    """The leaves of a struct, its structure, and the indices of those that are in its vector."""
    leaves, treedef = flatten(tree, is_rows, name)
    treedef.check_static(name, hashable=False)
    _refuse_stacks(leaves, treedef, name)
    chosen = [i for i, x in enumerate(leaves) if is_inexact(x) and treedef.trainable[i]]
    return leaves, treedef, chosen


def is_rows(x: object) -> bool:
    """Whether this is `Rows`, for the folders below the one that defines it."""
    return is_whole(x) and hasattr(x, "todense")


def _refuse_stacks(leaves: Sequence[Leaf], treedef: Treedef, name: str) -> None:
    """A stack of `Rows` has the `shape` of one table, so it would be broadcast against others."""
    for i, leaf in enumerate(leaves):
        if is_rows(leaf):
            leaf._refuse_stack(show(name, treedef.paths[i]))


def _dense(x: Leaf) -> jax.Array:
    return x.todense() if is_rows(x) else jnp.asarray(x)


def _common_dtype(leaves: Sequence[Leaf], *least: DTypeLike) -> jnp.dtype:
    """A dtype that holds every leaf exactly. JAX's own promotion may be off, or refuse float8."""
    dtypes = {jnp.result_type(getattr(x, "dtype", x)) for x in leaves} | {
        jnp.result_type(x) for x in least
    }
    if len(dtypes) == 1:
        return dtypes.pop()
    bits = max((jnp.finfo(dtype).bits for dtype in dtypes), default=32)
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return jnp.dtype("complex128" if bits > 32 else "complex64")
    return jnp.dtype("float64" if bits > 32 else "float32")


def ravel(tree: T) -> tuple[jax.Array, Callable[[ArrayLike], T]]:
    """Return the float leaves as one vector, and a function from such a vector to a struct.

    The vector has a dtype that holds every leaf exactly. `unravel` rounds to each leaf's own dtype,
    and takes everything else from `tree`. It gives a dense array where `tree` has `Rows`.

    >>> vector, unravel = fd.tree.ravel({"w": jnp.array([1.0, 2.0]), "n": 3, "b": 0.5})
    >>> vector.tolist(), unravel(2 * vector)["w"].tolist(), unravel(vector)["n"]
    ([1.0, 2.0, 0.5], [2.0, 4.0], 3)
    """
    leaves, treedef, chosen = _floats(tree, "tree")
    arrays = [_dense(leaves[i]) for i in chosen]
    dtype = _common_dtype(arrays)
    vector = jnp.concatenate([jnp.zeros(0, dtype), *(x.astype(dtype).ravel() for x in arrays)])

    # `unravel` keeps only what it needs, and so none of the float arrays.
    types = {i: jax.typeof(x) for i, x in zip(chosen, arrays, strict=True)}
    rest = [None if i in types else x for i, x in enumerate(leaves)]
    starts = list(itertools.accumulate((math.prod(x.shape) for x in arrays), initial=0))

    def unravel(values: ArrayLike) -> T:
        values = jnp.asarray(values)
        if values.shape != (starts[-1],):
            raise ValueError(
                f"unravel got {describe(values)}, but the struct has {starts[-1]} floats. Pass a "
                "vector of that length. The gradient of a struct with frozen parts is shorter."
            )
        if jnp.iscomplexobj(values) and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError("unravel got a complex vector for a real struct. Pass its real part.")
        new = list(rest)
        for (i, aval), start, end in zip(types.items(), starts, starts[1:], strict=False):
            new[i] = _typed(values[start:end].reshape(aval.shape), aval.dtype, aval.weak_type)
        return treedef.unflatten(new)

    return vector, unravel


def _typed(x: jax.Array, dtype: jnp.dtype, weak: bool) -> jax.Array:
    """`x` as the leaf that it replaces. A Python float stays weak, or it would promote others."""
    x = x if jnp.issubdtype(dtype, jnp.complexfloating) else jnp.real(x)
    return primitives.convert_element_type_p.bind(x, new_dtype=dtype, weak_type=weak, sharding=None)


def vdot(a: PyTree, b: PyTree) -> jax.Array:
    """Return the dot product of two structs' float leaves, with those of `a` conjugated.

    A part that is `None` in either is skipped. The sum is taken in float32 at least.

    >>> float(fd.tree.vdot({"w": jnp.array([1.0, 2.0]), "b": 5.0}, {"w": jnp.ones(2), "b": None}))
    3.0
    """
    leaves, treedef, chosen = _floats(a, "a")
    others = treedef.flatten_up_to(b, "b")
    _refuse_stacks(others, treedef, "b")
    pairs = {i: (leaves[i], others[i]) for i in chosen if others[i] is not None}
    for i, (x, y) in pairs.items():
        if not is_inexact(y) or getattr(x, "shape", ()) != getattr(y, "shape", ()):
            raise ValueError(
                f"{show('a', treedef.paths[i])} is {describe(x)}, but {show('b', treedef.paths[i])}"
                f" is {describe(y)}. Give both a float of one shape there, or one of them None."
            )
    dtype = _common_dtype([x for pair in pairs.values() for x in pair], jnp.float32)
    return sum((_leaf_vdot(x, y, dtype) for x, y in pairs.values()), jnp.zeros((), dtype))


def _leaf_vdot(x: Leaf, y: Leaf, dtype: jnp.dtype) -> jax.Array:
    if _has_slots(x):
        indices, x = _distinct_rows(x)
        y = _rows_at(y, indices)
    elif _has_slots(y):
        indices, y = _distinct_rows(y)
        x = _rows_at(x, indices)
    # Not `jnp.vdot`: a GPU may multiply matrices with fewer digits than float32 has.
    return jnp.sum(jnp.conj(_dense(x).astype(dtype)) * _dense(y).astype(dtype))


def _has_slots(x: Leaf) -> bool:
    """Whether this is `Rows` that is not empty."""
    return is_rows(x) and x.indices.size != 0


def _distinct_rows(rows: Leaf) -> tuple[jax.Array, jax.Array]:
    """The ascending indices and their values. `Rows` that JAX has joined may repeat an index."""
    merged = type(rows)(rows.indices, rows.values, rows.shape)
    return merged.indices, merged.values


def _rows_at(table: Leaf, indices: jax.Array) -> jax.Array:
    """These rows of an array or of `Rows`, with zeros for padding, and without building a table."""
    if not _has_slots(table):
        return _dense(table).at[indices].get(mode="fill", fill_value=0)
    own, values = _distinct_rows(table)
    slots = jnp.searchsorted(own, indices)
    is_there = own[jnp.minimum(slots, own.size - 1)] == indices
    return values.at[jnp.where(is_there, slots, own.size)].get(mode="fill", fill_value=0)


def norm(tree: PyTree) -> jax.Array:
    """Return the Euclidean norm of a struct's float leaves, computed in float32 at least.

    >>> float(fd.tree.norm({"w": jnp.array([3.0, 0.0]), "b": 4.0, "n": None}))
    5.0
    """
    leaves, _, chosen = _floats(tree, "tree")
    floats = [leaves[i] for i in chosen]
    dtype = _common_dtype(floats, jnp.float32)
    total = jnp.zeros((), jnp.finfo(dtype).dtype)
    for leaf in floats:
        x = (_distinct_rows(leaf)[1] if _has_slots(leaf) else _dense(leaf)).astype(dtype)
        total += jnp.sum(jnp.real(jnp.conj(x) * x))
    return jnp.sqrt(total)
