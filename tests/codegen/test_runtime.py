"""Hand-written kernels, called through XLA."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import ir

from functad.codegen import Unsupported, native
from functad.codegen.native import _abi, _target

pytestmark = pytest.mark.cpu

PTR, I64, F32 = ir.PointerType(), ir.IntType(64), ir.FloatType()
N = 64


def start(buffers):
    module = ir.Module()
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [PTR, I64, I64, PTR]), "task")
    b = ir.IRBuilder(task.append_basic_block())
    slots = [b.gep(task.args[0], [I64(i)], source_etype=PTR) for i in range(buffers)]
    return b, [b.load(slot, typ=PTR) for slot in slots], *task.args[1:]


def mirror_module(function="fabsf"):
    """Phase 0 sets `y += f(x)`, by way of the scratch, and later phases set `z = y[::-1]`."""
    b, (x, _, y, z), phase, index, scratch = start(4)
    at = lambda p, i: b.gep(p, [i], source_etype=F32)
    f = ir.Function(b.module, ir.FunctionType(F32, [F32]), function)
    with b.if_else(b.icmp_signed("==", phase, I64(0))) as (first, later):
        with first:
            b.store(b.call(f, [b.load(at(x, index), typ=F32)]), scratch, align=64)
            total = b.fadd(b.load(at(y, index), typ=F32), b.load(scratch, typ=F32))
            b.store(total, at(y, index))
        with later:
            b.store(b.load(at(y, b.sub(I64(N - 1), index)), typ=F32), at(z, index))
    b.ret_void()
    return b.module


def mirror(x, y, function="fabsf", scratch=4, **options):
    kernel = native.compile_kernel(mirror_module(function), native.host())
    results = [jax.ShapeDtypeStruct((N,), "float32")] * 2
    return kernel([x, y], results, tasks=[N, 0, N], scratch=scratch, aliases={1: 0}, **options)[1]


def data(*shape):
    return np.random.default_rng(sum(shape)).standard_normal((*shape, N)).astype("float32")


@pytest.mark.parametrize("parallel", [False, True])
def test_phases_run_in_order(parallel):
    run = functools.partial(mirror, parallel=parallel)
    xs = data(300)
    got = jax.jit(lambda xs: jax.lax.map(lambda x: run(x, 2 * x), xs))(xs)
    np.testing.assert_array_equal(got, (abs(xs) + 2 * xs)[:, ::-1])


def test_an_aliased_operand_is_left_alone():
    y = jnp.ones(N)
    mirror(data(), y).block_until_ready()
    np.testing.assert_array_equal(y, 1)


@pytest.mark.parametrize("outer", [0, 3])
def test_nested_vmap_broadcasts(outer):
    x, y = data(outer), data(5)
    got = jax.vmap(jax.vmap(mirror, (None, 1)), (0, None))(x, y.T)
    np.testing.assert_array_equal(got, (abs(x)[:, None] + y)[..., ::-1])


def test_nested_vmap_without_aliases():
    b, (x, y, z), _, index, _ = start(3)
    total = b.fadd(b.load(b.gep(x, [index], source_etype=F32), typ=F32), b.load(y, typ=F32))
    b.store(total, b.gep(z, [index], source_etype=F32))
    b.ret_void()
    kernel = native.compile_kernel(b.module, native.host())
    add = lambda x, y: kernel([x, y], [jax.ShapeDtypeStruct((N,), "float32")], tasks=[N])[0]
    x, y = data(2, 3), data(2)[:, :5]
    got = jax.vmap(jax.vmap(jax.vmap(add, (None, 0)), (0, None)))(x, y)
    np.testing.assert_array_equal(got, x[:, :, None] + y[:, None, :, None])


def test_every_thread_flushes_denormals():
    x = np.full((500, N), 1e-40, "float32")
    assert not np.asarray(jax.jit(jax.vmap(mirror))(x, x)).view("int32").any()


def test_many_callers_share_the_pool():
    run = jax.jit(jax.vmap(mirror))
    x = jax.device_put(data(50), jax.devices("cpu")[0])  # Other threads have their own default.
    with ThreadPoolExecutor(8) as callers:
        for got in callers.map(lambda _: np.asarray(run(x, x)), range(200)):
            np.testing.assert_array_equal(got, (abs(x) + x)[:, ::-1])


def test_c_functions_resolve_or_are_refused():
    x = data()
    np.testing.assert_allclose(mirror(x, 0 * x, "atanf"), np.arctan(x)[::-1], rtol=1e-6)
    with pytest.raises(Unsupported, match="lacks `no_such_function`"):
        mirror(x, x, "no_such_function")


def test_too_much_scratch_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="scratch space"):
        mirror(data(), data(), scratch=2**70).block_until_ready()


def test_an_equal_module_is_compiled_once():
    first = native.compile_kernel(mirror_module(), native.host())
    count = native.compilations()
    assert native.compile_kernel(mirror_module(), native.host()) is first
    assert native.compilations() == count
    with native.use_target(replace(native.host(), vector_bytes=8)):
        assert native.compile_kernel(mirror_module(), native.host()) != first
    assert native.compilations() == count + 1


@pytest.mark.parametrize(
    ("target", "register"), [(native.AVX2, "ymm"), (native.AVX512, "zmm"), (native.NEON, ".4s")]
)
def test_cross_compiles_at_full_width(target, register):
    b, [x], *_ = start(1)
    vector = b.load(x, typ=ir.VectorType(F32, target.vector_bytes // 4))
    b.store(b.fmul(vector, vector), x)
    b.ret_void()
    assert register in native.assembly(b.module, target)


def test_code_for_another_cpu_is_not_loaded():
    other = native.NEON if native.host().is_x86 else native.AVX2
    with pytest.raises(Unsupported, match="cannot run"):
        native.compile_kernel(mirror_module(), other)


def test_an_unknown_ffi_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    with pytest.raises(Unsupported, match="cannot read the version"):
        _abi.version.__wrapped__()
    (tmp_path / "xla/ffi/api").mkdir(parents=True)
    text = "#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 4\n"
    (tmp_path / "xla/ffi/api/c_api.h").write_text(text)
    with pytest.raises(Unsupported, match=r"this jaxlib has 1\.4"):
        _abi.version.__wrapped__()


def test_a_missing_llvmlite_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    with pytest.raises(Unsupported, match="cannot use llvmlite"):
        _target.detect.__wrapped__()
