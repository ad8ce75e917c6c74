"""Both launchers on a real GPU."""

import numpy as np
import pytest

from functad.kernels import pallas
from functad.kernels.pallas._mosaic import Mosaic
from tests.kernels.pallas.cases import CASES, DIFFUSION, NETWORK, SMALL_NETWORK, WIDE, check, triton
from tests.kernels.reference import BOUNDARIES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The Pallas Triton backend")]


@pytest.fixture(params=["mosaic", "triton"])
def launcher(request):
    chosen = pallas.choose_target()
    if chosen is None or (request.param == "mosaic" and not isinstance(chosen, Mosaic)):
        pytest.skip("this launcher does not support the device")
    return Mosaic if request.param == "mosaic" else triton().Triton


@pytest.mark.parametrize("boundary", ["edge", "zero"])
def test_the_network_on_a_grid_of_many_blocks(launcher, boundary):
    check(NETWORK.but(grid=(37, 45, 131), boundary=boundary), launcher(strips_from=0))


@pytest.mark.parametrize("name", CASES)
def test_cells_agree_with_plain_jax(launcher, name):
    check(CASES[name], launcher())


@pytest.mark.parametrize("name", WIDE)
def test_wide_cells_agree_with_plain_jax(launcher, name, kept_products):
    check(WIDE[name].but(grid=(5001,)), launcher())


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    "case",
    [DIFFUSION.but(grid=(37, 45, 131)), SMALL_NETWORK.but(grid=(1031, 1029))],
    ids=["3", "2"],
)
def test_boundaries_with_strips(launcher, case, boundary):
    check(case.but(boundary=boundary), launcher(strips_from=0))


@pytest.mark.parametrize("name", ["diffusion", "small network", "steps", "library"])
def test_float64(launcher, name, x64):
    if launcher is not Mosaic and name == "library":
        pytest.skip("Triton has no erf in float64")
    check(CASES[name].but(dtype=np.float64), launcher())
