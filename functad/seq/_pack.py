"""`pack`: a list of structs, or Arrow data, as one `Ragged`."""

import importlib.util
from collections.abc import Iterable
from typing import Protocol

from functad.seq._columns import padded
from functad.seq._hints import Hint
from functad.seq._like import padded_like, template_of
from functad.seq._ragged import Ragged, on_device
from functad.seq._to_columns import as_sequence, columns_of
from functad.tree import PyTree, describe


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


Items = Iterable[PyTree] | ArrowStream


def pack(items: Items, *, like: Ragged | None = None, item: Hint = None) -> Ragged:
    """Return a list of structs as a `Ragged`, for `jit` and the `seq` functions.

    Numbers become columns, enums codes, and lists flat values with offsets, as do tuples and
    arrays whose length differs between items. Optional and union fields are tagged, for
    `fd.match`. Capacities are rounded up by at most a quarter, so that few shapes occur.

    A mapping, a string and bytes are refused: iterating one does not give its rows.

    Args:
        items: The structs, or Arrow data: a pyarrow table or array, or a data frame of pandas or
            Polars. Arrow data is read column by column, and needs pyarrow.
        like: A batch whose structure and shapes the result gets, so that nothing compiles again.
            A `ValueError` names a list that does not fit.
        item: The type of a row of Arrow data, such as a dataclass. Only its fields are read.
            Without it, a row is a `types.SimpleNamespace` of all the columns.

    >>> fd.pack([{"xs": [1.0, 2.0], "n": 1}, {"xs": [], "n": 2}])
    Ragged(length=2, [:]['xs'][:]: float32[8], [:]['n']: int32[8])
    """
    if like is not None:
        template = template_of(like)
        return on_device(padded_like(*read(items, item), template))
    if isinstance(items, Ragged) and item is None:
        return items
    return on_device(padded(*read(items, item, may_be_empty=False)))


def read(items: Items, item: Hint, may_be_empty: bool = True) -> tuple[PyTree, int]:
    """The items as columns with no padding, and their number."""
    if _is_arrow(items, item):
        if importlib.util.find_spec("pyarrow") is None:
            raise ImportError(
                f"Reading a {type(items).__name__} needs pyarrow: pip install 'functad[arrow]'."
            )
        from functad.seq._arrow import arrow_columns

        return arrow_columns(items, item)
    if item is not None:
        raise TypeError(
            f"`item` gives the type of a row of Arrow data, but the items are {describe(items)}. "
            "Leave it out, or pass a pyarrow table or a data frame."
        )
    rows = as_sequence(items, "items")  # type: ignore
    return (None, 0) if may_be_empty and not len(rows) else columns_of(rows)


def _is_arrow(items: object, item: Hint) -> bool:
    cls = type(items)
    has_interface = hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "__arrow_c_array__")
    # A series of pandas or Polars, which has a dtype, may hold any Python objects, and iterates.
    return has_interface and (item is not None or not hasattr(cls, "dtype"))
