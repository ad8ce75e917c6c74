"""Translate the nodes of a graph into the operations that one GPU thread runs.

A number is a register. A loop is a loop, and a lookup in a shared table is a load. Registers cannot
be indexed, so an array that a cell makes and then reads at a computed index lives in the thread's
*scratch*: its own column of a buffer in device memory, which no other thread touches.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from functad.codegen import BOOL, COMPARISONS, INT, Loop, Matrix, Node, is_float, length, widened
from functad.kernels.pallas._target import Target

Values = dict[Node, Any]  # What has been computed so far.


def in_scratch(node: Node) -> bool:
    return node.op in ("pack", "stack") or (node.op == "matmul" and _widens(node))


def _widens(product: Node) -> bool:
    """Whether a product's result is at least as long as its vector.

    The shorter of the two stays in registers, and a loop runs over the longer.
    """
    return length(product) >= length(product.args[2])


def _scratch_type(node: Node) -> np.dtype:
    return INT if node.dtype == BOOL else widened(node.dtype)


class Scratch(NamedTuple):
    """Where the arrays of a thread lie. There is one buffer for each dtype."""

    starts: dict[Node, int]
    sizes: dict[np.dtype, int]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Scratch":
        starts, sizes = {}, collections.defaultdict(int)
        for node in filter(in_scratch, nodes):
            starts[node] = sizes[_scratch_type(node)]
            sizes[_scratch_type(node)] += length(node)
        return cls(starts, dict(sizes))


@dataclasses.dataclass(frozen=True)
class Thread:
    """Thread `number` of `count`. `refs` has the inputs by name, and the scratch by dtype."""

    target: Target
    refs: dict[Any, Any]
    number: Any
    count: int
    scratch: Scratch
    aliases: dict[Node, Node]  # Nodes that stand for a node of another graph.

    def value(self, root: Node, values: Values) -> Any:
        """The value of a node, which is added to `values` along with all that it needs."""
        pending = [root]
        while pending:
            node = pending[-1]
            if node in values:
                pending.pop()
            elif missing := [x for x in self._operands(node) if x not in values]:
                pending += reversed(missing)
            else:
                values[node] = self._compute(node, values)
        return values[root]

    def spread(self, x: Any) -> Any:
        """Triton and the interpreter hold the values of many threads as one array."""
        shape = np.shape(self.number)
        return x if np.shape(x) == shape else lax.broadcast(x, shape)

    def storable(self, x: Any, dtype: np.dtype) -> Any:
        x = self.spread(x)
        if x.dtype == BOOL:
            x = lax.select(x, self.spread(np.int32(1)), self.spread(np.int32(0)))
        return self.target.convert(x, dtype)

    def _operands(self, node: Node) -> Sequence[Node]:
        if node in self.aliases:
            return [self.aliases[node]]
        if node.op == "matmul" and _widens(node):
            return [*node.args[:2], *node.args[2].args]
        # A pack stores each entry as soon as it has computed it, which frees its register.
        return () if node.op == "pack" else node.args

    def _compute(self, node: Node, values: Values) -> Any:
        if node in self.aliases:
            return values[self.aliases[node]]
        match node.op:
            case "const":
                return np.asarray(node.key).astype(widened(node.dtype))[()]
            case "shared":
                return self._load(("shared", node.key[0]), np.int32(node.key[2]), node.dtype)
            case "load":
                return self._load(node.key, values[node.args[0]], node.dtype)
            case "table" | "stack":  # They are in memory already.
                return None
            case "pack":
                for i, entry in enumerate(node.args):
                    self._write(node, np.int32(i), self.value(entry, values))
                return self.target.fence()
            case "item":
                return self._item(node, values)
            case "matmul":
                return self._product(node, values)
            case "loop":
                return self._loop(node, values)
            case "result":
                return values[node.args[0]][node.key]
            case _:
                return _arithmetic(self.target, node, [values[x] for x in node.args])

    def _load(self, name: Any, index: Any, dtype: np.dtype) -> Any:
        return self._in_register(self.target.load(self.refs[name], index), dtype)

    def _in_register(self, x: Any, dtype: np.dtype) -> Any:
        if dtype == BOOL:
            return lax.ne(self.target.convert(x, INT), np.int32(0))
        return self.target.convert(x, widened(dtype))

    def _address(self, memory: Node, index: Any) -> Any:
        # Neighbouring threads use neighbouring addresses.
        return (index + np.int32(self.scratch.starts[memory])) * np.int32(self.count) + self.number

    def _read(self, memory: Node, index: Any) -> Any:
        if memory.op == "table":
            return self._load(("shared", memory.key.number), index, memory.dtype)
        ref = self.refs[_scratch_type(memory)]
        x = self.target.load_scratch(ref, self._address(memory, index))
        return self._in_register(x, memory.dtype)

    def _write(self, memory: Node, index: Any, x: Any) -> None:
        ref = self.refs[_scratch_type(memory)]
        self.target.store_scratch(ref, self._address(memory, index), self.storable(x, ref.dtype))

    def _item(self, node: Node, values: Values) -> Any:
        memory, index = node.args
        last = length(memory) - 1
        if index.op != "const":
            return self._read(memory, lax.min(lax.max(values[index], np.int32(0)), np.int32(last)))
        at = min(max(int(index.key), 0), last)
        if memory.op == "matmul" and not _widens(memory):
            return values[memory][at]
        return self._read(memory, np.int32(at))

    def _product(self, node: Node, values: Values) -> list[Any] | None:
        """A vector times a shared matrix. The result is in registers, or else in the scratch."""
        weights, start, vector = node.args
        matrix: Matrix = node.key

        def write_column(j: Any, _: None) -> None:
            first = values[start] + j * np.int32(matrix.column_stride)
            products = (
                values[x] * self._read(weights, first + np.int32(k * matrix.row_stride))
                for k, x in enumerate(vector.args)
            )
            self._write(node, j, sum(products, next(products)))

        def add_row(k: Any, totals: list[Any]) -> list[Any]:
            first = values[start] + k * np.int32(matrix.row_stride)
            x = self._read(vector, k)
            return [
                total + x * self._read(weights, first + np.int32(j * matrix.column_stride))
                for j, total in enumerate(totals)
            ]

        if _widens(node):
            lax.fori_loop(np.int32(0), np.int32(matrix.size), write_column, None)
            return self.target.fence()
        zeros = [self.spread(widened(node.dtype).type(0))] * matrix.size
        return lax.fori_loop(np.int32(0), np.int32(length(vector)), add_row, zeros)

    def _loop(self, node: Node, values: Values) -> list[Any]:
        """The last carries."""
        loop: Loop = node.key
        stacks = [x for x in self.scratch.starts if x.op == "stack" and x.args[0] is node]

        def inside(index: Any, carries: list[Any]) -> Values:
            return values | dict(zip(loop.carries, carries, strict=True)) | {loop.index: index}

        def step(index: Any, carries: list[Any]) -> list[Any]:
            known = inside(index, carries)
            for stack in stacks:
                row = loop.stacked[stack.key.number]
                for i, entry in enumerate(row):
                    at = index * np.int32(len(row)) + np.int32(i)
                    self._write(stack, at, self.value(entry, known))
            return [self.spread(self.value(update, known)) for update in loop.updates]

        def going(state: tuple[Any, list[Any]]) -> Any:
            assert loop.going is not None
            return self.target.agreed(self.value(loop.going, inside(*state)))

        def counted_step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return state[0] + np.int32(1), step(*state)

        carries = [self.spread(values[start]) for start in loop.starts]
        if loop.steps is None:
            return lax.while_loop(going, counted_step, (np.int32(0), carries))[1]
        carries = lax.fori_loop(np.int32(0), np.int32(loop.steps), step, carries)
        if stacks:
            self.target.fence()
        return carries


def _round(target: Target, x: Any, dtype: np.dtype) -> Any:
    """A register's value as the nearest that `dtype` has."""
    return target.convert(target.convert(x, dtype), widened(dtype))


def _arithmetic(target: Target, node: Node, args: list[Any]) -> Any:
    op, dtype = node.op, widened(node.dtype)
    if op == "select":
        shape = max((np.shape(a) for a in args), key=len)
        return lax.select(*(a if np.shape(a) == shape else lax.broadcast(a, shape) for a in args))
    source = node.args[0].dtype
    if op == "bitcast":
        return target.convert(target.bitcast(target.convert(args[0], source), node.dtype), dtype)
    # 16-bit floats are computed in 32 bits. They are rounded only before a step function, where a
    # tiny difference could change the result by a lot.
    is_step = op in (*COMPARISONS, "floor", "ceil") or (op == "convert" and not is_float(dtype))
    if is_step and is_float(source) and source.itemsize < 4:
        args = [_round(target, a, source) for a in args]
    value = target.convert(args[0], dtype) if op == "convert" else target.apply(op, *args)
    if dtype != node.dtype and (op == "convert" or not is_float(dtype)):
        return _round(target, value, node.dtype)
    return value
