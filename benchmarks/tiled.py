"""The gradient of the MRI example's model on a memmapped volume 8 times the memory given.

It is set beside plain `fd.jit` on volumes that fit the device. Memory is the growth of the
process's own resident memory, sampled every millisecond; pages of the mapped file are the
system's cache, and are left out. Needs psutil.
"""

import argparse
import contextlib
import ctypes
import pathlib
import sys
import tempfile
import threading
import time

import jax
import numpy as np
import psutil
from _harness import machine, race, table, temp_bytes

import functad as fd

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import mri


def resident():
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def watch(run):
    """The seconds that a call takes, and the most that memory grows during it."""
    if sys.platform == "linux":  # Memory that was freed earlier would hide the growth.
        ctypes.CDLL(None).malloc_trim(0)
    samples, done = [resident()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(resident())

    sampler = threading.Thread(target=sample)
    sampler.start()
    start = time.perf_counter()
    jax.block_until_ready(run())
    seconds = time.perf_counter() - start
    done.set()
    sampler.join()
    return seconds, max(samples) - samples[0]


class Stub:
    """A volume that ends after a few reads: enough to compile its tiles, without a whole pass."""

    def __init__(self, volume):
        self.volume, self.shape, self.dtype, self.reads = volume, volume.shape, volume.dtype, 0

    def __getitem__(self, box):
        self.reads += 1
        if self.reads > 3:
            raise EOFError
        return self.volume[box]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="the side of the large volume")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    print(machine())
    p, rng = mri.init(jax.random.key(0)), np.random.default_rng(0)
    memory = 4 * args.size**3 // 8

    def error(p, image):
        return (mri.segment(p, image, args.steps) - (image > 0)) ** 2

    whole = fd.jit(fd.value_and_grad(lambda p, image: error(p, image).mean()))
    by_tiles = fd.value_and_grad(fd.tiled(error, memory=memory, reduce="mean"))
    with tempfile.TemporaryDirectory() as folder:
        volume = np.memmap(pathlib.Path(folder, "volume"), "float32", "w+", shape=(args.size,) * 3)
        for plane in volume:
            plane[:] = rng.standard_normal(plane.shape, "float32")
        volume.flush()

        parts = {n: jax.numpy.asarray(volume[:n, :n, :n]) for n in (64, 128)}
        eighths = fd.value_and_grad(fd.tiled(error, tile=(32, 32, 32), reduce="mean"))
        got, want = (fd.tree.leaves(f(p, parts[64])) for f in (eighths, whole))
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
        times = race({n: lambda x=x: whole(p, x) for n, x in parts.items()}, 0.5, rounds=2)
        rows = [
            (f"fd.jit, {n}^3", x.nbytes, temp_bytes(whole, p, x) + x.nbytes, times[n] / x.size)
            for n, x in parts.items()
        ]
        with contextlib.suppress(EOFError):
            by_tiles(p, Stub(volume))
        seconds, growth = watch(lambda: by_tiles(p, volume))
        rows.append((f"fd.tiled, {args.size}^3", volume.nbytes, growth, seconds / volume.size))
    best = min(row[3] for row in rows[:-1])
    table(
        f"Value and gradient of {args.steps} steps, with memory={memory / 1e6:.1f} MB",
        ("", "volume, MB", "memory used, MB", "of the budget", "ns a voxel", "ratio"),
        [(name, v / 1e6, m / 1e6, m / memory, t * 1e9, t / best) for name, v, m, t in rows],
    )


if __name__ == "__main__":
    main()
