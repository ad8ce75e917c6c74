"""Register the MNI152 template to a warped copy of itself, and recover the warp.

The warp is a smooth field of displacements, interpolated from a coarse lattice. Each voxel is a
particle that samples the volume at its displaced position, so `fd.from_grid` is the whole warp.

    python examples/register.py

Needs nilearn, matplotlib and tqdm.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import functad as fd

LATTICE = (6, 7, 6, 3)  # Control points, each with a displacement in voxels.


@fd.from_grid(size=2, ndim=3)
def trilinear(_, x, window):
    """The volume at the position `x`, from the eight voxels round it."""
    for t in x - jnp.floor(x):
        window = (1 - t) * window[0] + t * window[1]
    return window


def displacements(lattice, shape):
    return jax.image.resize(lattice, (*shape, 3), "cubic")


def warp(volume, lattice):
    voxels = jnp.moveaxis(jnp.indices(volume.shape), 0, -1)
    x = (voxels + displacements(lattice, volume.shape)).reshape(-1, 3)
    return trilinear(None, x, volume, at=jnp.floor(x).astype(int)).reshape(volume.shape)


def loss(lattice, moving, fixed):
    """The images' difference, and a little for roughness, which decides where they are blank."""
    roughness = sum(jnp.mean(jnp.diff(lattice, axis=axis) ** 2) for axis in range(3))
    return jnp.mean((warp(moving, lattice) - fixed) ** 2) + 1e-6 * roughness


def template(voxel):
    """The T1 template, as the means of blocks of `voxel` millimetres a side."""
    from nilearn import datasets

    image = datasets.load_mni152_template(resolution=1).get_fdata(dtype="float32")
    x, y, z = (n // voxel for n in image.shape)
    image = image[: x * voxel, : y * voxel, : z * voxel]
    return jnp.asarray(image.reshape(x, voxel, y, voxel, z, voxel).mean((1, 3, 5)))


def picture(path, fixed, moving, registered):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    difference = {"cmap": "RdBu", "vmin": -0.6, "vmax": 0.6}
    panels = {
        "warped copy": (fixed, {"cmap": "gray"}),
        "difference before": (moving - fixed, difference),
        "difference after": (registered - fixed, difference),
    }
    for ax, (title, (volume, style)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        ax.imshow(volume[:, :, volume.shape[2] // 2].T, origin="lower", **style)
        ax.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    from tqdm import trange

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--voxel", type=int, default=3, help="in millimetres")
    parser.add_argument("--updates", type=int, default=150)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args()
    if not 1 <= args.voxel <= 16 or args.updates < 1:
        parser.error("--voxel must be from 1 to 16, and --updates at least 1")

    moving = template(args.voxel)
    truth = jax.random.normal(jax.random.key(0), LATTICE) * 4 / args.voxel
    fixed = fd.jit(warp)(moving, truth)

    optimizer = fd.optimizer(
        optax.adam(optax.cosine_decay_schedule(0.6 / args.voxel, args.updates))
    )
    step = fd.train_step(loss, optimizer)
    lattice = jnp.zeros(LATTICE)
    state = optimizer.init(lattice)
    for _ in (bar := trange(args.updates, desc="Registering")):
        lattice, state, value = step(lattice, state, moving, fixed)
        bar.set_postfix(loss=f"{value:.1e}", refresh=False)

    def error(lattice):
        """The mean distance, within the brain, from the true displacement."""
        wrong = np.linalg.norm(displacements(lattice - truth, moving.shape), axis=-1)
        return args.voxel * wrong[np.asarray(fixed) > 0.2].mean()

    print(f"error before: {error(jnp.zeros(LATTICE)):.2f} mm, after: {error(lattice):.2f} mm")
    picture(args.out / "register.png", fixed, moving, fd.jit(warp)(moving, lattice))
    print(f"wrote {args.out / 'register.png'}")


if __name__ == "__main__":
    main()
