import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_exact_values_and_the_sigmoids_slope(dtype, x64):
    x = jnp.array([-np.inf, -40, -1, -0.0, 0, 1e-20, 2, 40, np.inf], dtype)
    y, slope = jax.jvp(fd.decide, (x,), (jnp.ones_like(x),))
    assert (y.tolist(), y.dtype, slope.dtype) == ([0] * 5 + [1] * 4, x.dtype, x.dtype)
    want = 0.25 / np.cosh(np.asarray(x, "float64") / 2) ** 2
    np.testing.assert_allclose(np.asarray(slope, "float64"), want, 4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("x", [-1.5, 0.0, 0.7])
def test_higher_derivatives_are_the_sigmoids(x):
    ours, theirs = jax.grad(fd.decide), jax.grad(jax.nn.sigmoid)
    for _ in range(2):
        ours, theirs = jax.grad(ours), jax.grad(theirs)
        np.testing.assert_allclose(ours(x), theirs(x), atol=1e-6)


def test_integers_give_floats_and_bools_are_refused():
    assert fd.decide(np.array([-1, 2])).dtype == jnp.float32
    with pytest.raises(TypeError, match="already lost its derivative"):
        fd.decide(jnp.ones(2) > 0)
