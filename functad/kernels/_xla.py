"""The XLA backend."""

import itertools

import jax
import jax.numpy as jnp

from functad.transforms._jaxpr import evaluate


def forward(cell, shared, fields):
    grid = fields[0].shape[: cell.ndim]

    def windows(x):
        widths = [(r, r) for r in cell.radius] + [(0, 0)] * (x.ndim - cell.ndim)
        x = jnp.pad(x, widths, "constant" if cell.boundary == "zero" else cell.boundary)
        offsets = itertools.product(*map(range, cell.window))
        parts = [x[tuple(slice(o, o + n) for o, n in zip(at, grid))] for at in offsets]
        return jnp.stack(parts, cell.ndim).reshape(-1, *cell.window, *x.shape[cell.ndim :])

    outs = jax.vmap(lambda *ws: evaluate(cell.jaxpr, [*shared, *ws]))(*map(windows, fields))
    return [y.reshape(grid + y.shape[1:]) for y in outs]


def backward(cell, shared, fields, cotangents, wanted):
    inputs = [*shared, *fields]

    def run(chosen):
        xs = [x if c is None else c for x, c in zip(inputs, chosen)]
        outs = forward(cell, xs[: len(shared)], xs[len(shared) :])
        return [None if ct is None else y for y, ct in zip(outs, cotangents)]

    return jax.vjp(run, [x if w else None for x, w in zip(inputs, wanted)])[1](list(cotangents))[0]
