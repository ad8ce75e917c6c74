"""No step by rows costs as much as its table, by the compiler's own count of temporary bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import functad as fd

ROWS, WIDTH, BATCH = 1_000_000, 8, 16
OPTIMISED = {"xla_backend_optimization_level": 3}

TERMS = [
    lambda a, b, w, i: a[i].sum(),
    lambda a, b, w, i: (a[i] * b[i]).sum(),
    lambda a, b, w, i: a[3, 1] * b[i[0]].sum(),
    lambda a, b, w, i: (a[i, 2:5].astype("f4") ** 2).mean(),
    lambda a, b, w, i: jnp.sum((a[i] + w) ** 2),
    lambda a, b, w, i: jnp.tanh(a[i] @ w[0]).sum(),
    lambda a, b, w, i: a[jnp.argmax(b[i], axis=1)].sum(),
    lambda a, b, w, i: lax.map(jax.checkpoint(lambda k: jnp.sin(a[k]) @ b[k + 1]), i).sum(),
    lambda a, b, w, i: lax.cond(i[0] > 0, lambda: a[i].sum(), lambda: b[i].prod()),
]
METRICS = [
    lambda a, b, w, i: (),
    lambda a, b, w, i: a[i],
    lambda a, b, w, i: (a[i + 1].max(), b[0]),
    lambda a, b, w, i: jnp.abs(lax.stop_gradient(a)[:64]).max() + a[i].sum(),
    lambda a, b, w, i: a[i[0]] + a.sum(0)[0] * 0 if a.dtype == "f4" else a[i].sum(),
]
OPTIMISERS = [
    optax.sgd(0.1),
    optax.sgd(0.1, momentum=0.9),
    optax.adagrad(0.1, eps=1e-3),
    optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-3)),
    optax.chain(optax.add_decayed_weights(0.1), optax.rmsprop(0.1, eps=1e-3)),
    optax.partition({0: optax.set_to_zero(), 1: optax.lion(0.1)}, (0, 1, 1, 1)),
]
DTYPES = ["float32", "bfloat16", "float16"]


def random_loss(rng):
    def pick(options):
        fun = options[rng.integers(len(options))]
        a, b = rng.choice(3, 2)
        return lambda p, i: fun(p[a], p[b], p[3], i)

    terms = [pick(TERMS) for _ in range(rng.integers(1, 4))]
    metric = pick(METRICS)
    return lambda p, i: (sum(term(p, i).astype("f4") for term in terms), metric(p, i))


def tables(p):
    return p[:3]


def by_hand(loss, tx):
    def step(p, state, i):
        value, grads = fd.value_and_grad(loss, has_aux=True, sparse=tables)(p, i)
        updates, state = tx.update(grads, state, p)
        return fd.apply_updates(p, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


def memory(step, tx, params, *batch):
    lowered = step.lower(params, jax.eval_shape(tx.init, params), *batch)
    return lowered.compile(OPTIMISED).memory_analysis()


@pytest.mark.filterwarnings("ignore:This optimiser keeps state in float16")
@pytest.mark.parametrize("seed", [10, 17, 39, 60])
def test_a_random_step_copies_no_table(seed):
    rng = np.random.default_rng(seed)
    dtype = DTYPES[seed % 3]
    shapes = [(ROWS, WIDTH)] * 3 + [(BATCH, WIDTH)]
    params = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    loss, tx = random_loss(rng), fd.optimizer(OPTIMISERS[rng.integers(len(OPTIMISERS))])
    step = fd.train_step(loss, tx, has_aux=True, sparse=tables) if seed % 4 else by_hand(loss, tx)
    used = memory(step, tx, params, np.arange(BATCH))
    assert used.temp_size_in_bytes < ROWS * WIDTH / 4
    assert used.output_size_in_bytes - used.alias_size_in_bytes < ROWS


def test_the_count_sees_a_dense_gradient():
    tx, e = fd.optimizer(optax.adam(0.1)), jax.ShapeDtypeStruct((ROWS, WIDTH), "f4")
    step = fd.train_step(lambda e, i: jnp.sin(e[i]).sum(), tx, donate=True)
    assert memory(step, tx, e, np.arange(BATCH)).temp_size_in_bytes >= ROWS * WIDTH * 4


def hash_grid(t, at):
    return jnp.sum(t[jnp.arange(len(t)), at] ** 2)


@pytest.mark.parametrize("bare", [optax.sgd(0.1), optax.adam(0.1)], ids=["sgd", "adam"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hash_grid_costs_its_entries_or_no_more_than_dense(bare, dtype):
    tx, grid = fd.optimizer(bare), jax.ShapeDtypeStruct((16, 2**19, 2), dtype)
    at = np.zeros((1024, 16), "i4")
    sparse = memory(fd.train_step(hash_grid, tx, sparse=True), tx, grid, at)
    dense = memory(fd.train_step(hash_grid, tx, donate=True), tx, grid, at)
    entries = 16 * at.nbytes
    by_entry = dtype == "float32" and not jax.tree.leaves(jax.eval_shape(tx.init, grid))
    copies = 0 if by_entry else 1 if jax.default_backend() == "cpu" else 2
    assert sparse.temp_size_in_bytes <= entries + copies * dense.temp_size_in_bytes


def test_a_bfloat16_table_is_written_in_one_go():
    tx, e = fd.optimizer(optax.sgd(0.1)), jax.ShapeDtypeStruct((ROWS, WIDTH), "bfloat16")
    step = fd.train_step(lambda e, i: e[i].sum(), tx, sparse=True)
    text = step.lower(e, tx.init(jnp.zeros(1)), np.arange(BATCH)).compile(OPTIMISED).as_text()
    passes = [line for line in text.splitlines() if f"[{ROWS},{WIDTH}]{{1,0}} " in line]
    assert passes and not any("dynamic-update-slice(" in line for line in passes)


def test_waiting_for_the_loss_does_not_compute_it():
    gradient = fd.grad(lambda e, i: jnp.log1p(e[i]).sum(), sparse=True)
    assert "log_plus_one" not in jax.jit(gradient).lower(jnp.ones((9, 2)), np.arange(2)).as_text()
