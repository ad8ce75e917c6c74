"""The cells of the stencil benchmarks as Warp kernels, differentiated by Warp's tape.

A kernel takes the parameters in the model's order, then the fields, then the results. On a CPU,
Warp runs a kernel on one thread.
"""

import inspect

import numpy as np
import warp as wp
from _stencil_models.boltzmann import VELOCITIES, W
from _stencil_models.waves3d import WEIGHTS

wp.config.log_level = wp.LOG_WARNING
Scalar = wp.array(dtype=float)
Plane = wp.array2d(dtype=float)
Volume = wp.array3d(dtype=float)
Vec8, Vec16, Vec128 = (wp.types.vector(n, wp.float32) for n in (8, 16, 128))
SHARES = W.tolist()


@wp.func
def edge(x: Volume, i: int, j: int, k: int):
    return x[
        wp.clamp(i, 0, x.shape[0] - 1),
        wp.clamp(j, 0, x.shape[1] - 1),
        wp.clamp(k, 0, x.shape[2] - 1),
    ]


@wp.func
def inside(i: int, size: int):
    return i >= 0 and i < size


@wp.func
def zero_2d(x: Plane, i: int, j: int):
    if inside(i, x.shape[0]) and inside(j, x.shape[1]):
        return x[i, j]
    return 0.0


@wp.func
def zero_3d(x: Volume, i: int, j: int, k: int):
    if inside(i, x.shape[0]) and inside(j, x.shape[1]) and inside(k, x.shape[2]):
        return x[i, j, k]
    return 0.0


@wp.func
def wrap(i: int, size: int):
    return wp.where(i < 0, i + size, wp.where(i >= size, i - size, i))


@wp.func
def reflect(i: int, size: int):
    return size - 1 - wp.abs(size - 1 - wp.abs(i))


@wp.kernel
def network(
    w: wp.array(dtype=Vec8),
    b: wp.array(dtype=Vec8),
    v: wp.array(dtype=Vec8),
    x: Volume,
    out: Volume,
):
    i, j, k = wp.tid()
    h = b[0]
    for a in range(3):
        for c in range(3):
            for d in range(3):
                h = h + w[9 * a + 3 * c + d] * edge(x, i + a - 1, j + c - 1, k + d - 1)
    readout = v[0]
    total = float(0)
    for n in range(8):
        total = total + wp.tanh(h[n]) * readout[n]
    out[i, j, k] = total


@wp.func
def flux(d: float, sharpness: float):
    return d * wp.exp(-sharpness * d * d)


@wp.kernel
def diffusion(rate: Scalar, sharpness: Scalar, x: Volume, out: Volume):
    i, j, k = wp.tid()
    centre = x[i, j, k]
    s = sharpness[0]
    total = flux(edge(x, i - 1, j, k) - centre, s) + flux(edge(x, i + 1, j, k) - centre, s)
    total += flux(edge(x, i, j - 1, k) - centre, s) + flux(edge(x, i, j + 1, k) - centre, s)
    total += flux(edge(x, i, j, k - 1) - centre, s) + flux(edge(x, i, j, k + 1) - centre, s)
    out[i, j, k] = centre + rate[0] * total


@wp.func
def advance(damping: float, now: float, before: float, reach: float, laplacian: float):
    return now + (1.0 - damping) * (now - before) + reach * reach * laplacian


@wp.kernel
def waves2d(dt: Scalar, damping: Scalar, u: Plane, before: Plane, speed: Plane, out: Plane):
    i, j = wp.tid()
    now = u[i, j]
    ring = zero_2d(u, i - 1, j) + zero_2d(u, i + 1, j) + zero_2d(u, i, j - 1) + zero_2d(u, i, j + 1)
    out[i, j] = advance(damping[0], now, before[i, j], speed[i, j] * dt[0], ring - 4.0 * now)


@wp.kernel
def waves3d(dt: Scalar, damping: Scalar, u: Volume, before: Volume, speed: Volume, out: Volume):
    i, j, k = wp.tid()
    now = u[i, j, k]
    laplacian = wp.static(3 * WEIGHTS[0]) * now
    for d in range(1, 5):
        ring = zero_3d(u, i - d, j, k) + zero_3d(u, i + d, j, k)
        ring += zero_3d(u, i, j - d, k) + zero_3d(u, i, j + d, k)
        ring += zero_3d(u, i, j, k - d) + zero_3d(u, i, j, k + d)
        laplacian += wp.static(WEIGHTS[d]) * ring
    out[i, j, k] = advance(damping[0], now, before[i, j, k], speed[i, j, k] * dt[0], laplacian)


@wp.func
def nine_points(x: Plane, i: int, j: int):
    n = wrap(i - 1, x.shape[0])
    s = wrap(i + 1, x.shape[0])
    w = wrap(j - 1, x.shape[1])
    e = wrap(j + 1, x.shape[1])
    corners = x[n, w] + x[n, e] + x[s, w] + x[s, e]
    return 0.05 * corners + 0.2 * (x[n, j] + x[s, j] + x[i, w] + x[i, e]) - x[i, j]


@wp.kernel
def gray_scott(
    spread_u: Scalar,
    spread_v: Scalar,
    feed: Scalar,
    kill: Scalar,
    u: Plane,
    v: Plane,
    new_u: Plane,
    new_v: Plane,
):
    i, j = wp.tid()
    a = u[i, j]
    b = v[i, j]
    reaction = a * b * b
    new_u[i, j] = a + spread_u[0] * nine_points(u, i, j) - reaction + feed[0] * (1.0 - a)
    new_v[i, j] = b + spread_v[0] * nine_points(v, i, j) + reaction - (feed[0] + kill[0]) * b


@wp.func
def arriving(f: Volume, i: int, j: int, q: int, x: int, y: int):
    return f[wrap(i - x, f.shape[0]), wrap(j - y, f.shape[1]), q]


@wp.kernel
def boltzmann(omega: Scalar, f: Volume, out: Volume):
    i, j = wp.tid()
    density = float(0)
    momentum = wp.vec2()
    for q in range(9):
        x = wp.static(VELOCITIES[q][0])
        y = wp.static(VELOCITIES[q][1])
        share = arriving(f, i, j, q, x, y)
        density = density + share
        momentum = momentum + wp.vec2(float(x), float(y)) * share
    u = momentum / density
    rest = 1.0 - 1.5 * wp.dot(u, u)
    rate = omega[0]
    for q in range(9):
        x = wp.static(VELOCITIES[q][0])
        y = wp.static(VELOCITIES[q][1])
        share = arriving(f, i, j, q, x, y)
        cu = wp.dot(wp.vec2(float(x), float(y)), u)
        equilibrium = wp.static(SHARES[q]) * density * (rest + cu * (3.0 + 4.5 * cu))
        out[i, j, q] = share + rate * (equilibrium - share)


@wp.kernel
def bilateral(sigma_space: Scalar, sigma_value: Scalar, x: Plane, out: Plane):
    i, j = wp.tid()
    centre = x[i, j]
    space = -0.5 / (sigma_space[0] * sigma_space[0])
    value = -0.5 / (sigma_value[0] * sigma_value[0])
    total = float(0)
    norm = float(0)
    for a in range(-2, 3):
        for b in range(-2, 3):
            y = x[reflect(i + a, x.shape[0]), reflect(j + b, x.shape[1])]
            weight = wp.exp(space * float(a * a + b * b) + value * (y - centre) * (y - centre))
            total = total + weight * y
            norm = norm + weight
    out[i, j] = total / norm


# Warp does not replay a loop that it has not unrolled, so each layer is a function of its own.
@wp.func
def first_layer(w: wp.array(dtype=Vec128), start: int, x: Vec16):
    h = Vec128()
    for c in range(16):
        h = h + w[start + c] * x[c]
    return h


@wp.func
def second_layer(v: wp.array(dtype=Vec16), h: Vec128):
    change = Vec16()
    for n in range(128):
        change += v[n] * wp.max(h[n], 0.0)
    return change


@wp.kernel
def automaton(
    w: wp.array(dtype=Vec128),
    b: wp.array(dtype=Vec128),
    v: wp.array(dtype=Vec16),
    x: wp.array2d(dtype=Vec16),
    out: wp.array2d(dtype=Vec16),
):
    i, j = wp.tid()
    up = wrap(i - 1, x.shape[0])
    low = wrap(i + 1, x.shape[0])
    left = wrap(j - 1, x.shape[1])
    right = wrap(j + 1, x.shape[1])
    rising = x[up, right] - x[low, left]
    falling = x[low, right] - x[up, left]
    down = (falling - rising + 2.0 * (x[low, j] - x[up, j])) / 8.0
    across = (falling + rising + 2.0 * (x[i, right] - x[i, left])) / 8.0
    h = b[0] + first_layer(w, 0, x[i, j]) + first_layer(w, 16, down) + first_layer(w, 32, across)
    out[i, j] = x[i, j] + second_layer(v, h)


KERNELS = {
    kernel.func.__name__: kernel
    for kernel in (
        network,
        diffusion,
        waves2d,
        waves3d,
        gray_scott,
        boltzmann,
        bilateral,
        automaton,
    )
}


def warp_step(name, params, *fields):
    """What `jax_step` gives, as a function of no arguments."""
    kernel = KERNELS[name]
    types = [argument.annotation for argument in inspect.signature(kernel.func).parameters.values()]
    values = [*map(np.atleast_1d, params.values()), *fields]
    values += [np.zeros_like(fields[0])] * (len(types) - len(values))
    arrays = [
        wp.array(x, dtype=kind.dtype, device="cpu", requires_grad=True)
        for x, kind in zip(values, types, strict=True)
    ]
    inputs = arrays[: len(params) + len(fields)]
    outputs = arrays[len(inputs) :]
    grid = fields[0].shape[:2] if name in ("boltzmann", "automaton") else fields[0].shape

    def step():
        for array in inputs:
            array.grad.zero_()
        with wp.Tape() as tape:
            wp.launch(kernel, grid, inputs=inputs, outputs=outputs, device="cpu")
        for out in outputs:
            wp.copy(out.grad, out)  # The loss is half the sum of squares.
        tape.backward()
        found = [array.grad.numpy() for array in inputs]
        shared = {key: g.reshape(params[key].shape) for key, g in zip(params, found, strict=False)}
        value = sum(np.square(out.numpy()).sum() for out in outputs) / 2
        return value, (shared, *found[len(params) :])

    return step
