from pathlib import Path

import numpy as np
import pytest

import functad as fd
from tests.optim.stored_runs import RUNS, start

FILES = sorted((Path(__file__).parent / "stored").glob("*.npz"))


def stage(file, name, which):
    prefix = f"{name}|{which}|"
    with np.load(file) as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_an_earlier_release_restores_and_continues(name):
    assert FILES
    for file in FILES:
        template, step = start(RUNS[name])
        got = fd.tree.to_dict(step(*fd.tree.from_dict(template, stage(file, name, "saved"))))
        want = stage(file, name, "next")
        assert got.keys() == want.keys()
        for key, value in want.items():
            assert got[key].dtype == value.dtype, key
            np.testing.assert_allclose(got[key], value, rtol=1e-3, atol=1e-5, err_msg=key)
