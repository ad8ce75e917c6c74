"""Arrow data packs to what the same rows give as Python objects."""

import dataclasses
import datetime
import enum
import types
import typing

import jax
import numpy as np
import pytest

import functad as fd
from tests.seq.reference import Circle, Kind, Path

pa = pytest.importorskip("pyarrow")

Order = enum.Enum("Order", {"SINGLE": 1, "AROMATIC": 12})


class Bond(typing.NamedTuple):
    ends: tuple[int, int]
    order: Order | None


@dataclasses.dataclass
class Atom:
    kind: Kind
    position: np.ndarray
    shells: tuple[float, ...]


@dataclasses.dataclass
class Row:
    name: str
    atoms: list[Atom]
    bonds: list[Bond] | None
    ring: Circle | None
    charge: float | None
    cloud: np.ndarray
    flag: bool
    unit: str = fd.static_field(default="nm")


def rows(count=23):
    rng = np.random.default_rng(0)
    real = lambda *shape: rng.normal(size=shape).astype(np.float32)
    maybe = lambda x: None if rng.random() < 0.3 else x
    some = lambda make: [make() for _ in range(rng.integers(4))]
    atom = lambda: Atom(rng.choice(list(Kind)), real(3), tuple(some(rng.random)))
    bond = lambda: Bond(tuple(rng.integers(9, size=2).tolist()), maybe(rng.choice(list(Order))))
    return [
        Row(
            "é" * i,
            some(atom),
            maybe(some(bond)),
            maybe(Circle(i)),
            maybe(i / 3),
            real(i % 3 + 1, 2),
            i > 4,
        )
        for i in range(count)
    ]


def record(x):
    if dataclasses.is_dataclass(x) or isinstance(x, Bond):
        return {k: record(v) for k, v in (x._asdict() if isinstance(x, Bond) else vars(x)).items()}
    if isinstance(x, enum.Enum):
        return x.value if isinstance(x, Order) or x is Kind.LIN else x.name
    if isinstance(x, list | tuple):
        return list(map(record, x))
    return x.tolist() if isinstance(x, np.ndarray) else x


def table_of(items):
    return pa.Table.from_pylist([{**record(x), "day": datetime.date(2020, 1, 1)} for x in items])


def with_other_types(table):
    atom = pa.struct(
        {
            "kind": pa.dictionary(pa.int8(), pa.string()),
            "position": pa.list_(pa.float32(), 3),
            "shells": pa.large_list(pa.float64()),
        }
    )
    changed = {"name": pa.string_view(), "atoms": pa.large_list(atom), "charge": pa.float32()}
    schema = pa.schema([(f.name, changed.get(f.name, f.type)) for f in table.schema])
    return pa.Table.from_pylist(table.to_pylist(), schema)


def through_parquet(table):
    parquet, sink = pytest.importorskip("pyarrow.parquet"), pa.BufferOutputStream()
    parquet.write_table(table, sink, row_group_size=5)
    return parquet.read_table(pa.BufferReader(sink.getvalue()))


def in_chunks(table):
    parts = [table.slice(start, 5) for start in range(0, len(table), 5)]
    return pa.concat_tables([with_other_types(table.slice(0, 0)), *map(with_other_types, parts)])


FORMS = {
    "table": lambda table: table,
    "other types": with_other_types,
    "chunks": in_chunks,
    "slice": lambda table: (
        pa.concat_tables([table] * 3).combine_chunks().slice(len(table), len(table))
    ),
    "reader": lambda table: table.to_reader(max_chunksize=4),
    "record batch": lambda table: table.to_batches()[0],
    "array": lambda table: table.to_batches()[0].to_struct_array(),
    "parquet": through_parquet,
    "pandas": lambda table: pytest.importorskip("pandas") and table.to_pandas(),
    "polars": lambda table: pytest.importorskip("polars").from_arrow(with_other_types(table)),
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert [*map(jax.typeof, jax.tree.leaves(found))] == [
        *map(jax.typeof, jax.tree.leaves(expected))
    ]
    assert record(fd.unpack(found)) == record(fd.unpack(expected))


@pytest.mark.parametrize("form", FORMS)
def test_arrow_data_gives_what_its_rows_give(form):
    assert_same(fd.pack(FORMS[form](table_of(rows())), item=Row), fd.pack(rows()))


def test_batches_and_like_take_a_table():
    table = table_of(rows())
    for found, expected in zip(
        fd.batches(table, 8, seed=0, item=Row), fd.batches(rows(), 8, seed=0), strict=True
    ):
        assert_same(found, expected)
    like = fd.pack(rows())
    for count in (0, 1):
        assert_same(fd.pack(table[:count], item=Row, like=like), fd.pack(rows(count), like=like))
    assert list(fd.batches(table[:0], elements=4, item=Row)) == []


def test_without_item_a_row_is_a_namespace():
    space = types.SimpleNamespace
    pair = pa.array([[1.0, 2.0], [3.0, 4.0]], pa.list_(pa.float32(), 2))
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    columns = {
        "xs": [[{"a": 1}, None], None],
        "s": ["", None],
        "nothing": [None, None],
        "e": [[], []],
    }
    table = pa.table(
        {**columns, "pair": pair, "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)}
    )
    found = fd.unpack(fd.pack(table))
    assert [vars(row).pop("pair").tolist() for row in found] == pair.to_pylist()
    assert [vars(row).pop("image").tolist() for row in found] == images.tolist()
    assert found == [
        space(xs=[space(a=1), None], s="", nothing=None, e=[]),
        space(xs=None, s=None, nothing=None, e=[]),
    ]


def test_annotations_give_the_types_that_the_data_does_not():
    assert_same(fd.pack(pa.table({"steps": [[], []]}), item=Path), fd.pack([Path([])] * 2))
    assert_same(fd.pack(pa.array([100], pa.int8()), item=int), fd.pack([100]))
    assert_same(fd.pack(pa.table({"r": [1]}), item=dict[str, float]), fd.pack([{"r": 1.0}]))
    polars = pytest.importorskip("polars")
    kinds = polars.Series(["ROOT", "LIN"], dtype=polars.Enum(["LIN", "ROOT"]))
    assert fd.unpack(fd.pack(kinds, item=Kind)) == [Kind.ROOT, Kind.LIN]


def test_what_is_peculiar_to_polars_and_pandas():
    polars, pandas = map(pytest.importorskip, ("polars", "pandas"))
    rows = [{"s": None, "words": ["a", None], "pair": ["x", "y"], "inner": {"s": "b"}}]
    rows += [{"s": "c", "words": None, "pair": ["", "z"], "inner": None}]
    hints = {"s": str | None, "words": list[str | None] | None, "pair": tuple[str, str]}
    Text = typing.TypedDict("Text", {**hints, "inner": dict | None})
    assert list(map(record, fd.pack(polars.DataFrame(rows), item=Text))) == [
        {**row, "pair": tuple(row["pair"])} for row in rows
    ]
    frame = pandas.DataFrame({"r": [1.0, 2.0, 3.0], "other": [object()] * 3}, index=[5, 2, 9])
    assert fd.pack(frame, item=Circle) == [Circle(1.0), Circle(2.0), Circle(3.0)]
    assert vars(fd.pack(frame[["r"]])[1]) == {"r": 2.0}


def test_a_tensor_has_its_axes_in_the_logical_order():
    stored = np.arange(48, dtype=np.int32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int32(), (2, 3, 4), permutation=[2, 0, 1])
    data = kind.wrap_array(pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    np.testing.assert_array_equal(fd.unpack(fd.pack(data)), stored.transpose(0, 3, 1, 2))


@dataclasses.dataclass
class Node:
    children: "list[Node]"


@pytest.mark.parametrize(
    ("data", "item", "message"),
    [
        ([{"radius": 1.0}], Circle, r"no column for table\[:\].r\. .*\['radius'\]"),
        ([{"steps": []}, {"steps": [1.0, None]}], Path, r"table\[1\].steps\[1\] is null"),
        ([None, {"r": 1.0}, {"r": None}], Circle | None, r"table\[2\].r is null.*float \| None"),
        ([["LIN"], ["LOG", "up"]], list[Kind], r"table\[1\]\[1\] is 'up', .* of Kind"),
        ([1, 2], Order, r"table\[1\] is 2, .* of Order"),
        ([[1, 2], [3]], tuple[int, int], r"table\[1\] has 1 elements and not 2"),
        ([[[1], [2, 3]]], np.ndarray, r"table\[0\]\[1\] has 2 elements and not 1"),
        ([[1.0, None]], np.ndarray, r"table\[0\]\[1\] is null, which an array"),
        ([{"r": 1.0}], Circle(1.0), "Give the type of a row"),
        ([1, 2**40], int, r"table\[1\] holds .*1099511627776"),
        ([1, 300], np.uint8, r"table\[1\] is 300, which uint8 cannot hold"),
        ([1.0, 1.5], int, r"table\[1\] is 1.5, which int64 cannot hold"),
        ([{"r": "1,5"}], Circle, r"table\[:\].r is string, but `item` has float"),
        ([{"day": datetime.date(2020, 1, 1)}], None, r"table\[:\].day is date32"),
        ([{"r": 1.0}], Circle | Path, "an Arrow column has one type"),
        ([{"children": []}], Node, "recursive type Node"),
    ],
)
def test_bad_data_is_named(data, item, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.pack(pa.array(data), item=item)


def test_item_is_only_for_arrow_data():
    with pytest.raises(TypeError, match="`item` gives the type of a row of Arrow data"):
        fd.pack([Circle(1.0)], item=Circle)
