"""Convolutions and pooling inside a cell, as products and reductions of sliding windows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from functad.codegen._graph import Graph, Node, array, total
from functad.codegen._products import product
from functad.codegen._values import Value, check_size, dense, moved


def pad(x: np.ndarray, value: Any, *, padding_config: Any) -> np.ndarray:
    """As `lax.pad`, for a NumPy array of anything."""
    for axis, (low, high, gap) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (gap + 1)
        size = low + high + len(x) + gap * max(len(x) - 1, 0)
        inside = (places >= 0) & (places < size)
        out = np.full((size, *x.shape[1:]), value, x.dtype)
        out[places[inside]] = x[inside]
        x = np.moveaxis(out, 0, axis)
    return x


def _windows(
    x: np.ndarray,
    fill: Any,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    dilations: tuple[Sequence[int], Sequence[int]],
) -> np.ndarray:
    """Windows along the last axes of `x`, on new axes. `dilations` are of `x` and of the window."""
    leading = x.ndim - len(sizes)
    config = [(*sides, step - 1) for sides, step in zip(padding, dilations[0], strict=True)]
    x = pad(x, fill, padding_config=[(0, 0, 0)] * leading + config)
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations[1], strict=True)]
    every = sliding_window_view(x, spans, tuple(range(leading, x.ndim)))  # type: ignore
    return every[(..., *(slice(None, None, step) for step in (*strides, *dilations[1])))]


def reduce_window(combine: Callable[[Node, Node], Node]) -> Callable[..., Sequence[Node]]:
    def rule(graph: Graph, eqn: Any, x: np.ndarray) -> Sequence[Node]:
        p, aval = eqn.params, eqn.outvars[0].aval
        if not aval.size:
            return []
        dilations = p["base_dilation"], p["window_dilation"]
        found = _windows(
            x, None, p["window_dimensions"], p["window_strides"], p["padding"], dilations
        )
        rows = ([node for node in row if node] for row in found.reshape(aval.size, -1))
        return [total(row, combine) if row else _identity(graph, eqn) for row in rows]

    return rule


def _identity(graph: Graph, eqn: Any) -> Node:
    """What a window of nothing but padding gives."""
    dtype = eqn.outvars[0].aval.dtype
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    )
    ends = {"reduce_window_max": low, "reduce_window_min": high}
    return graph.const(ends.get(eqn.primitive.name, 0), dtype)


def convolution(graph: Graph, eqn: Any, x: Value, kernel: Value) -> Value:
    p, aval = eqn.params, eqn.outvars[0].aval
    check_size(aval.shape)
    if not aval.size:
        return array([], aval.shape)
    x_axes, kernel_axes, out_axes = p["dimension_numbers"]
    x = dense(x).transpose(x_axes)
    batch, channels = x.shape[:2]
    by_channel, by_batch = p["feature_group_count"], p["batch_group_count"]
    groups, features = by_channel * by_batch, kernel.shape[kernel_axes[0]]
    sizes = [kernel.shape[axis] for axis in kernel_axes[2:]]
    zero = graph.const(0, eqn.invars[0].aval.dtype)
    dilations = p["lhs_dilation"], p["rhs_dilation"]
    found = _windows(x, zero, sizes, p["window_strides"], p["padding"], dilations)
    places = found.shape[2 : x.ndim]
    # By group, then what is summed over (channel, window), then what is kept (batch, place).
    found = found.reshape(
        by_batch,
        batch // by_batch,
        by_channel,
        channels // by_channel,
        np.prod(places, dtype=int),
        -1,
    )
    left = found.transpose(0, 2, 3, 5, 1, 4).reshape(groups, found.shape[3] * found.shape[5], -1)

    def by_group(entries: np.ndarray) -> np.ndarray:
        return entries.transpose(kernel_axes).reshape(groups, features // groups, -1).swapaxes(1, 2)

    def as_result(entries: np.ndarray) -> np.ndarray:
        entries = entries.swapaxes(1, 2).reshape(features, batch // by_batch, *places)
        return entries.swapaxes(0, 1).transpose(np.argsort(out_axes))

    return moved(as_result, [product(graph, left, moved(by_group, [kernel]), aval.dtype)])
