"""Factorisations and solves of small matrices, written out entry by entry.

They are what `jnp.linalg.inv`, `solve`, `det`, `slogdet` and `cholesky` are made of. Rows are
exchanged by selects, so every cell runs the same instructions whatever its pivots are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functad.codegen._control import Run
from functad.codegen._elementwise import less
from functad.codegen._graph import Graph, Node, array, lacking
from functad.codegen._values import Value

_LARGEST = 8  # The number of nodes grows as the cube of the size.


def _each_matrix(rule: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Apply a rule for one matrix over the leading axes."""

    def batched(graph: Graph, eqn: Any, *xs: np.ndarray) -> Any:
        if max(xs[0].shape[-2:]) > _LARGEST:
            raise lacking(f"`{eqn.primitive.name}` of a matrix of more than {_LARGEST} rows", eqn)
        outs = [np.empty(var.aval.shape, object) for var in eqn.outvars]
        for at in np.ndindex(xs[0].shape[:-2]):
            results = rule(graph, *(x[at].copy() for x in xs), **eqn.params)
            for out, result in zip(outs, results, strict=True):
                out[at] = result
        return outs if eqn.primitive.multiple_results else outs[0]

    return batched


def _exchange(rows: np.ndarray, k: int, other: Node) -> None:
    """Swap row `k` with row number `other`, which is not before it."""
    for i in range(k + 1, len(rows)):
        chosen = other.eq(i)
        for j, (a, b) in enumerate(zip(rows[k].copy(), rows[i].copy(), strict=True)):
            rows[k, j] = chosen.select(b, a)
            rows[i, j] = chosen.select(a, b)


def _lu(graph: Graph, a: np.ndarray) -> Sequence[np.ndarray]:
    """With partial pivoting, as LAPACK's getrf: the factors, the pivots and the permutation."""
    order = array(map(graph.const, range(len(a))), (len(a), 1))
    pivots = []
    for k in range(min(a.shape)):
        pivot = graph.const(k)
        largest = a[k, k].apply("abs")
        for i in range(k + 1, len(a)):
            size = a[i, k].apply("abs")
            wins = less(largest, size)
            pivot = wins.select(graph.const(i), pivot)
            largest = wins.select(size, largest)
        pivots.append(pivot)
        _exchange(a, k, pivot)
        _exchange(order, k, pivot)
        divisor = a[k, k].eq(0).select(a[k, k].like(1), a[k, k])  # A singular matrix has factors.
        for i in range(k + 1, len(a)):
            a[i, k] /= divisor
            for j in range(k + 1, a.shape[1]):
                a[i, j] -= a[i, k] * a[k, j]
    return a, array(pivots, (len(pivots),)), order[:, 0]


def _triangular_solve(
    graph: Graph,
    a: np.ndarray,
    b: np.ndarray,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Sequence[np.ndarray]:
    if transpose_a == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`.
        a = a.T
        lower = not lower
    x = b if left_side else b.T
    rows = list(range(len(a)))[:: 1 if lower else -1]
    for n, i in enumerate(rows):
        for column in range(x.shape[1]):
            for j in rows[:n]:
                x[i, column] -= a[i, j] * x[j, column]
            if not unit_diagonal:
                x[i, column] *= a[i, i].like(1) / a[i, i]
    return [b]


def _cholesky(graph: Graph, a: np.ndarray) -> Sequence[np.ndarray]:
    """As in JAX, a matrix that is not positive definite gives NaN throughout."""
    fails = graph.const(False, bool)
    for j in range(len(a)):
        for i in range(j, len(a)):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] = a[i, j].apply("sqrt") if i == j else a[i, j] / a[j, j]
        fails |= ~(a[j, j] > 0)
        a[:j, j] = a[j, j].like(0)
    return [array((fails.select(x.like(np.nan), x) for x in a.flat), a.shape)]


def custom_linear_solve(graph: Graph, eqn: Any, run: Run, args: Sequence[Value]) -> list[Value]:
    """Run the solver that it carries. Its other jaxprs serve only for derivatives."""
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    constants = args[start : start + counts.solve]
    return run(eqn.params["jaxprs"].solve, [*constants, *args[sum(counts) :]])


RULES = {
    "lu": _each_matrix(_lu),
    "triangular_solve": _each_matrix(_triangular_solve),
    "cholesky": _each_matrix(_cholesky),
}
