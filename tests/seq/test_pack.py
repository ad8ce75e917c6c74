import contextlib
import dataclasses
import enum
import pickle
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from tests.seq.reference import Atom, Bond, Circle, Kind, Path, molecules


@dataclasses.dataclass
class Box:
    x: typing.Any


class Pair(typing.NamedTuple):
    a: int
    b: tuple[float, ...]


@dataclasses.dataclass
class Scene:
    shapes: "list[Circle | Path]"
    bonds: list[Bond]
    weight: float | None = None
    label: int | str = 0
    unit: str = fd.static_field(default="m")


Level = enum.IntEnum("Level", {"HIGH": 9, "LOW": 2})

ITEMS = {
    "numbers": [1.5, 2.0, -0.25],
    "bools and ints": [Box((True, 1)), Box((False, -2))],
    "lists of lists": [[[1], []], [], [[2, 3], [4], []]],
    "all empty": [Box([]), Box([])],
    "tuples": [Box((1.0,)), Box((2.0, 3.0)), Box(())],
    "named tuples": [Pair(1, (2.0,)), Pair(3, (4.0,))],
    "dicts": [{"a": 1, Kind.LOG: [2.0]}, {Kind.LOG: [], "a": 3}],
    "enums": [Box((Kind.ROOT, Level.LOW)), Box((Kind.LIN, Level.HIGH))],
    "strings": ["", "naïve\0", "x" * 40, "\ud800"],
    "optional": [None, Box(1.0), Box(None)],
    "unions": [Circle(1.0), Path([2.0, 3.0]), Circle(4.0), Path([])],
    "annotated": [Scene([Circle(1.0)], []), Scene([], [], 2.0, "b")],
    "functions": [Box(jnp.sin), Box(jnp.sin)],
}


@pytest.mark.parametrize("name", ITEMS)
def test_unpack_inverts_pack_through_jit_and_map(name):
    items = ITEMS[name]
    packed = fd.pack(items)
    assert fd.unpack(packed) == list(packed) == [packed[i] for i in range(len(packed))] == items
    if name != "functions":
        assert pickle.loads(pickle.dumps(packed)) == packed
    assert fd.unpack(fd.jit(lambda xs: seq.map(lambda x: x, xs))(packed)) == items
    assert fd.unpack(jax.jit(lambda xs: seq.filter(lambda x: True, xs))(packed)) == items


def test_arrays_keep_their_shapes_and_dtypes():
    items = [Box([np.ones((n, 2), "f2"), jnp.full((2, 2), n, "f2")]) for n in (3, 0, 1)]
    for found, item in zip(fd.unpack(fd.pack(items)), items, strict=True):
        for a, b in zip(found.x, item.x, strict=True):
            np.testing.assert_array_equal(a, np.asarray(b), strict=True)
    assert fd.unpack(fd.pack([np.array([]), np.ones((1, 2))]))[0].shape == (0, 2)


def test_annotations_give_one_program_for_every_batch():
    traces = []

    @fd.jit
    def total(scenes):
        traces.append(None)
        size = lambda s: fd.match(s, {Circle: lambda c: c.r, Path: lambda p: seq.sum(p.steps)})
        weight = lambda s: fd.match(s.weight, {None: lambda _: 0.0, ...: lambda w: w})
        ends = lambda s: seq.sum(seq.map(lambda b: b.j, s.bonds))
        return seq.sum(
            seq.map(lambda s: seq.sum(seq.map(size, s.shapes)) + weight(s) + ends(s), scenes)
        )

    assert total(fd.pack([Scene([], [])])) == 0
    assert total(fd.pack([Scene([Circle(1)], [Bond(0, 4, None)], 2, "a")])) == 7
    assert total(fd.pack([Scene([Path([1.0, 2.0])], []), Scene([], [], 1.0)])) == 4
    assert len(traces) == 1


def test_list_of_unknown_shape_that_is_always_empty_is_an_empty_list():
    items = molecules([(0, 0), (0, 0)])
    assert Atom.__annotations__["pos"] is np.ndarray
    count = lambda m: seq.length(m.atoms) + seq.sum(seq.map(lambda a, b: a.x, m.atoms, m.bonds))
    assert fd.unpack(fd.jit(lambda ms: seq.map(count, ms))(fd.pack(items))) == [0, 0]


@contextlib.contextmanager
def compiles():
    seen = []
    listen = lambda event, *_, **__: seen.append(event) if "backend_compile" in event else None
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_packing_compiles_nothing():
    rows = [jnp.ones(2)] * 32
    with compiles() as seen:
        for n in range(1, 33):
            fd.unpack(fd.pack([Box([1.0] * n), Box([])]))
            fd.pack([rows[:n], []])
            list(fd.batches([np.ones(n), np.ones(2)], 1))
            fd.Ragged.from_lengths(np.ones(n), [n - 1, 1])
        assert not seen
        jax.jit(lambda x: x + 1)(1.0)
        assert seen


def test_capacities_are_few_and_add_at_most_a_quarter():
    capacities = {n: len(fd.tree.leaves(fd.pack(np.ones(n)))[0]) for n in range(8, 1025, 7)}
    assert all(n <= capacity <= 1.25 * n for n, capacity in capacities.items())
    assert len(set(capacities.values())) <= 29


def test_new_strings_do_not_compile():
    traces = []
    f = fd.jit(lambda xs: traces.append(None) or seq.map(lambda b: b.x, xs))
    assert [fd.unpack(f(fd.pack([Box(s)]))) for s in ("ab", "cd")] == [["ab"], ["cd"]]
    assert len(traces) == 1


def test_from_lengths():
    values = Box({"a": np.arange(3.0), "b": jnp.arange(3)})
    inner = fd.Ragged.from_lengths(values, [1, 0, 2])
    assert fd.unpack(inner)[2] == [Box({"a": 1.0, "b": 1}), Box({"a": 2.0, "b": 2})]
    assert [len(xs) for xs in fd.Ragged.from_lengths(inner, jnp.array([2, 1]))] == [2, 1]
    loss = lambda x, n: seq.sum(seq.map(lambda xs: seq.sum(xs) ** 2, fd.Ragged.from_lengths(x, n)))
    for grad in (fd.grad(loss), fd.jit(fd.grad(loss))):
        assert grad(jnp.arange(1.0, 4.0), jnp.array([1, 0, 2])).tolist() == [2, 10, 10]
        for lengths in ([1, 1, 2], [4, -1, 0]):
            with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="add up"):
                grad(jnp.ones(3), jnp.array(lengths)).block_until_ready()


def test_pack_is_differentiable():
    loss = lambda xss: seq.sum(seq.map(lambda xs: seq.sum(xs) ** 2, fd.pack(xss)))
    assert fd.jit(fd.grad(loss))([[1.0, 2.0], [], [4.0]]) == [[6, 6], [], [8]]


def _cycle():
    box = Box([])
    box.x.append(box)
    return [box]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([Box(1.0), Box(2.0), Box("a")], r"items\[2\]\.x is 'a', but items\[0\]\.x is 1.0.*union"),
        ([Box([]), Box([[1], 2])], r"items\[1\]\.x\[1\] is 2, but items\[1\]\.x\[0\] is a list"),
        ([{"a": 1}, {"a": 1, "b": 2}], r"items\[1\] .* Only one has \['b'\]"),
        (
            [Box(np.ones((1, 2))), Box(np.ones((1, 3)))],
            r"items\[1\]\.x is float64\[1,3\].*first axis",
        ),
        ([Box(np.ones(2)), Box(1.0)], r"items\[1\]\.x is float64\[\]"),
        ([Box(Kind.LIN), Box(Level.LOW)], r"items\[1\]\.x is <Level.LOW"),
        ([Scene([], []), Scene([], [], unit="cm")], r"items\[1\]\.unit is 'cm'.*static"),
        ([Box(1), Box(2**40)], r"items\[1\]\.x holds .*1099511627776"),
        ([Box(1), Box(2**70)], r"items\[1\]\.x holds"),
        (_cycle(), r"items\[0\]\.x\[0\] refers back"),
        ([], "empty list"),
    ],
)
def test_bad_items(items, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fd.pack(items)
