"""Pullbacks and Jacobians through the other parts of the library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import functad as fd

W, X = np.float32([0.3, -0.5, 0.8]), np.linspace(-1, 1, 7, dtype=np.float32)
cell = fd.stencil(radius=1, ndim=1)(lambda w, x: jnp.tanh(w @ x))


def sliced(w, x):
    padded = jnp.pad(x, 1)
    return jnp.tanh(w[0] * padded[:-2] + w[1] * x + w[2] * padded[2:])


def close(found, wanted):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), found, wanted)


thrice = lambda w, x: sliced(w, sliced(w, sliced(w, x)))
PROGRAMS = {
    "stencil": (cell, sliced),
    "loop": (lambda w, x: fd.loop(lambda _, x: cell(w, x), x, 3), thrice),
    "checkpoints": (lambda w, x: fd.loop(lambda _, x: sliced(w, x), x, 3, checkpoints=2), thrice),
}


@pytest.mark.parametrize(("f", "plain"), PROGRAMS.values(), ids=PROGRAMS)
def test_jacobians_and_pullbacks_through_kernels_and_loops(f, plain):
    wanted = jax.jit(jax.jacrev(plain, (0, 1)))(W, X)
    close(fd.jit(fd.jacrev(f, (0, 1), chunk_size=3))(W, X), wanted)
    consume = fd.jit(lambda pullback: pullback.of(lambda y: y[2]))
    for _ in range(2):
        close(consume(fd.vjp(f, W, X)[1]), tuple(block[2] for block in wanted))


def test_a_loop_leaves_out_the_part_of_its_state_that_is_not_asked_for():
    f = lambda x: fd.loop(lambda _, s: (s[0] + x, s[1] + jnp.sqrt(x)), (0.0, 0.0), 2)
    assert fd.vjp(f, -1.0)[1]((1.0, None)) == (2.0,)


def test_a_pullback_through_tiles():
    _, pullback = fd.vjp(lambda w: fd.tiled(cell, tile=(4,), reduce="sum")(w, X), W)
    for _ in range(2):
        close(pullback(1.0)[0], jax.grad(lambda w: sliced(w, X).sum())(W))


def test_a_jacobian_for_an_equinox_module():
    layer = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    jacobian = fd.jacrev(lambda layer: layer(W))(layer)
    close((jacobian.bias, jacobian.weight), (np.eye(2), np.eye(2)[..., None] * W))
