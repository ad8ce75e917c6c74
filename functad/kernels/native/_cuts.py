"""Choose what the backward pass stores for each cell, for its neighbours to collect.

A cell's vjp gives one number for each window entry that it read. Many are the same number times a
shared factor: all of them are, for a linear stencil. So we store only the *cuts*, which are the
nodes left after taking off shared factors and short sums, and apply the factors when collecting.

Where the entries have little in common, as in a network, there would be a cut for each. Cells then
*deposit* them instead: they add them to the rows that they belong to. A vector cannot cheaply be
added at a shift along the row, so each shift has a row of its own, and collecting joins those.
"""

from collections.abc import Mapping
from typing import NamedTuple

from functad.codegen import Node

Offset = tuple[int, ...]

_STORE = 2.5  # What storing a cut costs, in loads.
_DEPOSIT = 1.5


class Tap(NamedTuple):
    """A cell's `cut`, times the uniform `factor`, goes to the cell at `offset` from it."""

    cut: Node
    factor: Node
    offset: Offset


class Deposit(NamedTuple):
    """A cell adds `node` to the gradient of the cell at `offset` from it."""

    node: Node
    offset: Offset


def routes(
    gradient: Mapping[tuple[Offset, int], Node],
) -> tuple[dict[int, list[Tap]], dict[int, list[Deposit]]]:
    """For each channel of a field its taps, or else its deposits, whichever cost less.

    `gradient` has a node for each offset and channel.
    """

    def with_sums_of(most: int) -> dict[int, list[Tap]]:
        found: dict[int, list[Tap]] = {}
        for (offset, channel), node in gradient.items():
            terms = _terms(node, node.like(1), most, 6)
            found.setdefault(channel, []).extend(Tap(*term, offset) for term in terms)
        return found

    def cost(choice: dict[int, list[Tap]]) -> float:
        every = [tap for channel in choice.values() for tap in channel]
        return len(every) + _STORE * len({tap.cut for tap in every})

    taps = min(map(with_sums_of, (1, 2, 3, 4)), key=cost)
    shifts = {(channel, offset[-1]) for offset, channel in gradient}
    if cost(taps) <= _DEPOSIT * len(gradient) + (1 + _STORE) * len(shifts):
        return taps, {}
    deposits: dict[int, list[Deposit]] = {}
    for (offset, channel), node in gradient.items():
        deposits.setdefault(channel, []).append(Deposit(node, offset))
    return {}, deposits


def _terms(node: Node, factor: Node, most: int, depth: int) -> list[tuple[Node, Node]]:
    """`node * factor` as a sum of at most `most` cuts, each with its factor."""
    whole = [(node, factor)]
    if not depth or node.uniform:
        return whole
    if node.op == "neg":
        return _terms(node.args[0], factor.apply("neg"), most, depth - 1)
    if node.op == "mul" and any(a.uniform for a in node.args):
        varying, shared = sorted(node.args, key=lambda a: a.uniform)
        return _terms(varying, factor * shared, most, depth - 1)
    if node.op in ("add", "sub") and most > 1:
        sign = factor if node.op == "add" else factor.apply("neg")
        parts = [
            _terms(a, f, most, depth - 1) for a, f in zip(node.args, (factor, sign), strict=True)
        ]
        return parts[0] + parts[1] if sum(map(len, parts)) <= most else whole
    return whole
