"""`accumulate=k` gives the update of the whole batch, with the memory of one part."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from functad import seq

RNG = np.random.default_rng(0)
ADAM = fd.optimizer(optax.adam(0.1))
SGD = fd.optimizer(optax.sgd(0.1, momentum=0.9))
X = RNG.normal(size=(12, 3)).astype("float32")
IDS = RNG.integers(0, 9, 12)


def params():
    return {"table": jnp.sin(jnp.arange(600.0)).reshape(200, 3), "w": jnp.ones(3), "n": 2}


def of_arrays(p, x, *, ids, scale):
    errors = (p["table"][ids] * x) @ p["w"] - scale
    return jnp.mean(errors ** p["n"]), errors


def of_lists(p, items, y):
    def predict(item):
        rows = seq.map(lambda i: p["table"][i] @ p["w"], item["ids"])
        return jnp.tanh(seq.sum(rows)) + seq.sum(seq.map(seq.sum, item["nested"]))

    errors = seq.map(lambda item: (predict(item) - item["y"]) ** 2, items)
    return seq.mean(errors) + jnp.mean(y) * p["w"][0]


def items(lengths):
    return [
        {"ids": RNG.integers(0, 200, n).tolist(), "nested": [[0.1] * n, [0.2]], "y": float(n % 3)}
        for n in lengths
    ]


def assert_close(found, expected):
    found, expected = fd.tree.to_dict(found), fd.tree.to_dict(expected)
    assert found.keys() == expected.keys()
    for key in found:
        np.testing.assert_allclose(found[key], expected[key], rtol=2e-4, atol=2e-6, err_msg=key)


def two_steps(loss, tx, batch, keywords, **options):
    step, p = fd.train_step(loss, tx, **options), params()
    state = tx.init(p)
    for _ in range(2):
        p, state, value = step(p, state, *batch, **keywords)
    return p, state, value


@pytest.mark.parametrize(
    "tx, options",
    [(SGD, {}), (SGD, {"sparse": lambda p: p["table"]}), (fd.optimizer(optax.lbfgs()), {})],
    ids=["dense", "rows", "line search"],
)
def test_arrays_give_the_update_of_the_whole_batch(tx, options):
    arguments = of_arrays, tx, (X,), {"ids": IDS, "scale": 0.5}
    *found, (value, errors) = two_steps(*arguments, has_aux=True, accumulate=3, **options)
    *expected, whole = two_steps(*arguments, has_aux=True, **options)
    assert errors.shape == (3, 4)
    assert_close((found, (value, errors.ravel())), (expected, whole))


def test_a_packed_batch_gives_the_update_of_the_whole_batch():
    batch = fd.pack(items([0, 0, 1, 2, 30, 9])), X[:6, 0]
    arguments = of_lists, SGD, batch, {}
    sparse = lambda p: p["table"]
    assert_close(
        two_steps(*arguments, sparse=sparse, accumulate=3), two_steps(*arguments, sparse=sparse)
    )


def test_nnx_state_passes_from_part_to_part_and_keys_are_split():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.

    def loss(model, x, rngs, key):
        noise = jax.random.normal(key)
        return jnp.mean(model(x + rngs.normal(x.shape)) ** 3), noise

    model, rngs, key = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Rngs(1), jax.random.key(2)
    step = fd.train_step(loss, SGD, has_aux=True, accumulate=2)
    new, _, (value, noise) = step(model, SGD.init(model), X, rngs, key)
    assert not model.mean[...].any() and noise[0] != noise[1]
    own = nnx.Rngs(1)
    values = [nnx.jit(loss)(model, x, own, key)[0] for x in np.split(X, 2)]
    assert_close((new.mean[...], value, rngs), (model.mean[...], np.mean(values), own))


def test_narrow_gradients_are_summed_in_float32():
    tx, w = fd.optimizer(optax.sgd(1.0)), jnp.zeros((), jnp.bfloat16)
    step = fd.train_step(lambda w, x: jnp.sum(w * x), tx, accumulate=512)
    new, _, _ = step(w, tx.init(w), np.ones(512, jnp.bfloat16))
    assert (new, new.dtype) == (-1, jnp.bfloat16)


@pytest.mark.cpu
@pytest.mark.parametrize("packed", [False, True])
def test_it_needs_the_memory_of_one_part_and_copies_no_table(packed):
    def hidden(p, i):
        return jnp.sum(jnp.tanh(jnp.tanh(p["table"][i] @ p["a"]) @ p["b"]))

    def loss(p, bags):
        return seq.mean(seq.map(lambda bag: seq.sum(seq.map(lambda i: hidden(p, i), bag)), bags))

    p = {"table": jnp.ones((2**20, 2)), "a": jnp.ones((2, 128)), "b": jnp.ones((128, 128))}
    ids = np.arange(4096).reshape(64, 64)
    bags = fd.Ragged.from_lengths(ids.ravel(), [64] * 64) if packed else ids

    def temporary_bytes(count):
        step = fd.train_step(loss, SGD, sparse=lambda p: p["table"], accumulate=count)
        return step.lower(p, SGD.init(p), bags).compile().memory_analysis().temp_size_in_bytes

    in_parts = temporary_bytes(8)
    assert in_parts < temporary_bytes(1) / 4 and in_parts < p["table"].nbytes / 2


def test_a_batch_that_cannot_be_cut_is_refused_before_anything_is_donated():
    p = params()
    state = ADAM.init(p)
    step = fd.train_step(of_lists, ADAM, donate=True, accumulate=4)
    for batch, message in [
        ((fd.pack(items([1] * 6)), X[:6]), "cannot cut items, of length 6, into equal parts"),
        ((X[:6], X[:6]), "cannot cut items, of length 6"),
        ((X, X[:8]), "y is no array of the length of items, which is 12"),
        ((1.0, 2.0), "holds no array"),
    ]:
        with pytest.raises(ValueError, match=message):
            step(p, state, *batch)
    assert not p["table"].is_deleted()
    for options in ({"accumulate": 0}, {"accumulate": 2.0}, {"accumulate": 2, "jit": False}):
        with pytest.raises(ValueError, match="accumulate"):
            fd.train_step(of_lists, ADAM, **options)


def test_an_equinox_state_is_refused_even_if_its_arrays_could_be_cut():
    class Counter(eqx.Module):
        index: eqx.nn.StateIndex

    counter, held = eqx.nn.make_with_state(Counter)(eqx.nn.StateIndex(jnp.zeros(12)))

    def loss(w, x, held):
        return w * x.sum(), held.set(counter.index, held.get(counter.index) + 1)

    w = jnp.ones(())
    with pytest.raises(ValueError, match="Equinox State"):
        fd.train_step(loss, SGD, has_aux=True, accumulate=2)(w, SGD.init(w), X, held)
