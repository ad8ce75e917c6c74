"""What one cell computes, whatever the target: values to store, and terms to sum over all cells."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from functad.codegen._control import Loop
from functad.codegen._elementwise import LIBRARY
from functad.codegen._graph import Node, length, needed
from functad.codegen._values import Outer, Term, innermost, operands_of

_INSTRUCTIONS = {**dict.fromkeys(LIBRARY, 20), "floor": 1, "ceil": 1, "sqrt": 5, "div": 4}


def instructions_of(node: Node) -> int:
    """About what a node costs, in simple instructions."""
    return len(node.args) if node.op == "pack" else _INSTRUCTIONS.get(node.op, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class CellProgram:
    """`str(program)` lists the operations, one a line.

    The kernel's driver supplies the nodes in `given`, as it does the inputs.
    """

    outputs: Sequence[Node]
    sums: Sequence[Term] = ()
    given: frozenset[Node] = frozenset()

    def roots(self) -> list[Node]:
        return [*self.outputs, *(node for term in self.sums for node in operands_of(term))]

    def nodes(self) -> list[Node]:
        """Every node that is needed, those in the bodies of loops included, operands first."""
        found = set(needed(self.roots(), self.given))
        loops = [node for node in found if node.op == "loop"]
        while loops:
            fresh = set(needed(loops.pop().key.roots(), self.given)) - found
            found |= fresh
            loops += [node for node in fresh if node.op == "loop"]
        return sorted(found, key=lambda node: node.id)

    def instructions(self) -> int:
        """About how many instructions its code has."""
        return sum(1 if node in self.given else instructions_of(node) for node in self.nodes())

    def work(self) -> int:
        """About how many instructions it runs."""

        def cost(node: Node) -> int:
            once = 1 if node in self.given else instructions_of(node)
            if node.op == "matmul":
                once = length(node) * length(node.args[2])
            for loop in node.loops:
                assert isinstance(loop, Loop)
                once *= loop.steps or 16
            return once

        products = sum(
            term.positions.size * len(term.left) * math.prod(loop.key.steps for loop in loops)
            for loops, term in innermost(self.sums)
            if isinstance(term, Outer)
        )
        return products + sum(cost(node) for node in self.nodes() if not node.uniform)

    def __str__(self) -> str:
        lines = list(_lines(self.roots(), None))
        lines += [f"store {_names(self.outputs)}"] if self.outputs else []
        for loops, term in innermost(self.sums):
            steps = f", at each step of {_names(loops)}" if loops else ""
            lines.append(f"sum {type(term).__name__.lower()} {_names(operands_of(term))}{steps}")
        return "\n".join(lines)


def _names(nodes: Sequence[Node]) -> str:
    return " ".join(str(node.key) if node.op == "const" else f"%{node.id}" for node in nodes)


def _lines(roots: Sequence[Node], inside: Loop | None) -> Iterator[str]:
    for node in needed(roots):
        if node.op in ("const", "index", "carry") or (inside and inside not in node.loops):
            continue
        if node.op != "loop":
            key = "" if node.key is None else f"[{node.key}]"
            yield f"%{node.id}: {node.dtype} = {node.op}{key} {_names(node.args)}".rstrip()
            continue
        loop = node.key
        bound = f"while %{loop.going.id}" if loop.going else f"%{loop.index.id} < {loop.steps}"
        yield f"%{node.id} = loop {bound}, carry {_names(loop.carries)} from {_names(loop.starts)}"
        yield from (f"  {line}" for line in _lines(loop.roots(), loop))
        yield from (f"  stack {_names(row)}" for row in loop.stacked)
        yield f"  next {_names(loop.updates)}"
