"""A cell's jaxpr, and that of its pullback, as graphs of scalars.

Each array is a NumPy array of nodes, so moving data about happens here and not on the GPU, loops
are unrolled, and a window entry that nothing uses is never loaded.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from functad.codegen import _elementwise, _indexing
from functad.codegen._elementwise import add, equal, is_nan, less, maximum, minimum, multiply
from functad.codegen._graph import (
    BOOL,
    MAX_NODES,
    Graph,
    Node,
    Unsupported,
    array,
    lacking,
    too_large,
)
from functad.core import Composite, compat, evaluate, expansion

_MAX_TRIPS = 2_000
_DTYPES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def check_type(aval: Any) -> None:
    if str(getattr(aval, "dtype", None)) not in _DTYPES:
        raise Unsupported(f"Pallas kernels cannot hold a value of type {aval.str_short()}")
    if aval.size > MAX_NODES:
        raise too_large(f"an array of shape {aval.shape}")


def scalarize(graph: Graph, jaxpr: Any, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    def lift(x: Any, aval: Any) -> np.ndarray:
        if isinstance(x, np.ndarray) and x.dtype == object:
            return x
        if isinstance(x, jax.core.Tracer):
            raise Unsupported("a custom derivative in the cell closes over a traced value")
        check_type(aval)
        return array((graph.const(v, aval.dtype) for v in np.asarray(x).flat), aval.shape)

    def rule(eqn: Any, inputs: list[Any]) -> list[np.ndarray]:
        name = eqn.primitive.name
        if isinstance(eqn.primitive, Composite):
            return scalarize(graph, expansion(eqn), inputs)
        if name not in _RULES:
            raise lacking(f"the operation `{name}`", eqn)
        for var in eqn.outvars:
            check_type(var.aval)
        inputs = [lift(x, var.aval) for x, var in zip(inputs, eqn.invars, strict=True)]
        out = _RULES[name](graph, eqn, *inputs)
        outs = zip(out if eqn.primitive.multiple_results else [out], eqn.outvars, strict=True)
        return [np.asarray(x, object).reshape(var.aval.shape) for x, var in outs]

    results = evaluate(jaxpr, args, rule)
    return [lift(x, a) for x, a in zip(results, compat.closed(jaxpr).out_avals, strict=True)]


def _map(fun: Callable[..., Node], *xs: np.ndarray) -> np.ndarray:
    xs = tuple(np.broadcast_arrays(*xs))
    return array(map(fun, *(x.flat for x in xs)), xs[0].shape)


def _each(fun: Callable[..., Node]) -> Callable[..., np.ndarray]:
    return lambda graph, eqn, *xs: _map(functools.partial(fun, **eqn.params), *xs)


def _move(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda graph, eqn, *xs: fun(*xs, **eqn.params)


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(a, 1) for a in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _iota(graph: Graph, eqn: Any) -> np.ndarray:
    shape, axis, dtype = (eqn.params[k] for k in ("shape", "dimension", "dtype"))
    return array((graph.const(at[axis], dtype) for at in np.ndindex(shape)), shape)


def _rows(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """A matrix with `axes` along its rows."""
    kept = [a for a in range(x.ndim) if a not in axes]
    sizes = [math.prod(x.shape[a] for a in group) for group in (kept, axes)]
    return x.transpose(*kept, *axes).reshape(sizes)


def _reduce(combine: Callable[[Node, Node], Node], empty: int) -> Callable[..., list[Node]]:
    def rule(graph: Graph, eqn: Any, x: np.ndarray) -> list[Node]:
        dtype = eqn.outvars[0].aval.dtype
        rows = (list(row) or [graph.const(empty, dtype)] for row in _rows(x, eqn.params["axes"]))
        return [functools.reduce(combine, row) for row in rows]

    return rule


def _arg_best(better: Callable[[Node, Node], Node]) -> Callable[..., list[Node]]:
    def rule(graph: Graph, eqn: Any, x: np.ndarray) -> list[Node]:
        found = []
        for row in _rows(x, eqn.params["axes"]):
            best, index = row[0], graph.const(0, eqn.params["index_dtype"])
            for i, value in enumerate(row[1:], 1):
                wins = better(value, best) | (is_nan(value) & ~is_nan(best))
                best, index = wins.select(value, best), wins.select(index.like(i), index)
            found.append(index)
        return found

    return rule


def _cumulative(combine: Callable[[Node, Node], Node]) -> Callable[..., np.ndarray]:
    def rule(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        flip = lambda x: np.flip(x, axis) if reverse else x
        return flip(np.frompyfunc(combine, 2, 1).accumulate(flip(x), axis))

    return _move(rule)


def _dot(graph: Graph, eqn: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    contracted, batch = eqn.params["dimension_numbers"]
    dtype = eqn.outvars[0].aval.dtype

    def stacked(x: np.ndarray, side: int) -> np.ndarray:
        free = [a for a in range(x.ndim) if a not in (*batch[side], *contracted[side])]
        groups = (contracted[side], batch[side], free)
        x = x.transpose([a for group in groups for a in group]).reshape(
            [math.prod(x.shape[a] for a in group) for group in groups]
        )
        return _map(lambda v: v.astype(dtype), x)

    x, y = stacked(x, 0), stacked(y, 1)
    out = np.full((*x.shape[1:], y.shape[2]), graph.const(0, dtype), object)
    for left, right in zip(x, y, strict=True):
        out = _map(lambda s, a, b: add(s, multiply(a, b)), out, left[:, :, None], right[:, None])
    return out


def _exchanges(n: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, as pairs of places to put in order."""
    for p in (1 << e for e in range(max(n - 1, 0).bit_length())):
        for k in (p >> e for e in range(p.bit_length())):
            for j in range(k % p, n - k, 2 * k):
                for i in range(j, min(j + k, n - k)):
                    if i // (2 * p) == (i + k) // (2 * p):
                        yield i, i + k


def _sort(graph: Graph, eqn: Any, *xs: np.ndarray) -> list[np.ndarray]:
    axis, num_keys = eqn.params["dimension"], eqn.params["num_keys"]
    table = np.stack([np.moveaxis(x, axis, -1) for x in xs], -1)
    for at in np.ndindex(table.shape[:-2]):
        rows = [[*row, graph.const(i)] for i, row in enumerate(table[at])]
        for i, j in _exchanges(len(rows)):
            pairs = list(zip(rows[i], rows[j], strict=True))
            # Ties keep their order, which matters only if there is more than the key to move.
            swap = less(rows[j][-1], rows[i][-1]) if len(xs) > 1 else graph.const(False, BOOL)
            for a, b in reversed(pairs[:num_keys]):
                tie = equal(a, b) | (is_nan(a) & is_nan(b))
                swap = less(b, a) | (is_nan(a) & ~is_nan(b)) | (tie & swap)
            rows[i] = [swap.select(b, a) for a, b in pairs]
            rows[j] = [swap.select(a, b) for a, b in pairs]
        table[at] = array((v for row in rows for v in row[:-1]), table.shape[-2:])
    return [np.moveaxis(table[..., i], -1, axis) for i in range(len(xs))]


def _call(graph: Graph, eqn: Any, *xs: np.ndarray) -> list[np.ndarray]:
    return scalarize(graph, eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], xs)


def _cond(graph: Graph, eqn: Any, which: np.ndarray, *xs: np.ndarray) -> list[np.ndarray]:
    # Derivatives were taken beforehand, so a NaN in the branch not taken is selected away.
    branches = eqn.params["branches"]
    if which.item().op == "const":
        return scalarize(graph, branches[int(which.item().key)], xs)
    results = [scalarize(graph, branch, xs) for branch in branches]
    choose = _elementwise.RULES["select_n"]
    return [_map(choose, which, *cases) for cases in zip(*results, strict=True)]


def _platform_index(graph: Graph, eqn: Any) -> Node:
    for i, names in enumerate(eqn.params["platforms"]):
        if names is None or "cuda" in names:
            return graph.const(i)
    raise lacking("a branch for CUDA in `platform_dependent`", eqn)


def _bitcast(graph: Graph, eqn: Any, x: np.ndarray) -> np.ndarray:
    aval = eqn.outvars[0].aval
    if aval.shape != x.shape:
        raise lacking("a bitcast between sizes", eqn)
    return _map(lambda node: graph.apply("bitcast", node, dtype=aval.dtype), x)


def _empty(graph: Graph, eqn: Any) -> np.ndarray:
    aval = eqn.outvars[0].aval
    return np.full(aval.shape, graph.const(0, aval.dtype), object)


def _scan(graph: Graph, eqn: Any, *args: np.ndarray) -> list[Any]:
    num_consts, num_carry = compat.scan_counts(eqn)
    length, split = eqn.params["length"], num_consts + num_carry
    if length > _MAX_TRIPS:
        raise too_large(f"a loop of {length:,} steps unrolled")
    carry = list(args[num_consts:split])
    ys = [np.empty(var.aval.shape, object) for var in eqn.outvars[num_carry:]]
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        inputs = [*args[:num_consts], *carry, *(x[i, ...] for x in args[split:])]
        out = scalarize(graph, eqn.params["jaxpr"], inputs)
        carry = out[:num_carry]
        for y, value in zip(ys, out[num_carry:], strict=True):
            y[i, ...] = value
    return carry + ys


def _while(graph: Graph, eqn: Any, *args: np.ndarray) -> list[np.ndarray]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    carry = list(args[second:])
    for _ in range(_MAX_TRIPS):
        go = scalarize(graph, eqn.params["cond_jaxpr"], [*args[:first], *carry])[0]
        if all(node.equals(False) for node in go.flat):
            return carry
        if not all(node.equals(True) for node in go.flat):
            raise lacking("`while` with a bound that is not fixed", eqn)
        carry = scalarize(graph, eqn.params["body_jaxpr"], [*args[first:second], *carry])
    raise too_large(f"a loop of more than {_MAX_TRIPS:,} steps unrolled")


def _reshape(x: np.ndarray, *, dimensions: Any, **_: Any) -> np.ndarray:
    return x if dimensions is None else x.transpose(dimensions)


# Results are given the shape of the equation's output afterwards, so rules need only the order.
_SAME = ("squeeze", "copy", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint")
_SAME += ("stage",)
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _each(fun) for name, fun in _elementwise.RULES.items()},
    **dict.fromkeys(_SAME, _move(lambda x, **_: x)),
    **dict.fromkeys(_CALLS, _call),
    "device_put": _move(lambda *xs, **_: xs),
    "optimization_barrier": _move(lambda *xs: xs),
    "reshape": _move(_reshape),
    "broadcast_in_dim": _move(_broadcast),
    "slice": _move(_slice),
    "transpose": _move(lambda x, *, permutation: x.transpose(permutation)),
    "rev": _move(lambda x, *, dimensions: np.flip(x, dimensions)),
    "tile": _move(lambda x, *, reps: np.tile(x, reps)),
    "concatenate": _move(lambda *xs, dimension: np.concatenate(xs, dimension)),
    "stack": _move(lambda *xs, axis: np.stack(xs, axis)),
    "unstack": _move(lambda x, *, axis: list(np.moveaxis(x, axis, 0))),
    "split": _move(lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis)),
    "iota": _iota,
    "bitcast_convert_type": _bitcast,
    "empty": _empty,
    "empty2": _empty,
    "platform_index": _platform_index,
    "pad": _indexing.pad,
    "dynamic_slice": _indexing.dynamic_slice,
    "dynamic_update_slice": _indexing.dynamic_update_slice,
    "gather": _indexing.gather,
    "scatter-add": _indexing.scatter(add),
    "scatter-sub": _indexing.scatter(lambda old, new: old - new),
    "scatter-mul": _indexing.scatter(multiply),
    "scatter-max": _indexing.scatter(maximum),
    "scatter-min": _indexing.scatter(minimum),
    "scatter": _indexing.set_at,
    "reduce_sum": _reduce(add, 0),
    "reduce_prod": _reduce(multiply, 1),
    "reduce_max": _reduce(maximum, 0),
    "reduce_min": _reduce(minimum, 0),
    "reduce_and": _reduce(lambda a, b: a & b, -1),
    "reduce_or": _reduce(lambda a, b: a | b, 0),
    "reduce_xor": _reduce(lambda a, b: a.apply("xor", b), 0),
    "argmax": _arg_best(lambda a, b: less(b, a)),
    "argmin": _arg_best(less),
    "cumsum": _cumulative(add),
    "cumprod": _cumulative(multiply),
    "cummax": _cumulative(maximum),
    "cummin": _cumulative(minimum),
    "dot_general": _dot,
    "sort": _sort,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
