"""Native kernels agree with plain JAX, stay inside their buffers, and compile once."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.codegen import Unsupported, native
from functad.kernels import _dispatch
from functad.kernels.native import _backend, _layout, _plan
from tests.kernels.native.cells import CELLS, automaton, curve
from tests.kernels.native.guarded import compile_guarded
from tests.kernels.pallas.cases import CASES
from tests.kernels.reference import assert_close, check, normal, plain, value_and_gradients
from tests.kernels.test_properties import random_case

pytestmark = pytest.mark.cpu


@pytest.fixture
def small_guarded_blocks(monkeypatch):
    """Small grids get many blocks and tasks, which run between guard pages."""
    monkeypatch.setattr(_plan, "_WORTH_THREADS", 0)
    monkeypatch.setattr(_plan, "_EACH_BLOCK", 1)
    monkeypatch.setattr(_layout, "_RINGS_BYTES", 1)
    monkeypatch.setattr(_backend, "compile_kernel", compile_guarded)
    monkeypatch.setattr(_backend, "_compile", _backend._compile.__wrapped__)


@pytest.fixture
def modules(monkeypatch):
    """The job and the shape of each kernel that is asked for."""
    found, real = [], _backend._compile
    monkeypatch.setattr(_backend, "_compile", lambda *args: found.append(args) or real(*args))
    return found


@pytest.mark.parametrize("name", CELLS)
def test_loops_lookups_and_products(name, small_guarded_blocks):
    cell, radius, args = CELLS[name]
    check(cell, *args, radius=radius, boundary="edge", backend="native")


@pytest.mark.parametrize(
    "name",
    ["library", "steps", "moves", "lookups", "integers", "median", "custom rule", "channels"],
)
def test_the_cells_of_the_gpu_kernels(name):
    case = CASES[name]
    _, shared, fields = case.build()
    own = shared[len(shared) - len(case.shared) :]
    cell = lambda p, *windows: case.fun(*p, *windows)
    check(cell, own, *fields, radius=case.radius, boundary=case.boundary, backend="native")


@pytest.mark.parametrize("seed", range(9))
def test_random_cells_in_many_blocks_at_each_vector_width(seed, small_guarded_blocks):
    cell, (p, *fields), radius, boundary = random_case(seed + 40, depth=1, widest=2)
    rng = np.random.default_rng(seed)
    grid = [int(rng.integers(3, n)) for n in ([400], [30, 200], [14, 30, 40])[len(radius) - 1]]
    fields = [normal(*grid, *x.shape[len(grid) :], seed=i) for i, x in enumerate(fields)]
    target = dataclasses.replace(native.host(), vector_bytes=(16, 32, 64)[seed // 3 % 3])
    with native.use_target(target):
        check(cell, p, *fields, radius=radius, boundary=boundary, backend="native", tolerance=1e-4)


@pytest.mark.parametrize("grid", [(3, 70, 129), (4, 40, 512), (3, 20, 1100)])
def test_long_rows_in_three_dimensions(grid, monkeypatch):
    monkeypatch.setattr(_backend, "compile_kernel", compile_guarded)
    monkeypatch.setattr(_backend, "_compile", _backend._compile.__wrapped__)
    monkeypatch.setattr(_plan, "_WORTH_THREADS", np.inf)  # So blocks are as large as they may be.

    def cell(p, u):
        return jnp.tanh(p * u[0, 1, 2] * u[2, 0, 1]) + u[1, 2, 0] * u[1, 1, 1]

    check(cell, 0.7, normal(*grid), radius=(1, 1, 1), boundary="wrap", backend="native")


@pytest.mark.parametrize(
    ("boundary", "grid"),
    [
        ("zero", (21, 19, 37)),
        ("edge", (40, 35)),
        ("reflect", (17, 22, 9)),
        ("wrap", (30, 290)),
        ("symmetric", (300,)),
    ],
)
def test_a_network_deposits_its_gradients(boundary, grid, small_guarded_blocks):
    radius = (1, 1, 1) if len(grid) == 3 else (1, 6)[-len(grid) :]
    entries = np.prod(np.multiply(radius, 2) + 1)

    def cell(p, u, v):
        return jnp.tanh(u.ravel() @ p).sum() * v.mean()  # The second field's gradient is one cut.

    fields = normal(*grid, seed=1), normal(*grid, seed=2)
    p = normal(entries, 8) / 5
    check(cell, p, *fields, radius=radius, boundary=boundary, backend="native", tolerance=1e-4)


@pytest.mark.parametrize("boundary", ["wrap", "symmetric"])
def test_a_radius_far_beyond_the_grid(boundary, small_guarded_blocks):
    cell = lambda p, w: jnp.sin(w[0, 3] * p) * w[14, 18] + w[7, 0]
    check(cell, 0.7, normal(3, 2), radius=(7, 9), boundary=boundary, backend="native")


def test_wild_indices_touch_nothing_outside(small_guarded_blocks):
    def cell(table, x, i):
        unchecked = table.at[i[1]].get(mode="promise_in_bounds")
        return unchecked * x[i[0]], table[x[1].astype(int)]

    x = jnp.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 5, 1, 2, 3])
    i = jnp.array([-(2**31), 2**31 - 1, -1, 40, 41, -41, 0, 7, 2**30])
    f = fd.stencil(cell, radius=(1,), backend="native")
    (_, read), (gradient, _) = value_and_gradients(f)(jnp.arange(40.0), x, i)
    assert_close(read, jnp.arange(40.0)[x.astype(int)])
    assert gradient.shape == (40,)


def test_a_loop_does_not_run_where_its_result_is_not_used():
    def cell(p, w):
        def steps(dt):
            return jax.lax.while_loop(lambda t: t < 1, lambda t: t + dt, 0.0)

        return [jax.lax.cond(dt > 0, steps, lambda _: -1.0, dt) for dt in (p, w[0])]

    shared, own = fd.stencil(cell, radius=(0,), backend="native")(0.0, jnp.array([0, 0.75, -1]))
    assert (shared.tolist(), own.tolist()) == ([-1, -1, -1], [-1, 1.5, -1])


def test_the_larger_and_the_smaller_keep_nan_and_the_sign_of_zero():
    def cell(_, a, b):
        pairs = [(a[0], b[0]), (a[0], 0.0), (0.0, a[0]), (a[0], -0.0), (np.nan, a[0]), (1.0, a[0])]
        return jnp.stack([f(x, y) for x, y in pairs for f in (jnp.maximum, jnp.minimum)])

    a, b = (x.ravel() for x in np.meshgrid(*[np.float32([0, -0.0, 1, -1, np.nan])] * 2))
    got = fd.stencil(cell, radius=(0,), backend="native")(None, a, b)
    want = plain(cell, (0,))(None, a, b)
    np.testing.assert_array_equal(1 / got, 1 / want)


def test_top_k_ranks_zero_above_minus_zero():
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, 1, -1]), 64)
    cell = lambda _, w: jax.lax.top_k(w, 3)[1]
    got = fd.stencil(cell, radius=(2,), backend="native")(None, x)
    np.testing.assert_array_equal(got, plain(cell, (2,))(None, x))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_floats(dtype):
    cell, radius, args = CELLS["automaton"]
    smooth = lambda p, w: jnp.tanh(cell(p, w)) * jnp.exp(w[0]) + jnp.log1p(w[2] ** 2)
    with jax.enable_x64(dtype == np.float64):
        args = jax.tree.map(lambda x: jnp.asarray(x / 2, dtype), args)
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(dtype, np.float32)), args)
        got = value_and_gradients(fd.stencil(smooth, radius=radius, backend="native"))(*args)
        want = value_and_gradients(plain(smooth, radius))(*wide)
        want = jax.tree.map(lambda x: x.astype(dtype), want)
        assert_close(got, want, 1e-13 if dtype == np.float64 else 0.05)


def test_half_floats_are_summed_in_float32_and_compared_as_rounded():
    f = fd.stencil(lambda p, w: (p * w[0], w[1] + 1 / 512 > 1), radius=(1,), boundary="wrap")
    ones = jnp.ones(70_000, jnp.bfloat16)
    gradient = jax.grad(lambda p: f(p, ones)[0].sum(dtype=np.float32))(jnp.bfloat16(1))
    assert gradient == jnp.bfloat16(70_000)
    assert not f(jnp.bfloat16(1), ones)[1].any()


def test_a_sum_over_millions_of_cells_loses_no_digits():
    f = fd.stencil(lambda p, w: p * w[0, 0], radius=(0, 0), backend="native")
    gradient = jax.grad(lambda p: f(p, jnp.full((2000, 2000), 0.1)).sum())(1.0)
    assert gradient == pytest.approx(4e5, rel=1e-5)


THREADS = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, functad as fd
f = fd.stencil(lambda p, w: jax.numpy.tanh(w.ravel() @ p).sum(), radius=(1, 1), boundary="wrap")
rng = np.random.default_rng(0)
args = rng.normal(size=(9, 12)).astype("f"), rng.normal(size=(300, 301)).astype("f")
y, pullback = jax.vjp(f, *args)
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in (y, *pullback(y)))).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the cores by their affinity")
def test_the_same_bits_on_one_core_and_on_all():
    runs = [[sys.executable, "-c", THREADS, cores] for cores in ("1", "1000")]
    assert len({subprocess.check_output(run) for run in runs}) == 1


@pytest.mark.parametrize(
    ("target", "register"), [(native.AVX2, "ymm"), (native.AVX512, "zmm"), (native.NEON, ".4s")]
)
def test_kernels_compile_for_each_cpu(target, register, modules):
    (p, x), (q, _) = CELLS["automaton"][2], CELLS["curve"][2]
    cell = lambda p, w: curve(p[1], automaton(p[0], w)[:3])
    value_and_gradients(fd.stencil(cell, radius=(1,), backend="native")).lower((p, q), x)
    job, shape = modules[-1]
    shape = dataclasses.replace(shape, target=target, lanes=target.vector_bytes // 4)
    assert register in native.assembly(_backend.write(job, shape)[0], target)


def test_an_equal_cell_is_compiled_once_for_all_grids_and_boundaries():
    def run(size, boundary):
        f = fd.stencil(lambda p, w: jnp.sin(p * w[0]) - 0.37 * w[2], radius=(1,), boundary=boundary)
        value_and_gradients(f)(0.5, normal(size))
        return native.compilations()

    before = native.compilations()
    assert run(100, "edge") == run(77, "wrap") == before + 2


def test_loops_lookups_and_products_are_not_unrolled(modules):
    for name, operation in [("nested loops", "loop"), ("curve", "item"), ("automaton", "matmul")]:
        cell, radius, args = CELLS[name]
        value_and_gradients(fd.stencil(cell, radius=radius, backend="native")).lower(*args)
        for job, _ in modules[-2:]:
            assert f"= {operation}" in str(job.program)
            assert len(job.program.nodes()) < 400


def test_neighbours_compute_a_common_value_once(modules):
    cell = lambda p, w: jnp.exp(p * w).sum() * jnp.tanh(w[1:, 1] - w[:-1, 1]).prod()
    check(cell, 0.3, normal(5, 21), radius=(1, 1), boundary=1.5, backend="native")
    for job, _ in modules:
        assert {"exp": 9, "tanh": 2}.items() <= {c.node.op: len(c.uses) for c in job.common}.items()


def test_integers_that_a_cell_closes_over_are_constant_indices(modules):
    picks = np.array([0, 8, 3])
    check(lambda p, w: p * w.ravel()[picks], 2.0, normal(4, 9), radius=(1, 1), backend="native")
    assert all("item" not in str(job.program) for job, _ in modules)


def test_a_cell_that_is_too_large_falls_back_and_says_why():
    cell, x = lambda _, w: jnp.sin(w[1] * jnp.arange(1000)).mean(), normal(5)
    with pytest.warns(UserWarning, match='too large.*instructions.*backend="xla"') as caught:
        assert_close(fd.stencil(cell, radius=(1,))(None, x), plain(cell, (1,))(None, x), 1e-3)
    assert caught[0].filename == __file__


def test_an_operation_that_the_compiler_lacks_is_left_to_xla_or_named():
    cell, x = lambda _, w: jax.lax.digamma(w[1] ** 2), normal(5)
    assert_close(fd.stencil(cell, radius=(1,))(None, x), plain(cell, (1,))(None, x))
    with pytest.raises(Unsupported, match=r"`digamma`, at .*test_native.py"):
        fd.stencil(cell, radius=(1,), backend="native")(None, x)


def test_without_llvm_auto_warns_once(monkeypatch, request):
    def refuse():
        raise Unsupported("llvmlite is too old")

    monkeypatch.setattr(native, "host", refuse)
    _dispatch.has_llvm.cache_clear()
    request.addfinalizer(_dispatch.has_llvm.cache_clear)
    with pytest.warns(UserWarning, match="llvmlite is too old") as caught:
        check(lambda p, w: p * w[0] ** 3, 2.0, normal(5), radius=(1,))
    assert len(caught) == 1


def test_an_exported_program_holds_no_machine_code():
    f = fd.stencil(lambda p, w: p * w[0] * w[2], radius=(1,))
    step, args = value_and_gradients(f), (2.0, normal(9))
    assert "custom_call @functad" in step.lower(*args).as_text()
    exported = jax.export.export(step, platforms=["cpu"])(*args)
    assert "custom_call @functad" not in exported.mlir_module()
    assert_close(exported.call(*args), step(*args))
