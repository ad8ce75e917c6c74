"""Settings shared by the tests and the docstring examples."""

import gc
import importlib.util
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, settings

import functad as fd
from tests import sampling

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["functad/interop/*"]
if not importlib.util.find_spec("jax.experimental.pallas.triton"):  # JAX 0.12.2 dropped it.
    collect_ignore_glob.append("functad/kernels/pallas/_triton.py")

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a GPU.
jax.config.update("jax_num_cpu_devices", 4)  # For the sharding tests.
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default is too coarse.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _docstring_names(doctest_namespace):
    doctest_namespace.update(fd=fd, jax=jax, jnp=jnp, np=np, optax=optax)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _device(request):
    """Native kernels need the CPU, also on a machine whose default device is a GPU."""
    case = getattr(request.node, "callspec", None)
    native = case and any(isinstance(x, str) and "native" in x for x in case.params.values())
    on_cpu = (native or request.node.get_closest_marker("cpu")) and jax.default_backend() != "cpu"
    with jax.default_device("cpu" if on_cpu else None):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(trylast=True)  # After `-k`, so that it can pick any case.
def pytest_collection_modifyitems(config, items):
    dropped = set(sampling.left_out(items))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so Python need not search it for cycles.


@pytest.fixture(scope="session")
def _cleared_at():
    return [time.process_time()]


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory(_cleared_at):
    """JAX keeps over a megabyte for each compiled program, and the suite compiles thousands.

    Files share many small programs, so the caches are not cleared after every one.
    """
    yield
    if time.process_time() - _cleared_at[-1] > 120:
        jax.clear_caches()
        gc.collect()
        _cleared_at.append(time.process_time())
