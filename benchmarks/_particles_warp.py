"""The steps of `examples/mpm.py` as Warp kernels, differentiated by Warp's tape.

Each step writes to arrays of its own, as the tape requires. On a CPU, Warp runs on one thread.
"""

import mpm
import numpy as np
import warp as wp

wp.config.log_level = wp.LOG_WARNING
Vectors = wp.array(dtype=wp.vec3)
Matrices = wp.array(dtype=wp.mat33)
GRAVITY = wp.vec3(*mpm.GRAVITY.tolist())
FLOOR = mpm.FLOOR


@wp.func
def corner(x: wp.vec3):
    return wp.vec3(wp.floor(x[0] - 0.5), wp.floor(x[1] - 0.5), wp.floor(x[2] - 0.5))


@wp.func
def spline(t: float):
    return wp.vec3(
        0.5 * (1.5 - t) * (1.5 - t), 0.75 - (t - 1.0) * (t - 1.0), 0.5 * (t - 0.5) * (t - 0.5)
    )


@wp.kernel
def spread(
    stiffness: wp.array(dtype=float),
    x: Vectors,
    v: Vectors,
    C: Matrices,
    F: Matrices,
    grid: wp.array3d(dtype=wp.vec4),
):
    p = wp.tid()
    first = corner(x[p])
    t = x[p] - first
    wx, wy, wz = spline(t[0]), spline(t[1]), spline(t[2])
    a, b, c = int(first[0]), int(first[1]), int(first[2])
    f, velocity = F[p], v[p]
    pressure = (wp.log(wp.determinant(f)) - 1.0) * wp.identity(3, float)
    affine = C[p] - 4.0 * stiffness[0] * (f * wp.transpose(f) + pressure)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                u = velocity + affine * (wp.vec3(float(i), float(j), float(k)) - t)
                share = wx[i] * wy[j] * wz[k] * wp.vec4(u[0], u[1], u[2], 1.0)
                wp.atomic_add(grid, a + i, b + j, c + k, share)


@wp.kernel
def grid_velocity(grid: wp.array3d(dtype=wp.vec4), out: wp.array3d(dtype=wp.vec3)):
    i, j, k = wp.tid()
    cell = grid[i, j, k]
    u = wp.vec3(cell[0], cell[1], cell[2]) / (cell[3] + 1e-10) + GRAVITY
    out[i, j, k] = wp.vec3(u[0], u[1], wp.where(k < FLOOR and u[2] < 0.0, 0.0, u[2]))


@wp.kernel
def move(
    x: Vectors,
    F: Matrices,
    velocity: wp.array3d(dtype=wp.vec3),
    new_x: Vectors,
    new_v: Vectors,
    new_C: Matrices,
    new_F: Matrices,
):
    p = wp.tid()
    first = corner(x[p])
    t = x[p] - first
    wx, wy, wz = spline(t[0]), spline(t[1]), spline(t[2])
    a, b, c = int(first[0]), int(first[1]), int(first[2])
    v, C = wp.vec3(), wp.mat33()
    for i in range(3):
        for j in range(3):
            for k in range(3):
                u = wx[i] * wy[j] * wz[k] * velocity[a + i, b + j, c + k]
                v = v + u
                C = C + wp.outer(u, wp.vec3(float(i), float(j), float(k)) - t)
    new_x[p] = x[p] + v
    new_v[p] = v
    new_C[p] = 4.0 * C
    new_F[p] = F[p] + 4.0 * C * F[p]


@wp.kernel
def total(v: Vectors, loss: wp.array(dtype=float)):
    u = v[wp.tid()]
    wp.atomic_add(loss, 0, wp.dot(u, u))


def value_and_gradient(stiffness, particles, shape, steps):
    """A function that gives the sum of the last squared speeds, and its gradients."""
    options = {"device": "cpu", "requires_grad": True}
    kinds = wp.vec3, wp.vec3, wp.mat33, wp.mat33
    leaves = [np.array(x) for x in vars(particles).values()]
    states = [
        [wp.array(x, kind, **options) for x, kind in zip(leaves, kinds, strict=True)]
        for _ in range(steps + 1)
    ]
    grids = [[wp.zeros(shape, k, **options) for k in (wp.vec4, wp.vec3)] for _ in range(steps)]
    stiffness = wp.array([stiffness], float, **options)
    loss = wp.zeros(1, float, **options)
    count = len(leaves[0])

    def run():
        loss.zero_()
        with wp.Tape() as tape:
            for old, new, (grid, velocity) in zip(states, states[1:], grids, strict=False):
                grid.zero_()
                wp.launch(spread, count, [stiffness, *old], [grid], device="cpu")
                wp.launch(grid_velocity, shape, [grid], [velocity], device="cpu")
                wp.launch(move, count, [old[0], old[3], velocity], new, device="cpu")
            wp.launch(total, count, [states[-1][1]], [loss], device="cpu")
        tape.backward(loss)
        gradients = [x.grad.numpy().copy() for x in (stiffness, *states[0])]
        tape.zero()
        return loss.numpy()[0], (gradients[0][0], mpm.Particle(*gradients[1:]))

    return run
