"""Matrix products. A small one is unrolled, and a wide one stays one operation."""

import math
from typing import Any, NamedTuple

import numpy as np

from functad.codegen._elementwise import add, multiply
from functad.codegen._graph import Graph, Node, array, is_float, total
from functad.codegen._values import (
    Outer,
    Terms,
    Value,
    View,
    check_size,
    dense,
    in_memory,
    is_uniform,
    moved,
)

_WIDE = 96  # The fewest entries of a matrix that is not unrolled.


class Matrix(NamedTuple):
    """The key of a `matmul` node, whose arguments are a uniform memory, an offset and a vector.

    Entry `j` of the result, of `size`, is the sum over `k` of
    `vector[k] * memory[offset + k * row_stride + j * column_stride]`.
    """

    size: int
    row_stride: int
    column_stride: int


def dot_general(graph: Graph, eqn: Any, x: Value, y: Value) -> Value:
    return product(graph, _stacked(eqn, x, 0), _stacked(eqn, y, 1), eqn.outvars[0].aval.dtype)


def product(graph: Graph, x: Value, y: Value, dtype: np.dtype) -> Value:
    """`x[b].T @ y[b]` for each `b`."""
    x, y = (dense(a) if isinstance(a, Terms) else a for a in (x, y))
    (count, inner, rows), columns = x.shape, y.shape[2]
    if "matmul" in graph.keep and is_float(dtype) and count * inner * rows * columns:
        pairs = [(x[b], y[b]) for b in range(count)]
        if is_uniform(y) and not is_uniform(x) and _is_wide(inner, columns):
            return np.stack([_times_shared(graph, a, b, dtype) for a, b in pairs])
        if is_uniform(x) and not is_uniform(y) and _is_wide(inner, rows):
            return np.stack([_times_shared(graph, b, a, dtype).T for a, b in pairs])
        if _is_wide(rows, columns) and not is_uniform(x) and not is_uniform(y):
            positions = np.arange(count * rows * columns).reshape(count, rows, columns)
            terms = (
                Outer(_cast(a, dtype), _cast(b, dtype), at)
                for (a, b), at in zip(pairs, positions, strict=True)
            )
            return Terms(graph.const(0, dtype), positions.shape, tuple(terms))
    check_size((count, rows, columns))
    x, y = _cast(x, dtype), _cast(y, dtype)
    zero = [graph.const(0, dtype)]
    sums = (
        total(list(map(multiply, x[b, :, i], y[b, :, j])) or zero, add)
        for b, i, j in np.ndindex(count, rows, columns)
    )
    return array(sums, (count, rows, columns))


def _is_wide(rows: int, columns: int) -> bool:
    return rows * columns >= _WIDE and min(rows, columns) >= 3


def _stacked(eqn: Any, x: Value, side: int) -> Value:
    """An operand with three axes: the batch, the one summed over, and the free one."""
    contracted, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
    free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *contracted)]
    groups = (batch, contracted, free)
    order = [axis for group in groups for axis in group]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return moved(lambda entries: entries.transpose(order).reshape(shape), [x])


def _cast(x: Value, dtype: np.dtype) -> np.ndarray:
    return array((node.astype(dtype) for node in dense(x).flat), x.shape)


def _times_shared(graph: Graph, x: Value, weights: Value, dtype: np.dtype) -> np.ndarray:
    """`x.T @ weights`, with one `matmul` for each column of `x`."""
    if not isinstance(weights, View) or weights.memory.dtype != dtype:
        weights = _cast(weights, dtype)
    else:
        # Several axes that were merged have one stride only if they are in the memory's order.
        rows, columns = (
            np.argsort(at, kind="stable") for at in (weights.offsets[:, 0], weights.offsets[0])
        )
        if (np.diff(rows) < 0).any() or (np.diff(columns) < 0).any():
            out = _times_shared(graph, dense(x)[rows], weights[np.ix_(rows, columns)], dtype)
            return out[:, np.argsort(columns)]
    view, strides = in_memory(graph, weights)
    key = Matrix(view.shape[1], *strides)
    start = view.base + int(view.offsets[0, 0])

    def product(vector: np.ndarray) -> list[Node]:
        node = graph.node("matmul", dtype, key, (view.memory, start, graph.pack(list(vector))))
        return [graph.item(node, graph.const(j)) for j in range(key.size)]

    nodes = (node for vector in _cast(x, dtype).T for node in product(vector))
    return array(nodes, (x.shape[1], key.size))
