"""Find costly values that neighbouring cells would each compute, so that only one of them does.

The flux through a face is the same for the cells on both sides, and `exp(window)` computes each
entry's exponential once for every window that holds it. Such nodes are the same expression at
another offset. The kernel computes it once for each cell, into a ring, and reads it like a field.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from functad.codegen import COMMUTATIVE, CellProgram, Node, instructions_of
from functad.kernels.native._cuts import Offset

_HALO = 1.2  # About how many more cells than a block has need a common value.
_WORTHWHILE = 0.92


class Common(NamedTuple):
    """A value that each cell computes as `node`, but reading `shift` further along each axis.

    Each node in `uses` equals that value at an offset, which is not positive on any axis. So the
    value is ready when a sweep over the planes reaches a cell that uses it.
    """

    node: Node
    shift: Offset
    uses: dict[Node, Offset]


class _Form(NamedTuple):
    """Nodes with the same `kind` are one expression, moved by the difference of their anchors."""

    kind: int
    anchor: Offset
    cost: int


def common_values(program: CellProgram, offset_of: Callable[[Node], Offset]) -> list[Common]:
    nodes = program.nodes()
    forms = _forms(nodes, offset_of)

    def work(found: Sequence[Common]) -> float:
        uses = frozenset(node for common in found for node in common.uses)
        once = CellProgram([common.node for common in found]).work() + 2 * len(found)
        return CellProgram(program.outputs, program.sums, uses).work() + _HALO * once

    # Going back, a cell often needs all that it makes of a costly value, and each would be stored.
    choices = [_choose(program, nodes, forms, cheapest) for cheapest in (1, 3)]
    best = min(choices, key=work)
    return best if best and work(best) < _WORTHWHILE * program.work() else []


def _choose(
    program: CellProgram, nodes: Sequence[Node], forms: dict[Node, _Form], cheapest: int
) -> list[Common]:
    """The largest expressions that pay, among those whose last step costs at least `cheapest`."""
    live = set(program.roots())
    live.update(root for node in nodes if node.op == "loop" for root in node.key.roots())

    def pays(group: Sequence[Node]) -> bool:
        node = group[0]
        if node not in forms or node.op in ("pack", "matmul") or instructions_of(node) < cheapest:
            return False
        return (len(group) - _HALO) * forms[node].cost > 1.5 * len(group) + 3

    groups: list[list[Node]] = []
    # Nodes of one kind have one depth, and all their users are deeper.
    ordered = sorted(nodes, key=lambda n: (-n.depth, forms[n].kind if n in forms else -1))
    for _, same in itertools.groupby(ordered, lambda n: forms[n].kind if n in forms else n):
        used = [node for node in same if node in live]
        if used and pays(used):
            groups.append(used)
        else:
            live.update(arg for node in used for arg in node.args)
    # A cheap step from values that the cell has anyway is not worth a ring.
    groups = [g for g in groups if instructions_of(g[0]) > 2 or not _has_operands(g, live)]
    return [_common(group, forms) for group in groups]


def _has_operands(group: Sequence[Node], live: set[Node]) -> bool:
    return all(a in live or a.uniform for node in group for a in node.args)


def _forms(nodes: Sequence[Node], offset_of: Callable[[Node], Offset]) -> dict[Node, _Form]:
    """The form of each node that is made only of fields and uniform values."""
    forms: dict[Node, _Form] = {}
    kinds: dict[Hashable, int] = {}
    for node in nodes:
        varying = [arg for arg in node.args if not arg.uniform]
        if node.op == "field":
            name: Hashable = node.key[0], node.key[2]
            anchor, cost = offset_of(node), 0
        elif varying and not node.loops and node.op != "loop" and all(a in forms for a in varying):
            anchor = min(forms[arg].anchor for arg in varying)
            operands = [
                (-1, (a.id,)) if a.uniform else (forms[a].kind, _minus(forms[a].anchor, anchor))
                for a in node.args
            ]
            operands = sorted(operands) if node.op in COMMUTATIVE else operands
            name = node.op, node.dtype, node.key, *operands
            cost = min(instructions_of(node) + sum(forms[a].cost for a in set(varying)), 1000)
        else:
            continue
        forms[node] = _Form(kinds.setdefault(name, len(kinds)), anchor, cost)
    return forms


def _common(group: Sequence[Node], forms: dict[Node, _Form]) -> Common:
    corner = np.max([forms[node].anchor for node in group], 0).tolist()
    uses = {node: _minus(forms[node].anchor, corner) for node in group}
    last = max(group, key=uses.__getitem__)
    return Common(last, _minus(corner, forms[last].anchor), uses)


def _minus(a: Sequence[int], b: Sequence[int]) -> Offset:
    return tuple(x - y for x, y in zip(a, b, strict=True))
