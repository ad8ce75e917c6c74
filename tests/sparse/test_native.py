"""Row updates as machine code: they agree with NumPy and with XLA, and stay in their buffers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from functad.codegen import Unsupported, native

pytestmark = pytest.mark.cpu

WILD = [-1, -(2**31), 2**31 - 1]


def wild_ids(count, size):
    """Row numbers with many repeats, both ends of the table, and some outside it."""
    rng = np.random.default_rng(size)
    drawn = rng.choice(rng.integers(count, size=size // 2), size - 6)
    return rng.permutation([*drawn, 0, count - 1, count, *WILD]).astype("i4")


@pytest.mark.parametrize("count", [1, 2**11, 2**11 + 1, 2**31 - 1])
def test_grouping_is_a_stable_sort_of_the_rows_in_the_table(count):
    ids = wild_ids(count, 700)
    slots = min(count, 700)
    rows, starts, order = map(np.asarray, native.group_rows(ids, count, slots))
    real = np.flatnonzero((ids >= 0) & (ids < count))
    distinct, repeats = np.unique(ids[real], return_counts=True)
    padding = slots - len(distinct)
    assert rows.tolist() == [*distinct, *[count] * padding]
    assert starts.tolist() == [0, *repeats.cumsum(), *[len(real)] * padding]
    assert order[: len(real)].tolist() == real[np.argsort(ids[real], kind="stable")].tolist()


@pytest.mark.parametrize(("width", "vector_bytes"), [(1, 32), (7, 16), (21, 64), (200, 32)])
def test_rows_outside_the_table_are_never_touched(width, vector_bytes):
    """Under `vmap` three tables lie end to end, so a stray access would meet a neighbour."""
    ids = wild_ids(50, 2500)
    tables = np.random.default_rng(0).integers(9, size=(3, 50, width)).astype("f4")
    values = np.ones((3, 2500, width), "f4") * np.array([0, 1, 0], "f4")[:, None, None]
    formula = jax.make_jaxpr(lambda total, old: (old + total, total))(0.0, 0.0)

    def both(table, values):
        groups = native.group_rows(ids, 50, 50)
        lists = jnp.split(values, [1, 900])
        new, sums = native.update_rows(formula, groups, lists, [table], [], written=1)
        return native.take_rows(table, ids), new, sums

    with native.use_target(replace(native.host(), vector_bytes=vector_bytes)):
        taken, new, sums = jax.jit(jax.vmap(both))(tables, values)
    counts = np.bincount(ids[(ids >= 0) & (ids < 50)], minlength=50)
    np.testing.assert_array_equal(taken, tables[:, ids.clip(0, 49)])
    np.testing.assert_array_equal(new, tables + counts[:, None] * values[:, :1])
    np.testing.assert_array_equal(sums.sum(1), counts.sum() * values[:, 0])


def row_wise_adagrad():
    """State of another shape than the table, a reduction along the row, and a rate by column."""

    def update(g, state, params=None):
        total = state[0] + jnp.mean(g**2, (1, 2))
        rate = jnp.linspace(0.1, 0.2, g.shape[2]) / jnp.sqrt(total + 1)[:, None, None]
        return -rate * g, (total, 0.5 * state[1] + g)

    return optax.GradientTransformation(lambda e: (jnp.zeros(len(e)), jnp.zeros_like(e)), update)


def loss(e, ids):
    return jnp.sum(jnp.sin(e[ids].astype("f4"))) + jnp.sum(e[ids[:2]].astype("f4") ** 2)


def kernels(lowered):
    return lowered.as_text().count("custom_call @functad_")


@pytest.mark.parametrize(
    ("tx", "dtype", "by_hand"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), "float32", False),
        (optax.adam(0.1, mu_dtype="bfloat16"), "float32", True),
        (optax.sgd(0.1, momentum=0.9), "bfloat16", False),
        (optax.adagrad(0.1), "float64", False),
        (row_wise_adagrad(), "float32", False),
    ],
)
def test_a_step_gives_what_its_exported_form_does(tx, dtype, by_hand):
    tx = fd.optimizer(tx)

    def step(e, state, ids):
        if not by_hand:
            return fd.train_step(loss, tx, sparse=True, donate=False)(e, state, ids)[:2]
        updates, state = tx.update(fd.grad(loss, sparse=True)(e, ids), state, e)
        return fd.apply_updates(e, updates), state

    def run(e, ids):
        two_steps = jax.lax.scan(lambda now, i: (step(*now, i), None), (e, tx.init(e)), ids)
        return two_steps[0]

    with jax.enable_x64(dtype == "float64"):
        e = jnp.asarray(np.random.default_rng(0).normal(size=(900, 2, 5)), dtype)
        ids = np.stack([wild_ids(900, 200)] * 2)
        exported = jax.export.export(jax.jit(run), platforms=["cpu"])(e, ids)
        lowered = jax.jit(run).lower(e, ids)
        assert kernels(lowered) and "@functad_" not in exported.mlir_module()
        got = lowered.compile()(e, ids)
        for a, b in zip(*map(jax.tree.leaves, (got, exported.call(e, ids))), strict=True):
            assert a.dtype == b.dtype
            tolerance = 0.03 if "bfloat16" in (dtype, a.dtype) else 1e-3 if by_hand else 1e-5
            np.testing.assert_allclose(*np.array([a, b], "f8"), rtol=tolerance, atol=tolerance)


def large_step():
    tx = fd.optimizer(optax.adam(0.1))
    e = jnp.tile(jnp.arange(2.0**16)[:, None] % 3, 16)
    return fd.train_step(loss, tx, sparse=True), (e, tx.init(e), np.array([5, 2**16 + 1, 5, -2]))


def test_adam_is_a_kernel_for_each_lookup_one_sort_and_one_update():
    step, args = large_step()
    assert kernels(step.lower(*args)) == 4
    assert "stablehlo.scatter" not in step.lower(*args).as_text()
    want = loss(args[0], args[2])
    np.testing.assert_allclose(step(*args)[2], want, rtol=1e-6)


def test_without_llvm_the_step_falls_back_in_silence(monkeypatch):
    def refuse():
        raise Unsupported("no llvmlite")

    step, args = large_step()
    want = step(*args)
    monkeypatch.setattr("functad.codegen.native._target.detect", refuse)
    step, args = large_step()
    assert kernels(step.lower(*args)) == 0
    for a, b in zip(*map(jax.tree.leaves, (step(*args), want)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_a_step_can_be_differentiated_and_mapped():
    e = jnp.linspace(0, 1, 120).reshape(40, 3)
    ids = np.array([3, 7, 3])

    def trained(rate, sparse):
        tx = fd.optimizer(optax.sgd(rate, momentum=0.5))
        step = fd.train_step(loss, tx, sparse=sparse, donate=False)
        return loss(step(*step(e, tx.init(e), ids)[:2], ids)[0], ids)

    def slopes(sparse):
        return jax.jit(jax.vmap(jax.grad(lambda rate: trained(rate, sparse))))(
            jnp.array([0.1, 0.3])
        )

    np.testing.assert_allclose(slopes(True), slopes(False), rtol=1e-5)
