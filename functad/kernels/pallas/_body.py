"""The one kernel body, and what a target must supply to launch it.

A kernel is a graph whose threads each load what they need, and store to places that no other
thread touches. Inputs are never written and outputs never read, so it needs no barriers. Sums are
kept by thread over several steps, added up by block, and finished outside in a fixed order.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.codegen import BOOL, COMPARISONS, INT, Node, Unsupported, is_float, needed, widened

LANES = 128  # Threads in the smallest block.
MAX_ELEMENTS = 2**31 - 2**20  # Offsets are 32-bit, and the last block may run past the end.
_MAX_HOISTED = 128  # More shared values than this are loaded where used, to spare registers.
_READS = ("load", "shared")
_LAX_NAMES = {op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")}

Body = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """A way to launch kernels. Grids of `tile_from` cells or more get several cells a thread."""

    tile_from: int = 2**20

    sum_span: ClassVar[int] = LANES  # How many threads' sums `store_sums` adds together.

    def lanes(self, registers: int) -> int:
        """The threads in a block, if each should keep to this many registers."""
        return LANES

    @abc.abstractmethod
    def launch(self, body: Body, blocks: int, lanes: int, outs: list[Any], *args: Any) -> Any:
        """Run `body(block, lane, *refs)` on every thread. All arrays are flat."""

    @abc.abstractmethod
    def load(self, ref: Any, index: Any) -> Any: ...

    @abc.abstractmethod
    def store(self, ref: Any, index: Any, value: Any, mask: Any) -> None: ...

    @abc.abstractmethod
    def store_sums(self, ref: Any, block: Any, lane: Any, lanes: int, sums: list[Any]) -> None:
        """Add each over `sum_span` threads, and store the totals as one row of a table."""

    def apply(self, op: str, *args: Any) -> Any:
        return getattr(lax, _LAX_NAMES.get(op, op))(*args)

    def convert(self, x: Any, dtype: np.dtype) -> Any:
        return lax.convert_element_type(x, dtype)

    def bitcast(self, x: Any, dtype: np.dtype) -> Any:
        return lax.bitcast_convert_type(x, dtype)

    def check(self, nodes: Sequence[Node]) -> None:  # noqa: B027
        """Raise `Unsupported` for an operation that this target lacks."""


@dataclasses.dataclass
class Kernel:
    """The work of one thread for one step, in terms of its number: a leaf called "thread"."""

    threads: int
    steps: int
    lanes: int
    outputs: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    # Which output, where in it, the value, and whether to store it.
    stores: list[tuple[int, Node, Node, Node]] = dataclasses.field(default_factory=list)
    # Each running sum, as a leaf, and its value after this step.
    sums: dict[Node, Node] = dataclasses.field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return needed([*(n for _, *nodes in self.stores for n in nodes), *self.sums.values()])

    @property
    def hoisted(self) -> list[Node]:
        """What is computed once, before the steps."""
        uniform = [node for node in self.nodes if node.uniform and self.steps > 1]
        return uniform if sum(node.op == "shared" for node in uniform) <= _MAX_HOISTED else []


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise Unsupported(
            f"an array of shape {tuple(shape)} is too large for the 32-bit offsets of a Pallas "
            "kernel. Split the grid with `fd.tiled`, or shard it over devices"
        )


def _stored(dtype: Any) -> np.dtype:
    return np.dtype(np.int8) if dtype == BOOL else np.dtype(dtype)


def _round(target: Target, x: Any, dtype: np.dtype) -> Any:
    """A register's value as the nearest that `dtype` has."""
    return target.convert(target.convert(x, dtype), widened(dtype))


def _emit(target: Target, node: Node, args: list[Any], refs: dict[Any, Any]) -> Any:
    op, dtype = node.op, widened(node.dtype)
    if op == "const":
        return np.asarray(node.key).astype(dtype)[()]
    if op in ("shared", "load"):
        if op == "shared":
            value = target.load(refs["shared", node.key[0]], np.int32(node.key[2]))
        else:
            value = target.load(refs[node.key], args[0])
        if dtype == BOOL:
            return lax.ne(target.convert(value, INT), np.int32(0))
        return target.convert(value, dtype)
    if op == "select":
        shape = max((np.shape(a) for a in args), key=len)
        return lax.select(*(a if np.shape(a) == shape else lax.broadcast(a, shape) for a in args))
    source = node.args[0].dtype
    if op == "bitcast":
        return target.convert(target.bitcast(target.convert(args[0], source), node.dtype), dtype)
    # 16-bit floats are computed in 32 bits, and rounded only where a jump depends on the value.
    jumps = op in (*COMPARISONS, "floor", "ceil") or (op == "convert" and not is_float(dtype))
    if jumps and is_float(source) and source.itemsize < 4:
        args = [_round(target, a, source) for a in args]
    value = target.convert(args[0], dtype) if op == "convert" else target.apply(op, *args)
    if dtype != node.dtype and (op == "convert" or not is_float(dtype)):
        return _round(target, value, node.dtype)
    return value


def run(kernel: Kernel, arrays: dict[Any, Any], target: Target) -> tuple[list[Any], Any]:
    """Launch a kernel on the arrays that it names: its outputs, and a vector of its sums."""
    nodes, sums = kernel.nodes, kernel.sums
    target.check(nodes)
    names = [n.key if n.op == "load" else (n.op, n.key[0]) for n in nodes if n.op in _READS]
    names = list(dict.fromkeys(names))
    blocks = -(-kernel.threads // (kernel.lanes * kernel.steps))
    types = list(kernel.outputs)
    if sums:
        total = max((s.dtype for s in sums), key=lambda dtype: dtype.itemsize)
        rows = blocks * kernel.lanes // target.sum_span
        types.append(jax.ShapeDtypeStruct((rows, len(sums)), total))
    for x in (*types, *(arrays[name] for name in names)):
        check_size(x.shape)

    def stencil(block: Any, lane: Any, *refs: Any) -> None:
        in_refs, out_refs = dict(zip(names, refs, strict=False)), refs[len(names) :]
        spread = lambda x: x if np.shape(x) == lane.shape else lax.broadcast(x, lane.shape)

        def evaluate(nodes: list[Node], env: dict[Any, Any]) -> dict[Any, Any]:
            for node in nodes:
                if node.op == "thread":
                    env[node] = env["thread"]
                elif node not in env:
                    env[node] = _emit(target, node, [env[a] for a in node.args], in_refs)
            return env

        outer = evaluate(kernel.hoisted, {})

        def step(i: Any, carry: list[Any]) -> list[Any]:
            thread = (block * np.int32(kernel.steps) + i) * np.int32(kernel.lanes) + lane
            env = evaluate(
                nodes, {**outer, **dict(zip(sums, carry, strict=True)), "thread": thread}
            )
            for out, *operands in kernel.stores:
                index, value, mask = (spread(env[node]) for node in operands)
                if value.dtype == BOOL:
                    value = lax.select(value, spread(np.int32(1)), spread(np.int32(0)))
                target.store(out_refs[out], index, target.convert(value, out_refs[out].dtype), mask)
            return [spread(env[node]) for node in sums.values()]

        carry = [jnp.zeros(lane.shape, s.dtype) for s in sums]
        if kernel.steps == 1:
            carry = step(np.int32(0), carry)
        else:
            carry = lax.fori_loop(np.int32(0), np.int32(kernel.steps), step, carry)
        if carry:
            carry = [target.convert(x, out_refs[-1].dtype) for x in carry]
            target.store_sums(out_refs[-1], block, lane, kernel.lanes, carry)

    flat = [jax.ShapeDtypeStruct((t.size,), _stored(t.dtype)) for t in types]
    inputs = [jnp.ravel(arrays[name]).astype(_stored(arrays[name].dtype)) for name in names]
    outs = target.launch(stencil, blocks, kernel.lanes, flat, *inputs)
    outs = [x.reshape(t.shape).astype(t.dtype) for x, t in zip(outs, types, strict=True)]
    return (outs[:-1], outs[-1].sum(0)) if sums else (outs, None)
