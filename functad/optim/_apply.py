"""`apply_updates`: add updates, dense or by rows, to the parameters."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from functad.optim._lens import typed_as
from functad.sparse import Rows, Write, add_rows, finish_in_order
from functad.tree import PyTree, describe, flatten, is_inexact

T = TypeVar("T")


class Updated(NamedTuple):
    """In place of an update: the parameter with that update added. Only `train_step` sees these."""

    value: jax.Array


def apply_updates(params: T, updates: PyTree) -> T:
    """Add updates to parameters, which keep their dtypes. `None` leaves a part as it is.

    >>> fd.apply_updates({"w": jnp.ones(2), "n": 2}, {"w": jnp.ones(2), "n": None})
    {'w': Array([2., 2.], dtype=float32), 'n': 2}
    """
    leaves, treedef = flatten(params, name="params")
    given = treedef.flatten_up_to(updates, "updates")
    writes = {
        i: _sum(keystr(treedef.paths[i]), leaves[i], update)
        for i, update in enumerate(given)
        if update is not None and not treedef.layout[i]
    }
    if any(isinstance(update, Rows | Updated) for update in given):
        # One leaf's update may be computed from another's rows, which must be read first.
        sums = finish_in_order(list(writes.values()))
    else:
        sums = [write.values for write in writes.values()]
    for i, total in zip(writes, sums, strict=True):
        leaves[i] = typed_as(total, leaves[i])
    return treedef.unflatten(leaves)


def _sum(name: str, x: jax.Array, update: jax.Array | Rows | Updated) -> Write:
    if isinstance(update, Updated):
        return Write.unordered(update.value)
    if isinstance(update, Rows):
        update._refuse_stack(f"The update of params{name}")
    check_shapes(name, x, update, "update")
    if _is_complex(update) and not _is_complex(x):
        raise TypeError(
            f"params{name} is {describe(x)}, but its update is {describe(update)}, whose imaginary "
            "part would be lost. Make the parameter complex, or pass the update's real part."
        )
    return (
        add_rows(x, update) if isinstance(update, Rows) else Write(typed_as(jnp.add(x, update), x))
    )


def added_early(x: jax.Array, update: jax.Array) -> Write:
    """A dense update as `Updated`, so that a table's write can wait for the sum.

    One that does not fit is handed on, for `apply_updates` to refuse by name.
    """
    if jnp.shape(x) != jnp.shape(update) or _is_complex(x) != _is_complex(update):
        return Write(update)
    return Write(typed_as(jnp.add(x, update), x), lambda total, ready: Updated(total))


def _is_complex(x: jax.Array | Rows) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.complexfloating)


def check_shapes(name: str, x: object, other: object, what: str) -> None:
    """Refuse a gradient or an update that does not fit its parameter, and would be broadcast."""
    if not is_inexact(x) or jnp.shape(x) != getattr(other, "shape", ()):  # type: ignore
        raise ValueError(
            f"params{name} is {describe(x)}, but its {what} is {describe(other)}. Pass the "
            f"parameters that the {what} is for, or give this leaf None."
        )
