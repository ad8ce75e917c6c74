"""The two cells of the stencil benchmarks as Warp kernels, differentiated by Warp's tape."""

import numpy as np
import warp as wp

wp.config.log_level = wp.LOG_WARNING
Hidden = wp.types.vector(8, wp.float32)


@wp.func
def read(x: wp.array3d(dtype=float), i: int, j: int, k: int):
    return x[
        wp.clamp(i, 0, x.shape[0] - 1),
        wp.clamp(j, 0, x.shape[1] - 1),
        wp.clamp(k, 0, x.shape[2] - 1),
    ]


@wp.kernel
def network(
    w: wp.array(dtype=Hidden),
    b: wp.array(dtype=Hidden),
    v: wp.array(dtype=Hidden),
    x: wp.array3d(dtype=float),
    out: wp.array3d(dtype=float),
):
    i, j, k = wp.tid()
    h = b[0]
    for a in range(3):
        for c in range(3):
            for d in range(3):
                h = h + w[9 * a + 3 * c + d] * read(x, i + a - 1, j + c - 1, k + d - 1)
    readout = v[0]
    total = float(0)
    for n in range(8):
        total = total + wp.tanh(h[n]) * readout[n]
    out[i, j, k] = total


@wp.func
def flux(d: float, sharpness: float):
    return d * wp.exp(-sharpness * d * d)


@wp.kernel
def diffusion(
    rate: wp.array(dtype=float),
    sharpness: wp.array(dtype=float),
    x: wp.array3d(dtype=float),
    out: wp.array3d(dtype=float),
):
    i, j, k = wp.tid()
    centre, s = x[i, j, k], sharpness[0]
    total = flux(read(x, i - 1, j, k) - centre, s) + flux(read(x, i + 1, j, k) - centre, s)
    total += flux(read(x, i, j - 1, k) - centre, s) + flux(read(x, i, j + 1, k) - centre, s)
    total += flux(read(x, i, j, k - 1) - centre, s) + flux(read(x, i, j, k + 1) - centre, s)
    out[i, j, k] = centre + rate[0] * total


def warp_step(name, params, x):
    """The loss and its gradients, as `_stencil_models.torch_step` gives them."""
    kernel, dtype, tail = (network, Hidden, (8,)) if name == "network" else (diffusion, float, ())
    leaf = lambda a, dtype: wp.array(a, dtype=dtype, device="cpu", requires_grad=True)
    p = {key: leaf(a.reshape(-1, *tail), dtype) for key, a in params.items()}
    x, out = leaf(x, float), leaf(np.zeros_like(x), float)

    def step():
        for array in (*p.values(), x):
            array.grad.zero_()
        with wp.Tape() as tape:
            wp.launch(kernel, x.shape, inputs=[*p.values(), x], outputs=[out], device="cpu")
        wp.copy(out.grad, out)  # The loss is half the sum of squares.
        tape.backward()
        shared = {key: a.grad.numpy().reshape(params[key].shape) for key, a in p.items()}
        return np.square(out.numpy()).sum() / 2, (shared, x.grad.numpy())

    return step
