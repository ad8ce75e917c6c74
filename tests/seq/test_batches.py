import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import functad as fd
from functad import seq
from tests.seq import test_programs
from tests.seq.reference import assert_close, molecules, ours


def skewed(count):
    lengths = np.ceil(np.random.default_rng(0).lognormal(2.3, 1.1, (count, 2))).astype(int)
    return [(i, [1.0] * a, [[2.0] * (i % 3)] * b) for i, (a, b) in enumerate(lengths)]


ids = lambda batches: [[item[0] for item in batch] for batch in batches]
shape = lambda batch: (jax.tree.structure(batch), *(x.shape for x in jax.tree.leaves(batch)))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("count", "size"), [(500, 32), (40, 1), (5, 8), (0, 4)])
def test_every_item_comes_once_in_at_most_three_shapes(seed, count, size):
    items = skewed(count)
    batches, shapes = fd.batches(items, size, seed=seed), set()
    for _ in range(3):
        found = list(batches)
        assert len(found) == len(batches) == -(-count // size)
        assert all(len(batch) == size for batch in found[:-1])
        flat = [item for batch in found for item in batch]
        assert (flat if seed is None else sorted(flat)) == items
        shapes |= set(map(shape, found))
    assert len(shapes) <= 3


@pytest.mark.parametrize(("seed", "bound"), [(None, 1.35), (0, 1.2)])
def test_capacity_is_near_the_mean(seed, bound):
    items = [item[:2] for item in skewed(1024)]
    room = sum(len(fd.tree.leaves(batch)[1]) for batch in fd.batches(items, 32, seed=seed))
    assert room <= bound * sum(len(item[1]) for item in items)


def test_passes_differ_and_can_be_had_again():
    batches = fd.batches(skewed(50), 8, seed=3)
    first, second = ids(batches), ids(batches)
    assert first != second
    again = fd.batches(skewed(50), 8, seed=3)
    assert (ids(again.epoch(1)), ids(again.epoch(0)), ids(again)) == (second, first, first)


def test_bad_arguments():
    with pytest.raises(ValueError, match="batch size is 0"):
        fd.batches([1.0], 0)
    with pytest.raises(ValueError, match="NamedSharding"):
        fd.batches([1.0], 1, sharding=jax.devices()[0])


def on_mesh(axis_type=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, jax.P("data"))


def test_devices_get_whole_items_in_balanced_amounts():
    items = [(i, [float(i)] * (1 + i % 23)) for i in range(130)]
    batches = list(fd.batches(items, 64, seed=0, sharding=on_mesh()))
    assert sorted(item for batch in batches for item in batch) == items
    for shard in fd.tree.leaves(batches[0])[1].addressable_shards:
        values, counts = np.unique(shard.data[shard.data > 0], return_counts=True)
        assert counts.tolist() == (1 + values % 23).tolist()
        assert abs(counts.sum() / np.mean([len(xs) for _, xs in batches[0]]) - 16) < 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["take_and_segment", "match_union_with_lists", "all_pairs"])
def test_only_parameter_gradients_cross_devices(axis_type, name):
    model, sharding = getattr(test_programs, name), on_mesh(axis_type)
    loss = lambda p, ms: seq.mean(seq.map(lambda m: model(ours(), p, m), ms))
    step, params = fd.jit(fd.value_and_grad(loss)), test_programs.PARAMS
    placed = jax.device_put(params, NamedSharding(sharding.mesh, jax.P()))
    for batch in fd.batches(molecules([(3, 2), (0, 0), (2, 3)] * 3), 7, sharding=sharding):
        assert_close(step(placed, batch), step(params, fd.pack(fd.unpack(batch))))
    text = step.lower(placed, batch).compile().as_text()
    crossing = re.findall(r"= (.*?) (all-\w+|collective-permute|reduce-scatter)\(", text)
    assert {kind for _, kind in crossing} == {"all-reduce"}
    shapes = {s for found, _ in crossing for s in re.findall(r"\[([\d,]*)\]", found)}
    assert shapes <= {"", "1", "2", "3,2"}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_every_function_takes_a_sharded_batch(axis_type):
    def everything(xss):
        sums = seq.map(seq.sum, xss)
        noise = seq.map(
            lambda x, k: x + jax.random.normal(k), sums, seq.split_key(jax.random.key(0), xss)
        )
        lists = (
            noise,
            seq.softmax(sums),
            seq.flatten(seq.filter(lambda xs: seq.length(xs) > 1, xss)),
        )
        lists += (
            seq.scan(lambda c, x: (c + x, c), 0, sums)[1],
            seq.map(jnp.add, sums, np.arange(5.0)),
        )
        return lists, (seq.length(xss), seq.max(sums), seq.take(sums, -1))

    items = [[1.0, 2.0], [], [3.0], [0.5, 0.25, 1.0], [4.0]]
    (batch,) = fd.batches(items, 8, sharding=on_mesh(axis_type))
    found, expected = fd.jit(everything)(batch), everything(fd.unpack(batch))
    assert_close(([list(xs) for xs in found[0]], found[1]), expected)
    assert seq.stack(found[0][1]).shape == (5,)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sparse", [False, True])
def test_training_on_sharded_batches_equals_one_device(axis_type, sparse):
    embed = lambda table, bag: seq.sum(seq.map(lambda word: table[word], bag))
    loss = lambda table, bags: seq.mean(seq.map(lambda bag: jnp.sum(embed(table, bag) ** 2), bags))
    tx, bags, results = fd.optimizer(optax.adam(0.1)), [[5, 9, 5], [], [2], [7, 3], [9], [4]], []
    step, split = fd.train_step(loss, tx, sparse=sparse), on_mesh(axis_type)
    for sharding in (None, split):
        table = jnp.arange(24.0).reshape(12, 2)
        state = tx.init(table)
        with jax.set_mesh(split.mesh) if sharding and sparse else contextlib.nullcontext():
            for batch in fd.batches(bags, 5, sharding=sharding):
                table, state, _ = step(table, state, batch)
        results.append(table)
    assert_close(*results)
    if not sparse:
        assert_close(fd.grad(loss)(table, batch), fd.grad(loss)(np.array(table), bags[5:]))
