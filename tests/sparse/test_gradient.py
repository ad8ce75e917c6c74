import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import functad as fd
from tests.sparse.checks import N, assert_rows, check, check_derivatives, table, touched

IDS = np.array([7, 1, 7, 4], "i4")


@dataclasses.dataclass
class Model:
    users: object
    items: object
    w: object
    unused: object
    scale: object
    counts: object


def model():
    arrays = table(3), table(3, seed=1), np.eye(3, dtype="f4"), table(2), np.float32(2), IDS
    return Model(*map(jnp.asarray, arrays))


def score(p, a):
    return p.scale * jnp.sum(jnp.sin(p.users[a] @ p.w * p.items[a + 1]))


def regularised(p, a):
    return score(p, a) + jnp.sum(p.users**2)


def test_true_gives_rows_for_what_is_only_indexed():
    got, want = fd.grad(score, sparse=True)(model(), IDS), fd.grad(score)(model(), IDS)
    for name in ("users", "items", "unused"):
        assert_rows(getattr(got, name), getattr(want, name))
    assert got.unused.indices.shape == (0,) and got.counts is None
    np.testing.assert_allclose(got.w, want.w, rtol=1e-5)
    np.testing.assert_allclose(got.scale, want.scale, rtol=1e-5)


def test_a_selector_combines_with_frozen_aux_and_argnums():
    f = lambda a, p: (score(p, a), {"name": "x", "table": p.users})
    options = {"sparse": lambda p: (p.users, p.unused), "frozen": lambda p: p.unused}
    got, aux = fd.grad(f, 1, has_aux=True, **options)(IDS, model())
    assert touched(got.users) == [1, 4, 7] and got.unused is None and got.items.shape == (N, 3)
    assert isinstance(got.items, jax.Array) and aux["name"] == "x"
    np.testing.assert_array_equal(aux["table"], table(3))


def test_a_selected_table_used_whole_is_refused_before_donation():
    p, tx = model(), fd.optimizer(optax.adam(0.1))
    line = regularised.__code__.co_firstlineno + 1
    message = rf"p\.users is used whole by `integer_pow` at .*test_gradient.py:{line}.*regularise"
    with pytest.raises(ValueError, match=message):
        fd.train_step(regularised, tx, sparse=lambda p: p.users)(p, tx.init(p), IDS)
    np.testing.assert_array_equal(p.users, table(3))


WHOLE = {
    "dot_general": lambda e: jax.jit(lambda e: e[0] @ e.T)(e),
    "slice": lambda e: e[:, 1],
    "reshape": lambda e: jnp.take(e, IDS),
    "gather": lambda e: e[:, IDS % 3],
    "mul": lambda e: (2 * e)[IDS],
    "scan": lambda e: lax.scan(lambda c, row: (c + row, None), e[0], e)[0],
    "cond": lambda e: lax.cond(e[0, 0] > 0, lambda: e, lambda: jnp.ones_like(e)),
    "select_n": lambda e: jnp.where(jnp.arange(N)[:, None] > 3, e, lax.stop_gradient(e))[IDS],
    "reduce_sum": lambda e: jax.vmap(lambda k: lax.cond(k > 1, lambda: e.sum(), lambda: e[k, 0]))(
        IDS
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_whole_use_is_named(name):
    with pytest.raises(ValueError, match=rf"used whole by `{name}` at \S+\.py:\d+"):
        jax.eval_shape(fd.grad(lambda e: WHOLE[name](e).sum(), sparse=lambda e: e), table(3))


def test_true_warns_of_a_table_that_is_also_used_whole():
    with pytest.warns(UserWarning, match=r"p\.users is used whole .* dense array"):
        got = fd.grad(regularised, sparse=True)(model(), IDS)
    np.testing.assert_allclose(got.users, fd.grad(regularised)(model(), IDS).users, atol=1e-5)
    assert touched(got.items) == [2, 5, 8]


def test_a_constant_index_beside_a_whole_use_does_not_warn():
    assert fd.grad(lambda w: w[0] + w.sum(), sparse=True)(jnp.ones(2)).tolist() == [2, 1]


def test_a_whole_use_without_gradient_is_allowed():
    f = lambda e: e[jnp.argmax(lax.stop_gradient(e) @ e[3])].sum()
    assert_rows(fd.grad(f, sparse=lambda e: e)(table(3)), jax.grad(f)(table(3)))


@pytest.mark.parametrize("selector", [lambda p: p.counts, lambda p: p.scale, lambda p: ()])
def test_a_selector_must_pick_a_float_array(selector):
    with pytest.raises(ValueError, match="picks no float array"):
        fd.grad(score, sparse=selector)(model(), IDS)


def test_outside_jit_the_loss_may_branch_on_its_data():
    f = lambda e, ids: e[ids[ids > 1]].sum() if ids.max() > 3 else 0.0
    assert touched(fd.grad(f, sparse=True)(table(3), jnp.array(IDS))) == [4, 7]
    masked = lambda e, ids: e[ids[ids > 1]].sum()
    assert touched(fd.grad(masked, sparse=True)(table(3), jnp.array(IDS))) == [4, 7]


def test_complex_and_double_tables(x64):
    e = table(2) + 1j * table(2, seed=1).astype("f8")
    check(lambda e, i: jnp.abs(e[i] ** 2 + e[i[0], 1]).sum(), e, np.array([1, 2**32 + 2, 1]))


def program(rng, depth):
    """A random function of a table and one index, which may be out of range."""
    shift, mode = int(rng.integers(-N, N)), rng.choice(["clip", "fill", "promise_in_bounds"])
    if depth == 0:
        return rng.choice(
            [
                lambda e, k: e[k + shift].sum(),
                lambda e, k: e[shift, 1] * e[k, k % 3],
                lambda e, k: (
                    e.at[k + jnp.array([0, shift]), 1:].get(mode=mode, fill_value=1).prod()
                ),
                lambda e, k: e[jnp.argmax(e[k]) + shift] @ e[k],
            ]
        )
    f, g = program(rng, depth - 1), program(rng, 0)
    pair = lambda k: k + jnp.array([shift, 1])
    return rng.choice(
        [
            lambda e, k: jax.jit(f)(e, k) * g(e, k),
            lambda e, k: jnp.sin(jax.checkpoint(f)(e, k)),
            lambda e, k: jnp.sin(jax.vmap(f, (None, 0))(e, pair(k))).sum(),
            lambda e, k: lax.scan(lambda c, j: (jnp.sin(c) * f(e, j), None), g(e, k), pair(k))[0],
            lambda e, k: lax.cond(k % 2 == 0, f, g, e, k),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(6)
def test_random_programs_agree_with_jax(seed):
    rng = np.random.default_rng(seed)
    f = program(rng, 3)
    check(lambda e, i: jax.vmap(f, (None, 0))(e, i).sum(), table(3), rng.integers(-5, N, 3))


@pytest.mark.parametrize("seed", [10, 11])
def test_random_gradients_have_derivatives_in_both_modes(seed):
    rng = np.random.default_rng(seed)
    inner, ids = program(rng, 2), rng.integers(-5, N, 2)

    def f(e, scale):
        return jnp.sin(scale * jax.vmap(inner, (None, 0))(e, ids)).sum()

    check_derivatives(f, table(3))


def exported(fun, *shapes):
    symbols = jax.export.SymbolicScope()

    def spec(x):
        if not isinstance(x, tuple) or not isinstance(x[0], str):
            return x
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(x[0], scope=symbols), x[1])

    return jax.export.export(jax.jit(fun))(*map(spec, shapes)).call


def of_any_batch(e, i):
    either = lambda k: lax.cond(k > 3, lambda: e[k, 0], lambda: e[k + 1, k % 3] ** 2)
    return jnp.sin(e[i]).mean() + jax.vmap(either)(i).sum() + lax.map(lambda k: e[k, 1], i).sum()


@pytest.mark.parametrize("length", [str(N), "n"])
def test_a_gradient_exports_with_symbolic_shapes(length):
    def gradient(e, i):
        rows = fd.grad(of_any_batch, sparse=True)(e, i)
        return (rows + rows / 2).todense() if length == "n" else rows + rows / 2

    call = exported(gradient, (f"{length}, 3", "f4"), ("b", "i4"))
    for ids in (IDS[:1], np.arange(-3, 50, dtype="i4")):
        got, want = call(table(3), ids), 1.5 * jax.jit(jax.grad(of_any_batch))(table(3), ids)
        np.testing.assert_allclose(got if length == "n" else got.todense(), want, atol=1e-5)


def test_a_training_step_exports_with_a_symbolic_batch():
    tx = fd.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    step = fd.train_step(lambda e, i: e[i].astype("f4").mean(), tx, sparse=True, donate=False)
    e = jnp.asarray(table(3), "bfloat16")
    call = exported(lambda e, i: step(e, tx.init(e), i)[0], e, ("b, 2", "i4"))
    ids = IDS.reshape(2, 2)
    np.testing.assert_allclose(*map(np.float32, (call(e, ids), step(e, tx.init(e), ids)[0])), 1e-5)
