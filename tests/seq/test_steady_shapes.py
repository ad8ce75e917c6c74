"""`fd.pack(like=)`, `fd.batches(elements=)`, and the cost of one long item."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import functad as fd
from functad import seq
from tests.seq.reference import Circle, Kind, Path, molecules
from tests.seq.test_batches import on_mesh, skewed


def shape(batch):
    return jax.tree.structure(batch), *map(jax.typeof, jax.tree.leaves(batch))


@dataclasses.dataclass
class Add:
    parts: "list[Add | Leaf]"


@dataclasses.dataclass
class Leaf:
    x: float


LIKE = [
    (molecules() * 3, [molecules()[i : i + 1] for i in range(4)] + [molecules()[::-1], []]),
    ([1.5, None], [[None], [2]]),
    ([Circle(1.0), Path([1.0]), None], [[Path([])], [None, Circle(2.0)]]),
    ([{"a": [1.0], "b": "x" * 20}], [[{"b": "y", "a": []}]]),
    ([(1, 2), (3,)], [[(4, 5), (6, 7)], [()]]),
    ([np.ones((2, 3)), np.ones((1, 3))], [[np.ones((2, 3))] * 2, [np.array([])]]),
    ([Kind.LIN, None], [[Kind.LOG]]),
    ([Add([Leaf(1.0), Add([])])] * 2, [[Add([Leaf(2.0)])], [Add([])]]),
]


@pytest.mark.parametrize(("first", "later"), LIKE)
def test_later_items_get_the_shapes_of_the_first(first, later):
    for like in (fd.pack(first), next(iter(fd.batches(first * 2, 24)))):
        for items in later:
            batch = fd.pack(items, like=like)
            assert shape(batch) == shape(like)
            found, expected = fd.unpack(batch), fd.unpack(fd.pack(items + first))[: len(items)]
            np.testing.assert_equal(*map(plain, (found, expected)))


def plain(items):
    return [dataclasses.asdict(x) if dataclasses.is_dataclass(x) else x for x in items]


def test_fresh_batches_compile_once():
    traces = []
    total = fd.jit(
        lambda items: traces.append(1) or seq.sum(seq.map(lambda x: seq.sum(x[1]), items))
    )
    items = skewed(200)
    like = fd.pack(items)
    for start in range(0, 200, 4):
        part = items[start : start + 20]
        assert total(fd.pack(part, like=like)) == sum(len(item[1]) for item in part)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("items", "first", "message"),
    [
        ([1] * 9, [1], "there are 9 items, and `like` has room for 8"),
        ([{"a": [1] * 5}] * 3, [{"a": [1]}], r"\[:\]\['a'\] has 15 .* 8, .* at items\[1\]"),
        ([[], [[1], [1] * 9]], [[[1]] * 20], r"items\[1\]\[:\] has 9 elements, .* allows 8"),
        (["x" * 17], ["x"], "string of over 16 bytes"),
        ([Circle(1.5)], [Circle(np.ones(2))], r"items\[:\].r is float32\[\], .* float32\[2\]"),
        ([1.5], [1], r"float32\[\], but in `like` it is int32"),
        ([2**24 + 1], [1.0], r"int32\[\], but in `like` it is float32"),
        ([Path([])], [Circle(1.0), None], r"is Path, but in `like` it is None \| Circle"),
        ([{"a": 1}], [{"b": 1}], r"dict with \['a'\], but .* dict with \['b'\]"),
        ([[1]], [[]], "always empty"),
        ([None], [1.0], "is None, but"),
    ],
)
def test_items_that_do_not_fit_are_named(items, first, message):
    with pytest.raises(ValueError, match=message):
        fd.pack(items, like=fd.pack(first))


def test_like_must_be_a_batch():
    with pytest.raises(TypeError, match="`like` is a list"):
        fd.pack([1.0], like=[1.0])


def fullest(items):
    return max(
        map(sum, zip(*[(len(a), len(b), sum(map(len, b))) for _, a, b in items], strict=True))
    )


@pytest.mark.parametrize("seed", [None, 0])
def test_a_batch_takes_as_many_items_as_fit(seed):
    items = skewed(300)
    batches, shapes = fd.batches(items, elements=701, seed=seed), set()
    for _ in range(3):
        count = len(batches)
        found = list(batches)
        shapes |= set(map(shape, found))
        found = list(map(fd.unpack, found))
        assert len(found) == count
        flat = list(itertools.chain(*found))
        assert (flat if seed is None else sorted(flat)) == items
        assert all(fullest(batch) <= 701 for batch in found)
        assert all(fullest(a + b[:1]) > 701 for a, b in itertools.pairwise(found))
    assert len(shapes) <= 3
    assert max(x.shape[0] for each in shapes for x in each[1:]) <= 701 + 1  # Offsets have one more.


def test_elements_count_over_all_devices():
    items = skewed(60)
    found = list(map(fd.unpack, fd.batches(items, elements=500, seed=0, sharding=on_mesh())))
    assert sorted(itertools.chain(*found)) == items and max(map(fullest, found)) <= 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"elements": 2}, r"items\[1\].steps has 3 elements, which is more than elements=2"),
        ({"elements": 0}, "`elements` is 0"),
        ({}, "`size` or `elements`"),
        ({"size": 1, "elements": 9}, "`size` or `elements`"),
    ],
)
def test_bad_limits(options, message):
    with pytest.raises(ValueError, match=message):
        fd.batches([None, Path([1.0] * 3)], **options)
    with pytest.raises(ValueError, match="no lists"):
        fd.batches([1.0], elements=3)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("limit", [{"size": 32}, {"size": 200}, {"elements": 400}])
def test_one_long_item_costs_only_its_own_batch(seed, limit):
    items = [[1.0] * (1 + i * 7 % 16) for i in range(1000)]
    items[500] = [1.0] * 320
    scan = lambda xss: seq.map(lambda xs: seq.scan(lambda c, x: (c + x, None), 0.0, xs)[0], xss)
    steps = {}
    for batch in fd.batches(items, seed=seed, **limit):
        if shape(batch) not in steps:
            eqns = jax.make_jaxpr(scan)(batch).eqns
            (steps[shape(batch)],) = [e.params["length"] for e in eqns if "length" in e.params]
        assert steps[shape(batch)] <= (320 if items[500] in fd.unpack(batch) else 16)
