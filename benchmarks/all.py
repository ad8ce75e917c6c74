"""Run every benchmark that suits this machine, each in a process of its own, and print the tables.

Name some to run only those: `python benchmarks/all.py ragged sparse`.
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ANYWHERE = [
    "ragged",
    "trees",
    "pairs",
    "attention",
    "arrow_tables",
    "jacobians",
    "sparse_jacobians",
    "sparse",
    "bridge",
    "particles",
]
CPU = ["stencils", "loops", "inversion", "tiled", "sharded_table", "sharded_volume"]
GPU = ["stencils_gpu"]


def backend():
    """Asked in a child, so that this process takes none of a GPU's memory."""
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def main():
    failed = []
    for name in sys.argv[1:] or ANYWHERE + (GPU if backend() == "gpu" else CPU):
        print(f"\n## benchmarks/{name}.py\n", flush=True)
        if subprocess.run([sys.executable, HERE / f"{name}.py"]).returncode:
            failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
