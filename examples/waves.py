"""Recover the speed of sound in a 2-D medium from what receivers hear, by Gauss-Newton steps.

A stencil advances the wave, and `fd.scan` feeds in the source and records the receivers at each
step. Each Gauss-Newton step solves `(J'J + damping) step = -J'residual` by conjugate gradients,
with forward mode for the products by J and reverse mode for those by J'. J is never built.

    python examples/waves.py

Needs matplotlib and tqdm.
"""

import argparse
import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd

BACKGROUND = 0.45  # Cells a step. The scheme is stable below 1 / sqrt(2).
PERIOD = 36  # Of the source's pulse, in steps.


@dataclasses.dataclass
class Wave:
    now: jax.Array
    before: jax.Array


@fd.stencil(radius=(1, 1))
def advance(_, now, before, speed, friction):
    """One cell of the damped wave equation, one step on."""
    u, loss = now[1, 1], friction[1, 1]
    curvature = now[0, 1] + now[2, 1] + now[1, 0] + now[1, 2] - 4 * u
    return (2 - loss) * u - (1 - loss) * before[1, 1] + speed[1, 1] ** 2 * curvature


def sponge(size):
    """Friction near the borders, so that little comes back from them."""
    to_border = np.minimum(np.arange(size), np.arange(size)[::-1])
    depth = np.maximum(1 - to_border / (size / 8), 0) ** 2
    return np.float32(0.25 * np.maximum(depth[:, None], depth[None]))


def ring(size, count, turn=0.0):
    """The rows and columns of points on a circle just inside the sponge."""
    angles = 2 * np.pi * (np.arange(count) + turn) / count
    return np.round(size / 2 + 0.36 * size * np.stack([np.sin(angles), np.cos(angles)])).astype(int)


def pulse(steps):
    """A Ricker wavelet."""
    t = (np.pi * (np.arange(steps) / PERIOD - 1)) ** 2
    return np.float32((1 - 2 * t) * np.exp(-t))


def listen(speed, source, steps, checkpoints=None):
    """What each receiver hears at each step, from a pulse at `source`."""
    friction, receivers = sponge(len(speed)), ring(len(speed), 32)

    def step(wave, push):
        new = advance(None, wave.now, wave.before, speed, friction).at[*source].add(push)
        return Wave(new, wave.now), new[*receivers]

    silence = jnp.zeros_like(speed)
    return fd.scan(step, Wave(silence, silence), pulse(steps), checkpoints=checkpoints)[1]


def true_speed(size):
    """A fast body and a slow one."""
    y, x = np.indices((size, size)) / size
    bump = lambda cy, cx, width: np.exp(-((((y - cy) ** 2 + (x - cx) ** 2) / width**2) ** 2))
    return np.float32(BACKGROUND * (1 + 0.12 * bump(0.42, 0.4, 0.11) - 0.1 * bump(0.6, 0.62, 0.09)))


def survey(speed, shots):
    """The traces of all shots: (shot, step, receiver)."""
    size = len(speed)
    one = functools.partial(listen, speed, steps=round(2.2 * size) + PERIOD, checkpoints=24)
    return fd.vmap(one)(ring(size, shots, turn=0.37).T)


@fd.jit
def gauss_newton_step(speed, heard, iterations):
    def residual(speed):
        return survey(speed, len(heard)) - heard

    misfit, pullback = fd.vjp(residual, speed)

    def normal_matrix(v):
        _, change = fd.jvp(residual, (speed,), (v,))
        return pullback(change)[0] + 0.01 * v

    step, _ = jax.scipy.sparse.linalg.cg(normal_matrix, -pullback(misfit)[0], maxiter=iterations)
    return speed + step, jnp.sum(misfit**2)


def picture(path, truth, found, misfits):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for ax, title, speed in zip(maps, ("true speed", "recovered"), (truth, found), strict=True):
        image = ax.imshow(speed, cmap="RdBu_r", vmin=0.87 * BACKGROUND, vmax=1.13 * BACKGROUND)
        ax.plot(*ring(len(truth), 32)[::-1], "k.", markersize=3)
        ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=maps, label="cells a step")
    curve.semilogy(misfits, "o-")
    curve.set(title="misfit", xlabel="Gauss-Newton step", xticks=range(len(misfits)))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    from tqdm import trange

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=64, help="cells a side")
    parser.add_argument("--shots", type=int, default=6)
    parser.add_argument("--updates", type=int, default=5, help="Gauss-Newton steps")
    parser.add_argument("--iterations", type=int, default=8, help="of conjugate gradients, a step")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args()
    if args.size < 16 or min(args.shots, args.updates, args.iterations) < 1:
        parser.error("--size must be at least 16, and the other counts at least 1")

    truth = true_speed(args.size)
    heard = fd.jit(survey)(truth, args.shots)
    speed, misfits = jnp.full(truth.shape, BACKGROUND, "float32"), []
    for _ in (bar := trange(args.updates, desc="Gauss-Newton")):
        speed, misfit = gauss_newton_step(speed, heard, args.iterations)
        misfits.append(float(misfit))
        bar.set_postfix(misfit=f"{misfit:.2e}")
    misfits.append(float(jnp.sum((fd.jit(survey)(speed, args.shots) - heard) ** 2)))

    left = np.linalg.norm(speed - truth) / np.linalg.norm(BACKGROUND - truth)
    print(f"misfit from {misfits[0]:.2e} to {misfits[-1]:.2e}")
    print(f"share of the model's error that is left: {left:.3f}")
    picture(args.out / "waves.png", truth, speed, misfits)
    print(f"wrote {args.out / 'waves.png'}")


if __name__ == "__main__":
    main()
