"""Segment white matter in a noisy MRI volume with a looped model of hard decisions.

Layer one looks at each voxel's neighbourhood, with shared parameters, and decides yes or no. Layer
two turns the decisions into new labels by a fixed vote. The two run in a loop, whose labels are
kept at one bit a voxel. The model trains on blocks from the back of the head, is scored on the
front, and then gives its loss and gradient on the whole volume, tile by tile.

    python examples/mri.py                                   # the MNI152 template from nilearn
    python examples/mri.py --image t1.nii.gz --labels aseg.nii.gz --label 2 41

With `--model unet`, a small 3-D U-Net takes its place. Each update then runs over the whole back of
the head, tile by tile within `--memory`, and the prediction by tiles is checked against the uncut
volume's.

    python examples/mri.py --model unet --memory 100MB

Needs nibabel and matplotlib, and nilearn for the template.
"""

import argparse
import dataclasses
import pathlib
import time
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import functad as fd

FACES = ([0, 2, 1, 1, 1, 1], [1, 1, 0, 2, 1, 1], [1, 1, 1, 1, 0, 2])  # A window's six neighbours.


@dataclasses.dataclass
class Params:
    image: jax.Array  # (27, hidden)
    labels: jax.Array  # (hidden,)
    bias: jax.Array  # (hidden,)
    out: jax.Array  # (hidden,)
    threshold: jax.Array


def init(key, hidden=8):
    first, second = jax.random.split(key)
    return Params(
        image=0.2 * jax.random.normal(first, (27, hidden)),
        labels=jnp.zeros(hidden),
        bias=jnp.zeros(hidden),
        out=0.5 * jax.random.normal(second, (hidden,)),
        threshold=jnp.zeros(()),
    )


def around(window):
    return sum(window[at] for at in zip(*FACES, strict=True))


@fd.stencil(radius=(1, 1, 1), boundary="edge")
def decision(p, image, labels):
    """Layer one: yes or no, from the image and the labels nearby."""
    hidden = jnp.tanh(image.ravel() @ p.image + (around(labels) / 3 - 1) * p.labels + p.bias)
    return fd.decide(hidden @ p.out - p.threshold)


@fd.stencil(radius=(1, 1, 1), boundary="edge")
def vote(_, decisions):
    """Layer two: a voxel follows its own decision, unless five of its six neighbours object."""
    return fd.decide(3 * decisions[1, 1, 1] + around(decisions) - 4.5)


def step(p, image, labels):
    return vote(None, decision(p, image, labels))


def segment(p, image, steps=3):
    body = lambda i, labels: step(p, image, labels)
    return fd.loop(body, jnp.zeros_like(image), steps, bits=lambda labels: labels)


def overlap(p, image, truth):
    """Each voxel's share of the two sums that make a Dice score."""
    labels = segment(p, image)
    return {"both": labels * truth, "either": labels + truth}


def dice(sums):
    return (2 * sums["both"] + 1) / (sums["either"] + 1)


def train(image, truth, updates, size=24, batch=4):
    """Fit to random blocks, each centred near a labelled voxel or, one in four, anywhere."""
    rng, shape = np.random.default_rng(1), np.array(image.shape)
    size, labelled = np.minimum(size, shape), np.flatnonzero(truth)

    def block():
        voxel = rng.choice(labelled) if rng.random() < 0.75 else rng.integers(truth.size)
        corner = np.clip(np.unravel_index(voxel, shape) - rng.integers(size), 0, shape - size)
        return tuple(map(slice, corner, corner + size))

    def loss(p, images, truths):
        parts = fd.vmap(overlap, (None, 0, 0))(p, images, truths)
        return 1 - dice(fd.tree.map(jnp.sum, parts))

    tx = fd.optimizer(optax.adam(optax.cosine_decay_schedule(0.03, updates)))
    update, p = fd.train_step(loss, tx), init(jax.random.key(0))
    state, losses = tx.init(p), []
    for n in range(1, updates + 1):
        boxes = [block() for _ in range(batch)]
        p, state, value = update(
            p, state, *(np.stack([x[b] for b in boxes]) for x in (image, truth))
        )
        losses.append(float(value))
        if n % 100 == 0 or n == updates:
            print(f"update {n}: Dice on training blocks {1 - np.mean(losses[-100:]):.3f}")
    return p


def unet_init(key, width=4):
    """A kernel (size, size, size, in, out) and a bias for each layer."""
    shapes = {
        "enter": (3, 1, width),
        "down": (2, width, 2 * width),
        "low": (3, 2 * width, 2 * width),
        "up": (2, 2 * width, width),
        "merge": (1, 2 * width, width),
        "leave": (1, width, 1),
    }
    draw = jax.nn.initializers.he_normal()
    keys = jax.random.split(key, len(shapes))
    return {
        name: (draw(key, (size, size, size, ins, outs)), jnp.zeros(outs))
        for key, (name, (size, ins, outs)) in zip(keys, shapes.items(), strict=True)
    }


def unet(p, image):
    """Each voxel's logit. Nothing here knows of tiles: fd.tiled finds the halo and the stride."""

    def layer(name, x, stride=1, conv=lax.conv_general_dilated):
        kernel, bias = p[name]
        layout = ("NDHWC", "DHWIO", "NDHWC")
        return conv(x, kernel, (stride,) * 3, "SAME", dimension_numbers=layout) + bias

    fine = jax.nn.gelu(layer("enter", image[None, ..., None]))
    coarse = jax.nn.gelu(layer("low", jax.nn.gelu(layer("down", fine, 2))))
    depth, height, width = image.shape
    again = layer("up", coarse, 2, lax.conv_transpose)[:, :depth, :height, :width]
    merged = jax.nn.gelu(layer("merge", jnp.concatenate([fine, again], -1)))
    return layer("leave", merged)[0, ..., 0]


def train_unet(image, truth, updates, memory):
    def error(p, image, truth):
        return optax.sigmoid_binary_cross_entropy(unet(p, image), truth.astype(float))

    loss = fd.tiled(error, memory=memory, reduce="mean")
    tx = fd.optimizer(optax.adam(optax.cosine_decay_schedule(0.05, updates), b1=0.8, b2=0.9))
    update = fd.train_step(loss, tx, jit=False)
    p = unet_init(jax.random.key(0))
    state = tx.init(p)
    for n in range(1, updates + 1):
        p, state, value = update(p, state, image, truth)
        if n % 10 == 0 or n == updates:
            print(f"update {n}: cross-entropy {value:.4f}")
    return p


def by_unet(image, truth, back, args):
    p = train_unet(image[back], truth[back], args.updates or 40, args.memory)
    logits = fd.tiled(unet, memory=args.memory, progress=True)(p, image)
    gap = np.abs(logits - fd.jit(unet)(p, image)).max()
    print(f"logits by tiles and on the whole volume differ by at most {gap:.1e}")
    return logits > 0


def by_loop(image, truth, back, args):
    p = train(image[back], truth[back], args.updates or 400)
    sums = fd.tiled(overlap, memory=args.memory, reduce="sum", progress=True)
    loss, gradient = fd.value_and_grad(lambda p: 1 - dice(sums(p, image, truth)))(p)
    norm = np.sqrt(sum(np.sum(np.square(g)) for g in fd.tree.leaves(gradient)))
    print(f"whole volume, by tiles: loss {loss:.4f}, gradient norm {norm:.2e}")
    return fd.tiled(segment, memory=args.memory)(p, image) > 0


class BadInput(Exception):
    """A fault in the user's files, which is reported without a traceback."""


def template():
    """The MNI152 T1 template, and where white matter is likelier than grey matter or neither."""
    from nilearn import datasets

    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    image, grey, white = (load(resolution=1).get_fdata(dtype="float32") for load in loaders)
    return image, white > np.maximum(grey, 1 - grey - white)


def read_nifti(path):
    """One 3-D volume with axes right, front, up and its scaling applied, and its affine."""
    import nibabel as nib

    try:
        nifti = nib.load(path)
        if len(nifti.shape) < 3 or min(nifti.shape[:3]) < 2 or np.prod(nifti.shape[3:]) != 1:
            raise BadInput(
                f"{path} has shape {nifti.shape}, but one 3-D volume is needed. From a series, "
                "save one frame: nibabel.load(path).slicer[..., 0].to_filename(new_path)."
            )
        if nifti.get_data_dtype().kind not in "iuf":
            raise BadInput(f"{path} holds complex or colour voxels. Save their magnitude instead.")
        data = nifti.get_fdata(dtype="float32").reshape(nifti.shape[:3])
        turned = nib.as_closest_canonical(nib.Nifti2Image(data, nifti.affine))
    except (OSError, EOFError, zlib.error, nib.filebasedimages.ImageFileError) as error:
        raise BadInput(f"Cannot read {path} as NIfTI: {error}") from None
    data = np.array(turned.dataobj, order="C")
    if missing := np.count_nonzero(~np.isfinite(data)):
        print(f"{path}: {missing:,} voxels are NaN or infinite, and are taken as 0")
    return np.nan_to_num(data, copy=False, posinf=0, neginf=0), turned.affine


def to_mask(labels, wanted, threshold):
    """The voxels to find, from a mask, a map of probabilities or a map of label numbers."""
    if threshold is not None:
        return labels > threshold
    if wanted:
        return np.isin(labels.round(), wanted)
    if labels.min() > -0.05 and labels.max() < 1.05:  # Resampling overshoots a little.
        return labels > 0.5
    values = np.unique(labels.round())
    if len(values) == 2 and values[0] == 0:
        return labels.round() != 0
    shown = ", ".join(f"{v:g}" for v in values[:12]) + ", ..." * (len(values) > 12)
    raise BadInput(
        f"The labels hold {shown}. Say which to find with --label, or, if they are probabilities "
        "on another scale than 0 to 1, give --threshold."
    )


def own_files(args):
    (image, affine), (labels, labels_affine) = read_nifti(args.image), read_nifti(args.labels)
    if image.shape != labels.shape or not np.allclose(affine, labels_affine, atol=1e-2):
        where = lambda x, a: (
            f"{x.shape} voxels of {np.linalg.norm(a[:3, :3], axis=0).round(2).tolist()} mm from "
            f"{a[:3, 3].round(2).tolist()}"
        )
        raise BadInput(
            f"The image and the labels are on different grids: {where(image, affine)}, against "
            f"{where(labels, labels_affine)}. Resample the labels with "
            "nibabel.processing.resample_from_to(labels, image, order=0)."
        )
    low, high = np.percentile(image, [0.1, 99.9]).tolist()
    if low == high:
        raise BadInput(f"{args.image} has no contrast: nearly every voxel is {low:g}.")
    return (image - low) / (high - low), to_mask(labels, args.label, args.threshold)


def split(truth):
    """The plane with half of the labels behind it. Left would mirror right, and test nothing."""
    counts = truth.sum((0, 2)).cumsum()
    middle = int(np.searchsorted(counts, counts[-1] / 2)) + 1
    if not 0 < counts[middle - 1] < counts[-1] or truth.all():
        raise BadInput(
            f"{counts[-1]:,} of {truth.size:,} voxels are labelled, which cannot be split into a "
            "back to train on and a front to test on. Check --labels, --label and --threshold."
        )
    return middle


def score(found, truth):
    return 2 * np.count_nonzero(found & truth) / (found.sum() + truth.sum())


def picture(path, image, truth, labels):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 10), layout="constrained")
    columns = {"image": image, "truth": truth, "model": labels}
    for axis, row in enumerate(figure.subplots(3, 3)):
        plane = truth.sum(tuple({0, 1, 2} - {axis})).argmax()
        for ax, (title, volume) in zip(row, columns.items(), strict=True):
            ax.imshow(volume.take(plane, axis).T, cmap="gray", origin="lower")
            ax.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def run(args):
    start = time.perf_counter()
    image, truth = own_files(args) if args.image else template()
    every = args.every or (2 if args.model == "unet" and not args.image else 1)
    image, truth = (x[::every, ::every, ::every] for x in (image, truth))
    noise = args.noise if args.noise is not None else 0.0 if args.image else 0.1
    image = image + noise * np.random.default_rng(0).standard_normal(image.shape, "float32")
    middle = split(truth)
    back, front = np.s_[:, :middle], np.s_[:, middle:]
    image = 4 * (image - image[back][truth[back]].mean())  # The tissue to find lies round zero.
    print(f"{image.shape} voxels; training on planes 0 to {middle - 1} from the back")

    labels = (by_unet if args.model == "unet" else by_loop)(image, truth, back, args)
    held_out = score(labels[front], truth[front])
    best = max(score(image[front] > t, truth[front]) for t in np.linspace(-2, 1, 31))
    print(f"held-out Dice {held_out:.3f} (the best threshold gives {best:.3f})")

    picture(args.out / "mri.png", image, truth, labels)
    print(f"wrote {args.out / 'mri.png'} after {time.perf_counter() - start:.0f} s")
    return held_out


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--image", help="your own 3-D image (.nii or .nii.gz)")
    parser.add_argument("--labels", help="its mask, probability map or label map")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--label", type=int, nargs="+", help="the label numbers to find")
    choice.add_argument("--threshold", type=float, help="find where the labels exceed this")
    parser.add_argument("--noise", type=float, help="default: 0.1 for the template, else 0")
    parser.add_argument("--updates", type=int, help="default: 400 for the loop, 40 for the U-Net")
    parser.add_argument("--model", choices=["loop", "unet"], default="loop")
    parser.add_argument(
        "--every", type=int, help="use every nth voxel; the U-Net takes the template's every 2nd"
    )
    parser.add_argument("--memory", default="200MB", help="the budget for tiles")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    args = parser.parse_args(argv)
    if bool(args.image) != bool(args.labels):
        parser.error("--image and --labels go together")
    if not args.image and (args.label or args.threshold is not None):
        parser.error("--label and --threshold need --image and --labels")
    if any(count is not None and count < 1 for count in (args.updates, args.every)):
        parser.error("--updates and --every must be at least 1")
    try:
        return run(args)
    except BadInput as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
