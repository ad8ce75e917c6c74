"""All pairs of each item's elements, and a gradient for each item, on lists of skewed lengths."""

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table, temp_bytes

import functad as fd
from functad import seq

rng = np.random.default_rng(0)


def weights(**shapes):
    return {k: jnp.asarray(rng.normal(size=shape) / 8, jnp.float32) for k, shape in shapes.items()}


def clouds(count, mean, spread, width):
    """Lengths at the quantiles of a log-normal law, so that every run has the same skew."""
    z = np.asarray(jax.scipy.special.ndtri((np.arange(count) + 0.5) / count))
    lengths = rng.permutation(np.ceil(np.exp(mean + spread * z))).astype(int)
    return [rng.normal(size=(n, width)).astype(np.float32) for n in lengths]


def padded(items):
    lengths = np.array([len(x) for x in items])
    mask = np.arange(lengths.max()) < lengths[:, None]
    square = np.zeros((*mask.shape, items[0].shape[1]), np.float32)
    square[mask] = np.concatenate(items)
    return square, mask


def compare(title, params, programs):
    runs = {name: lambda f=f, args=args: f(params, *args) for name, (f, args) in programs.items()}
    found = [np.asarray(jax.tree.leaves(run())[0]) for run in runs.values()]
    assert all(np.linalg.norm(x - found[0]) < 1e-3 * np.linalg.norm(x) for x in found)
    memory = {name: temp_bytes(f, params, *args) / 1e6 for name, (f, args) in programs.items()}
    ours, *peers = runs
    rows = []
    # Two at a time, in short turns: a padded run disturbs the allocator for whichever comes next.
    for peer in peers:
        turns = 5 if "padded" in peer else 100
        times = race({name: runs[name] for name in (ours, peer)}, seconds=2, rounds=turns)
        rows = rows or [(ours, times[ours] * 1e3, 1, memory[ours])]
        rows.append((peer, times[peer] * 1e3, times[peer] / times[ours], memory[peer]))
    table(title, ["", "ms", "time / functad's", "temporary MB"], rows)


def potential(p, x, y):
    return jnp.tanh(jnp.tanh((x - y) @ p["w1"] + p["b1"]) @ p["w2"]) @ p["out"]


def all_pairs():
    def loss(p, items):
        felt = lambda x, xs: seq.sum(seq.map(lambda y: potential(p, x, y), xs))
        energy = lambda xs: seq.sum(seq.map(lambda x: felt(x, xs), xs))
        return seq.mean(seq.map(lambda xs: energy(xs) ** 2, items))

    def flat_loss(p, x, i, j, ids):
        each = potential(p, x[i], x[j])
        return jnp.mean(jax.ops.segment_sum(each, ids, len(items), indices_are_sorted=True) ** 2)

    def padded_loss(p, x, mask):
        each = potential(p, x[:, :, None], x[:, None]) * (mask[:, :, None] & mask[:, None])
        return jnp.mean(each.sum((1, 2)) ** 2)

    items = clouds(128, 2.3, 0.65, 3)
    lengths = np.array([len(x) for x in items])
    starts = np.cumsum(lengths) - lengths
    i, j = np.hstack(
        [np.indices((n, n)).reshape(2, -1) + a for n, a in zip(lengths, starts, strict=True)]
    )
    ids = np.repeat(np.arange(len(items)), lengths**2)
    # Rounded up as fd.pack rounds, by at most a quarter, so that batches can share a program.
    step = 1 << len(ids).bit_length() - 3
    spare = (0, -len(ids) % step)
    flat = (
        np.concatenate(items),
        np.pad(i, spare),
        np.pad(j, spare),
        np.pad(ids, spare, constant_values=len(items)),
    )
    compare(
        f"One gradient, a 3-32-32 network on all pairs of 128 lists (mean {lengths.mean():.0f}, "
        f"longest {lengths.max()}): {len(ids):,} pairs in a capacity of {len(flat[1]):,}",
        weights(w1=(3, 32), b1=(32,), w2=(32, 32), out=(32,)),
        {
            "functad": (fd.jit(fd.grad(loss)), [fd.pack(items)]),
            "JAX, pairs listed by hand": (jax.jit(jax.grad(flat_loss)), jax.device_put(flat)),
            "JAX, padded": (jax.jit(jax.grad(padded_loss)), jax.device_put(padded(items))),
        },
    )


def clipped_gradients():
    def network(p, x):
        return jnp.tanh(jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"])

    def clip(gradient):
        return fd.tree.map(lambda x: x / jnp.maximum(fd.tree.norm(gradient), 1), gradient)

    def ours(p, items):
        loss = lambda p, xs: (seq.sum(seq.map(lambda x: network(p, x), xs)) @ p["out"]) ** 2
        return seq.sum(seq.map(lambda xs: clip(fd.grad(loss)(p, xs)), items))

    def by_padding(p, x, mask):
        loss = lambda p, x, mask: (mask @ network(p, x) @ p["out"]) ** 2
        each = jax.vmap(lambda x, mask: clip(jax.grad(loss)(p, x, mask)))(x, mask)
        return jax.tree.map(lambda x: x.sum(0), each)

    items = clouds(256, 2.28, 1.19, 16)
    params = weights(w1=(16, 64), b1=(64,), w2=(64, 64), b2=(64,), out=(64,))
    size = len(items) * sum(x.nbytes for x in params.values()) / 1e6
    compare(
        f"The clipped gradients of 256 lists, which themselves take {size:.1f} MB",
        params,
        {
            "functad": (fd.jit(ours), [fd.pack(items)]),
            "JAX, padded": (jax.jit(by_padding), jax.device_put(padded(items))),
        },
    )


if __name__ == "__main__":
    print(machine())
    all_pairs()
    clipped_gradients()
