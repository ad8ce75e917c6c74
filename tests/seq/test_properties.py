"""Random struct types, data and programs: loops, plain lists and packed batches agree."""

import dataclasses
import functools
import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import functad as fd
from tests.seq.reference import LOOPS, Kind, assert_close, check, ours

PARAMS = {"a": jnp.float32(0.7), "w": jnp.array([0.3, -0.8, 0.5])}


@dataclasses.dataclass
class Type:
    """An annotation, a way to draw a value, and a program `read(ops, params, context, value)`."""

    hint: object
    draw: object
    read: object


def scalar(rng):
    return rng.choice(
        [
            # A square root is NaN, or infinitely steep, at whatever padding might hold.
            Type(float, lambda: rng.uniform(0.5, 2), lambda s, p, c, x: jnp.sqrt(x * p["a"]) * c),
            Type(int, lambda: rng.randrange(1, 4), lambda s, p, c, n: p["a"] / n + c),
            Type(
                Kind, lambda: rng.choice(list(Kind)), lambda s, p, c, k: s.one_hot(k) @ p["w"] * c
            ),
            Type(
                tuple[float, str],
                lambda: (rng.uniform(0.5, 2), "xyz"[: rng.randrange(4)]),
                lambda s, p, c, t: jnp.linalg.norm(t[0] * p["w"]) + c,
            ),
        ]
    )


def record(rng, depth):
    a, b = any_type(rng, depth - 1), any_type(rng, depth - 1)
    options = rng.choice([{}, {"frozen": True}, {"slots": True}])
    cls = dataclasses.make_dataclass(
        f"R{rng.getrandbits(32)}", [("a", a.hint), ("b", b.hint)], **options
    )
    # The second field's program closes over the first's result.
    read = lambda s, p, c, x: b.read(s, p, jnp.cos(a.read(s, p, c, x.a)), x.b)
    return Type(cls, lambda: cls(a.draw(), b.draw()), read)


def union(rng, depth):
    cases = [
        record(rng, depth),
        record(rng, 1),
        Type(None, lambda: None, lambda s, p, c, _: c * p["a"]),
    ]
    cases = cases[: rng.choice([2, 3])]
    read = lambda s, p, c, x: s.match(
        x, {t.hint: functools.partial(t.read, s, p, c) for t in cases}
    )
    hint = functools.reduce(operator.or_, [t.hint for t in cases])
    return Type(hint, lambda: rng.choice(cases).draw(), read)


def _scatter(s, ys):
    ids = s.map(lambda y: jnp.where(y > 0.613, s.length(ys) - 1, 0), ys)
    return s.map(lambda got, y: got * y, s.segment(ys, ids, like=ys, reduce="mean"), ys)


STAGES = [
    lambda s, ys: ys,
    lambda s, ys: s.filter(lambda y: y > 0.213, ys),
    lambda s, ys: s.map(jnp.multiply, s.softmax(ys), ys),
    lambda s, ys: s.map(lambda y: y * s.take(ys, -1), ys),
    lambda s, ys: s.scan(lambda c, y: (jnp.sin(c + y), c * y), 0.5, ys)[1],
    lambda s, ys: s.flatten(s.map(lambda y: s.map(lambda z: jnp.sin(y + 2 * z), ys), ys)),
    _scatter,
]


def sequence(rng, depth):
    inner, stage = any_type(rng, depth - 1), rng.choice(STAGES)
    how, lengths = rng.choice(["sum", "mean", "max", "min"]), rng.choice([[0, 1, 2, 3]] * 5 + [[0]])

    def read(s, p, c, xs):
        ys = stage(s, s.map(lambda x: jnp.sin(inner.read(s, p, c, x)), xs))
        return getattr(s, how)(ys, initial=c * p["a"])

    return Type(list[inner.hint], lambda: [inner.draw() for _ in range(rng.choice(lengths))], read)


def any_type(rng, depth):
    return (
        scalar(rng) if depth <= 0 else rng.choice([record, union, sequence, sequence])(rng, depth)
    )


@settings(max_examples=14)
@given(st.integers(0, 2**32))
def test_random_types_and_programs(seed):
    rng = random.Random(seed)
    inner = sequence(rng, rng.choice([2, 3]))
    Item = dataclasses.make_dataclass("Item", [("q", float), ("value", inner.hint)])
    items = [Item(rng.uniform(0.5, 1), inner.draw()) for _ in range(rng.randint(1, 4))]
    model = lambda s, p, item: inner.read(s, p, item.q, item.value)
    check(model, PARAMS, items)

    loss = lambda s, items: s.sum(s.map(lambda item: model(s, PARAMS, item), items))
    floats = lambda tree: [x for x in fd.tree.leaves(tree) if np.asarray(x).dtype.kind == "f"]
    expected = jax.grad(lambda w: loss(LOOPS, fd.tree.unwrap(w)))(fd.tree.wrap(items))
    found = fd.jit(fd.grad(lambda items: loss(ours(), items)))(fd.pack(items))
    assert_close(floats(fd.unpack(found)), floats(expected))
