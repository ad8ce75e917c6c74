"""The GPU kernel reads only inside its arrays, writes each place once, and lowers for CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.kernels import pallas
from tests.kernels.pallas.checked import Checked
from tests.kernels.pallas.test_targets import pretend
from tests.kernels.particles.reference import random_corners
from tests.kernels.reference import normal


def loss(w, x, grid, at, **options):
    sample = fd.from_grid(lambda w, x, g: w @ g.sum(1) * x, size=(2, 3), **options)
    return jnp.sum(sample(w, x, grid, at=at) ** 2)


@pytest.mark.parametrize("boundary", ["zero", "wrap", "edge"])
def test_every_address_is_in_bounds(monkeypatch, boundary):
    monkeypatch.setattr(pallas, "INTERPRET", target := Checked())
    at = np.concatenate([random_corners(130, (4, 2)), np.int32([[2**31 - 1, -(2**31)]])])
    fun = lambda *args: loss(*args, at, boundary=boundary, backend="pallas")
    jax.block_until_ready(jax.jit(fun)(normal(2), normal(131), normal(4, 2)))
    target.verify(runs=1)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
@pytest.mark.parametrize(("argnums", "kernels", "scatters"), [((0, 1), 2, 0), (2, 1, 1)])
def test_reading_is_pallas_and_adding_has_distinct_indices(argnums, kernels, scatters):
    args = normal(2), normal(300), normal(5, 6), random_corners(300, (5, 6))
    with pretend("NVIDIA H100"):
        traced = jax.jit(jax.grad(loss, argnums)).trace(*args)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert text.count('"stablehlo.scatter"') == text.count("unique_indices = true") == scatters
