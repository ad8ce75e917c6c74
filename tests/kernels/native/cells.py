"""Cells that reach the compiler's loops, lookups and matrix products, and the rest of its rules."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.kernels.reference import normal


def long_loop(p, w):
    def step(s, c):
        s = jnp.tanh(s * c[0] + w[0] * c[1]) + w[2] * p["rate"]
        return s, s * c[1]

    last, each = lax.scan(step, w[1], p["steps"], reverse=True)
    return last + each[3] + each.mean()


def nested_loops(p, w):
    def outer(i, s):
        return (
            lax.fori_loop(0, 30, lambda j, t: 0.9 * t + 0.1 * jnp.sin(p[i + j] * s), s)
            + w[i % 3] / 9
        )

    return lax.fori_loop(0, 25, outer, w[1])


def escape_time(p, w):
    """A loop whose length differs from cell to cell."""
    c = lax.stop_gradient(w)
    going = lambda s: (s[0] < 50) & (s[1] ** 2 < 4)
    count, _ = lax.while_loop(going, lambda s: (s[0] + 1, s[1] ** 2 + c[1] / 3), (0, 0 * c[0]))
    return count * p * w[2], count


def curve(p, w):
    """Interpolates in a table, and reads rows and parts of others."""
    at = jax.nn.sigmoid(w[1]) * 255
    i = jnp.floor(at).astype(int)
    part = lax.dynamic_slice(p["rows"], (i // 7, i % 3), (2, 2))
    filled = jnp.take(p["curve"], 3 * i - 300, mode="fill", fill_value=2.0)
    return p["curve"][i] * (i + 1 - at) + p["curve"][i + 1] * (at - i), part * w[0], filled * w[2]


def own_window(p, w):
    flat = w.ravel()
    return flat[jnp.argmax(flat)] * flat[(jnp.argmin(flat) + 4) % 9] * p, jnp.interp(
        w[1, 1], jnp.linspace(-2, 2, 20), jnp.arange(20.0) ** 2 * p
    )


def automaton(p, w):
    hidden = jax.nn.relu(w.ravel() @ p["first"] + p["bias"])
    return w[1] + p["second"] @ hidden


def flat_weights(p, w):
    """The matrix is a scaled slice of one vector, and is applied to each neighbour."""
    matrix = (p[3:123] / jnp.linalg.norm(p)).reshape(5, 24)
    return (
        jnp.tanh(w @ matrix).sum(0)[:3] * p[:3] + jnp.linalg.cholesky(jnp.eye(2) + p[0] ** 2)[1, 0]
    )


def permuted(p, w):
    """The axes that are summed over, and those kept, are in another order than the weights'."""
    return jnp.tanh(jnp.einsum("ijc,jcidk->kd", w, p[:, ::-1]))


def layers(p, w):
    return lax.scan(lambda h, matrix: (jnp.tanh(h @ matrix), None), w.ravel(), p)[0][:2]


def recurrent(p, w):
    """The gradients of the matrix, the table and the window are all added to at each step."""

    def step(i, h):
        return jnp.tanh(h @ p["matrix"] + p["table"][jnp.argmax(h) + i] * w.ravel()[i % 12])

    return lax.fori_loop(0, 40, step, w.ravel())[:2]


def convolution(p, w):
    dims = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(w[None], p, (2, 1), [(1, 0), (1, 1)], (1, 1), (1, 2), dims, 2)
    pooled = lax.reduce_window(w, 0.0, lax.add, (2, 2, 1), (1, 2, 1), "SAME")
    return y.sum((0, 2)), pooled[1], lax.top_k(w[..., 0].ravel(), 2), lax.cumlogsumexp(w[1, 1])


KEY = jax.random.key(7)


def noise(p, w, seeds):
    p *= jax.random.bernoulli(jax.random.fold_in(KEY, seeds[0])) + jnp.abs(jnp.exp(1j * p) + 1)
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(seeds[1]), 3))
    return w[0] * jax.random.normal(first, (2,)) * p, jax.random.uniform(second) * w[2]


def fluxes(p, w, h):
    """Each face's flux, each entry's root, and a layer on each entry, are common to neighbours."""
    faces = [
        w[at] - w[1, 2, 1]
        for at in [(0, 2, 1), (2, 2, 1), (1, 1, 1), (1, 3, 1), (1, 2, 0), (1, 2, 2)]
    ]
    flux = sum(d * jnp.exp(-p["k"] * d * d) for d in faces)
    roots = jnp.log1p(w[::2, ::2] ** 2) * jnp.cos(w[::2, ::2] * h[::2, ::2, :, 0])
    return flux * roots.sum(), jnp.tanh(h[1, 2] @ p["matrix"]).sum(0).max()


def integers(p, n):
    x = n[1] * 1e9
    casts = [x.astype(t) for t in (np.int32, np.uint8, np.int16)]
    return lax.div(n[0] << 31, n[2] - 2), lax.rem(n[0] << 31, n[2] - 2), *casts, p * n[1]


ROW = normal(21)
COUNTS = np.arange(21, dtype=np.int32) % 4 - 1

# By name: the cell, its radius, and its arguments.
CELLS = {
    "long loop": (long_loop, (1,), ({"rate": 0.3, "steps": normal(150, 2) / 2}, ROW)),
    "nested loops": (nested_loops, (1,), (normal(60), ROW)),
    "escape time": (escape_time, (1,), (0.5, ROW)),
    "curve": (curve, (1,), ({"curve": normal(257), "rows": normal(30, 4)}, ROW)),
    "own window": (own_window, (1, 1), (0.1, normal(3, 11))),
    "automaton": (
        automaton,
        (1,),
        (
            {"first": normal(15, 22) / 4, "bias": normal(22), "second": normal(5, 22)},
            normal(300, 5),
        ),
    ),
    "flat weights": (flat_weights, (1,), (normal(130), normal(19, 5))),
    "permuted": (permuted, (1, 1), (normal(3, 2, 3, 3, 2) / 3, normal(2, 9, 2))),
    "layers": (layers, (1,), (normal(3, 12, 12) / 3, normal(17, 4))),
    "recurrent": (
        recurrent,
        (1,),
        ({"matrix": normal(12, 12) / 5, "table": normal(52)}, normal(17, 4)),
    ),
    "convolution": (convolution, (1, 1), (normal(2, 2, 2, 6), normal(2, 9, 4))),
    "fluxes": (
        fluxes,
        (1, 2, 1),
        ({"k": 0.3, "matrix": normal(8, 12) / 3}, normal(9, 11, 19), normal(9, 11, 19, 8)),
    ),
    "noise": (noise, (1,), (0.7, ROW, np.arange(21, dtype=np.int32))),
    "integers": (integers, (1,), (0.5, COUNTS)),
}
