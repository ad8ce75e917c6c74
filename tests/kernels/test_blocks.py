"""The XLA backend's blocks count each cell once, and only real windows reach a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.kernels import _dispatch, _xla
from tests.kernels.reference import (
    BACKENDS,
    assert_close,
    check,
    normal,
    plain,
    value_and_gradients,
)


@pytest.fixture
def blocks_of(monkeypatch):
    def choose(cells, cpu=True):
        monkeypatch.setattr(_xla.Xla, "block_cells", lambda *_: cells)
        monkeypatch.setattr(_dispatch, "Xla", lambda _, padded: _xla.Xla(cpu, padded))

    return choose


def every_entry(p, w):
    return jnp.tanh(w.ravel() @ normal(w.size) * p / w.size) * w.ravel()[-2:]


@pytest.mark.parametrize(
    ("shape", "radius", "cells", "cpu", "boundary"),
    [
        ((53,), (3,), 5, True, "wrap"),
        ((53,), (3,), 2, True, (("reflect", 1.5),)),
        ((37, 3, 2), (2, 2), 7, True, "symmetric"),
        ((11, 13), (1, 2), 12, True, ((1.5, "edge"), ("reflect", -2.0))),
        ((19, 3, 5), (1, 2, 1), 70, False, ("edge", "wrap", "zero")),
        ((5, 3, 2), (0, 1, 0), 3, True, "reflect"),
    ],
    ids=["line", "thinner than the halo", "channels", "both axes cut", "gpu form", "no radius"],
)
def test_blocks_that_do_not_divide_the_grid_count_each_cell_once(
    shape, radius, cells, cpu, boundary, blocks_of
):
    blocks_of(cells, cpu)
    check(every_entry, 0.7, normal(*shape), radius=radius, boundary=boundary, backend="xla")


@pytest.mark.parametrize("boundary", ["edge", "wrap"])
def test_a_halo_wider_than_the_grid(boundary, blocks_of):
    blocks_of(9)
    check(every_entry, 0.7, normal(19, 2), radius=(1, 5), boundary=boundary, backend="xla")


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["across", "along"])
def test_slabs_of_a_sharded_grid(spec, blocks_of):
    blocks_of(9)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    x, options = normal(38, 6), {"radius": (1, 1), "boundary": "reflect"}
    sharded = jax.device_put(x, jax.NamedSharding(mesh, spec))
    got = value_and_gradients(fd.stencil(every_entry, **options, backend="xla"))(0.7, sharded)
    assert_close(got, value_and_gradients(plain(every_entry, **options))(0.7, x))


def test_a_grid_beyond_32_bits_is_lowered_or_refused():
    f = fd.stencil(lambda _, w: w.max(), radius=(1, 1, 1), backend="xla")
    for shape in [(2048, 2048, 2048), (2, 50_000, 50_000)]:
        lowered = jax.jit(f).lower(None, jax.ShapeDtypeStruct(shape, "uint8"))
        assert lowered.out_info.shape == shape
    with pytest.raises(ValueError, match="32 bits"):
        jax.jit(f).lower(None, jax.ShapeDtypeStruct((2**31 + 5, 1, 1), "uint8"))


@jax.custom_vjp
def only_the_sign_goes_back(x):
    return x


only_the_sign_goes_back.defvjp(lambda x: (x, None), lambda _, g: (g / abs(g),))

# Along each row the data rises, so only a window that straddles two rows has a negative step.
ROOT = lambda w: jnp.sqrt(w[1, 1:] - w[1, :2] + 0.5)
SINGULAR = {
    "elementwise": lambda p, w: (p[0] * ROOT(w)).sum(),
    "product": lambda p, w: jnp.sin(p @ ROOT(w)),
    "loop": lambda p, w: jax.lax.fori_loop(0, 2, lambda _, s: jnp.sin(p @ s), ROOT(w)),
    "table": lambda p, w: p[(w[0, 0] > 2).astype(int)] * ROOT(w),
    "custom rule": lambda p, w: only_the_sign_goes_back(p @ ROOT(w)),
    "custom rule inside": lambda p, w: jax.lax.scan(
        lambda s, x: (only_the_sign_goes_back(p @ s + x), None), w[1, 1:], ROOT(w)
    )[0],
}
RISING = np.cumsum(1 + abs(normal(19, 5)), 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.sampled(8)
def test_windows_that_straddle_rows_leave_no_trace(name, backend, blocks_of):
    blocks_of(9)
    check(SINGULAR[name], normal(2, 2), RISING, radius=(1, 1), boundary="edge", backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_rule_sends_nothing_from_the_halo_of_a_shard(backend):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    cell, p, x = SINGULAR["custom rule"], normal(2, 2), RISING[:6]
    f = fd.stencil(cell, radius=(1, 1), boundary="edge", backend=backend)
    got = value_and_gradients(f)(p, jax.device_put(x, jax.NamedSharding(mesh, jax.P("x"))))
    assert_close(got, value_and_gradients(plain(cell, (1, 1), "edge"))(p, x))


def test_a_callback_sees_only_windows_of_the_grid():
    steps = []

    def cell(p, w):
        step = jax.lax.stop_gradient(w[1, 2] - w[1, 1])
        record = lambda x: steps.append(np.min(x)) or x
        return p * jax.pure_callback(record, step, step, vmap_method="expand_dims")

    check(cell, 0.7, RISING, radius=(1, 1), boundary="edge", backend="xla")
    assert min(steps) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_cell_applies_a_custom_rule_to_a_shared_value(backend, blocks_of):
    blocks_of(9)
    cell = lambda p, w: only_the_sign_goes_back(2 * p) * w[1, 1]
    f, x = fd.stencil(cell, radius=(1, 1), backend=backend), normal(19, 5)
    assert jax.jit(jax.grad(lambda p: f(p, x).sum()))(1.0) == 2 * np.sign(x).sum()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("cells", [9, 1000])
@pytest.mark.sampled
def test_each_cell_draws_from_its_own_key_in_both_passes(impl, cells, blocks_of):
    blocks_of(cells)
    draw = lambda key: jax.random.normal(jax.random.split(key)[1])
    f = fd.stencil(lambda p, k, w: p * w[1, 1] * draw(k[1, 1]), radius=(1, 1), backend="xla")
    keys, x = jax.random.split(jax.random.key(0, impl=impl), (2, 19, 3)), normal(2, 19, 3)
    noise = jax.lax.map(draw, keys.ravel()).reshape(x.shape)
    got = value_and_gradients(lambda p, x: jax.vmap(f, (None, 0, 0))(p, keys, x))(0.7, x)
    assert_close(got, value_and_gradients(lambda p, x: p * x * noise)(0.7, x))
