"""A cell's jaxpr, and that of its pullback, as graphs of scalars."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.codegen import Graph, array, check_type, scalarize
from functad.core import abstract, evaluate, only, pull_back
from functad.kernels._cell import Cell


def values(cell: Cell) -> list[np.ndarray]:
    """The cell's outputs."""
    graph = Graph()
    return scalarize(graph, cell.jaxpr, _inputs(graph, cell))


def gradients(cell: Cell, given: Sequence[bool], wanted: Sequence[bool]) -> dict[int, np.ndarray]:
    """One cell's share of each wanted gradient, from the cotangents of the `given` outputs."""
    outs = [i for i, flag in enumerate(given) if flag]

    def typed(inputs: list[Any]) -> list[Any]:
        pairs = zip(evaluate(cell.jaxpr, inputs), cell.out_avals, strict=True)
        return [jnp.asarray(x, aval.dtype) for x, aval in pairs]

    jaxpr = jax.make_jaxpr(lambda inputs, cts: pull_back(typed, inputs, wanted, cts))(
        [abstract(a) for a in cell.jaxpr.in_avals], only([*map(abstract, cell.out_avals)], given)
    )
    graph = Graph(strong_zeros=True)
    cotangents = [_leaves(graph, "cotangent", i, cell.out_avals[i], ()) for i in outs]
    results = scalarize(graph, jaxpr, _inputs(graph, cell) + cotangents)
    return dict(zip((i for i, flag in enumerate(wanted) if flag), results, strict=True))


def _leaves(graph: Graph, op: str, number: int, aval: Any, radius: Sequence[int]) -> np.ndarray:
    """Inputs with the key (which array, offset from the cell, channel)."""
    check_type(aval)
    channels = math.prod(aval.shape[len(radius) :])
    offsets = (
        tuple(i - r for i, r in zip(at, radius, strict=True))
        for at in np.ndindex(aval.shape[: len(radius)])
    )
    keys = ((number, offset, c) for offset in offsets for c in range(channels))
    return array((graph.node(op, aval.dtype, key) for key in keys), aval.shape)


def _inputs(graph: Graph, cell: Cell) -> list[np.ndarray]:
    shared = [_leaves(graph, "shared", i, a, ()) for i, a in enumerate(cell.shared_avals)]
    fields = [_leaves(graph, "field", i, a, cell.radius) for i, a in enumerate(cell.window_avals)]
    return shared + fields
