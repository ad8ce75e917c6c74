import subprocess
import sys

import pytest

import functad as fd


def test_importing_functad_does_not_import_torch():
    code = "import sys, functad; functad.torch_to_jax; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["torch_to_jax", "jax_to_torch"])
def test_without_torch_the_error_names_the_extra(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[torch\]'"):
        getattr(fd, name)(abs)
