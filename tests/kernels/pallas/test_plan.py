"""What the compiler decides to load, store and share."""

import collections

import jax.numpy as jnp
import pytest

from functad.codegen import CellProgram, needed
from functad.kernels import _scalarize
from functad.kernels.pallas import _backward, _forward, _plan
from functad.kernels.pallas._sites import Sites
from tests.kernels.pallas.cases import CASES, DIFFUSION, NETWORK, WIDE, Case


def plan(case):
    cell, shared, fields = case.build()
    *params, window = _scalarize.gradients(cell, [True], [True] * len(shared + fields)).values()
    (sent,) = _backward._by_offset(cell, window)
    cut = _plan.choose_cut({offset: [node] for offset, node in sent.items()})
    return cut, _plan.group([node for x in params for node in x.flat], cut)


@pytest.mark.parametrize(("case", "volumes"), [(NETWORK, 8), (DIFFUSION, 0)])
def test_only_the_narrowest_cut_is_stored(case, volumes):
    assert len(plan(case)[0]) == volumes


def test_each_hidden_unit_is_computed_by_one_kernel():
    groups = [needed(sums + stored) for sums, stored in plan(NETWORK)[1]]
    assert sum(node.op == "tanh" for nodes in groups for node in nodes) == 8


def test_a_tie_is_tested_by_the_kernel_that_found_the_largest():
    cut = plan(CASES["largest product"])[0]
    assert cut and not any(node.op == "select" and node.args[0].op == "or" for node in cut)


def test_neighbours_in_a_strip_share_loads_and_fluxes():
    cell, _, _ = DIFFUSION.build()
    (out,) = _scalarize.values(cell)
    sites = Sites(cell, (8, 8, 8), (4, 1, 1), 1)
    placed = sites.place({site: [out.item()] for site in sites.strip}, {})
    counts = collections.Counter(node.op for node in needed(placed.values()))
    assert (counts["load"], counts["exp"]) == (6 + 4 * 4, 5 + 4 * 4)


def test_unused_window_entries_are_never_loaded():
    cell, _, _ = Case(lambda x: jnp.log(x)[0, 2], (1, 1), (4, 4)).build()
    (window,) = _scalarize.gradients(cell, [True], [True]).values()
    assert [node.key[1] for node in needed(window.flat) if node.op == "field"] == [(-1, 1)]


@pytest.mark.parametrize(
    ("case", "operation", "count"),
    [
        (WIDE["two layers"].but(shared=((6, 99), (99,), (99, 6))), "matmul", 2),
        (WIDE["long loop"], "loop", 1),
        (WIDE["curve"], "item", 2),
        (NETWORK, "matmul", 0),
    ],
)
def test_only_what_is_large_stays_one_operation(case, operation, count):
    cell, _, _ = case.build()
    (out,) = _scalarize.values(cell, _forward.kept(cell))
    nodes = CellProgram(list(out.flat)).nodes()
    assert sum(node.op == operation for node in nodes) == count
    assert len(nodes) < 1000
