"""Train on several processes joined by `jax.distributed`: a batch, a table and a volume.

Without arguments this starts two local processes, with two CPU devices each. On a cluster, run it
once on each host with --coordinator HOST:PORT, --processes N and that host's --index.
"""

import argparse
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import functad as fd
from functad import seq


@fd.stencil(radius=1, ndim=2, boundary="wrap")
def diffuse(rate, u):
    return u[1, 1] + rate * jnp.tanh(u.mean() - u[1, 1])


def bag_loss(w, bags):
    return seq.mean(
        seq.map(lambda bag: (seq.sum(seq.map(lambda x: jnp.sin(w * x), bag))) ** 2, bags)
    )


def table_loss(table, a, b):
    return jnp.mean((jnp.sum(table[a] * table[b], axis=1) - 1) ** 2)


def volume_loss(rate, volume):
    return jnp.mean(fd.loop(lambda _, u: diffuse(rate, u), volume, 4) ** 2)


def train(loss, params, batches, **options):
    tx = fd.optimizer(optax.adam(0.05))
    step, state, losses = fd.train_step(loss, tx, **options), tx.init(params), []
    for batch in batches:
        params, state, value = step(params, state, *batch)
        losses.append(float(value))
    return losses


def run(split):
    """The losses of three small trainings. With `split=None`, all on this process's device."""
    rng = np.random.default_rng(0)  # The same data on every process.
    bags = [rng.normal(size=rng.integers(9)).tolist() for _ in range(24)]
    table, volume = rng.normal(size=(2, 64, 8)).astype(np.float32)
    pairs = tuple(rng.integers(64, size=(2, 16)))
    place = lambda x: jax.device_put(x, split)  # Each process copies only its own part.
    return {
        "batch": train(bag_loss, jnp.ones(()), zip(fd.batches(bags, 8, sharding=split))),
        "table": train(table_loss, place(table), [pairs] * 3, sparse=True),
        "volume": train(volume_loss, jnp.ones(()), [(place(volume),)] * 3),
    }


def worker(args):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        args.coordinator, args.processes, args.index, coordinator_bind_address=args.coordinator
    )
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    sharded, alone = run(jax.NamedSharding(mesh, jax.P("x"))), run(None)
    for name, losses in sharded.items():
        np.testing.assert_allclose(losses, alone[name], rtol=1e-4)
        if args.index == 0:
            print(f"{name}: {np.round(losses, 4)} on {jax.device_count()} devices, as on one")
    jax.distributed.shutdown()


def launch(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--coordinator={address}", f"--processes={processes}"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen([*command, f"--index={i}"], env=environment) for i in range(processes)
    ]
    try:
        return max(abs(process.wait(timeout=600)) for process in workers)
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--index", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(worker(arguments) if arguments.coordinator else launch(arguments.processes))
