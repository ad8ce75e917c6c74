"""Ordinary Python and NumPy values work wherever traced ones do."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from tests.seq.reference import Kind

X = np.float32([4.0, -1.0, 9.0])
# For the two cases of a match.
PAIRS = [
    (1.5, 0.0),
    (2, 7),
    (True, False),
    (1, 0.5),
    (np.float64(2), np.int8(3)),
    (np.bool_(False), True),
    (np.array([1.0, 2.0]), 0),
    (Kind.LOG, Kind.ROOT),
    ((1, None, "a"), (2.5, None, "a")),
    ({"a": 1, "b": [2.0]}, {"b": [3], "a": False}),
    (None, None),
]


def number(value):
    """All the numbers in a value, added up."""
    if value is None or isinstance(value, str):
        return 0.0
    if isinstance(value, dict | tuple | list):
        return sum(map(number, value.values() if isinstance(value, dict) else value))
    is_enum = isinstance(value, Kind) or (
        not isinstance(value, int | float) and not hasattr(value, "dtype")
    )
    return fd.ordinal(value) if is_enum else jnp.sum(value)


def root(x):
    return fd.match(x > 0, {True: lambda _: jnp.sqrt(x), False: lambda _: 0.0})


def every_value(x):
    chosen = [fd.match(x > 0, {True: lambda _, a=a: a, False: lambda _, b=b: b}) for a, b in PAIRS]
    return root(x) + x * sum((i + 1) * number(value) for i, value in enumerate(chosen))


def stencil(backend):
    return lambda f, xs: fd.stencil(lambda _, w: f(w[0]), radius=(0,), backend=backend)(None, xs)


WAYS = {
    "jit": lambda f, xs: jnp.stack(list(map(fd.jit(f), xs))),
    "vmap": lambda f, xs: fd.vmap(f)(xs),
    "loop": lambda f, xs: fd.loop(lambda i, ys: ys.at[i].set(f(xs[i])), xs, 3),
    "stencil on XLA": stencil("xla"),
    "native stencil": stencil("native"),
    "stencil on Pallas": stencil("pallas"),
    "seq.map": lambda f, xs: seq.map(f, xs),
    "seq.scan": lambda f, xs: seq.scan(lambda c, x: (c, f(x)), None, xs)[1],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_case_may_return_any_ordinary_value(way):
    taken, untaken = (sum((i + 1) * number(p[k]) for i, p in enumerate(PAIRS)) for k in (0, 1))

    def run(xs):
        values, pullback = jax.vjp(lambda xs: WAYS[way](every_value, xs), xs)
        return values, pullback(jnp.ones(3))[0]

    values, gradient = jax.jit(run)(X)
    np.testing.assert_allclose(values, [2 + 4 * taken, -untaken, 3 + 9 * taken], rtol=1e-6)
    np.testing.assert_allclose(gradient, [1 / 4 + taken, untaken, 1 / 6 + taken], rtol=1e-6)


def test_the_root_of_the_manual_without_jit():
    assert fd.vmap(fd.grad(root))(X).tolist() == pytest.approx([0.25, 0, 1 / 6])
    assert (root(-1.0), fd.grad(root)(4.0), fd.jit(root)(-1.0)) == (0, 0.25, 0)


def constants(xs):
    """Every function, with Python values as elements and as results."""
    n = seq.length(xs)
    return (
        [number(seq.sum(seq.map(lambda _, v=v: v, xs))) for v in (0.5, 2, True, (1, np.int8(2)))],
        seq.sum(seq.map(fd.ordinal, seq.map(lambda _: Kind.LOG, xs))),
        [seq.length(seq.filter(lambda _, v=v: v, xs)) for v in (True, 0, None, np.bool_(True))],
        [number(seq.scan(lambda *_, v=v: (v, v), v, xs)[0]) for v in (0.5, 2, True, Kind.LOG)],
        seq.sum(seq.scan(lambda *_: (None, 2), None, xs)[1]),
        [number(seq.take(v, n % 2)) for v in ([1, 2.5], [Kind.LIN, Kind.LOG], [(1, 2), (3, 4)])],
        [seq.max(xs, initial=v) for v in (0, True, np.float64(2))],
        seq.segment([1, 2.0], [0, n % 2], like=[None, None], initial=7),
        seq.sum(seq.flatten(seq.map(lambda _: [1, 2.0], xs))),
    )


def test_every_function_takes_python_values():
    items = [[1.0, 2.0, 3.0], [], [4.0, 5.0]]
    packed = fd.pack(items)
    inside, whole = fd.jit(lambda xss, xs: (seq.map(constants, xss), constants(xs)))(
        packed, fd.pack(items[0])
    )
    for found, xs in zip([*fd.unpack(inside), whole], [*items, items[0]], strict=True):
        np.testing.assert_allclose(
            *(np.float32(jax.tree.leaves(x)) for x in (found, constants(xs)))
        )


PACKERS = [fd.pack, lambda xs: fd.batches(xs, 2)]


def not_lists():
    frame = pytest.importorskip("pandas").DataFrame({0: [1.0, 2.0, 3.0], 1: [4.0, 5.0, 6.0]})
    mappings = [{0: 1.0}, types.MappingProxyType({0: 1.0}), collections.UserDict({0: 1.0})]
    return [frame, *mappings, "ab", b"ab", bytearray(b"ab"), collections.UserString("ab")]


@pytest.mark.parametrize(
    "use",
    [
        *PACKERS,
        lambda xs: seq.map(abs, xs),
        lambda xs: seq.scan(lambda c, x: (c, x), 0, xs),
        lambda xs: seq.flatten([xs]),
        lambda xs: seq.segment([1.0], [0], like=xs),
        seq.sum,
        seq.length,
        seq.stack,
    ],
)
def test_a_thing_whose_iteration_is_not_its_items_is_refused(use):
    for thing in not_lists()[use in PACKERS :]:  # These read a data frame by its columns.
        with pytest.raises(TypeError, match=f"is a {type(thing).__name__}, .*not its items"):
            use(thing)


def test_other_iterables_of_items_are_packed():
    series = pytest.importorskip("pandas").Series([1.0, 2.0], index=["a", "b"])
    for items in (
        series,
        {"a": 1.0, "b": 2.0}.values(),
        iter([1.0, 2.0]),
        collections.deque([1, 2]),
    ):
        assert [fd.unpack(batch) for batch in fd.batches(items, 2)] == [[1.0, 2.0]]
