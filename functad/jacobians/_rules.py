"""The pattern of an operation's results, from what is known of its operands.

The rules work on whole arrays. One that only moves entries about is run on their numbers, so JAX
itself says where each goes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from functad.core import ELEMENTWISE, rebind
from functad.jacobians._facts import (
    Fact,
    Known,
    PartlyKnown,
    Pattern,
    Shape,
    dimensions,
    link,
    merge,
    merge_along,
    mix,
    numbered,
    on_everything,
    patterns,
    shape_of,
    stacked,
    take,
    union,
)

Rule = Callable[[core.JaxprEqn, list[Fact]], Sequence[Pattern]]


def _slice(x: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _broadcast(x: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    kept = [sizes.get(axis, 1) for axis in range(len(params["shape"]))]
    return np.broadcast_to(x.reshape(kept), params["shape"])


# JAX would compile each of these for each shape, which takes far longer than doing them.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
    "squeeze": lambda x, p: np.squeeze(x, tuple(p["dimensions"])),
    "transpose": lambda x, p: x.transpose(p["permutation"]),
    "reshape": lambda x, p: x.transpose(p["dimensions"] or range(x.ndim)).reshape(p["new_sizes"]),
}
_ON_INTEGERS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "select_n": lambda which, *cases: np.select(
        [which == i for i in range(len(cases))], cases, cases[-1]
    ),
}


def compute(eqn: core.JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """Run an equation now. The results are NumPy arrays, except for random keys."""
    name = eqn.primitive.name
    if all(isinstance(x, np.ndarray) for x in values):
        if name in _IN_NUMPY:
            return [np.asarray(_IN_NUMPY[name](values[0], eqn.params))]
        is_plain = (
            all(x.dtype.kind in "biu" for x in values) and eqn.params.get("out_dtype") is None
        )
        if name in _ON_INTEGERS and is_plain:
            return [np.asarray(_ON_INTEGERS[name](*values))]
        if name == "concatenate":
            return [np.concatenate(values, eqn.params["dimension"])]
        if name == "stack":
            return [np.stack(values, eqn.params["axis"])]
    return [on_host(x) for x in rebind(eqn, values)]


def on_host(x: Any) -> Any:
    return x if jnp.issubdtype(x.dtype, jax.dtypes.extended) else np.asarray(x)


# For each operation that only moves entries, which operands it moves. The others are indices.
MOVES = dict.fromkeys(
    [*_IN_NUMPY, "concatenate", "pad", "rev", "split", "stack", "tile", "unstack"], slice(None)
) | {
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "select_n": slice(1, None),
}


def _move(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    """For an operation of `MOVES` whose indices are known."""
    operands = [fact.value if isinstance(fact, Known) else None for fact in facts]
    parts: list[Pattern] = []
    for i in range(len(facts))[MOVES[eqn.primitive.name]]:
        fact, shape = facts[i], shape_of(eqn.invars[i])
        if isinstance(fact, Pattern):
            operands[i] = numbered(shape, sum(dimensions(part)[0] for part in parts))
            parts.append(fact)
        else:
            operands[i] = np.full(shape, -1, np.int32)
    if "fill_value" in eqn.params:
        eqn = eqn.replace(params=eqn.params | {"fill_value": -1})
    whole = stacked(parts)
    return [take(whole, rows) for rows in compute(eqn, operands)]


def _elementwise(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape = shape_of(eqn.outvars[0])

    def broadcast(pattern: Pattern, own: Shape) -> Pattern:
        return pattern if own == shape else take(pattern, np.broadcast_to(numbered(own), shape))

    pairs = zip(facts, eqn.invars, strict=True)
    return [union(broadcast(x, shape_of(v)) for x, v in pairs if isinstance(x, Pattern))]


def _multiply(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    (pattern,) = _elementwise(eqn, facts)
    for fact in facts:
        if isinstance(fact, Known) and not fact.value.all():
            rows = numbered(shape_of(eqn.outvars[0]))
            pattern = take(pattern, np.where(fact.value != 0, rows, -1))
    return [pattern]


def _select(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    return (_move if isinstance(facts[0], Known) else _elementwise)(eqn, facts)


def _reduce(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    return [merge_along(patterns(facts)[0], shape_of(eqn.invars[0]), eqn.params["axes"])[0]]


def _cumulative(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape, axis = shape_of(eqn.invars[0]), eqn.params["axis"]
    lines = np.moveaxis(numbered(shape), axis, 0)
    lines = lines[::-1] if eqn.params["reverse"] else lines
    (pattern,) = patterns(facts)
    reach = 1
    while reach < shape[axis]:  # Each round doubles how far back an entry sees.
        pattern = pattern + link(lines[reach:], lines[:-reach], (lines.size, lines.size)) @ pattern
        reach *= 2
    return [pattern]


def _dot(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    contracted, batch = eqn.params["dimension_numbers"]

    def as_matrices(x: np.ndarray, side: int) -> np.ndarray:
        """With the axes (batch, free, contracted)."""
        free = [axis for axis in range(x.ndim) if axis not in (*batch[side], *contracted[side])]
        groups = [batch[side], free, contracted[side]]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    entries = [as_matrices(numbered(shape_of(v)), side) for side, v in enumerate(eqn.invars)]
    result = numbered((*entries[0].shape[:2], entries[1].shape[1]))

    def through(side: int, pattern: Pattern, other: Fact) -> Pattern:
        own = entries[side]
        targets = result.swapaxes(1, 2) if side else result  # (batch, own free, other free)
        if isinstance(other, Known) and not other.value.all():
            b, free, k = np.nonzero(as_matrices(other.value, 1 - side))
            return link(targets[b, :, free], own[b, :, k], (result.size, own.size)) @ pattern
        merged, groups = merge_along(take(pattern, own), own.shape, [2])
        return take(
            merged, np.broadcast_to(groups.swapaxes(1, 2) if side else groups, result.shape)
        )

    sides = [(side, x) for side, x in enumerate(facts) if isinstance(x, Pattern)]
    return [union(through(side, x, facts[1 - side]) for side, x in sides)]


def _known_indices(fact: Fact, shape: Shape) -> tuple[np.ndarray, list[bool]]:
    """Index vectors with zeros for what is traced, and which of their components are traced."""
    if isinstance(fact, Known):
        return fact.value, [False] * shape[-1]
    if isinstance(fact, PartlyKnown):
        known = fact.known.reshape(-1, shape[-1]).all(axis=0)
        return np.where(known, fact.value, 0), [not flag for flag in np.ravel(known)]
    return np.zeros(shape, np.int32), [True] * shape[-1]


def _starts(
    facts: Sequence[Fact], whole: Shape, part: Shape
) -> tuple[tuple[slice, ...], list[int]]:
    """The place of a dynamic slice, with traced starts at 0, and the axes it may move along."""
    starts = [int(x.value) if isinstance(x, Known) else 0 for x in facts]
    starts = [min(max(0, at), n - k) for at, n, k in zip(starts, whole, part, strict=True)]
    free = [a for a, x in enumerate(facts) if not isinstance(x, Known) and part[a] < whole[a]]
    return tuple(slice(at, at + k) for at, k in zip(starts, part, strict=True)), free


def _dynamic_slice(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape = shape_of(eqn.invars[0])
    place, free = _starts(facts[1:], shape, shape_of(eqn.outvars[0]))
    merged, groups = merge_along(patterns(facts)[0], shape, free)
    return [take(merged, np.broadcast_to(groups, shape)[place])]


def _dynamic_update(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape = shape_of(eqn.invars[0])
    place, free = _starts(facts[2:], shape, shape_of(eqn.invars[1]))
    return _write(facts[0], facts[1], shape, free, lambda groups: groups[place], overwrites=True)


def _gather(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape, sizes = shape_of(eqn.invars[0]), eqn.params["slice_sizes"]
    indices, traced = _known_indices(facts[1], shape_of(eqn.invars[1]))
    axes = eqn.params["dimension_numbers"].start_index_map
    free = [a for a, flag in zip(axes, traced, strict=True) if flag and sizes[a] < shape[a]]
    merged, groups = merge_along(patterns(facts)[0], shape, free)
    eqn = eqn.replace(params=eqn.params | {"fill_value": -1})
    return [take(merged, *compute(eqn, [np.broadcast_to(groups, shape), indices]))]


def _scatter(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    shape, numbers = shape_of(eqn.invars[0]), eqn.params["dimension_numbers"]
    indices, traced = _known_indices(facts[1], shape_of(eqn.invars[1]))
    window = iter(shape_of(eqn.invars[2])[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(window) for axis in range(len(shape))]
    axes = numbers.scatter_dims_to_operand_dims

    def destinations(groups: np.ndarray) -> np.ndarray:
        """The gather that is this scatter's transpose reads where each update is written."""
        mode = "clip" if eqn.params["mode"] == lax.GatherScatterMode.CLIP else "fill"
        transposed = lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            axes,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        )
        return np.asarray(lax.gather(groups, indices, transposed, sizes, mode=mode, fill_value=-1))

    free = [
        axis for axis, flag in zip(axes, traced, strict=True) if flag and sizes[axis] < shape[axis]
    ]
    overwrites = eqn.primitive.name == "scatter" and not any(traced)
    overwrites &= eqn.params["update_jaxpr"] is None
    return _write(facts[0], facts[2], shape, free, destinations, overwrites=overwrites)


def _write(
    old: Fact,
    update: Fact,
    shape: Shape,
    free: list[int],
    destinations: Callable[[np.ndarray], np.ndarray],
    *,
    overwrites: bool,
) -> list[Pattern]:
    """The pattern of `old` with `update` written into it, anywhere along the `free` axes."""
    groups = numbered(tuple(1 if axis in free else n for axis, n in enumerate(shape)))
    spread = np.broadcast_to(groups, shape)
    targets = destinations(spread)
    parts = []
    if isinstance(old, Pattern):
        if overwrites and not free:
            kept = numbered(shape).ravel()
            kept[targets[targets >= 0]] = -1
            old = take(old, kept)
        parts.append(old)
    if isinstance(update, Pattern):
        written = merge(update, targets, groups.size)
        parts.append(take(written, spread) if free else written)
    return [union(parts)]


def _windows(
    entries: np.ndarray, result: Shape, size: Shape, params: dict[str, Any]
) -> Iterator[tuple[Shape, np.ndarray]]:
    """Each offset in a window that slides over the last axes, and what each window has there."""
    ones = [1] * len(size)
    spacing = params.get("lhs_dilation") or params.get("base_dilation") or ones
    dilation = params.get("rhs_dilation") or params.get("window_dilation") or ones
    padding = [(*sides, gap - 1) for sides, gap in zip(params["padding"], spacing, strict=True)]
    padding = [(0, 0, 0)] * (entries.ndim - len(size)) + padding
    padded = np.asarray(lax.pad(entries, np.int32(-1), padding))
    for offset in np.ndindex(*size):
        axes = zip(np.multiply(offset, dilation), params["window_strides"], result, strict=True)
        yield offset, padded[..., *(slice(at, at + step * n, step) for at, step, n in axes)]


def _window_links(shape: Shape, result: Shape, params: dict[str, Any]) -> Pattern:
    """Which entries of an array lie in each window of a pooling operation."""
    windows = _windows(numbered(shape), result, params["window_dimensions"], params)
    sources = np.stack([entries for _, entries in windows])
    return link(numbered(result), sources, (math.prod(result), math.prod(shape)))


def _convolve(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    pairs = zip([*eqn.invars, *eqn.outvars], eqn.params["dimension_numbers"], strict=True)
    image, kernel, result = (numbered(shape_of(v)).transpose(order) for v, order in pairs)
    examples, outputs = result.shape[:2]
    inputs = kernel.shape[1]

    def group(count: str) -> np.ndarray:
        return (np.arange(outputs) * eqn.params[count] // outputs)[:, None]

    # Each product is numbered by (offset, example, output channel, input channel, *position).
    example = group("batch_group_count") * examples + np.arange(examples)[:, None, None]
    channel = group("feature_group_count") * inputs + np.arange(inputs)
    windows = list(_windows(image, result.shape[2:], kernel.shape[2:], eqn.params))
    pixels = np.stack([entries[example, channel] for _, entries in windows])
    weights = np.stack([kernel[None, :, :, *offset] for offset, _ in windows])
    factors = [pixels, weights.reshape(weights.shape + (1,) * (image.ndim - 2))]
    counts = pixels >= 0
    for fact, entries in zip(facts, factors, strict=True):
        if isinstance(fact, Known):
            counts = counts & (fact.value.ravel()[entries] != 0)
    targets = np.where(counts, result[:, :, None], -1)
    sides = [(x, own) for x, own in zip(facts, factors, strict=True) if isinstance(x, Pattern)]
    return [union(link(targets, own, (result.size, dimensions(x)[0])) @ x for x, own in sides)]


def _pool(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    links = _window_links(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), eqn.params)
    return [links @ union(patterns(facts))]


def _unpool(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    if isinstance(facts[1], Pattern):
        return dense(eqn, facts)
    links = _window_links(shape_of(eqn.outvars[0]), shape_of(eqn.invars[0]), eqn.params)
    return [links.T.tocsr() @ patterns(facts)[0]]


def _along_last_axes(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    """A Fourier transform, or a solve for its right-hand side. A batch's members stay apart."""
    if patterns(facts[:-1]):
        return dense(eqn, facts)
    shape = shape_of(eqn.invars[-1])
    axes = range(len(shape))
    if "fft_lengths" in eqn.params:
        mixed = axes[-len(eqn.params["fft_lengths"]) :]
    else:
        mixed = [axes[-2] if eqn.params.get("left_side", True) else axes[-1]]
    return [mix(patterns(facts)[0], shape, mixed, shape_of(eqn.outvars[0]))]


def dense(eqn: core.JaxprEqn, facts: list[Fact]) -> list[Pattern]:
    return [on_everything(facts, shape_of(v)) for v in eqn.outvars]


SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")

RULES: Mapping[str, Rule] = (
    dict.fromkeys(ELEMENTWISE, _elementwise)
    | dict.fromkeys(MOVES, _move)
    | dict.fromkeys(SCATTERS, _scatter)
    | dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod"], _reduce)
    | dict.fromkeys(["reduce_and", "reduce_or", "argmax", "argmin"], _reduce)
    | dict.fromkeys(["fft", "triangular_solve", "tridiagonal_solve"], _along_last_axes)
    | dict.fromkeys(["reduce_window_sum", "select_and_gather_add"], _pool)
    | {
        "conv_general_dilated": _convolve,
        "cumsum": _cumulative,
        "dot_general": _dot,
        "dynamic_slice": _dynamic_slice,
        "dynamic_update_slice": _dynamic_update,
        "gather": _gather,
        "mul": _multiply,
        "select_and_scatter_add": _unpool,
        "select_n": _select,
    }
)

# For each operation that takes indices, which operands they are.
INDICES = dict.fromkeys(["gather", *SCATTERS], slice(1, 2)) | {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}
