"""Value and gradient of the steps of `examples/mpm.py`, and of the warp of `examples/register.py`.

Plain JAX runs the same particle functions under `vmap`, and a form that is tuned by hand.
"Recomputed" puts `jax.checkpoint` round each step. Every peer's answer is checked against ours.
"""

import argparse
import functools
import importlib.util
import pathlib
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table
from jax import lax
from jax.scipy.ndimage import map_coordinates

import functad as fd

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import _particles_jax
import mpm
import register

jax.tree_util.register_dataclass(mpm.Particle)
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
SHAPE = (64, 64, 64)
STIFFNESS = np.float32(1e-3)


def body(count, shuffled=False):
    """Particles at random in a cube of 32 cells a side, sorted by cell or not."""
    rng = np.random.default_rng(0)
    x = rng.uniform(16, 48, (count, 3))
    if not shuffled:
        x = x[np.lexsort(np.floor(x - 0.5).T[::-1])]
    v, C, F = (rng.normal(0, 0.01, (count, *shape)) for shape in ((3,), (3, 3), (3, 3)))
    return mpm.Particle(*(jnp.float32(leaf) for leaf in (x, v, C, F + np.eye(3))))


def recomputed(step):
    return jax.checkpoint(step, prevent_cse=False, static_argnums=2)


def scan(step, particles, steps):
    return lax.scan(lambda p, _: (step(p), None), particles, length=steps)[0]


def one_checkpoint(step, particles, steps):
    return fd.loop(lambda _, p: step(p), particles, steps, checkpoints=1)


def compiled(step, steps, particles, loop=scan):
    """The compiled value and gradient of some steps, and the seconds that compiling took."""

    def loss(stiffness, particles):
        return jnp.sum(loop(lambda p: step(stiffness, p, SHAPE), particles, steps).v ** 2)

    start = time.perf_counter()
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(STIFFNESS, particles).compile()
    return program, time.perf_counter() - start


def check(runs):
    want = jax.tree.leaves(runs["functad"]())
    for name, run in runs.items():
        for a, b in zip(jax.tree.leaves(run()), want, strict=True):
            np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max(), err_msg=name)


def megabytes(program):
    return program.memory_analysis().temp_size_in_bytes / 1e6


def simulation(count, steps):
    bodies = {"sorted": body(count), "shuffled": body(count, shuffled=True)}
    forms = {
        "functad": (mpm.step, scan),
        "functad, recomputed": (recomputed(mpm.step), scan),
        "functad, fd.loop with one checkpoint": (mpm.step, one_checkpoint),
        "JAX, vmap": (_particles_jax.mapped, scan),
        "JAX, by hand, recomputed": (recomputed(_particles_jax.by_hand), scan),
        "JAX, by hand, in chunks": (functools.partial(_particles_jax.by_hand, chunk=8192), scan),
    }
    programs = {k: compiled(f, steps, bodies["sorted"], loop) for k, (f, loop) in forms.items()}
    times = {}
    for order, particles in bodies.items():
        runs = {k: functools.partial(f, STIFFNESS, particles) for k, (f, _) in programs.items()}
        if DEVICE == "cpu" and importlib.util.find_spec("warp"):
            import _particles_warp

            runs["Warp"] = _particles_warp.value_and_gradient(STIFFNESS, particles, SHAPE, steps)
        if order == "shuffled":
            check(runs)
        times[order] = race(runs, seconds=0.8, rounds=2)
    rows = []
    for name in times["sorted"]:
        costs = [megabytes(programs[name][0]), programs[name][1]] if name in programs else ["", ""]
        speeds = [x for t in times.values() for x in (1e3 * t[name], t[name] / t["functad"])]
        rows.append([name, *speeds, *costs])
    header = ["", "sorted, ms", "over ours", "shuffled, ms", "over ours", "temp MB", "compile, s"]
    table(f"{steps} MPM steps of {count:,} particles on 64^3, value and gradient", header, rows)


def scaling(count, steps):
    runs = {}
    for n in (count, 10 * count):
        program, _ = compiled(recomputed(mpm.step), steps, body(n))
        for order in ("sorted", "shuffled"):
            runs[order, n] = functools.partial(program, STIFFNESS, body(n, order == "shuffled"))
    times = race(runs, seconds=0.6, rounds=2)
    pairs = {order: (times[order, count], times[order, 10 * count]) for order, _ in times}
    rows = [[order, 1e3 * few, 1e3 * many, many / few] for order, (few, many) in pairs.items()]
    table("Ten times the particles", ["", f"{count:,}, ms", f"{10 * count:,}, ms", "ratio"], rows)


def with_grid_sample(volume, x, target):
    import torch

    volume, x, target = (torch.tensor(np.asarray(a), device=DEVICE) for a in (volume, x, target))
    # PyTorch wants positions from -1 to 1, last axis first. That is done outside the timing.
    scale = 2 / (len(volume) - 1)
    grid = (x.flip(-1) * scale - 1).reshape(1, *volume.shape, 3).requires_grad_()
    volume = volume[None, None].requires_grad_()

    def run():
        warped = torch.nn.functional.grid_sample(volume, grid, align_corners=True)
        loss = torch.sum((warped.ravel() - target) ** 2)
        gradients = torch.autograd.grad(loss, (volume, grid))
        return loss.item(), gradients  # Reading the loss waits for a GPU.

    def in_our_form():
        loss, (d_volume, d_grid) = run()
        d_x = scale * d_grid.reshape(-1, 3).flip(-1)
        return loss, (d_volume[0, 0].cpu().numpy(), d_x.cpu().numpy())

    return run, in_our_form


def warping(size):
    rng = np.random.default_rng(0)
    shape = (size,) * 3
    volume, target = jnp.float32(rng.normal(size=shape)), jnp.float32(rng.normal(size=size**3))
    moved = register.displacements(jnp.float32(rng.normal(0, 2, register.LATTICE)), shape)
    x = (jnp.moveaxis(jnp.indices(shape), 0, -1) + moved).reshape(-1, 3)
    x = jnp.floor(x) + jnp.clip(x - jnp.floor(x), 1e-3, 1 - 1e-3)  # The slope jumps at a voxel.
    samplers = {
        "functad": (lambda v, x: register.trilinear(None, x, v, at=jnp.floor(x).astype(int)), x),
        "map_coordinates": (lambda v, x: map_coordinates(v, list(x), order=1), x.T),
    }
    runs, memory = {}, {}
    for name, (sample, points) in samplers.items():
        loss = lambda v, x, target, sample=sample: jnp.sum((sample(v, x) - target) ** 2)
        program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(volume, points, target).compile()
        runs[name] = functools.partial(program, volume, points, target)
        memory[name] = megabytes(program)

    def transposed():
        loss, (d_volume, d_x) = runs["map_coordinates"]()
        return loss, (d_volume, d_x.T)

    answers = {"functad": runs["functad"], "map_coordinates": transposed}
    if importlib.util.find_spec("torch"):
        runs["grid_sample"], answers["grid_sample"] = with_grid_sample(volume, x, target)
    check(answers)
    times = race(runs, seconds=0.9, rounds=3)
    rows = [[k, 1e3 * t, t / times["functad"], memory.get(k, "")] for k, t in times.items()]
    title = f"Trilinear warp of {size}^3, value and both gradients"
    table(title, ["", "ms", "over ours", "temp MB"], rows)


def main():
    parts = ["simulation", "scaling", "warping"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--particles", type=int, default=65_536)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--size", type=int, default=128, help="of the warped volume")
    args = parser.parse_args()
    print(machine())
    if args.only in (None, "simulation"):
        simulation(args.particles, args.steps)
    if args.only in (None, "scaling"):
        scaling(args.particles, args.steps)
    if args.only in (None, "warping"):
        warping(args.size)


if __name__ == "__main__":
    main()
