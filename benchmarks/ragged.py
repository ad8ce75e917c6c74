"""Variable-size inputs: skewed lists, message passing, batching, packing, and the cost of a call.

Name some parts to run only those: `python benchmarks/ragged.py messages`.
"""

import ctypes
import dataclasses
import enum
import itertools
import platform
import sys
import time
from pathlib import Path

import _molecule_peers as peers
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from _harness import machine, race, table, temp_bytes

import functad as fd
from functad import seq

rng = np.random.default_rng(0)
PARAMS = {
    name: jnp.asarray(rng.normal(size=shape) / 8, jnp.float32)
    for name, shape in dict(w1=(16, 64), b1=(64,), w2=(64, 64), b2=(64,), out=(64,)).items()
}
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


@dataclasses.dataclass
class Bag:
    points: list[np.ndarray]
    target: float


def bags(count):
    """Lengths at the quantiles of a log-normal law, so that every run has the same skew."""
    z = jax.scipy.special.ndtri((np.arange(256) + 0.5) / 256)
    lengths = rng.permutation(np.resize(np.ceil(np.exp(2.28 + 1.19 * np.asarray(z))), count))
    points = lambda n: list(rng.normal(size=(int(n), 16)).astype(np.float32))
    return [Bag(points(n), float(rng.normal())) for n in lengths]


def network(p, x, tanh=jnp.tanh):
    return tanh(tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"])


def loss(p, bags):
    pooled = lambda bag: seq.sum(seq.map(lambda x: network(p, x), bag.points))
    return seq.mean(seq.map(lambda bag: (pooled(bag) @ p["out"] - bag.target) ** 2, bags))


def flat_loss(p, x, ids, y):
    pooled = jax.ops.segment_sum(network(p, x), ids, len(y), indices_are_sorted=True)
    return jnp.mean((pooled @ p["out"] - y) ** 2)


def padded_loss(p, x, mask, y):
    return jnp.mean(((network(p, x) * mask[..., None]).sum(1) @ p["out"] - y) ** 2)


def flattened(items, capacity):
    x, lengths = np.concatenate([bag.points for bag in items]), [len(bag.points) for bag in items]
    ids = np.repeat(np.arange(len(items) + 1), [*lengths, capacity - len(x)])
    y = np.float32([bag.target for bag in items])
    return jax.device_put((np.pad(x, ((0, capacity - len(x)), (0, 0))), ids, y))


def gradient():
    items = bags(256)
    packed, lengths = fd.pack(items), np.array([len(bag.points) for bag in items])
    capacity, y = len(fd.tree.leaves(packed)[0]), np.float32([bag.target for bag in items])
    x = np.concatenate([bag.points for bag in items])
    mask = np.arange(lengths.max()) < lengths[:, None]
    square = np.zeros((*mask.shape, 16), np.float32)
    square[mask] = x
    programs = {
        "functad": (fd.jit(fd.grad(loss)), [packed]),
        "JAX, flattened by hand": (jax.jit(jax.grad(flat_loss)), flattened(items, capacity)),
        "JAX, padded": (jax.jit(jax.grad(padded_loss)), jax.device_put((square, mask, y))),
    }
    runs = {name: lambda f=f, args=args: f(PARAMS, *args) for name, (f, args) in programs.items()}

    tp = {
        k: torch.tensor(np.array(v), device=DEVICE, requires_grad=True) for k, v in PARAMS.items()
    }
    tx = [torch.tensor(np.array(bag.points), device=DEVICE) for bag in items]

    def loop():
        errors = [
            network(tp, x, torch.tanh).sum(0) @ tp["out"] - t for x, t in zip(tx, y, strict=True)
        ]
        found = torch.autograd.grad(torch.stack(errors).square().mean(), list(tp.values()))
        return {k: g.cpu().numpy() for k, g in zip(tp, found, strict=True)}

    runs["PyTorch, a loop"] = loop
    for run in runs.values():
        a, b = run()["w1"], loop()["w1"]
        assert np.linalg.norm(a - b) < 5e-3 * np.linalg.norm(b)
    times = race(runs, seconds=2, rounds=10)
    memory = {name: temp_bytes(f, PARAMS, *args) / 1e6 for name, (f, args) in programs.items()}
    table(
        f"One gradient, 16-64-64 network, 256 lists (mean {lengths.mean():.0f}, longest "
        f"{lengths.max()}, {len(x):,} elements in a capacity of {capacity:,})",
        ["", "ms", "time / functad's", "temporary MB"],
        [(k, t * 1e3, t / times["functad"], memory.get(k, "")) for k, t in times.items()],
    )


def messages():
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import molecules

    mols, net = molecules.load()[0][:1024], molecules.new_network(rng)
    graphs, data = (list(map(f, mols)) for f in (peers.jraph_graph, peers.geometric_graph))
    ours, theirs = fd.jit(fd.grad(molecules.loss)), fd.jit(fd.grad(peers.jraph_loss))
    model, rows = peers.GeometricLoss(net).to(DEVICE), []

    def geometric(batch):
        found = torch.autograd.grad(model(batch.to(DEVICE)), list(model.parameters()))
        return found[0].T.cpu().numpy()

    steps = {
        "functad": lambda batch: ours(net, batch).embed.w,
        "jraph": lambda batch: theirs(net, batch).embed.w,
        "PyTorch Geometric": geometric,
    }

    def one_size(size):
        batches, starts = fd.batches(mols, size), range(0, len(mols), size)
        # jraph is padded as tightly as functad. The usual powers of two would cost it more.
        columns = lambda mol: (seq.map(lambda a: 1.0, mol.atoms), seq.map(lambda b: 1.0, mol.bonds))
        room = [list(map(len, fd.tree.leaves(seq.map(columns, batch)))) for batch in batches]
        draws = {
            "functad": lambda: batches,
            "jraph": lambda: (
                peers.jraph_batch(graphs[i : i + size], *r)
                for i, r in zip(starts, room, strict=True)
            ),
            "PyTorch Geometric": lambda: (
                peers.geometric_batch(data[i : i + size]) for i in starts
            ),
        }
        ready = {name: list(draw()) for name, draw in draws.items()}
        expected = geometric(ready["PyTorch Geometric"][0])
        for name, step in steps.items():
            assert np.linalg.norm(step(ready[name][0]) - expected) < 5e-3 * np.linalg.norm(expected)
        alone = race({k: lambda k=k: list(map(steps[k], ready[k])) for k in steps}, 1.5)
        drawn = race({k: lambda k=k: list(map(steps[k], draws[k]())) for k in steps}, 1.5)
        for k in steps:
            pairs = ((t[k] / len(starts) * 1e3, t[k] / t["functad"]) for t in (alone, drawn))
            rows.append((size, k, *itertools.chain(*pairs)))

    for size in (32, 256):
        one_size(size)
    table(
        "One gradient of the message-passing network of examples/molecules.py",
        ["molecules", "", "ms", "time / functad's", "ms with batching", "time / functad's"],
        rows,
    )


def scaling():
    ours, by_hand, programs = fd.jit(fd.grad(loss)), jax.jit(jax.grad(flat_loss)), {}
    for count in (256, 2560):
        items = bags(count)
        packed = fd.pack(items)
        programs["functad", count] = ours, [packed]
        programs["by hand", count] = by_hand, flattened(items, len(fd.tree.leaves(packed)[0]))
    runs = {key: lambda f=f, args=args: f(PARAMS, *args) for key, (f, args) in programs.items()}
    memory = {key: temp_bytes(f, PARAMS, *args) for key, (f, args) in programs.items()}
    found = [race(runs)]
    # glibc maps blocks over 32 MB afresh for each call, and the page faults swamp the work.
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(mmap_max, 0), libc.mallopt(trim_threshold, 2**30)
    found += [race(runs), memory]
    table(
        "Ten times the elements (2,560 lists against 256)",
        ["", "time", "time, when malloc keeps freed memory", "temporary memory"],
        [(k, *(x[k, 2560] / x[k, 256] for x in found)) for k in ("functad", "by hand")],
    )


def drawing():
    items, tx, rows = bags(2560), fd.optimizer(optax.adam(1e-3)), []
    step, state = fd.train_step(loss, tx), tx.init(PARAMS)
    for size in (32, 256):
        data = fd.batches(items, size, seed=0)
        stream = itertools.chain.from_iterable(itertools.repeat(data))
        ready = list(data)
        jax.block_until_ready([step(PARAMS, state, batch) for batch in ready])
        passes = {
            "draw": lambda s=stream, ready=ready: [next(s) for _ in ready],
            "step": lambda ready=ready: [step(PARAMS, state, batch) for batch in ready],
        }
        draw, use = (t / len(ready) * 1e3 for t in race(passes, seconds=0.5).values())
        room = sum(len(fd.tree.leaves(batch)[0]) for batch in ready)
        rows.append((size, draw, use, draw / use, room / sum(len(bag.points) for bag in items)))
    header = ["batch size", "draw, ms", "Adam step, ms", "draw / step", "capacity / elements"]
    table("Drawing from fd.batches, shuffling included", header, rows)


Kind = enum.Enum("Kind", "A B C")


@dataclasses.dataclass
class Particle:
    kind: Kind
    mass: float
    charge: int


def packing():
    kinds = list(Kind)
    items = [Particle(kinds[i % 3], i * 0.5, i % 5) for i in range(1_000_000)]
    start = time.perf_counter()
    jax.block_until_ready(fd.pack(items))
    seconds = time.perf_counter() - start
    table("fd.pack", ["", "seconds"], [("a million dataclasses of three fields", seconds)])


def calling():
    class Layer(eqx.Module):
        w: jax.Array
        b: jax.Array

    Plain = dataclasses.make_dataclass("Plain", ["w", "b"])
    forms = {
        "dict": lambda new: {f"w{i}": new() for i in range(100)},
        "50 Equinox modules": lambda new: [Layer(new(), new()) for _ in range(50)],
        "50 dataclasses (Equinox gets its modules)": lambda new: [
            Plain(new(), new()) for _ in range(50)
        ],
    }
    rows, double = [], lambda tree: jax.tree.map(lambda x: 2 * x, tree)
    ours, theirs = fd.jit(lambda tree: fd.tree.map(lambda x: 2 * x, tree)), eqx.filter_jit(double)
    for name, make in forms.items():
        mine = make(lambda: jnp.ones(4))
        other = [Layer(p.w, p.b) for p in mine] if "dataclasses" in name else mine
        runs = {"fd": lambda x=mine: ours(x) and None, "eqx": lambda x=other: theirs(x) and None}
        a, b = race(runs, seconds=0.5).values()
        rows.append((name, a * 1e6, b * 1e6, a / b))
    header = ["100 leaves in and out", "fd.jit, µs", "equinox.filter_jit, µs", "ratio"]
    table("The cost of a call", header, rows)


if __name__ == "__main__":
    print(machine())
    for part in (gradient, messages, drawing, packing, calling, scaling):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
