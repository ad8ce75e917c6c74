"""A map inside a map over the same item's lists runs flat, and gives what padding gives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from functad.core import equations
from tests.seq.reference import assert_close


@dataclasses.dataclass
class Item:
    xs: list[float]
    ys: list[float]


def items_of(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [Item(*(rng.uniform(0.5, 2, n).tolist() for n in pair)) for pair in lengths]


ITEMS = items_of([(40, 33), (0, 2), (3, 0), *[(2, 3), (1, 1)] * 30])


def widest(name, fun, *args):
    """The most entries to which the program applies this primitive."""
    eqns = equations(jax.make_jaxpr(fun)(*args).jaxpr)
    return max(eqn.outvars[0].aval.size for eqn in eqns if eqn.primitive.name == name)


def energy(a, item):
    return seq.sum(
        seq.map(lambda x: seq.sum(seq.map(lambda y: jnp.cbrt(a * x + y), item.ys)), item.xs)
    )


def attention(a, item):
    def attend(x):
        weights = seq.softmax(seq.map(lambda y: jnp.cbrt(a * x * y), item.ys))
        return seq.sum(seq.map(jnp.multiply, weights, item.ys))

    return seq.sum(seq.map(attend, item.xs))


def neighbours(a, item):
    xs = seq.filter(lambda x: x > 0.8, item.xs)

    def near(x):
        cubes = lambda _: seq.sum(
            seq.map(lambda y: jnp.cbrt(a * (y - x)), seq.filter(lambda y: y > x, xs))
        )
        return fd.match(x < 1.5, {True: cubes, False: lambda _: a})

    return seq.sum(seq.map(near, xs))


def forces(a, item):
    pull = fd.grad(lambda ys: energy(a, Item(item.xs, ys)))(item.ys)
    return seq.sum(seq.map(jnp.square, pull))


def neighbours_in_arrays(a, xs, ys):
    xs = xs[xs > 0.8]
    above = xs > xs[:, None]
    cubes = jnp.sum(jnp.cbrt(a * np.where(above, xs - xs[:, None], 1)) * above, 1)
    return jnp.sum(jnp.where(xs < 1.5, cubes, a))


IN_ARRAYS = {
    energy: lambda a, xs, ys: jnp.sum(jnp.cbrt(a * xs[:, None] + ys)),
    attention: lambda a, xs, ys: jnp.sum(jax.nn.softmax(jnp.cbrt(a * xs[:, None] * ys)) @ ys),
    neighbours: neighbours_in_arrays,
    forces: lambda a, xs, ys: jnp.sum(jnp.sum((a * xs[:, None] + ys) ** (-2 / 3) / 3, 0) ** 2),
}


@pytest.mark.parametrize("model", IN_ARRAYS)
def test_work_follows_the_number_of_pairs(model):
    packed = fd.pack(ITEMS)
    each = lambda a, items: seq.map(lambda item: model(a, item), items)
    pairs = sum(len(item.xs) ** 2 for item in ITEMS)
    assert widest("cbrt", each, 0.7, packed) <= 1.25 * pairs

    def reference(a, item):
        xs, ys = np.float32(item.xs), np.float32(item.ys)
        return IN_ARRAYS[model](a, xs, ys) if len(ys) or model is neighbours else 0.0 * a

    first = np.float32(np.arange(len(ITEMS)) < 5)
    loss = lambda a, items: seq.sum(seq.map(jnp.multiply, each(a, items), first))
    expected = jax.jit(jax.value_and_grad(lambda a: sum(reference(a, x) for x in ITEMS[:5])))(0.7)
    assert_close(fd.jit(fd.value_and_grad(loss))(0.7, packed), expected)


def test_each_element_has_its_own_gradient_for_the_outer_list():
    pull = fd.jit(lambda x, ys: seq.sum(seq.map(lambda y: x * y * y, ys)))

    def model(item):
        last = lambda x: seq.take(fd.grad(pull, 1)(x, item.ys), 0) + pull(x, item.ys)
        return seq.map(last, item.xs)

    items = [item for item in ITEMS if item.ys]
    found = fd.unpack(fd.jit(lambda items: seq.map(model, items))(fd.pack(items)))
    assert_close(
        found, [[x * (2 * i.ys[0] + np.sum(np.square(i.ys))) for x in i.xs] for i in items]
    )


def test_pairs_come_back_as_lists_of_lists():
    table = lambda item: seq.map(lambda x: seq.map(lambda y: x - y, item.ys), item.xs)
    found = fd.unpack(fd.jit(lambda items: seq.map(table, items))(fd.pack(ITEMS)))
    assert jax.tree.structure(found) == jax.tree.structure([table(item) for item in ITEMS])
    assert_close(np.array(jax.tree.leaves(found)), np.array(jax.tree.leaves([*map(table, ITEMS)])))


@pytest.mark.parametrize("options", [{"size": 32}, {"size": 32, "seed": 0}, {"elements": 300}])
def test_batches_have_room_for_their_pairs_in_three_shapes(options):
    lengths = np.random.default_rng(0).lognormal(1.5, 1, 600).astype(int)
    data = fd.batches([[1.0] * n for n in lengths], **options)
    batches = [batch for n in range(0, 200, 40) for batch in data.epoch(n)]
    assert len({jax.tree.structure(batch) for batch in batches}) <= 3
    count = lambda xs: seq.sum(seq.map(lambda x: seq.sum(seq.map(jnp.cbrt, xs)), xs))
    total = fd.jit(lambda batch: seq.sum(seq.map(count, batch)))
    assert sum(float(total(batch)) for batch in batches) == 5 * np.sum(lengths**2)


def test_like_names_a_list_with_too_many_pairs():
    like = fd.pack(ITEMS)
    assert jax.tree.structure(fd.pack(ITEMS[:3], like=like)) == jax.tree.structure(like)
    with pytest.raises(ValueError, match=r"squared lengths of items\[:\]\.xs .* at items\[1\]"):
        fd.pack(items_of([(40, 1), (40, 1)]), like=like)
