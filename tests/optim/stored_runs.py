"""Training runs whose checkpoints are kept in `stored/`, one file for each release.

A file holds, for each run, the parameters and state after three steps and after the fourth. Never
make one again: it stands for the checkpoints that users have. To add a release's file, run this
module with that release first on the path: `python stored_runs.py stored/<version>.npz`.
"""

import dataclasses
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import functad as fd


@dataclasses.dataclass
class Layer:
    w: object
    b: object
    name: str = "layer"
    rate: float = fd.static_field(default=0.5)


def ramp(start, *shape):
    return jnp.asarray(np.cos(start + np.arange(np.prod(shape), dtype="f4")).reshape(shape))


def layer():
    return Layer(ramp(0, 2, 3), ramp(7, 3))


def unsorted():
    return {"w": ramp(0, 2, 3), "b": ramp(7, 3)}


def nested():
    """Two dicts with the same keys in different orders, a namespace, and leaves that are fixed."""
    return {
        "z": unsorted(),
        "depth": 2,
        "a": {"b": ramp(1, 3), "w": ramp(2, 2, 3)},
        "m": SimpleNamespace(y=ramp(3, 3), x=layer(), count=jnp.int32(4)),
    }


def network():
    mlp = eqx.nn.MLP(2, 3, 3, 1, key=jax.random.key(0))
    return fd.tree.map(lambda x: ramp(x.size, *x.shape), mlp)


def ragged():
    return {"lists": fd.pack([np.float32([1, 2]), np.float32([3])]), "b": ramp(7, 3)}


def loss(params):
    floats = [x for x in fd.tree.leaves(params) if x.dtype == jnp.float32]
    return sum(jnp.sum(jnp.sin(x) + x**2) for x in floats)


def matrices(params):
    return fd.tree.map(lambda x: x.ndim > 1, params)


def kinds(params):
    return fd.tree.map(lambda x: "matrix" if x.ndim > 1 else "vector", params)


def by_kind(labels):
    return optax.partition({"matrix": optax.adam(0.1), "vector": optax.sgd(0.1, 0.9)}, labels)


class Run(NamedTuple):
    params: Callable
    tx: Callable
    frozen: Callable | None = None
    jit: Callable = fd.jit  # `jax.jit` sorts dicts, so the steps see another order than `init`.


def adam():
    return optax.adam(0.1)


def flat():
    return optax.flatten(adam())


RUNS = {
    "adam": Run(nested, adam),
    "adam, equinox": Run(network, adam),
    "adam, ragged": Run(ragged, adam),
    "adamw, frozen": Run(layer, lambda: optax.adamw(0.1, mask=matrices), lambda p: p.b),
    "masked": Run(layer, lambda: optax.masked(adam(), Layer(True, False))),
    "masked, prefix": Run(
        nested, lambda: optax.masked(adam(), {"z": False, "depth": 2, "a": True, "m": False})
    ),
    "masked, ragged": Run(ragged, lambda: optax.masked(adam(), {"lists": False, "b": True})),
    "partition": Run(layer, lambda: by_kind(Layer("matrix", "vector"))),
    "partition, equinox": Run(network, lambda: by_kind(kinds(network())), lambda p: p.layers[0]),
    "multisteps": Run(layer, lambda: optax.MultiSteps(adam(), 2), lambda p: p.w),
    "injected": Run(unsorted, lambda: optax.inject_hyperparams(optax.adamw)(0.1)),
    "flatten": Run(unsorted, flat),
    "flatten, jax.jit": Run(unsorted, flat, jit=jax.jit),
    "flatten, nested": Run(nested, flat),
    "flatten, equinox": Run(network, flat),
    "flatten, masked": Run(nested, lambda: optax.masked(flat(), matrices)),
    "flatten, schedule free": Run(
        unsorted, lambda: optax.flatten(optax.contrib.schedule_free_sgd(0.1))
    ),
    "muon": Run(layer, lambda: optax.contrib.muon(0.1)),
    "lbfgs": Run(unsorted, lambda: optax.lbfgs(memory_size=2)),
    "sm3": Run(layer, lambda: optax.sm3(0.1)),
}


def start(run):
    """The parameters and state before any step, and the step."""
    tx = fd.optimizer(run.tx())

    @run.jit
    def step(params, state):
        value, grads = fd.value_and_grad(loss, frozen=run.frozen)(params)
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return fd.apply_updates(params, updates), state

    params = run.params()
    return (params, tx.init(params)), step


def record(file):
    arrays = {}
    for name, run in RUNS.items():
        now, step = start(run)
        saved = step(*step(*step(*now)))
        for stage, value in {"saved": saved, "next": step(*saved)}.items():
            arrays |= {f"{name}|{stage}|{k}": x for k, x in fd.tree.to_dict(value).items()}
    np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    record(sys.argv[1])
