"""Branches and loops. Both sides of a branch are computed; a long loop stays a loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from functad.codegen._elementwise import RULES
from functad.codegen._graph import INT, MAX_NODES, Graph, Node, array, is_float, lacking, too_large
from functad.codegen._values import (
    Each,
    Repeated,
    Term,
    Terms,
    Value,
    View,
    as_terms,
    check_size,
    dense,
    in_memory,
    moved,
)
from functad.core import compat

_MAX_TRIPS = 2_000  # For a target that has no loops.
_UNROLLED = 400  # A loop that takes no more nodes than this is unrolled.
_FEW = 8  # A carry of so many numbers is cheap.
_MAX_STACK = 2**17

Run = Callable[[Any, Sequence[Value]], list[Value]]  # Gives the results of an inner jaxpr.


@dataclasses.dataclass(eq=False)
class Loop:
    """The key of a `loop` node, whose arguments are all that the loop reads from outside.

    `index` counts from 0. Each of `carries` begins as its entry of `starts`, and after a step is
    its entry of `updates`. The loop takes `steps` steps or, if that is `None`, goes on while
    `going` holds, which may differ between cells. Afterwards, the node `result` with key `k` is
    carry `k`, and the memory `stack` number `n` holds the nodes `stacked[n]` of each step in turn.
    """

    steps: int | None
    starts: list[Node]
    index: Node = dataclasses.field(init=False)
    carries: list[Node] = dataclasses.field(default_factory=list)
    updates: list[Node] = dataclasses.field(default_factory=list)
    going: Node | None = None
    stacked: list[list[Node]] = dataclasses.field(default_factory=list)

    def roots(self) -> list[Node]:
        """What one step must compute."""
        stacked = [node for nodes in self.stacked for node in nodes]
        return [*([self.going] if self.going else []), *stacked, *self.updates]


class Stack(NamedTuple):
    """The key of a `stack` node."""

    number: int
    size: int


class _Step(NamedTuple):
    carry: Sequence[Value]
    outputs: Sequence[Value] = ()
    going: Node | None = None


StepFunction = Callable[[Node, Sequence[Value]], _Step]  # Of the index and the carry.


def cond(graph: Graph, eqn: Any, run: Run, args: Sequence[Value]) -> list[Value]:
    # Derivatives were taken beforehand, so a NaN in the branch not taken is selected away.
    which = dense(args[0]).item()
    branches = eqn.params["branches"]
    if which.op == "const":
        return run(branches[int(which.key)], args[1:])
    choose = RULES["select_n"]
    results = []
    for number, branch in enumerate(branches):
        with graph.only_if(which.eq(number)):
            results.append([dense(x) for x in run(branch, args[1:])])
    return [
        array(
            (choose(which, *nodes) for nodes in zip(*(x.flat for x in cases), strict=True)),
            cases[0].shape,
        )
        for cases in zip(*results, strict=True)
    ]


def scan(graph: Graph, eqn: Any, run: Run, args: Sequence[Value]) -> list[Value]:
    num_consts, num_carry = compat.scan_counts(eqn)
    steps = eqn.params["length"]
    order = -1 if eqn.params["reverse"] else 1
    consts = args[:num_consts]
    start = args[num_consts : num_consts + num_carry]
    xs = [
        (dense(x) if isinstance(x, Terms) else x)[::order] for x in args[num_consts + num_carry :]
    ]

    def step(index: Node, carry: Sequence[Value]) -> _Step:
        out = run(eqn.params["jaxpr"], [*consts, *carry, *(_row(x, index) for x in xs)])
        return _Step(out[:num_carry], out[num_carry:])

    if "loop" not in graph.keep and steps > _MAX_TRIPS:
        raise too_large(f"a loop of {steps:,} steps unrolled")
    taken: list[_Step] = []
    for i in range(steps):
        before = len(graph.nodes)
        taken.append(step(graph.const(i), taken[-1].carry if taken else start))
        # The first step says little, since it may start from constants.
        if i == 1 and "loop" in graph.keep:
            unrolled = steps * max(len(graph.nodes) - before, 1)
            if unrolled > _UNROLLED and not _is_better_unrolled(unrolled, steps, taken[-1]):
                carry, outputs = _rolled_with_sums(graph, steps, start, step)
                return [*carry, *(y[::order] for y in outputs)]
    if not taken:
        return [*start, *(np.empty(var.aval.shape, object) for var in eqn.outvars[num_carry:])]
    columns = zip(*(done.outputs for done in taken[::order]), strict=True)
    return [*taken[-1].carry, *(moved(lambda *rows: np.stack(rows), ys) for ys in columns)]


def _is_better_unrolled(unrolled: int, steps: int, step: _Step) -> bool:
    """Whether a loop would spend its time on large arrays of which a step changes little."""
    if unrolled > MAX_NODES // 8:
        return False
    carried = sum(math.prod(x.shape) for x in step.carry if not isinstance(x, Terms))
    return any(isinstance(y, Terms) for y in step.outputs) or carried > 2 * unrolled / steps


def _row(x: np.ndarray | View, index: Node) -> Value:
    if index.op == "const" or 0 in x.shape:
        return x[int(index.key) if index.op == "const" else 0, ...]
    view, strides = in_memory(index.graph, x)
    return View(view.memory, view.base + index * strides[0], view.offsets[0, ...])


def while_loop(graph: Graph, eqn: Any, run: Run, args: Sequence[Value]) -> list[Value]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def going(carry: Sequence[Value]) -> np.ndarray:
        return dense(run(eqn.params["cond_jaxpr"], [*args[:first], *carry])[0])

    def body(carry: Sequence[Value]) -> list[Value]:
        return run(eqn.params["body_jaxpr"], [*args[first:second], *carry])

    def step(_: Node, carry: Sequence[Value]) -> _Step:
        # In a branch that a cell does not take, or a step past its last, this loop may never end.
        with graph.only_if(going(carry).item()):
            return _Step(body(carry), (), graph.wanted)

    carry = list(args[second:])
    if "loop" in graph.keep and not going(carry).shape:  # It has a shape under `vmap`.
        return _rolled(graph, None, carry, step)[1]
    for _ in range(_MAX_TRIPS):
        go = going(carry)
        if all(node.equals(False) for node in go.flat):
            return carry
        if not all(node.equals(True) for node in go.flat):
            raise lacking("`while` with a bound that is not fixed", eqn)
        carry = body(carry)
    raise too_large(f"a loop of more than {_MAX_TRIPS:,} steps unrolled")


class _NotASum(Exception):
    """The step of a loop does more with a carry than add to it."""


def _rolled_with_sums(
    graph: Graph, steps: int, start: Sequence[Value], step: StepFunction
) -> tuple[list[Value], list[np.ndarray | View]]:
    """As `_rolled`, but a carry that is only added to stays a sum of terms.

    The gradients of weights and tables are such carries, and a step changes few of their entries.
    Each large carry is tried as one, by giving the step a term in its place that cannot be read.
    """

    def refuse(k: int) -> NoReturn:
        raise _NotASum(marks, k)

    def mark(k: int, x: Value) -> Repeated:
        return Repeated(None, (), functools.partial(refuse, k), np.arange(math.prod(x.shape)))

    marks = {k: mark(k, x) for k, x in enumerate(start) if _may_be_a_sum(graph, x)}
    added: dict[int, tuple[Term, ...]] = {}
    nothing = array([], (0,))

    def step_without_sums(index: Node, carry: Sequence[Value]) -> _Step:
        given = [
            Terms(_zero(start[k]), start[k].shape, (marks[k],)) if k in marks else x
            for k, x in enumerate(carry)
        ]
        out = step(index, given)
        for k, own in marks.items():
            terms = as_terms(out.carry[k])
            added[k] = tuple(term for term in terms if term is not own)
            if len(added[k]) != len(terms) - 1 or all(isinstance(t, Each) for t in added[k]):
                refuse(k)
            if any(isinstance(t, Repeated) and t.loop is None for t in added[k]):
                refuse(k)
        return out._replace(carry=[nothing if k in marks else x for k, x in enumerate(out.carry)])

    while True:
        try:
            rest = [nothing if k in marks else x for k, x in enumerate(start)]
            node, carry, outputs = _rolled(graph, steps, rest, step_without_sums)
            break
        except _NotASum as error:
            if error.args[0] is not marks:  # It is about an outer loop.
                raise
            del marks[error.args[1]]

    @functools.cache
    def as_carries() -> list[Value]:
        zeros = [Terms(_zero(x), x.shape, ()) if k in marks else x for k, x in enumerate(start)]
        return _rolled(graph, steps, zeros, step)[1]

    for k, own in marks.items():
        term = Repeated(node, added[k], lambda k=k: [*dense(as_carries()[k]).flat], own.positions)
        carry[k] = Terms(_zero(start[k]), start[k].shape, (*as_terms(start[k]), term))
    return carry, outputs


def _may_be_a_sum(graph: Graph, x: Value) -> bool:
    large = math.prod(x.shape) > _FEW and not isinstance(x, View)
    return "sum in loop" in graph.keep and large and is_float(_zero(x).dtype)


def _zero(x: Value) -> Node:
    return x.zero if isinstance(x, Terms) else dense(x).flat[0].like(0)


def _rolled(
    graph: Graph, steps: int | None, start: Sequence[Value], step: StepFunction
) -> tuple[Node, list[Value], list[np.ndarray | View]]:
    """The node of a loop that stays a loop, its last carry, and its stacked outputs."""

    def flat(values: Sequence[Value]) -> list[Node]:
        return [node for x in values for node in dense(x).flat]

    def unflat(nodes: Sequence[Node]) -> list[Value]:
        rest = iter(nodes)
        return [array((next(rest) for _ in np.ndindex(x.shape)), x.shape) for x in start]

    starts = flat(start)
    # A counter stays uniform, which makes what it indexes cheap to read. Assume that every carry
    # that starts uniform does, and build the body again until that is true.
    uniform = [node.uniform for node in starts]
    while True:
        loop = Loop(steps, starts)
        loop.index = _variable(graph, "index", loop, 0, INT, True)
        loop.carries = [
            _variable(graph, "carry", loop, k, node.dtype, uniform[k])
            for k, node in enumerate(starts)
        ]
        out = step(loop.index, unflat(loop.carries))
        loop.updates = flat(out.carry)
        loop.going = out.going
        together = out.going is None or out.going.uniform
        found = [a and b.uniform and together for a, b in zip(uniform, loop.updates, strict=True)]
        if found == uniform:
            break
        uniform = found
    loop.stacked = [flat([y]) for y in out.outputs]
    node = graph.node("loop", INT, loop, _from_outside(loop))
    carry = unflat([graph.node("result", x.dtype, k, (node,)) for k, x in enumerate(starts)])
    return node, carry, [_stack(node, n, y.shape) for n, y in enumerate(out.outputs)]


def _variable(graph: Graph, op: str, loop: Loop, k: int, dtype: np.dtype, uniform: bool) -> Node:
    node = graph.node(op, dtype, (loop, k))
    node.uniform = uniform
    node.loops = frozenset([loop])
    return node


def _from_outside(loop: Loop) -> tuple[Node, ...]:
    seen = set(loop.roots())
    pending = list(seen)
    while pending:
        node = pending.pop()
        if loop in node.loops:
            pending += set(node.args) - seen
            seen.update(node.args)
    outside = {node for node in seen if loop not in node.loops} | set(loop.starts)
    return tuple(sorted(outside, key=lambda node: node.id))


def _stack(node: Node, number: int, shape: tuple[int, ...]) -> np.ndarray | View:
    check_size(shape)
    steps, row = node.key.steps, node.key.stacked[number]
    if not row:
        return np.empty((steps, *shape), object)
    if steps * len(row) > _MAX_STACK:
        raise too_large(f"{steps * len(row):,} numbers kept from the steps of a loop")
    memory = node.graph.node("stack", row[0].dtype, Stack(number, steps * len(row)), (node,))
    return View(memory, node.graph.const(0), np.arange(steps * len(row)).reshape(steps, *shape))
