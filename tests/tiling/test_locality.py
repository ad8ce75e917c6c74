"""A function is tiled exactly, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.ndimage import map_coordinates

import functad as fd
from functad.tiling._invocation import Invocation
from functad.tiling._options import Options
from functad.tiling._survey import Survey
from tests.tiling.test_tiled import blur, check, close, noise, smooth

X = noise(19, 17)
KERNEL = noise(3, 5)


def looped(steps, **options):
    return lambda w, x: fd.loop(lambda i, y: smooth(w, y), x, steps, **options)


def padded(mode, r=2):
    def f(w, x):
        p = jnp.pad(x, r, mode)
        return jnp.sin(x + w * p[2 * r :, r:-r] + w * p[r:-r, : -2 * r])

    return f


@pytest.mark.parametrize(
    ("f", "halo"),
    [
        (lambda w, x: jnp.where(x > 0, jax.nn.gelu(x), w), (0, 0)),
        (lambda w, x: smooth(w, blur("zero", (2, 0))(w, x)) + smooth(w, x), (3, 1)),
        (lambda w, x: blur("edge", (2, 1))(w, x.T).T, (1, 2)),
        (lambda w, x: smooth(w, jnp.ones_like(x)), (1, 1)),
        (looped(7, checkpoints=2), (7, 7)),
        (looped(100_000), (100_000, 100_000)),
        (lambda w, x: fd.loop(lambda i, y: looped(3)(w, y), x, 4), (12, 12)),
        (lambda w, x: fd.loop(lambda i, y: y * smooth(w, x), x, 900), (1, 1)),
        (lambda w, x: fd.loop(lambda i, s: (s[1], smooth(w, s[0])), (x, x), 6)[0], (3, 3)),
        (lambda w, x: lax.cond(w > 0, looped(2), jax.checkpoint(smooth), w, x), (2, 2)),
        (lambda w, x: jax.vmap(smooth, (0, None))(jnp.stack([w, -w]), x).sum(0), (1, 1)),
        (lambda w, x: lax.conv(x[None, None], KERNEL[None, None], (1, 1), "SAME")[0, 0], (1, 2)),
        (lambda w, x: lax.reduce_window(x, -np.inf, lax.max, (5, 3), (1, 1), "SAME"), (2, 1)),
        (lambda w, x: (x - x.max(), x)[1], (0, 0)),
        (padded("reflect"), (2, 2)),
        (lambda w, x: jnp.roll(x, (3, -1), (0, 1)), (3, 1)),
        (lambda w, x: x.at[9].set(0) * jnp.arange(17) / x.size, (0, 0)),
        (lambda w, x: x.at[:, 0].set(x[:, 1]), (0, 1)),
    ],
)
def test_the_halo_is_worked_out(f, halo):
    survey = Survey(Invocation(f, 0.5, [X]), Options.of(None, None, (4, 4), None, None), (), 0)
    survey.moving = (False,) * len(survey.call.jaxpr.in_avals)
    survey.run()
    assert tuple(choices[0].axis.halo for choices in survey.choices) == halo


def counted(w, x):
    body = lambda i, s: (jnp.sin(w * s[0]), s[1] + 1)
    return fd.loop(body, (x, 0), 9, until=lambda s: s[1] > 2)[0]


def neighbours(x):
    return x[2:, 1:-1] + x[:-2, 1:-1] * x[1:-1, 2:] - x[1:-1, :-2]


def warp(mode="constant", order=1, by=1.9):
    def f(w, x):
        shift = by * jnp.stack([jnp.sin(3 * w * x), jnp.cos(w + x)])
        return map_coordinates(x, list(jnp.indices(x.shape) + shift), order, mode)

    return f


def splat(w, x):
    at = jnp.indices(x.shape) + jnp.round(1.4 * jnp.sin(jnp.stack([3 * x, 5 * x]))).astype(int)
    return jnp.zeros_like(x).at[tuple(at)].add(w * x, mode="drop")


def per_cell(g):
    return lambda w, x: jax.vmap(g, (None, 0))(w, x.ravel()).reshape(x.shape)


def solve(w, x):
    return jnp.linalg.solve(jnp.array([[3 + x * x, w], [x, 4]]), jnp.array([1, x]))[0]


def halve_and_back(method):
    return lambda w, x: jax.image.resize(w * x[::2, ::2], (20, 18), method)[:19, :17]


def streaming(w, x):
    shifts = np.array([[0, 1], [-1, 0], [1, -1]])
    return jax.vmap(lambda shift: jnp.roll(w * x, shift, (0, 1)))(shifts).prod(0)


def ones_pooled(w, x):
    total = lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 5), (1, 1), "SAME")
    return total(w * x) / total(jnp.ones_like(x))


def waves(w, x):
    def step(state, source):
        new = smooth(w, state[0]).at[7, 3].add(source) - 0.5 * state[1]
        return (new, state[0]), new

    _, fields = fd.scan(step, (x, jnp.zeros_like(x)), w * jnp.arange(3.0), checkpoints=2)
    return fields.mean(0)


EXACT = {
    "three boundaries": (lambda w, x: blur("zero")(w, blur("reflect")(w, smooth(w, x))), {}),
    "wrap on one axis": (lambda w, x: blur("wrap", (1, 0))(w, blur("edge", (0, 2))(w, x)), {}),
    "mixed on a whole axis": (
        lambda w, x: blur("wrap", (1, 1))(w, blur("edge", (0, 1))(w, x)),
        {"tile": (4, 17)},
    ),
    "mean on a whole axis": (lambda w, x: w * x - x.mean(1, keepdims=True), {"tile": (4, 17)}),
    "until a count": (counted, {}),
    "until a parameter": (lambda w, x: looped(3, until=lambda y: w > 1)(w, x), {}),
    "a wider halo": (smooth, {"halo": (3, 1)}),
    **{mode: (padded(mode), {"halo": 2}) for mode in ("constant", "reflect", "wrap")},
    **{mode: (padded(mode), {}) for mode in ("edge", "symmetric")},
    "flipped twice": (lambda w, x: smooth(w, (x * jnp.arange(17))[:, ::-1])[:, ::-1], {}),
    "roll": (lambda w, x: blur("edge", (0, 1))(w, jnp.roll(x, 1, 0)), {"halo": 1}),
    "roll by a traced amount": (lambda w, x: w * jnp.roll(x, jnp.int32(-4 * w), 1), {"halo": 2}),
    "rolls under vmap": (streaming, {"halo": 1}),
    "roll and a fixed cell": (lambda w, x: jnp.roll(x, 1, 0).at[0].set(w).at[4:6, 9].mul(2), {}),
    "flattened": (lambda w, x: jnp.sin(w * x.ravel()).reshape(x.shape), {"halo": 0}),
    "interior": (lambda w, x: jnp.asarray(x).at[1:-1, 1:-1].add(w * neighbours(x)), {"halo": 1}),
    "into zeros": (lambda w, x: jnp.zeros_like(x).at[1:-1, 1:-1].set(w * neighbours(x)), {}),
    "copied borders": (lambda w, x: (y := w * x).at[0].set(y[1]).at[:, -2:].set(y[:, -4:-2]), {}),
    "differences": (lambda w, x: w * sum(jnp.gradient(x)) + jnp.diff(x, prepend=x[:, :1]), {}),
    "a block": (lambda w, x: lax.dynamic_update_slice(x, w * jnp.ones((6, 2)), (3, 7)), {}),
    "positions": (lambda w, x: x * jnp.arange(17) + w * jnp.linspace(0, 1, 19)[:, None], {}),
    "constants": (lambda w, x: w * x * np.arange(17) + X, {}),
    "the grid's size": (lambda w, x: jnp.sin(w * x) / x.size if len(x) == 19 else x, {}),
    "a mean that counts its cells": (ones_pooled, {}),
    "a network of positions": (
        lambda w, x: x * jax.nn.relu(w * jnp.indices(x.shape).sum(0) - 7),
        {},
    ),
    "strides": (lambda w, x: x + w * x[::2, ::3].repeat(2, 0).repeat(3, 1)[:19, :17], {}),
    "zeros between": (lambda w, x: jnp.zeros_like(x).at[::2, 1::3].set(w * x[::2, 1::3]), {}),
    **{method: (halve_and_back(method), {}) for method in ("nearest", "linear", "cubic")},
    **{f"warp, {mode}": (warp(mode), {"halo": 2}) for mode in ("constant", "nearest", "wrap")},
    "warp and a stencil": (lambda w, x: smooth(w, warp()(w, x)), {"halo": 3}),
    "warps in a loop": (lambda w, x: fd.loop(lambda i, y: warp(by=0.9)(w, y), x, 2), {"halo": 2}),
    "splat": (splat, {"halo": 1}),
    "a solve for each cell": (per_cell(solve), {}),
    "a map along the axis": (lambda w, x: lax.map(lambda row: w * row, x), {"tile": (4, 17)}),
    "a source in a scan": (waves, {}),
    "a gradient inside": (lambda w, x: jax.grad(lambda x: smooth(w, x).sum())(x), {}),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    f, options = EXACT[name]
    check(f, 0.5, X, **{"tile": (5, 4)} | options)


def test_a_loop_that_each_cell_ends_for_itself():
    f = per_cell(lambda w, x: lax.while_loop(lambda y: y < 3, lambda y: y + w * y, 1 + x * x))
    both = lambda f: jax.jvp(lambda w: f(w, X), (0.5,), (1.0,))
    close(both(fd.tiled(f, tile=(5, 4))), both(f))


@pytest.mark.parametrize("size", range(176, 184))
def test_strides_on_every_remainder(size):
    f = lambda _, x: x + x[::2].repeat(2)[: len(x)] * x[::4].repeat(4)[: len(x)]
    close(fd.tiled(f, tile=(30,))(None, noise(size)), f(None, noise(size)))


def test_a_volume_of_coordinates_is_checked_against_the_halo():
    f = lambda _, x, at: map_coordinates(x, [at], order=1)
    x, at = noise(200), np.arange(200, dtype="f4") + 0.25
    by_tiles = fd.tiled(f, tile=(32,), halo=2)
    close(by_tiles(None, x, at), f(None, x, at))
    at[150] -= 3
    with pytest.raises(ValueError, match=r"gather at .*test_locality.py.*more than 2 cells"):
        by_tiles(None, x, at)


def test_nothing_of_the_volumes_size_is_computed():
    class Huge:
        shape, dtype = (10**6, 10**6), np.dtype("float32")

        def __getitem__(self, box):
            if box[0].stop > 50:
                raise EOFError
            return np.ones([part.stop - part.start for part in box], self.dtype)

    f = lambda w, x: ones_pooled(w, warp()(w, x)) + jnp.zeros_like(x).at[700].set(1)
    with pytest.raises(EOFError):  # It got as far as reading, within a megabyte.
        fd.grad(fd.tiled(f, tile=(64, 64), memory="2MB", halo=4, reduce="sum"))(0.5, Huge())


def test_the_checker_objects_to_a_wrong_gradient():
    wrong = lambda w, x: lax.stop_gradient(w) * x
    with pytest.raises(AssertionError):
        check(wrong, 0.5, X, reference=lambda w, x: w * x, tile=(5, 4))


def hidden_from_values(w, x):
    far = jnp.pad(x, 3)[6:, 3:-3]
    return x + (w * far - lax.stop_gradient(w * far))


@pytest.mark.parametrize(
    ("f", "halo", "message"),
    [
        (looped(3), 2, r"halo=2 is too small.*\(3, 3\)"),
        (padded("edge"), 1, r"too small.*\(2, 2\)"),
        (hidden_from_values, 1, "too small"),
        (lambda w, x: x - x.mean(), None, r"not local.*reduce_sum at .*test_locality.py.*reduce="),
        (lambda w, x: smooth(w / x.max(), x), 5, "not local.*reduce_max"),
        (lambda w, x: (w * x).sum(), None, "value for each cell"),
        (lambda w, x: jnp.cumsum(x, 1), 3, "not local along axis 1"),
        (lambda w, x: x @ x.T @ x, 3, "not local"),
        (lambda w, x: x - x[0, 0], 3, "not local.*fixed position"),
        (lambda w, x: x[::-1], 3, "not local.*flip"),
        (lambda w, x: x * jnp.sort(x, 0), 3, "not local"),
        (lambda w, x: x - jnp.pad(x, 1).mean(), 1, "not local"),
        (lambda w, x: jnp.fft.fft(x).real, 3, "not local"),
        (lambda w, x: x + jax.random.normal(jax.random.key(jnp.int32(w)), x.shape), 0, "position"),
        (lambda w, x: blur("wrap")(w, smooth(w, x)), None, 'mixes boundary="wrap"'),
        (lambda w, x: smooth(w, jnp.roll(x, 1, 0)), 2, "or a roll"),
        (lambda w, x: jnp.roll(x, 1, 0)[::2].repeat(2, 0)[:19], None, "periodic|or a roll"),
        (looped(3, until=lambda y: y.max() < 0.5), 3, "until="),
        (warp(), None, "cannot be worked out.*Pass halo="),
        (warp(), 1, "more than 1 cells.*larger halo"),
        (lambda w, x: smooth(w, warp()(w, x)), 2, "more than 1 cells"),
        (lambda w, x: jnp.roll(x, jnp.int32(6 * w), 1), 2, "more than 2 cells"),
        (splat, 0, "more than 0 cells"),
        (lambda w, x: jnp.take_along_axis(x, (x > 0) * 16, 1), 3, "more than 3 cells"),
    ],
)
def test_refused(f, halo, message):
    with pytest.raises(ValueError, match=message):
        fd.grad(fd.tiled(f, tile=(5, 4), halo=halo, reduce="sum"))(0.5, X)


def in_numpy(g):
    """`g` as a callback whose Python holds on to the shape that it was traced for."""
    return lambda w, x: jax.pure_callback(lambda w, y: (w * g(y)).reshape(x.shape), x, w, x)


def shifted(mode):
    return in_numpy(lambda x: np.pad(x, 2, mode)[4:, :-4])


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (shifted("edge"), {"halo": 2}),
        (shifted("wrap"), {"halo": 2}),
        (lambda w, x: smooth(w, in_numpy(np.sin)(w, x.ravel()).reshape(x.shape)), {"halo": 1}),
        (
            in_numpy(lambda x: np.asarray(x)[::3].repeat(3, 0)[: len(x)]),
            {"halo": 2, "align": (3, 1)},
        ),
    ],
)
def test_a_callback_goes_by_the_halo_that_is_given(f, options):
    close(fd.tiled(f, tile=(5, 4), **options)(0.5, X), f(0.5, X))


@pytest.mark.parametrize(
    ("f", "halo", "message"),
    [
        (shifted("edge"), None, "cannot be worked out.*pure_callback.*Pass halo="),
        (shifted("edge"), 1, "halo is too small"),
        (in_numpy(lambda x: np.asarray(x)[::3].repeat(3, 0)[: len(x)]), 2, "align="),
        (lambda w, x: x - jax.pure_callback(np.mean, w, x), 2, "not local"),
    ],
)
def test_a_callback_is_spot_checked(f, halo, message):
    with pytest.raises(ValueError, match=message):  # A weight of zero must not hide the reach.
        fd.tiled(f, tile=(5, 4), halo=halo)(0.0, X)


@pytest.mark.parametrize("f", [lambda w, x: x - x.mean(), lambda w, x: smooth(w, x) / x.std()])
def test_a_reduction_is_refused_even_if_one_tile_would_do(f):
    with pytest.raises(ValueError, match="not local"):
        fd.tiled(f)(0.5, X)


def test_a_torch_part_inside_and_outside():
    torch = pytest.importorskip("torch")
    inside, outside = fd.torch_to_jax(lambda w, x: torch.tanh(w * x)), fd.torch_to_jax(torch.sin)
    total = fd.tiled(lambda w, x: inside(w, smooth(w, x)), tile=(5, 4), halo=1, reduce="mean")
    want = jax.value_and_grad(lambda w: jnp.sin(jnp.tanh(w * smooth(w, X)).mean()))(0.5)
    close(fd.value_and_grad(lambda w: outside(total(w, X)))(0.5), want)


def with_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return lambda w, x: x * identity(jnp.sin(w * x))


@pytest.mark.parametrize("rule", [lambda x, g: g / jnp.linalg.norm(g), lambda x, g: g / x.std()])
def test_a_derivative_rule_that_is_not_local_is_refused(rule):
    f = fd.tiled(with_rule(rule), tile=(8, 8), reduce="sum")
    close(f(0.5, X), (X * np.sin(0.5 * X)).sum())
    with pytest.raises(ValueError, match="derivative rule"):
        fd.grad(f)(0.5, X)


def test_a_derivative_rule_widens_the_halo():
    spread = fd.stencil(lambda _, g: g.mean(), radius=(1, 1))
    f = with_rule(lambda x, g: spread(None, g))
    got = fd.grad(fd.tiled(f, tile=(8, 8), reduce="sum"))(0.5, X)
    close(got, jax.grad(lambda w: f(w, X).sum())(0.5))


def clipped(x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))
    return identity(x)


in_a_cell = fd.stencil(lambda w, x: clipped(w * x[0, 1]) * x[2, 2], radius=(1, 1))


@pytest.mark.parametrize("f", [lambda w, x: x * clipped(smooth(w, x)), in_a_cell])
def test_a_rule_that_is_not_linear_is_right_where_it_comes_last(f):
    gradient = lambda total: fd.grad(lambda w: 3 * total(w, X))(0.5)
    close(gradient(fd.tiled(f, tile=(5, 4), reduce="sum")), gradient(lambda w, x: f(w, x).sum()))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda w, x: smooth(w, clipped(w * x)), "not linear.*stencil at .* shares"),
        (lambda w, x: smooth(w, in_a_cell(w, x)), "not linear"),
        (lambda w, x: fd.loop(lambda i, y: clipped(smooth(w, y)), x, 2), "not linear"),
        (lambda w, x: clipped(w) * x, "not linear.*all cells share"),
        (with_rule(lambda x, g: g + 0.1 * x), "where its cotangent is zero"),
    ],
)
def test_a_rule_that_tiles_would_change_is_refused(f, message):
    with pytest.raises(ValueError, match=message):
        fd.grad(fd.tiled(f, tile=(5, 4), reduce="sum"))(0.5, X)


def test_out_may_be_written_twice_in_one_loss():
    f = fd.tiled(lambda w, x: w * x, tile=(8, 8), out=np.zeros_like(X))
    square = lambda y: (y * y).sum()
    close(fd.grad(lambda w: square(f(w, X)) + square(f(2 * w, X)))(0.5), 5 * (X * X).sum())
