"""A function is tiled exactly, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functad as fd
from functad.tiling._call import Call
from functad.tiling._survey import survey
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
    ],
)
def test_the_halo_is_worked_out(f, halo):
    found = survey(Call(f, 0.5, [X]), (4, 4), None)
    assert (tuple(reach.cells for reach in found.reaches), found.opaque) == (halo, None)


def counted(w, x):
    body = lambda i, s: (jnp.sin(w * s[0]), s[1] + 1)
    return fd.loop(body, (x, 0), 9, until=lambda s: s[1] > 2)[0]


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda w, x: blur("zero")(w, blur("reflect")(w, smooth(w, x))), {}),
        (lambda w, x: blur("wrap", (1, 0))(w, blur("edge", (0, 2))(w, x)), {}),
        (lambda w, x: blur("wrap", (1, 1))(w, blur("edge", (0, 1))(w, x)), {"tile": (4, 17)}),
        (lambda w, x: w * x - x.mean(1, keepdims=True), {"tile": (4, 17)}),
        (counted, {}),
        (smooth, {"halo": (3, 1)}),
        (padded("constant"), {"halo": 2}),
        (padded("reflect"), {"halo": 2}),
        (padded("wrap"), {"halo": 2}),
        (lambda w, x: smooth(w, x)[:, ::-1][:, ::-1], {"halo": 1}),
        (lambda w, x: blur("edge", (0, 1))(w, jnp.roll(x, 1, 0)), {"halo": 1}),
        (lambda w, x: jnp.sin(w * x.ravel()).reshape(x.shape), {"halo": 0}),
    ],
)
def test_exact(f, options):
    check(f, 0.5, X, **{"tile": (5, 4)} | options)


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
        (padded("edge"), None, "cannot be worked out.*Pass halo="),
        (padded("edge"), 1, "halo is too small"),
        (lambda w, x: padded("edge")(0 * w, x) + padded("edge")(w - 0.5, x), 1, "too small"),
        (hidden_from_values, 1, "too small"),
        (lambda w, x: x - x.mean(), None, r"not local.*reduce_sum at .*test_locality.py.*reduce="),
        (lambda w, x: smooth(w / x.max(), x), 5, "not local.*reduce_max"),
        (lambda w, x: (w * x).sum(), None, "value for each cell"),
        (lambda w, x: jnp.cumsum(x, 1), 3, "not local along axis 1"),
        (lambda w, x: x @ x.T @ x, 3, "not local"),
        (lambda w, x: x - x[0, 0], 3, "not local"),
        (lambda w, x: x[::-1], 3, "not local"),
        (lambda w, x: x.at[9].set(0), 3, "not local"),
        (lambda w, x: lax.dynamic_update_slice(x, jnp.zeros((1, 1)), (2, 2)), None, "worked out"),
        (lambda w, x: x * jnp.ones_like(x).sum(), None, "not local"),
        (lambda w, x: x - jnp.pad(x, 1).mean(), 1, "not local"),
        (lambda w, x: jnp.fft.fft(x).real, 3, "not local"),
        (lambda w, x: x * jnp.arange(x.shape[1]), 3, "position"),
        (lambda w, x: x * np.arange(x.shape[1]), 3, "position"),
        (lambda w, x: x + jax.random.normal(jax.random.key(0), x.shape), 0, "position"),
        (lambda w, x: x * X, None, "pass that as a volume"),
        (lambda w, x: x / x.size, None, "size of its grid"),
        (lambda w, x: jnp.sin(x) if len(x) == 19 else x, None, "size of its grid"),
        (lambda w, x: fd.stencil(lambda _, c: c.sum() / len(x), radius=(1, 1))(w, x), 1, "size of"),
        (lambda w, x: blur("wrap")(w, smooth(w, x)), None, 'mixes boundary="wrap"'),
        (lambda w, x: smooth(w, jnp.roll(x, 1, 0)), 2, "mixes periodic"),
        (looped(3, until=lambda y: y.max() < 0.5), 3, "until="),
        (lambda w, x: looped(3, until=lambda y: w > 1)(w, x), 3, "until="),
    ],
)
def test_refused(f, halo, message):
    with pytest.raises(ValueError, match=message):
        fd.grad(fd.tiled(f, tile=(5, 4), halo=halo, reduce="sum"))(0.5, X)


def test_weights_of_zero_do_not_hide_a_small_halo():
    with pytest.raises(ValueError, match="too small"):
        fd.tiled(padded("edge"), tile=(5, 4), halo=1)(0.0, np.zeros_like(X))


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


def test_out_may_be_written_twice_in_one_loss():
    f = fd.tiled(lambda w, x: w * x, tile=(8, 8), out=np.zeros_like(X))
    square = lambda y: (y * y).sum()
    close(fd.grad(lambda w: square(f(w, X)) + square(f(2 * w, X)))(0.5), 5 * (X * X).sum())
