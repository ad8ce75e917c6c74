"""Find the leaves that a loss looks up, even if it first computes another array from them.

`sparse=True` leaves a leaf dense if the loss uses it whole. That is right for a layer's weights,
but `(table * 8)[ids]` deserves a warning. This pass tells the two apart. It only decides on
warnings, so a mistake here cannot change a gradient.

It follows each leaf through the jaxpr, and notes what each axis of a derived array is. A lookup
counts if it indexes one of the leaf's own axes, and no axis of other data comes before that. So
`(table @ w)[ids]` looks up `table`, but `(x @ w + b)[rows, labels]` looks up neither `w` nor `b`.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend import core

from functad.core import ELEMENTWISE, compat, evaluate, located, loop_p
from functad.sparse._sizes import surely_at_least
from functad.tree import is_inexact


class Axis(enum.IntEnum):
    OWN = 0  # An axis of the leaf.
    OTHER = 1  # An axis of other data, such as a batch.
    REPEAT = 2  # The values are the same all along it.


class Form(NamedTuple):
    """How an array is derived from one leaf."""

    axes: tuple[Axis, ...]
    sliced: core.JaxprEqn | None = None  # A slice on the way that keeps most of the leaf's rows.


Forms = dict[int, Form]
"""What the pass knows of an array: its form for each leaf that it is derived from, by number."""

Body = core.ClosedJaxpr | core.Jaxpr

_RESIZING = frozenset({"all_gather", "concatenate", "pad", "slice", "split", "tile"})
_REDUCING = frozenset({"reduce_max", "reduce_min", "reduce_prod", "reduce_sum"})


def looked_up(jaxpr: core.ClosedJaxpr, leaves: dict[int, int]) -> dict[int, core.JaxprEqn | None]:
    """The leaves that are indexed by an array, each with any slice of most of it that came first.

    `leaves` gives the number of the leaf at each position among the jaxpr's inputs.
    """
    args = [
        {leaves[at]: Form((Axis.OWN,) * _rank(var))} if at in leaves else {}
        for at, var in enumerate(jaxpr.jaxpr.invars)
    ]
    search = _Search()
    search.run(jaxpr, args)
    return search.found


@dataclasses.dataclass
class _Search:
    found: dict[int, core.JaxprEqn | None] = dataclasses.field(default_factory=dict)

    def run(
        self,
        jaxpr: Body,
        args: Sequence[Forms],
        caller: core.JaxprEqn | None = None,
    ) -> list[Forms]:
        def rule(eqn: core.JaxprEqn, inputs: list[object]) -> list[Forms]:
            forms = list(map(_as_forms, inputs))
            if not any(forms):
                return [{}] * len(eqn.outvars)
            outs = self.rule(located(eqn, caller or eqn), forms)
            return [
                x if is_inexact(var.aval) else {} for x, var in zip(outs, eqn.outvars, strict=True)
            ]

        body = compat.closed(jaxpr).jaxpr
        return list(map(_as_forms, evaluate(jaxpr, list(map(_fitted, args, body.invars)), rule)))

    def rule(self, eqn: core.JaxprEqn, inputs: list[Forms]) -> list[Forms]:
        name = eqn.primitive.name
        if name == "stop_gradient":
            return [{}]
        if name in ("gather", "dynamic_slice"):
            return [self.index(eqn, inputs[0])]
        if name in _AXES:
            return [_merged([_mapped(eqn, n, forms) for n, forms in enumerate(inputs)])]
        if bodies := _bodies(eqn, inputs):
            results = [self.run(body, args, eqn) for body, args in bodies]
            results = [outs for outs in results if len(outs) == len(eqn.outvars)]
            return [
                _merged([_fitted(outs[n], var) for outs in results])
                for n, var in enumerate(eqn.outvars)
            ]
        return [_same_axes(eqn, inputs, var) for var in eqn.outvars]

    def index(self, eqn: core.JaxprEqn, forms: Forms) -> Forms:
        shape = _shape(eqn.invars[0])
        if eqn.primitive.name == "gather":
            dims = eqn.params["dimension_numbers"]
            indexed = [*dims.start_index_map, *dims.operand_batching_dims]
        else:
            indexed = [n for n, x in enumerate(eqn.invars[1:]) if not isinstance(x, core.Literal)]
        indexed = [n for n in indexed if eqn.params["slice_sizes"][n] != shape[n] or shape[n] == 1]
        for number, form in forms.items():
            is_own = any(form.axes[n] is Axis.OWN for n in indexed)
            if is_own and Axis.OTHER not in form.axes[: max(indexed) + 1]:
                self.found[number] = self.found.get(number) or form.sliced
        return {}


def _as_forms(x: object) -> Forms:
    return x if isinstance(x, dict) else {}  # Constants and literals are derived from no leaf.


def _shape(atom: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _rank(atom: core.Var | core.Literal) -> int:
    return len(_shape(atom))


def _merged(each: Sequence[Forms]) -> Forms:
    """The forms of an array that is made of several, less those with no axis of their leaf left."""
    merged: Forms = {}
    for forms in each:
        for number, form in forms.items():
            old = merged.get(number, form)
            merged[number] = Form(tuple(map(min, form.axes, old.axes)), form.sliced or old.sliced)
    return {number: form for number, form in merged.items() if Axis.OWN in form.axes}


def _fitted(forms: Forms, var: core.Var | core.Literal) -> Forms:
    """The forms for a variable with more or fewer leading axes, as in and out of a loop's body."""

    def fit(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        extra = len(axes) - _rank(var)
        return axes[extra:] if extra >= 0 else (Axis.OTHER,) * -extra + axes

    return {number: form._replace(axes=fit(form.axes)) for number, form in forms.items()}


def _bodies(eqn: core.JaxprEqn, inputs: list[Forms]) -> list[tuple[Body, list[Forms]]]:
    """The jaxprs that an equation runs on its operands, each with its arguments."""
    name = eqn.primitive.name
    if name == "while":
        return [(eqn.params["body_jaxpr"], inputs[eqn.params["cond_nconsts"] :])]
    if name == "cond":
        return [(branch, inputs[1:]) for branch in eqn.params["branches"]]
    if eqn.primitive is loop_p:  # Its body takes the step's number after the consts.
        count = eqn.params["num_consts"]
        return [(eqn.params["body"], [*inputs[:count], {}, *inputs[count:]])]
    if name.startswith("scatter"):  # Its jaxpr only says how two entries are combined.
        return []
    bodies = [x for x in eqn.params.values() if isinstance(x, Body)]
    return [(x, inputs) for x in bodies if len(compat.closed(x).jaxpr.invars) == len(inputs)]


def _same_axes(eqn: core.JaxprEqn, inputs: list[Forms], out: core.Var) -> Forms:
    """The forms of a result that has the axes of the operands, if it seems to have them."""
    name = eqn.primitive.name
    pairs = list(zip(eqn.invars, inputs, strict=True))
    if name in ELEMENTWISE or name in _RESIZING:
        pairs = [(atom, forms) for atom, forms in pairs if _rank(atom) == _rank(out)]
    else:
        pairs = [(atom, forms) for atom, forms in pairs if _shape(atom) == _shape(out)]

    if name == "select_n":  # As `cond` chooses between repeats of a table under `vmap`.
        return _merged([forms for _, forms in pairs])

    def among_others(number: int, form: Form) -> Form:
        """A repeat stops being one where it meets other data."""
        others = [_shape(atom) for atom, forms in pairs if number not in forms]
        axes = [
            Axis.OTHER if axis is Axis.REPEAT and any(shape[n] != 1 for shape in others) else axis
            for n, axis in enumerate(form.axes)
        ]
        return Form(tuple(axes), eqn if _keeps_most_rows(eqn) else form.sliced)

    forms = _merged([forms for _, forms in pairs])
    return {number: among_others(number, form) for number, form in forms.items()}


def _keeps_most_rows(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "slice":
        return False
    before = _shape(eqn.invars[0])[0]
    after = _shape(eqn.outvars[0])[0]
    return after != before and surely_at_least(2 * after, before + 2)


def _mapped(eqn: core.JaxprEqn, operand: int, forms: Forms) -> Forms:
    rule = _AXES[eqn.primitive.name]
    return {
        number: form._replace(axes=tuple(rule(eqn, operand, form.axes)))
        for number, form in forms.items()
    }


Axes = Sequence[Axis]


def _broadcast(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    kept = dict(zip(eqn.params["broadcast_dimensions"], axes, strict=True))
    return [kept.get(n, Axis.REPEAT) for n in range(_rank(eqn.outvars[0]))]


def _transpose(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    return [axes[n] for n in eqn.params["permutation"]]


def _reshape(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    return [Axis.OTHER if Axis.OTHER in axes else Axis.OWN] * _rank(eqn.outvars[0])


def _squeeze(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    return _without(axes, eqn.params["dimensions"])


def _reduce(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    return _without(axes, eqn.params["axes"])


def _stack(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    at = eqn.params["axis"]
    return [*axes[:at], Axis.OWN, *axes[at:]]


def _dot(eqn: core.JaxprEqn, operand: int, axes: Axes) -> Axes:
    contracted, batch = eqn.params["dimension_numbers"]
    free = _without(axes, [*contracted[operand], *batch[operand]])
    others = [Axis.OTHER] * (_rank(eqn.outvars[0]) - len(free) - len(batch[operand]))
    return [*(axes[n] for n in batch[operand]), *(others + free if operand else free + others)]


def _without(axes: Axes, dropped: Sequence[int]) -> list[Axis]:
    return [axis for n, axis in enumerate(axes) if n not in dropped]


_AXES: dict[str, Callable[[core.JaxprEqn, int, Axes], Axes]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "stack": _stack,
    "dot_general": _dot,
    **dict.fromkeys(_REDUCING, _reduce),
}
"""For primitives that move axes: what the result's axes are, given those of one operand."""
