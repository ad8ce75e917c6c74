"""Visit the nodes of a batch of trees in an order in which children come before their parents.

A *level* is all the nodes of one height, in all trees. They do not depend on each other, so they
can run as one matrix. But levels differ in size, and a compiled loop has one shape. So a level is
cut into *chunks* of a fixed width, and a `while` loop takes one chunk a step for as many steps as
this batch needs. There are two widths: wide chunks for the crowded levels near the leaves, and
narrow ones for the few nodes at the top of a deep tree.

A chunk also has a capacity for each list in its nodes, the list of children among them. It ends
early if one is full. The wide chunk has room for any one node.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import default_platform
from functad.seq._columns import Array, Lists, arange, at, gather, is_lists, order_of, round_up
from functad.tree import PyTree, flatten

T = TypeVar("T")

# The least and the greatest width. Below the least, a step of a small network is mostly the loop's
# own cost, which on an accelerator is that of launching its kernels.
_CPU_WIDTHS = (32, 512)
_ACCELERATOR_WIDTHS = (2048, 32768)
_STEPS = 16  # A wide chunk holds this share of the nodes, which bounds the padding of a level.
_ROOM = 2  # Lists get this many times their mean load, since half of the nodes may be leaves.


class Shape(NamedTuple):
    """The shape of a chunk."""

    width: int
    capacities: tuple[int, ...]
    """For each list in a node, in the order in which `gather` meets them."""

    def chunk(self, nodes: PyTree, slots: Array, valid: Array) -> PyTree:
        capacities = iter(self.capacities)

        def next_list(old: Lists, lengths: Array) -> tuple[int, int]:
            capacity = next(capacities)
            return capacity, max(min(capacity, old.longest), 1)

        return gather(nodes, slots, valid, next_list)


def _inner_lists(values: PyTree) -> list[Lists]:
    return [x for x in flatten(values, is_lists)[0] if is_lists(x)]


def _bounds(values: PyTree, count: int = 1) -> Iterator[tuple[int, int]]:
    """For each list in the nodes, its capacity, and the most elements that `count` nodes have."""
    for lists in _inner_lists(values):
        most = min(count * lists.longest, lists.capacity)
        yield lists.capacity, most
        yield from _bounds(lists.values, most)


def shapes_for(nodes: PyTree, capacity: int) -> list[Shape]:
    """The shapes of the chunks of a column of nodes, widest first."""

    def shape(width: int, at_least: int) -> Shape:
        capacities = [
            max(min(round_up(_ROOM * width * total // capacity), most), needed, 1)
            for (total, most), (_, needed) in zip(
                _bounds(nodes, width), _bounds(nodes, at_least), strict=True
            )
        ]
        return Shape(width, tuple(capacities))

    least, greatest = _CPU_WIDTHS if default_platform() == "cpu" else _ACCELERATOR_WIDTHS
    width = min(round_up(capacity // _STEPS), greatest)
    wide = shape(max(width, min(least, capacity)), at_least=1)
    narrow = shape(min(least, capacity), at_least=0)
    worth_compiling = wide.width + sum(wide.capacities) > 3 * (least + sum(narrow.capacities))
    return [wide, narrow] if worth_compiling else [wide]


class Order(NamedTuple):
    """The slots in the order of a visit, with what decides where a chunk ends."""

    slots: jax.Array
    heights: jax.Array
    """Of each of the `slots`, or -1 for one that is not to be visited."""
    loads: list[jax.Array]
    """For each list in a node, how many elements each of the `slots` has."""

    def reversed(self) -> "Order":
        return jax.tree.map(jnp.flip, self)


def _loads(values: PyTree, bounds: Array) -> Iterator[Array]:
    for lists in _inner_lists(values):
        inner = at(lists.offsets, bounds)
        yield inner[1:] - inner[:-1]
        yield from _loads(lists.values, inner)


def by_height(entries: Lists, live: Array) -> Order:
    """The slots of a column of trees from the lowest up. Those that are not live come first."""
    count = entries.capacity
    heights = jnp.where(live, entries.values.height, -1)
    slots = order_of(heights + 1, entries.longest)
    loads = _loads(entries.values.node, arange(count + 1))
    return Order(slots, at(heights, slots), [at(load, slots) for load in loads])


Visit = Callable[[int, jax.Array, jax.Array, T], T]
"""`visit(number of the shape, slots, valid, state)` gives the state after one chunk."""


def sweep_up(order: Order, shapes: Sequence[Shape], visit: Visit[T], state: T, lowest: int) -> T:
    """Visit the nodes of height `lowest` or more, children first."""
    start = jnp.sum(order.heights < lowest, dtype=np.int32)
    return _sweep(order, shapes, visit, state, start, len(order.slots))


def sweep_down(order: Order, shapes: Sequence[Shape], visit: Visit[T], state: T) -> T:
    """Visit the nodes that have children, parents first."""
    stop = jnp.sum(order.heights > 0, dtype=np.int32)
    return _sweep(order.reversed(), shapes, visit, state, jnp.int32(0), stop)


def _sweep(
    order: Order,
    shapes: Sequence[Shape],
    visit: Visit[T],
    state: T,
    start: jax.Array,
    stop: jax.Array | int,
) -> T:
    crowd = 2 * shapes[-1].width  # A level with more nodes than this takes a wide chunk.
    order = jax.tree.map(
        lambda x: jnp.pad(x, (0, shapes[0].width + crowd), constant_values=-1), order
    )

    def is_due(number: int, position: jax.Array) -> jax.Array:
        """Whether the next chunk has this shape."""
        if len(shapes) == 1:
            return position < stop
        crowded = at(order.heights, position + crowd) == at(order.heights, position)
        for load, capacity in zip(order.loads, shapes[1].capacities, strict=True):
            crowded |= at(load, position) > capacity
        return (position < stop) & (crowded if number == 0 else ~crowded)

    def step(number: int, position: jax.Array, state: T) -> tuple[jax.Array, T]:
        shape = shapes[number]
        ahead = jax.tree.map(lambda x: jax.lax.dynamic_slice(x, [position], [shape.width]), order)
        valid = is_due(number, position) & (ahead.heights == ahead.heights[0])
        for load, capacity in zip(ahead.loads, shape.capacities, strict=True):
            valid &= jnp.cumsum(load) <= capacity
        return position + jnp.sum(valid, dtype=np.int32), visit(number, ahead.slots, valid, state)

    # A loop for each shape, since a `cond` in one loop would copy the state at every step.
    def each_shape(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        for n in range(len(shapes)):
            carry = jax.lax.while_loop(
                lambda c, n=n: _in_any_example(is_due(n, c[0])), lambda c, n=n: step(n, *c), carry
            )
        return carry

    if len(shapes) == 1:
        return each_shape((start, state))[1]
    return jax.lax.while_loop(lambda c: _in_any_example(c[0] < stop), each_shape, (start, state))[1]


@jax.custom_batching.custom_vmap
def _in_any_example(condition: jax.Array) -> jax.Array:
    """The condition. Under `vmap` it is shared, or each step would select among whole states."""
    return condition


@_in_any_example.def_vmap
def _any(size: int, batched: Sequence[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_example(jnp.any(condition)), False
