"""Turn a Python list of structs into a struct of columns, in NumPy.

It works one field at a time: `_column` takes that field's value from every item, decides from their
classes what kind of column they make, and calls itself for their own fields or elements. So the
Python work for each value is a few attribute reads. Annotations (see `_hints.py`) decide only what
the values leave open. The columns have no padding yet.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import operator
import typing
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from functad.seq import _hints
from functad.seq._casts import Where, as_array, canonical, promotable
from functad.seq._columns import Array, Lists, gather, is_key, lay_out
from functad.seq._hints import Hint
from functad.seq._links import linked_hints
from functad.seq._trees import Root, Tree, mark_roots, tree_column
from functad.seq._values import Code, OpaqueList, Tagged, Text, ordinal, positions_of
from functad.tree import (
    FREE,
    KEPT,
    Node,
    PyTree,
    RecordNode,
    describe,
    flatten,
    holds_arrays,
    is_tracer,
    node_of,
    refuse_cycle,
)

_NONE = type(None)
_SCALARS = (bool, int, float, complex, np.generic)
_NUMBERS = (*_SCALARS, np.ndarray, jax.Array, jax.core.Tracer)
_TEXT = (str, bytes, bytearray, collections.UserString)


class _Unknown(Exception):
    """There is no value to look at, and the annotation does not give a shape."""


def refuse_unless_items(items: object, name: str) -> None:
    """Raise if iterating this would give something other than the items that it holds."""
    cls = type(items)
    if isinstance(items, OpaqueList):
        return
    if isinstance(items, _TEXT):
        gives, fix = "characters or bytes", "Put it in a list, or split it first"
    # pandas, Polars and Arrow tables share no class, and functad imports none of them.
    elif hasattr(cls, "columns") or hasattr(cls, "__dataframe__"):
        gives, fix = "columns or their names", "Use fd.pack on an Arrow table or an eager frame"
    # To Python, whatever has `keys` is a mapping. But a pandas series iterates over its values.
    elif isinstance(items, Mapping) or (hasattr(cls, "keys") and getattr(items, "ndim", 0) != 1):
        gives, fix = "keys", "Pass a list of its values, or of one struct a row"
    else:
        return
    raise TypeError(
        f"{name} is a {cls.__name__}, and iterating one gives its {gives}, not its items. {fix}."
    )


def as_sequence(items: Iterable[PyTree], name: str) -> Sequence[PyTree]:
    """The items as an array or a list."""
    refuse_unless_items(items, name)
    if isinstance(items, np.ndarray | jax.Array):
        if items.ndim:
            return items  # type: ignore
    elif isinstance(items, Iterable):
        return list(items)
    raise TypeError(f"Expected a list of {name}, but got {describe(items)}. Put it in a list.")


def columns_of(items: Iterable[PyTree], name: str = "items") -> tuple[PyTree, int]:
    """The items as columns, and their number."""
    items = as_sequence(items, name)

    def where(i: int) -> str:
        return f"{name}[{i}]"

    if not isinstance(items, list):
        return canonical(items, where), items.shape[0]  # type: ignore
    if not items:
        raise ValueError(
            "Cannot pack an empty list, since nothing says what its items look like. "
            "The seq functions take the empty Python list as it is."
        )
    try:
        return _column(items, None, where), len(items)
    except RecursionError:
        refuse_cycle(items, name)
        raise


def absent_column(hint: Hint) -> PyTree:
    """A column with no slots, or `None` if the annotation does not say what it looks like."""
    try:
        return _column([], hint, lambda _: "item")
    except _Unknown:
        return None


def case_of(column: PyTree) -> type:
    """The case of a union that this column would be."""
    if isinstance(column, Lists):
        return float if column.kind is np.ndarray else column.kind
    if isinstance(column, Tree):
        return Root
    return column.cls if isinstance(column, Code | Text) else _family(type(column))  # type: ignore


def _family(cls: type) -> type:
    """Classes of one family can share a column. Numbers and arrays are of the family `float`."""
    if issubclass(cls, enum.Enum):
        return cls
    if issubclass(cls, str):
        return str
    if issubclass(cls, _NUMBERS) or hasattr(cls, "aval"):
        return float
    return list if issubclass(cls, OpaqueList) or cls is range else cls


def _column(values: Sequence[PyTree], hint: Hint, where: Where) -> PyTree:
    classes = set(map(type, values))
    if marked := mark_roots(values, hint, classes):
        return _column(*marked, where)
    return _of_classes(values, hint, where, classes)


def _of_classes(
    values: Sequence[PyTree], hint: Hint, where: Where, classes: set[type] | None = None
) -> PyTree:
    """As `_column`, where a recursive class is a node whose children are links."""
    found = {_family(cls) for cls in classes or set(map(type, values))}
    declared: dict[type, list[Hint]] = {}
    for option in _hints.options(hint):
        if cls := _hints.class_of(option):
            declared.setdefault(_family(cls), []).append(option)
    if found == {list, tuple} and not found <= set(declared):
        values = [list(x) for x in values]
        found = {list}
    if len(found) > 1:
        _check_union(values, found - set(declared), found, where)
    if list in declared and found == {tuple} and tuple not in declared:
        declared[tuple] = declared.pop(list)
    # A declared class with a subclass in the data is a base class, and no case of its own.
    absent = {cls for cls in declared if not any(issubclass(seen, cls) for seen in found)}
    families = found | absent if len(declared) > 1 or not found else found
    if len(families) == 1:
        (family,) = families
        return _alike(family, values, declared.get(family, []), where)
    return _union(families, values, declared, where)


def _check_union(
    values: Sequence[PyTree], undeclared: set[type], found: set[type], where: Where
) -> None:
    """None and records make a union by themselves. Any other mix is more likely a slip."""
    if len(found - {_NONE}) == 1 or all(c is _NONE or _hints.is_record(c) for c in undeclared):
        return
    families = [_family(type(x)) for x in values]
    first = next(i for i, family in enumerate(families) if family is not _NONE)
    odd = next(i for i, family in enumerate(families) if family not in (_NONE, families[first]))
    raise _disagree(values, odd, first, where, "Give it one type, or annotate it as a union.")


def _disagree(values: Sequence[PyTree], odd: int, first: int, where: Where, fix: str) -> Exception:
    return ValueError(
        f"Cannot pack: {where(odd)} is {describe(values[odd])}, but {where(first)} is "
        f"{describe(values[first])}. {fix}"
    )


def _union(
    families: set[type], values: Sequence[PyTree], declared: dict[type, list[Hint]], where: Where
) -> PyTree:
    """A column for each family, with a slot for every value, and tags that say which counts."""
    cases = {}
    tags = np.zeros(len(values), np.int32)
    of_value = [_family(type(x)) for x in values]
    # Sorted, so that every batch has its cases in the same order.
    for family in sorted(families, key=lambda cls: (cls.__module__, cls.__qualname__)):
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
        return Tagged(tags, tuple(cases.values()), tuple(cases))  # type: ignore
    if not cases:
        raise _Unknown
    return next(iter(cases.values()))


def _alike(cls: type, values: Sequence[PyTree], hints: list[Hint], where: Where) -> PyTree:
    """A column of values of the one family `cls`."""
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
        return Code(np.array(codes, np.int32), cls)  # type: ignore
    if cls is list:
        unpacked = [list(x) if isinstance(x, OpaqueList) else x for x in values]  # type: ignore
        return _lists(unpacked, hint, list, where)
    if cls is tuple and (len(set(map(len, values))) > 1 or _hints.is_variable_tuple(hint)):
        return _lists(values, hint, tuple, where)
    if cls is Root:
        return tree_column(values, hint, where, _of_classes)
    if not values:
        return _from_annotation(cls, hint, where)
    node = node_of(values[0])
    return _structs(node, values, hint, where) if node else _constant(values, where)


def _lists(values: Sequence[Sequence[PyTree]], hint: Hint, kind: type, where: Where) -> PyTree:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    ends = np.cumsum(lengths)

    def where_inside(j: int) -> str:
        i = int(np.searchsorted(ends, j, side="right"))
        return f"{where(i)}[{j - (ends[i] - lengths[i])}]"

    elements = list(itertools.chain.from_iterable(values))
    try:
        flat = _column(elements, _hints.element_hint(hint), where_inside)
    except _Unknown:
        return kind()  # It is empty in every item, and the seq functions take that as it is.
    return lay_out(lengths, len(elements), flat, int(lengths.max(initial=0)), kind)


def _structs(node: Node, values: Sequence[PyTree], hint: Hint, where: Where) -> PyTree:
    aux = node.split(values[0])[1]
    keys = node.keys(aux)
    roles = node.roles(aux) or [FREE] * len(keys)
    columns = []
    for key, field, role in zip(keys, _fields(node, aux, values, where), roles, strict=True):
        inside = functools.partial(_where_in_struct, where, key)
        child = _hints.child_hint(node.cls, hint, key, linked_hints)
        columns.append(_constant(field, inside) if role == KEPT else _column(field, child, inside))
    return node.build(aux, columns)


def _where_in_struct(where: Where, key: object, i: int) -> str:
    return where(i) + ("" if key is None else str(key))


def _fields(
    node: Node, aux: PyTree, values: Sequence[PyTree], where: Where
) -> list[Sequence[PyTree]]:
    """For each field of the first struct, its value in all of them."""
    if isinstance(node, RecordNode):  # The common case, several times faster than `align`.
        wanted = set(aux)
        if all(found.keys() == wanted for found in map(node.attributes, values)):
            return [list(map(operator.attrgetter(name), values)) for name in aux]
    rows = [node.align(aux, x) for x in values]
    if None in rows:
        odd = rows.index(None)
        theirs = node.keys(node.split(values[odd])[1])  # type: ignore
        differing = ", ".join(sorted(str(key) for key in set(node.keys(aux)) ^ set(theirs)))
        raise _disagree(values, odd, 0, where, f"Only one has {differing}: add or drop it.")
    if isinstance(aux, jax.tree_util.PyTreeDef):  # A registered class keeps its static fields here.
        for i, x in enumerate(values):
            if node.split(x)[1] != aux:
                raise _disagree(values, i, 0, where, "Their static fields differ; make them equal.")
    return list(zip(*rows, strict=True))  # type: ignore


def _constant(values: Sequence[object], where: Where) -> object:
    """A value that no array can hold. It stays static, so all items must share it."""
    first = values[0]
    if holds_arrays(first):
        flatten(first)[1].check_static(where(0))
    for i, x in enumerate(values):
        if x is not first and (type(x) is not type(first) or not np.all(x == first)):
            fix = "A static value must be the same in all items: use a number, an enum or a string."
            raise _disagree(values, i, 0, where, fix)
    return first


def _from_annotation(cls: type, hint: Hint, where: Where) -> PyTree:
    """The columns of a struct of which there is no instance. They have no slots."""
    hints = linked_hints(cls)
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


def _numbers(values: Sequence[Array], hints: list[Hint], where: Where) -> Array | Lists:
    declared = [hint for hint in hints if isinstance(hint, type) and issubclass(hint, _SCALARS)]
    if not values:
        if not declared or len(declared) < len(hints):
            raise _Unknown
        return canonical(np.zeros(0, np.result_type(*declared)), where)
    classes = set(map(type, values))
    if not all(issubclass(cls, _SCALARS) for cls in classes):
        column = _arrays(values, where)
    else:
        column = np.array(values)
        has_integers = any(issubclass(cls, int | np.integer) for cls in classes)
        if has_integers and declared != [float]:  # There an int is just a way to write a float.
            _check_integers(values, column.dtype, where)
    if isinstance(column, Lists):
        return column
    if float in declared and column.dtype.kind in "biu":
        if declared != [float]:
            _check_integers(values, np.dtype(float), where)
        column = column.astype(float)
    return canonical(column, where)


def _check_integers(values: Sequence[Array], dtype: np.dtype, where: Where) -> None:
    """Refuse an integer that a column of this dtype would round, as a large id among floats."""
    if dtype.kind not in "fc":
        return
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    for i, x in enumerate(values):
        if isinstance(x, float) or (type(x) is int and abs(x) <= 2**24) or is_tracer(x):
            continue
        exact = np.asarray(x)
        if exact.dtype.kind in "iu" and np.any(exact.astype(dtype).astype(object) != exact):
            raise ValueError(
                f"Cannot pack: {where(i)} holds an integer that would be rounded, since the values "
                f"beside it make its column {dtype}. Make it a float, or use one integer dtype."
            )


def _arrays(values: Sequence[Array], where: Where) -> Array | Lists:
    """Arrays of one shape are stacked. If their first axes differ, each is a list of its rows."""
    on_host = not any(is_tracer(x) or (isinstance(x, jax.Array) and is_key(x)) for x in values)
    arrays = [np.asarray(x) if on_host else as_array(x, where(i)) for i, x in enumerate(values)]
    shapes = {x.shape for x in arrays}
    # np.array([]) knows neither the shape nor the dtype of its rows, so empty arrays have no say.
    filled = [i for i, x in enumerate(arrays) if x.shape[:1] != (0,)] or [0]
    first = arrays[filled[0]]
    for i in range(len(arrays)) if () in shapes else filled:
        if (arrays[i].ndim, arrays[i].shape[1:]) != (first.ndim, first.shape[1:]):
            raise _disagree(arrays, i, filled[0], where, "Only the first axis may differ.")
    parts = arrays if len(shapes) == 1 else [arrays[i] for i in filled]
    if not on_host:
        parts = promotable(typing.cast(list[jax.Array], parts), where(filled[0]))
    elif len(dtypes := {x.dtype for x in parts}) > 1:
        _check_integers(arrays, np.result_type(*dtypes), where)
    xp = np if on_host else jnp
    if len(shapes) == 1:
        return xp.stack(parts)
    lengths = np.array([len(x) for x in arrays])
    ends = np.cumsum(lengths)
    flat = canonical(xp.concatenate(parts), lambda j: where(int(np.searchsorted(ends, j, "right"))))
    return lay_out(lengths, int(ends[-1]), flat, int(lengths.max()), np.ndarray)
