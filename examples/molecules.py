"""Predict solubility with a message-passing network that is written for one molecule.

The data is RDKit's solubility set of 1,282 molecules, as shipped with datamol, with its own split.
"""

import argparse
import dataclasses
import enum
import math
from pathlib import Path

import datamol
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import functad as fd
from functad import seq

Element = enum.Enum("Element", "C N O S F Cl Br I P OTHER")
Orbitals = enum.Enum("Orbitals", "SP SP2 SP3 OTHER")
Order = enum.Enum("Order", "SINGLE DOUBLE TRIPLE AROMATIC OTHER")


@dataclasses.dataclass
class Atom:
    element: Element
    orbitals: Orbitals
    hydrogens: int
    in_ring: bool


@dataclasses.dataclass
class Bond:
    """One direction of a bond, by the positions of its atoms."""

    source: int
    target: int
    order: Order


@dataclasses.dataclass
class Molecule:
    name: str
    atoms: list[Atom]
    bonds: list[Bond]
    solubility: float


@dataclasses.dataclass
class Dense:
    w: jax.Array
    b: jax.Array

    def __call__(self, *inputs):
        return jnp.hstack(inputs) @ self.w + self.b


@dataclasses.dataclass
class Round:
    message: Dense
    update: Dense


@dataclasses.dataclass
class Network:
    embed: Dense
    rounds: list[Round]
    hidden: Dense
    out: Dense


def predict(net: Network, mol: Molecule):
    def embed(atom):
        kinds = fd.one_hot(atom.element), fd.one_hot(atom.orbitals)
        return jax.nn.silu(net.embed(*kinds, atom.hydrogens, atom.in_ring))

    def exchange(layer, h):
        send = lambda bond: jax.nn.silu(
            layer.message(seq.take(h, bond.source), fd.one_hot(bond.order))
        )
        targets = seq.map(lambda bond: bond.target, mol.bonds)
        inbox = seq.segment(seq.map(send, mol.bonds), targets, like=h, initial=0 * layer.message.b)
        return seq.map(lambda own, heard: own + jax.nn.silu(layer.update(own, heard)), h, inbox)

    h = seq.map(embed, mol.atoms)
    for layer in net.rounds:
        h = exchange(layer, h)
    return net.out(jax.nn.silu(net.hidden(seq.sum(h) / 10, seq.mean(h))))[0]


def loss(net, mols):
    return seq.mean(seq.map(lambda mol: (predict(net, mol) - mol.solubility) ** 2, mols))


def new_network(rng, width=64, rounds=3):
    def dense(inputs, outputs):
        w = rng.normal(size=(inputs, outputs)) / math.sqrt(2 * inputs)
        return Dense(jnp.asarray(w, jnp.float32), jnp.zeros(outputs))

    return Network(
        embed=dense(len(Element) + len(Orbitals) + 2, width),
        rounds=[
            Round(dense(width + len(Order), width), dense(2 * width, width)) for _ in range(rounds)
        ],
        hidden=dense(2 * width, width),
        out=dense(width, 1),
    )


def load():
    """The training and the test molecules."""
    member = lambda cls, name: cls.__members__.get(str(name), cls.OTHER)
    splits = {"train": [], "test": []}
    for row in datamol.data.solubility().itertuples():
        atoms = [
            Atom(
                member(Element, a.GetSymbol()),
                member(Orbitals, a.GetHybridization()),
                a.GetTotalNumHs(),
                a.IsInRing(),
            )
            for a in row.mol.GetAtoms()
        ]
        bonds = []
        for b in row.mol.GetBonds():
            i, j, order = b.GetBeginAtomIdx(), b.GetEndAtomIdx(), member(Order, b.GetBondType())
            bonds += [Bond(i, j, order), Bond(j, i, order)]
        splits[row.split].append(Molecule(row.NAME, atoms, bonds, row.SOL))
    return splits["train"], splits["test"]


def plot(measured, predicted, title, path):
    figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
    axes.axline((0, 0), slope=1, color="0.7", zorder=0)
    axes.scatter(measured, predicted, s=14)
    axes.set(xlabel="measured log S (mol/L)", ylabel="predicted", title=title, aspect="equal")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    train, test = load()
    batches = fd.batches(train, 32, seed=args.seed)
    rate = optax.cosine_onecycle_schedule(args.epochs * len(batches), 3e-3, pct_start=0.1)
    tx = fd.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))
    net = new_network(np.random.default_rng(args.seed))
    state, traces = tx.init(net), []
    # Python code in a step runs only while it compiles, so this counts the compiles.
    step = fd.train_step(lambda net, mols: traces.append(None) or loss(net, mols), tx)

    for _ in (bar := tqdm(range(args.epochs), desc="Training", unit="epoch")):
        losses = []
        for batch in batches:
            net, state, value = step(net, state, batch)
            losses.append(value)
        bar.set_postfix(rmse=f"{np.sqrt(np.mean(losses)):.2f}")

    predict_all = fd.jit(lambda net, mols: seq.map(lambda mol: predict(net, mol), mols))
    predicted = seq.stack(predict_all(net, fd.pack(test)))
    measured = np.array([mol.solubility for mol in test])
    rmse = lambda guess: np.sqrt(np.mean((guess - measured) ** 2))
    mean = np.mean([mol.solubility for mol in train])
    print(f"Test RMSE: {rmse(predicted):.3f} (the mean gives {rmse(mean):.2f})")
    print(f"Compiles of the step: {len(traces)}")

    picture, saved = args.out / "molecules.png", args.out / "molecules.npz"
    plot(measured, predicted, f"{len(test)} test molecules, RMSE {rmse(predicted):.2f}", picture)
    np.savez(saved, **fd.tree.to_dict(net))  # Back with fd.tree.from_dict(net, np.load(saved)).
    print(f"Saved {picture} and {saved}")


if __name__ == "__main__":
    main()
