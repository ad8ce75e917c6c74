"""Write your own Pallas kernels, forward and backward, and join them with `fd.custom_vjp`.

The layer is `y[i] = tanh(taps . x[i : i + 3] + bias)`, with its parameters in a plain dataclass.
`fd.stencil` would derive both kernels from that one line; this is the pattern for a kernel that it
cannot derive. It runs on a GPU if there is one, and in Pallas's interpreter otherwise.

    python examples/custom_kernel.py
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import pallas as pl

import functad as fd

BLOCK = 128  # Triton needs a power of two, and Mosaic GPU a multiple of 128.
TAPS = 3


@dataclasses.dataclass
class Filter:
    taps: jax.Array
    bias: jax.Array


def reference(layer, x):
    """The answer, in plain JAX. The signal is 0 beyond its end."""
    padded = jnp.pad(x, (0, TAPS - 1))
    return jnp.tanh(sum(layer.taps[k] * padded[k : k + len(x)] for k in range(TAPS)) + layer.bias)


def launch(body, blocks, sizes, *args):
    """Run `body(block, *input refs, *output refs)` for each block, with outputs of `sizes`."""
    outs = [jax.ShapeDtypeStruct((size,), jnp.float32) for size in sizes]
    device = jax.devices()[0]
    capability = float(device.compute_capability) if device.platform == "gpu" else 0
    if capability >= 9:
        from jax.experimental.pallas import mosaic_gpu as plgpu

        return plgpu.kernel(
            lambda *refs: body(jax.lax.axis_index("block"), *refs),
            out_type=outs,
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*args)
    options = {"interpret": True}
    if capability >= 8:
        from jax.experimental.pallas import triton

        options = {"compiler_params": triton.CompilerParams()}
    kernel = lambda *refs: body(pl.program_id(0), *refs)
    return pl.pallas_call(kernel, outs, grid=(blocks,), **options)(*args)


def forward_kernel(block, taps_ref, bias_ref, x_ref, y_ref):
    at = lambda shift: pl.ds(block * BLOCK + shift, BLOCK)
    y_ref[at(0)] = jnp.tanh(sum(taps_ref[k] * x_ref[at(k)] for k in range(TAPS)) + bias_ref[0])


def backward_kernel(block, taps_ref, x_ref, y_ref, dy_ref, dx_ref, sums_ref):
    """`y_ref` and `dy_ref` begin with `TAPS - 1` zeros."""
    at = lambda shift: pl.ds(block * BLOCK + shift, BLOCK)

    def slope(back):
        """The cotangent of tanh's argument, `back` places earlier."""
        y = y_ref[at(TAPS - 1 - back)]
        return dy_ref[at(TAPS - 1 - back)] * (1 - y * y)

    # Each place gathers from the outputs that read it, so it is written once: no atomics.
    dx_ref[at(0)] = sum(taps_ref[k] * slope(k) for k in range(TAPS))
    # Parameters are shared by all blocks, so each block writes partial sums of its own.
    for k in range(TAPS):
        sums_ref[block * (TAPS + 1) + k] = jnp.sum(slope(0) * x_ref[at(k)])
    sums_ref[block * (TAPS + 1) + TAPS] = jnp.sum(slope(0))


def padded(x, before=0, after=0):
    """Whole blocks, and room for the taps: a kernel must never read out of bounds."""
    return jnp.pad(x, (before, -len(x) % BLOCK + after))


@fd.custom_vjp
def apply(layer, x):
    blocks = pl.cdiv(len(x), BLOCK)
    inputs = layer.taps, layer.bias[None], padded(x, after=TAPS - 1)
    (y,) = launch(forward_kernel, blocks, [blocks * BLOCK], *inputs)
    return y[: len(x)]


def apply_fwd(layer, x):
    y = apply(layer, x)
    return y, (layer, x, y)


def apply_bwd(residuals, dy):
    layer, x, y = residuals
    blocks = pl.cdiv(len(x), BLOCK)
    inputs = layer.taps, padded(x, after=TAPS - 1), padded(y, TAPS - 1), padded(dy, TAPS - 1)
    dx, sums = launch(backward_kernel, blocks, [blocks * BLOCK, blocks * (TAPS + 1)], *inputs)
    sums = sums.reshape(blocks, TAPS + 1).sum(0)
    return Filter(taps=sums[:TAPS], bias=sums[TAPS]), dx[: len(x)]


apply.defvjp(apply_fwd, apply_bwd)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    x = jax.random.normal(jax.random.key(0), (1000,))
    truth = Filter(jnp.array([0.5, -1.0, 0.25]), jnp.array(0.1))
    layer = Filter(jnp.array([0.1, 0.2, 0.3]), jnp.array(0.0))
    target = reference(truth, x)
    loss = lambda form: lambda layer, x: jnp.sum((form(layer, x) - target) ** 2)

    got, want = (fd.jit(fd.grad(loss(form), (0, 1)))(layer, x) for form in (apply, reference))
    fd.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, want)
    print(f"On the {jax.default_backend()}, the kernels' gradients agree with plain JAX's.")

    tx = fd.optimizer(optax.adam(0.05))
    step, state = fd.train_step(loss(apply), tx), tx.init(layer)
    for _ in range(args.steps):
        layer, state, _ = step(layer, state, x)
    print(f"learned taps {np.round(layer.taps, 3)}, bias {layer.bias:.3f}")
    print(f"true taps    {truth.taps}, bias {truth.bias:.3f}")


if __name__ == "__main__":
    main()
