"""Under `sparse=True`, a table that turns dense is named, and a layer's weights are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import functad as fd
from functad import seq
from tests.sparse.checks import N, assert_rows, table

IDS = np.array([7, 1, 7, 4], "i4")


def on_devices(fun, *specs):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(fun, mesh=mesh, in_specs=specs, out_specs=P("x"))


@jax.custom_vjp
def hidden(e, i):
    return e[i]


hidden.defvjp(lambda e, i: (e[i], (e, i)), lambda r, g: ((0 * r[0]).at[r[1]].add(g), None))

TURNED_DENSE = {
    "scaled": lambda e, i: (e * 8)[i],
    "normalised": lambda e, i: (e / jnp.linalg.norm(e, axis=1, keepdims=True))[i],
    "norms": lambda e, i: jnp.linalg.norm(e, axis=1)[i],
    "masked": lambda e, i: jnp.where(jnp.arange(N)[:, None] > 0, e, 0)[i],
    "a padding row": lambda e, i: e.at[0].set(0)[i],
    "reshaped": lambda e, i: e.reshape(N, 2, 2)[i],
    "flattened": lambda e, i: jnp.take(e, i),
    "concatenated": lambda e, i: jnp.concatenate([jnp.zeros((1, 4)), e])[i],
    "stacked": lambda e, i: jnp.stack([e, -e])[i % 2, i],
    "padded": lambda e, i: jnp.pad(e, ((0, 1), (0, 0)))[i],
    "reversed": lambda e, i: e[::-1][i],
    "some columns": lambda e, i: e[:, :2][i],
    "split": lambda e, i: jnp.split(e, 2, axis=1)[0][i],
    "by column": lambda e, i: e[:, i % 4],
    "projected": lambda e, i: (e @ jnp.ones((4, 3)))[i],
    "one row": lambda e, i: jax.nn.softplus(e)[i[0]],
    "checkpoint": lambda e, i: jax.checkpoint(jnp.tanh)(e)[i],
    "out of a cond": lambda e, i: lax.cond(i[0] > 0, lambda: e, lambda: -e)[i],
    "in a scan": lambda e, i: lax.map(lambda k: (e * 8)[k], i),
    "scanned over": lambda e, i: lax.map(lambda row: row[i % 4], e),
    "in a loop": lambda e, i: fd.loop(lambda n, s: s + (e * 8)[i[n], 0], 0.0, 4),
    "vmap of cond": lambda e, i: jax.vmap(
        lambda k: lax.cond(k > 1, lambda: (e * 8)[k], lambda: 2 * jnp.ones(4))
    )(i),
    "seq.map": lambda e, i: seq.sum(seq.map(lambda k: (e * 8)[k], fd.pack([7, 1]))),
    "custom_vjp": hidden,
    "shard_map": lambda e, i: on_devices(lambda e, i: e[i], P(), P("x"))(e, i),
}


@pytest.mark.parametrize("name", TURNED_DENSE)
def test_a_table_that_is_looked_up_in_another_form_warns(name):
    gradient = fd.grad(lambda e, i: TURNED_DENSE[name](e, i).sum(), sparse=True)
    with pytest.warns(UserWarning, match=r"e is used whole by `\w+` at \S+\.py:\d+.* dense array"):
        assert not isinstance(jax.eval_shape(gradient, table(4), IDS), fd.Rows)


def test_a_replicated_table_inside_shard_map_warns():
    gradient = on_devices(fd.grad(lambda e, i: e[i].sum(), sparse=True), P(), P("x"))
    with pytest.warns(UserWarning, match="dense array.*pcast"):
        jax.eval_shape(gradient, table(4), IDS)


def test_a_slice_of_most_rows_before_a_lookup_warns():
    with pytest.warns(UserWarning, match=r"Most of e is sliced at \S+\.py:\d+"):
        jax.eval_shape(fd.grad(lambda e: e[1:][IDS].sum(), sparse=True), table(4))


def one_example(p, x, label):
    return jax.nn.log_softmax(p["w"].T @ x + p["b"])[label]


LAYERS = {
    "labels": lambda p, x: jax.nn.log_softmax(x @ p["w"] + p["b"])[jnp.arange(4), IDS],
    "along an axis": lambda p, x: jnp.take_along_axis(x @ p["w"] + p["b"], IDS[:, None], 1),
    "vmap": lambda p, x: jax.vmap(one_example, (None, 0, 0))(p, x, IDS),
    "messages": lambda p, x: jnp.tanh(x @ p["w"] + p["b"])[IDS % 4],
    "some outputs": lambda p, x: (x @ p["w"] * p["b"])[:, IDS],
    "no gradient": lambda p, x: lax.stop_gradient(p["b"] * 2)[IDS] * (x @ p["w"] + p["b"]).sum(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_lookup_in_a_layers_output_does_not_warn(name):
    gradient = fd.grad(lambda p, x: LAYERS[name](p, x).sum(), sparse=True)
    got = jax.eval_shape(gradient, {"w": table(3).T, "b": table()}, np.ones((4, 3), "f4"))
    assert not any(isinstance(x, fd.Rows) for x in got.values())


@pytest.mark.parametrize("sparse", [True, lambda e: e])
def test_a_metric_may_read_the_whole_table(sparse):
    def loss(e):
        return jnp.sin(e[IDS]).sum(), jnp.linalg.norm(e)

    rows, norm = fd.grad(loss, has_aux=True, sparse=sparse)(table(4))
    assert_rows(rows, jax.grad(loss, has_aux=True)(table(4))[0])
    np.testing.assert_allclose(norm, np.linalg.norm(table(4)), rtol=1e-6)
