"""The forward and backward passes as primitives."""

import functools

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir

from functad.kernels import _xla


def harmonize(xs):
    return [jnp.asarray(x) for x in xs]


def _run(*xs, cell, backend, given=None, wanted=None):
    n, m = cell.num_shared, len(cell.jaxpr.in_avals)
    if given is None:
        return _xla.Xla(True).forward(cell, xs[:n], xs[n:m])
    take = iter(xs[m:]).__next__
    grads = _xla.Xla(True).backward(cell, xs[:n], xs[n:m], [take() if g else None for g in given], wanted)
    return [g for g in grads if g is not None]


def _types(*xs, cell, backend, given=None, wanted=None):
    if given is None:
        grid = xs[cell.num_shared].shape[: cell.ndim]
        return [jax.core.ShapedArray(grid + a.shape, a.dtype) for a in cell.out_avals]
    return [x for x, w in zip(xs, wanted) if w]


def _define(name):
    p = core.Primitive(name)
    p.multiple_results = True
    run = jax.jit(p.bind, static_argnames=("cell", "backend", "given", "wanted"))
    p.def_impl(run)
    p.def_abstract_eval(_types)
    mlir.register_lowering(p, mlir.lower_fun(_run, multiple_results=True))

    def batch(args, dims, **params):
        def one(xs):
            return p.bind(*(a if x is None else x for a, x in zip(args, xs)), **params)

        out = jax.lax.map(one, [None if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims)])
        return out, [0] * len(out)

    batching.primitive_batchers[p] = batch
    return p


stencil_p, stencil_vjp_p = _define("stencil"), _define("stencil_vjp")
