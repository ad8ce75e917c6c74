"""The GPU kernels read only inside their arrays, write each place once, and lower for CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.kernels import pallas
from tests.kernels.pallas.cases import triton
from tests.kernels.pallas.checked import Checked
from tests.kernels.pallas.test_targets import pretend
from tests.kernels.particles.reference import random_corners
from tests.kernels.reference import assert_close, normal


def loss(w, x, grid, at, **options):
    sample = fd.from_grid(lambda w, x, g: w @ g.sum(1) * x, size=(2, 3), **options)
    return jnp.sum(sample(w, x, grid, at=at) ** 2)


@pytest.mark.cpu
@pytest.mark.parametrize("boundary", ["zero", "wrap", "edge"])
def test_every_address_is_in_bounds(monkeypatch, boundary):
    monkeypatch.setattr(pallas, "INTERPRET", target := Checked())
    far, crowd = np.int32([[2**31 - 1, -(2**31)]]), np.ones((130, 2), np.int32)
    at = np.concatenate([random_corners(130, (4, 2)), far, crowd])
    fun = lambda *args: loss(*args, at, boundary=boundary, backend="pallas")
    both = jax.jit(jax.value_and_grad(fun, (0, 1, 2)))
    jax.block_until_ready(both(normal(2), normal(len(at)), normal(4, 2)))
    target.verify(runs=1)


@pytest.mark.parametrize(("argnums", "kernels"), [((0, 1), 2), (2, 4)])
def test_reading_is_one_kernel_and_adding_is_three_with_no_scatter(argnums, kernels):
    args = normal(2), normal(300), normal(5, 6), random_corners(300, (5, 6))
    with pretend("NVIDIA H100"):
        traced = jax.jit(jax.grad(loss, argnums)).trace(*args)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert "stablehlo.scatter" not in text


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
def test_triton_adds_to_a_grid(monkeypatch):
    """On a GPU it runs. Without one, it is only lowered."""
    monkeypatch.setattr(pallas, "choose_target", triton().Triton)
    at = np.concatenate([random_corners(300, (5, 6)), np.ones((200, 2), np.int32)])
    args = normal(2), normal(500), normal(5, 6), at
    gradients = jax.grad(loss, (0, 1, 2))
    ours = jax.jit(lambda *args: gradients(*args, backend="pallas"))
    with pretend("NVIDIA H100"):
        assert "triton" in ours.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    if jax.default_backend() == "gpu":
        assert_close(ours(*args), gradients(*args, backend="xla"))
