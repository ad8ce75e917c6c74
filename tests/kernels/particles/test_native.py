"""What only the native backend has: blocks that threads share, and what it cannot compile."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functad as fd
from functad.codegen import Unsupported, native
from functad.kernels.particles._transfer import Transfer
from functad.kernels.particles.native import _blocks, _kernel
from tests.kernels.native.guarded import compile_guarded
from tests.kernels.particles import reference
from tests.kernels.particles.reference import random_corners
from tests.kernels.reference import assert_close, normal, value_and_gradients

pytestmark = pytest.mark.cpu


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 70)), min_size=1, max_size=3))
def test_blocks_of_one_colour_never_touch_one_cell(axes):
    window, grid = zip(*axes, strict=True)
    blocks = _blocks.Blocks.of(Transfer(None, (), (), window, grid, "wrap", "native"), 10**6, 256)
    for axis, width, count in blocks.cuts if blocks else ():
        touched = [set() for _ in range(count)]
        for corner, offset in itertools.product(range(grid[axis]), range(window[axis])):
            touched[min(corner // width, count - 1)].add((corner + offset) % grid[axis])
        for colour in (touched[::2], touched[1::2]):
            assert sum(map(len, colour)) == len(set().union(*colour))


def spread(forms, at, shape, **options):
    fun = forms.to_grid(lambda _, x: x * x, size=(3, 2), boundary="wrap", **options)
    return jax.jit(lambda x: fun(None, x, at=at, shape=shape))


@pytest.mark.parametrize(("boundary", "count"), [("wrap", 2100), ("edge", 1030), ("zero", 3)])
def test_between_guard_pages_and_with_tasks_in_any_order(monkeypatch, boundary, count):
    monkeypatch.setattr(_kernel, "compile_kernel", compile_guarded)
    monkeypatch.setattr(_blocks, "_PER_BLOCK", 64)
    monkeypatch.setattr(_blocks, "_PER_CHUNK", 500)
    at, args = random_corners(count, (9, 11)), (normal(3), normal(count, 5), normal(9, 11, 3))
    at[:2] = [[-(2**31), 2**31 - 1], [2**31 - 1, 4]]

    def run(forms):
        sample = forms.from_grid(lambda w, x, g: x * (g @ w).sum(), size=(3, 2), boundary=boundary)
        return value_and_gradients(functools.partial(sample, at=at))(*args)

    assert_close(run(fd), run(reference))


def test_every_run_gives_the_same_bits():
    at, x = random_corners(50_000, (32, 32)), normal(50_000, 3, 2)
    run = spread(fd, at, (32, 32), backend="native")
    assert len({np.asarray(run(x)).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize(("vector_bytes", "dtype"), [(16, "float64"), (64, "float32")])
def test_other_vector_widths(x64, vector_bytes, dtype):
    at, x = random_corners(2001, (9, 9)), normal(2001, 3, 2, 3, dtype=dtype)
    with native.use_target(dataclasses.replace(native.host(), vector_bytes=vector_bytes)):
        got = spread(fd, at, (9, 9), backend="native")(x)
    assert_close(got, spread(reference, at, (9, 9))(x))


def per_particle(fun, x, backend):
    sample = fd.from_grid(lambda _, x, window: fun(x), size=(1,), backend=backend)
    return sample(None, x, np.ones(1), at=np.zeros((len(x), 1), np.int32))


def test_small_linear_algebra():
    def solves(a):
        right = jax.lax.linalg.triangular_solve(a + 4 * jnp.eye(4), a[:2], lower=True)
        factors = jnp.linalg.cholesky(jnp.stack([a @ a.T + jnp.eye(4), a - 9]))
        return (
            jnp.linalg.slogdet(a),
            jnp.linalg.solve(a, a[0]),
            right,
            jnp.nan_to_num(factors, nan=7),
        )

    a = normal(9, 4, 4)
    assert_close(per_particle(solves, a, "native"), jax.jit(jax.vmap(solves))(a), 1e-4)


def test_an_svd_falls_back_and_says_what_to_do():
    a = normal(5, 3, 3)
    with pytest.warns(UserWarning, match=r"`svd`.*compute that before the call"):
        assert_close(per_particle(jnp.linalg.svdvals, a, "auto"), jnp.linalg.svdvals(a))
    with pytest.raises(Unsupported, match="`svd`"):
        per_particle(jnp.linalg.svdvals, a, "native")


def test_auto_is_native_on_a_cpu_unless_exported():
    x = normal(5, 3, 2)
    run = spread(fd, random_corners(5, (4, 4)), (4, 4))
    assert "@functad_" in run.trace(x).lower(lowering_platforms=("cpu",)).as_text()
    assert "@functad_" not in jax.export.export(run, platforms=["cpu"])(x).mlir_module()
