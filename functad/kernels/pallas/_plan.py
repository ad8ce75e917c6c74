"""The choices that affect only speed.

They are which values to store for the backward pass (the *cut*: see `_backward.py`), which sums
share a kernel, and how many cells a thread takes (its *strip*: see `_sites.py`).
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from functad.codegen import BOOL, LIBRARY, Node, is_float, needed
from functad.kernels._cell import Cell
from functad.kernels.pallas._body import MAX_ELEMENTS, Kernel
from functad.kernels.pallas._sites import Offset, Sites
from functad.kernels.pallas._target import Target

MAX_SUMS = 64  # Running sums that a thread keeps in registers.
_STORE_COST = 120  # Writing a value and reading it back takes as long as this many operations.
_STRIP_NODES = 5_000  # A larger kernel gets a smaller strip.
_ENOUGH_LOADS = 8  # For each thread, to keep the memory busy.
_REGISTERS = 255  # The most that a thread can have.
_FROM_STRUCTURES = ("item", "result")  # The operations that read an array, or a loop's result.
_SPARE = 32  # Registers for addresses, and for loads issued ahead.


def cost(nodes: Sequence[Node]) -> int:
    """About how many instructions a cell spends on these."""
    weight = lambda node: 12 if node.op in LIBRARY else 3 if not node.args else 1
    return sum(weight(node) for node in nodes if not node.uniform)


def _users(roots: dict[Offset, list[Node]], stop: set[Node]) -> collections.Counter[Node]:
    """For how many neighbours each node is computed."""
    return collections.Counter(n for nodes in roots.values() for n in needed(nodes, stop))


def choose_cut(roots: dict[Offset, list[Node]]) -> list[Node]:
    """The values to store at each cell, so that its neighbours need not each compute them again.

    `roots` has the cotangents that the cell sends to each offset. The candidates are the last
    values that several offsets have in common: for a network, its hidden layer's cotangents.
    """
    users = _users(roots, set())
    everything = list(dict.fromkeys(n for nodes in roots.values() for n in nodes))
    computed = lambda node: bool(node.args) and not node.uniform
    last = {a for node, n in users.items() if n == 1 for a in node.args} | set(everything)
    cut = {node for node in last if users[node] > 1 and computed(node)}

    # Drop a candidate if computing it again costs less than storing it. Later values are judged
    # first, since dropping one makes more neighbours need the values that it is computed from.
    users = _users(roots, cut)
    for node in sorted(cut, key=lambda node: -node.id):
        cut.remove(node)
        behind = needed([node], cut)
        work = cost([n for n in behind if n not in cut])
        if work * max(users[node] - 1, 0.5) > _STORE_COST:
            cut.add(node)
        else:
            users.update({n: users[node] for n in behind if n in cut})

    # A neighbour never runs a loop, a lookup or a matrix product again.
    cut |= {node for node in needed(everything, cut) if node.op in _FROM_STRUCTURES}

    # Two kernels may round one expression differently, so a test such as `x * w == largest` must
    # be made by the kernel that found `largest`.
    if cut:
        for node in needed(everything, cut):
            if node.op == "eq" and is_float(node.args[0].dtype) and all(map(computed, node.args)):
                cut |= {node} if node.args[0] is not node.args[1] else set()
    kept = [node for node in needed(everything, cut) if node in cut]
    whole = [node for node in everything if computed(node) or is_wide([node])]
    return kept if len(kept) < len(whole) else whole


def is_wide(roots: Sequence[Node]) -> bool:
    """Whether the nodes come from a loop, a lookup or a matrix product."""
    return any(node.op in _FROM_STRUCTURES for node in needed(roots))


def group(sums: Sequence[Node], cut: Sequence[Node]) -> list[tuple[list[Node], list[Node]]]:
    """Share out the sums and the stored values among kernels that repeat little work."""
    if len(sums) <= MAX_SUMS:
        return [(list(sums), list(cut))] if sums or cut else []
    # For each node, the operations that it needs, as the bits of an integer.
    cones: dict[Node, int] = {}
    for i, node in enumerate(needed([*sums, *cut])):
        cones[node] = 1 << i if node.args else 0
        for arg in node.args:
            cones[node] |= cones[arg]
    extra = lambda node, done: (cones[node] & ~done).bit_count()

    groups: list[tuple[list[Node], list[Node]]] = []
    work: list[int] = []
    left = sorted(sums, key=lambda node: -cones[node].bit_count())
    while left:
        # Take a sum and those that need little further work, such as all for one hidden unit.
        family = [node for node in left if extra(node, cones[left[0]]) <= 4][:MAX_SUMS]
        if not groups or len(groups[-1][0]) + len(family) > MAX_SUMS:
            groups.append(([], []))
            work.append(0)
        groups[-1][0].extend(family)
        for node in family:
            work[-1] |= cones[node]
        left = [node for node in left if node not in family]
    for node in cut:
        groups[min(range(len(work)), key=lambda i: extra(node, work[i]))][1].append(node)
    return groups


def pack(stored: Sequence[Node], grid: Offset) -> list[list[Node]]:
    """Stored values as the channels of a few arrays, so that one load brings several."""
    width = min(4, MAX_ELEMENTS // math.prod(grid))
    by_type = collections.defaultdict(list)
    for node in stored:
        by_type[node.dtype].append(node)
    return [same[i : i + width] for same in by_type.values() for i in range(0, len(same), width)]


def live_values(kernel: Kernel) -> int:
    """The most values that a thread holds at once, if it computes them in the order given."""
    nodes = kernel.nodes
    kept = {*kernel.sums.values(), *kernel.hoisted, *kernel.stored}
    uses = collections.Counter(arg for node in nodes for arg in node.args)
    ends = dict.fromkeys(kept, len(nodes))
    change = [0] * (len(nodes) + 1)
    for i, node in reversed(list(enumerate(nodes))):
        # A product that is used once becomes part of a multiply-add, and needs no register.
        fused = node.op == "mul" and uses[node] == 1 and node not in kept
        for arg in node.args:
            ends[arg] = max(ends.get(arg, 0), ends[node] if fused else i)
        if node.op != "const" and node.dtype != BOOL and not fused:
            size = max(node.dtype.itemsize // 4, 1)
            change[0 if node.op == "sum" or (node.uniform and node in kept) else i] += size
            change[ends[node]] -= size
    return max(itertools.accumulate(change))


def _loads(kernel: Kernel) -> int:
    return sum(node.op == "load" for node in kernel.nodes)


def in_strips(
    cell: Cell, grid: Offset, target: Target, fill: Callable[[Sites], None], num_sums: int = 0
) -> Kernel:
    """The kernel that `fill` makes, with the largest strip whose values stay in registers."""

    # More steps leave fewer partial sums to add and to store. But they spread the running blocks
    # over the grid, and then a neighbour's plane is no longer in the cache when it is read again.
    steps = min(max(num_sums // 4, 1), 16)

    @functools.cache
    def attempt(cells: int) -> Kernel:
        fill(sites := Sites(cell, grid, (cells, *(1 for _ in grid[1:])), steps))
        return sites.kernel

    single = attempt(1)
    # A strip lies along the first axis; with only one axis, that would scatter a warp's loads.
    if math.prod(grid) < target.strips_from or len(grid) == 1:
        return single
    # A strip shares loads, or keeps more in flight. If it does neither, it only takes registers.
    if _loads(single) >= _ENOUGH_LOADS and _loads(attempt(2)) == 2 * _loads(single):
        return single
    most = min(grid[0], _STRIP_NODES // len(single.nodes))
    kernels = (attempt(cells) for cells in (4, 2) if cells <= most)
    return next((k for k in kernels if live_values(k) + _SPARE <= _REGISTERS), single)
