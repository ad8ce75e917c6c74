"""The backend follows the platform that a program is lowered for."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import functad as fd
from functad.codegen import Unsupported
from functad.kernels import pallas

# Triton, on the releases that still use it, says that it is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

simple = lambda p, w: p * w[0] * w[2]
special = lambda p, w: p * jax.lax.digamma(w[1])


def uses_pallas(cell, backend, platform, device="NVIDIA A100"):
    f = fd.stencil(cell, radius=(1,), backend=backend)
    step = jax.jit(jax.value_and_grad(lambda p, x: f(p, x).sum(), (0, 1)))
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(device, None, "cuda"))
    with use_abstract_mesh(mesh):
        text = step.trace(1.0, np.ones(300)).lower(lowering_platforms=(platform,)).as_text()
    return "triton" in text or "mosaic_gpu" in text


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="lowers for a device that is not there")
def test_auto_is_pallas_on_a_gpu_that_supports_it():
    assert uses_pallas(simple, "auto", "cuda")
    assert not uses_pallas(simple, "xla", "cuda")
    assert not uses_pallas(simple, "auto", "cpu")
    assert not uses_pallas(simple, "auto", "tpu")


def test_auto_leaves_a_large_network_to_xla_unless_it_loops_or_looks_up():
    weights = np.linspace(0, 1, 600, dtype=np.float32).reshape(3, 200)
    network = lambda p, w: jax.nn.relu(p * w @ weights) @ weights[0]
    assert not uses_pallas(network, "auto", "cuda", "NVIDIA H100")
    assert uses_pallas(network, "pallas", "cuda", "NVIDIA H100")
    looks_up = lambda p, w: jax.numpy.take(weights, network(p, w).astype(int), mode="clip") * p
    assert uses_pallas(looks_up, "auto", "cuda", "NVIDIA H100")
    loops = lambda p, w: jax.lax.fori_loop(0, 999, lambda _, x: jax.lax.sin(x), network(p, w))
    assert uses_pallas(loops, "auto", "cuda", "NVIDIA H100")


def test_an_old_gpu_gets_xla_or_an_error():
    assert not uses_pallas(simple, "auto", "cuda", "Tesla T4")
    with pytest.raises(Unsupported, match=r'no Pallas compiler.*backend="auto"'):
        uses_pallas(simple, "pallas", "cuda", "Tesla T4")


def test_an_operation_that_pallas_lacks_warns_only_on_a_gpu():
    assert not uses_pallas(special, "auto", "cpu")
    with pytest.warns(UserWarning, match=r'digamma.*backend="xla"') as caught:
        assert not uses_pallas(special, "auto", "cuda")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_operation_that_pallas_lacks_is_an_error_if_pallas_was_asked_for(platform):
    with pytest.raises(Unsupported, match=r'digamma.*backend="auto"'):
        uses_pallas(special, "pallas", platform)


def test_a_refusal_while_tracing_falls_back_too(monkeypatch):
    def refuse(*_, **__):
        raise Unsupported("the grid is too large")

    monkeypatch.setattr(pallas, "forward", refuse)
    monkeypatch.setattr(pallas, "backward", refuse)
    with pytest.warns(UserWarning, match="the grid is too large"):
        assert not uses_pallas(lambda p, w: p + w[0], "auto", "cuda")
