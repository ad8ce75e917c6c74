"""The plain JAX form of a stencil, which defines the answer, and the checker that uses it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd

BACKENDS = ["native", "xla", "pallas"]
BOUNDARIES = ["zero", "edge", "reflect", "wrap", "symmetric", 1.5]


def sides_of(boundary, ndim):
    """For each axis, the rules at its two ends."""
    entries = boundary if isinstance(boundary, tuple) else (boundary,) * ndim
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    return tuple(tuple(0 if rule == "zero" else rule for rule in pair) for pair in pairs)


def padded(x, radius, boundary):
    """`numpy.pad`, one axis after another. It pads the entries' numbers, so JAX can follow."""
    grid, channels = x.shape[: len(radius)], x.shape[len(radius) :]
    numbers = np.arange(np.prod(grid)).reshape(grid)
    rows = [jnp.reshape(x, (numbers.size, *channels))]
    for axis, (r, pair) in enumerate(zip(radius, sides_of(boundary, len(grid)), strict=True)):
        widths, ends = [(r, r) if a == axis else (0, 0) for a in range(len(grid))], []
        for rule in pair:
            if isinstance(rule, str):
                ends.append(np.pad(numbers, widths, rule))
            else:
                ends.append(np.pad(numbers, widths, constant_values=sum(map(len, rows))))
                rows.append(jnp.full((1, *channels), rule, jnp.result_type(rows[0])))
        numbers = np.where(np.indices(ends[0].shape)[axis] < r, *ends)
    return jnp.concatenate(rows), numbers


def plain(cell, radius, boundary="zero", *, with_index=False):
    """Builds every window and maps the cell over them. It may take its position last."""
    ndim, window = len(radius), tuple(2 * r + 1 for r in radius)

    def windows(boundary, x):
        rows, numbers = padded(x, radius, boundary)
        return rows[np.lib.stride_tricks.sliding_window_view(numbers, window).reshape(-1, *window)]

    def run(shared, *fields):
        grid = fd.tree.leaves(fields)[0].shape[:ndim]
        rules = boundary if isinstance(boundary, list) else [boundary] * len(fields)
        args = [
            jax.tree.map(functools.partial(windows, rule), field)
            for rule, field in zip(rules, fields, strict=True)
        ]
        index = [tuple(np.indices(grid, np.int32).reshape(ndim, -1))] * with_index
        out = jax.vmap(functools.partial(cell, shared))(*args, *index)
        return jax.tree.map(lambda y: y.reshape(grid + y.shape[1:]), out)

    return run


def indexed(cell, radius, boundary="zero", backend="auto"):
    """The stencil of a cell that takes its position last, and its plain form."""

    def asking(shared, *windows):
        return cell(shared, *windows, fd.cell_index())

    ours = fd.stencil(asking, radius=radius, boundary=boundary, backend=backend)
    return ours, plain(cell, radius, boundary, with_index=True)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def is_float(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def value_and_gradients(f):
    """`args -> f(*args), gradients`, for a cotangent that differs from entry to entry."""

    def loss(*args):
        out = f(*args)
        floats = zip(itertools.count(), filter(is_float, jax.tree.leaves(out)))
        return sum((y * normal(*y.shape, seed=i)).sum() for i, y in floats), out

    def run(*args):
        both = jax.grad(loss, range(len(args)), has_aux=True, allow_int=True)
        gradients, out = both(*args)
        return out, [g for g in jax.tree.leaves(gradients) if g.dtype != jax.dtypes.float0]

    return jax.jit(run)


def assert_close(got, want, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.complex128), np.asarray(b, np.complex128)
        scale = max(1, np.abs(b).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def check(cell, *args, radius, boundary="zero", backend="auto", tolerance=2e-5):
    """The stencil's values and all its gradients equal those of the plain form."""
    ours = fd.stencil(cell, radius=radius, boundary=boundary, backend=backend)
    want = value_and_gradients(plain(cell, radius, boundary))(*args)
    assert_close(value_and_gradients(ours)(*args), want, tolerance)
