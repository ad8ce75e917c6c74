"""The kernels in the interpreter: right numbers, and every address checked."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from functad.kernels import pallas
from functad.kernels.pallas import _plan, _sites, _wide
from tests.kernels.pallas.cases import CASES, PRODUCT, SMALL_NETWORK, WIDE, Case, check
from tests.kernels.pallas.checked import Checked
from tests.kernels.reference import BOUNDARIES
from tests.sampling import how_many

pytestmark = pytest.mark.cpu


def check_everything(case, wanted=None, **options):
    target = Checked(**options)
    check(case, target, wanted)
    target.verify(runs=2)


@pytest.mark.parametrize("name", CASES)
def test_cells_agree_with_plain_jax(name):
    check(CASES[name], pallas.INTERPRET)


@pytest.mark.parametrize("name", WIDE)
def test_wide_cells_agree_with_plain_jax(name, kept_products):
    check(WIDE[name], pallas.INTERPRET)


def test_a_computed_index_stays_inside_its_table_or_its_own_scratch():
    def cell(table, x):
        at = (x[0] * 9).astype(int)
        return table[at] * jnp.take(x, at, mode="clip")

    check_everything(Case(cell, (2,), shared=((7,),), boundary="wrap"))


def test_a_wide_cell_in_several_batches(monkeypatch, kept_products):
    monkeypatch.setattr(_wide, "MAX_NUMBERS", 1)  # The smallest batch: one block of threads.
    check(WIDE["two layers"].but(grid=(301,), dtype=jnp.bfloat16), pallas.INTERPRET)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_strips_on_a_grid_that_they_do_not_divide(boundary):
    dense = PRODUCT.but(radius=(1, 1), grid=(7, 67), shared=((3, 3),), boundary=boundary)
    check_everything(dense, strips_from=0)


@settings(max_examples=how_many(4, 12))
@given(st.data())
def test_random_cells_grids_radii_and_boundaries(data):
    radius = tuple(data.draw(st.lists(st.integers(0, 2), min_size=1, max_size=3)))
    boundary = data.draw(st.sampled_from(BOUNDARIES))
    grid = tuple(data.draw(st.integers(r + 1 if boundary == "reflect" else 1, 7)) for r in radius)
    entries = st.tuples(*(st.integers(0, 2 * r) for r in radius))
    a, b, c = data.draw(st.tuples(entries, entries, entries))
    fun = data.draw(st.sampled_from([jnp.sin, jnp.square, jax.nn.softplus]))
    cell = lambda w, x: fun(w[0] * (x[a] - x[b])) * x[c] + w[1]
    case = Case(cell, radius, grid, boundary, shared=((2,),))
    check_everything(case, strips_from=data.draw(st.sampled_from([0, 2**20])))


@pytest.mark.parametrize(
    ("boundary", "radius", "grid"),
    [
        ("edge", (3,), (2,)),
        ("wrap", (3,), (2,)),
        ("reflect", (3,), (4,)),
        ("symmetric", (5,), (2,)),
        (("wrap", (2.0, "symmetric")), (1, 2), (2, 3)),
        ("reflect", (2, 0, 1), (3, 2, 2)),
        ("edge", (1, 1, 1), (2, 1, 3)),
    ],
)
def test_windows_as_wide_as_the_grid(boundary, radius, grid):
    weights = np.random.default_rng(0).standard_normal([2 * r + 1 for r in radius], np.float32)
    check_everything(Case(lambda x: (weights * x).sum(), radius, grid, boundary))


def test_sums_and_stored_values_shared_among_several_kernels(monkeypatch):
    monkeypatch.setattr(_plan, "MAX_SUMS", 12)
    check_everything(SMALL_NETWORK.but(grid=(9, 70)))


@pytest.mark.parametrize("wanted", list(itertools.permutations([True, False])))
def test_only_wanted_gradients_are_returned(wanted):
    check_everything(PRODUCT, list(wanted))


def test_float64(x64):
    check_everything(PRODUCT.but(dtype=np.float64, grid=(300,)))


def test_bfloat16_is_summed_in_float32():
    case = Case(lambda a, x: a + x[0], (0,), (4096,), shared=((),), dtype=jnp.bfloat16)
    cell, shared, fields = case.build()
    ones = [jnp.ones(4096, jnp.bfloat16)]
    grads = pallas.backward(cell, shared, fields, ones, [True, False], target=pallas.INTERPRET)
    assert grads[0] == 4096  # A bfloat16 sum of ones stops at 256.


def test_an_output_without_a_cotangent_cannot_make_nan():
    case = Case(lambda x: (2 * x[0], jnp.sqrt(x[0] * 0)), (0,))
    cell, shared, fields = case.build()
    cotangents = [jnp.ones(9), None]
    (grad,) = pallas.backward(cell, shared, fields, cotangents, [True], target=pallas.INTERPRET)
    np.testing.assert_array_equal(grad, np.full(9, 2))


def test_nan_survives_max_and_stays_in_its_cells():
    cell, shared, (x,) = Case(jnp.max).build()
    x[4] = np.nan
    (out,) = pallas.forward(cell, shared, [x], target=pallas.INTERPRET)
    assert np.flatnonzero(np.isnan(out)).tolist() == [3, 4, 5]


def test_an_empty_grid():
    cell, shared, fields = PRODUCT.but(grid=(0,)).build()
    (out,) = pallas.forward(cell, shared, fields, target=pallas.INTERPRET)
    grads = pallas.backward(cell, shared, fields, [out], [True, True], target=pallas.INTERPRET)
    assert (out.shape, grads[0].tolist(), grads[1].shape) == ((0,), [0, 0, 0], (0,))


def test_the_checker_objects_to_a_wrong_gradient():
    wrong = lambda *args, **kwargs: [1.001 * x for x in pallas.backward(*args, **kwargs)]
    with pytest.raises(AssertionError, match="Not equal"):
        check(PRODUCT, pallas.INTERPRET, backward=wrong)


@pytest.mark.parametrize(
    ("coordinate", "message"),
    [
        (lambda self, axis, d: self.origin[axis] - 1, "out of bounds"),
        (lambda self, axis, d: self.origin[axis] / 2, "race"),
    ],
)
def test_the_checker_objects_to_bad_addresses(monkeypatch, coordinate, message):
    monkeypatch.setattr(_sites.Sites, "coordinate", coordinate)
    target = Checked()
    jax.block_until_ready(pallas.forward(*PRODUCT.build(), target=target))
    with pytest.raises(AssertionError, match=message):
        target.verify(runs=1)
