"""Sparse Jacobians and Hessians against asdex and dense JAX, and the pattern of a large stencil.

python benchmarks/sparse_jacobians.py [--only arrays|stencil]
"""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from _harness import machine, race, table

import functad as fd
from functad.jacobians._matrix import make_plan

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from gauss_newton import make_problem


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def csr(matrix):
    rows, columns = np.asarray(matrix.indices).T
    return scipy.sparse.csr_array((np.asarray(matrix.data), (rows, columns)), matrix.shape)


def agree(found, wanted):
    assert abs(found - wanted).max() <= 1e-4 * abs(wanted).max()


def diffusion(x):
    u = x.reshape(200, 200)
    p = jnp.pad(u, 1)
    return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u + u**3).ravel()


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def compare(name, f, x, ours, theirs, dense=None):
    ours = ours(f)
    found, our_start = timed(lambda: ours(x))

    def their_first_call():
        compiled = jax.jit(theirs(f, x))
        jax.block_until_ready(compiled(x))
        return compiled

    compiled, their_start = timed(their_first_call)
    agree(csr(found), csr(compiled(x)))
    times = race({"functad": lambda: ours(x), "asdex": lambda: compiled(x)}, seconds=1.5, rounds=15)
    against_dense = ""
    if dense:
        dense = jax.jit(dense(f))
        agree(csr(found), scipy.sparse.csr_array(np.asarray(dense(x))))
        against_dense = race({"": lambda: dense(x)}, rounds=3)[""] / times["functad"]
    ratios = times["asdex"] / times["functad"], against_dense
    return name, f"{found.nse:,}", 1e3 * times["functad"], *ratios, our_start, their_start


def on_arrays():
    try:
        import asdex
    except ImportError as error:  # It uses private parts of JAX, and so lags behind it.
        print(f"\nThe comparison with asdex is skipped: {error}")
        return
    # Neither contender should pay for its imports, or for compiling asdex's colouring.
    asdex.jacobian(lambda x: x[1:] * x[:-1], jnp.ones(9))
    asdex.hessian(rosenbrock, jnp.ones(9))
    fd.sparse_jacobian(jnp.sin)(jnp.ones(3))
    guess, residuals = make_problem(cameras=30, points=1000)
    start, unravel = fd.tree.ravel(guess)
    x = jnp.sin(jnp.arange(40_000.0))
    jacobians = fd.sparse_jacobian, asdex.jacobian
    hessians = fd.sparse_hessian, asdex.hessian
    rows = [
        compare(
            "bundle adjustment", lambda x: residuals(unravel(x)), start, *jacobians, jax.jacfwd
        ),
        compare("5-point, 200 x 200", diffusion, x, *jacobians),
        compare("Rosenbrock's Hessian", rosenbrock, x, *hessians),
    ]
    header = ["", "entries", "ms", "asdex / functad", "jax.jacfwd / functad"]
    table("Sparse derivatives", [*header, "first call, s", "asdex's first call, s"], rows)


def on_a_stencil():
    @fd.stencil(radius=1, ndim=2)
    def cell(_, u):
        return u[0, 1] + u[2, 1] + u[1, 0] + u[1, 2] - 4 * u[1, 1] + u[1, 1] ** 3

    u = jnp.sin(jnp.arange(1e6)).reshape(1000, 1000)
    plan, planning = timed(lambda: make_plan(lambda xs: cell(None, xs[0]).ravel(), [u]))
    jacobian = fd.sparse_jacobian(lambda u: cell(None, u))
    found, first_call = timed(lambda: jacobian(u))
    along = jnp.cos(7 * u)
    agree(csr(found) @ np.ravel(along), np.ravel(fd.jvp(cell, (None, u), (None, along))[1]))
    each = race({"": lambda: jacobian(u)})[""]
    header = ["entries", "sweeps", "pattern and colours, s", "first call, s", "later calls, ms"]
    row = f"{found.nse:,}", plan.colouring.size, planning, first_call, 1e3 * each
    table("A 5-point fd.stencil on 1000 x 1000", header, [row])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", choices=["arrays", "stencil"])
    only = parser.parse_args().only
    print(machine())
    if only != "stencil":
        on_arrays()
    if only != "arrays":
        on_a_stencil()


if __name__ == "__main__":
    main()
