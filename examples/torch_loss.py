"""Train a JAX model on a loss that is written in PyTorch, inside one compiled step.

The loss filters the model's output before it sums it, so its shapes depend on values, which JAX
cannot compile. The data is a synthetic surface, of which some samples are missing.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import optax
import torch

import functad as fd


@dataclasses.dataclass
class Network:
    w: jax.Array
    b: jax.Array
    v: jax.Array


@fd.torch_to_jax
def trimmed_loss(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The Huber loss over the samples that exist, less the worst twentieth."""
    known = target.isfinite()
    errors = torch.nn.functional.huber_loss(predicted[known], target[known], reduction="none")
    return errors[errors <= errors.quantile(0.95)].mean()


def loss(net: Network, points: jax.Array, target: jax.Array) -> jax.Array:
    return trimmed_loss(jnp.tanh(points @ net.w + net.b) @ net.v, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps

    keys = jax.random.split(jax.random.key(0), 4)
    points = jax.random.uniform(keys[0], (1024, 2), minval=-1.5, maxval=1.5)
    surface = jnp.sin(2 * points[:, 0]) * points[:, 1]
    target = jnp.where(jax.random.bernoulli(keys[1], 0.3, surface.shape), jnp.nan, surface)
    w, b = jax.random.normal(keys[2], (2, 32)), jax.random.normal(keys[3], (32,))
    net, tx = Network(w, b, jnp.zeros(32)), fd.optimizer(optax.adam(2e-2))
    state, step = tx.init(net), fd.train_step(loss, tx)
    for i in range(steps):
        net, state, value = step(net, state, points, target)
        if i % 100 == 0 or i == steps - 1:
            print(f"step {i}: loss {value:.5f}")


if __name__ == "__main__":
    main()
