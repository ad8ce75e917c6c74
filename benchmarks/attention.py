"""Attention on lists of skewed lengths: `seq.dense` against padding to the longest."""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table, temp_bytes

import functad as fd
from functad import seq

WIDTH, HEADS, LISTS = 64, 4, 128
rng = np.random.default_rng(0)


def skewed_lengths():
    """At the quantiles of a log-normal law, as in `ragged.py`."""
    z = jax.scipy.special.ndtri((np.arange(LISTS) + 0.5) / LISTS)
    return rng.permutation(np.ceil(np.exp(2.28 + 1.19 * np.asarray(z))).astype(int))


def attend(layer, x, mask):
    return layer(x, x, x, jnp.broadcast_to(mask, (len(mask), len(mask))))


def loss(layer, batch):
    def one(xs):
        ys = seq.dense(lambda x, mask: attend(layer, x, mask), xs)
        return seq.sum(seq.map(lambda y: jnp.sum(y**2), ys))

    return seq.sum(seq.map(one, batch))


def padded_loss(layer, groups):
    def one(x, mask):
        return jnp.sum(attend(layer, x, mask) ** 2 * mask[:, None])

    return sum(jax.vmap(one)(x, mask).sum() for x, mask in groups)


def padded(items):
    lengths = np.array([len(xs) for xs in items])
    mask = np.arange(lengths.max()) < lengths[:, None]
    x = np.zeros((*mask.shape, WIDTH), np.float32)
    x[mask] = np.concatenate(items)
    return jax.device_put((x, mask))


def main():
    lengths = skewed_lengths()
    items = [rng.normal(size=(n, WIDTH)).astype(np.float32) for n in lengths]
    layer = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=jax.random.key(0))
    powers = np.maximum(np.ceil(np.log2(lengths)), 3)
    buckets = [[items[i] for i in np.flatnonzero(powers == p)] for p in np.unique(powers)]
    by_hand = fd.jit(eqx.filter_grad(padded_loss))
    programs = {
        "functad": (fd.jit(fd.grad(loss)), fd.pack(items)),
        "JAX, padded to the longest": (by_hand, [padded(items)]),
        "JAX, in buckets made for this one batch": (by_hand, list(map(padded, buckets))),
    }
    runs = {name: lambda f=f, data=data: f(layer, data) for name, (f, data) in programs.items()}
    first, results = {}, []
    for name, run in runs.items():
        start = time.perf_counter()
        results.append(np.asarray(run().query_proj.weight))
        first[name] = time.perf_counter() - start
        assert np.linalg.norm(results[-1] - results[0]) < 1e-3 * np.linalg.norm(results[0])
    times = race(runs, seconds=2)
    memory = {name: temp_bytes(f, layer, data) / 1e6 for name, (f, data) in programs.items()}
    table(
        f"One gradient of Equinox's attention ({HEADS} heads, width {WIDTH}) on {LISTS} lists "
        f"(mean {lengths.mean():.0f}, longest {lengths.max()})",
        ["", "ms", "time / functad's", "temporary MB", "first call, s"],
        [(k, t * 1e3, t / times["functad"], memory[k], first[k]) for k, t in times.items()],
    )


if __name__ == "__main__":
    print(machine())
    main()
