"""Recover an elastic body's stiffness and first velocity from where it ends.

A cube is thrown at the floor and bounces. It is simulated by the material point method (MLS-MPM; Hu
et al., 2018): at each step the particles spread their mass and momentum on a grid, and then take
their new motion from it. The gradient runs back through all the steps, from a few checkpoints.
Lengths are in cells, time is in steps, and each particle has a mass of 1.

    python examples/mpm.py

Needs matplotlib and tqdm.
"""

import argparse
import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import functad as fd

GRAVITY = np.float32([0, 0, -6e-5])
FLOOR = 3  # The cells below this are solid.
EYE = np.eye(3, dtype=np.float32)
OFFSETS = np.moveaxis(np.indices((3, 3, 3), np.float32), 0, -1)  # Of a window's cells.


@dataclasses.dataclass
class Particle:
    x: jax.Array  # Position.
    v: jax.Array  # Velocity.
    C: jax.Array  # The velocity's gradient in space.
    F: jax.Array  # Deformation gradient.


def corner(x):
    """The first of the 3x3x3 cells that a particle at `x` touches."""
    return jnp.floor(x - 0.5)


def weights(x):
    """The weight of each of those cells (a quadratic B-spline), and the way to it from `x`."""
    t = x - corner(x)
    w = jnp.stack([0.5 * (1.5 - t) ** 2, 0.75 - (t - 1) ** 2, 0.5 * (t - 0.5) ** 2], 1)
    return (w[0, :, None, None] * w[1, :, None] * w[2])[..., None], OFFSETS - t


def spread(stiffness, p):
    """One particle's momentum and mass in each cell of its window. It is neo-Hookean."""
    w, way = weights(p.x)
    stress = stiffness * (p.F @ p.F.T - EYE + jnp.log(jnp.linalg.det(p.F)) * EYE)
    return jnp.concatenate([w * (p.v + way @ (p.C - 4 * stress).T), w], -1)


def move(_, p, velocity):
    """One particle after a step, from the velocity in each cell of its window."""
    w, way = weights(p.x)
    v = jnp.sum(w * velocity, (0, 1, 2))
    C = 4 * jnp.einsum("ijka,ijkb->ab", w * velocity, way)
    return Particle(p.x + v, v, C, p.F + C @ p.F)


spread_all = fd.to_grid(spread, size=3, ndim=3)
move_all = fd.from_grid(move, size=3, ndim=3)


@fd.stencil(radius=0, ndim=3)
def grid_velocity(_, window):
    """One cell's momentum over its mass, with gravity. Nothing moves down through the floor."""
    cell = window[0, 0, 0]
    x, y, z = cell[:3] / (cell[3] + 1e-10) + GRAVITY
    return jnp.stack([x, y, jnp.where((fd.cell_index()[2] < FLOOR) & (z < 0), 0, z)])


def step(stiffness, particles, shape):
    corners = corner(particles.x).astype(int)
    grid = spread_all(stiffness, particles, at=corners, shape=shape)
    return move_all(None, particles, grid_velocity(None, grid), at=corners)


def cube(side, velocity):
    """Eight particles to a cell, at rest in shape, a little above the floor."""
    x = np.indices((2 * side,) * 3, np.float32).reshape(3, -1).T / 2 + np.float32([4, 4, FLOOR + 2])
    every = lambda value: jnp.broadcast_to(value, (len(x), *value.shape))
    return Particle(jnp.asarray(x), every(velocity), every(0 * EYE), every(EYE))


@dataclasses.dataclass
class Throw:
    """What is to be recovered, in units that make each about 1."""

    log_stiffness: jax.Array
    speed: jax.Array

    @property
    def stiffness(self):
        return 1e-3 * jnp.exp(self.log_stiffness)

    @property
    def velocity(self):
        return 1e-2 * self.speed


def grid_shape(side):
    return (side + 14, side + 12, side + 10)


@fd.jit
def simulate(throw, side, steps):
    def advance(_, particles):
        return step(throw.stiffness, particles, grid_shape(side))

    return fd.loop(advance, cube(side, throw.velocity), steps, checkpoints=32)


def misfit(throw, target, side, steps):
    return jnp.mean((simulate(throw, side, steps).x - target) ** 2)


@fd.jit
def conservation_errors(throw, particles, side):
    """How far the totals on the grid, and back on the particles, are from the particles' own."""
    corners = corner(particles.x).astype(int)
    grid = spread_all(throw.stiffness, particles, at=corners, shape=grid_shape(side))
    after = move_all(None, particles, grid[..., :3] / (grid[..., 3:] + 1e-10), at=corners)
    momenta = jnp.stack([grid[..., :3].sum((0, 1, 2)), after.v.sum(0)])
    momentum = jnp.abs(momenta - particles.v.sum(0)).max() / jnp.abs(particles.v).sum()
    return jnp.abs(grid[..., 3].sum() / len(corners) - 1), momentum


def recover(guess, target, side, steps, updates):
    """The throw that ends at `target`, by L-BFGS, and the misfit after each update."""
    from tqdm import tqdm

    start, unravel = fd.tree.ravel(guess)
    value_and_grad = fd.jit(fd.value_and_grad(misfit))
    misfits = []

    def objective(vector):
        value, gradient = value_and_grad(unravel(np.float32(vector)), target, side, steps)
        return float(value), np.float64(fd.tree.ravel(gradient)[0])

    def report(intermediate_result):
        misfits.append(intermediate_result.fun)
        bar.set_postfix(misfit=f"{misfits[-1]:.1e}", refresh=False)
        bar.update()

    with tqdm(total=updates, desc="L-BFGS") as bar:
        options = {"maxiter": updates, "ftol": 1e-8}
        bounds = [(-2, 2)] * len(start)  # Keep the body on the grid, and the steps stable.
        found = scipy.optimize.minimize(
            objective, start, jac=True, bounds=bounds, callback=report, options=options
        )
    return unravel(np.float32(found.x)), misfits


def picture(path, start, target, ends, misfits):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    *views, curve = figure.subplots(1, 3)
    for ax, (title, end) in zip(views, ends.items(), strict=True):
        ax.plot(*start[:, ::2].T, ".", color="0.8", label="start")
        ax.plot(*target[:, ::2].T, "o", color="C1", label="true end")
        ax.plot(*end[:, ::2].T, ".", color="C0", markersize=3, label="end")
        ax.axhline(FLOOR - 1, color="black")
        ax.set(title=title, aspect="equal", xlabel="x", ylabel="height")
    views[0].legend()
    curve.semilogy(misfits)
    curve.set(title="misfit", xlabel="update")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=5, help="of the cube, in cells")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--updates", type=int, default=25)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args()
    if min(args.side, args.steps, args.updates) < 1:
        parser.error("--side, --steps and --updates must be at least 1")

    sizes = args.side, args.steps
    truth = Throw(jnp.float32(0.0), jnp.float32([1.2, 0.4, -0.5]))
    guess = Throw(jnp.float32(-0.7), jnp.zeros(3))
    end = simulate(truth, *sizes)
    mass, momentum = conservation_errors(truth, end, args.side)
    print(f"{len(end.x)} particles on a grid of {grid_shape(args.side)}")
    print(f"a transfer changes the mass by {mass:.1e} and the momentum by {momentum:.1e}")

    found, misfits = recover(guess, end.x, *sizes, args.updates)
    for name, throw in {"guess": guess, "found": found, "truth": truth}.items():
        print(f"{name}: stiffness {throw.stiffness:.3e}, velocity {np.round(throw.velocity, 5)}")
    error = jnp.abs(fd.tree.ravel(found)[0] - fd.tree.ravel(truth)[0]).max()
    print(f"largest error, in units of about 1: {error:.4f}")

    ends = {"first guess": simulate(guess, *sizes).x, "recovered": simulate(found, *sizes).x}
    picture(args.out / "mpm.png", cube(args.side, truth.velocity).x, end.x, ends, misfits)
    print(f"wrote {args.out / 'mpm.png'}")


if __name__ == "__main__":
    main()
