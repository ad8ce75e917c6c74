"""Random recursive types and random chains of list functions, against plain Python.

The reference uses no JAX: it computes in Python floats, and its derivatives are differences.
"""

import dataclasses
import functools
import itertools
import math
import operator
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from functad.seq import _columns, _pairs


def _scan(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, ys


def _match(value, cases):
    fits = lambda c: c is value or c is ... or (isinstance(c, type) and isinstance(value, c))
    return cases[next(filter(fits, cases))](value)


def _recursion(fn, node, like):
    return fn(node.with_children(lambda child: _recursion(fn, child, like)))


PYTHON = types.SimpleNamespace(
    sin=math.sin,
    sqrt=math.sqrt,
    map=lambda fn, *xss: [fn(*row) for row in zip(*xss, strict=True)],
    sum=sum,
    mean=lambda xs: sum(xs) / max(len(xs), 1),
    max=lambda xs, initial: max(xs, default=initial),
    prod=math.prod,
    argmax=lambda xs: xs.index(max(xs)) if xs else -1,
    softmax=lambda xs: [math.exp(x) / sum(map(math.exp, xs)) for x in xs],
    logsumexp=lambda xs: math.log(sum(map(math.exp, xs))),
    cumsum=lambda xs: list(itertools.accumulate(xs)),
    sort=sorted,
    reverse=lambda xs: xs[::-1],
    slice=lambda xs, start, stop: xs[start:stop],
    concat=operator.add,
    indices=lambda xs: list(range(len(xs))),
    length=len,
    take=operator.getitem,
    filter=lambda keep, xs: list(filter(keep, xs)),
    flatten=lambda xss: list(itertools.chain(*xss)),
    segment=lambda xs, ids, like: [
        sum(x for x, i in zip(xs, ids, strict=True) if i == k) for k in range(len(like))
    ],
    scan=_scan,
    match=_match,
    fold=_recursion,
)
OURS = types.SimpleNamespace(
    sin=jnp.sin, sqrt=jnp.sqrt, match=fd.match, **{name: getattr(seq, name) for name in seq.__all__}
)


def chain(rng, depth, length):
    """A program `(s, a, xs, ys) -> list`, where `a` is a number and `ys` another list."""
    stages = [stage(rng, depth) for _ in range(length)]
    return lambda s, a, xs, ys: functools.reduce(lambda xs, f: f(s, a, xs, ys), stages, xs)


def total(rng, depth, length):
    """A program `(s, a, xs, ys) -> number`."""
    first = chain(rng, depth, length)
    last = rng.choice(
        [
            lambda s, a, xs: s.sum(s.map(lambda x, i: x / (1 + i), xs, s.indices(xs))),
            lambda s, a, xs: s.mean(xs),
            lambda s, a, xs: s.max(xs, initial=a),
            lambda s, a, xs: s.prod(s.map(lambda x: 1 + s.sin(x) / 4, xs)),
            lambda s, a, xs: s.match(
                s.length(xs) > 0, {True: lambda _: s.logsumexp(xs), False: lambda _: a}
            ),
        ]
    )
    return lambda s, a, xs, ys: last(s, a, first(s, a, xs, ys))


def stage(rng, depth):
    if depth and rng.random() < 0.4:  # Each element reads whole lists: all pairs.
        inner = total(rng, depth - 1, rng.randint(1, 2))
        return rng.choice(
            [
                lambda s, a, xs, ys: s.map(lambda x: s.sin(x + inner(s, a * x, ys, xs)), xs),
                lambda s, a, xs, ys: s.map(lambda x: s.sin(x + inner(s, a + x, xs, ys)), xs),
                lambda s, a, xs, ys: s.flatten(s.map(lambda x: s.map(lambda y: x * y, ys), xs)),
            ]
        )
    start, stop = rng.choice([(1, None), (None, 2), (-2, None), (1, -1)])
    return rng.choice(
        [
            lambda s, a, xs, ys: s.map(lambda x: s.sin(a * x + 1), xs),
            # The square root would be NaN for an element that the filter let through by mistake.
            lambda s, a, xs, ys: s.map(s.sqrt, s.filter(lambda x: x > 0.213, xs)),
            lambda s, a, xs, ys: s.map(lambda w, x: w * x + a, s.softmax(xs), xs),
            lambda s, a, xs, ys: s.map(s.sin, s.cumsum(xs)),
            lambda s, a, xs, ys: s.sort(xs, key=lambda x: s.sin(7 * x), reverse=start == 1),
            lambda s, a, xs, ys: s.map(lambda x, y: x - a * y, xs, s.reverse(xs)),
            lambda s, a, xs, ys: s.slice(xs, start, stop),
            lambda s, a, xs, ys: s.concat(xs, ys),
            lambda s, a, xs, ys: s.map(lambda x: x * s.take(xs, s.argmax(xs)), xs),
            lambda s, a, xs, ys: s.scan(lambda c, x: (s.sin(c + x), c * x), a, xs)[1],
            lambda s, a, xs, ys: s.segment(xs, s.map(lambda i: i % 3, s.indices(xs)), like=ys),
        ]
    )


def numbers(rng):
    return [rng.uniform(-1, 1.5) for _ in range(rng.choice([0, 1, 2, 3, 6]))]


@dataclasses.dataclass
class Place:
    """A field that holds children: its annotation, a way to draw it, and a way to read it."""

    hint: object
    draw: object  # From a function that draws a child.
    each: object  # Applies a function to each child.
    read: object  # `(s, a, value) -> number`, once the children are numbers.
    can_end: bool = True


def place(rng, depth):
    alone = Place(lambda t: t, lambda new: new(), lambda f, x: f(x), lambda s, a, x: x, False)
    if not depth:
        return alone
    inner = place(rng, rng.randrange(depth))
    reduce = total(rng, 0, rng.randint(0, 1))

    def read_list(s, a, xs):
        ys = s.map(lambda x: inner.read(s, a, x), xs)
        return reduce(s, a, ys, ys)

    optional = Place(
        lambda t: inner.hint(t) | None,
        lambda new: inner.draw(new) if new.more() else None,
        lambda f, x: None if x is None else inner.each(f, x),
        lambda s, a, x: s.match(x, {None: lambda _: a, ...: lambda x: inner.read(s, a, x)}),
    )
    many = Place(
        lambda t: list[inner.hint(t)],
        lambda new: [inner.draw(new) for _ in range(3) if new.more()],
        lambda f, xs: [inner.each(f, x) for x in xs],
        read_list,
    )
    labelled = Place(
        lambda t: tuple[float, inner.hint(t)],
        lambda new: (rng.uniform(0.5, 2), inner.draw(new)),
        lambda f, pair: (pair[0], inner.each(f, pair[1])),
        lambda s, a, pair: s.sqrt(pair[0]) * inner.read(s, a, pair[1]),
        inner.can_end,
    )
    return rng.choice([many, many, labelled] + [optional] * (not inner.can_end))


def recursive_type(rng):
    """An annotation, a way to draw a tree, and the cases of a fold's function."""
    fields = [[place(rng, rng.randint(0, 2)) for _ in range(rng.randint(1, 2))] for _ in range(2)]
    fields = fields[: rng.randint(1, 2)]
    if not any(all(p.can_end for p in places) for places in fields):
        fields.append([])

    def node_class(places):
        def with_children(node, f):
            changed = {f"f{i}": p.each(f, getattr(node, f"f{i}")) for i, p in enumerate(places)}
            return dataclasses.replace(node, **changed)

        return dataclasses.make_dataclass(
            f"N{rng.getrandbits(32)}",
            [("x", float), ("tags", list[float]), *(f"f{i}" for i in range(len(places)))],
            namespace={"with_children": with_children},
            frozen=rng.random() < 0.5,
        )

    classes = {node_class(places): places for places in fields}
    union = functools.reduce(operator.or_, classes)
    for cls, places in classes.items():
        cls.__annotations__ |= {f"f{i}": p.hint(union) for i, p in enumerate(places)}

    def draw(depth):
        ends = [cls for cls, places in classes.items() if all(p.can_end for p in places)]
        cls = rng.choice(list(classes) if depth > 0 else ends)
        new = functools.partial(draw, depth - 1)
        new.more = lambda: depth > 0 and rng.random() < 0.6
        return cls(rng.uniform(0.5, 2), numbers(rng), *(p.draw(new) for p in classes[cls]))

    def case(s, a, places, node):
        below = [p.read(s, a, getattr(node, f"f{i}")) / (1 + i) for i, p in enumerate(places)]
        return s.sin(a * s.sqrt(node.x) + s.mean(node.tags) + sum(below))

    cases = lambda s, a: {c: functools.partial(case, s, a, places) for c, places in classes.items()}
    return union, draw, cases


def check(model, items):
    """Each item's value, and the sum's derivatives: in both modes, by item and at second order."""

    @fd.jit
    def found(a, items):
        each = lambda a: seq.map(lambda item: model(OURS, a, item), items)
        loss = lambda a: seq.sum(each(a))
        slopes = seq.map(lambda item: fd.grad(lambda a: model(OURS, a, item))(a), items)
        return each(a), slopes, jax.jvp(jax.value_and_grad(loss), (a,), (1.0,))

    step = 1e-5
    low, mid, high = (
        np.array([model(PYTHON, 0.7 + h, x) for x in items]) for h in (-step, 0, step)
    )
    slope, curve = (high - low) / (2 * step), (high - 2 * mid + low) / step**2
    values, slopes, ((_, reverse), (forward, second)) = found(0.7, fd.pack(items))
    close = functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-4)
    close(fd.unpack(values), mid)
    close(fd.unpack(slopes), slope)
    close([forward, reverse], slope.sum())
    close(second, curve.sum(), atol=5e-3)
    close(model(OURS, 0.7, items[0]), mid[0])


@pytest.fixture(autouse=True)
def flat_pairs_for_short_lists_too(monkeypatch):
    monkeypatch.setattr(_columns, "FEW_PAIRS", 0)
    monkeypatch.setattr(_pairs, "SAVING", 1)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_chains_of_list_functions(seed):
    rng = random.Random(seed)
    program = total(rng, 1, 3)
    Item = dataclasses.make_dataclass("Item", [("xs", list[float]), ("ys", list[float])])
    items = [Item(numbers(rng), numbers(rng)) for _ in range(6)]
    check(lambda s, a, item: program(s, a, item.xs, item.ys) + a, items)


@pytest.mark.parametrize("seed", [1, 2])
def test_random_recursive_types(seed):
    rng = random.Random(seed)
    union, draw, cases = recursive_type(rng)
    Item = dataclasses.make_dataclass("Item", [("scale", float), ("root", union)])
    items = [Item(rng.uniform(0.5, 1), draw(depth)) for depth in (1, 4, 0, 3)]
    assert jax.tree.structure(fd.pack(items)) == jax.tree.structure(fd.pack(list(fd.pack(items))))

    def model(s, a, item):
        return s.fold(lambda node: s.match(node, cases(s, a * item.scale)), item.root, like=0.0)

    check(model, items)
