"""`apply_updates`: add updates, dense or by rows, to the parameters."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from functad.optim._view import typed_as
from functad.sparse import Rows, put, take
from functad.tree import describe, flatten, is_inexact

T = TypeVar("T")


def apply_updates(params: T, updates: Any) -> T:
    """Add updates to parameters, which keep their dtypes. `None` leaves a part as it is.

    >>> fd.apply_updates({"w": jnp.ones(2), "n": 2}, {"w": jnp.ones(2), "n": None})
    {'w': Array([2., 2.], dtype=float32), 'n': 2}
    """
    leaves, treedef = flatten(params, name="params")
    for i, update in enumerate(treedef.flatten_up_to(updates, "updates")):
        if update is not None and not treedef.layout[i]:
            check_shapes(keystr(treedef.paths[i]), leaves[i], update, "update")
            leaves[i] = typed_as(_add(leaves[i], update), leaves[i])
    return treedef.unflatten(leaves)


def _add(x: Any, update: Any) -> jax.Array:
    if not isinstance(update, Rows):
        return jnp.add(x, update)
    if x.dtype.itemsize >= 4:
        return put(x, update.indices, update.values, add=True)
    return put(x, update.indices, take(x, update.indices) + update.values)


def check_shapes(name: str, x: Any, other: Any, what: str) -> None:
    if not is_inexact(x) or jnp.shape(x) != getattr(other, "shape", ()):
        raise ValueError(
            f"params{name} is {describe(x)}, but its {what} is {describe(other)}. Pass the "
            f"parameters that the {what} is for, or give this leaf None."
        )
