"""Stencils on sharded volumes give the one-device result, and exchange only halos."""

import contextlib
import math

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import functad as fd
from benchmarks._collectives import collectives
from tests.kernels.reference import assert_close, normal, plain, value_and_gradients

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_meshes = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def mesh_of(*kinds):
    shape, names = ((4,), ("a",)) if len(kinds) == 1 else ((2, 2), ("a", "b"))
    return jax.make_mesh(shape, names, kinds, devices=jax.devices("cpu")[:4])


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def corners(p, w):
    return jnp.tanh(p[0] * w[0, 0] + w[-1, -1] * w[0, -1] + p[1] * w[1, 1])


def check_sharded(ours, reference, p, x, placed, *, halo):
    """Results agree, stay sharded, and no collective moves more than `halo` entries."""
    compiled = value_and_gradients(ours).lower(p, placed).compile()
    out, (_, dx) = got = compiled(p, placed)
    assert_close(got, value_and_gradients(reference)(p, x))
    assert all(y.sharding.is_equivalent_to(placed.sharding, y.ndim) for y in (out, dx))
    found = collectives(compiled)
    assert {c.kind for c in found} == {"collective-permute", "all-reduce"}
    assert max(math.prod(shape) for c in found for shape in c.shapes) <= halo


@pytest.mark.parametrize(
    ("kinds", "spec", "boundary", "backend"),
    [
        ([AUTO], ["a"], "zero", "xla"),
        ([AUTO], [None, "a"], "reflect", "xla"),
        ([EXPLICIT], ["a"], "edge", "xla"),
        ([EXPLICIT], [None, "a"], "wrap", "xla"),
        ([AUTO, AUTO], ["b", "a"], "wrap", "xla"),
        ([AUTO, AUTO], [("b", "a")], "edge", "xla"),
        ([EXPLICIT, EXPLICIT], ["a", "b"], "reflect", "xla"),
        ([EXPLICIT, EXPLICIT], [("b", "a")], "zero", "xla"),
        ([EXPLICIT, AUTO], ["a", "b"], "edge", "xla"),
        ([AUTO], ["a"], "reflect", "pallas"),
        ([EXPLICIT], [None, "a"], "zero", "pallas"),
    ],
)
def test_only_halos_travel(kinds, spec, boundary, backend):
    p, x, radius = normal(2), normal(24, 16), (2, 1)
    ours = fd.stencil(corners, radius=radius, boundary=boundary, backend=backend)
    placed = put(x, mesh_of(*kinds), *spec)
    check_sharded(ours, plain(corners, radius, boundary), p, x, placed, halo=32)


def test_a_mesh_in_context_with_both_kinds_of_axis():
    p, x, mesh = normal(2), normal(24, 16), mesh_of(AUTO, EXPLICIT)
    want = value_and_gradients(plain(corners, (1, 1)))(p, x)
    with jax.set_mesh(mesh):
        got = value_and_gradients(fd.stencil(corners, radius=(1, 1)))(p, put(x, mesh, "a", "b"))
    assert_close(got, want)


@both_meshes
@pytest.mark.parametrize("context", [False, True])
@pytest.mark.sampled
def test_a_loop_of_stencils_that_close_over_parameters(kind, context):
    def model(make):
        def run(p, x):
            def cell(_, w):
                turn = lambda i, s: jax.nn.relu(s + p[i]) * w[i, 1]
                return jax.lax.fori_loop(0, 2, turn, corners(p, w)) + jnp.ones(3) @ w[1]

            step = make(cell, radius=(1, 1), boundary="edge")
            return fd.loop(lambda i, x: step(None, x), x, 3)

        return run

    mesh, p, x = mesh_of(kind), normal(2) / 2, normal(12, 5) / 2
    want = value_and_gradients(model(plain))(p, x)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        args = put(p, mesh), put(x, mesh, "a")
        compiled = value_and_gradients(model(fd.stencil)).lower(*args).compile()
        assert_close(compiled(*args), want)
    assert max(math.prod(shape) for c in collectives(compiled) for shape in c.shapes) == 5


@both_meshes
def test_eager_calls_keep_the_sharding(kind):
    p, x = normal(2), normal(8, 3)
    placed, ours = put(x, mesh_of(kind), "a"), fd.stencil(corners, radius=(1, 1))
    out, pullback = jax.vjp(ours, p, placed)
    want, reference = jax.vjp(jax.jit(plain(corners, (1, 1))), p, x)
    assert out.sharding.is_equivalent_to(placed.sharding, 2)
    assert_close((out, pullback(placed)), (want, reference(x)))


def test_a_sharding_that_only_the_compiler_sees():
    p, x, sharding = normal(2), normal(16, 5), NamedSharding(mesh_of(AUTO), P("a"))
    ours = fd.stencil(corners, radius=(1, 1))
    compiled = jax.jit(lambda x: ours(p, jax.lax.with_sharding_constraint(x, sharding)))
    compiled = compiled.lower(x).compile()
    assert_close(compiled(x), jax.jit(plain(corners, (1, 1)))(p, x))
    assert {c.kind for c in collectives(compiled)} == {"collective-permute"}


@both_meshes
def test_a_batch_and_a_grid_axis_both_sharded(kind):
    p, x = normal(2), normal(4, 8, 3)
    ours, reference = (
        jax.vmap(make(corners, radius=(1, 1), boundary="edge"), (None, 0))
        for make in (fd.stencil, plain)
    )
    check_sharded(ours, reference, p, x, put(x, mesh_of(kind, kind), "a", "b"), halo=6)


@both_meshes
def test_thin_blocks_sharded_channels_and_mixed_fields_are_still_right(kind):
    def cell(p, w, labels):
        return jnp.where(labels[0], w[-1] @ p, w[0, 1] ** 2), labels[-1]

    mesh, args = mesh_of(kind, kind), (normal(2), normal(4, 2), normal(4) > 0)
    placed = put(args[0], mesh, "a"), put(args[1], mesh, "a", "b"), put(args[2], mesh)
    ours = fd.stencil(cell, radius=(3,), boundary="wrap")
    want = value_and_gradients(plain(cell, (3,), "wrap"))(*args)
    assert_close(value_and_gradients(ours)(*placed), want)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_halo_cells_never_reach_a_gradient(backend):
    cell = lambda p, w: jnp.log(p * w[1]) * w[0]  # Infinite at a halo of zeros.
    p, x = jnp.float32(2), 1 + normal(8) ** 2
    ours = value_and_gradients(fd.stencil(cell, radius=(1,), backend=backend))
    want = value_and_gradients(plain(cell, (1,)))(p, x)
    assert_close(ours(float(p), put(x, mesh_of(AUTO), "a")), want)


@both_meshes
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.sampled
def test_inside_the_users_own_shard_map(kind, closure):
    def run(make, p, x):
        cell = lambda q, w: corners(q, w) * (jax.nn.relu(x[0, 0] + w[0, 1]) if closure else 1)
        return make(cell, radius=(1, 1))(p, x)

    mesh, p, x = mesh_of(kind), normal(2), normal(8, 3)
    specs = {"in_specs": (P(), P("a")), "out_specs": P("a")}
    ours = jax.shard_map(lambda p, x: run(fd.stencil, p, x), mesh=mesh, **specs)
    blocks = lambda p, x: jax.vmap(lambda x: run(plain, p, x))(x.reshape(4, 2, 3)).reshape(8, 3)
    got = value_and_gradients(ours)(put(p, mesh), put(x, mesh, "a"))
    assert_close(got, value_and_gradients(blocks)(p, x))
