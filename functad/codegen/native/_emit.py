"""Translate a graph to LLVM, with one cell in each lane of a vector.

A uniform node is a scalar. A memory is an address: of scalars if it is uniform, and otherwise of
one vector an entry. A node is written when it is first needed, which keeps few values live.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from functad.codegen._control import Loop
from functad.codegen._graph import INT, Node, length
from functad.codegen._program import CellProgram
from functad.codegen.native._arithmetic import operate
from functad.codegen.native._code import (
    Code,
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    held_as,
    lanes_of,
)
from functad.codegen.native._matrices import vector_times_matrix
from functad.codegen.native._memory import load, store

Read = Callable[[Node], Value]

_MEMORIES = ("table", "pack", "stack", "matmul", "loop")


class Emitter:
    """Writes the code of nodes at the builder's position, each node once.

    Make one at the start of a task, and `prepare` it. Then, in the loop over cells, `cells(read)`
    gives an emitter for one vector of cells. Every lane must hold a real cell, or a `while` loop
    may not end: let a short vector repeat a cell.

    Args:
        tables: The address of each shared input, whose dtype must be `held_as` its own.
    """

    def __init__(self, code: Code, lanes: int, tables: Mapping[int, Pointer]) -> None:
        self.code = code
        self.lanes = lanes
        self.tables = tables
        self._read: Read | None = None
        self._given: frozenset[Node] = frozenset()
        self._values: dict[Node, Value] = {}
        self._splats: dict[Node, Value] = {}
        self._stored: dict[Node, Pointer] = {}  # Where a pack starts, or holds a node's vector.

    def prepare(self, program: CellProgram) -> None:
        """Compute here what all cells share."""
        self._given = program.given
        nodes = program.nodes()
        for node in nodes:
            if node.uniform and not node.loops:
                self.value(node)
        for node in nodes:
            if not node.uniform and node.op not in (*_MEMORIES, "item") and node not in self._given:
                for arg in node.args:
                    if arg.uniform and not arg.loops:
                        self.vector(arg)

    def cells(self, read: Read | None) -> "Emitter":
        """An emitter for an inner block of code. `read` gives the vector of an input node."""
        inner = Emitter(self.code, self.lanes, self.tables)
        inner._read = read
        inner._given = self._given
        inner._values = dict(self._values)
        inner._splats = dict(self._splats)
        inner._stored = dict(self._stored)
        return inner

    def vector(self, node: Node) -> Value:
        """The node's value in each lane."""
        if node.op == "const":
            return constant(node.key, node.dtype, self.lanes)
        if not node.uniform:
            return self.value(node)
        if node not in self._splats:
            self._splats[node] = self.code.splat(self.value(node), self.lanes)
        return self._splats[node]

    def value(self, root: Node) -> Value:
        """The node's value: a scalar if it is uniform, and otherwise a vector."""
        pending = [(root, 0)]
        while pending:
            node, done = pending.pop()
            if node in self._values:
                continue
            if node in self._stored and node.op != "pack":
                self._values[node] = load(self._stored[node], self.lanes)
            elif node in self._given and self._read:
                self._values[node] = self._read(node)
            elif node.op == "pack" and any(a.op != "const" for a in node.args):
                self._fill(node, done, pending)
            elif missing := [a for a in node.args if a not in self._values]:
                # The deepest operand goes first, so that the others need not wait in registers.
                pending += [(node, 0), *((a, 0) for a in sorted(missing, key=lambda a: a.depth))]
            else:
                self._values[node] = self._emit(node)
        return self._values[root]

    def _fill(self, pack: Node, done: int, pending: list[tuple[Node, int]]) -> None:
        """Store each entry of a pack as soon as it is known. `done` have been asked for."""
        if not done:
            self._stored[pack] = self._reserve(pack, length(pack))
        else:
            entry = pack.args[done - 1]
            self._store(pack, self._stored[pack], done - 1, entry)
            if not entry.uniform:  # A later use loads it again, which saves LLVM a second copy.
                self._stored[entry] = self._stored[pack] + (done - 1) * self.lanes
                del self._values[entry]
        if done < length(pack):
            pending += [(pack, done + 1), (pack.args[done], 0)]
        else:
            self._values[pack] = self._stored[pack]

    def _lanes(self, node: Node) -> int | None:
        return None if node.uniform else self.lanes

    def _like(self, node: Node, arg: Node) -> Value:
        """`arg` as a scalar if `node` is one, and otherwise as a vector."""
        return self.value(arg) if node.uniform else self.vector(arg)

    def _reserve(self, memory: Node, count: int, dtype: np.dtype | None = None) -> Pointer:
        return self.code.reserve(count * (self._lanes(memory) or 1), held_as(dtype or memory.dtype))

    def _store(self, memory: Node, start: Pointer, index: Index, node: Node) -> None:
        store(start + index * (self._lanes(memory) or 1), self._like(memory, node))

    def _emit(self, node: Node) -> Value:
        code, values = self.code, [self._values[a] for a in node.args]
        match node.op:
            case "const":
                return constant(node.key, node.dtype)
            case "shared":
                return load(self.tables[node.key[0]] + node.key[2])
            case "table":
                return self.tables[node.key.number]
            case "pack":
                return code.constants([a.key for a in node.args], held_as(node.dtype))
            case "item":
                return self._item(node, values[0])
            case "matmul":
                out = self._reserve(node, length(node))
                matrix = values[0] + code.int(values[1])
                rows = length(node.args[2])
                vector_times_matrix(out, values[2], rows, matrix, node.key, self._lanes(node))
                return out
            case "loop":
                return self.loop(node)
            case "result":
                last = values[0][0][node.key]
                return last if lanes_of(last) else code.splat(last, self._lanes(node))
            case "stack":
                return values[0][1][node.key.number]
        if not node.args:
            assert self._read is not None, node.op
            return self._read(node)
        return operate(code, node, [self._like(node, a) for a in node.args])

    def _item(self, node: Node, start: Pointer) -> Value:
        code, (memory, index) = self.code, node.args
        stride, last = self._lanes(memory) or 1, length(memory) - 1
        if index.op == "const":
            return load(start + min(max(int(index.key), 0), last) * stride, self._lanes(memory))
        at = self._values[index]
        for bound, limit in (("smax", 0), ("smin", last)):
            at = code.intrinsic(bound, at, constant(limit, INT, lanes_of(at)))
        if index.uniform:
            return load(start + code.int(at) * stride, self._lanes(memory))
        # On most CPUs this is as fast as the instruction that gathers.
        places = (code.int(code.lane(at, i)) * stride + i % stride for i in range(self.lanes))
        return code.joined([load(start + place) for place in places])

    def loop(
        self, node: Node, at_each_step: Callable[["Emitter"], None] | None = None
    ) -> tuple[Sequence[Value], Sequence[Pointer]]:
        """Run a loop, and give its last carries and its stacks.

        With `at_each_step`, it runs only for what that writes, and stacks nothing.
        """
        code = self.code
        for arg in node.args:
            self.value(arg)
        loop: Loop = node.key
        state = [
            Variable(code, self._like(carry, start))
            for carry, start in zip(loop.carries, loop.starts, strict=True)
        ]
        stacks = [
            self._reserve(node, (loop.steps or 0) * len(row), row[0].dtype if row else INT)
            for row in ([] if at_each_step else loop.stacked)
        ]
        counter = Variable(code, constant(0, INT))
        head, step, after = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)

        body = self.cells(self._read)
        index = body._values[loop.index] = counter.get()
        before = [variable.get() for variable in state]
        body._values.update(zip(loop.carries, before, strict=True))
        going = body.value(loop.going) if loop.going else code.int(index) < (loop.steps or 0)
        code.cbranch(code.any(going), step, after)
        code.position_at_end(step)

        if at_each_step:
            at_each_step(body)
        for start, row in zip(stacks, loop.stacked, strict=False):
            for i, entry in enumerate(row):
                body._store(node, start, code.int(index) * len(row) + i, entry)
        for variable, carry, update in zip(state, loop.carries, loop.updates, strict=True):
            new = body._like(carry, update)
            variable.set(code.select(going, new, body.value(carry)) if lanes_of(going) else new)
        counter.set(code.add(index, constant(1, INT)))
        code.branch(head)
        code.position_at_end(after)
        return before, stacks
