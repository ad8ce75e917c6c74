"""`pack`: a list of structs as one `Ragged`. `_to_columns.py` does the work."""

from collections.abc import Iterable

from functad.seq._columns import padded
from functad.seq._ragged import Ragged, on_device
from functad.seq._to_columns import columns_of
from functad.tree import PyTree


def pack(items: Iterable[PyTree]) -> Ragged:
    """Return a list of structs as a `Ragged`, for `jit` and the `seq` functions.

    Numbers become columns, enums codes, and lists flat values with offsets, as do tuples and
    arrays whose length differs between items. Optional and union fields are tagged, for
    `fd.match`. Capacities are rounded up by at most a quarter, so that few shapes occur.

    A data frame, a mapping, a string and bytes are refused: iterating one does not give its rows.

    >>> fd.pack([{"xs": [1.0, 2.0], "n": 1}, {"xs": [], "n": 2}])
    Ragged(length=2, [:]['xs'][:]: float32[8], [:]['n']: int32[8])
    """
    return items if isinstance(items, Ragged) else on_device(padded(*columns_of(items)))
