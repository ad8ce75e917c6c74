"""Sharded particles stay where they are, and what they add is summed across the devices."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import functad as fd
from benchmarks._collectives import collectives
from tests.kernels.particles.reference import random_corners
from tests.kernels.reference import assert_close, normal


def sampled(w, x, at, total=lambda grid: grid):
    spread = fd.to_grid(lambda w, x: jnp.outer(w, x), size=(2, 3))
    sample = fd.from_grid(lambda w, x, window: w @ window * x, size=(2, 3))
    return sample(w, x, total(spread(w, x, at=at, shape=(5, 6))) ** 2, at=at)


def gradients(f):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(jnp.cos(f(*args) / 99)), (0, 1)))


def mesh_of(kind):
    return jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])


ARGS = normal(2), normal(40, 3), random_corners(40, (5, 6))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("batched", [False, True])
def test_only_sums_travel(kind, batched):
    w, x, at = ARGS
    f = jax.vmap(sampled, (None, 0, 0)) if batched else sampled
    if batched:
        x, at = x.reshape(4, 10, 3), at.reshape(4, 10, 2)
    want = gradients(f)(w, x, at)
    with jax.set_mesh(mesh_of(kind)):
        x, at = jax.device_put((x, at), jax.P("a"))
        compiled = gradients(f).lower(w, x, at).compile()
        got = compiled(w, x, at)
    assert_close(got, want)
    assert got[1][1].sharding.is_equivalent_to(x.sharding, x.ndim)
    assert {c.kind for c in collectives(compiled)} == {"all-reduce"}


def test_inside_shard_map():
    blocks = jax.shard_map(
        lambda *args: sampled(*args, total=lambda grid: jax.lax.psum(grid, "a")),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(jax.P(), jax.P("a"), jax.P("a")),
        out_specs=jax.P("a"),
    )
    assert_close(gradients(blocks)(*ARGS), gradients(sampled)(*ARGS))
