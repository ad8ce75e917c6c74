"""Random cells, grids, radii and boundaries agree with plain JAX, and linear ones with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.kernels import _xla
from tests.kernels.reference import (
    BACKENDS,
    BOUNDARIES,
    assert_close,
    check,
    normal,
    value_and_gradients,
)
from tests.sampling import how_many

UNARY = [jnp.tanh, jnp.sin, jax.nn.relu, jax.nn.softplus, jax.nn.silu, lambda x: jnp.exp(-x * x)]
BINARY = [jnp.add, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(a > 0.1, a - b, 2 * b)]
# Each makes a scalar of three parameters and a vector.
REDUCTIONS = [
    lambda p, v: v.mean(),
    lambda p, v: (v + np.arange(v.size) / 7).max(),
    lambda p, v: jnp.tanh(v @ (normal(v.size, 3) / 2 * p)) @ p,
    lambda p, v: v.at[0].set(p[0]) @ v[::-1],
    lambda p, v: jax.lax.fori_loop(0, 2, lambda _, s: jnp.sin(s * p[1]) + v[-1], v[0]),
]


def random_boundary(rng, ndim):
    """One rule for all sides, or one for each."""
    if rng.random() < 0.3:
        return BOUNDARIES[rng.integers(len(BOUNDARIES))]
    rules = ["edge", "reflect", "symmetric", "zero", 1.5, -0.25]
    pairs = [tuple(rules[i] for i in rng.integers(len(rules), size=2)) for _ in range(ndim)]
    return tuple("wrap" if rng.random() < 0.3 else pair for pair in pairs)


def random_case(seed, *, depth, widest, extra_planes=0):
    """A cell that is a random expression, its arguments, its radius and its boundary."""
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    ndim = 1 + seed % 3
    radius = tuple(int(r) for r in rng.integers(0, widest + 1, ndim))
    count = int(rng.integers(1, 3))
    boundary = [random_boundary(rng, ndim) for _ in range(count)]
    grid = [int(rng.integers(1 + r * ("reflect" in str(boundary)), 8)) for r in radius]
    grid[0] += extra_planes
    channels = [pick([(), (), (2,), (2, 2)]) for _ in range(count)]

    def expression(depth):
        if depth:
            a, b, f, g = expression(depth - 1), expression(depth - 1), pick(UNARY), pick(BINARY)
            return lambda p, ws: g(f(a(p, ws)), b(p, ws))
        field, reduction, k = rng.integers(len(channels)), pick(REDUCTIONS), int(rng.integers(3))
        shape = (*(2 * r + 1 for r in radius), *channels[field])
        point = tuple(int(rng.integers(n)) for n in shape)
        if rng.random() < 0.4:
            return lambda p, ws: ws[field][point] * p[k]
        part = tuple(pick([i, i, slice(i, i + 2), slice(None, None, -2)]) for i in point)
        return lambda p, ws: reduction(p, ws[field][part].T.ravel())

    a, b = expression(depth), expression(depth - 1)

    def cell(p, *ws):
        x, y = a(p, ws), b(p, ws)
        return {"x": x, "pair": jnp.stack([y, x * y]), "sign": y > 0.05}

    fields = [normal(*grid, *c, seed=i) for i, c in enumerate(channels)]
    return cell, (normal(3, seed=seed), *fields), radius, boundary


@pytest.mark.parametrize("seed", range(how_many(4, 12)))
@pytest.mark.parametrize("backend", [backend for backend in BACKENDS if backend != "pallas"])
def test_random_cells(backend, seed, monkeypatch):
    monkeypatch.setattr(_xla, "CPU_BLOCK_BYTES", 2000 << seed % 5)  # Many blocks, or a few.
    planes = 11 * (seed // 2 % 3)
    cell, args, radius, boundary = random_case(
        seed, depth=1 + seed % 2, widest=2, extra_planes=planes
    )
    check(cell, *args, radius=radius, boundary=boundary, backend=backend)


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.sampled(2)
def test_random_cells_that_are_small_enough_for_the_pallas_interpreter(seed):
    cell, args, radius, boundary = random_case(seed, depth=1, widest=1)
    check(cell, *args, radius=radius, boundary=boundary, backend="pallas")


@pytest.mark.parametrize(
    ("boundary", "mode", "radius", "backend"),
    [
        ("zero", "constant", (1, 2, 1), "xla"),
        ("edge", "nearest", (2, 0, 4), "xla"),
        ("reflect", "mirror", (3, 1, 2), "xla"),
        ("wrap", "wrap", (1, 1, 4), "xla"),
        ("symmetric", "reflect", (1, 1, 4), "xla"),
        ("reflect", "mirror", (1, 0, 1), "pallas"),
    ],
)
def test_linear_cells_agree_with_scipy(boundary, mode, radius, backend):
    ndimage = pytest.importorskip("scipy.ndimage")
    f = fd.stencil(lambda k, w: (k * w).sum(), radius=radius, boundary=boundary, backend=backend)
    kernel, x = normal(*(2 * r + 1 for r in radius)), normal(4, 5, 3)
    out, (dk, dx) = value_and_gradients(f)(kernel, x)
    assert_close(out, ndimage.correlate(x, kernel, mode=mode))
    # The map is linear in each argument, so SciPy gives each directional derivative too.
    u, v, cotangent = normal(*kernel.shape, seed=1), normal(*x.shape, seed=1), normal(*x.shape)
    for ours, (a, b) in [(np.vdot(dk, u), (x, u)), (np.vdot(dx, v), (v, kernel))]:
        assert ours == pytest.approx(np.vdot(cotangent, ndimage.correlate(a, b, mode=mode)), 1e-3)
