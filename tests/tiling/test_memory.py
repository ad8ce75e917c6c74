"""Memory that one tile frees must not pile up, and memory that is used again must be free."""

import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.tiling import _plan


def mix(w, x):
    return jnp.tanh(jnp.tanh(x[..., None] * w[0]) @ w).sum(-1) + jnp.roll(x, 1, 0) * w[0, 1]


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu", reason="glibc's heaps"
)
def test_a_workspace_that_glibc_would_keep_is_padded_and_gives_the_same_gradient():
    rng = np.random.default_rng(0)
    w = rng.standard_normal((16, 16), "float32") / 4
    x = rng.standard_normal((200, 200), "float32")
    by_tiles = fd.tiled(mix, tile=(100, 200), memory="40MB", reduce="mean")
    got = fd.value_and_grad(by_tiles, (0, 1))(w, x)
    (_, sweep, *_), plan = next(reversed(_plan._PLANS.items()))
    assert 32 << 20 < plan.memory_analysis(sweep).temp_size_in_bytes < 34 << 20
    want = jax.jit(jax.value_and_grad(lambda w, x: mix(w, x).mean(), (0, 1)))(w, x)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


class Deferred:
    """A destination that keeps the arrays that it is given, and does not copy them."""

    shape = (64, 64)
    dtype = np.dtype("float32")

    def __init__(self):
        self.parts = []

    def __getitem__(self, box):
        raise NotImplementedError

    def __setitem__(self, box, cells):
        self.parts.append((box, cells))


def test_results_that_the_destination_keeps_are_not_written_over():
    x = np.arange(64 * 64, dtype="float32").reshape(64, 64)
    out = Deferred()
    fd.tiled(lambda w, x: w * x, tile=(8, 64), out=out)(2.0, x)
    assert len(out.parts) == 8
    for box, cells in out.parts:
        np.testing.assert_array_equal(cells, 2 * x[box])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's convolutions use malloc")
def test_a_tile_leaves_room_for_the_scratch_memory_of_a_convolution(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)  # Enough threads to ask for half the budget.

    def blur(w, x):
        return jax.lax.conv(x[None, None], w[None, None], (1, 1), "SAME")[0, 0]

    rng = np.random.default_rng(0)
    w = rng.standard_normal((3, 3), "float32")
    x = rng.standard_normal((1500, 1500), "float32")
    budget = 16 << 20
    got = fd.tiled(blur, memory=budget)(w, x)
    (_, sweep, *_), plan = next(reversed(_plan._PLANS.items()))
    assert _plan._footprint(plan, sweep, workspaces=2) <= budget // 2
    np.testing.assert_allclose(got, blur(w, x), atol=1e-4)
