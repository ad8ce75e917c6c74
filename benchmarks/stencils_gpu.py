"""Eight stencils on a GPU, beside plain JAX, PyTorch and a copy of their fields.

Times the value of a loss and its gradients for the parameters and the fields. The peers keep their
default precision, so their matrix products may use TF32, as may those of a stencil that runs on
XLA. The Pallas kernels are float32 throughout.
"""

import argparse
import concurrent.futures
import importlib.util
import itertools
import os
import sys
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave room for PyTorch.

import _stencil_models as models
import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table
from _stencil_models._plain import box, pad, slices
from _stencil_models.diffusion import diffuse

OURS = "fd.stencil"
COPY = "a copy of the fields"
SIDES = {"boltzmann": 2048, "automaton": 1024}  # These have many channels.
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


def compare(name, grid, torch_compile):
    """Print the cell's table, and return its row of the summary."""
    model = models.MODELS[name]
    args = params, *fields = jax.device_put((model.params, *model.fields(grid)))
    size = sum(x.nbytes for x in fields)
    plain = {f"JAX, {key}": form for key, form in (model.plain | GPU_FORMS.get(name, {})).items()}
    start = time.perf_counter()
    steps = {OURS: models.jax_step(model.stencil()).lower(*args).compile()}
    compile_time = time.perf_counter() - start
    is_pallas = any(call in steps[OURS].as_text() for call in ("mosaic_gpu", "gpu.triton"))
    other = "xla" if is_pallas else "pallas"
    forms = {f'fd.stencil, backend="{other}"': model.stencil(other), **plain}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {k: pool.submit(models.jax_step(f).lower(*args).compile) for k, f in forms.items()}
        with jax.default_matmul_precision("highest"):
            want = models.jax_step(next(iter(plain.values())))(*args)
    steps |= {key: job.result() for key, job in jobs.items()}
    memory = {key: step.memory_analysis().temp_size_in_bytes / size for key, step in steps.items()}
    contenders = {key: queued(step, *args) for key, step in steps.items()}
    if importlib.util.find_spec("torch"):
        import torch
        from _stencil_torch import torch_step

        torch.backends.cudnn.benchmark = True
        peers = {"PyTorch": False} | ({"PyTorch, compiled": True} if torch_compile else {})
        for key, compiled in peers.items() if torch.cuda.is_available() else ():
            step = torch_step(name, params, *fields, compiled=compiled, device="cuda")
            contenders[key] = queued(step)
    errors = {key: difference(run(), want) for key, run in contenders.items()}
    assert errors[OURS if is_pallas else next(iter(forms))] < 1e-4, errors
    assert all(error < 0.1 for error in errors.values()), errors  # TF32 is as much as 1% off.

    contenders[COPY] = queued(jax.jit(lambda xs: list(map(jnp.negative, xs))), fields)
    times = {key: t / CALLS for key, t in race(contenders, seconds=0.1, rounds=3).items()}
    ratios = {key: t / times[OURS] for key, t in times.items()}
    rows = [(k, t * 1e3, ratios[k], memory.get(k, ""), errors.get(k, "")) for k, t in times.items()]
    header = ["form", "ms", "time / ours", "temporary memory / fields", "error"]
    table(f"{name}, {' x '.join(map(str, grid))}", header, rows)
    best = min(plain, key=times.__getitem__)
    in_torch = min((ratios[key] for key in ratios if key.startswith("PyTorch")), default="")
    speed = times[OURS] * 1e3, ratios[best], in_torch, times[OURS] / times[COPY]
    return name, *speed, memory[OURS], memory[best], compile_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[None], help="the grid's side")
    parser.add_argument("--cells", nargs="+", choices=[*models.MODELS], default=[*models.MODELS])
    parser.add_argument("--torch-compile", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a CUDA device.")
    print(machine())
    rows = []
    for size, name in itertools.product(args.sizes, args.cells):
        ndim = len(models.MODELS[name].grid)
        side = size or SIDES.get(name, {2: 4096, 3: 256}[ndim])
        rows.append(compare(name, (side,) * ndim, args.torch_compile))
    header = ["cell", "ms", "JAX", "PyTorch", "time / copy", "memory", "JAX's", "compiling, s"]
    table("functad's time, and its speed as a multiple of each peer's best form", header, rows)


if __name__ == "__main__":
    main()
