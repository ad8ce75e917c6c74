"""Programs of scalar operations, in which equal expressions are one node.

A node is one number of one cell. Besides arithmetic and the inputs that a driver names, there are:

- *Memories*, which are arrays of numbers. `table` is a shared input, `pack` holds its arguments,
  `stack` holds what a loop made at each step, and `matmul` is a vector times a shared matrix.
- `item(memory, index)`, which reads one entry. An index out of range reads the nearest entry.
- `loop`, whose body is the nodes that depend on its `index` and `carry` nodes. See `_control.py`.

Nothing has a side effect, so a target may compute the nodes in any order that puts operands first.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from functad.core import source_line

BOOL, INT = np.dtype(bool), np.dtype(np.int32)
COMPARISONS = ("eq", "lt", "le")
MAX_NODES = 40_000  # Tracing and compiling take about a millisecond a node.
STRUCTURES = ("item", "loop", "matmul", "sum in loop")

_NO_LOOPS: frozenset[object] = frozenset()
COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq", "max", "min"}
_FOLD: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "div": lambda a, b: a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b,
    "convert": lambda a: a,
}


class Unsupported(NotImplementedError):
    """A backend cannot compile this cell. The message names the operation or the size."""


class TooLarge(Unsupported):
    """It has only operations that the compiler knows, but too many."""


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def widened(dtype: Any) -> np.dtype:
    """The type of the register that holds a value: 32 bits at least."""
    if dtype == BOOL or dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32) if is_float(dtype) else INT


class Node:
    """One scalar a cell. It is `uniform` if all cells have the same.

    `loops` holds the loops at each step of which it has another value.
    """

    __slots__ = ("args", "depth", "dtype", "graph", "id", "key", "loops", "op", "uniform")

    def __init__(
        self, graph: "Graph", op: str, args: tuple["Node", ...], dtype: np.dtype, key: Any
    ) -> None:
        self.graph = graph
        self.op = op
        self.args = args
        self.dtype = dtype
        self.key = key
        self.id = len(graph.nodes)
        self.uniform = all(a.uniform for a in args) if args else op in ("const", "shared", "table")
        self.depth: int = 1 + max((a.depth for a in args), default=0)
        self.loops: frozenset[object] = _NO_LOOPS
        for a in args:
            if a.loops:
                self.loops |= a.loops

    def equals(self, value: float) -> bool:
        """Whether this is known to be that constant."""
        return self.op == "const" and bool(self.key == value)

    def apply(self, op: str, *others: Any) -> "Node":
        return self.graph.apply(op, self, *(self.like(x) for x in others))

    def like(self, value: Any) -> "Node":
        return value if isinstance(value, Node) else self.graph.const(value, self.dtype)

    def astype(self, dtype: Any) -> "Node":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.eq(0)
        if self.dtype == BOOL:
            return self.select(self.graph.const(1, dtype), 0)
        return self.graph.apply("convert", self, dtype=np.dtype(dtype))

    def select(self, yes: "Node", no: Any) -> "Node":
        return self.graph.apply("select", self, yes, yes.like(no), dtype=yes.dtype)

    def eq(self, other: Any) -> "Node":
        return self.apply("eq", other)

    def __add__(self, other: Any) -> "Node":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Node":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Node":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Node":
        """As `lax.div`: integers round towards zero."""
        return self.apply("div", other)

    def __and__(self, other: Any) -> "Node":
        return self.apply("and", other)

    def __or__(self, other: Any) -> "Node":
        return self.apply("or", other)

    def __invert__(self) -> "Node":
        return self.apply("not")

    def __lt__(self, other: Any) -> "Node":
        return self.apply("lt", other)

    def __le__(self, other: Any) -> "Node":
        return self.apply("le", other)

    def __gt__(self, other: Any) -> "Node":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Node":
        return self.like(other) <= self


class Graph:
    """Makes nodes, each once.

    Args:
        strong_zeros: Whether a constant 0 times anything is 0.
        keep: Which of `STRUCTURES` the target has. The others are unrolled into arithmetic.
        platform: The branch to take in `lax.platform_dependent`.
    """

    def __init__(
        self, *, strong_zeros: bool = False, keep: Collection[str] = (), platform: str = "cuda"
    ) -> None:
        self.nodes: dict[Any, Node] = {}
        self.strong_zeros = strong_zeros
        self.keep = keep
        self.platform = platform
        self.wanted: Node | None = None  # Whether a cell uses the results now being made.

    @contextlib.contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """Mark nodes whose results are thrown away unless `condition` holds."""
        before = self.wanted
        self.wanted = condition if before is None else before & condition
        try:
            yield
        finally:
            self.wanted = before

    def node(self, op: str, dtype: Any, key: Any = None, args: tuple[Node, ...] = ()) -> Node:
        # Constants go by their bits: 0.0 is not -0.0, and NaN is NaN.
        name = (op, dtype, key.tobytes() if op == "const" else key, args)
        if name not in self.nodes:
            if len(self.nodes) >= MAX_NODES:
                raise too_large(f"more than {MAX_NODES:,} scalar operations")
            self.nodes[name] = Node(self, op, args, np.dtype(dtype), key)
        return self.nodes[name]

    def const(self, value: Any, dtype: Any = INT) -> Node:
        with np.errstate(all="ignore"):
            return self.node("const", np.dtype(dtype), np.asarray(value).astype(dtype)[()])

    def pack(self, nodes: Sequence[Node]) -> Node:
        return self.node("pack", nodes[0].dtype, None, tuple(nodes))

    def item(self, memory: Node, index: Node) -> Node:
        if index.op == "const" and memory.op in ("table", "pack"):
            at = min(max(int(index.key), 0), length(memory) - 1)
            if memory.op == "pack":
                return memory.args[at]
            return self.node("shared", memory.dtype, (memory.key.number, (), at))
        return self.node("item", memory.dtype, None, (memory, index))

    def apply(self, op: str, *args: Node, dtype: np.dtype | None = None) -> Node:
        if dtype is None:
            dtype = BOOL if op in COMPARISONS else args[0].dtype
        if op in _FOLD and all(a.op == "const" for a in args):
            with np.errstate(all="ignore"):
                return self.const(_FOLD[op](*(a.key for a in args)), dtype)
        if op in COMMUTATIVE:
            args = tuple(sorted(args, key=lambda a: (a.op == "const", a.id)))
        if op in ("abs", "mul") and is_float(dtype) and (turned := self._turned(args)):
            return self.apply(op, *turned)
        return self._shortcut(op, *args) or self.node(op, dtype, None, args)

    def _shortcut(self, op: str, a: Node, *rest: Node) -> Node | None:
        if not rest:
            return None
        b = rest[0]
        if op == "select":
            return b if a.equals(True) or b is rest[1] else rest[1] if a.equals(False) else None
        if op in ("add", "sub", "or") and b.equals(0):
            return a
        if op in ("mul", "div") and b.equals(1):
            return a
        if op in ("and", "or") and b.op == "const" and b.dtype == BOOL:
            return a if op == "and" and b.key else b
        if self.strong_zeros and op in ("mul", "div"):
            zero = b if op == "mul" else a
            return zero if zero.equals(0) else None
        return None

    def _turned(self, args: Sequence[Node]) -> list[Node] | None:
        """`k * (b - a)` and `b - a` as `k * (a - b)` and `a - b`, if all `args` have that factor.

        Their product has the same bits, and two neighbours then share whatever is made of it.
        """

        factor = _factor(args[0])
        if factor.op != "sub" or factor is not _factor(args[-1]):
            return None
        b, a = factor.args

        def turn(x: Node) -> Node:
            if x is factor:
                return a - b
            return self.apply(x.op, *(y if y.uniform else turn(y) for y in x.args))

        return [turn(x) for x in args] if a.id < b.id else None


def length(memory: Node) -> int:
    """How many entries a memory has."""
    return len(memory.args) if memory.op == "pack" else memory.key.size


def _factor(x: Node) -> Node:
    """`x` without its uniform factors and divisors."""
    for _ in range(3):
        if x.op in ("mul", "div") and x.args[0].uniform != x.args[1].uniform:
            x = x.args[1] if x.args[0].uniform else x.args[0]
    return x


def lacking(what: str, eqn: Any) -> Unsupported:
    line = source_line(eqn)
    return Unsupported(f"compiled kernels lack {what}" + (f", at {line}" if line else ""))


def too_large(what: str) -> TooLarge:
    return TooLarge(f"the function is too large: it needs {what}. Split it into smaller ones")


def needed(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, operands first, not looking behind those in `stop`."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop:
            fresh = set(node.args) - seen
            seen |= fresh
            stack += fresh
    return sorted(seen, key=lambda node: node.id)


def copy(
    graph: Graph,
    jobs: dict[Any, list[Node]],
    read: Callable[[Node, Any], Node],
    stop: Container[Node] = (),
) -> dict[tuple[Node, Any], Node]:
    """Copy each `jobs[site]` into `graph`; `read(node, site)` stands for inputs and for `stop`.

    The sites advance together and inputs are read at their first use, which keeps few values live.
    """
    work = [(node, site) for site, roots in jobs.items() for node in needed(roots, stop)]
    done: dict[tuple[Node, Any], Node] = {}

    def get(node: Node, site: Any) -> Node:
        if (node, site) not in done:
            if node.op in ("const", "shared"):
                return graph.node(node.op, node.dtype, node.key)
            done[node, site] = read(node, site)
        return done[node, site]

    for node, site in sorted(work, key=lambda job: job[0].id):
        if node.args and node not in stop:
            args = (get(a, site) for a in node.args)
            done[node, site] = graph.apply(node.op, *args, dtype=node.dtype)
    return {(root, site): get(root, site) for site, roots in jobs.items() for root in roots}


def total(nodes: Sequence[Node], add: Callable[[Node, Node], Node] = operator.add) -> Node:
    """The sum of some nodes. A long one is split, since each addition waits for the one before."""
    if len(nodes) > 12:
        middle = len(nodes) // 2
        return add(total(nodes[:middle], add), total(nodes[middle:], add))
    return functools.reduce(add, nodes)


def array(nodes: Iterable[Node], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(nodes, object).reshape(shape)
