"""Learn a filter that removes noise from a photograph and keeps its edges.

    python examples/edge_filter.py [--steps 150] [--out out]

The model is written for one pixel: a weighted mean of its 5x5 window, in which a neighbour counts
for less the more it differs from the centre. It trains on the top half of the picture and is
scored on the bottom half, beside a linear filter that is trained the same way.
Needs scikit-image and matplotlib.
"""

import argparse
import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from skimage import data

import functad as fd


@dataclasses.dataclass
class Filter:
    place: jax.Array  # The log weight of each position in the window.
    contrast: jax.Array  # The log of how fast a weight falls with the difference.


@fd.stencil(radius=2, ndim=2, boundary="reflect")
def mean_by_likeness(p, window):
    weights = jnp.exp(p.place - jnp.exp(p.contrast) * (window - window[2, 2]) ** 2)
    return (weights * window).sum() / weights.sum()


@fd.stencil(radius=2, ndim=2, boundary="reflect")
def linear(kernel, window):
    return (kernel * window).sum()


def edge_preserving(passes, image):
    """Each pass has parameters of its own, since it sees less noise than the one before."""
    for p in passes:
        image = mean_by_likeness(p, image)
    return image


def train(model, params, rate, noisy, clean, steps):
    tx = fd.optimizer(optax.adam(rate))
    step = fd.train_step(lambda p, x, y: jnp.mean((model(p, x) - y) ** 2), tx)
    state = tx.init(params)
    for _ in range(steps):
        params, state, _ = step(params, state, noisy, clean)
    return params


def psnr(image, clean):
    return -10 * np.log10(np.mean((np.asarray(image) - clean) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    options = parser.parse_args()

    clean = data.camera().astype(np.float32) / 255
    noisy = clean + 0.08 * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    half = len(clean) // 2
    images = {"noisy": noisy[half:]}
    for name, model, params, rate in [
        ("linear", linear, jnp.full((5, 5), 1 / 25), 0.003),
        ("edge-preserving", edge_preserving, [Filter(jnp.zeros((5, 5)), jnp.ones(()))] * 2, 0.1),
    ]:
        params = train(model, params, rate, noisy[:half], clean[:half], options.steps)
        images[name] = model(params, noisy[half:])

    figure = Figure(figsize=(12, 6.6), layout="constrained")
    for axes, (name, image) in zip(
        figure.subplots(2, 2).flat, [*images.items(), ("clean", clean[half:])], strict=True
    ):
        title = f"{name}: {psnr(image, clean[half:]):.2f} dB" if name in images else name
        if name in images:
            print(title)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "edge_filter.png")
    print(f"Wrote {options.out / 'edge_filter.png'}")


if __name__ == "__main__":
    main()
