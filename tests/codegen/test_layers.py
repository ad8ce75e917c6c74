"""The kernels of a map's layers agree with NumPy and stay inside their buffers."""

import dataclasses

import jax
import numpy as np
import pytest

from functad.codegen import native
from functad.codegen.native import _layers
from tests.kernels.native.guarded import compile_guarded
from tests.kernels.reference import assert_close, normal

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setattr(_layers, "compile_kernel", compile_guarded)
    monkeypatch.setattr(_layers, "_TASK_PRODUCTS", 1)
    monkeypatch.setattr(_layers, "_TASK_ENTRIES", 64)
    for name in ("_times_matrix", "_outer_products", "_sum_rows"):
        monkeypatch.setattr(_layers, name, getattr(_layers, name).__wrapped__)


@pytest.mark.parametrize(
    ("count", "inner", "across", "dtype", "vector_bytes"),
    [
        (1, 1, 1, "f4", 16),
        (3, 7, 130, "f4", 64),
        (601, 69, 64, "f4", 64),
        (77, 13, 37, "f4", 32),
        (259, 30, 19, "f8", 32),
    ],
)
def test_products_and_sums(x64, count, inner, across, dtype, vector_bytes):
    x, y = normal(count, inner, dtype=dtype), normal(count, across, seed=1, dtype=dtype)
    w = normal(inner, across, seed=2, dtype=dtype)
    size = count // 3 + 1
    ids = np.random.default_rng(0).choice([-(2**31), -1, *range(size + 1), 2**31 - 1], count)
    sums = ((np.arange(size)[:, None] == ids) @ y).astype(dtype)

    def run(x, y, w, ids):
        products = native.rows_times_matrix(x, w), native.sum_outer_products(x, y)
        return *products, native.sum_rows(y, ids, size)

    target = dataclasses.replace(native.host(), vector_bytes=vector_bytes)
    with native.use_target(target):
        got = jax.jit(run)(x, y, w, ids.astype(np.int32))
    assert_close(got, (x @ w, x.T @ y, sums), 1e-5 if dtype == "f4" else 1e-13)
