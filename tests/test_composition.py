"""Every capability under every transform, and every pair of transforms, against plain JAX.

A capability is a function `f(w, x)` of two vectors, written with functad and written plainly. A
transform turns such a function into another one of the same signature, so any two compose.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functad as fd
from functad import seq

W = np.float32([0.6, -0.4, 0.9])
X = np.float32([0.3, -0.8, 0.5, 1.1, -0.2])


def like(x, phase):
    """A fixed direction, with no two entries alike."""
    return np.cos(np.arange(np.size(x)) + phase).reshape(np.shape(x)).astype("float32")


def mix(w, x):
    """Two gradients as one result, in the shape of `x`."""
    return x + jnp.sum(w * like(w, 2))


def jit(f):
    return fd.jit(f)


def vmap(f):
    def mapped(w, x):
        ys = fd.vmap(f)(jnp.stack([w, 0.5 * w[::-1]]), jnp.stack([x, -x]))
        return ys[0] + 2 * ys[1]

    return mapped


def jvp(f):
    return lambda w, x: fd.jvp(f, (w, x), (like(w, 0), like(x, 1)))[1]


def grad(f):
    return lambda w, x: mix(*fd.grad(lambda w, x: f(w, x) ** 2 @ like(x, 3), (0, 1))(w, x))


def checkpoint(f):
    return jax.checkpoint(f)


def transpose(f):
    """Transposed twice, the derivative is itself again."""

    def twice(w, x):
        _, linear = jax.linearize(f, w, x)
        pull = jax.linear_transpose(linear, w, x)
        return jax.linear_transpose(pull, x)((like(w, 4), like(x, 5)))[0]

    return twice


TRANSFORMS = {f.__name__: f for f in (jit, vmap, jvp, grad, checkpoint, transpose)}

# The reference uses JAX's own transforms.
PLAIN = TRANSFORMS | {
    "jit": jax.jit,
    "vmap": lambda f: lambda w, x: f(w, x) + 2 * f(0.5 * w[::-1], -x),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (like(w, 0), like(x, 1)))[1],
    "grad": lambda f: (
        lambda w, x: mix(*jax.grad(lambda w, x: f(w, x) ** 2 @ like(x, 3), (0, 1))(w, x))
    ),
    "checkpoint": lambda f: f,
}


def cell(w, left, middle, right):
    return jnp.sin(w[0] * left + w[1] * middle * right)


def stencil(backend, cell=cell):
    return fd.stencil(lambda w, x: cell(w, *x), radius=(1,), boundary="wrap", backend=backend)


def plain_stencil(w, x, cell=cell):
    return cell(w, jnp.roll(x, 1), x, jnp.roll(x, -1))


CORNERS = np.int32([[1], [3], [1], [0], [2]])


def particles(w, x):
    spread = fd.to_grid(lambda w, x: jnp.sin(w[:2] * x), size=(2,), boundary="wrap")
    sample = fd.from_grid(lambda w, x, g: cell(w, g[0], g[1], x), size=(2,), boundary="wrap")
    return sample(w, x, spread(w, x, at=CORNERS, shape=(4,)), at=CORNERS)


def plain_particles(w, x):
    cells = (CORNERS + np.arange(2)) % 4
    grid = jnp.zeros(4).at[cells].add(jnp.sin(w[:2] * x[:, None]))
    return cell(w, *grid[cells].T, x)


def step(w, i, x):
    return jnp.sin(w[0] * x + w[2] * i)


def loop(step=step, **options):
    return lambda w, x: fd.loop(functools.partial(step, w), x, 4, **options)


def plain_loop(w, x, step=step, steps=4):
    for i in range(steps):
        x = step(w, i, x)
    return x


def until(w, x):
    """Stops after two steps, or after three for the second example of `vmap`."""
    body = lambda i, s: (step(w, i, s[0]), s[1] + 1)
    return fd.loop(body, (x, 0), 6, until=lambda s: s[1] >= 2 + (x[0] < 0), checkpoints=2)[0]


def plain_until(w, x):
    return jnp.where(x[0] < 0, plain_loop(w, x, steps=3), plain_loop(w, x, steps=2))


def scanned(scan, **options):
    def f(w, x):
        body = lambda c, x: (jnp.sin(w[0] * c + x), c * x)
        last, ys = scan(body, w[1], x, reverse=True, **options)
        return ys + last

    return f


LISTS = [[0, 3], [], [1, 4, 2], [2], [4, 0]]


def lists(w, x, packed):
    def one(ids):
        values = seq.map(lambda i: jnp.asarray(x)[i], ids)
        return seq.sum(seq.map(lambda v: jnp.sin(w[0] * v + seq.mean(values)), values))

    sums = seq.map(one, packed)
    return jnp.stack([seq.take(sums, i) for i in range(5)])


def plain_lists(w, x):
    sums = [
        jnp.sin(w[0] * x[np.array(i)] + x[np.array(i)].mean()).sum() if i else 0.0 for i in LISTS
    ]
    return jnp.stack(sums)


def rows(sparse):
    def f(w, x):
        loss = lambda table: jnp.sum(jnp.sin(w * table[np.array([3, 1, 3])]))
        return fd.grad(loss, sparse=True)(x).todense() if sparse else jax.grad(loss)(x)

    return f


@jax.custom_jvp
def skewed(a, b):
    return a * b


@skewed.defjvp
def _(primals, tangents):
    """Not the derivative of any function, so its second derivatives are not symmetric."""
    a, b = primals
    return skewed(a, b), 2 * b * b * tangents[0] + a * tangents[1]


@jax.custom_vjp
def halved(a, b):
    return a * b


halved.defvjp(lambda a, b: (a * b, (a, b)), lambda r, g: (g * r[1] ** 2 / 2, g * r[0]))


def with_rule(rule):
    """A custom rule in a stencil in a loop."""
    ruled = lambda w, left, middle, _: jnp.sin(rule(w[0] * left, middle))
    ours = loop(lambda w, i, x: stencil("xla", ruled)(w, x), checkpoints=2)
    return ours, functools.partial(plain_loop, step=lambda w, i, x: plain_stencil(w, x, ruled))


def jacobian(transform):
    return lambda w, x: transform(plain_stencil, 1)(w, x) @ jnp.cos(x)


CAPABILITIES = {
    "seq": (functools.partial(lists, packed=fd.pack(LISTS)), plain_lists),
    "rows": (rows(True), rows(False)),
    "stencil, native": (stencil("native"), plain_stencil),
    "stencil on XLA": (stencil("xla"), plain_stencil),
    "stencil on Pallas": (stencil("pallas"), plain_stencil),
    "to_grid, from_grid": (particles, plain_particles),
    "loop": (loop(checkpoints=2), plain_loop),
    "loop with until": (until, plain_until),
    "scan": (scanned(fd.scan), scanned(lax.scan)),
    "sparse_jacobian": (jacobian(fd.sparse_jacobian), jacobian(jax.jacfwd)),
    "custom_jvp": with_rule(skewed),
    "custom_vjp": with_rule(halved),
}


def local(w, x):
    return step(w, 1, plain_stencil(w, x))


CAPABILITIES["tiled"] = fd.tiled(local, tile=(2,)), local


def manual():
    """The manual's table: for each capability and transform, "yes", "no" or a condition."""
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    table = re.search(r"^\| +\| `jit`.*?\n\n", page, re.MULTILINE | re.DOTALL)[0].replace("`", "")
    header, _, *lines = (
        [c.strip() for c in line.split("|")[1:-1]] for line in table.strip().splitlines()
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in lines}


def is_refused(capability, names):
    row, differentiated = manual()[capability], False
    for name in names:
        if row[name] == "no" or (row[name] == "only of a gradient" and not differentiated):
            return True
        differentiated |= name in ("grad", "transpose")
    return False


@functools.cache
def expected(plain, *names):
    return jax.jit(functools.reduce(lambda f, name: PLAIN[name](f), names, plain))(W, X)


def test_the_manual_lists_these_capabilities_and_transforms():
    assert list(manual()) == list(CAPABILITIES)
    assert list(manual()["seq"]) == list(TRANSFORMS)


@pytest.mark.parametrize("outer", [None, *TRANSFORMS])
@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_right_or_refused_as_the_manual_says(capability, inner, outer):
    ours, plain = CAPABILITIES[capability]
    names = [name for name in (inner, outer) if name]
    f = functools.reduce(lambda f, name: TRANSFORMS[name](f), names, ours)
    # One transform runs eagerly. A pair is compiled whole, which is quicker.
    run = jax.jit(f) if outer and capability != "tiled" else f
    if is_refused(capability, names):
        with pytest.raises(TypeError, match=r"(calls|through) halved|The tiled"):
            run(W, X)
    else:
        want = expected(plain, *(name for name in names if name not in ("jit", "checkpoint")))
        np.testing.assert_allclose(run(W, X), want, rtol=2e-4, atol=2e-4)
