"""A training step on a large table: functad against PyTorch, FBGEMM and two forms of JAX.

python benchmarks/sparse.py          1M x 64, with SGD, Adagrad and Adam
python benchmarks/sparse.py --full   40M x 64 (10 GB) with SGD: peak memory and step time
"""

import argparse
import importlib.util
import itertools
import os
import resource
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _harness import machine, race, table

import functad as fd

WIDTH, PAIRS, RATE = 64, 8192, 0.01
GPU = jax.default_backend() == "gpu"
OPTAX = {
    "SGD": optax.sgd(RATE),
    "Adagrad": optax.adagrad(RATE),
    "Adam": optax.adam(RATE, eps=1e-12),
}


def loss(e, a, b):
    return jnp.sum(e[a] * e[b])


@jax.jit(static_argnums=0)
def make_table(rows):
    row, column = jnp.arange(rows)[:, None], jnp.arange(WIDTH)
    return ((row % 1009 * 7 + column * 13) % 101 + 1).astype(jnp.float32) / 128


def make_batches(rows):
    """Enough different batches that the rows are not in the cache."""
    return np.random.default_rng(0).integers(0, rows, (64, 2, PAIRS), dtype=np.int32)


class Trainer:
    """Each call takes one step on the next batch. `step(e, state, a, b)` donates both."""

    def __init__(self, step, init, rows):
        self.step, self.e = step, make_table(rows)
        self.state = init(self.e)
        self.batches = itertools.cycle([tuple(map(jnp.asarray, ab)) for ab in make_batches(rows)])

    def __call__(self):
        self.e, self.state, value = self.step(self.e, self.state, *next(self.batches))
        return self.e, value

    def rows(self, ids):
        return np.asarray(self.e[ids])


def functad(name, rows):
    tx = fd.optimizer(OPTAX[name])
    return Trainer(fd.train_step(loss, tx, sparse=True), tx.init, rows)


def dense(name, rows):
    def step(e, state, a, b):
        value, grad = jax.value_and_grad(loss)(e, a, b)
        updates, state = OPTAX[name].update(grad, state)
        return e + updates, state, value

    return Trainer(jax.jit(step, donate_argnums=(0, 1)), OPTAX[name].init, rows)


def by_hand(name, rows):
    """The loss split into a lookup and a function of rows. SGD need not merge repeats."""

    def step(e, state, a, b):
        ids = jnp.concatenate([a, b])
        value, grad = jax.value_and_grad(lambda x: jnp.sum(x[:PAIRS] * x[PAIRS:]))(e[ids])
        if name == "SGD":
            return e.at[ids].add(-RATE * grad), state, value
        ids, slots = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=rows)
        grad = jax.ops.segment_sum(grad, slots, len(ids))
        updates, new = OPTAX[name].update(
            grad, jax.tree.map(lambda x: x[ids] if x.ndim else x, state)
        )
        state = jax.tree.map(lambda x, y: x.at[ids].set(y) if x.ndim else y, state, new)
        return e.at[ids].add(updates), state, value

    return Trainer(jax.jit(step, donate_argnums=(0, 1)), OPTAX[name].init, rows)


def scatter(name, rows):
    """XLA adds a constant to the touched rows of the table and its state, and does nothing else."""

    def step(e, state, a, b):
        ids = jnp.concatenate([a, b])

        def touch(x):
            return x.at[ids].add(1e-6) if x.ndim else x

        return touch(e), jax.tree.map(touch, state), None

    return Trainer(jax.jit(step, donate_argnums=(0, 1)), OPTAX[name].init, rows)


class PyTorch:
    def __init__(self, name, rows):
        import torch

        torch.sparse.check_sparse_tensor_invariants.disable()
        device, self.wait = ("cuda", torch.cuda.synchronize) if GPU else ("cpu", lambda: None)
        weight = torch.tensor(np.asarray(make_table(rows)), device=device)
        self.e = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        self.optimiser = {
            "SGD": lambda p: torch.optim.SGD(p, RATE),
            "Adagrad": lambda p: torch.optim.Adagrad(p, RATE, initial_accumulator_value=0.1),
            "Adam": lambda p: torch.optim.SparseAdam(p, RATE, eps=1e-12),
        }[name](self.e.parameters())
        self.batches = itertools.cycle(torch.tensor(make_batches(rows), device=device).long())

    def __call__(self):
        a, b = next(self.batches)
        self.optimiser.zero_grad()
        (self.e(a) * self.e(b)).sum().backward()
        self.optimiser.step()
        self.wait()

    def rows(self, ids):
        return self.e.weight.detach()[ids.tolist()].cpu().numpy()


class Fbgemm:
    """FBGEMM's table, whose backward pass is the optimiser's step. On a CPU it has no Adam."""

    def __init__(self, name, rows):
        import torch
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.e = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer={"SGD": ops.OptimType.EXACT_SGD, "Adagrad": ops.OptimType.EXACT_ADAGRAD}[
                name
            ],
            learning_rate=RATE,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        self.weight = self.e.split_embedding_weights()[0]
        self.weight.copy_(torch.tensor(np.asarray(make_table(rows))))
        for accumulator in self.e.split_optimizer_states()[0] if name == "Adagrad" else ():
            accumulator.fill_(0.1)
        self.offsets = torch.arange(2 * PAIRS + 1)  # Bags of one row each.
        self.batches = itertools.cycle(torch.tensor(make_batches(rows)).long().flatten(1))

    def __call__(self):
        a, b = self.e(next(self.batches), self.offsets).chunk(2)
        (a * b).sum().backward()

    def rows(self, ids):
        return self.weight[ids.tolist()].numpy()


def compare(rows):
    peers = {"PyTorch": PyTorch, "hand-split JAX": by_hand, "dense JAX": dense, "scatter": scatter}
    if not GPU and importlib.util.find_spec("fbgemm_gpu"):
        peers["FBGEMM"] = Fbgemm
    first, times, ratios = make_batches(rows)[0].ravel(), [], []
    for name in OPTAX:
        ours, ms, speed = functad(name, rows), [], []
        ours()
        want = ours.rows(first)
        for peer, make in peers.items():  # One at a time: each holds up to three tables.
            if (peer, name) == ("FBGEMM", "Adam"):
                continue
            other = make(name, rows)
            other()
            if peer != "scatter":
                np.testing.assert_allclose(other.rows(first), want, atol=1e-5, err_msg=peer)
            found = race({"functad": ours, peer: other}, seconds=0.4)
            ms.append((1e3 * found["functad"], 1e3 * found[peer]))
            speed.append(found[peer] / found["functad"])
            del other
        lacking = [""] * (len(peers) - len(ms))
        times.append([name, float(np.median([x for x, _ in ms])), *(x for _, x in ms), *lacking])
        ratios.append([name, *speed, *lacking])
    title = f"{rows:,} x {WIDTH} table, {PAIRS:,} pairs"
    table(f"{title}: ms a step", ["optimiser", "functad", *peers], times)
    table(f"{title}: functad's speed as a multiple of", ["optimiser", *peers], ratios)


def peak_bytes():
    if GPU:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def full(rows, small):
    large = functad("SGD", rows)
    a, b = make_batches(rows)[0]
    ids, slots = np.unique([a, b], return_inverse=True)
    want = large.rows(ids).copy()
    np.subtract.at(want, slots.ravel(), RATE * large.rows(np.concatenate([b, a])))
    large()
    np.testing.assert_allclose(large.rows(ids), want, atol=1e-6)
    race({"large": large}, seconds=0.5)
    peak = peak_bytes()
    found = race({"large": large, "small": functad("SGD", small)})
    table(
        f"{rows:,} x {WIDTH} float32, SGD",
        ["table GB", "peak memory / table", "ms a step", f"ms at {small:,} rows", "ratio"],
        [
            [
                large.e.nbytes / 1e9,
                f"{peak / large.e.nbytes:.3f}",
                1e3 * found["large"],
                1e3 * found["small"],
                found["large"] / found["small"],
            ]
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="40M rows; needs 11 GB of memory")
    full_size = parser.parse_args().full
    print(machine())
    if full_size:
        full(40_000_000, 1_000_000)
    else:
        compare(1_000_000)
