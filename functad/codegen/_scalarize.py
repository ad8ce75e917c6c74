"""Turn a jaxpr into a graph of scalars.

An array is a NumPy array of nodes, so moving data about happens here and not in the kernel, and a
window entry that nothing uses is never loaded. Large arrays take the forms of `_values.py`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from functad.codegen import _control, _elementwise, _indexing, _linalg, _products, _random, _windows
from functad.codegen._elementwise import add, equal, is_nan, less, maximum, minimum, multiply
from functad.codegen._graph import BOOL, Graph, Node, Unsupported, array, is_float, lacking, total
from functad.codegen._values import Terms, Value, View, check_size, dense, moved, plus
from functad.core import compat, evaluate, expansion, has_expansion, located

_DTYPES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def can_hold(aval: Any) -> bool:
    return str(getattr(aval, "dtype", None)) in _DTYPES


def check_type(aval: Any) -> None:
    if not can_hold(aval):
        raise Unsupported(f"compiled kernels cannot hold a value of type {aval.str_short()}")


def has_rule(eqn: Any) -> bool:
    if has_expansion(eqn):
        return True
    name = eqn.primitive.name
    return name in _RULES or name in _MOVES or name in _ANY_FORM


def inputs(graph: Graph, op: str, keys: Sequence[Any], aval: Any) -> np.ndarray:
    """An array of input nodes with these keys, which the kernel's driver will be asked to read."""
    check_type(aval)
    return array((graph.node(op, aval.dtype, key) for key in keys), aval.shape)


def scalarize(graph: Graph, jaxpr: Any, args: Sequence[Value], caller: Any = None) -> list[Value]:
    """The results of `jaxpr`. Each is an array of nodes, or becomes one by `dense`."""

    def lift(x: Any, aval: Any) -> Value:
        if isinstance(x, View | Terms) or (isinstance(x, np.ndarray) and x.dtype == object):
            return x
        if isinstance(x, jax.core.Tracer):
            raise Unsupported("a custom derivative in the function closes over a traced value")
        check_type(aval)
        check_size(aval.shape)
        return array((graph.const(v, aval.dtype) for v in np.asarray(x).flat), aval.shape)

    def rule(eqn: Any, operands: list[Any]) -> list[Value]:
        eqn = eqn if caller is None else located(eqn, caller)
        if has_expansion(eqn):
            return scalarize(graph, expansion(eqn), operands, eqn)
        if not has_rule(eqn):
            raise lacking(f"the operation `{eqn.primitive.name}`", eqn)
        if _takes_keys(eqn) and not _passes_keys(eqn):
            raise lacking(f"`{eqn.primitive.name}` of random keys", eqn)
        for var in eqn.outvars:
            if not _random.is_key(getattr(var.aval, "dtype", None)):
                check_type(var.aval)
        operands = [lift(x, var.aval) for x, var in zip(operands, eqn.invars, strict=True)]
        out = _apply(graph, eqn, operands)
        outs = zip(out if eqn.primitive.multiple_results else [out], eqn.outvars, strict=True)
        return [_shaped(x, var.aval.shape) for x, var in outs]

    results = evaluate(jaxpr, args, rule)
    return [lift(x, a) for x, a in zip(results, compat.closed(jaxpr).out_avals, strict=True)]


def _takes_keys(eqn: Any) -> bool:
    return any(_random.is_key(getattr(var.aval, "dtype", None)) for var in eqn.invars)


def _passes_keys(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name in _MOVES or name in _CALLS or name in _random.RULES


def _apply(graph: Graph, eqn: Any, operands: list[Value]) -> Any:
    name = eqn.primitive.name
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.params["new_dtype"]:
        return operands[0]
    if name in _MOVES:
        return moved(functools.partial(_MOVES[name], **eqn.params), operands)
    if name in ("add", "add_any") and (kept := plus(*operands)):
        return kept
    if name in _ANY_FORM:
        return _ANY_FORM[name](graph, eqn, *operands)
    for var in eqn.outvars:
        check_size(var.aval.shape)
    return _RULES[name](graph, eqn, *map(dense, operands))


def _shaped(x: Any, shape: tuple[int, ...]) -> Value:
    """Rules give their results' entries in order, and get the shape here."""
    return (x if isinstance(x, View | Terms) else np.asarray(x, object)).reshape(shape)


def _map(fun: Callable[..., Node], *xs: np.ndarray) -> np.ndarray:
    xs = tuple(np.broadcast_arrays(*xs))
    return array(map(fun, *(x.flat for x in xs)), xs[0].shape)


def _each(fun: Callable[..., Node]) -> Callable[..., np.ndarray]:
    return lambda graph, eqn, *xs: _map(functools.partial(fun, **eqn.params), *xs)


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
        return [total(row, combine) for row in rows]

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
    def rule(graph: Graph, eqn: Any, x: np.ndarray) -> np.ndarray:
        axis = eqn.params["axis"]
        flipped = (axis,) if eqn.params["reverse"] else ()
        running = np.frompyfunc(combine, 2, 1).accumulate(np.flip(x, flipped), axis)
        return np.flip(running, flipped)

    return rule


def _exchanges(n: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, as pairs of places to put in order."""
    for p in (1 << e for e in range(max(n - 1, 0).bit_length())):
        for k in (p >> e for e in range(p.bit_length())):
            for j in range(k % p, n - k, 2 * k):
                for i in range(j, min(j + k, n - k)):
                    if i // (2 * p) == (i + k) // (2 * p):
                        yield i, i + k


def _sort(graph: Graph, eqn: Any, *xs: np.ndarray) -> list[np.ndarray]:
    return _sorted(graph, xs, eqn.params["dimension"], eqn.params["num_keys"])


def _top_k(graph: Graph, eqn: Any, x: np.ndarray) -> list[np.ndarray]:
    axis = eqn.params.get("axis", -1)
    places = array((graph.const(at[axis]) for at in np.ndindex(x.shape)), x.shape)
    keys = [x]
    if is_float(eqn.invars[0].aval.dtype):  # Unlike `sort`, it ranks 0.0 above -0.0.
        keys.append(array((v.like(1) / v for v in x.flat), x.shape))
    # Sorted backwards and then reversed, so that the first of equal entries comes first.
    rising = _sorted(graph, [np.flip(y, axis) for y in (*keys, places)], axis, len(keys))
    return [np.flip(rising[i], axis).take(range(eqn.params["k"]), axis) for i in (0, -1)]


def _sorted(graph: Graph, xs: Sequence[np.ndarray], axis: int, num_keys: int) -> list[np.ndarray]:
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


def _call(graph: Graph, eqn: Any, *xs: Value) -> list[Value]:
    return scalarize(graph, eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], xs, eqn)


def _with_body(rule: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
    """Give a rule the function that runs its inner jaxprs."""
    return lambda graph, eqn, *xs: rule(
        graph, eqn, functools.partial(scalarize, graph, caller=eqn), xs
    )


def _platform_index(graph: Graph, eqn: Any) -> Node:
    for i, names in enumerate(eqn.params["platforms"]):
        if names is None or graph.platform in names:
            return graph.const(i)
    raise lacking(f"a branch for {graph.platform} in `platform_dependent`", eqn)


def _bitcast(graph: Graph, eqn: Any, x: np.ndarray) -> np.ndarray:
    aval = eqn.outvars[0].aval
    if aval.shape != x.shape:
        raise lacking("a bitcast between sizes", eqn)
    return _map(lambda node: graph.apply("bitcast", node, dtype=aval.dtype), x)


def _empty(graph: Graph, eqn: Any) -> np.ndarray:
    aval = eqn.outvars[0].aval
    return np.full(aval.shape, graph.const(0, aval.dtype), object)


def _reshape(x: np.ndarray, *, dimensions: Any, **_: Any) -> np.ndarray:
    return x if dimensions is None else x.transpose(dimensions)


_SAME = ("squeeze", "copy", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint")
_SAME += ("stage",)
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")

# These only rearrange entries, so they work on a NumPy array of anything.
_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME, lambda x, **_: x),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _windows.pad,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: [part[0, ...] for part in np.moveaxis(x, axis, 0)[:, None]],
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}

# These take their operands in any of the forms of `_values.py`.
_ANY_FORM: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_CALLS, _call),
    "device_put": lambda graph, eqn, *xs: xs,
    "optimization_barrier": lambda graph, eqn, *xs: xs,
    "functad_gate": lambda graph, eqn, live, x: x,
    "dynamic_slice": _indexing.dynamic_slice,
    "dynamic_update_slice": _indexing.dynamic_update_slice,
    "gather": _indexing.gather,
    "scatter-add": _indexing.scatter_add,
    "dot_general": _products.dot_general,
    "conv_general_dilated": _windows.convolution,
    **{name: _with_body(rule) for name, rule in _random.RULES.items()},
    "custom_linear_solve": _with_body(_linalg.custom_linear_solve),
    "cond": _with_body(_control.cond),
    "scan": _with_body(_control.scan),
    "while": _with_body(_control.while_loop),
}

_RULES: dict[str, Callable[..., Any]] = {
    **{name: _each(fun) for name, fun in _elementwise.RULES.items()},
    **_linalg.RULES,
    "iota": _iota,
    "bitcast_convert_type": _bitcast,
    "empty": _empty,
    "empty2": _empty,
    "platform_index": _platform_index,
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
    "cumlogsumexp": _cumulative(_elementwise.log_add_exp),
    "reduce_window_sum": _windows.reduce_window(add),
    "reduce_window_max": _windows.reduce_window(maximum),
    "reduce_window_min": _windows.reduce_window(minimum),
    "sort": _sort,
    "top_k": _top_k,
}
