"""Runs of Equinox and NNX models whose `to_dict` is kept in `stored/`, as version 0.1.0 wrote it.

The files are data that users hold too: never write them again with a later version.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import functad as fd

TX = fd.optimizer(optax.adam(0.1))
X = jnp.arange(8.0).reshape(4, 2) / 4


def equinox_model():
    first, second = jax.random.split(jax.random.key(0))
    return {
        "linear": eqx.nn.Linear(2, 2, key=first),
        "dropout": eqx.nn.Dropout(0.25),
        "pools": [eqx.nn.MaxPool1d(2), eqx.nn.AvgPool1d(2)],
        "attention": eqx.nn.MultiheadAttention(1, 2, key=second),
    }


def equinox_loss(model, x):
    return jnp.sum(model["dropout"](jax.vmap(model["linear"])(x), key=jax.random.key(1)) ** 2)


def nnx_model():
    from flax import nnx

    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(2, 2, rngs=rngs)
            self.again = self.first
            self.norm = nnx.BatchNorm(2, rngs=rngs)
            self.dropout = nnx.Dropout(0.25, rngs=rngs)

    return Tied(nnx.Rngs(0))


def nnx_loss(model, x):
    return jnp.sum(jnp.sin(model.dropout(model.norm(model.again(jnp.tanh(model.first(x)))))))
