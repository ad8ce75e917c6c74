"""A loop of stencils on a sharded volume: the bytes that devices exchange, and each one's memory.

    python benchmarks/sharded_volume.py [--size 192] [--steps 4]

The figures are the compiler's, for the value and both gradients, on CPU devices. A step's bytes
are those of one step forward and one back. Plain JAX slices, split by XLA, are listed beside them.
"""

import argparse

import jax
import numpy as np
from _collectives import collectives, device_bytes
from _harness import machine, table
from _stencil_models import MODELS, jax_step, volume
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import functad as fd

MODEL = MODELS["diffusion"]


def compile_loop(form, steps, size, devices, kind):
    mesh = jax.make_mesh((devices,), ("z",), (kind,), devices=jax.devices()[:devices])
    x = jax.device_put(volume(size), NamedSharding(mesh, P("z")))
    params = jax.device_put(MODEL.params, NamedSharding(mesh, P()))
    step = jax_step(lambda p, x: fd.loop(lambda _, x: form(p, x), x, steps))
    compiled = step.lower(params, x).compile()
    return compiled, compiled(params, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=192)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(machine())
    plane, rows, want = 4 * options.size**2, [], None
    cases = [("fd.stencil", MODEL.stencil(), n, AxisType.Auto) for n in (1, 2, 4, 8)]
    cases += [("fd.stencil", MODEL.stencil(), n, AxisType.Explicit) for n in (2, 4, 8)]
    cases += [("JAX, slices", MODEL.plain["slices"], 8, AxisType.Auto)]
    for label, form, devices, kind in cases:
        compiled, result = compile_loop(form, options.steps, options.size, devices, kind)
        got = jax.tree.leaves(jax.device_get(result))
        want = want or got
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=2e-3 * np.abs(b).max(), err_msg=label)
        found = collectives(compiled)
        sent = sum(c.nbytes for c in found)
        gathers = sum(c.kind in ("all-gather", "all-to-all") for c in found)
        memory = device_bytes(compiled)
        blocks = memory / (plane * options.size / devices)
        rows.append((label, kind.name, devices, sent, sent / plane, gathers, memory / 1e6, blocks))
    table(
        f"{options.steps} steps of diffusion on {options.size}^3 cells, for each device",
        ["form", "mesh", "devices", "bytes a step", "in planes", "gathers", "MB", "in blocks"],
        rows,
    )


if __name__ == "__main__":
    main()
