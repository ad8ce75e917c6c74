"""The examples and notebooks run from start to end. Selected by `make examples`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.example
EXAMPLES = Path(__file__).parent.parent / "examples"

# What an example must print: a pattern for a number, and its least and greatest value.
PROMISES = {
    "molecules.py": [(r"Test RMSE: ([\d.]+)", 0, 0.75), (r"Compiles of the step: (\d+)", 1, 3)],
    "gauss_newton.py": [(r"after the fit: ([\d.]+)", 0.3, 0.55)],
    "trees.py": [
        (r"Tree network: held-out accuracy ([\d.]+)", 0.8, 1),
        (r"Bag of nodes: held-out accuracy ([\d.]+)", 0.65, 0.85),
    ],
    "ratings.py": [(r"test RMSE ([\d.]+)", 0, 1.23)],
    "mri.py": [(r"held-out Dice ([\d.]+)", 0.92, 1)],
    "mpm.py": [
        (r"about 1: ([\d.]+)", 0, 0.02),
        (r"mass by (\S+)", 0, 1e-5),
        (r"momentum by (\S+)", 0, 1e-5),
    ],
    "register.py": [(r"after: ([\d.]+) mm", 0, 0.5)],
    "waves.py": [(r"that is left: ([\d.]+)", 0, 0.1)],
    "distributed.py": [(r"volume: .* on (\d) devices", 4, 4)],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_example_runs(script, tmp_path):
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr[-3000:]
    for pattern, least, most in PROMISES.get(script.name, []):
        assert least <= float(re.search(pattern, done.stdout)[1]) <= most, done.stdout


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_and_draws(path, tmp_path):
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "html", path]
    done = subprocess.run([*command, "--output-dir", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert 'src="data:image/png' in (tmp_path / f"{path.stem}.html").read_text()
