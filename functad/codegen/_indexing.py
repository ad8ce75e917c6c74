"""Indexing on arrays of nodes. A constant index costs nothing; any other is a chain of selects."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functad.codegen._graph import BOOL, INT, Graph, Node, array, lacking

# The places at which a window may start, each with the condition on which it does.
Starts = list[tuple[tuple[int, ...], Node]]


def _starts(
    graph: Graph, start: dict[int, Node], shape: Sequence[int], sizes: Sequence[int], clip: bool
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


def _read(x: np.ndarray, starts: Starts, sizes: Sequence[int], fill: Node | None) -> np.ndarray:
    out = None if fill is None else np.full(sizes, fill, object)
    for at, condition in starts:
        part = x[_window(at, sizes)]
        out = part if out is None else array(map(condition.select, part.flat, out.flat), sizes)
    assert out is not None
    return out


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
) -> Iterator[tuple[tuple[int, ...], dict[int, Node]]]:
    for at in np.ndindex(indices.shape[:-1]):
        batch = {a: graph.const(at[b]) for a, b in zip(operand_batch, indices_batch, strict=True)}
        yield at, dict(zip(axes, indices[at], strict=True)) | batch


def dynamic_slice(graph: Graph, eqn: Any, x: np.ndarray, *start: np.ndarray) -> np.ndarray:
    sizes = eqn.params["slice_sizes"]
    starts = _starts(graph, {a: i.item() for a, i in enumerate(start)}, x.shape, sizes, True)
    return _read(x, starts, sizes, None)


def dynamic_update_slice(
    graph: Graph, eqn: Any, x: np.ndarray, update: np.ndarray, *start: np.ndarray
) -> np.ndarray:
    out = x.copy()
    starts = _starts(graph, {a: i.item() for a, i in enumerate(start)}, x.shape, update.shape, True)
    _write(out, starts, update, lambda _, new: new)
    return out


def gather(graph: Graph, eqn: Any, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    dims, sizes, aval = (
        eqn.params["dimension_numbers"],
        eqn.params["slice_sizes"],
        eqn.outvars[0].aval,
    )
    clip = eqn.params["mode"].name != "FILL_OR_DROP"
    fill = None if clip else graph.const(eqn.params["fill_value"], aval.dtype)
    out = np.empty(aval.shape, object)
    view = np.moveaxis(out, dims.offset_dims, range(-len(dims.offset_dims), 0))
    batch = dims.operand_batching_dims, dims.start_indices_batching_dims
    for at, start in _index_vectors(graph, indices, dims.start_index_map, *batch):
        part = _read(x, _starts(graph, start, x.shape, sizes, clip), sizes, fill)
        view[(*at, ...)] = part.reshape(view.shape[len(at) :])
    return out


def scatter(combine: Callable[[Node, Node], Node]) -> Callable[..., np.ndarray]:
    def rule(
        graph: Graph, eqn: Any, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
    ) -> np.ndarray:
        dims, out = eqn.params["dimension_numbers"], x.copy()
        clip = eqn.params["mode"].name == "CLIP"
        view = np.moveaxis(
            updates, dims.update_window_dims, range(-len(dims.update_window_dims), 0)
        )
        batch = dims.operand_batching_dims, dims.scatter_indices_batching_dims
        for at, start in _index_vectors(graph, indices, dims.scatter_dims_to_operand_dims, *batch):
            update = np.expand_dims(view[(*at, ...)], (*dims.inserted_window_dims, *batch[0]))
            _write(out, _starts(graph, start, x.shape, update.shape, clip), update, combine)
        return out

    return rule


def pad(graph: Graph, eqn: Any, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    out = np.full(eqn.outvars[0].aval.shape, value.item(), object)
    config = eqn.params["padding_config"]
    for at in np.ndindex(x.shape):
        to = tuple(low + i * (gap + 1) for i, (low, _, gap) in zip(at, config, strict=True))
        if all(0 <= i < n for i, n in zip(to, out.shape, strict=True)):
            out[to] = x[at]
    return out


def set_at(graph: Graph, eqn: Any, *args: np.ndarray) -> np.ndarray:
    # `.at[].apply(f)` is the same primitive, with a function that is not "take the update".
    fun = eqn.params["update_jaxpr"]
    if fun is not None and fun.outvars[0] is not fun.invars[-1]:
        raise lacking("`.at[].apply`", eqn)
    return scatter(lambda _, new: new)(graph, eqn, *args)
