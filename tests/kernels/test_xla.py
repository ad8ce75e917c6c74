"""The XLA backend: what a cell may use, its precision and its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from benchmarks._stencil_models import MODELS, jax_step
from functad.kernels import _xla
from tests.kernels.reference import assert_close, check, normal, plain, value_and_gradients


@jax.custom_vjp
def reverse(x):
    return x


reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

# Each takes a (2, 2) parameter and a (3, 3, 2) window.
CELLS = {
    "products": lambda p, w: (
        p @ w[0, 1],
        jnp.einsum("ijc,cd->dji", w, p),
        jnp.einsum("ijc,ikc->ckj", w, w),
        jnp.einsum("ic,dc->cid", w[0], p),
    ),
    "moves": lambda p, w: (
        jnp.roll(w, 1, 0).T[1, ::2],
        jnp.stack([*w[2, :, 1], w[0, 0, 0]], -1) * p[0, 0],
        jnp.split(jnp.sin(w), [1], 1)[1].reshape(4, 3).T[::-1, 1:] + w[0, 0, 0],
        jnp.tile(w[0, 0], (2, 1)) * p,
    ),
    "lookups": lambda p, w: (
        jnp.sort(w.ravel() + np.arange(18) / 99)[9],
        p[w[0, 0].argmax()] * w[np.array([0, 2]), 1].cumsum(0),
    ),
    "control": lambda p, w: (
        jax.lax.cond(w[1, 1, 0] > 0, lambda: jnp.sqrt(w[1, 1, 0]), lambda: p[0, 0]),
        jax.lax.scan(lambda s, x: (jnp.tanh(p @ s + x), s), w[0, 0], w[1])[1],
        reverse(w[0, 0]) * jax.lax.stop_gradient(w[2, 2]) + jax.nn.softmax(w[2, 0]),
    ),
    "constants": lambda p, w: (1.5, p**2, w, w[0, 0, 0].astype(int), jnp.abs(w[0] * 1j + p[0])),
}


@pytest.mark.parametrize("name", CELLS)
def test_what_a_cell_may_use(name):
    check(CELLS[name], normal(2, 2), normal(4, 5, 2), radius=(1, 1), boundary="wrap", backend="xla")


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_float64(x64, backend):
    cell = lambda p, w: jnp.tanh(w @ p) * w[0]
    args = normal(3, dtype=float), normal(9, dtype=float)
    check(cell, *args, radius=(1,), backend=backend, tolerance=1e-13)


@pytest.mark.parametrize(("backend", "size"), [("xla", 20_000), ("pallas", 1000)])
def test_bfloat16_is_summed_in_float32(backend, size, monkeypatch):
    monkeypatch.setattr(_xla, "CPU_BLOCK_BYTES", 1000)
    looped = lambda p, x: jax.lax.fori_loop(0, 1, lambda _, s: s * p, x)
    cell = lambda p, w: p[0] * w[1] + p[1:3] @ w[:2] + looped(p[3], w[2])
    f = fd.stencil(cell, radius=(1,), boundary="wrap", backend=backend)
    ones = lambda n: np.ones(n, jnp.bfloat16)
    out, pullback = jax.vjp(f, ones(4), ones(size))
    # A sum of ones in bfloat16 stops at 256.
    assert_close(
        (out, *pullback(ones(size))), (ones(size) * 4, ones(4) * size, ones(size) * 4), 4e-3
    )


@pytest.mark.parametrize("spelling", ["ij,ijc->c", "ji,ijc->c", "ijc,ij->c", "icj,ji->c"])
def test_a_small_filter_for_each_channel(spelling):
    def cell(w, x):
        return jnp.tanh(jnp.einsum(spelling, *((w, x) if spelling[2] == "," else (x, w))))

    check(cell, normal(3, 3), normal(5, 6, 3), radius=(1, 1), backend="xla")


def test_a_bfloat16_table_is_summed_in_float32():
    f = fd.stencil(lambda t, w: t[w[0]] + t[w].sum(), radius=(0,), backend="xla")
    total = lambda t: f(t, np.ones(1024, np.int32)).astype("float32").sum()
    assert jax.jit(jax.grad(total))(np.ones(3, jnp.bfloat16)).tolist() == [0, 2048, 0]


def test_a_batch_that_needs_several_chunks(monkeypatch):
    monkeypatch.setattr(_xla.Xla, "block_cells", lambda *_: 10)
    cell = lambda p, w: jnp.sin(p * w[0]) * w[2]
    ours, reference = (jax.vmap(m(cell, radius=(1,)), (None, 0)) for m in (fd.stencil, plain))
    assert_close(*(value_and_gradients(f)(0.7, normal(5, 4)) for f in (ours, reference)))


@pytest.mark.parametrize("name", ["network", "diffusion"])
def test_no_window_is_built_and_every_run_gives_the_same_bits(name):
    model = MODELS[name]
    params, x = jax.device_put((model.params, normal(96, 96, 96)), jax.devices("cpu")[0])
    step = jax_step(model.stencil("xla")).lower(params, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < 3 * x.nbytes
    first = step(params, x)
    for _ in range(2):
        jax.tree.map(np.testing.assert_array_equal, step(params, x), first)


def test_a_loop_of_stencils_keeps_no_indices_or_masks():
    model = MODELS["diffusion"]
    step = model.stencil("xla")
    looped = lambda p, x: jax.lax.scan(lambda x, _: (step(p, x), None), x, length=2)[0]
    params, x = jax.device_put((model.params, np.zeros((128,) * 3, "f")), jax.devices("cpu")[0])
    memory = jax_step(looped).lower(params, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 7.5 * x.nbytes
