"""The body that every kernel has, whichever target launches it.

A kernel is a graph whose threads each load what they need, and store to addresses that no other
thread touches, so threads never wait for each other. A sum over cells is kept in a register of each
thread over several steps, added up by block, and finished by XLA in a fixed order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from functad.codegen import BOOL, CellProgram, Node, Unsupported, needed
from functad.kernels.pallas._target import BLOCK, Target
from functad.kernels.pallas._thread import Scratch, Thread, Values

MAX_ELEMENTS = 2**31 - 2**20  # Offsets are 32-bit, and the last block may run past the end.
_MAX_HOISTED = 128  # More shared values than this are loaded where used, to spare registers.


class Store(NamedTuple):
    output: int
    address: Node
    value: Node
    mask: Node


@dataclasses.dataclass
class Kernel:
    """The work of one thread for one step, in terms of its number: a leaf called "thread"."""

    threads: int
    steps: int
    outputs: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    stores: list[Store] = dataclasses.field(default_factory=list)
    # Each running sum, as a leaf, and its value after this step.
    sums: dict[Node, Node] = dataclasses.field(default_factory=dict)
    # Leaves that stand for a node of the cell's own graph, and the cell's inputs that stand for
    # loads. Through these a kernel runs a program with loops and arrays without copying it.
    aliases: dict[Node, Node] = dataclasses.field(default_factory=dict)

    @property
    def stored(self) -> list[Node]:
        return [node for _, *operands in self.stores for node in operands]

    @property
    def nodes(self) -> list[Node]:
        return needed([*self.stored, *self.sums.values()])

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


def _in_memory(dtype: Any) -> np.dtype:
    return np.dtype(np.int8) if dtype == BOOL else np.dtype(dtype)


def _arrays_read(nodes: Sequence[Node]) -> list[Any]:
    reads = (node for node in nodes if node.op in ("load", "shared", "table"))
    return list(dict.fromkeys(n.key if n.op == "load" else ("shared", n.key[0]) for n in reads))


def run(kernel: Kernel, arrays: dict[Any, Any], target: Target) -> tuple[list[Any], Any]:
    """Launch a kernel on the arrays that it names: its outputs, and a vector of its sums."""
    nodes, sums = kernel.nodes, kernel.sums
    aliased = CellProgram(list(kernel.aliases.values())).nodes()
    target.check([*nodes, *aliased])
    names = _arrays_read([*nodes, *aliased])
    blocks = -(-kernel.threads // (BLOCK * kernel.steps))
    launched = blocks * BLOCK
    scratch = Scratch.of(aliased)
    types = list(kernel.outputs)
    if sums:
        total = max((s.dtype for s in sums), key=lambda dtype: dtype.itemsize)
        types.append(jax.ShapeDtypeStruct((launched // target.sum_span, len(sums)), total))
    buffers = [jax.ShapeDtypeStruct((n, launched), dtype) for dtype, n in scratch.sizes.items()]
    for x in (*types, *buffers, *(arrays[name] for name in names)):
        check_size(x.shape)

    def stencil(block: Any, in_block: Any, *refs: Any) -> None:
        out_refs, scratch_refs = refs[len(names) :][: len(types)], refs[len(names) + len(types) :]
        named_refs = dict(zip(names, refs, strict=False))
        named_refs |= dict(zip(scratch.sizes, scratch_refs, strict=True))
        size = np.int32(BLOCK)
        number = block * size + in_block if buffers else in_block
        thread = Thread(target, named_refs, number, launched, scratch, kernel.aliases)
        before: Values = {}
        for node in kernel.hoisted:
            thread.value(node, before)

        def step(i: Any, carry: list[Any]) -> list[Any]:
            values = before | dict(zip(sums, carry, strict=True))
            for node in nodes:
                if node.op == "thread":
                    values[node] = (block * np.int32(kernel.steps) + i) * size + in_block
            # A plain graph was built in an order that keeps few values live. A program with arrays
            # has many results, so each is computed just before it is stored.
            for node in () if kernel.aliases else nodes:
                thread.value(node, values)
            for store in kernel.stores:
                ref = out_refs[store.output]
                value = thread.storable(thread.value(store.value, values), ref.dtype)
                address = thread.spread(thread.value(store.address, values))
                target.store(ref, address, value, thread.spread(thread.value(store.mask, values)))
            return [thread.spread(thread.value(node, values)) for node in sums.values()]

        carry = [jnp.zeros(in_block.shape, s.dtype) for s in sums]
        if kernel.steps == 1:
            carry = step(np.int32(0), carry)
        else:
            carry = lax.fori_loop(np.int32(0), np.int32(kernel.steps), step, carry)
        if carry:
            carry = [target.convert(x, out_refs[-1].dtype) for x in carry]
            target.store_sums(out_refs[-1], block, in_block, carry)

    flat = [jax.ShapeDtypeStruct((t.size,), _in_memory(t.dtype)) for t in (*types, *buffers)]
    inputs = [jnp.ravel(arrays[name]).astype(_in_memory(arrays[name].dtype)) for name in names]
    outs = target.launch(stencil, blocks, flat, *inputs)
    outs = [x.reshape(t.shape).astype(t.dtype) for x, t in zip(outs, types, strict=False)]
    return (outs[:-1], outs[-1].sum(0)) if sums else (outs, None)
