"""Random functions by tiles: a local one is exact, and any other is exact or refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.ndimage import map_coordinates

import functad as fd
from tests.tiling.test_tiled import check, noise

# Each maker draws a step `(w, x) -> x` that keeps the shape. `axis` is the one that it works along.


def pad(x, axis, widths, mode="constant"):
    return jnp.pad(x, [widths if a == axis else (0, 0) for a in range(x.ndim)], mode)


def fit(y, x, axis):
    """`y`, cropped or padded at the end to the length of `x`."""
    missing = max(x.shape[axis] - y.shape[axis], 0)
    return lax.slice_in_dim(pad(y, axis, (0, missing)), 0, x.shape[axis], axis=axis)


def only_along(x, axis, value, other=1):
    return [value if a == axis else other for a in range(x.ndim)]


def shift(rng, axis, modes):
    before, after = rng.integers(0, 3, 2).tolist()
    start, mode = int(rng.integers(before + after + 1)), rng.choice(modes)
    return lambda w, x: (
        x
        + w
        * lax.slice_in_dim(
            pad(x, axis, (before, after), mode), start, start + x.shape[axis], axis=axis
        )
    )


def stencil(rng, axis, modes):
    radius, mode = int(rng.integers(1, 3)), rng.choice([m for m in modes if m != "symmetric"])
    cell = lambda w, x: jnp.sin(w * x.ravel()[0] - x.ravel()[-1])
    options = {"boundary": "zero" if mode == "constant" else str(mode)}
    return lambda w, x: fd.stencil(cell, radius=only_along(x, axis, radius, 0), **options)(w, x)


def convolution(rng, axis, modes):
    size, stride, spread, dilation = rng.integers(1, 4, 4).tolist()
    kernel, padding = rng.standard_normal(size).astype("float32"), rng.integers(0, 4, 2).tolist()

    def conv(x, stride, spread, dilation):
        k = kernel.reshape(1, 1, *only_along(x, axis, size))
        along = functools.partial(only_along, x, axis)
        pads = along(padding, (0, 0))
        return lax.conv_general_dilated(
            x[None, None], k, along(stride), pads, along(spread), along(dilation)
        )[0, 0]

    return lambda w, x: (
        x + fit(conv(jnp.tanh(w * conv(x, stride, 1, dilation)), 1, stride, spread), x, axis)
    )


def pooling(rng, axis, modes):
    size, stride = rng.integers(1, 4, 2).tolist()
    padding, op = rng.choice(["SAME", "VALID"]), rng.choice(["max", "sum"])
    init, combine = (-np.inf, lax.max) if op == "max" else (0.0, lax.add)

    def step(w, x):
        along = functools.partial(only_along, x, axis)
        y = lax.reduce_window(w * x, init, combine, along(size), along(stride), str(padding))
        return x + fit(y.repeat(stride, axis), x, axis)

    return step


def resize(rng, axis, modes):
    factor, method = int(rng.integers(2, 4)), str(rng.choice(["nearest", "linear"]))
    start = int(rng.integers(factor))

    def step(w, x):
        y = lax.slice_in_dim(w * x, start, None, factor, axis)
        shape = [n * k for n, k in zip(y.shape, only_along(x, axis, factor), strict=True)]
        return x * fit(jax.image.resize(y, shape, method), x, axis)

    return step


def write(rng, axis, modes):
    low, high = rng.integers(0, 3, 2).tolist()
    index = [
        slice(low, -high or None),
        slice(low, None, 2),
        int(rng.integers(-9, 9)),
        slice(low, 4),
    ]
    at, op = (slice(None),) * axis + (index[rng.integers(4)],), rng.choice(["set", "add"])

    def step(w, x):
        new = w if isinstance(at[-1], int) else jnp.sin(w * x[at])
        return getattr(jnp.asarray(x).at[at], op)(new)

    return step


def position(rng, axis, modes):
    def step(w, x):
        index = lax.broadcasted_iota("int32", x.shape, axis)
        return jnp.where(index % 3 == 0, x, w * x + index / x.shape[axis])

    return step


def roll(rng, axis, modes):
    by = int(rng.integers(-3, 4))
    return lambda w, x: x * jnp.cos(w * jnp.roll(x, by, axis))


def flipped(rng, axis, modes):
    inner = draw(rng, axis, modes)
    return lambda w, x: jnp.flip(inner(w, jnp.flip(x, axis)), axis)


def looped(rng, axis, modes):
    inner, steps, kind = draw(rng, axis, modes), int(rng.integers(1, 4)), rng.integers(3)
    if kind == 0:
        return lambda w, x: lax.cond(
            w > 0, jax.checkpoint(inner), lambda w, x: jnp.zeros_like(x), w, x
        )
    if kind == 1:
        return lambda w, x: lax.fori_loop(0, steps, lambda _, y: inner(w, y), x)
    return lambda w, x: fd.loop(lambda _, s: (inner(w, s[1]), s[0] + x), (x, 0 * x), steps + 1)[0]


def draw(rng, axis, modes):
    makers = [shift, stencil, position, flipped, looped]
    makers += [roll] if modes == ["wrap"] else [convolution, pooling, resize, write]
    return makers[rng.integers(len(makers))](rng, axis, modes)


NOT_LOCAL = [
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: jnp.cumsum(x, axis),
    lambda x, axis: jnp.flip(x, axis),
    lambda x, axis: x + jnp.take(x, jnp.array([11]), axis),
    lambda x, axis: jnp.roll(x, 9, axis),
    lambda x, axis: jnp.take_along_axis(x, jnp.argsort(x, axis), axis),
    lambda x, axis: fit(x.repeat(2, axis), x, axis),
    lambda x, axis: fit(lax.slice_in_dim(x, 0, None, 2, axis), x, axis),
    lambda x, axis: map_coordinates(x, list(jnp.indices(x.shape) + 4 * x), 1),
    lambda x, axis: jnp.take(x, np.random.default_rng(0).permutation(x.shape[axis]), axis),
    lambda x, axis: jnp.concatenate(jnp.split(x, [x.shape[axis] // 2], axis)[::-1], axis),
]


def program(seed, spoiler=None):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 3))
    modes = [
        ["wrap"] if rng.random() < 0.3 else ["constant", "edge", "reflect", "symmetric"]
        for _ in range(rank)
    ]
    steps = [draw(rng, axis, modes[axis]) for axis in rng.integers(rank, size=3).tolist()]
    if spoiler:
        steps[rng.integers(3)] = lambda w, x: w * spoiler(x, rank - 1)
    f = lambda w, x: functools.reduce(lambda x, step: step(w, x), steps, x)
    shape = rng.integers(*[(120, 200), (50, 70)][rank - 1], rank)
    return f, noise(*shape, seed=seed), tuple(rng.integers(5, 14, rank).tolist())


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(10)
def test_a_local_function_is_exact(seed):
    f, x, tile = program(seed)
    check(f, 0.5, x, tile=tile, tol=2e-3)


@pytest.mark.parametrize("seed", range(len(NOT_LOCAL)))
def test_any_other_is_exact_or_refused(seed):
    f, x, tile = program(1000 + seed, NOT_LOCAL[seed % len(NOT_LOCAL)])
    try:
        check(f, 0.5, x, tile=tile, halo=12, tol=2e-3)
    except ValueError as error:
        assert any(cause in str(error) for cause in ("not local", "too small", "larger halo"))
