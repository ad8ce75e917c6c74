"""Sums are taken in float32 at least, and no cast changes a value unnoticed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import functad as fd

FLOATS = ["float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REPEATS = 4096  # Past where a sum of equal terms stalls in float16.


def as_f8(x):
    return np.asarray(x).astype("c16").real


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_sum_of_repeats_is_exact_to_one_rounding(dtype, x64):
    rng = np.random.default_rng(len(dtype))
    ids = rng.integers(0, 2, REPEATS)
    weight = 2.0**-6
    want = np.zeros((REPEATS * 8, 2))
    want[:2] = weight * np.bincount(ids)[:, None]

    def term(x):
        return weight * jnp.real(x).astype("f8").sum()

    def repeated(e, ids):
        each = lambda k: lax.cond(k == 0, lambda: term(e[0]), lambda: term(e[1]))
        return jax.vmap(each)(ids).sum()

    losses = [
        lambda e, ids: term(e[ids]),
        lambda e, ids: lax.map(lambda k: term(e[k, 0]) + term(e[k, 1:]), ids).sum(),
        lambda e, ids: term(jnp.broadcast_to(e, (8, *e.shape))[:, ids[: REPEATS // 8 * 8]]) / 8,
        repeated,
    ]

    @jax.jit
    def sums(e, ids):
        found = [fd.grad(loss, sparse=True)(e, ids).todense() for loss in losses]
        ones = fd.Rows(ids[:1], jnp.full((1, 2), weight, dtype), e.shape)
        joined = jax.tree.unflatten(
            jax.tree.structure(ones),
            [jax.tree.leaves(ones)[0], ids, jnp.full((REPEATS, 2), weight, dtype)],
        )
        tx = fd.optimizer(optax.sgd(-1.0))
        stepped = fd.train_step(losses[0], tx, sparse=True)(e, tx.init(e), ids)[0]
        return [*found, joined.todense(), (joined + 0 * ones).todense(), stepped]

    for got in sums(jnp.zeros(want.shape, dtype), ids):
        assert got.dtype == dtype
        np.testing.assert_array_equal(as_f8(got), as_f8(want.astype(got.dtype)))


@pytest.mark.parametrize("levels", [3, 5000])
def test_repeated_entries_of_a_narrow_grid_are_summed_exactly(levels):
    level, at = np.random.default_rng(0).integers(-1, 2, (2, 3000))
    level[:9] = levels  # Out of range.
    grid = jnp.zeros((levels, 50_000 // levels + 2, 2), "bfloat16")

    def loss(t):
        return t[level, at].astype("f4").sum()

    got = jax.jit(lambda t: fd.grad(loss, sparse=True)(t).todense())(grid)
    want = jax.grad(loss)(grid.astype("f4")).astype(grid.dtype)
    np.testing.assert_array_equal(as_f8(got), as_f8(want))


def test_cotangents_too_small_for_the_table_still_add_up():
    def loss(e):
        return 2.0**-26 * e.astype("f4")[jnp.zeros(REPEATS, int)].sum()

    assert fd.grad(loss, sparse=True)(jnp.ones(3, "float16")).values[0] == 2.0**-14


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_an_index_of_any_width_names_its_own_row(dtype, place):
    info, count = np.iinfo(dtype), 70_000
    given = [5, 100, info.max, info.min, *([2**32 + 7] if info.bits == 64 else [])]
    with jax.enable_x64(place is jnp.asarray):
        rows = fd.Rows(place(np.array(given, dtype)), np.ones(len(given), "f4"), (count,))
    inside = sorted(i for i in given if 0 <= i < count)
    assert rows.indices.tolist() == inside + [count] * (len(given) - len(inside))


def test_integer_values_are_kept_exactly_or_refused():
    rows = fd.Rows([1, 1], np.array([2**24, 1]), (3,))
    assert rows.todense()[1] == rows.to_scipy()[1, 0] == 2**24 + 1
    with pytest.raises(ValueError, match="do not fit int32"):
        fd.Rows([1], np.array([2**40]), (3,))


@pytest.mark.parametrize("count", [3, 64])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_wider_gradient_acts_as_a_dense_one_does(dtype, count):
    e, tx = jnp.ones((count, 2), dtype), fd.optimizer(optax.sgd(0.01, momentum=0.5))
    rows = fd.Rows([2, 0], np.random.default_rng(0).normal(size=(2, 2)).astype("f4"), e.shape)

    @jax.jit
    def step(gradient):
        updates, state = tx.update(gradient, tx.init(e), e)
        return fd.apply_updates(e, updates), state[0].trace

    for got, want in zip(step(rows), step(rows.todense()), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(as_f8(got), as_f8(want))


def test_a_complex_update_of_a_real_table_is_refused():
    rows = fd.Rows([1], np.array([1j], "c8"), (3,))
    for update in (rows, rows.todense()):
        with pytest.raises(TypeError, match="imaginary part would be lost"):
            fd.apply_updates(jnp.ones(3), update)


def test_an_optimisers_sum_over_all_rows_does_not_overflow():
    def scale_by_sum(grads, params):
        return grads * lax.reduce_sum(grads * grads + 2.0**-10, (0,))

    tx, e = fd.optimizer(optax.stateless_with_tree_map(scale_by_sum)), jnp.zeros(2**17, "float16")
    updates, _ = tx.update(fd.Rows([1], np.ones(1, "f2"), e.shape), tx.init(e))
    assert updates.values.tolist() == [129]


def test_a_narrow_update_can_be_mapped_differentiated_and_exported():
    def updated(e, values):
        return fd.apply_updates(e, fd.Rows([9, 99, 4], values, e.shape))

    def dense(e, values):
        return e.at[jnp.array([9, 99, 4])].add(values)

    def uses(f):
        return [
            jax.jit(f),
            jax.export.export(jax.jit(f))(e, values).call,
            jax.jit(lambda e, v: jax.vmap(f, (None, 0))(e, jnp.stack([v, -v]))),
            jax.jit(
                lambda e, v: jnp.concatenate(jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1))(e, v))
            ),
        ]

    e, values = jnp.ones((32, 2), "bfloat16"), jnp.arange(6, dtype="bfloat16").reshape(3, 2)
    for got, want in zip(uses(updated), uses(dense), strict=True):
        np.testing.assert_array_equal(as_f8(got(e, values)), as_f8(want(e, values)))
