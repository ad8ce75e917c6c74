"""Trace the loss, decide which leaves are tables, and differentiate with respect to probes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import Traced, is_custom, source_line, trace, warn
from functad.sparse._lazy import pruned
from functad.sparse._rewrite import Probes, Rewrite, Rule, Sites
from functad.sparse._rows import Repeats, merge
from functad.sparse._table import index_dtype, replicated
from functad.sparse._view import View, is_view
from functad.transforms import Partition
from functad.tree import Selector, describe, select

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def sparse_value_and_grad(
    loss: Callable[[list[Any]], tuple[Any, Any]],
    part: Partition,
    sparse: bool | Selector,
    rules: dict[str, Rule],
    merged: bool = True,
) -> tuple[tuple[Any, Any], list[Any]]:
    """As `jax.value_and_grad(loss, has_aux=True)(part.primals)`, with `Rows` for the tables."""
    primals, tables = part.primals, _candidates(part, sparse)
    traced = _trace(loss, primals)

    def run(rewrite: Rewrite, dense: dict[int, Any], probes: Probes) -> tuple[Any, Any]:
        args = [dense.get(n, x) for n, x in enumerate(primals)]
        args = [View.of(x, n) if n in rewrite.counts else x for n, x in enumerate(args)]
        outs, ids = rewrite.run(traced.jaxpr, [*traced.closure, *args], probes)
        # The loss is a scalar, so a view can only be a table that is handed back in `aux`.
        return outs[0], ([x.dense() if is_view(x) else x for x in outs], ids)

    def survey() -> tuple[Rewrite, Sites]:
        rewrite = Rewrite(rules, {n: len(primals[n]) for n in tables})
        return rewrite, jax.eval_shape(lambda: run(rewrite, {}, None)[1][1])

    found, sites = survey()
    while found.whole:
        for n, eqn in found.whole.items():
            _report(part.names()[n], eqn, selected=sparse is not True, indexed=n in found.indexed)
        tables = [n for n in tables if n not in found.whole]
        found, sites = survey()

    def probed(dense: dict[int, Any], probes: Sites, spare: Any) -> tuple[Any, Any]:
        return run(Rewrite(rules, found.counts, spare), dense, probes)

    def differentiate() -> Any:
        dense = {n: x for n, x in enumerate(primals) if n not in tables}
        probes = {key: _zero_rows(primals[key[-1]], ids.shape) for key, ids in sites.items()}
        backward = jax.grad(probed, argnums=(0, 1, 2), has_aux=True)
        (grads, rows, _), (outs, ids) = backward(dense, probes, 0.0)
        for n in tables:
            mine = [(ids[key], rows[key]) for key in sites if key[-1] == n]
            grads[n] = _collect(primals[n], mine, merged)
        return outs, [grads[n] for n in range(len(primals))]

    outs, grads = pruned(differentiate)
    return traced.out.unflatten(outs), grads


def _trace(loss: Callable[..., Any], primals: list[Any]) -> Traced:
    try:
        return trace(loss, primals)
    except _NEEDS_VALUES:
        pass

    def eager(primals: list[Any]) -> Any:
        """Outside `jit`, the loss may branch on values computed from its other arguments."""
        with jax.ensure_compile_time_eval():
            return loss(primals)

    try:
        return trace(eager, primals)
    except _NEEDS_VALUES as error:
        error.add_note(
            "With sparse=, the loss is traced to find its lookups, so Python cannot branch on "
            "values that depend on the parameters. Use jnp.where or lax.cond."
        )
        raise


def _candidates(part: Partition, sparse: bool | Selector) -> list[int]:
    """The numbers of the primals that may be tables."""
    if sparse is True:
        return [n for n, x in enumerate(part.primals) if jnp.ndim(x)]
    picked = select(sparse, part.leaves, part.treedef, "The sparse selector")  # type: ignore
    tables = [n for n, on in enumerate(part.pick(picked)) if on and jnp.ndim(part.primals[n])]
    if not tables:
        places = zip(part.treedef.paths, part.leaves, picked, strict=True)
        found = ", ".join(f"{part.show(path)} ({describe(x)})" for path, x, on in places if on)
        raise ValueError(
            f"The sparse selector picks no float array that is differentiated: it picks "
            f"{found or 'nothing'}. Pick a table with at least one axis that wrt and frozen leave "
            "in, as in sparse=lambda p: p.table."
        )
    return tables


def _report(name: str, eqn: core.JaxprEqn, selected: bool, indexed: bool) -> None:
    use = (
        f"{name} is used whole by `{eqn.primitive.name}` at {source_line(eqn) or 'an unknown line'}"
    )
    fix = (
        "Index the table before any other operation. To regularise only the touched rows, "
        "penalise what you looked up, as in jnp.sum(table[ids] ** 2), or use the optimiser's "
        "weight decay. For a use that needs no gradient, write jax.lax.stop_gradient(table)."
    )
    if is_custom(eqn):
        fix = (
            "Lookups cannot be followed into a custom_vjp, the closure of a custom_jvp, or an "
            "fd.loop under vmap. Look the rows up outside it, and pass those in."
        )
    if selected:
        raise ValueError(f"{use}, so its gradient cannot be Rows. {fix}")
    if indexed:
        warn(f"{use} as well as looked up, so its gradient is a dense array. {fix}")


def _zero_rows(table: Any, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros((*shape, *table.shape[1:]), jax.typeof(table).dtype)


def _collect(table: Any, lookups: list[tuple[Any, Any]], merged: bool) -> Any:
    lookups = lookups or [(jnp.zeros(0, index_dtype(len(table))), _zero_rows(table, (0,)))]
    ids = jnp.concatenate([replicated(i).ravel() for i, _ in lookups])
    rows = jnp.concatenate([replicated(x).reshape(i.size, *table.shape[1:]) for i, x in lookups])
    return merge(ids, rows, table.shape) if merged else Repeats._of(ids, rows, table.shape)
