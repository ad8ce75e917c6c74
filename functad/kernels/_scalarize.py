"""A cell's jaxpr, and that of its pullback, as graphs of scalars.

The input nodes `field` and `cotangent` have the key (which array, offset from the cell, channel).
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.codegen import Graph, Value, can_hold, check_size, dense, inputs, scalarize, table
from functad.core import abstract, evaluate, only, pull_back, without_dead_code
from functad.kernels._cell import Cell


def values(cell: Cell, keep: Collection[str] = (), platform: str = "cuda") -> list[np.ndarray]:
    """The cell's outputs. `keep` and `platform` are as for `Graph`."""
    graph = Graph(keep=keep, platform=platform)
    jaxpr = without_dead_code(cell.jaxpr)
    return [dense(x) for x in scalarize(graph, jaxpr, _inputs(graph, cell))]


def gradients(
    cell: Cell,
    given: Sequence[bool],
    wanted: Sequence[bool],
    keep: Collection[str] = (),
    platform: str = "cuda",
) -> dict[int, Value]:
    """One cell's share of each wanted gradient, from the cotangents of the `given` outputs.

    With an empty `keep`, each is an array of nodes.
    """
    outs = [i for i, flag in enumerate(given) if flag]

    def typed(operands: list[Any]) -> list[Any]:
        pairs = zip(evaluate(cell.jaxpr, operands), cell.out_avals, strict=True)
        return [jnp.asarray(x, aval.dtype) for x, aval in pairs]

    jaxpr = jax.make_jaxpr(lambda operands, cts: pull_back(typed, operands, wanted, cts))(
        [abstract(a) for a in cell.jaxpr.in_avals], only([*map(abstract, cell.out_avals)], given)
    )
    graph = Graph(strong_zeros=True, keep=keep, platform=platform)
    cotangents = [_window(graph, "cotangent", i, cell.out_avals[i], ()) for i in outs]
    results = scalarize(graph, without_dead_code(jaxpr), _inputs(graph, cell) + cotangents)
    results = results if keep else [dense(x) for x in results]
    return dict(zip((i for i, flag in enumerate(wanted) if flag), results, strict=True))


def _window(graph: Graph, op: str, number: int, aval: Any, radius: Sequence[int]) -> np.ndarray:
    check_size(aval.shape)
    channels = math.prod(aval.shape[len(radius) :])
    offsets = (
        tuple(i - r for i, r in zip(at, radius, strict=True))
        for at in np.ndindex(aval.shape[: len(radius)])
    )
    return inputs(graph, op, [(number, at, c) for at in offsets for c in range(channels)], aval)


def _inputs(graph: Graph, cell: Cell) -> list[Value]:
    # One that a kernel cannot hold, such as a complex number, is refused only if it is read.
    shared: list[Any] = [
        table(graph, i, aval) if can_hold(aval) else None
        for i, aval in enumerate(cell.shared_avals)
    ]
    fields = [_window(graph, "field", i, a, cell.radius) for i, a in enumerate(cell.window_avals)]
    return [*shared, *fields]
