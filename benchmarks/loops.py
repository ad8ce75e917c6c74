"""Memory and time for the gradient of 64 steps of the MRI example's model.

Memory is always for 128^3 voxels: it is the compiler's count of the peak of temporary buffers.
Times are for 48^3 voxels, or with --size 128 for the full volume, which takes some minutes.
"""

import argparse
import functools
import itertools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table, temp_bytes
from jax import lax

import functad as fd

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import mri

STEPS, CHECKPOINTS, FULL = 64, 8, 128


def shifted(x):
    """The 27 shifted copies of a volume, by their place in the window."""
    padded, places = jnp.pad(x, 1, "edge"), itertools.product(range(3), repeat=3)
    return {at: lax.slice(padded, at, np.add(at, x.shape).tolist()) for at in places}


def plain_step(p, image, labels, conv=False):
    """`mri.step` in plain JAX, on stacked windows or by a convolution."""
    if conv:
        x, w = jnp.pad(image, 1, "edge")[None, ..., None], p.image.reshape(3, 3, 3, 1, -1)
        layout = "NXYZC", "XYZIO", "NXYZC"
        seen = lax.conv_general_dilated(x, w, (1, 1, 1), "VALID", dimension_numbers=layout)[0]
    else:
        seen = jnp.stack(list(shifted(image).values()), -1) @ p.image
    near = mri.around(shifted(labels)) / 3 - 1
    decisions = fd.decide(
        jnp.tanh(seen + near[..., None] * p.labels + p.bias) @ p.out - p.threshold
    )
    return fd.decide(3 * decisions + mri.around(shifted(decisions)) - 4.5)


def scan(step, labels):
    body = jax.checkpoint(lambda labels, _: (step(labels), None), prevent_cse=False)
    return lax.scan(body, labels, length=STEPS)[0]


def equinox_scan(step, labels):
    from equinox.internal import scan

    body = lambda labels, _: (step(labels), None)
    return scan(body, labels, None, STEPS, kind="checkpointed", checkpoints=CHECKPOINTS)[0]


def loop(**options):
    return lambda step, labels: fd.loop(lambda i, x: step(x), labels, STEPS, **options)


K, BITS = {"checkpoints": CHECKPOINTS}, {"bits": lambda labels: labels}
CONTENDERS = {
    "scan": ("lax.scan + jax.checkpoint, plain body (windows)", scan, plain_step),
    "conv": (
        "lax.scan + jax.checkpoint, plain body (lax.conv)",
        scan,
        functools.partial(plain_step, conv=True),
    ),
    "bits": ("fd.loop, bits", loop(**BITS), mri.step),
    "loop": ("fd.loop", loop(), mri.step),
    "equinox": (f"Equinox, {CHECKPOINTS} checkpoints, stencil body", equinox_scan, mri.step),
    "checkpoints": (f"fd.loop, {CHECKPOINTS} checkpoints", loop(**K), mri.step),
    "both": (f"fd.loop, {CHECKPOINTS} checkpoints and bits", loop(**K, **BITS), mri.step),
}


def gradient(run, step):
    def loss(p, image):
        labels = run(lambda labels: step(p, image, labels), jnp.zeros_like(image))
        return jnp.mean((labels - (image > 0)) ** 2)

    return fd.jit(fd.value_and_grad(loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=48, help="the side of the volume that is timed")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="in which the contenders take turns")
    args = parser.parse_args()
    print(machine())
    p = fd.tree.replace(mri.init(jax.random.key(0)), lambda p: p.labels, jnp.full(8, 0.1))
    image = jax.random.normal(jax.random.key(1), (args.size,) * 3)
    runs, memory, want = {}, {}, None
    for name, run, step in map(CONTENDERS.get, args.only):
        f = gradient(run, step)
        memory[name] = temp_bytes(f, p, jax.ShapeDtypeStruct((FULL,) * 3, "float32"))
        runs[name] = functools.partial(f.lower(p, image).compile(), p, image)
        found = np.concatenate([np.ravel(x) for x in fd.tree.leaves(runs[name]())])
        want = found if want is None else want
        # Rounding turns a decision here and there, so they agree closely but not exactly.
        assert np.linalg.norm(found - want) < 1e-3 * np.linalg.norm(want), name
    times = race(runs, rounds=args.rounds)
    first = next(iter(runs))
    rows = [
        (name, m / 1e6, m / (4 * FULL**3), m / memory[first], t, t / times[first])
        for (name, m), t in zip(memory.items(), times.values(), strict=True)
    ]
    header = "", f"MB at {FULL}^3", "volumes", "ratio", f"s at {args.size}^3", "ratio"
    table(f"Value and gradient of {STEPS} steps", header, rows)


if __name__ == "__main__":
    main()
