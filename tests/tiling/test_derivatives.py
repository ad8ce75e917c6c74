"""Forward mode and higher derivatives by tiles, and when a compiled tile may be used again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from tests.tiling.test_tiled import X, close, noise, smooth

V = noise(*X.shape, seed=5)


def model(w, x):
    return fd.loop(lambda i, y: smooth(w, y) * fd.decide(x + w), jax.nn.softplus(w * x), 2)


@pytest.mark.parametrize("reduce", [None, "mean"])
@pytest.mark.parametrize("volume", [False, True])
def test_hessian_vector_products_both_ways(reduce, volume):
    def products(f):
        loss = lambda w, x: jnp.sum(jnp.sin(f(w, x if volume else X)))
        gradient, tangents = jax.grad(loss, (0, 1)), (0.7, V)
        along = lambda w, x: sum(map(jnp.vdot, gradient(w, x), tangents))
        slope = lambda w, x: jax.jvp(loss, (w, x), tangents)[1]
        forward = jax.jvp(gradient, (0.5, X), tangents)
        return (
            slope(0.5, X),
            forward,
            jax.grad(along, (0, 1))(0.5, X),
            jax.grad(slope, (0, 1))(0.5, X),
        )

    whole = (lambda w, x: model(w, x).mean()) if reduce else model
    close(
        products(fd.tiled(model, tile=(5, 4), reduce=reduce)),
        jax.jit(lambda: products(whole))(),
        5e-4,
    )


def test_a_linear_function_transposes():
    f = lambda _, x: x[:, ::2].repeat(2, 1)[:, :11] - jnp.roll(x, 1, 0)
    pull = lambda f: jax.linear_transpose(jax.linearize(lambda x: f(None, x), X)[1], X)(V)
    close(pull(fd.tiled(f, tile=(5, 4))), pull(f))


def test_a_changed_option_of_an_operation_is_seen():
    options = {"mode": "clip"}
    f = lambda w, x: x * jnp.zeros(2).at[jnp.array([5])].add(w, mode=options["mode"]).sum()
    total = fd.tiled(f, tile=(8,), reduce="sum")
    assert total(2.0, np.ones(20, "f4")) == 40
    options["mode"] = "drop"
    assert total(2.0, np.ones(20, "f4")) == 0


def test_a_changed_callback_is_seen_and_an_unchanged_one_compiles_once(caplog):
    chosen = [lambda w: 2 * w]
    f = lambda w, x: x * w * jax.pure_callback(chosen[0], w, jax.lax.stop_gradient(w))
    g = lambda w, x: x * jax.pure_callback(lambda w: 2 * w, w, w)
    gradient, x, w = fd.grad(fd.tiled(f, tile=(8,), reduce="sum")), np.ones(20, "f4"), jnp.ones(())
    assert gradient(w, x) == 40
    chosen[0] = lambda w: 6 * w
    assert gradient(w, x) == 120
    with jax.log_compiles():
        assert [fd.tiled(g, tile=(8,))(w, x)[0] for _ in range(2)] == [2, 2]
    assert sum("Compiling jit(_tile)" in r.getMessage() for r in caplog.records) == 1


def test_training_a_loop_with_bits_compiles_once(caplog):
    def f(w, x):
        return fd.loop(lambda i, y: fd.decide(smooth(w, x + y)), 0 * x, 2, bits=lambda y: y)

    with jax.log_compiles():
        for w in (0.5, 0.6):
            fd.grad(fd.tiled(f, tile=(6, 4), reduce="sum"))(w, X)
    assert sum("Compiling jit(_tile)" in r.getMessage() for r in caplog.records) == 1
