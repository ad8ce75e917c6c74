"""Turn the elementwise end of an optimiser's program into one fused write for each table.

`_rowwise.py` notes how each elementwise result was made. Followed back from the new rows, those
notes end at the gradient, at the table and its state, and at whatever else JAX has computed: a
learning rate, a global norm, a mean along each row. What lies between is a function of scalars.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from functad.sparse import Rows, Write, fused_write


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """The entry of the table's gradient."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """The entry of the table, or of an array of its state."""

    array: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """An entry of an array that broadcasts to the touched rows."""

    array: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Applied:
    """An elementwise function of other formulas."""

    fun: Callable[[Sequence[jax.Array]], jax.Array]
    operands: Sequence["Formula"]


Formula = Gradient | Stored | Computed | Applied


def write_formulas(
    gradient: Rows, slots: int, replaced: dict[Stored, Formula], by_slot: Sequence[Formula]
) -> Write:
    """The arrays of `replaced` with new touched rows, and then the rows of each of `by_slot`."""
    results = [*replaced.values(), *by_slot]
    steps = _in_order(results)
    tables = [*replaced, *(x for x in steps if isinstance(x, Stored) and x not in replaced)]
    others = [x for x in steps if isinstance(x, Computed)]

    def formula(entry: jax.Array, stored: list[jax.Array], rest: list[jax.Array]) -> list:
        known: dict[Formula, jax.Array] = dict(zip([*tables, *others], stored + rest, strict=True))
        for step in steps:
            if isinstance(step, Gradient):
                known[step] = entry
            elif isinstance(step, Applied):
                known[step] = step.fun([known[x] for x in step.operands])
        return [known[x] for x in results]

    arrays = [[x.array for x in leaves] for leaves in (tables, others)]
    return fused_write(formula, gradient, slots, *arrays, written=len(replaced))


def _in_order(results: Sequence[Formula]) -> list[Formula]:
    """All that the results are made of, each once, operands first."""
    found: dict[Formula, None] = {}

    def visit(formula: Formula) -> None:
        if formula not in found:
            for operand in formula.operands if isinstance(formula, Applied) else ():
                visit(operand)
            found[formula] = None

    for result in results:
        visit(result)
    return list(found)
