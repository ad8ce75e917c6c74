"""The function of one particle as a graph of scalars, for a backend that compiles it.

An input node is a `particle` or a `window`, with the key (which input, which of its entries).
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.extend import core

from functad.codegen import (
    CellProgram,
    Graph,
    Node,
    Term,
    Value,
    check_size,
    check_type,
    dense,
    hoist,
    inputs,
    scalarize,
    summands,
    table,
)
from functad.core import evaluate
from functad.kernels.particles._transfer import Role, Transfer


@dataclasses.dataclass(frozen=True, eq=False)
class Scalarized:
    """Results are keyed by their number. Shared inputs have numbers of their own, as tables."""

    spec: Transfer
    before: core.ClosedJaxpr | None  # Work on shared values alone, which gives further tables.
    rows: dict[int, list[Node]]
    windows: dict[int, list[Node]]
    sums: dict[int, Value]

    @functools.cached_property
    def terms(self) -> list[list[Term]]:
        """For each of the `sums`, what one particle adds to it."""
        return [summands(x) for x in self.sums.values()]

    @property
    def program(self) -> CellProgram:
        stored = [*self.rows.values(), *self.windows.values()]
        terms = [term for terms in self.terms for term in terms]
        return CellProgram([node for nodes in stored for node in nodes], terms)

    def tables(self, values: Sequence[Array]) -> list[Array]:
        """The shared arrays that the graph reads, from the values of all inputs."""
        shared = [
            x for x, role in zip(values, self.spec.inputs, strict=True) if role is Role.SHARED
        ]
        return shared + (evaluate(self.before, shared) if self.before else [])


def scalarized(spec: Transfer, keep: Collection[str], platform: str) -> Scalarized:
    """Raises `Unsupported`. `keep` and `platform` are as for `Graph`."""
    order = sorted(range(len(spec.inputs)), key=lambda i: spec.inputs[i] is not Role.SHARED)
    num_shared = spec.inputs.count(Role.SHARED)
    invars = [spec.jaxpr.jaxpr.invars[i] for i in order]
    info = spec.jaxpr.jaxpr.debug_info.with_unknown_names()
    jaxpr = spec.jaxpr.jaxpr.replace(invars=invars, debug_info=info)
    jaxpr = core.ClosedJaxpr(jaxpr, spec.jaxpr.consts)
    before, jaxpr = hoist(jaxpr, num_shared) or (None, jaxpr)

    # A derivative is full of constant zeros, which stand for "no derivative" whatever they meet.
    graph = Graph(strong_zeros=spec.primal is not None, keep=keep, platform=platform)
    for aval in jaxpr.in_avals:
        check_type(aval)
    own = order[num_shared:]
    shared = jaxpr.in_avals[: len(jaxpr.in_avals) - len(own)]
    args: list[Value] = [table(graph, n, aval) for n, aval in enumerate(shared)]
    args += [_entries(graph, i, spec.inputs[i], spec.jaxpr.in_avals[i]) for i in own]
    results = scalarize(graph, jaxpr, args)

    def of_role(role: Role) -> dict[int, Value]:
        return {n: x for n, x in enumerate(results) if spec.outputs[n] is role}

    return Scalarized(
        spec,
        before,
        rows={n: list(dense(x).flat) for n, x in of_role(Role.PARTICLE).items()},
        windows={n: list(dense(x).flat) for n, x in of_role(Role.GRID).items()},
        sums=of_role(Role.SHARED),
    )


def _entries(graph: Graph, number: int, role: Role, aval: Any) -> np.ndarray:
    check_size(aval.shape)
    op = "particle" if role is Role.PARTICLE else "window"
    return inputs(graph, op, [(number, entry) for entry in range(aval.size)], aval)
