"""A tree network's gradient on skewed trees, against level sweeps by hand and PyTorch."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
from _harness import machine, race, table, temp_bytes

import functad as fd
from functad import seq

WIDTH, FEATURES = 64, 16
rng = np.random.default_rng(0)
SHAPES = dict(wx=(FEATURES, WIDTH), wh=(WIDTH, WIDTH), b=(WIDTH,), out=(WIDTH,))
PARAMS = {k: jnp.asarray(rng.normal(size=shape) / 16, jnp.float32) for k, shape in SHAPES.items()}


@dataclasses.dataclass
class Node:
    x: np.ndarray
    children: list["Node"]


def random_tree(size, reach):
    """Each node hangs below one of the `reach` nodes before it."""
    nodes = [Node(x, []) for x in rng.normal(size=(size, FEATURES)).astype(np.float32)]
    for i in range(1, size):
        nodes[rng.integers(max(i - reach, 0), i)].children.append(nodes[i])
    return nodes[0]


def forest():
    """Sizes at the quantiles of a log-normal law, so that every run has the same skew."""
    z = np.asarray(jax.scipy.special.ndtri((np.arange(256) + 0.5) / 256))
    return [random_tree(int(n), 32) for n in rng.permutation(np.ceil(np.exp(3 + z)))]


def cell(p, x, below, tanh=jnp.tanh):
    return tanh(x @ p["wx"] + below @ p["wh"] + p["b"])


def loss(p, trees):
    zeros = jnp.zeros(WIDTH)
    node = lambda n: cell(p, n.x, seq.sum(n.children, initial=zeros))
    return seq.mean(seq.map(lambda root: (seq.fold(node, root, like=zeros) @ p["out"]) ** 2, trees))


def by_depth(trees):
    """For each depth, the deepest first: the features, and each node's parent in the next level."""
    levels, nodes, parents = [], trees, np.arange(len(trees))
    while nodes:
        levels.append((np.stack([n.x for n in nodes]), np.int32(parents)))
        parents = np.repeat(np.arange(len(nodes)), [len(n.children) for n in nodes])
        nodes = [child for n in nodes for child in n.children]
    return levels[::-1]


def padded(levels):
    widest = max(len(x) for x, _ in levels)
    xs = np.stack([np.pad(x, ((0, widest - len(x)), (0, 0))) for x, _ in levels])
    return xs, np.stack(
        [np.pad(i, (0, widest - len(i)), constant_values=widest) for _, i in levels]
    )


def scanned_loss(p, xs, parents):
    """One `lax.scan` over the levels, each padded to the widest."""

    def level(below, data):
        x, parent = data
        return jax.ops.segment_sum(cell(p, x, below), parent, len(x), indices_are_sorted=True), None

    roots, _ = jax.lax.scan(level, jnp.zeros((xs.shape[1], WIDTH)), (xs, parents))
    return jnp.mean((roots[:256] @ p["out"]) ** 2)


def unrolled_loss(p, levels):
    """Each level at its own size. No work is wasted, but every batch is a new program."""
    below = jnp.zeros((len(levels[0][0]), WIDTH))
    for (x, parent), (above, _) in zip(levels, [*levels[1:], levels[-1]], strict=True):
        below = jax.ops.segment_sum(cell(p, x, below), parent, len(above), indices_are_sorted=True)
    return jnp.mean((below @ p["out"]) ** 2)


def torch_gradient(trees):
    p = {k: torch.tensor(np.array(v), requires_grad=True) for k, v in PARAMS.items()}
    zeros = torch.zeros(WIDTH)

    def convert(n):
        return Node(torch.tensor(n.x), [convert(child) for child in n.children])

    def embed(n):
        below = [embed(child) for child in n.children]
        return cell(p, n.x, sum(below[1:], below[0]) if below else zeros, torch.tanh)

    def gradient():
        value = (torch.stack([embed(root) for root in roots]) @ p["out"]).square().mean()
        return dict(
            zip(p, (g.numpy() for g in torch.autograd.grad(value, [*p.values()])), strict=True)
        )

    roots = [convert(root) for root in trees]
    return gradient


def compare(title, trees, unrolled):
    levels = by_depth(trees)
    programs = {
        "functad": (fd.jit(fd.grad(loss)), [fd.pack(trees)]),
        "JAX, a scan over levels": (
            jax.jit(jax.grad(scanned_loss)),
            jax.device_put(padded(levels)),
        ),
    }
    if unrolled:
        by_hand = jax.jit(jax.grad(unrolled_loss))
        programs["JAX, unrolled for this one batch"] = by_hand, [jax.device_put(levels)]
    runs = {name: lambda f=f, args=args: f(PARAMS, *args) for name, (f, args) in programs.items()}
    runs["PyTorch, recursive"] = torch_gradient(trees)
    first, found = {}, {}
    for name, run in runs.items():
        start = time.perf_counter()
        found[name] = np.asarray(run()["wh"])
        first[name] = time.perf_counter() - start
        assert np.linalg.norm(found[name] - found["functad"]) < 1e-3 * np.linalg.norm(found[name])
    times = race(runs, seconds=1)
    memory = {name: temp_bytes(f, PARAMS, *args) / 1e6 for name, (f, args) in programs.items()}
    sizes = [len(x) for x, _ in levels]
    table(
        f"{title}: {sum(sizes):,} nodes in {len(sizes)} levels, the widest of {max(sizes):,}",
        ["", "ms", "time / functad's", "temporary MB", "first call, s"],
        [(k, t * 1e3, t / times["functad"], memory.get(k, ""), first[k]) for k, t in times.items()],
    )


if __name__ == "__main__":
    print(machine())
    trees = forest()
    compare("One gradient, 256 trees", trees, unrolled=True)
    compare(
        "With a chain of 200 for one of them", [random_tree(200, 1), *trees[1:]], unrolled=False
    )
