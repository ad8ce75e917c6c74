"""The work of `Ragged.from_lengths`: a list of lists from data that is already flat."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.core import fail_if
from functad.seq._casts import as_array, as_index, canonical
from functad.seq._columns import Array, Lists, lay_out, on_host, one_list, padded
from functad.seq._to_columns import columns_of
from functad.tree import PyTree, describe, flatten, is_tracer

_MISFIT = "The lengths must add up to the number of values, with none negative or over `longest`."


def from_lengths(values: PyTree, lengths: ArrayLike | Sequence[int], longest: int | None) -> Lists:
    """`values` is a Python list, a struct of arrays, or the `Lists` of a whole batch."""
    if isinstance(values, Lists):
        columns = values.values
        total = values.offsets[-1]
        capacity = values.capacity
    else:
        columns, total = _columns(values)
        capacity = total
    sizes = _as_vector(lengths)
    bound = capacity if longest is None else longest
    # Traced sums are int32. A running total that has wrapped round is negative.
    in_range = (sizes >= 0).all() & (sizes <= bound).all() & (sizes.cumsum() >= 0).all()
    fits = in_range & (sizes.sum() == total)
    if is_tracer(fits):
        sizes = sizes + fail_if(~fits, _MISFIT)
    elif not fits:
        raise ValueError(f"{_MISFIT} They add up to {np.sum(lengths)}, for {total} values.")  # type: ignore
    else:
        bound = int(sizes.max(initial=0))
    lists = lay_out(sizes, capacity, columns, bound)
    count = sizes.shape[0]
    return one_list(lists, count) if is_tracer(sizes) else padded(on_host(lists), count)


def _columns(values: PyTree) -> tuple[PyTree, int]:
    if isinstance(values, list):
        return columns_of(values, "values") if values else (np.zeros(0, np.float32), 0)
    leaves, treedef = flatten(values, name="values")
    sizes = {np.shape(x)[:1] for x in leaves}
    if len(sizes) != 1 or sizes == {()}:
        found = ", ".join(map(describe, leaves or [values]))
        raise ValueError(f"values holds ({found}). Give arrays that share their first axis.")
    return treedef.unflatten([canonical(x, lambda i: f"values[{i}]") for x in leaves]), sizes.pop()[
        0
    ]


def _as_vector(lengths: ArrayLike | Sequence[int]) -> Array:
    if not any(map(is_tracer, jax.tree.leaves(lengths))):
        vector = np.asarray(lengths)
    elif isinstance(lengths, list | tuple):
        parts = [as_array(x, "lengths") for x in lengths]
        vector = jnp.stack([as_index(x) if x.dtype.kind in "iu" else x for x in parts])
    else:
        vector = jnp.asarray(lengths)
    if vector.ndim != 1 or (vector.size != 0 and vector.dtype.kind not in "iu"):
        raise ValueError(f"lengths is {describe(vector)}. Give a vector of integers.")
    return as_index(vector) if vector.size != 0 else vector.astype(np.int32)
