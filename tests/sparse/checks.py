"""The checker that every sparse gradient goes through."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd
from functad.core import equations

N = 37  # No other length in these tests is a multiple of it.


def table(*row, seed=0):
    return np.random.default_rng(seed).normal(size=(N, *row)).astype("f4")


def touched(rows):
    return [i for i in rows.indices.tolist() if i < rows.shape[0]]


def assert_rows(rows, dense):
    assert type(rows) is fd.Rows and rows.shape == dense.shape and rows.dtype == dense.dtype
    real, values = touched(rows), np.asarray(rows.values)
    padding = [rows.shape[0]] * (len(values) - len(real))
    assert rows.indices.tolist() == sorted(set(real)) + padding
    assert not values[len(real) :].any()
    got = np.zeros(rows.shape, values.dtype)
    got[real] = values[: len(real)]
    np.testing.assert_allclose(got, dense, rtol=2e-5, atol=2e-5)


def table_sized(jaxpr, e):
    """The equations that make an array with all of a table's elements."""
    whole = lambda shape: N in shape and math.prod(shape) >= e.size
    return [q for q in equations(jaxpr) if any(whole(v.aval.shape) for v in q.outvars)]


def check(f, e, *args, rows=None):
    """`f(table, *args)` has JAX's value and gradient, touches `rows`, and copies no table."""
    sparse = fd.value_and_grad(f, sparse=lambda e: e)
    both = lambda *xs: (sparse(*xs), jax.value_and_grad(f)(*xs))
    (value, got), (want_value, want) = jax.jit(both)(e, *args)
    np.testing.assert_allclose(value, want_value, rtol=2e-5, atol=2e-5)
    assert_rows(got, want)
    if rows is not None:
        assert touched(got) == rows
    if len(got.indices) < N:
        assert not table_sized(jax.make_jaxpr(sparse)(e, *args), e)
    return got


def check_derivatives(f, e):
    """The gradient of `f(table, scale)` has JAX's derivatives, for both, forward and in reverse."""
    direction = table(*e.shape[1:], seed=1)

    def derivatives(gradient, differentiate):
        def projected(e, scale):
            return jnp.vdot(gradient(e, scale), direction)

        tangent = jax.jvp(gradient, (e, 1.5), (direction, 2.0))[1]
        return tangent, *differentiate(projected, (0, 1))(e, 1.5)

    def sparse(e, scale):
        return fd.grad(f, sparse=lambda e: e)(e, scale).todense()

    # The reference is in forward mode: in reverse, JAX drops a clamped index's second derivative.
    got = jax.jit(lambda: derivatives(sparse, jax.grad))()
    want = jax.jit(lambda: derivatives(jax.grad(f), jax.jacfwd))()
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)
