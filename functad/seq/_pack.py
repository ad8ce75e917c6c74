"""`pack`: turn a list of structs into a struct of columns, one field at a time, in NumPy."""

import dataclasses
import enum
import itertools
import operator
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from functad.seq import _hints
from functad.seq._columns import Lists, gather, is_key, lay_out, round_up
from functad.seq._ragged import Ragged, on_device, unpack
from functad.seq._values import Code, Tagged, Text, ordinal, positions_of
from functad.tree import (
    FREE,
    KEPT,
    RecordNode,
    describe,
    flatten,
    holds_arrays,
    is_traced,
    is_tracer,
    node_of,
    refuse_cycle,
)

Where = Callable[[int], str]
"""The path of the i-th value of a column, made only for an error."""

_NONE = type(None)
_NUMBERS = (bool, int, float, complex, np.ndarray, np.generic, jax.Array, jax.core.Tracer)


class _Unknown(Exception):
    """There is no value to look at, and the annotation does not give a shape."""


def pack(items: Iterable[Any]) -> Ragged:
    """Return a list of structs as a `Ragged`, for `jit` and the `seq` functions.

    Numbers become columns, enums codes, and lists flat values with offsets, as do tuples and
    arrays whose length differs between items. Optional and union fields are tagged, for
    `fd.match`. Capacities are rounded up by at most a quarter, so that few shapes occur.

    >>> fd.pack([{"xs": [1.0, 2.0], "n": 1}, {"xs": [], "n": 2}])
    Ragged(length=2, [:]['xs'][:]: float32[8], [:]['n']: int32[8])
    """
    return items if isinstance(items, Ragged) else padded(*columns_of(items))


def padded(values: Any, count: int) -> Ragged:
    def sizing(old: Lists, lengths: Any) -> tuple[int, int]:
        if is_tracer(lengths):
            return old.capacity, old.longest
        capacity = round_up(lengths.sum())
        return capacity, min(capacity, 1 << (max(old.longest, 8) - 1).bit_length())

    return on_device(pick(values, np.arange(count), round_up(count), sizing))


def pick(values: Any, index: np.ndarray, capacity: int, sizing: Any) -> Lists:
    """One list of the rows `index`, padded."""
    lists = lay_out(np.array([len(index)]), capacity, None, capacity)
    rows = np.zeros(capacity, np.intp)
    rows[: len(index)] = index
    return dataclasses.replace(lists, values=gather(values, rows, lists.valid, sizing))


def columns_of(items: Iterable[Any], name: str = "items") -> tuple[Any, int]:
    """The items as columns without padding, and their number."""
    if isinstance(items, np.ndarray | jax.Array) and items.ndim:
        return canonical(items, lambda i: name), len(items)
    if not isinstance(items, Iterable) or isinstance(items, str | dict):
        raise TypeError(f"Expected a list of {name}, but got {describe(items)}. Put it in a list.")
    items = list(items)
    if not items:
        raise ValueError(
            "Cannot pack an empty list, since nothing says what its items look like. "
            "The seq functions take the empty Python list as it is."
        )
    try:
        return _column(items, None, lambda i: f"{name}[{i}]"), len(items)
    except RecursionError:
        refuse_cycle(items, name)
        raise


def _family(cls: type) -> type:
    """Classes of one family can share a column."""
    if issubclass(cls, enum.Enum):
        return cls
    if issubclass(cls, str):
        return str
    if issubclass(cls, _NUMBERS) or hasattr(cls, "aval"):
        return float
    return list if issubclass(cls, Ragged) or cls is range else cls


def _column(values: Sequence[Any], hint: Any, where: Where) -> Any:
    found = {_family(cls) for cls in set(map(type, values))}
    declared: dict[type, list[Any]] = {}
    for option in _hints.options(hint):
        if cls := _hints.class_of(option):
            declared.setdefault(_family(cls), []).append(option)
    if found == {list, tuple} and not found <= set(declared):
        values, found = [list(x) for x in values], {list}
    if len(found) > 1:
        _check_union(values, found - set(declared), found, where)
    if list in declared and found == {tuple} and tuple not in declared:
        declared[tuple] = declared.pop(list)
    # A declared class with a subclass in the data is a base class, and no case of its own.
    absent = {c for c in declared if not any(issubclass(seen, c) for seen in found)}
    families = found | absent if len(declared) > 1 or not found else found
    if len(families) == 1:
        (family,) = families
        return _alike(family, values, declared.get(family, []), where)
    return _union(families, values, declared, where)


def _check_union(values: Sequence, undeclared: set[type], found: set[type], where: Where) -> None:
    """None and records make a union by themselves. Any other mix is more likely a slip."""
    if len(found - {_NONE}) > 1 and any(
        c is not _NONE and not _hints.is_record(c) for c in undeclared
    ):
        family = lambda x: _family(type(x))
        first = next(i for i, x in enumerate(values) if x is not None)
        odd = next(
            i for i, x in enumerate(values) if family(x) not in (_NONE, family(values[first]))
        )
        raise _disagree(values, odd, first, where, "Give it one type, or annotate it as a union.")


def _disagree(values: Sequence, odd: int, first: int, where: Where, fix: str) -> Exception:
    return ValueError(
        f"Cannot pack: {where(odd)} is {describe(values[odd])}, but {where(first)} is "
        f"{describe(values[first])}. {fix}"
    )


def _union(families: set[type], values: Sequence, declared: dict, where: Where) -> Any:
    cases, tags = {}, np.zeros(len(values), np.int32)
    of_value = [_family(type(x)) for x in values]
    for family in sorted(families, key=lambda c: (c.__module__, c.__qualname__)):
        members = np.array([found is family for found in of_value], bool)
        rows = np.flatnonzero(members).tolist()
        try:
            part = [values[i] for i in rows]
            own = _alike(family, part, declared.get(family, []), lambda i, r=rows: where(r[i]))
        except _Unknown:
            continue
        tags[members] = len(cases)
        cases[family] = gather(own, np.cumsum(members) - 1, members)
    if len(cases) > 1:
        return Tagged(tags, tuple(cases.values()), tuple(cases))
    if not cases:
        raise _Unknown
    return next(iter(cases.values()))


def _alike(cls: type, values: Sequence[Any], hints: list[Any], where: Where) -> Any:
    """A column of values of one family."""
    hint = hints[0] if hints else None
    if cls is _NONE:
        return None
    if cls is float:
        return _numbers(values, hints, where)
    if cls is str:
        return Text.encode(values)
    if issubclass(cls, enum.Enum):
        table = positions_of(cls)
        codes = [table[x._name_] if x._name_ in table else ordinal(x) for x in values]
        return Code(np.array(codes, np.int32), cls)
    if cls is list:
        return _lists([unpack(x) if type(x) is Ragged else x for x in values], hint, list, where)
    if cls is tuple and (len(set(map(len, values))) > 1 or _hints.is_variable_tuple(hint)):
        return _lists(values, hint, tuple, where)
    if _hints.is_record(cls) and (name := _hints.recursive_field(cls)):
        raise TypeError(
            f"Cannot pack {where(0) if values else 'a list'}: {cls.__name__} is recursive through "
            f".{name}, so it has no fixed set of columns. Hold the nodes in one list and link them "
            "by index, for seq.take and seq.segment."
        )
    if not values:
        return _from_annotation(cls, hint, where)
    return _structs(values, hint, where) if node_of(values[0]) else _constant(values, where)


def _lists(values: Sequence[Any], hint: Any, kind: type, where: Where) -> Any:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    ends = np.cumsum(lengths)

    def inner(j: int) -> str:
        i = int(np.searchsorted(ends, j, side="right"))
        return f"{where(i)}[{j - (ends[i] - lengths[i])}]"

    try:
        flat = _column(
            list(itertools.chain.from_iterable(values)), _hints.element_hint(hint), inner
        )
    except _Unknown:
        return kind()  # Empty in every item, which the seq functions take as it is.
    return lay_out(lengths, int(lengths.sum()), flat, int(lengths.max(initial=0)), kind=kind)


def _structs(values: Sequence[Any], hint: Any, where: Where) -> Any:
    node = typing.cast(Any, node_of(values[0]))
    aux = node.split(values[0])[1]
    keys = node.keys(aux)
    if isinstance(node, RecordNode) and _same_attributes(node, values, aux):
        fields = [list(map(operator.attrgetter(name), values)) for name in aux]  # type: ignore
    else:
        rows = [node.align(aux, x) for x in values]
        if None in rows:
            odd = rows.index(None)
            theirs = node.keys(node.split(values[odd])[1])
            names = sorted(str(key) for key in set(keys) ^ set(theirs))
            raise _disagree(
                values, odd, 0, where, f"Only one has {', '.join(names)}: add or drop it."
            )
        if odd := next((i for i, x in enumerate(values) if _other_statics(node, aux, x)), None):
            raise _disagree(values, odd, 0, where, "Their static fields differ; make them equal.")
        fields = list(zip(*rows, strict=True))  # type: ignore
    columns = []
    for key, field, role in zip(keys, fields, node.roles(aux) or [FREE] * len(keys), strict=True):
        inner = lambda i, key=key: where(i) + ("" if key is None else str(key))
        child = _hints.child_hint(node.cls, hint, key)
        columns.append(_constant(field, inner) if role == KEPT else _column(field, child, inner))
    return node.build(aux, columns)


def _other_statics(node: Any, aux: Any, x: Any) -> bool:
    return hasattr(aux, "unflatten") and node.split(x)[1] != aux


def _same_attributes(node: RecordNode, values: Sequence[Any], names: Any) -> bool:
    wanted = set(names)
    return all(found.keys() == wanted for found in map(node.attributes, values))


def _constant(values: Sequence[Any], where: Where) -> Any:
    first = values[0]
    if holds_arrays(first):
        flatten(first)[1].check_static(where(0))
    for i, x in enumerate(values):
        if x is not first and (type(x) is not type(first) or not np.all(x == first)):
            fix = "A static value must be the same in all items: use a number, an enum or a string."
            raise _disagree(values, i, 0, where, fix)
    return first


def _from_annotation(cls: type, hint: Any, where: Where) -> Any:
    """Columns with no rows."""
    hints = _hints.field_hints(cls)
    if cls is tuple and typing.get_args(hint):
        return tuple(_column([], arg, where) for arg in typing.get_args(hint))
    if issubclass(cls, tuple) and _hints.is_record(cls):
        return tuple.__new__(cls, [_column([], hints.get(n), where) for n in cls._fields])  # type: ignore
    if not dataclasses.is_dataclass(cls):
        raise _Unknown
    columns = {}
    for field in dataclasses.fields(cls):
        static = field.metadata.get("static")
        if static and field.default is dataclasses.MISSING:
            raise _Unknown
        columns[field.name] = field.default if static else _column([], hints.get(field.name), where)
    return RecordNode(cls).build(tuple(columns), list(columns.values()))


def _numbers(values: Sequence[Any], hints: list[Any], where: Where) -> Any:
    scalars = (bool, int, float, complex, np.generic)
    declared = [h for h in hints if isinstance(h, type) and issubclass(h, scalars)]
    if not values:
        if not declared or len(declared) < len(hints):
            raise _Unknown
        return canonical(np.zeros(0, np.result_type(*declared)), where)
    if all(issubclass(cls, scalars) for cls in set(map(type, values))):
        column = np.array(values)
    else:
        column = _arrays(values, where)
    if float in declared and not isinstance(column, Lists) and column.dtype.kind in "biu":
        column = column.astype(np.float64)
    return column if isinstance(column, Lists) else canonical(column, where)


def _arrays(values: Sequence[Any], where: Where) -> Any:
    stays = lambda x: is_tracer(x) or (isinstance(x, jax.Array) and is_key(x))
    xp: Any = jnp if any(map(stays, values)) else np
    arrays = list(map(xp.asarray, values))
    shapes = {x.shape for x in arrays}
    if len(shapes) == 1:
        return xp.stack(arrays)
    # np.array([]) does not know its row shape or its dtype.
    filled = [i for i, x in enumerate(arrays) if x.shape[:1] != (0,)] or [0]
    row = lambda x: (x.ndim, x.shape[1:])
    for i in range(len(arrays)) if () in shapes else filled:
        if row(arrays[i]) != row(arrays[filled[0]]):
            raise _disagree(arrays, i, filled[0], where, "Only the first axis may differ.")
    lengths = np.array([len(x) for x in arrays])
    flat = canonical(xp.concatenate([arrays[i] for i in filled]), lambda _: where(filled[0]))
    return lay_out(lengths, len(flat), flat, int(lengths.max()), kind=np.ndarray)


def canonical(column: Any, where: Where) -> Any:
    """In the dtype that JAX will use, refusing integers that it would wrap round."""
    if not isinstance(column, np.ndarray):
        return column
    if is_traced(column):
        narrow = column.astype(jax.dtypes.canonicalize_dtype(column.dtype), copy=False)
        if column.dtype.kind not in "iu" or np.array_equal(narrow, column):
            return narrow
        wrong = narrow != column
    else:
        wrong = np.array([type(x) is not int or abs(x) >= 2**31 for x in column.flat])
    index = tuple(np.argwhere(wrong.reshape(column.shape))[0])
    raise ValueError(
        f"Cannot pack: {where(index[0])} holds {column[index]!r}, which fits no JAX dtype in use. "
        "Renumber large integers, turn on jax_enable_x64, or hold the value as a Python string."
    )
