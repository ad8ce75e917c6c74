"""The forms that an array takes while a jaxpr becomes a graph.

Most are NumPy arrays of nodes. Two more forms keep a large array from costing a node an entry:

- A `View` says where in a memory each entry is. Weights and lookup tables arrive as views.
- `Terms` is an array that is still a sum of outer products and scattered numbers, as the gradients
  of weights and tables are. If it is summed over all cells, its entries are never computed.

`dense` gives the array of nodes for any form.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from functad.codegen._graph import MAX_NODES, Graph, Node, array, too_large, total


class Table(NamedTuple):
    """The key of a `table` node: which shared input it is, and how many entries that has."""

    number: int
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The array `memory[base + offsets]`."""

    memory: Node
    base: Node
    offsets: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offsets.shape

    def reshape(self, shape: Sequence[int]) -> "View":
        return View(self.memory, self.base, self.offsets.reshape(shape))

    def __getitem__(self, index: Any) -> "View":
        return View(self.memory, self.base, self.offsets[index])


# In each term, `positions` says to which entries of the flattened array its numbers are added.


class Each(NamedTuple):
    """One number for each position."""

    nodes: tuple[Node, ...]
    positions: np.ndarray


class Outer(NamedTuple):
    """The matrix `left.T @ right`, of the shape of `positions`. Both factors have few rows."""

    left: np.ndarray
    right: np.ndarray
    positions: np.ndarray


class Scatter(NamedTuple):
    """Pairs of an index into `positions`, which is in range, and the number to add there."""

    updates: tuple[tuple[Node, Node], ...]
    positions: np.ndarray


class Repeated(NamedTuple):
    """Terms that are added at each step of a `loop` node. Their positions index `positions`.

    `entries` builds the loop again, with the sum as an ordinary carry.
    """

    loop: Node | None
    terms: tuple["Term", ...]
    entries: Callable[[], Sequence[Node]]
    positions: np.ndarray


Term = Each | Outer | Scatter | Repeated


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """An array of floats that is `zero` plus some terms."""

    zero: Node
    shape: tuple[int, ...]
    terms: tuple[Term, ...]

    def reshape(self, shape: Sequence[int]) -> "Terms":
        return Terms(self.zero, tuple(shape), self.terms)


Value = np.ndarray | View | Terms


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_NODES:
        raise too_large(f"an array of shape {tuple(shape)}")


def table(graph: Graph, number: int, aval: Any) -> View:
    """The shared input with this number. Its entries are `shared` nodes, or `item`s of a table."""
    if aval.size > 2**26:  # Its offsets are listed.
        raise too_large(f"a shared array of shape {aval.shape}")
    memory = graph.node("table", aval.dtype, Table(number, aval.size))
    return View(memory, graph.const(0), np.arange(aval.size, dtype=np.int32).reshape(aval.shape))


def dense(x: Value) -> np.ndarray:
    """`x` as a NumPy array of nodes."""
    if isinstance(x, np.ndarray):
        return x
    check_size(x.shape)
    if isinstance(x, View):
        item = x.memory.graph.item
        return array((item(x.memory, x.base + int(at)) for at in x.offsets.flat), x.shape)
    out = np.full(math.prod(x.shape), x.zero, object)
    for term in x.terms:
        for at, node in zip(term.positions.flat, entries(term), strict=True):
            out[at] += node
    return out.reshape(x.shape)


def entries(term: Term) -> Sequence[Node]:
    """The number that a term adds at each of its positions."""
    if isinstance(term, Each):
        return term.nodes
    if isinstance(term, Repeated):
        return term.entries()
    if isinstance(term, Outer):
        return [total(a * b) for a in term.left.T for b in term.right.T]
    return [
        total([index.eq(at).select(node, 0) for index, node in term.updates])
        for at in range(len(term.positions))
    ]


def as_terms(x: Value) -> tuple[Term, ...]:
    """Terms that add up to `x`: none if it is all zeros."""
    if isinstance(x, Terms):
        return x.terms
    x = dense(x)
    if not x.size or (not any(x.strides) and x.flat[0].equals(0)):  # Broadcast, and perhaps huge.
        return ()
    positions = np.flatnonzero([not node.equals(0) for node in x.flat])
    return (Each(tuple(x.flat[positions]), positions),) if positions.size else ()


def plus(x: Value, y: Value) -> Terms | None:
    """`x + y` as terms, if either is."""
    first = x if isinstance(x, Terms) else y
    if not isinstance(first, Terms) or x.shape != y.shape:
        return None
    return Terms(first.zero, first.shape, (*as_terms(x), *as_terms(y)))


def moved(move: Callable[..., Any], operands: Sequence[Value]) -> Any:
    """The result of a function that only rearranges entries, in its operands' form if possible."""
    x = operands[0]
    if isinstance(x, View) and len(operands) == 1:
        offsets = move(x.offsets)
        if isinstance(offsets, list):
            return [View(x.memory, x.base, part) for part in offsets]
        return View(x.memory, x.base, np.asarray(offsets))
    return _moved_terms(move, operands) or move(*map(dense, operands))


def _moved_terms(move: Callable[..., Any], operands: Sequence[Value]) -> Terms | None:
    """Give each term its new positions. That fails if an entry is dropped or repeated."""
    zero = next((x.zero for x in operands if isinstance(x, Terms)), None)
    if zero is None:
        return None
    starts = np.cumsum([0, *(math.prod(x.shape) for x in operands)])
    numbers = np.split(np.arange(starts[-1]), starts[1:-1])
    out = move(*(n.reshape(x.shape) for n, x in zip(numbers, operands, strict=True)))
    if isinstance(out, list):
        return None
    uses = np.bincount(out.ravel(), minlength=starts[-1])
    places = np.zeros(starts[-1], int)
    places[out.ravel()] = np.arange(out.size)
    terms = []
    for start, x in zip(starts, operands, strict=False):
        for term in as_terms(x):
            if (uses[start + term.positions] != 1).any():
                return None
            terms.append(term._replace(positions=places[start + term.positions]))
    return Terms(zero, out.shape, tuple(terms))


def in_memory(graph: Graph, x: Value) -> tuple[View, list[int]]:
    """`x` as a view with one stride an axis, and those strides. It is packed if it must be."""
    if isinstance(x, View):
        at = x.offsets
        strides = [int(np.diff(at, axis=a).flat[0]) if n > 1 else 0 for a, n in enumerate(x.shape)]
        if all((np.diff(at, axis=axis) == stride).all() for axis, stride in enumerate(strides)):
            return x, strides
    nodes = dense(x)
    offsets = np.arange(nodes.size).reshape(nodes.shape)
    return in_memory(graph, View(graph.pack(list(nodes.flat)), graph.const(0), offsets))


def is_uniform(x: Value) -> bool:
    if isinstance(x, View):
        return x.memory.uniform and x.base.uniform
    return isinstance(x, np.ndarray) and all(node.uniform for node in x.flat)


def summands(x: Value) -> list[Term]:
    """Terms that add up to `x`, with those that go to the same positions joined."""
    return _joined(as_terms(x))


def _joined(terms: Sequence[Term]) -> list[Term]:
    numbers: dict[int, Node] = {}
    joined: dict[object, Term] = {}
    for term in terms:
        if isinstance(term, Repeated):
            inner = [t._replace(positions=term.positions[t.positions]) for t in term.terms]
            whole = np.arange(term.positions.max() + 1)
            joined[len(joined)] = term._replace(terms=tuple(_joined(inner)), positions=whole)
            continue
        if isinstance(term, Each):
            for at, node in zip(term.positions.tolist(), term.nodes, strict=True):
                numbers[at] = numbers[at] + node if at in numbers else node
            continue
        key = term.positions.shape, term.positions.tobytes()
        before = joined.get(key)
        if isinstance(before, Outer) and isinstance(term, Outer):
            left = np.concatenate([before.left, term.left])
            term = Outer(left, np.concatenate([before.right, term.right]), term.positions)
        elif isinstance(before, Scatter) and isinstance(term, Scatter):
            term = Scatter(before.updates + term.updates, term.positions)
        joined[key] = term
    each = [Each(tuple(numbers.values()), np.array(list(numbers)))] if numbers else []
    return [*each, *joined.values()]


def operands_of(term: Term) -> list[Node]:
    """The nodes that one cell must compute for a term."""
    if isinstance(term, Each):
        return list(term.nodes)
    if isinstance(term, Outer):
        return [*term.left.flat, *term.right.flat]
    if isinstance(term, Repeated):
        assert term.loop is not None
        return [term.loop, *(node for inner in term.terms for node in operands_of(inner))]
    return [node for update in term.updates for node in update]


def innermost(terms: Sequence[Term]) -> Iterator[tuple[tuple[Node, ...], Each | Outer | Scatter]]:
    """Each plain term among some `summands`, with the loops around it, outermost first."""
    for term in terms:
        if isinstance(term, Repeated):
            assert term.loop is not None
            yield from (((term.loop, *loops), inner) for loops, inner in innermost(term.terms))
        else:
            yield (), term
