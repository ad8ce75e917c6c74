"""Ask the innermost `vmap` which values it has batched.

JAX tells that only to a batching rule. So the question is a primitive with no results, whose rule
passes the answer on and leaves no equation behind.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.interpreters import batching
from jax.typing import ArrayLike

Report = Callable[[list[bool]], None]


def are_batched(values: Sequence[ArrayLike]) -> list[bool]:
    """For code that runs directly under the `vmap`, and not in the body of a `scan` or `cond`."""
    answers: list[list[bool]] = []
    report_batched(values, answers.append)
    (answer,) = answers
    return answer


def report_batched(values: Sequence[ArrayLike], report: Report) -> None:
    """Call `report` when the `vmap` gets here. In the body of a loop that may be several times."""
    _ask_p.bind(*values, report=report)


def _batch(
    axis: object, values: Sequence[jax.Array], dims: Sequence[int | None], *, report: Report
) -> tuple[list[jax.Array], list[int]]:
    report([dim is not None for dim in dims])
    return [], []


_ask_p = core.Primitive("functad_are_batched")
_ask_p.multiple_results = True
_ask_p.def_abstract_eval(lambda *values, report: [])
batching.fancy_primitive_batchers[_ask_p] = _batch
