"""`seq` functions inside the user's own `shard_map`."""

import jax
import jax.numpy as jnp
import pytest

import functad as fd
from functad import seq
from tests.kernels.reference import assert_close, normal

W = normal(8, 8)
ARRAYS = normal(4, 6, 8)


def gradient_on_devices(loss, parts, **options):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"), **options)
    def losses(w, part):
        return loss(w, jax.tree.map(lambda x: x[0], part))[None]

    return jax.jit(jax.grad(lambda w, parts: losses(w, parts).sum()))(W, parts)


def layer(w, xs):
    return seq.sum(seq.map(lambda x: jnp.tanh(x @ w * 0.5).sum(), xs))


WANT = jax.grad(lambda w: jnp.tanh(ARRAYS @ w * 0.5).sum())


@pytest.mark.cpu
def test_a_map_over_each_devices_array():
    assert_close(gradient_on_devices(layer, ARRAYS), WANT(W))


@pytest.mark.cpu
def test_a_map_over_each_devices_packed_list_needs_no_check_of_what_varies():
    parts = jax.tree.map(lambda *xs: jnp.stack(xs), *(fd.pack(list(xs)) for xs in ARRAYS))
    assert_close(gradient_on_devices(layer, parts, check_vma=False), WANT(W))
    with pytest.raises((TypeError, ValueError), match=r"give jax\.shard_map check_vma=False"):
        gradient_on_devices(layer, parts)
