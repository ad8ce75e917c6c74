"""Choosing a launcher, lowering for CUDA with no GPU, and what is refused."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from functad.codegen import Unsupported
from functad.core import compat, equations
from functad.kernels import pallas
from functad.kernels.pallas import _devices
from functad.kernels.pallas._mosaic import Mosaic
from tests.kernels.pallas.cases import CASES, NETWORK, PRODUCT, WIDE, Case, both_passes, triton

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend")


def pretend(name):
    device = jax.sharding.AbstractDevice(name, None, "cuda")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@pytest.mark.parametrize("launcher", ["mosaic", "triton"])
@pytest.mark.parametrize("name", ["diffusion", "library", "integers", "steps", "bfloat16", *WIDE])
def test_kernels_lower_for_cuda(launcher, name, kept_products):
    launcher = Mosaic if launcher == "mosaic" else triton().Triton
    if launcher is Mosaic and jax.default_backend() == "gpu" and pallas.choose_target() != Mosaic():
        pytest.skip("Mosaic GPU does not support this machine's GPU")
    run, args, _ = both_passes((CASES | WIDE)[name], launcher())
    with pretend("NVIDIA H100"):
        text = jax.jit(run).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("mosaic_gpu" if launcher is Mosaic else "triton") >= 2
    assert "stablehlo.scatter" not in text  # XLA would use atomics for one.


@pytest.mark.parametrize(
    ("capability", "mosaic_from", "expected"),
    [
        ("7.5", (8, 0), None),
        ("8.0", (8, 0), Mosaic()),
        ("8.9", (9, 0), "triton"),
        ("9.0", (9, 0), Mosaic()),
        ("gfx942", (8, 0), None),
    ],
)
def test_a_device_gets_a_launcher_that_supports_it(monkeypatch, capability, mosaic_from, expected):
    expected = triton().Triton() if expected == "triton" else expected
    monkeypatch.setattr(_devices.compat, "MOSAIC_FROM", mosaic_from)
    assert pallas.choose_target(types.SimpleNamespace(compute_capability=capability)) == expected


def test_an_abstract_device_goes_by_its_name():
    older = Mosaic() if compat.MOSAIC_FROM <= (8, 0) else triton().Triton()
    for name, expected in {"Tesla T4": None, "NVIDIA A100-SXM4-40GB": older}.items():
        with pretend(name):
            assert pallas.choose_target() == expected
    assert pallas.choose_target(jax.devices("cpu")[0]) is None


def test_the_network_needs_under_12_volumes_of_temporary_memory():
    cell, shared, _ = NETWORK.build()
    x = jax.ShapeDtypeStruct((64, 64, 64), np.float32)
    back = lambda x: pallas.backward(cell, shared, [x], [x], [True] * 4, target=Mosaic())
    kernels = [
        e
        for e in equations(jax.make_jaxpr(back)(x))
        if "grid_mapping" in e.params or "meshes" in e.params
    ]
    written = sum(var.aval.size for eqn in kernels for var in eqn.outvars) / x.size
    assert 9 < written < 12  # The gradient itself included.


@pytest.mark.parametrize(
    ("fun", "message"),
    [
        (lambda x: lax.lgamma(x), r"`lgamma`, at .*test_targets.py"),
        (lambda x: jnp.fft.fft(x).real, "complex64|fft"),
        (lambda x: lax.while_loop(lambda s: s < 9, lambda s: s + 1, x[0]), "`while`"),
        (lambda x: x.at[0].apply(jnp.sin), "apply"),
        (lambda x: jnp.ones((300, 300)) * x[0], r"too large.*\(300, 300\)"),
        (lambda x: jnp.sin(jnp.arange(4000.0) * x[0]).sum(), "too large.*operations"),
    ],
)
def test_what_cannot_be_compiled_is_named(fun, message):
    with pytest.raises(Unsupported, match=message):
        pallas.check(Case(fun).build()[0], pallas.INTERPRET)


@pytest.mark.parametrize(("grid", "channels"), [(2**31, ()), (2**29, (4,))])
def test_arrays_beyond_32_bit_offsets_are_refused(grid, channels):
    cell, _, _ = PRODUCT.but(fun=jnp.sum, shared=(), fields=(channels,)).build()
    x, out = (jax.ShapeDtypeStruct((grid, *c), np.float32) for c in (channels, ()))
    with pytest.raises(Unsupported, match="32-bit offsets"):
        jax.eval_shape(lambda x: pallas.forward(cell, [], [x], target=Mosaic()), x)
    with pytest.raises(Unsupported, match="32-bit offsets"):
        back = lambda x, out: pallas.backward(cell, [], [x], [out], [True], target=Mosaic())
        jax.eval_shape(back, x, out)


def test_the_error_functions_that_triton_lacks(x64):
    x = np.linspace(-5, 5, 401, dtype=np.float32)
    for ours, exact in ((triton().erf, math.erf), (triton().erfc, math.erfc)):
        np.testing.assert_allclose(jax.jit(ours)(x), list(map(exact, x)), rtol=3e-6)
    with pytest.raises(Unsupported, match="`erf` in float64"):
        pallas.check(Case(lax.erf, dtype=np.float64).build()[0], triton().Triton())
