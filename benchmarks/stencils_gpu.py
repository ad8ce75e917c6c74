"""Stencils on a GPU, beside plain JAX, PyTorch and a copy of the volume.

Times the value of a loss and its gradients for the parameters and the volume. The peers keep their
default precision, so their matrix products may use TF32; the stencil is float32 throughout.
"""

import argparse
import concurrent.futures
import importlib.util
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave room for PyTorch.

import _stencil_models as models
import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table
from _stencil_models._plain import box, pad, slices
from _stencil_models.diffusion import diffuse

CALLS = 20  # Queued together, so that the time is the GPU's and not that of waiting for it.


def _shift(x, axis, step):
    """The neighbour along one axis, with no padded copy."""
    part = lambda start, stop: jax.lax.slice_in_dim(x, start, stop, axis=axis)
    parts = [part(1, None), part(-1, None)] if step > 0 else [part(0, 1), part(0, -1)]
    return jnp.concatenate(parts, axis)


def network_unrolled(p, x):
    """No matrix product, so XLA can fuse the whole forward pass."""
    taps = slices(x, box(1, 3), "edge")
    unit = lambda h: jnp.tanh(sum(t * p["w"][i, h] for i, t in enumerate(taps)) + p["b"][h])
    return sum(unit(h) * p["v"][h] for h in range(len(p["v"])))


def network_broadcast(p, x):
    taps = slices(x, box(1, 3), "edge")
    column = lambda v: v[:, None, None, None]
    hidden = sum(t * column(w) for t, w in zip(taps, p["w"], strict=True)) + column(p["b"])
    return (jnp.tanh(hidden) * column(p["v"])).sum(0)


def network_channels_first(p, x):
    kernel = p["w"].T.reshape(-1, 1, 3, 3, 3)
    hidden = jax.lax.conv(pad(x, 1, 3, "edge")[None, None], kernel, (1, 1, 1), "VALID")[0]
    return (jnp.tanh(hidden + p["b"][:, None, None, None]) * p["v"][:, None, None, None]).sum(0)


def diffusion_shifts(p, x):
    return diffuse(p, x, [_shift(x, a, s) for a in range(3) for s in (-1, 1)])


GPU_FORMS = {
    "network": {
        "unrolled": network_unrolled,
        "broadcast": network_broadcast,
        "conv, channels first": network_channels_first,
    },
    "diffusion": {"shifts": diffusion_shifts},
}


def difference(got, want):
    """The largest relative error, in the 2-norm, of the value or of a gradient."""
    host = lambda tree: [
        np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in jax.tree.leaves(tree)
    ]
    pairs = zip(host(got), host(want), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def queued(step, *args):
    def run():
        for _ in range(CALLS):
            out = step(*args)
        return out

    return run


def compare(name, size, torch_compile):
    model = models.MODELS[name]
    args = params, x = jax.device_put((model.params, models.volume(size)))
    plain = {f"JAX, {key}": form for key, form in (model.plain | GPU_FORMS[name]).items()}
    forms = {"fd.stencil": model.stencil("pallas"), **plain}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {k: pool.submit(models.jax_step(f).lower(*args).compile) for k, f in forms.items()}
    steps = {key: job.result() for key, job in jobs.items()}
    memory = {k: s.memory_analysis().temp_size_in_bytes / x.nbytes for k, s in steps.items()}
    contenders = {key: queued(step, *args) for key, step in steps.items()}
    if importlib.util.find_spec("torch"):
        import torch
        from _stencil_torch import torch_step

        torch.backends.cudnn.benchmark = True
        peers = {"PyTorch": False} | ({"PyTorch, compiled": True} if torch_compile else {})
        for key, compiled in peers.items() if torch.cuda.is_available() else ():
            step = torch_step(name, params, x, compiled=compiled, device="cuda")
            contenders[key] = queued(step)
    want = steps["fd.stencil"](*args)
    errors = {key: difference(run(), want) for key, run in contenders.items()}
    # Forms with no matrix product are in float32 too. Those with one are as much as 1% off.
    assert errors["JAX, unrolled" if name == "network" else "JAX, slices"] < 1e-4, errors
    assert all(error < 0.1 for error in errors.values()), errors

    contenders["a copy of the volume"] = queued(jax.jit(jnp.copy), x)
    times = {key: t / CALLS for key, t in race(contenders, seconds=0.3, rounds=3).items()}
    ours = times["fd.stencil"]
    rows = [
        (key, t * 1e3, t / ours, memory.get(key, ""), errors.get(key, ""))
        for key, t in times.items()
    ]
    header = ["form", "ms", "time / stencil's", "temporary volumes", "difference"]
    table(f"{name}, {size}^3", header, rows)
    best = min(plain, key=times.__getitem__)
    print(f"\n{times[best] / ours:.2f} times the speed of the best plain form ({best}).")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[256], help="the volume's side")
    parser.add_argument("--cells", nargs="+", choices=GPU_FORMS, default=list(GPU_FORMS))
    parser.add_argument("--torch-compile", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a CUDA device.")
    print(machine())
    for size in args.sizes:
        for name in args.cells:
            compare(name, size, args.torch_compile)


if __name__ == "__main__":
    main()
