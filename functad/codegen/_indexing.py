"""Indexing. A constant index costs nothing, and a computed one is a load from a memory.

Into a few entries, or on a target without `item`, a computed index is a chain of selects.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functad.codegen._elementwise import add, maximum, minimum
from functad.codegen._graph import BOOL, INT, Graph, Node, array, is_float, lacking
from functad.codegen._values import Scatter, Terms, Value, View, as_terms, dense, in_memory

_FEW = 4  # A choice among this many places is faster by selects.

Start = dict[int, Node]  # Where a window starts along each axis; 0 along those left out.

# The places at which a window may start, each with the condition on which it does.
Starts = list[tuple[tuple[int, ...], Node]]


def _starts(
    graph: Graph, start: Start, shape: Sequence[int], sizes: Sequence[int], clip: bool
) -> Starts:
    """Where a window of `sizes` starts. Unless clipped, one that sticks out starts nowhere."""
    true = graph.const(True, BOOL)
    axes = []
    for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)):
        index, last = start.get(axis, graph.const(0)), length - size
        if index.dtype.itemsize < 4:
            index = index.astype(INT)
        if index.op == "const":
            at = min(max(int(index.key), 0), last) if clip else int(index.key)
            axes.append([(at, true)] if 0 <= at <= last else [])
        elif clip:
            above = lambda i, index=index: index >= i if i else true
            below = lambda i, index=index, last=last: index <= i if i < last else true
            axes.append([(i, above(i) & below(i)) for i in range(last + 1)])
        else:
            axes.append([(i, index.eq(i)) for i in range(last + 1)])
    found = []
    for choice in itertools.product(*axes):
        condition = true
        for _, holds in choice:
            condition &= holds
        found.append((tuple(i for i, _ in choice), condition))
    return found


def _window(at: Sequence[int], sizes: Sequence[int]) -> tuple[Any, ...]:
    return (*(slice(i, i + size) for i, size in zip(at, sizes, strict=True)), ...)


def _is_lookup(graph: Graph, start: Start, shape: Sequence[int], sizes: Sequence[int]) -> bool:
    places = math.prod(shape[a] - sizes[a] + 1 for a, i in start.items() if i.op != "const")
    return "item" in graph.keep and places > _FEW and 0 not in sizes


def _offset(
    graph: Graph, start: Start, shape: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> tuple[Node, Node]:
    """How far into memory the window starts once clipped, and whether it was inside already."""
    offset = graph.const(0)
    inside = graph.const(True, BOOL)
    for axis, index in start.items():
        index = index.astype(INT) if index.dtype.itemsize < 4 else index
        clipped = minimum(maximum(index, index.like(0)), index.like(shape[axis] - sizes[axis]))
        offset += clipped.astype(INT) * strides[axis]
        inside &= clipped.eq(index)
    return offset, inside


def _read(graph: Graph, x: Value, start: Start, sizes: Sequence[int], fill: Node | None) -> Value:
    """The window of `x` at `start`. One that sticks out is all `fill`, or without that, clipped."""
    if _is_lookup(graph, start, x.shape, sizes):
        view, strides = in_memory(graph, x)
        offset, inside = _offset(graph, start, x.shape, sizes, strides)
        first = view.offsets[_window([0] * len(sizes), sizes)]
        part = View(view.memory, view.base + offset, first)
        if fill is None:
            return part
        return array((inside.select(node, fill) for node in dense(part).flat), sizes)
    x = x if isinstance(x, View) else dense(x)
    out = None if fill is None else np.full(sizes, fill, object)
    for at, condition in _starts(graph, start, x.shape, sizes, fill is None):
        part = x[_window(at, sizes)]
        if out is None or condition.equals(True):
            out = part
        else:
            out = array(map(condition.select, dense(part).flat, dense(out).flat), sizes)
    assert out is not None
    return out


def _scattered(
    graph: Graph, x: Value, writes: Sequence[tuple[Start, np.ndarray]], clip: bool
) -> Terms:
    """`x` plus each update at its start, left as a sum in case it is a shared gradient."""
    positions = np.arange(math.prod(x.shape)).reshape(x.shape)
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    pairs = []
    for start, update in writes:
        offset, inside = _offset(graph, start, x.shape, update.shape, strides)
        within = positions[_window([0] * update.ndim, update.shape)]
        for at, node in zip(within.flat, update.flat, strict=True):
            pairs.append((offset + int(at), node if clip else inside.select(node, 0)))
    terms = (*as_terms(x), Scatter(tuple(pairs), positions.ravel()))
    return Terms(graph.const(0, pairs[0][1].dtype), x.shape, terms)


def _write(x: np.ndarray, starts: Starts, update: np.ndarray, combine: Callable[..., Node]) -> None:
    for at, condition in starts:
        part = x[_window(at, update.shape)]
        pairs = zip(part.flat, update.flat, strict=True)
        part[...] = array((condition.select(combine(a, b), a) for a, b in pairs), update.shape)


def _index_vectors(
    graph: Graph,
    indices: np.ndarray,
    axes: Sequence[int],
    operand_batch: Sequence[int],
    indices_batch: Sequence[int],
) -> Iterator[tuple[tuple[int, ...], Start]]:
    for at in np.ndindex(indices.shape[:-1]):
        batch = {a: graph.const(at[b]) for a, b in zip(operand_batch, indices_batch, strict=True)}
        yield at, dict(zip(axes, indices[at], strict=True)) | batch


def dynamic_slice(graph: Graph, eqn: Any, x: Value, *indices: Value) -> Value:
    start = {axis: dense(i).item() for axis, i in enumerate(indices)}
    return _read(graph, x, start, eqn.params["slice_sizes"], None)


def dynamic_update_slice(graph: Graph, eqn: Any, x: Value, update: Value, *indices: Value) -> Value:
    start = {axis: dense(i).item() for axis, i in enumerate(indices)}
    update = dense(update)
    # An update of zeros is the gradient of `dynamic_slice`.
    if _is_lookup(graph, start, x.shape, update.shape) and _is_float(eqn) and not as_terms(x):
        return _scattered(graph, x, [(start, update)], True)
    out = dense(x).copy()
    _write(out, _starts(graph, start, x.shape, update.shape, True), update, lambda _, new: new)
    return out


def gather(graph: Graph, eqn: Any, x: Value, indices: Value) -> np.ndarray:
    dims = eqn.params["dimension_numbers"]
    aval = eqn.outvars[0].aval
    clip = eqn.params["mode"].name != "FILL_OR_DROP"
    fill = None if clip else graph.const(eqn.params["fill_value"], aval.dtype)
    x = x if isinstance(x, View) else dense(x)
    out = np.empty(aval.shape, object)
    view = np.moveaxis(out, dims.offset_dims, range(-len(dims.offset_dims), 0))
    batch = dims.operand_batching_dims, dims.start_indices_batching_dims
    for at, start in _index_vectors(graph, dense(indices), dims.start_index_map, *batch):
        part = dense(_read(graph, x, start, eqn.params["slice_sizes"], fill))
        view[(*at, ...)] = part.reshape(view.shape[len(at) :])
    return out


def _writes(
    graph: Graph, eqn: Any, indices: np.ndarray, updates: np.ndarray
) -> Iterator[tuple[Start, np.ndarray]]:
    """Each update of a scatter, with all the axes of the operand, and where it starts."""
    dims = eqn.params["dimension_numbers"]
    view = np.moveaxis(updates, dims.update_window_dims, range(-len(dims.update_window_dims), 0))
    batch = dims.operand_batching_dims, dims.scatter_indices_batching_dims
    for at, start in _index_vectors(graph, indices, dims.scatter_dims_to_operand_dims, *batch):
        yield start, np.expand_dims(view[(*at, ...)], (*dims.inserted_window_dims, *batch[0]))


def scatter(combine: Callable[[Node, Node], Node]) -> Callable[..., np.ndarray]:
    def rule(
        graph: Graph, eqn: Any, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
    ) -> np.ndarray:
        out = x.copy()
        clip = eqn.params["mode"].name == "CLIP"
        for start, update in _writes(graph, eqn, indices, updates):
            _write(out, _starts(graph, start, x.shape, update.shape, clip), update, combine)
        return out

    return rule


def scatter_add(graph: Graph, eqn: Any, x: Value, indices: Value, updates: Value) -> Value:
    writes = list(_writes(graph, eqn, dense(indices), dense(updates)))
    if _is_float(eqn) and any(_is_lookup(graph, at, x.shape, new.shape) for at, new in writes):
        return _scattered(graph, x, writes, eqn.params["mode"].name == "CLIP")
    return scatter(add)(graph, eqn, dense(x), dense(indices), dense(updates))


def _is_float(eqn: Any) -> bool:
    return is_float(eqn.outvars[0].aval.dtype)


def set_at(graph: Graph, eqn: Any, *args: np.ndarray) -> np.ndarray:
    # `.at[].apply(f)` is the same primitive, with a function that is not "take the update".
    fun = eqn.params["update_jaxpr"]
    if fun is not None and fun.outvars[0] is not fun.invars[-1]:
        raise lacking("`.at[].apply`", eqn)
    return scatter(lambda _, new: new)(graph, eqn, *args)
