import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from tests.sparse.checks import assert_rows


def counts(ids):
    return fd.grad(lambda e: e[np.array(ids)].sum(), sparse=True)(jnp.ones((10, 2)))


def dense(ids):
    return np.outer(np.bincount(ids, minlength=10), [1, 1]).astype("f4")


def test_gradients_accumulate():
    a, b = counts([7, 1, 3]), counts([8, 1, 3])
    assert (a + b).todense()[:, 0].tolist() == [0, 2, 0, 2, 0, 0, 0, 1, 1, 0]
    assert_rows(sum([a, b]), dense([7, 1, 3, 8, 1, 3]))
    mean = fd.jit(lambda a, b: fd.tree.map(lambda x, y: (x + y) / 2, a, b))({"e": a}, {"e": b})
    assert_rows(mean["e"], dense([7, 1, 3, 8, 1, 3]) / 2)
    assert_rows(a - b, dense([7]) - dense([8]))


@pytest.mark.parametrize("scalar", [int, float, np.float32, jnp.float32])
def test_any_scalar_scales_from_either_side(scalar):
    rows = counts([7, 1, 7])
    for scaled in (scalar(3) * rows, rows * scalar(3)):
        assert_rows(scaled, 3 * dense([7, 1, 7]))


def test_padding_stays_zero_under_an_infinite_scale():
    assert not (counts([7, 7]) * jnp.inf).values[1].any()


def test_a_sum_never_outgrows_the_table():
    assert (counts([1] * 8) + counts([2] * 8)).indices.shape == (10,)


def test_it_is_a_pytree_and_one_leaf():
    rows = counts([7, 1, 7])
    assert_rows(jax.jit(lambda r: r)(rows), dense([7, 1, 7]))
    assert fd.tree.leaves({"e": rows}) == [rows]
    assert_rows(fd.tree.from_dict(counts([0, 0, 0]), fd.tree.to_dict(rows)), dense([7, 1, 7]))


def test_the_constructor_sorts_merges_and_drops_what_is_outside():
    assert_rows(fd.Rows([7, 10, 1, 7, -1], np.ones((5, 2), "f4"), (10, 2)), dense([7, 1, 7]))
    assert_rows(fd.Rows([], np.ones((0, 2), "f4"), (10, 2)), np.zeros((10, 2), "f4"))


@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 2, 3)])
def test_to_scipy(shape):
    pytest.importorskip("scipy")
    values = jnp.arange(1.0, 1 + 3 * np.prod(shape[1:]), dtype="bfloat16").reshape(3, *shape[1:])
    rows = fd.Rows([3, 0, 3], values, shape)
    np.testing.assert_array_equal(rows.to_scipy().toarray(), rows.todense().reshape(5, -1))


def test_bad_input_is_named():
    rows = counts([1])
    with pytest.raises(ValueError, match=r"values float32\[2,3\]"):
        fd.Rows([0, 1], np.ones((2, 3), "f4"), (10, 2))
    with pytest.raises(TypeError, match=r"Cannot add float32\[10,2\]"):
        rows + jnp.ones((10, 2))
    with pytest.raises(TypeError, match="by a scalar"):
        rows * jnp.ones(2)


def test_the_merge_for_accelerators_gives_the_same_rows(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, cpu, default: default(*xs))
    ids = np.random.default_rng(0).integers(0, 12, 23)  # A length that nothing has compiled for.
    assert_rows(fd.Rows(ids, np.ones((23, 2), "f4"), (10, 2)), dense(ids[ids < 10]))
