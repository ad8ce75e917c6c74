"""Run the notebooks as Colab would: with its pinned packages, and NumPy already imported.

python3.13 .ci/colab.py [--pins FILE_OR_URL] [NOTEBOOK ...]

Only the packages that the notebooks meet are installed, and not NVIDIA's libraries. So this checks
that JAX and its CUDA plugin stay in step, and not that they find a GPU.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = "https://raw.githubusercontent.com/googlecolab/backend-info/main/pip-freeze.gpu.txt"
INSTALLED = """
    pip numpy scipy pandas matplotlib numba jax jaxlib jax-cuda12-plugin optax statsmodels
    scikit-learn nibabel ipykernel nbconvert setuptools
""".split()  # noqa: SIM905

BEFORE = "import numpy, pandas, matplotlib.pyplot"
AFTER = """
from importlib.metadata import version
import numpy, numba
assert numpy.__version__ == version("numpy"), "NumPy was replaced under the running process."
found = {name: version(name) for name in ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt")}
assert len(set(found.values())) == 1, f"JAX and its plugin are out of step: {found}"
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def make_environment(folder: Path, pins: str) -> None:
    if Path(pins).exists():
        text = Path(pins).read_text()
    else:
        with urllib.request.urlopen(pins, timeout=60) as response:
            text = response.read().decode()
    constraints = folder.with_suffix(".txt")
    constraints.write_text("\n".join(re.findall(r"^[\w.-]+==[\w.]+$", text, re.MULTILINE)))
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", "-q", "-c", constraints, *INSTALLED)


def run_notebook(path: Path, fresh: Path, wheel: Path) -> bool:
    """In a copy of the environment, since the notebook installs into it, and beside the wheel."""
    with tempfile.TemporaryDirectory(dir=fresh.parent) as name:
        work = Path(name)
        shutil.copytree(fresh, work / "venv", symlinks=True, copy_function=os.link)
        shutil.copy(wheel, work)
        notebook = json.loads(path.read_text())
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        notebook["cells"].insert(0, blank | {"id": "before", "source": BEFORE})
        notebook["cells"].append(blank | {"id": "after", "source": AFTER})
        (work / path.name).write_text(json.dumps(notebook))
        command = [work / "venv/bin/python", "-m", "nbconvert", "--execute", "--to", "html"]
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        env["PATH"] = f"{work / 'venv/bin'}{os.pathsep}{env['PATH']}"
        passed = not subprocess.run([*command, path.name], cwd=work, env=env).returncode
        print(f"{path.name}: {'passed' if passed else 'FAILED'}", flush=True)
        return passed


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pins", default=PINS)
    parser.add_argument("notebooks", nargs="*", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        fresh = Path(name) / "colab"
        make_environment(fresh, args.pins)
        run(fresh / "bin/python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", name, ROOT)
        wheel = next(Path(name).glob("functad*.whl"))
        notebooks = args.notebooks or sorted(ROOT.glob("examples/*.ipynb"))
        failed = [path.name for path in notebooks if not run_notebook(path, fresh, wheel)]
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
