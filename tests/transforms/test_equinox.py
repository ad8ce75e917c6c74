"""Every layer of `equinox.nn`, against Equinox's own transforms."""

import contextlib
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd

KEY = jax.random.key(0, impl="unsafe_rbg")  # It is the quickest to compile.
LINEAR = eqx.nn.Linear(4, 4, key=KEY)
NOT_LAYERS = {"State", "StateIndex", "StatefulLayer"}
LAYERS = sorted({n for n, x in vars(eqx.nn).items() if isinstance(x, type)} - NOT_LAYERS)

# A required argument is 4, unless it is here.
ARGUMENTS = {
    "key": KEY,
    "num_spatial_dims": 1,
    "kernel_size": 2,
    "target_shape": 2,
    "num_heads": 2,
    "groups": 2,
    "depth": 1,
    "axis_name": "batch",
    "layer": LINEAR,
    "layers": [LINEAR, eqx.nn.Dropout(0.25)],
    "fn": jnp.tanh,
    "weight_name": "weight",
}
SPECIAL = {
    "AdaptivePool": {"operation": jnp.mean},
    "BatchNorm": {"mode": "batch"},
    "Embedding": {"num_embeddings": 4, "embedding_size": 4, "key": KEY},
    "GroupNorm": {"channels": 4},
    "MultiheadAttention": {"dropout_p": 0.25},
    "Pool": {"init": -np.inf, "operation": jax.lax.max},
    "RotaryPositionalEmbedding": {"theta": 100.0},
    "Shared": {
        "pytree": (LINEAR, LINEAR),
        "where": lambda p: p[1].bias,
        "get": lambda p: p[0].bias,
    },
}


def build(name):
    """The layer and its state, and a loss for them."""
    cls = getattr(eqx.nn, name)
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    required = [p for p in parameters if p.default is p.empty and p.name not in ("args", "kwargs")]
    options = {p.name: ARGUMENTS.get(p.name, 4) for p in required} | SPECIAL.get(name, {})
    layer, state = eqx.nn.make_with_state(cls)(**options)
    rank = 2 if "Attention" in name or "Rotary" in name else 1
    rank += getattr(layer, "num_spatial_dims", 0) or len(getattr(layer, "target_shape", ()))
    batch = np.random.default_rng(0).normal(size=(2,) + (4,) * rank).astype("float32")

    def apply(layer, x, state):
        match name:
            case "BatchNorm" | "SpectralNorm":
                return layer(x, state)
            case "MultiheadAttention":
                return layer(x, x, x, key=KEY), state
            case "GRUCell":
                return layer(x, x), state
            case "LSTMCell":
                return layer(x, (x, x))[0], state
            case "Embedding":
                return layer(jnp.argmax(x)), state
            case "PReLU":
                return layer(x), state
            case "Shared":
                return layer()[1](layer()[0](x)), state
        return layer(x, key=KEY), state

    def loss(model, state, batch):
        layer, scale = model  # The scale gives a layer with no weights something to train.
        mapped = jax.vmap(lambda x: apply(layer, scale * x, state), 0, (0, None), "batch")
        y, state = mapped(batch)
        return jnp.sum(jnp.sin(y)), state

    return (layer, jnp.float32(0.5)), state, loss, batch


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        if eqx.is_array(y):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)
        else:
            assert type(x) is type(y) and x == y


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_trains_as_in_equinox(name):
    model, state, loss, batch = build(name)
    # Weight decay would move a hyperparameter even if its gradient were zero.
    tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))

    def their_step(model, state, batch):
        value, grads = eqx.filter_value_and_grad(loss, has_aux=True)(model, state, batch)
        arrays = eqx.filter(model, eqx.is_inexact_array)
        updates, _ = tx.update(grads, tx.init(arrays), arrays)
        return eqx.apply_updates(model, updates), value

    @eqx.filter_jit  # As one program, the two compile in half the time.
    def both(model, state, batch):
        step = fd.train_step(loss, tx, has_aux=True)
        new, _, value = step(model, fd.optimizer(tx).init(model), state, batch)
        return (new, value), their_step(model, state, batch)

    assert_same(*both(model, state, batch))
    gradient = fd.jit(fd.grad(loss, has_aux=True)).eval_shape(model, state, batch)[0]
    assert jax.tree.structure(gradient) == jax.tree.structure(
        eqx.filter(model, eqx.is_inexact_array)
    )


def test_a_float_of_the_users_own_module_is_still_a_parameter():
    class Scaled(eqx.nn.Dropout):
        scale: float

        def __init__(self, p):
            super().__init__(p)
            self.scale = 2.0

    gradient = fd.grad(lambda m: m.scale * m.p)(Scaled(0.25))
    assert (gradient.scale, gradient.p) == (0.25, None)


@pytest.mark.parametrize("jit", [True, False])
def test_a_state_that_the_loss_uses_up_passes_through_a_step(jit):
    with contextlib.suppress(ImportError):  # With NNX loaded, a step looks through the batch.
        import flax.nnx  # noqa: F401
    index = eqx.nn.StateIndex(jnp.int32(0))
    loss = lambda w, state: (w**2, state.set(index, state.get(index) + 1))
    search = [optax.scale_by_backtracking_linesearch(2)] * jit
    tx, w = fd.optimizer(optax.chain(optax.sgd(0.25), *search)), jnp.float32(2)
    step = fd.train_step(loss, tx, has_aux=True, jit=jit)
    w, _, (_, state) = step(w, tx.init(w), eqx.nn.State(index))
    assert (w, state.get(index)) == (1, 1)
