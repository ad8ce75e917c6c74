"""The plain JAX form of a stencil, which defines the answer, and the checker that uses it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd

BOUNDARIES = ["zero", "edge", "reflect", "wrap"]


def plain(cell, radius, boundary="zero"):
    """Builds every window and maps the cell over them."""
    ndim, window = len(radius), tuple(2 * r + 1 for r in radius)

    def windows(x):
        grid, channels = x.shape[:ndim], x.shape[ndim:]
        widths = [(r, r) for r in radius] + [(0, 0)] * len(channels)
        x = jnp.pad(x, widths, "constant" if boundary == "zero" else boundary)
        index = np.indices(grid).reshape(ndim, -1, 1) + np.indices(window).reshape(ndim, 1, -1)
        return x[tuple(index)].reshape(-1, *window, *channels)

    def run(shared, *fields):
        out = jax.vmap(functools.partial(cell, shared))(*map(windows, fields))
        return jax.tree.map(lambda y: y.reshape(fields[0].shape[:ndim] + y.shape[1:]), out)

    return run


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def is_float(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def value_and_gradients(f):
    """`args -> f(*args), gradients`, for a cotangent that differs from entry to entry."""

    def loss(*args):
        out = f(*args)
        floats = zip(itertools.count(), filter(is_float, jax.tree.leaves(out)))
        return sum((y * normal(*y.shape, seed=i)).sum() for i, y in floats), out

    def run(*args):
        both = jax.grad(loss, range(len(args)), has_aux=True, allow_int=True)
        gradients, out = both(*args)
        return out, [g for g in jax.tree.leaves(gradients) if g.dtype != jax.dtypes.float0]

    return jax.jit(run)


def assert_close(got, want, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.complex128), np.asarray(b, np.complex128)
        scale = max(1, np.abs(b).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def check(cell, *args, radius, boundary="zero", backend="auto", tolerance=2e-5):
    """The stencil's values and all its gradients equal those of the plain form."""
    ours = fd.stencil(cell, radius=radius, boundary=boundary, backend=backend)
    want = value_and_gradients(plain(cell, radius, boundary))(*args)
    assert_close(value_and_gradients(ours)(*args), want, tolerance)
