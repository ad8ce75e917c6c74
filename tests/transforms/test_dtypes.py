"""Tangents and cotangents of every float dtype keep their value, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd

DTYPES = ["float8_e4m3fn", "bfloat16", "float16", "float32", "complex64"]


def identity(x):
    return x


def cotangent(x, given):
    return fd.vjp(identity, x)[1](given)[0]


def tangent(x, given):
    return fd.jvp(identity, (x,), (given,))[1]


@pytest.mark.parametrize("through", [cotangent, tangent])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_python_number_is_rounded_or_refused(dtype, through):
    info = jnp.finfo(dtype)
    exponents = np.random.default_rng(0).uniform(-12, 12, 8)
    for number in [*(float(10**e) for e in exponents), 0, 3, 2**70, -1e39, 1e-50, 0.1]:
        if number == 0 or float(info.smallest_normal) <= abs(number) <= float(info.max):
            found = through(jnp.ones((), dtype), number)
            assert found.dtype == dtype
            assert complex(found) == pytest.approx(number, rel=float(info.eps), abs=0)
        else:
            with pytest.raises(ValueError, match=f"outside the range of {dtype}"):
                through(jnp.ones((), dtype), number)


@pytest.mark.parametrize("through", [cotangent, tangent])
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_array_of_another_dtype_is_refused(dtype, through):
    for other in {*DTYPES, "int32", "bool"} - {dtype}:
        with pytest.raises(TypeError, match="Cast it"):
            through(jnp.ones(2, dtype), jnp.ones(2, other))


def test_a_traced_number_is_checked_as_the_program_runs():
    compiled = fd.jit(cotangent)
    assert compiled(jnp.float16(1), 0.5) == 0.5
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the range"):
        jax.block_until_ready(compiled(jnp.float16(1), 1e-9))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_terms_of_a_custom_rule_are_summed_in_float32(dtype):
    total = fd.custom_jvp(lambda a, b, c: a + b + c)
    total.defjvps(*[lambda t, *_: t] * 3)
    tangents = [dtype(x) for x in (4096, 1, -4096)]
    found = fd.jvp(total, [dtype(0)] * 3, tangents)[1]
    assert (found, found.dtype) == (1, dtype)
