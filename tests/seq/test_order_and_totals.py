"""Sorting, slicing, joining, products and running sums, against Python's own."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from tests.seq.reference import LOOPS, Kind, assert_close, molecules, ours


def packed(fn, items):
    return fd.unpack(fd.jit(lambda xss: seq.map(fn, xss))(fd.pack(items)))


def exact(s, xs):
    half = s.length(xs) // 2
    bounds = [(1, None), (None, -1), (-2, 9), (2, 1), (0, 2), (-3, -1), (half, None), (-half, -1)]
    lists = [s.slice(xs, *pair) for pair in bounds]
    lists += [s.sort(xs), s.reverse(xs), s.cumsum(xs), s.indices(xs), s.concat(xs, xs)]
    lists += [s.sort(xs, key=lambda x: x % 2, reverse=r) for r in (False, True)]
    lists += [s.sort(xs, key=lambda x: (x > 1, -x)), s.concat([7, half], xs), s.concat(xs, [])]
    lists += [s.segment(xs, s.map(lambda x: x % 3, xs), like=xs, reduce="prod")]
    return lists, [s.argmax(xs), s.argmin(xs), s.prod(xs)]


def plain(result):
    return [[int(x) for x in xs] for xs in result[0]], [int(x) for x in result[1]]


def test_lists_arrays_and_packed_lists_give_what_python_gives():
    items = [[3, 1, 2, 3, -4, 1], [], [5], [0, 2]]
    expected = [plain(exact(LOOPS, xs)) for xs in items]
    assert list(map(plain, packed(lambda xs: exact(ours(), xs), items))) == expected
    assert [plain(exact(ours(), xs)) for xs in items[:2]] == expected[:2]
    compiled = fd.jit(lambda xs: exact(ours(), xs))
    for xs in (np.array(items[0]), fd.pack(items[0])):
        assert plain(compiled(xs)) == expected[0]
    assert plain(compiled(np.zeros(0, int))) == expected[1]
    assert all(isinstance(f(jnp.ones(3)), jax.Array) for f in (seq.sort, seq.reverse, seq.cumsum))


def test_whole_structs_move_with_their_lists_enums_unions_and_strings():
    mols = molecules()
    renamed = [type(m)(**{**vars(m), "name": "a long name, over sixteen bytes"}) for m in mols]

    def moved(s, a, b):
        return s.slice(s.reverse(s.sort(s.concat(a, b), key=lambda m: s.length(m.atoms))), 1, -2)

    found = fd.jit(lambda a, b: moved(ours(), a, b))(fd.pack(mols), fd.pack(renamed))
    assert repr(fd.unpack(found)) == repr(fd.unpack(fd.pack(moved(LOOPS, mols, renamed))))
    nested = [[[1, 2], [], [3]], [], [[4]]]
    twice = lambda s: lambda xss: s.concat(s.reverse(xss), s.sort(xss, key=s.length))
    assert packed(twice(ours()), nested) == list(map(twice(LOOPS), nested))


STAGES = [
    lambda s, ys: s.sort(ys, key=lambda y: jnp.cos(3 * y), reverse=True),
    lambda s, ys: s.reverse(ys),
    lambda s, ys: s.cumsum(ys),
    lambda s, ys: s.slice(ys, s.argmin(ys), 3),
    lambda s, ys: s.concat(ys, s.filter(lambda y: y > 0.3, ys)),
    lambda s, ys: s.concat([s.prod(ys)], ys),
    lambda s, ys: s.segment(ys, s.map(lambda i: i // 2, s.indices(ys)), like=ys, reduce="prod"),
    lambda s, ys: s.map(lambda y: y * s.logsumexp(ys), ys),
    lambda s, ys: s.map(lambda y: s.prod(s.slice(s.cumsum(s.reverse(ys)), 1, None)) + y, ys),
    lambda s, ys: s.grad(lambda zs: 1.0 * s.prod(s.sort(s.cumsum(zs))))(ys),
]


def check_composition(stages):
    """Two levels deep and after a filter: value, both modes and the second derivative."""
    items = [[[0.9, -2.0, 0.0, 0.4], [], [0.7]], [], [[-3.0], [0.2, 1.3, 0.6]]]

    def inner(s, w, xs):
        ys = s.map(lambda x: jnp.sin(w * x), s.filter(lambda x: x > -1, xs))
        for stage in stages:
            ys = stage(s, ys)
        return s.sum(s.map(lambda y, i: jnp.sin(y + i), ys, s.indices(ys)))

    def loss(s, w, items):
        outer = lambda xss: s.prod(s.cumsum(s.map(lambda xs: inner(s, w, xs), xss)))
        return s.logsumexp(s.map(outer, items))

    def derivatives(s, w, items):
        return jax.jvp(jax.value_and_grad(lambda w: loss(s, w, items)), (w,), (1.0,))

    found = fd.jit(lambda w, items: derivatives(ours(), w, items))(0.8, fd.pack(items))
    assert_close(found, derivatives(LOOPS, 0.8, items))


@pytest.mark.parametrize("part", range(3))
def test_compositions_have_the_derivatives_of_loops(part):
    check_composition(random.Random(0).sample(STAGES, len(STAGES))[part::3])


def test_one_list_does_not_spoil_the_next():
    items = [[1e30, np.inf, np.nan, 2.0], [1.0, 2.0], [-np.inf, -np.inf], [0.0, 3.0, 0.0]]
    every = lambda xs: (seq.cumsum(xs), seq.argmax(xs), seq.logsumexp(xs), seq.sort(xs))
    found = packed(every, items)
    assert found[1][:2] == ([1.0, 3.0], 1)
    assert found[2][1:3] == (0, -np.inf)
    assert found[0][1] == 2 and np.isnan(found[0][3][-1])

    def short_product(xs):
        return fd.match(seq.length(xs) == 2, {True: lambda _: seq.prod(xs), False: lambda _: 0.0})

    gradient = fd.jit(fd.grad(lambda xss: seq.sum(seq.map(short_product, xss))))
    assert fd.unpack(gradient(fd.pack(items[:2]))) == [[0.0] * 4, [2.0, 1.0]]


def test_entries_and_leaves_go_apart_and_narrow_floats_add_up_wide():
    items = [[{"v": np.float32([1, 5])}, {"v": np.float32([2, 4])}], []]
    assert [x["v"].tolist() for x in packed(seq.argmax, items)] == [[1, 0], [-1, -1]]
    ones = [np.ones(n, jnp.bfloat16) for n in (600, 1)]
    assert packed(seq.cumsum, ones)[0][-1] == 600


def test_the_first_few_take_little_room():
    few = jax.eval_shape(lambda xs: seq.slice(xs, 0, 3), fd.pack(np.ones(1000)))
    assert max(x.size for x in jax.tree.leaves(few)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: seq.sort(fd.pack([Kind.LIN])), "seq.sort compares numbers.*fd.ordinal"),
        (lambda: seq.sort(np.ones((2, 2))), "seq.sort compares numbers"),
        (lambda: seq.slice([1], 0.5, None), "integer or None as `start`"),
        (lambda: seq.cumsum(fd.pack([[1], []])), r"seq.cumsum combines numbers, but xs\[i\]"),
        (lambda: seq.argmax(fd.pack([{"k": Kind.LIN}])), r"seq.argmax .* xs\[i\]\['k'\]"),
        (lambda: seq.concat(fd.pack([{"a": [1]}]), [{"a": 1}]), r"xs\[i\]\['a'\] is a list in"),
        (lambda: seq.concat([1], 2), "seq.concat takes a list"),
        (lambda: seq.reverse("ab"), "seq.reverse takes a list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(TypeError, match=message):
        call()
