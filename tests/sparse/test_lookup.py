import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functad as fd
from tests.sparse.checks import N, assert_rows, check, table, table_sized

IDS = np.array([7, 1, 7, -1], "i4")
ALL = [1, 7, N - 1]


def weigh(x):
    """A loss that gives each entry its own cotangent."""
    return jnp.sum(jnp.sin(x.astype("f4")) * (1 + jnp.arange(x.size).reshape(x.shape) / 8))


def flax_embed(e, i, **options):
    return nn.Embed(*e.shape, **options).apply({"params": {"embedding": e}}, i)


FORMS = {
    "constant": (lambda e, i: e[3] + e[-2], [3, N - 2]),
    "traced scalar": (lambda e, i: e[i[3]], [N - 1]),
    "vector": (lambda e, i: e[i], ALL),
    "matrix": (lambda e, i: e[i.reshape(2, 1, 2)], ALL),
    "columns": (lambda e, i: e[i, 2:5], ALL),
    "column": (lambda e, i: e[i, 2], ALL),
    "entries": (lambda e, i: e[i, i % 6], ALL),
    "outer": (lambda e, i: e[i[:, None], i[None, :3] % 6], ALL),
    "one entry": (lambda e, i: e[i[0], i[1]] * e[2, 3], [2, 7]),
    "strided": (lambda e, i: e[2:9:3, 1::2], [2, 5, 8]),
    "window": (lambda e, i: lax.dynamic_slice(e, (i[0] + 40, i[1]), (2, 3)), [N - 2, N - 1]),
    "windows": (lambda e, i: jax.vmap(lambda k: lax.dynamic_slice_in_dim(e, k, 2))(i[:2]), None),
    "take": (lambda e, i: jnp.take(e, i, axis=0), ALL),
    "along axis": (lambda e, i: jnp.take_along_axis(e, jnp.outer(i[:2], jnp.arange(6)), 0), None),
    "transposed": (lambda e, i: e.T[:, i], ALL),
    "new axis": (lambda e, i: e[i, None, :2], ALL),
    "narrow ids": (lambda e, i: e[i[:3].astype("u1")] + e[i[:3].astype("i1")], [1, 7]),
    "chained": (lambda e, i: e[jnp.argmax(e[i], axis=1) + 10] * e[i], None),
    "stopped": (lambda e, i: e[i] * lax.stop_gradient(e)[i + 2], ALL),
    "flax": (flax_embed, ALL),
    "equinox": (lambda e, i: jax.vmap(eqx.nn.Embedding(weight=e))(i[:3]), [1, 7]),
    "no indices": (lambda e, i: e[i[:0]], []),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_lookup(name):
    form, rows = FORMS[name]
    check(lambda e, i: weigh(form(e, i)), table(6), IDS, rows=rows)


@pytest.mark.parametrize("row", [(), (2, 3)])
def test_tables_of_any_rank(row):
    part = lambda e, i: e[i, :, i % 3] if row else e[i[0]]
    check(lambda e, i: weigh(e[i]) + weigh(part(e, i)), table(*row), IDS, rows=ALL)


@pytest.mark.parametrize("mode", [None, "clip", "fill", "drop", "promise_in_bounds", "wrap"])
def test_indices_out_of_range_act_as_in_the_dense_gradient(mode):
    def f(e, i, j):
        if mode == "wrap":
            return weigh(jnp.take(e, i, axis=0, mode=mode))
        get = lambda *index: weigh(e.at[index].get(mode=mode, fill_value=2.5))
        return get(i) + get(i, j) + get(i[1]) + get(i[2], j[0])

    check(f, table(3), np.array([-1, N, -N - 3, 2, 4, 2**31 - 1]), np.array([0, 1, 2, 3, -4, -1]))


def test_a_cast_applies_to_the_rows_only():
    f = lambda e, i: weigh(flax_embed(e, i, dtype=jnp.bfloat16))
    check(f, table(6), np.array([4, 2]), rows=[2, 4])


def test_repeats_are_summed_before_the_norm():
    rows = fd.grad(lambda e: e[jnp.array([7, 1, 7])].sum(), sparse=True)(jnp.ones((10, 2)))
    assert rows.indices.tolist() == [1, 7, 10]
    assert rows.values.tolist() == [[1, 1], [2, 2], [0, 0]]
    assert float(jnp.linalg.norm(rows.values)) == pytest.approx(10**0.5)


def test_a_negative_index_wraps_and_one_past_the_end_is_dropped():
    rows = fd.grad(lambda e: e[jnp.array([-1, 2, 5])].sum(), sparse=True)(jnp.ones(3))
    assert rows.todense().tolist() == [0, 0, 2]


def test_the_checker_objects_to_a_wrong_gradient_and_to_a_dense_one():
    e, f = table(2), lambda e: weigh(e[IDS])
    with pytest.raises(AssertionError):
        assert_rows(1.01 * fd.grad(f, sparse=True)(e), jax.grad(f)(e))
    assert table_sized(jax.make_jaxpr(jax.grad(f))(e), e)
