"""Guess the hidden node of a syntax tree, with a network that is written for one tree.

The trees are the statements of Python's standard library. In each, the kind of one expression is
hidden: a call, a name, a comparison and so on. The baseline sees the same nodes as a bag, without
their links. The test statements come from files that training has not seen.
"""

import argparse
import ast
import dataclasses
import enum
import math
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import functad as fd
from functad import seq

CLASSES = [*ast.expr.__subclasses__(), *ast.stmt.__subclasses__()]
Kind = enum.Enum("Kind", [*(cls.__name__ for cls in CLASSES), "OTHER", "HIDDEN"])
Field = enum.Enum("Field", [*sorted({name for cls in CLASSES for name in cls._fields}), "OTHER"])
WIDTH = 32


@dataclasses.dataclass
class Node:
    kind: Kind
    field: Field  # Where its parent holds it, such as `func` or `args` in a call.
    children: list["Node"]


@dataclasses.dataclass
class Puzzle:
    clues: object  # The tree, or for the baseline its bag of nodes.
    answer: Kind


@dataclasses.dataclass
class Dense:
    w: jax.Array
    b: jax.Array

    def __call__(self, *inputs):
        return jnp.hstack(inputs) @ self.w + self.b


@dataclasses.dataclass
class Network:
    first: Dense
    second: Dense
    out: Dense


@dataclasses.dataclass
class Summary:
    """What a subtree tells its parent."""

    state: jax.Array
    hidden: jax.Array  # The state of the hidden node if it is in this subtree, and else zeros.


def tree_logits(net: Network, root: Node):
    nothing = Summary(jnp.zeros(WIDTH), jnp.zeros(WIDTH))

    def cell(node):  # Here `node.children` holds the children's summaries.
        below = seq.sum(node.children, initial=nothing)
        inputs = fd.one_hot(node.kind), fd.one_hot(node.field), below.state
        state = jnp.tanh(net.second(jax.nn.silu(net.first(*inputs))))
        return Summary(state, jnp.where(node.kind == Kind.HIDDEN, state, below.hidden))

    summary = seq.fold(cell, root, like=nothing)
    return net.out(summary.state, summary.hidden)


def bag(root: Node):
    """How often each kind and each field occurs."""
    counts, nodes = np.zeros(len(Kind) + len(Field), np.float32), [root]
    for node in nodes:  # It grows as the loop runs.
        counts[[fd.ordinal(node.kind), len(Kind) + fd.ordinal(node.field)]] += 1
        nodes += node.children
    return counts


def bag_logits(net: Network, counts):
    return net.out(jax.nn.silu(net.second(jax.nn.silu(net.first(counts)))))


def new_network(rng, inputs, width):
    def dense(inputs, outputs):
        w = rng.normal(size=(inputs, outputs)) * math.sqrt(2 / inputs)
        return Dense(jnp.asarray(w, jnp.float32), jnp.zeros(outputs))

    return Network(dense(inputs, width), dense(width, width), dense(2 * WIDTH, len(Kind)))


def puzzle_of(statement, rng):
    """The statement with one expression hidden, or None if it is too small or too large."""
    parts = list(ast.walk(statement))
    expressions = [part for part in parts if isinstance(part, ast.expr)]
    if len(expressions) < 4 or len(parts) > 150:
        return None
    hidden = expressions[rng.integers(len(expressions))]
    member = lambda cls, name: cls.__members__.get(name, cls.OTHER)

    def convert(part, field):
        children = [
            convert(child, name)
            for name, value in ast.iter_fields(part)
            for child in (value if isinstance(value, list) else [value])
            if isinstance(child, ast.AST) and child._fields  # Not operators, nor Load and Store.
        ]
        kind = Kind.HIDDEN if part is hidden else member(Kind, type(part).__name__)
        return Node(kind, member(Field, field), children)

    return Puzzle(convert(statement, "body"), member(Kind, type(hidden).__name__))


def load(files, rng):
    """The training and the test puzzles, each from the outermost statements that make one."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    train, test = [], []
    for i, path in enumerate(paths[:files]):
        pending = list(ast.parse(path.read_bytes()).body)
        for statement in pending:  # It grows as the loop runs.
            if puzzle := puzzle_of(statement, rng):
                (train if i % 5 else test).append(puzzle)
            else:
                pending += [x for x in ast.iter_child_nodes(statement) if isinstance(x, ast.stmt)]
    return train, test


def fit(name, logits, net, train, test, epochs):
    """The accuracy on the test puzzles after each epoch."""

    def loss(net, puzzles):
        error = lambda p: optax.softmax_cross_entropy(logits(net, p.clues), fd.one_hot(p.answer))
        return seq.mean(seq.map(error, puzzles))

    @fd.jit
    def accuracy(net, puzzles):
        right = lambda p: jnp.argmax(logits(net, p.clues)) == fd.ordinal(p.answer)
        return seq.mean(seq.map(right, puzzles))

    batches = fd.batches(train, 64, seed=0)
    rate = optax.cosine_onecycle_schedule(epochs * len(batches), 2e-2, pct_start=0.1)
    tx = fd.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))
    step, state, scores = fd.train_step(loss, tx), tx.init(net), []
    for _ in tqdm(range(epochs), desc=name, unit="epoch"):
        for batch in batches:
            net, state, _ = step(net, state, batch)
        scores.append(float(accuracy(net, test)))
    return scores


def plot(scores, path):
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, values in scores.items():
        axes.plot(range(1, len(values) + 1), values, marker="o", label=name)
    axes.set(xlabel="epoch", ylabel="held-out accuracy", title="The kind of a hidden expression")
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--files", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    rng = np.random.default_rng(0)
    train, test = load(args.files, rng)
    print(f"{len(train):,} trees to train on, and {len(test):,} to test")
    bags = [Puzzle(bag(p.clues), p.answer) for p in train + test]
    inputs = len(Kind) + len(Field)
    runs = {
        "Tree network": (tree_logits, new_network(rng, inputs + WIDTH, WIDTH), train + test),
        "Bag of nodes": (bag_logits, new_network(rng, inputs, 2 * WIDTH), bags),
    }
    scores = {
        name: fit(name, logits, net, data[: len(train)], fd.pack(data[len(train) :]), args.epochs)
        for name, (logits, net, data) in runs.items()
    }
    for name, values in scores.items():
        print(f"{name}: held-out accuracy {values[-1]:.3f}")
    common = max(Kind, key=[p.answer for p in train].count)
    print(f"Always {common.name}: {np.mean([p.answer is common for p in test]):.3f}")
    plot(scores, args.out / "trees.png")
    print(f"Saved {args.out / 'trees.png'}")


if __name__ == "__main__":
    main()
