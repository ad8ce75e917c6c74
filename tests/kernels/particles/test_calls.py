"""A call that is wrong names the cause and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd

AT, X, GRID = np.zeros((4, 2), np.int32), np.ones(4, np.float32), np.ones((5, 5), np.float32)


def spread(fun=lambda params, p: jnp.ones((2, 2)), particles=X, at=AT, shape=(5, 5), **options):
    return fd.to_grid(fun, **{"size": (2, 2)} | options)(None, particles, at=at, shape=shape)


def sample(*grids, fun=lambda params, p, velocity: velocity[0, 0]):
    return fd.from_grid(fun, size=(2, 2))(None, X, *grids, at=AT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: spread(at=AT * 1.0), TypeError, r"integer position.*jnp.floor"),
        (lambda: spread(at=[[0, 0]]), TypeError, r"Pass an integer array"),
        (lambda: spread(at=AT.T), ValueError, r"shape \(2, 4\).*\(particles, 2\)"),
        (lambda: spread(particles={"m": X[:3]}), ValueError, r"p\['m'\] is .* 4 particles"),
        (lambda: spread(particles=(X, 1.0)), ValueError, r"p\[1\] .* first argument"),
        (lambda: spread(lambda _, p: {"m": p}), ValueError, r"result\['m'\] .* not a window"),
        (lambda: spread(lambda _, p: None), TypeError, "returns no array"),
        (lambda: spread(lambda _, p: jnp.ones((2, 2), bool)), TypeError, "cannot be summed"),
        (lambda: spread(lambda p: p), TypeError, "even if that is None"),
        (lambda: spread(lambda _, p: p if p else -p), TypeError, "jnp.where"),
        (lambda: spread(lambda _, p: jax.debug.print("{}", p)), TypeError, "side effect"),
        (lambda: spread(shape=(5, 5, 3)), ValueError, "leave out the channels"),
        (lambda: spread(shape=(5, 0)), ValueError, "from 1 to"),
        (lambda: spread(shape=(5, 5.0)), TypeError, "must hold integers"),
        (lambda: spread(size=2), ValueError, "Add ndim"),
        (lambda: spread(size=(2, 0)), ValueError, "1 or more"),
        (lambda: spread(size=(2, 2), ndim=3), ValueError, "one size a grid axis"),
        (lambda: spread(boundary="reflect"), ValueError, "Unknown boundary"),
        (lambda: spread(backend="cuda"), ValueError, "Unknown backend"),
        (lambda: sample(), TypeError, "got no grid"),
        (lambda: sample(X), ValueError, "velocity is .* too few axes"),
        (lambda: sample([GRID, GRID[1:]]), ValueError, r"velocity\[1\] is on the grid \(4, 5\)"),
        (lambda: sample(GRID, fun=lambda _, p, w: w[2, 0]), IndexError, "Index 2 is outside"),
    ],
)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
