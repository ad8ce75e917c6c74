"""Jacobians in bounded memory, and many outputs from one forward pass.

python benchmarks/jacobians.py [--only jacobian|outputs] [--points 5000] [--width 16]
"""

import argparse
import importlib.util
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table, temp_bytes

import functad as fd


def weights(*sizes):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(sizes)
    return [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32) for shape in shapes]


def network(params, x, tanh=jnp.tanh):
    for w in params[:-1]:
        x = tanh(x @ w)
    return x @ params[-1]


def agree(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-3, atol=1e-4)


def torch_rows(params, x, wanted):
    """`torch.func.jacrev`, whole and with a chunk size. It has no count of temporary memory."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params, x = [torch.tensor(np.array(w), device=device) for w in params], np.array(x)
    x = torch.tensor(x, device=device)
    f = lambda params: network(params, x, torch.tanh)[:, 0]
    for chunk_size in (None, 16):
        jacobian, best = torch.func.jacrev(f, chunk_size=chunk_size), float("inf")
        for _ in range(2):
            start = time.perf_counter()
            found = jacobian(params)
            if device == "cuda":
                torch.cuda.synchronize()
            best = min(best, time.perf_counter() - start)
        agree([block.cpu().numpy() for block in found], wanted)
        yield f"torch.func.jacrev, chunk_size={chunk_size}", best, None


def jacobian(points, width):
    params = jax.device_put(weights(4, width, width, 1))
    x = jnp.asarray(np.random.default_rng(1).normal(size=(points, 4)), jnp.float32)
    f = lambda params, x: network(params, x)[:, 0]
    jitted = {"fd.jacrev": fd.jit(fd.jacrev(f)), "jax.jacrev": jax.jit(jax.jacrev(f))}
    wanted = jitted["jax.jacrev"](params, x)
    agree(jitted["fd.jacrev"](params, x), wanted)
    times = race({name: lambda g=g: g(params, x) for name, g in jitted.items()}, rounds=2)
    found = [(name, times[name], temp_bytes(g, params, x)) for name, g in jitted.items()]
    if importlib.util.find_spec("torch"):
        found += torch_rows(params, x, wanted)
    _, our_time, our_bytes = found[0]
    table(
        f"Jacobian of {points:,} outputs for {sum(w.size for w in params):,} parameters",
        ["", "ms", "time / fd", "temporary MB", "memory / fd"],
        [
            (name, 1e3 * t, t / our_time, *((n / 1e6, n / our_bytes) if n else ("", "")))
            for name, t, n in found
        ],
    )


def outputs(count=32):
    """Each output is asked for by a call of its own, as when the next depends on the last."""
    params = jax.device_put(weights(64, 256, 256, 256, count))
    x = jnp.asarray(np.random.default_rng(1).normal(size=(256, 64)), jnp.float32)
    f = lambda params, x: (network(params, x) ** 2).mean(0)
    units = list(jnp.eye(count))

    forward = fd.jit(lambda params, x: fd.vjp(lambda p: f(p, x), params)[1])
    backward = fd.jit(lambda pullback, unit: pullback(unit)[0])
    gradient = jax.jit(jax.grad(lambda params, x, unit: f(params, x) @ unit))

    def ours():
        pullback = forward(params, x)
        return [backward(pullback, unit) for unit in units]

    def ours_eager():
        _, pullback = fd.vjp(lambda p: f(p, x), params)
        return [pullback(unit)[0] for unit in units]

    def ours_of():
        _, pullback = fd.vjp(lambda p: list(f(p, x)), params)
        return [pullback.of(lambda out, k=k: out[k])[0] for k in range(count)]

    eager = lambda: [jax.grad(lambda p, k=k: f(p, x)[k])(params) for k in range(count)]
    rows = []
    for mode, mine, theirs in [
        ("compiled", ours, lambda: [gradient(params, x, unit) for unit in units]),
        ("eager", ours_eager, eager),
        ("eager, by pullback.of", ours_of, eager),
    ]:
        agree(mine(), theirs())
        times = race({"fd": mine, "jax": theirs}, seconds=1.0, rounds=3)
        rows.append((mode, 1e3 * times["fd"], 1e3 * times["jax"], times["jax"] / times["fd"]))
    table(
        f"The gradients of {count} outputs of a four-layer network",
        ["", "one fd.vjp, ms", f"{count} calls of jax.grad, ms", "jax / fd"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["jacobian", "outputs"])
    parser.add_argument("--points", type=int, default=5000)
    parser.add_argument("--width", type=int, default=16)
    args = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")  # As PyTorch's default is.
    print(machine())
    if args.only != "outputs":
        jacobian(args.points, args.width)
    if args.only != "jacobian":
        outputs()
