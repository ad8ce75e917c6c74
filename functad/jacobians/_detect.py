"""Find which entries of a linear program's result depend on which of its seeds.

The program is the function's derivative, not the function, so custom rules and `stop_gradient` have
already had their say. It is run on facts (see `_facts.py`) in place of arrays. Whatever follows
from constants is computed, so that indices are known, and loops are followed step by step. Where a
condition is traced, the result is what holds for either outcome.

The method is that of asdex (by Adrian Hill), which cannot be used here. It ignores custom
rules, keeps a Python set for each entry, and imports private parts of JAX that JAX has removed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.ref import AbstractRef

from functad.core import (
    Composite,
    compat,
    evaluate,
    located,
    source_line,
    uses,
    within,
    without_dead_code,
)
from functad.jacobians._facts import (
    Fact,
    Known,
    PartlyKnown,
    Pattern,
    TooDense,
    dimensions,
    either,
    empty,
    link,
    numbered,
    on_everything,
    patterns,
    shape_of,
    stacked,
)
from functad.jacobians._rules import INDICES, MOVES, RULES, compute, dense, on_host
from functad.kernels import plain_stencil, plain_transfer, stencil_p, stencil_vjp_p, transfer_p
from functad.tree import is_tracer

Body = core.Jaxpr | core.ClosedJaxpr

_PLAIN_FORMS: dict[core.Primitive, Callable[..., Sequence[jax.Array]]] = {
    stencil_p: plain_stencil,
    stencil_vjp_p: plain_stencil,
    transfer_p: plain_transfer,
}

# Operations that only call a jaxpr, and the parameter that holds it.
_CALLS = dict.fromkeys(["jit", "remat2", "remat3"], "jaxpr") | {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}

# Operations whose results are their last operands, unchanged.
_IDENTITIES = {
    *("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint"),
    *("stop_gradient", "functad_gate"),
}

# Operations whose float results have the same bits however they are compiled.
_EXACT = {*MOVES, "abs", "ceil", "convert_element_type", "floor", "iota", "max", "min", "neg"}

# Operations in which the last bit of a float can change the result by a whole step.
_STEPS = {"ceil", "floor", "rem", "round", "sign"}


def find_pattern(
    linear: core.ClosedJaxpr, inputs: Sequence[Any], seeds: int
) -> tuple[Pattern, core.JaxprEqn | None]:
    """The pattern of the one result by the last `seeds` inputs, each flattened.

    `inputs` are the others: arrays, or tracers and `None` for those that are not known. Also
    returns the operation, if any, whose traced index added most to the pattern.
    """
    sizes = [math.prod(shape_of(v)) for v in linear.jaxpr.invars[len(inputs) :]]
    assert len(sizes) == seeds
    starts = np.cumsum([0, *sizes])
    total = int(starts[-1])
    units = [
        link(numbered((size,)), numbered((size,), start), (size, total))
        for size, start in zip(sizes, starts, strict=False)
    ]
    detector = _Detector(total)
    with jax.core.eval_context():  # Constants are computed now, also under `jit`.
        (result,) = detector.run(linear, [*inputs, *units])
    pattern = detector.as_pattern(result, math.prod(shape_of(linear.jaxpr.outvars[0])))
    pattern.sort_indices()
    return pattern, detector.spread_by


def _fact(x: Any, atom: core.Var | core.Literal) -> Fact:
    """`evaluate` hands over constants and literals as they are."""
    if x is None or isinstance(x, Pattern | Known | PartlyKnown):
        return x
    if is_tracer(x) or isinstance(atom.aval, AbstractRef):
        return None
    return Known(on_host(x) if isinstance(x, jax.Array) else np.asarray(x, atom.aval.dtype))  # type: ignore


def _is_float(atom: core.Var | core.Literal) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore


class _Detector:
    def __init__(self, seeds: int) -> None:
        self.seeds = seeds
        self.spread_by: core.JaxprEqn | None = None
        self._most_added = 0
        self._caller: core.JaxprEqn | None = None
        self._plain_forms: dict[core.JaxprEqn, core.ClosedJaxpr] = {}

    def as_pattern(self, fact: Fact, size: int) -> Pattern:
        return fact if isinstance(fact, Pattern) else empty(size, self.seeds)

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Fact]:
        results = evaluate(body, inputs, self._equation)
        return list(map(_fact, results, compat.closed(body).jaxpr.outvars))

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Fact]:
        caller = self._caller
        here = self._caller = located(eqn, caller) if caller else eqn
        try:
            return self._results(eqn, list(map(_fact, inputs, eqn.invars)))
        except TooDense:
            raise ValueError(
                f"The pattern of {eqn.primitive.name} at {source_line(here)} would have over 2**31 "
                "entries. If it takes an index that is fixed, close over the index. If the matrix "
                "is really dense, use fd.jvp and fd.vjp to multiply by it."
            ) from None
        finally:
            self._caller = caller

    def _results(self, eqn: core.JaxprEqn, facts: list[Fact]) -> Sequence[Fact]:
        name = eqn.primitive.name
        unknown = [None] * len(eqn.outvars)
        if name in _IDENTITIES:
            return facts[len(facts) - len(eqn.outvars) :]
        if name in _CALLS:
            return self.run(eqn.params[_CALLS[name]], facts)
        is_constant = all(isinstance(fact, Known) for fact in facts)
        if (
            name in _CONTROL
            or isinstance(eqn.primitive, Composite)
            or eqn.primitive in _PLAIN_FORMS
        ):
            if not patterns(facts) and not is_constant and all(map(_is_float, eqn.outvars)):
                return unknown  # It gives no index, so it is not worth following.
            if name in _CONTROL:
                return _CONTROL[name](self, eqn, facts)
            return self.run(self._plain_form(eqn), facts)
        if is_constant:
            return _constants(eqn, facts)  # type: ignore
        if not patterns(facts):
            return [_joined_indices(eqn, facts)] if name == "concatenate" else unknown
        writes = any(isinstance(v.aval, AbstractRef) for v in eqn.invars)
        if not writes and not any(math.prod(shape_of(v)) for v in eqn.outvars):  # As for a print.
            return unknown
        return self._patterns(eqn, facts)

    def _plain_form(self, eqn: core.JaxprEqn) -> core.ClosedJaxpr:
        if eqn not in self._plain_forms:
            expand = _PLAIN_FORMS.get(eqn.primitive) or eqn.primitive.expand  # type: ignore
            traced = jax.make_jaxpr(functools.partial(expand, **eqn.params))
            self._plain_forms[eqn] = without_dead_code(traced(*(v.aval for v in eqn.invars)))
        return self._plain_forms[eqn]

    def _patterns(self, eqn: core.JaxprEqn, facts: list[Fact]) -> Sequence[Pattern]:
        name = eqn.primitive.name
        indices = facts[INDICES[name]] if name in INDICES else []
        if name not in RULES:
            line = source_line(self._caller or eqn)
            raise NotImplementedError(
                f"The sparsity pattern of the operation {name}, at {line}, cannot be found. Write "
                "that step with other operations, give it a derivative in plain JAX with "
                "fd.custom_jvp, or use fd.jacfwd or fd.jacrev."
            )
        results = (dense if patterns(indices) else RULES[name])(eqn, facts)
        if not all(isinstance(index, Known) for index in indices):
            added = results[0].nnz - sum(x.nnz for x in patterns(facts))
            if added > self._most_added:
                self._most_added = added
                self.spread_by = self._caller
        return results

    def _cond(self, eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact]:
        index, *operands = facts
        branches = eqn.params["branches"]
        if isinstance(index, Known) and not eqn.params.get("branches_platforms"):
            return self.run(branches[np.clip(index.value, 0, len(branches) - 1)], operands)
        outcomes = zip(*(self.run(branch, operands) for branch in branches), strict=True)
        return _decided_by(index, eqn, [functools.reduce(either, each) for each in outcomes])

    def _while(self, eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact]:
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        state = facts[last:]

        def goes_on() -> Fact:
            return self.run(eqn.params["cond_jaxpr"], [*facts[:first], *state])[0]

        def step() -> list[Fact]:
            return self.run(eqn.params["body_jaxpr"], [*facts[first:last], *state])

        while isinstance(going := goes_on(), Known) and going.value.ndim == 0:
            if not going.value:
                return state
            state = step()
        while True:  # Any number of steps may follow, so take them until they add nothing.
            wider = list(map(either, state, step()))
            if all(new is old for new, old in zip(wider, state, strict=True)):
                return _decided_by(goes_on(), eqn, state)
            state = wider

    def _scan(self, eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact]:
        num_consts, num_carry = compat.scan_counts(eqn)
        consts = facts[:num_consts]
        state = facts[num_consts : num_consts + num_carry]
        xs = facts[num_consts + num_carry :]
        length = eqn.params["length"]
        ys: list[list[Fact]] = [[]] * length
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            entries = [_entry(x, i, length) for x in xs]
            results = self.run(eqn.params["jaxpr"], [*consts, *state, *entries])
            state = results[:num_carry]
            ys[i] = results[num_carry:]
        stacks = enumerate(eqn.outvars[num_carry:])
        return [*state, *(self._stack([y[n] for y in ys], v) for n, v in stacks)]

    def _stack(self, entries: list[Fact], result: core.Var) -> Fact:
        if patterns(entries):
            return stacked([self.as_pattern(x, math.prod(shape_of(result)[1:])) for x in entries])
        known = [x for x in entries if isinstance(x, Known) and isinstance(x.value, np.ndarray)]
        if not known or len(known) < len(entries):
            return None
        return Known(np.stack([x.value for x in known]), any(x.rounded for x in known))

    def _linear_solve(self, eqn: core.JaxprEqn, facts: list[Fact]) -> list[Fact]:
        """`custom_linear_solve` computes its `solve`. A pivot is no index that the user can fix."""
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = [*facts[start : start + lengths.solve], *facts[sum(lengths) :]]
        return _Detector(self.seeds).run(eqn.params["jaxprs"].solve, operands)


_CONTROL = {
    "cond": _Detector._cond,
    "custom_linear_solve": _Detector._linear_solve,
    "scan": _Detector._scan,
    "while": _Detector._while,
}


def _constants(eqn: core.JaxprEqn, facts: list[Known]) -> list[Fact]:
    """The results of an equation whose operands are all known."""
    name = eqn.primitive.name
    # A callback may raise, from a branch that the program never takes.
    if eqn.effects or uses(eqn, "pure_callback", "platform_index"):
        return [None] * len(eqn.outvars)
    inexact = any(fact.rounded for fact in facts)
    operands = [fact.value for fact in facts]
    values = compute(eqn, operands)
    exact = all(e.primitive.name in _EXACT for e in within(eqn)) or (
        name in ("add", "sub", "mul") and all(map(_is_whole, [*operands, *values]))
    )
    rounded = inexact or not exact
    return [
        None
        if inexact and (name in _STEPS or not _is_float(v))
        else Known(x, rounded and _is_float(v))
        for x, v in zip(values, eqn.outvars, strict=True)
    ]


def _is_whole(x: np.ndarray) -> bool:
    """Whether these are floats that hold integers, small enough that none has been rounded."""
    if x.dtype.kind != "f":
        return False
    return bool(np.all((x == np.round(x)) & (abs(x) < 2.0 ** jnp.finfo(x.dtype).nmant)))


def _joined_indices(eqn: core.JaxprEqn, facts: list[Fact]) -> PartlyKnown | None:
    """The concatenation of known and traced components of an index."""
    dtype = eqn.outvars[0].aval.dtype  # type: ignore
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    pairs = list(zip(facts, map(shape_of, eqn.invars), strict=True))
    values = [x.value if isinstance(x, Known) else np.zeros(shape, dtype) for x, shape in pairs]
    known = [np.full(shape, isinstance(x, Known)) for x, shape in pairs]
    return PartlyKnown(*compute(eqn, values), *compute(eqn, known))


def _entry(stack: Fact, i: int, length: int) -> Fact:
    if isinstance(stack, Pattern):
        size = dimensions(stack)[0] // length
        return stack[i * size : (i + 1) * size]
    return Known(stack.value[i, ...], stack.rounded) if isinstance(stack, Known) else None


def _decided_by(condition: Fact, eqn: core.JaxprEqn, results: list[Fact]) -> list[Fact]:
    """A backward rule may branch on its cotangent. All the results then depend on that."""
    if not isinstance(condition, Pattern):
        return results
    pairs = zip(results, eqn.outvars, strict=True)
    return [either(x, on_everything([condition], shape_of(v))) for x, v in pairs]
