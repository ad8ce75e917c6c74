"""Stencils on the CPU: the value and both gradients, beside plain JAX, PyTorch and Warp.

    python benchmarks/stencils.py [--sizes 96 192] [--models network diffusion] [--all]

All plain JAX forms run at the first size, and only those within twice the best time at the others,
unless `--all` is given. PyTorch and Warp run if they are installed.
"""

import argparse
import importlib.util
import time

import jax
import numpy as np
from _harness import machine, race, table
from _stencil_models import MODELS, jax_step, torch_step, volume

OURS = "fd.stencil"
SLOW = 0.6  # Seconds. A contender that takes longer is timed by its one checked run.


def contenders(name, forms, size):
    """Functions of no arguments, and the temporary bytes of those that JAX compiles."""
    model, x = MODELS[name], volume(size)
    args, runs, temps = jax.device_put((model.params, x)), {}, {}
    for label, form in {OURS: model.stencil(), **forms}.items():
        compiled = jax_step(form).lower(*args).compile()
        runs[label] = lambda compiled=compiled: compiled(*args)
        temps[label] = compiled.memory_analysis().temp_size_in_bytes
    if importlib.util.find_spec("torch"):
        torch_step(model.torch, model.params, volume(4))()  # Start up outside the timing.
        runs["PyTorch"] = torch_step(model.torch, model.params, x)
    if importlib.util.find_spec("warp"):
        from _stencil_warp import warp_step

        warp_step(name, model.params, volume(4))()  # Compile outside the timing.
        runs["Warp"] = warp_step(name, model.params, x)
    return runs, temps


def check(label, got, want):
    # Warp adds millions of terms to each parameter's gradient one by one, in float32.
    shared = 0.1 if label == "Warp" else 5e-3
    pairs = [*zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)]
    for i, (a, b) in enumerate(pairs, 1):
        tolerance = (1e-4 if i == len(pairs) else shared) * np.abs(b).max()
        np.testing.assert_allclose(np.asarray(a), b, rtol=0, atol=tolerance, err_msg=label)


def measure(runs):
    want, times = jax.device_get(runs[OURS]()), {}
    for label, run in runs.items():
        start = time.perf_counter()
        got = jax.block_until_ready(run())
        times[label] = time.perf_counter() - start
        check(label, got, want)
    quick = {label: run for label, run in runs.items() if times[label] < SLOW or label == OURS}
    return times | race(quick, seconds=0.5, rounds=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[96, 192])
    parser.add_argument("--models", nargs="+", choices=[*MODELS], default=[*MODELS])
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(machine())
    for name in options.models:
        forms = {f"JAX, {label}": form for label, form in MODELS[name].plain.items()}
        for size in options.sizes:
            runs, temps = contenders(name, forms, size)
            times = measure(runs)
            memory = {k: (temp / 1e6, temp / temps[OURS]) for k, temp in temps.items()}
            table(
                f"{name}, {size}^3 cells",
                ["form", "ms", "time / ours", "temporary MB", "memory / ours"],
                [(k, t * 1e3, t / times[OURS], *memory.get(k, ("", ""))) for k, t in times.items()],
            )
            best = min(map(times.get, forms))
            forms = {k: form for k, form in forms.items() if options.all or times[k] < 2 * best}


if __name__ == "__main__":
    main()
