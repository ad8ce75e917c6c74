"""What a step on a row-sharded table exchanges, and the memory that it needs on each device.

The figures are the compiler's, for simulated CPU devices, so they hold for any machine and no
table is allocated. The dense step, compiled alike, is there for comparison.
"""

import jax
import jax.numpy as jnp
import optax
from _collectives import collectives, device_bytes, exchanged_bytes
from _harness import table
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import functad as fd

jax.config.update("jax_num_cpu_devices", 8)
WIDTH, PAIRS = 64, 8192
OPTAX = {"SGD": optax.sgd(0.01), "Adam": optax.adam(0.01)}


def loss(e, a, b):
    return jnp.sum(e[a] * e[b])


def compile_step(name, rows, devices, sparse):
    mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:devices])

    def shard(x):
        sharding = NamedSharding(mesh, P("x") if x.ndim else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    tx, ids = fd.optimizer(OPTAX[name]), jax.ShapeDtypeStruct((PAIRS,), jnp.int32)
    e = jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32)
    args = jax.tree.map(shard, (e, jax.eval_shape(tx.init, e), ids, ids))
    return fd.train_step(loss, tx, sparse=sparse, donate=True).lower(*args).compile()


def measure(name, rows, devices):
    ours, dense = (compile_step(name, rows, devices, sparse) for sparse in (True, False))
    shard = 4 * rows * WIDTH / devices
    assert max(c.nbytes for c in collectives(ours)) < shard, "A shard of the table was sent."
    share = shard * (3 if name == "Adam" else 1)
    megabytes = [f(c) / 1e6 for c in (ours, dense) for f in (exchanged_bytes, device_bytes)]
    return [name, f"{rows:,}", devices, *megabytes[:2], device_bytes(ours) / share, *megabytes[2:]]


if __name__ == "__main__":
    cases = [(name, 1_000_000, n) for name in OPTAX for n in (2, 4, 8)]
    cases += [(name, 40_000_000, 8) for name in OPTAX]
    columns = ["MB exchanged", "MB of memory"]
    table(
        f"For each device: width {WIDTH}, {PAIRS:,} pairs a step, JAX {jax.__version__}",
        ["optimiser", "rows", "devices", *columns, "memory / share of table and state"]
        + [f"dense: {column}" for column in columns],
        (measure(*case) for case in cases),
    )
