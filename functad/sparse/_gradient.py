"""The gradient under `sparse=`: find the tables, then differentiate with respect to their probes.

The loss is traced once. That jaxpr is run abstractly to find which leaves it only looks up, and the
shape of each lookup. It is then run again, with a probe at each lookup (`_rewrite.py`), under
`jax.grad`. A table's gradient is its lookups' corners together with their probes' gradients.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import (
    Traced,
    fill,
    is_custom,
    only,
    rebind,
    source_line,
    trace,
    wait_for,
    warn,
    wide,
    without_dead_code,
)
from functad.sparse._broadcasts import pruned
from functad.sparse._derived import looked_up
from functad.sparse._merge import Term, is_plain_rows
from functad.sparse._native import prefetching
from functad.sparse._repeats import Repeats
from functad.sparse._rewrite import Probes, Rewrite, Rule, Sites
from functad.sparse._rows import Rows
from functad.sparse._sharding import replicated
from functad.sparse._sizes import index_dtype
from functad.sparse._table import Block, Places
from functad.sparse._view import View, is_view
from functad.transforms import Partition
from functad.tree import PyTree, Selector, describe, select

Loss = Callable[[list[jax.Array]], tuple[jax.Array, PyTree]]

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass
class _Program:
    """The traced loss, and the numbers of the differentiated leaves that count as tables."""

    traced: Traced
    primals: list[jax.Array]
    rules: dict[str, Rule]
    tables: list[int]

    def rewrite(self, spare: jax.Array | None = None) -> Rewrite:
        return Rewrite(self.rules, {n: self.primals[n].shape[0] for n in self.tables}, spare)

    def run(
        self, rewrite: Rewrite, jaxpr: core.Jaxpr, primals: list[jax.Array], probes: Probes
    ) -> tuple[list[jax.Array], Sites]:
        args = [View.of(x, n) if n in self.tables else x for n, x in enumerate(primals)]
        outs, corners = rewrite.run(jaxpr, [*self.traced.closure, *args], probes)
        # The loss is a scalar, so a view can only be a table that is handed back in `aux`.
        return [x.dense() if is_view(x) else x for x in outs], corners

    def survey(self, jaxpr: core.Jaxpr) -> tuple[dict[int, core.JaxprEqn], Sites]:
        """The tables that a jaxpr of the loss uses whole, and the type of each lookup's corners."""
        rewrite = self.rewrite()
        sites = jax.eval_shape(lambda: self.run(rewrite, jaxpr, self.primals, None)[1])
        return rewrite.whole, sites


def sparse_value_and_grad(
    loss: Loss,
    part: Partition,
    sparse: bool | Selector,
    rules: dict[str, Rule],
    merged: bool = True,
) -> tuple[tuple[jax.Array, PyTree], list[jax.Array | Rows]]:
    """As `jax.value_and_grad(loss, has_aux=True)(part.primals)`, with `Rows` for the tables."""
    tables = _candidates(part, sparse)
    program = _Program(_trace(loss, part.primals), part.primals, rules, tables)
    sites = _settle_tables(program, part, selected=sparse is not True)
    # A gradient that the user gets may be differentiated by rows again, which looks for gathers.
    outs, grads = pruned(lambda: _differentiate(program, sites), rebind if merged else prefetching)
    if merged:
        grads = [g._merged()._after(g.ready) if isinstance(g, Repeats) else g for g in grads]
    return program.traced.out.unflatten(outs), grads


def _differentiate(program: _Program, sites: Sites) -> tuple[list, list[jax.Array | Repeats]]:
    primals = program.primals
    jaxpr = program.traced.jaxpr.jaxpr

    def probed_loss(
        dense: list[jax.Array | None], probes: Sites, spare: jax.Array
    ) -> tuple[jax.Array, tuple[list[jax.Array], Sites]]:
        outs, corners = program.run(program.rewrite(spare), jaxpr, fill(dense, primals), probes)
        return outs[0], (outs, corners)

    dense = only(primals, [n not in program.tables for n in range(len(primals))])
    probes = {key: _probe(primals[key[-1]], Places(x, key[-2])) for key, x in sites.items()}
    gradient = jax.grad(probed_loss, argnums=(0, 1, 2), has_aux=True)
    (grads, slopes, _), (outs, corners) = gradient(dense, probes, 0.0)

    # The loss and its metrics read the tables, so whoever writes to the tables must wait for them.
    # An input that is only handed back stays the same array, which `train_step` need not copy.
    given = set(jaxpr.invars)
    computed = [isinstance(var, core.Var) and var not in given for var in jaxpr.outvars]
    ready, awaited = wait_for(only(outs, computed))
    for n in program.tables:
        terms = [Term(Places(corners[key], key[-2]), slopes[key]) for key in sites if key[-1] == n]
        table = jax.typeof(primals[n])
        grads[n] = Repeats(_joined(primals[n], terms), ready, table.shape, table.dtype)
    return fill(awaited, outs), grads


def _probe(table: jax.Array, places: Places) -> jax.Array:
    # Inside `shard_map`, it must vary between devices as the table does. JAX would otherwise sum
    # its gradient over the devices, though each looked up other rows.
    return jnp.zeros_like(table, wide(jax.typeof(table).dtype), places.shape)


def _joined(table: jax.Array, terms: Sequence[Term]) -> list[Term]:
    """The terms as flat lists, one for each kind of block. There is always at least one.

    A few lists of whole rows stay apart for a kernel, which reads them where they are.
    """
    if not terms:
        nowhere = Places.whole_rows(jnp.zeros(0, index_dtype(table.shape[0])), table.shape)
        return [Term(nowhere, _probe(table, nowhere))]
    by_block: dict[Block, list[Term]] = {}
    for term in terms:
        by_block.setdefault(term.places.block, []).append(term)
    joined = []
    for block, alike in by_block.items():
        corners = [replicated(p.corners).reshape(p.count, len(block.axes)) for p, _ in alike]
        values = [replicated(x).reshape(p.count, *block.shape) for p, x in alike]
        apart = [Term(Places(at, block), x) for at, x in zip(corners, values, strict=True)]
        if len(by_block) == 1 and is_plain_rows(apart, jnp.shape(table)):
            return apart
        joined.append(Term(Places(jnp.concatenate(corners), block), jnp.concatenate(values)))
    return joined


def _trace(loss: Loss, primals: list[jax.Array]) -> Traced:
    try:
        return trace(loss, primals)
    except _NEEDS_VALUES:
        pass

    def eager(primals: list[jax.Array]) -> tuple[jax.Array, PyTree]:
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


def _settle_tables(program: _Program, part: Partition, selected: bool) -> Sites:
    """Drop from the program's tables those that must be dense, and return the others' lookups."""
    jaxpr = program.traced.jaxpr.jaxpr
    first = len(program.traced.closure)
    indexed = looked_up(program.traced.jaxpr, {first + n: n for n in program.tables})
    whole, sites = program.survey(jaxpr)
    meant = [n for n in whole if selected or n in indexed]
    if meant:
        # A metric may read all of a table, since no gradient passes through `aux`.
        loss_alone = without_dead_code(jaxpr, [n == 0 for n in range(len(jaxpr.outvars))]).jaxpr
        by_loss, _ = program.survey(loss_alone)
        whole = {
            n: by_loss.get(n, eqn) for n, eqn in whole.items() if n in by_loss or n not in meant
        }
    for n in program.tables:
        if n in whole and selected:
            use, fix = _whole_use(part.names()[n], whole[n])
            raise ValueError(f"{use}, so its gradient cannot be Rows. {fix}")
        if n in whole and n in indexed:
            use, fix = _whole_use(part.names()[n], whole[n])
            warn(f"{use} as well as looked up, so its gradient is a dense array. {fix}")
        elif sliced := indexed.get(n):
            warn(
                f"Most of {part.names()[n]} is sliced at {source_line(sliced)} before it is looked "
                "up, so every row of the slice is touched, at the cost of a dense gradient. Shift "
                "the indices instead, as in table[ids + 1] for table[1:][ids]."
            )
    if whole:
        program.tables = [n for n in program.tables if n not in whole]
        _, sites = program.survey(jaxpr)
    return sites


def _whole_use(name: str, eqn: core.JaxprEqn) -> tuple[str, str]:
    """Where a table is used whole, and what to do about it."""
    line = source_line(eqn) or "an unknown line"
    use = f"{name} is used whole by `{eqn.primitive.name}` at {line}"
    if is_custom(eqn) or eqn.primitive.name == "shard_map":
        return use, (
            "Lookups cannot be followed into a custom_vjp, the closure of a custom_jvp or a "
            "shard_map. Look the rows up outside it, and pass those in."
        )
    if eqn.primitive.name == "pvary":
        return use, (
            "Inside shard_map, JAX sums the gradient of a replicated table over the devices. Take "
            "the gradient of jax.lax.pcast(table, axis_name, to='varying') instead, and sum with "
            "jax.lax.all_gather(rows, axis_name, tiled=True, to='invarying')."
        )
    return use, (
        "Index the table before any other operation. To regularise only the touched rows, "
        "penalise what you looked up, as in jnp.sum(table[ids] ** 2), or use the optimiser's "
        "weight decay. For a use that needs no gradient, write jax.lax.stop_gradient(table)."
    )
