"""A map's products with weights that all its slots share: its dense layers.

Each is one product of flat columns (see `_matmul.py`). Looked-up rows are multiplied before
they are looked up, if that is less work.

A message is often `concatenate([seq.take(h, source), features]) @ w`, and there are more bonds than
atoms. The same number is `seq.take(h @ w[:n], source) + features @ w[n:]`, whose large product has
a row for each atom. So a vector remembers which of its parts are rows of a table, and a product is
split by those parts.

Everything is also computed as it was written, for its other uses. XLA drops what has none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from functad.core import abstract, default_platform, equations, evaluate, within
from functad.seq import _scope
from functad.seq._batched import are_batched
from functad.seq._casts import as_index
from functad.seq._collective import Collective, by_slot
from functad.seq._columns import arange, is_symbolic, zero_unless
from functad.seq._custom_rules import has_collective
from functad.seq._matmul import matmul
from functad.seq._repeated import Value, has_repeated
from functad.seq._row_sums import is_plain_float, take

_READS = 1.5  # Slots for each row of a table. With fewer, the split would not pay for itself.
_NARROW = 16  # With narrower rows or results, a product costs less than the lookup.
_FEWEST_WEIGHTS = 64  # A product with a smaller matrix is left as it is.
_ROW = lax.GatherDimensionNumbers((0,), (0,), (0,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """Some entries of a vector. If they are `table[row]`, a row outside the table is NaN."""

    value: jax.Array
    table: jax.Array | None = None
    row: jax.Array | None = None
    is_column: bool = dataclasses.field(default=False, metadata={"static": True})


class Vector(NamedTuple):
    """A vector of which some part is a row of a table."""

    value: jax.Array
    parts: list[Part]


Rule = Callable[[core.JaxprEqn, list[Value]], Sequence[Value]]


def evaluate_with_products(
    jaxpr: core.ClosedJaxpr, inputs: Sequence[Value], columns: Sequence[Value], rule: Rule
) -> list[Value]:
    """As `evaluate`, directly under the `vmap` of a map. `columns` are those of inner lists."""
    if not any(map(_is_layer, equations(jaxpr))):
        return evaluate(jaxpr, inputs, rule)
    return [_value(x) for x in evaluate(jaxpr, inputs, functools.partial(_apply, rule, columns))]


def _value(x: Value | Vector) -> Any:
    return x.value if isinstance(x, Vector) else x


def _apply(
    rule: Rule, columns: Sequence[Value], eqn: core.JaxprEqn, inputs: list[Any]
) -> Sequence[Value | Vector]:
    has_rows = any(isinstance(x, Vector) for x in inputs)
    if eqn.primitive is primitives.jit_p and not has_collective(eqn):
        matters = any(_is_layer(inner) or _looks_up_row(inner) for inner in within(eqn))
        if matters or has_rows:
            return evaluate(eqn.params["jaxpr"], inputs, functools.partial(_apply, rule, columns))
    if _is_layer(eqn) and (has_rows or default_platform() == "cpu"):
        values = [_value(x) for x in inputs]
        batched = [] if has_repeated(values) else are_batched(values)
        if sum(batched) == 1 and jnp.ndim(values[batched.index(False)]) == 2:
            return [_product(eqn, inputs, batched.index(True))]
    results: Any = rule(eqn, [_value(x) for x in inputs])
    if _looks_up_row(eqn) and not has_repeated(inputs) and are_batched(inputs) == [False, True]:
        table, (row,) = inputs
        part = Part(results[0], table, row, any(table is x for x in columns))
        return [Vector(results[0], [part])]
    if has_rows and eqn.primitive is primitives.concatenate_p and not has_repeated(inputs):
        parts = (x.parts if isinstance(x, Vector) else [Part(x)] for x in inputs)
        return [Vector(results[0], [*itertools.chain(*parts)])]
    return results


def _is_layer(eqn: core.JaxprEqn) -> bool:
    """Whether this is a product over one axis, of which an operand is a matrix of some size."""
    if eqn.primitive is not primitives.dot_general_p:
        return False
    left, right, out = avals = [cast(Any, v.aval) for v in (*eqn.invars, *eqn.outvars)]
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return (
        (len(summed), len(batch)) == (1, 0)
        and all(map(is_plain_float, avals))
        and left.dtype == right.dtype == out.dtype
        and isinstance(eqn.params["precision"], tuple | None)
        and any(x.ndim == 2 and x.size >= _FEWEST_WEIGHTS for x in (left, right))
    )


def _looks_up_row(eqn: core.JaxprEqn) -> bool:
    """As `seq.take` and `jnp.take` do."""
    if eqn.primitive is not primitives.gather_p:
        return False
    table, index = (cast(Any, v.aval) for v in eqn.invars)
    return (
        eqn.params["dimension_numbers"] == _ROW
        and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and is_plain_float(table)
        and bool(np.isnan(eqn.params["fill_value"]))
        and (table.ndim, index.ndim) == (2, 1)
        and eqn.params["slice_sizes"][1] == table.shape[1] >= _NARROW
    )


def _product(eqn: core.JaxprEqn, inputs: list[Any], side: int) -> jax.Array:
    """The result of a layer, whose operand on this `side` differs by slot."""
    axes = [axis for (axis,) in eqn.params["dimension_numbers"][0]]
    x = inputs[side]
    if not isinstance(x, Vector):
        x = Vector(jnp.moveaxis(x, axes[side], -1), [])
    weights = jnp.moveaxis(inputs[1 - side], axes[1 - side], 0)
    leaves, treedef = jax.tree.flatten((x, weights))
    dot = functools.partial(matmul, precision=eqn.params["precision"])

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        x, weights = treedef.unflatten(operands[1:])
        if weights.shape[1] < _NARROW or not any(_pays(part, size) for part in x.parts):
            return [dot(x.value, weights)]
        flags = treedef.unflatten(batched[1:])[0].parts
        parts = [
            dataclasses.replace(part, value=by_slot(part.value, flag.value, size))
            for part, flag in zip(x.parts, flags, strict=True)
        ]
        return [_by_parts(dot, parts, weights)]

    out = abstract(weights, (*x.value.shape[:-1], weights.shape[1]))
    op = Collective(run, _scope.depth(), [False] * (1 + len(leaves)), [False], [out])
    [result] = op(np.int32(0), *leaves)
    return jnp.moveaxis(result, -1, 0) if side else result


def _by_parts(dot: Callable, parts: list[Part], weights: jax.Array) -> jax.Array:
    """The product in all slots, as a sum with a term for each table, and one for the rest."""
    ends = list(itertools.accumulate(part.value.shape[1] for part in parts))
    terms, rest = [], []
    for part, share in zip(parts, jnp.split(weights, ends[:-1]), strict=True):
        if _pays(part, len(part.value)):
            table, rows = _rows_read(part)
            terms.append(take(dot(table, share), rows))
        elif len(share):
            rest.append((part.value, share))
    if rest:
        values, shares = zip(*rest, strict=True)
        terms.append(dot(jnp.concatenate(values, 1), jnp.concatenate(shares)))
    return functools.reduce(jnp.add, terms)


def _pays(part: Part, slots: int) -> bool:
    return part.table is not None and not is_symbolic(slots) and slots >= _READS * len(part.table)


def _rows_read(part: Part) -> tuple[jax.Array, jax.Array]:
    """The table to multiply, and each slot's row of it.

    A row that no slot reads is zero, or its NaN would reach the gradient of the weights. A further
    row at the end is the NaN that an index outside the table reads, which must reach it.
    """
    assert part.table is not None and part.row is not None
    count = len(part.table)
    rows = as_index(part.row)
    rows = jnp.where((rows >= 0) & (rows < count), rows, count)
    read = jnp.zeros(count + 1, bool).at[rows].set(True)
    if part.is_column:
        table = jnp.pad(part.table, ((0, 1), (0, 0)), constant_values=np.nan)
    else:  # It may have a row-sparse gradient, which must see a lookup of the same rows.
        table = part.table.at[jnp.where(read, arange(count + 1), count)].get(mode="fill")
    return zero_unless(read, table), rows
