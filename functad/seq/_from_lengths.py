"""`Ragged.from_lengths`: a list of lists from data that is already flat."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import fail_if
from functad.seq._columns import Lists, dense, lay_out
from functad.seq._pack import canonical, columns_of, padded
from functad.seq._ragged import Ragged, contents, on_device, on_host
from functad.tree import describe, flatten, is_tracer

_MISFIT = "The lengths must add up to the number of values, with none negative or over `longest`."


def from_lengths(values: Any, lengths: Any, longest: int | None) -> Ragged:
    if isinstance(values, list):
        values, total = columns_of(values, "values") if values else (np.zeros(0, np.float32), 0)
        capacity = total
    elif isinstance(values, Ragged):
        inner = contents(values)
        if not isinstance(inner, Lists) or inner.sharded:
            raise TypeError("from_lengths takes a whole Ragged, outside seq.map and on one device.")
        values, total, capacity = inner.values, inner.offsets[-1], inner.capacity
    else:
        leaves, treedef = flatten(values, name="values")
        sizes = {np.shape(x)[:1] for x in leaves}
        if len(sizes) != 1 or sizes == {()}:
            found = ", ".join(map(describe, leaves))
            raise ValueError(f"values holds ({found}). Give arrays that share their first axis.")
        values = treedef.unflatten([canonical(x, lambda i: f"values[{i}]") for x in leaves])
        total = capacity = sizes.pop()[0]
    xp: Any = jnp if any(map(is_tracer, jax.tree.leaves(lengths))) else np
    lengths = xp.asarray(lengths)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise ValueError(f"lengths is {describe(lengths)}. Give a vector of integers.")
    lengths, bound = lengths.astype(np.int32), capacity if longest is None else longest
    fits = (lengths.sum() == total) & (lengths >= 0).all() & (lengths <= bound).all()
    if is_tracer(fits):
        lengths = lengths + fail_if(~fits, _MISFIT)
    elif not fits:
        raise ValueError(f"{_MISFIT} They add up to {lengths.sum()}, for {total} values.")
    else:
        bound = int(lengths.max(initial=0))
    lists = lay_out(lengths, capacity, values, bound)
    if not is_tracer(lengths):
        return padded(on_host(lists), len(lengths))
    return on_device(dense(lists, len(lengths)))
