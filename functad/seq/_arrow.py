"""Turn Arrow data into columns: the ones that `_to_columns.py` makes of the same rows as objects.

Arrow stores nested lists as we do, so this is a walk over the schema, with a few calls of pyarrow
for each field and none for each row. Those calls also hide how the data is cut into chunks and
slices. An annotation says what a field is to become; without one, its Arrow type does.

This module imports pyarrow, so it is itself imported only when there is Arrow data.
"""

import dataclasses
import enum
import types
import typing
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute

from functad.seq import _hints
from functad.seq._casts import Where, canonical
from functad.seq._columns import Lists, gather, lay_out
from functad.seq._hints import Hint
from functad.seq._links import is_recursive
from functad.seq._to_columns import absent_column, case_of
from functad.seq._values import Code, Tagged, Text
from functad.tree import PyTree, RecordNode, describe

pc: typing.Any = pyarrow.compute  # Its functions are made at run time, so have no types.

_NONE = type(None)
_NUMBERS = (bool, int, float, np.number, np.bool_)
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class _Place(NamedTuple):
    """Where a column is, for errors."""

    path: str
    """Of the whole column, such as `table[:].atoms[:]`."""
    where: Where

    def field(self, name: str) -> "_Place":
        return _Place(f"{self.path}.{name}", lambda i: f"{self.where(i)}.{name}")

    def rows(self, rows: np.ndarray) -> "_Place":
        return _Place(self.path, lambda i: self.where(int(rows[i])))

    def elements(self, lengths: np.ndarray) -> "_Place":
        def where(j: int) -> str:
            i = int(np.searchsorted(np.cumsum(lengths), j, side="right"))
            return f"{self.where(i)}[{j - lengths[:i].sum()}]"

        return _Place(f"{self.path}[:]", where)


def arrow_columns(table: typing.Any, item: Hint) -> tuple[PyTree, int]:
    """The rows of anything with the Arrow C interface as columns, and their number."""
    if not all(map(_hints.class_of, _hints.options(item))):
        raise TypeError(f"`item` is {describe(item)}. Give the type of a row, such as a dataclass.")
    if not isinstance(table, pa.Table | pa.RecordBatch) and hasattr(type(table), "columns"):
        # A data frame converts all its columns, and pandas may hold objects that Arrow cannot.
        fields = list(_hints.field_hints(item)) if isinstance(item, type) else []
        table = table[fields] if fields and set(fields) <= set(table.columns) else table
    streams = hasattr(table, "__arrow_c_stream__")
    data = pa.chunked_array(table if streams else [pa.array(table)])
    return _column(data, item, _Place("table[:]", lambda i: f"table[{i}]")), len(data)


def _column(data: pa.ChunkedArray, hint: Hint, place: _Place) -> PyTree:
    if pa.types.is_dictionary(data.type):
        data = _decoded(data)
    options = _hints.options(hint)
    cases = [option for option in options if option is not _NONE]
    optional = _NONE in options or (not options and data.null_count > 0)
    if data.null_count and not optional:
        row = _first_null(data)
        raise ValueError(
            f"{place.where(row)} is null, but `item` has {_name(hint)} there. Annotate it as "
            f"`{_name(hint)} | None`, or fill or drop the nulls first."
        )
    if len(cases) > 1:
        if not set(cases) <= {bool, int, float}:
            raise TypeError(
                f"`item` has the union {_name(hint)} at {place.path}, but an Arrow column has one "
                "type. Give each case an optional field of its own."
            )
        cases = [float if float in cases else int]
    hint = cases[0] if cases else None
    if pa.types.is_null(data.type) and not cases:
        return None
    if not optional:
        return _without_nulls(data, hint, place)
    present = data.is_valid().to_numpy()
    column = _without_nulls(_pickable(data).drop_null(), hint, place.rows(np.flatnonzero(present)))
    if column is None:
        return None
    by_class = {_NONE: None, case_of(column): gather(column, np.cumsum(present) - 1, present)}
    classes = sorted(by_class, key=lambda cls: (cls.__module__, cls.__qualname__))
    tags = (present == (classes[0] is _NONE)).astype(np.int32)
    return Tagged(tags, tuple(by_class[cls] for cls in classes), tuple(classes))  # type: ignore


def _first_null(data: pa.ChunkedArray) -> int:
    return pc.index(data.is_null(), True).as_py()


def _decoded(data: pa.ChunkedArray) -> pa.ChunkedArray:
    """A dictionary column as its values."""
    kind = _without_views(data.type.value_type)
    return pa.chunked_array([c.dictionary.cast(kind).take(c.indices) for c in data.chunks], kind)


def _pickable(data: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow cannot pick rows that hold string views, which are the strings of Polars."""
    kind = _without_views(data.type)
    return data if kind == data.type else data.cast(kind)


def _without_views(kind: pa.DataType) -> pa.DataType:
    def inside(field: pa.Field) -> pa.Field:
        return field.with_type(_without_views(field.type))

    if pa.types.is_struct(kind):
        return pa.struct(map(inside, kind))
    if isinstance(kind, _LIST_TYPES) and (field := inside(kind.value_field)) != kind.value_field:
        fixed = pa.types.is_fixed_size_list(kind)
        return pa.list_(field, kind.list_size) if fixed else pa.large_list(field)
    if kind in (pa.string_view(), pa.binary_view()):
        return pa.large_string() if kind == pa.string_view() else pa.large_binary()
    return kind


def _without_nulls(data: pa.ChunkedArray, hint: Hint, place: _Place) -> PyTree:
    kind = data.type
    cls = _hints.class_of(hint)
    if pa.types.is_null(kind):  # It has no entries, so only the annotation can give it a type.
        return absent_column(hint)
    if isinstance(kind, pa.BaseExtensionType):
        return _extension(data, hint, place)
    if cls and issubclass(cls, enum.Enum):
        return _codes(data, cls, place)
    if pa.types.is_struct(kind):
        return _struct(data, hint, place)
    if isinstance(kind, _LIST_TYPES):
        return _lists(data, hint, place)
    if _is_string(kind) and cls in (None, str):
        return _text(data)
    return _numbers(data, hint, place)


def _is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_array(cls: type | None) -> bool:
    return cls is not None and issubclass(cls, np.ndarray | jax.Array)


def _numbers(data: pa.ChunkedArray, hint: Hint, place: _Place) -> np.ndarray:
    cls = _hints.class_of(hint)
    if pa.types.is_decimal(data.type) and cls is float:
        data = data.cast(pa.float64())
    tests = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
    if not any(test(data.type) for test in tests):
        raise _mismatch(data, hint, place)
    column = data.to_numpy()
    if cls is None or _is_array(cls):
        return canonical(column, place.where)
    if not issubclass(cls, _NUMBERS):
        raise _mismatch(data, hint, place)
    # An `int` is as wide as it would be from Python, or sums of a narrow column would wrap round.
    dtype = np.dtype(cls)
    if dtype.kind == "f" and column.dtype.kind == "f" and column.itemsize == 4 <= dtype.itemsize:
        return column.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    with np.errstate(all="ignore"):
        cast = column.astype(dtype, copy=False)
    if cast is not column:
        lost = np.isinf(cast) & ~np.isinf(column) if dtype.kind == "f" else cast != column
        if lost.any():
            row = int(np.argmax(lost))
            raise ValueError(f"{place.where(row)} is {column[row]}, which {dtype} cannot hold.")
    return canonical(cast, place.where)


def _codes(data: pa.ChunkedArray, cls: type[enum.Enum], place: _Place) -> Code:
    """A string is a member's value, or else its name. A number is its value."""
    members = list(cls)
    if _is_string(data.type):
        data = data.cast(pa.large_string())
        known = {name: members.index(m) for name, m in cls.__members__.items() if m in members}
        known |= {m.value: i for i, m in enumerate(members) if isinstance(m.value, str)}
    elif pa.types.is_integer(data.type) or pa.types.is_floating(data.type):
        # pandas makes floats of the integers in a column with nulls.
        data = data.cast(pa.int64() if pa.types.is_integer(data.type) else pa.float64())
        known = {m.value: i for i, m in enumerate(members) if isinstance(m.value, int)}
    else:
        raise _mismatch(data, cls, place)
    found = pc.index_in(data, value_set=pa.array(list(known), data.type))
    if found.null_count:
        row = _first_null(found)
        raise ValueError(
            f"{place.where(row)} is {data[row].as_py()!r}, which is neither the value nor the name "
            f"of a member of {cls.__name__}. Add the member, or replace the value first."
        )
    return Code(np.array(list(known.values()), np.int32)[found.to_numpy()], cls)  # type: ignore


def _text(data: pa.ChunkedArray) -> Text:
    data = data.cast(pa.large_string())
    lengths = pc.binary_length(data).to_numpy()
    if not lengths.any():
        return Text.from_bytes(np.zeros(0, np.uint8), lengths)
    strings = data.combine_chunks()
    _, offsets, utf8 = strings.buffers()
    start = np.frombuffer(offsets, np.int64)[strings.offset]
    return Text.from_bytes(np.frombuffer(utf8, np.uint8)[start : start + lengths.sum()], lengths)


def _struct(data: pa.ChunkedArray, hint: Hint, place: _Place) -> PyTree:
    names = [field.name for field in data.type]
    cls = _hints.class_of(hint) or types.SimpleNamespace
    args = typing.get_args(hint)

    def child(name: str) -> pa.ChunkedArray:
        if names.count(name) != 1:
            found = "several columns" if name in names else "no column"
            raise ValueError(
                f"The table has {found} for {place.field(name).path}. The columns there are "
                f"{names}. Rename one, or change `item`."
            )
        return pc.struct_field(data, [names.index(name)])

    def field(name: str, hint: Hint) -> PyTree:
        return _column(child(name), hint, place.field(name))

    if cls is types.SimpleNamespace:
        own = [name for name in names if not name.startswith("__index_level_")]  # From pandas.
        return types.SimpleNamespace(**{name: field(name, None) for name in own})
    if cls is dict:
        return {name: field(name, args[1] if args else None) for name in names}
    if cls is tuple and len(args) in (0, len(names)) and ... not in args:
        return tuple(map(field, names, args or [None] * len(names)))
    hints = _hints.field_hints(cls)
    if typing.is_typeddict(cls):
        return {name: field(name, inner) for name, inner in hints.items()}
    if not _hints.is_record(cls):
        raise _mismatch(data, hint, place)
    if is_recursive(cls):
        raise TypeError(
            f"`item` has the recursive type {cls.__name__} at {place.path}, which no Arrow schema "
            "can hold. Build the trees as Python objects, and pack those."
        )
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [field(name, hints.get(name)) for name in cls._fields])  # type: ignore
    columns = {}
    for each in dataclasses.fields(cls):  # type: ignore
        if not each.metadata.get("static"):
            columns[each.name] = field(each.name, hints.get(each.name))
        elif each.default is dataclasses.MISSING or (each.name in names and len(data)):
            columns[each.name] = _constant(child(each.name), place.field(each.name))
        else:
            columns[each.name] = each.default
    return RecordNode(cls).build(tuple(columns), list(columns.values()))


def _constant(data: pa.ChunkedArray, place: _Place) -> object:
    values = data.unique()
    if len(values) != 1:
        raise ValueError(
            f"{place.path} is a static field, but its column has {len(values)} different values. "
            "A static value must be the same in all rows."
        )
    return values[0].as_py()


def _lists(data: pa.ChunkedArray, hint: Hint, place: _Place) -> PyTree:
    cls = _hints.class_of(hint)
    if cls is None and _is_tensor(data.type):
        cls = hint = np.ndarray
    if cls not in (None, list, tuple) and not _is_array(cls):
        raise _mismatch(data, hint, place)
    lengths = pc.list_value_length(data).to_numpy()
    flat = pc.list_flatten(data)
    args = typing.get_args(hint)
    if cls is tuple and args and not _hints.is_variable_tuple(hint):
        _check_lengths(lengths, len(args), place, f"`item` has {_name(hint)} there")
        starts = np.arange(len(data)) * len(args)
        inside = place.elements(lengths)
        return tuple(
            _column(_pickable(flat).take(starts + i), arg, inside.rows(starts + i))
            for i, arg in enumerate(args)
        )
    if _is_array(cls):
        if flat.null_count:
            raise ValueError(
                f"{place.elements(lengths).where(_first_null(flat))} is null, which an array "
                "cannot hold. Fill the nulls first, or annotate it as `list[float | None]`."
            )
        return _arrays(data.type, _column(flat, hint, place.elements(lengths)), lengths, place)
    values = _column(flat, _hints.element_hint(hint), place.elements(lengths))
    kind = tuple if cls is tuple else list
    if values is None and not len(flat):
        return kind()
    return lay_out(lengths, len(flat), values, int(lengths.max(initial=0)), kind)


def _is_tensor(kind: pa.DataType) -> bool:
    """Whether these are fixed-size lists of numbers, to any depth."""
    if not pa.types.is_fixed_size_list(kind):
        return False
    inner = kind.value_type
    return _is_tensor(inner) or pa.types.is_integer(inner) or pa.types.is_floating(inner)


def _arrays(
    kind: pa.DataType, rows: np.ndarray | Lists | None, lengths: np.ndarray, place: _Place
) -> np.ndarray | Lists:
    """As with NumPy arrays in Python objects: one array if all are as long, and otherwise lists."""
    if rows is None:
        rows = np.zeros(0, np.float32)
    if isinstance(rows, Lists):
        inner = np.asarray(rows.lengths)
        _check_lengths(
            inner, inner[0], place.elements(lengths), "only an array's first axis may vary"
        )
    assert isinstance(rows, np.ndarray)
    longest = kind.list_size if pa.types.is_fixed_size_list(kind) else int(lengths.max(initial=0))
    if np.all(lengths == longest):
        return rows.reshape(len(lengths), longest, *rows.shape[1:])
    return lay_out(lengths, len(rows), rows, longest, np.ndarray)


def _check_lengths(lengths: np.ndarray, wanted: int, place: _Place, reason: str) -> None:
    if np.any(lengths != wanted):
        row = int(np.argmax(lengths != wanted))
        raise ValueError(
            f"{place.where(row)} has {lengths[row]} elements and not {wanted}, but {reason}. "
            "Annotate it as a list."
        )


def _extension(data: pa.ChunkedArray, hint: Hint, place: _Place) -> np.ndarray:
    """Arrow's tensors. Another extension's storage could mean anything."""
    kind = data.type
    if not isinstance(kind, pa.FixedShapeTensorType) or not (
        hint is None or _is_array(_hints.class_of(hint))
    ):
        raise _mismatch(data, hint, place)
    stored = _lists(data.cast(kind.storage_type), np.ndarray, place).reshape(len(data), *kind.shape)
    return stored.transpose(0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))


def _mismatch(data: pa.ChunkedArray, hint: Hint, place: _Place) -> TypeError:
    if hint is None:
        return TypeError(
            f"{place.path} is {data.type}, which functad cannot hold. Cast that column to numbers "
            "or strings, or leave it out by giving an `item` without it."
        )
    return TypeError(
        f"{place.path} is {data.type}, but `item` has {_name(hint)} there. Cast that column, or "
        "change the annotation."
    )


def _name(hint: Hint) -> str:
    return hint.__name__ if isinstance(hint, type) else str(hint)
