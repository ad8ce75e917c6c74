import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from tests.sparse.checks import N, table, table_sized

TABLE = lambda p: p["e"]


def loss(p, ids):
    return jnp.sum(jnp.sin(p["e"][ids] * p["w"]))


def params(dtype="f4", width=3):
    return {"e": jnp.asarray(table(width), dtype), "w": jnp.linspace(0.5, 1, width, dtype=dtype)}


def by_size(p):
    return fd.tree.map(lambda x: "table" if len(x) == N else "dense", p)


CLIP, RAMP = optax.clip_by_global_norm(0.5), optax.linear_schedule(0.0, 0.1, 2)
ACCEPTED = {
    "sgd": optax.sgd(RAMP),
    "nesterov": optax.sgd(0.1, 0.9, nesterov=True),
    "clipped adamw": optax.chain(CLIP, optax.adamw(RAMP, weight_decay=0.3)),
    "clipped adagrad updates": optax.chain(optax.adagrad(1.0), CLIP),
    "block rms": optax.chain(optax.clip_by_block_rms(0.01), optax.centralize(), optax.sgd(1.0)),
    "radam": optax.radam(0.1),
    "adan": optax.adan(0.1),
    "novograd": optax.novograd(0.1),
    "if finite": optax.apply_if_finite(optax.lion(0.1), 3),
    "injected": optax.inject_hyperparams(optax.rmsprop)(0.1, momentum=0.5),
    "lamb for the rest": optax.partition(
        {"table": optax.adam(0.1), "dense": optax.lamb(1)}, by_size
    ),
    "frozen table": optax.partition({"table": optax.set_to_zero(), "dense": CLIP}, by_size),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_touched_rows_get_the_dense_update_and_others_stay(name):
    bare = ACCEPTED[name]
    step = fd.train_step(loss, bare, sparse=TABLE, donate=False)

    @jax.jit
    def both(p, state, ids):
        updates, new = bare.update(jax.grad(loss)(p, ids), state, p)
        hit = jnp.zeros((N, 1), bool).at[ids].set(True)
        lazy = lambda new, old: jnp.where(hit, new, old) if new.shape[:1] == (N,) else new
        want = jax.tree.map(lazy, (optax.apply_updates(p, updates), new), (p, state))
        return step(p, state, ids)[:2], want

    now = params(), fd.optimizer(bare).init(params())
    for ids in ([7, 1, 7], [0, 7, N - 1], [1, 1, N + 5]):
        now, want = both(*now, np.array(ids))
        for a, b in zip(jax.tree.leaves(now), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    made = table_sized(jax.make_jaxpr(step)(*now, np.array(ids)), now[0]["e"])
    assert {q.primitive.name for q in made} <= {
        "scatter",
        "scatter-add",
        "jit",
        "functad_update_rows",
    }


@pytest.mark.parametrize("levels", [4, N], ids=["most rows", "few rows"])
@pytest.mark.parametrize("name", ["sgd", "clipped adamw"])
def test_a_lookup_by_two_indices_touches_whole_rows(name, levels):
    def loss(t, at):
        return jnp.sum(jnp.sin(t[jnp.array([0, 3]), at])) + t[3, 1::2, 0].prod()

    bare, t = ACCEPTED[name], jnp.asarray(table(5, 2)[:levels])
    step = fd.train_step(loss, bare, sparse=True, donate=False)

    @jax.jit
    def both(t, state, at):
        updates, new = bare.update(jax.grad(loss)(t, at), state, t)
        hit = jnp.zeros((levels, 1, 1), bool).at[jnp.array([0, 3])].set(True)
        lazy = lambda new, old: jnp.where(hit, new, old) if new.ndim else new
        return step(t, state, at)[:2], jax.tree.map(lazy, (t + updates, new), (t, state))

    now = t, bare.init(t)
    for at in ([[1, 1], [1, 9]], [[-1, 3], [2, 3]]):
        now, want = both(*now, np.array(at))
        for a, b in zip(jax.tree.leaves(now), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


REFUSED = {
    "adafactor": (optax.adafactor(0.1), "reduces over all rows"),
    "factored": (optax.adafactor(0.1, min_dim_size_to_factor=2), "reduces over all rows"),
    "lamb": (optax.lamb(0.1), "reduces over all rows"),
    "sm3": (optax.sm3(0.1), "reduces over all rows"),
    "clipped momentum": (optax.chain(optax.adam(0.1), CLIP), "reduces over all rows"),
    "muon": (optax.contrib.muon(0.1), "whole table|all rows"),
    "noise": (optax.noisy_sgd(0.1, key=0), "table's size"),
    "flattened": (optax.flatten(optax.adam(0.1)), "mixes different rows"),
    "multisteps": (optax.MultiSteps(optax.sgd(0.1), 2), "Add the Rows"),
    "multisteps of adam": (optax.MultiSteps(optax.adam(0.1), 1000), "Add the Rows"),
    "apply_every": (optax.chain(optax.apply_every(4), optax.sgd(0.1)), "Add the Rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_optimisers_are_refused_before_anything_is_donated(name):
    (bare, cause), p = REFUSED[name], params()
    with pytest.raises(ValueError, match=rf"by rows to params\['e'\]: .*({cause})") as error:
        fd.train_step(loss, bare, sparse=TABLE)(p, fd.optimizer(bare).init(p), np.array([1, 2]))
    assert "` at  " not in str(error.value)  # An operation comes with its line.
    np.testing.assert_array_equal(p["e"], table(3))


def total(e, ids):
    return e[ids].sum()


@pytest.mark.parametrize("how", ["step", "no jit", "by hand"])
def test_lazy_adam_moves_only_the_rows_that_a_step_reads(how):
    tx, e = fd.optimizer(optax.adam(0.1)), jnp.ones((10, 2))

    def by_hand(e, state, ids):
        updates, state = tx.update(fd.grad(total, sparse=True)(e, ids), state)
        assert type(updates) is fd.Rows and not updates.values[updates.indices == 10].any()
        return fd.apply_updates(e, updates), state, None

    step = by_hand if how == "by hand" else fd.train_step(total, tx, sparse=True, jit=how == "step")
    e, state, _ = step(e, tx.init(e), np.array([7, 1, 7]))
    np.testing.assert_allclose(e[:, 0], [1, 0.9, 1, 1, 1, 1, 1, 0.9, 1, 1], atol=2e-6)
    e, state, _ = step(e, state, np.array([0, 0, 0]))
    np.testing.assert_allclose(e[:, 0], [0.92559, 0.9, 1, 1, 1, 1, 1, 0.9, 1, 1], atol=5e-6)


def test_clipping_uses_the_norm_of_the_summed_rows():
    tx, e = fd.optimizer(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))), jnp.ones((10, 2))
    e, *_ = fd.train_step(total, tx, sparse=True)(e, tx.init(e), np.array([7, 1, 7]))
    assert float(e[1, 0]) == pytest.approx(1 - 10**-0.5)


def test_without_indices_nothing_changes():
    tx, e = fd.optimizer(optax.chain(CLIP, optax.adamw(0.1))), jnp.ones((10, 2))
    e, state, _ = fd.train_step(total, tx, sparse=True)(e, tx.init(e), np.zeros(0, int))
    assert (e == 1).all() and not state[1][0].nu.any()


@pytest.mark.parametrize("jit", [True, False])
def test_only_tables_and_their_state_are_donated(jit):
    tx, p = fd.optimizer(optax.adam(0.1)), params()
    state = tx.init(p)
    fd.train_step(loss, tx, sparse=True, jit=jit)(p, state, np.array([1]))
    assert all(x["e"].is_deleted() for x in (p, state[0].mu, state[0].nu))
    assert not any(x.is_deleted() for x in (p["w"], state[0].mu["w"], state[0].count))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bare", [optax.sgd(0.1), ACCEPTED["clipped adamw"]], ids=["sgd", "adam"])
def test_a_table_past_32_bit_elements_is_updated_in_place(bare, dtype):
    tx, shape = fd.optimizer(bare), jax.ShapeDtypeStruct
    p = {"e": shape((40_000_000, 64), dtype), "w": shape((64,), dtype)}
    lowered = fd.train_step(loss, tx, sparse=True).lower(
        p, jax.eval_shape(tx.init, p), np.arange(9)
    )
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e6


@pytest.mark.parametrize(("bare", "want"), [(optax.sgd(2**-11), 0.5), (optax.adam(0.25), 0.75)])
def test_bfloat16_sums_many_repeats_without_losing_them(bare, want):
    tx, e = fd.optimizer(bare), jnp.ones((4, 2), jnp.bfloat16)
    e, *_ = fd.train_step(total, tx, sparse=True)(e, tx.init(e), np.array([2] * 1024 + [9]))
    assert e.dtype == jnp.bfloat16
    np.testing.assert_allclose(e[:, 0].astype("f4"), [1, 1, want, 1], atol=0.01)


def test_lazy_adam_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(table(3)), freeze=False, sparse=True)
    adam = torch.optim.SparseAdam(theirs.parameters(), lr=0.05, eps=1e-20)
    tx, e = fd.optimizer(optax.adam(0.05, eps=1e-20)), jnp.asarray(table(3))
    step = fd.train_step(lambda e, a, b: jnp.sum(jnp.sin(e[a] * e[b])), tx, sparse=True)
    state = tx.init(e)
    for a, b in np.random.default_rng(0).integers(0, N, (6, 2, 12)):
        e, state, _ = step(e, state, a, b)
        adam.zero_grad()
        torch.sin(theirs(torch.tensor(a)) * theirs(torch.tensor(b))).sum().backward()
        adam.step()
    np.testing.assert_allclose(e, theirs.weight.detach(), atol=2e-5)
