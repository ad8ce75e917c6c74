"""Compile stencil and particle kernels with the real GPU compiler, on a machine with no GPU.

For each cell of the stencil benchmarks and a particle step, on an A100, an L4 and an H100, this
prints each Pallas kernel's registers and spills. It compiles the XLA backend that they may fall
back to as well, and fails if any PTX has an atomic. It needs JAX 0.11.2 or newer, and of the same
version:

    pip install jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-cuda-nvdisasm absl-py
    python benchmarks/compile_kernels.py
"""

import argparse
import contextlib
import itertools
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
from _stencil_models import MODELS, jax_step
from jax.experimental import topologies

GPUS = {"A100": (8, 0), "L4": (8, 9), "H100": (9, 0)}
NAMES = [*MODELS, "particles"]
BACKENDS = ["pallas", "xla"]
GRIDS = {2: (2048, 2048), 3: (256, 256, 256)}
DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400 threads_per_core_limit: 1536
  core_count: 100 fpus_per_core: 128 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535 memory_bandwidth: 2000000000000 l2_cache_size: 41943040
  clock_rate_ghz: 1.5 device_memory_size: 16000000000 registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  cuda_compute_capability {{ major: {0} minor: {1} {features} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
device_description_str: "NVIDIA {name}"
"""
ATOMIC = re.compile(r"^\s*(@\S+\s+)?(atom|red)\.", re.MULTILINE)


@contextlib.contextmanager
def pretend(name):
    """Compile for a GPU that is not here. Gives the function that compiles."""
    features = "feature_extension: ACCELERATED_FEATURES" if GPUS[name] >= (9, 0) else ""
    config = DESCRIPTION.format(*GPUS[name], features=features, name=name)
    gpu = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(gpu.devices[0])
    device = jax.sharding.AbstractDevice(f"NVIDIA {name}", None, "cuda")

    def compile_(jitted, *args):
        placed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        return jitted.lower(*jax.tree.map(placed, args)).compile()

    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        # With no real device to ask, Mosaic GPU would assume an H100.
        mock.patch(
            "jax.experimental.mosaic.gpu.utils._infer_arch", lambda: GPUS[name], create=True
        ),
    ):
        yield compile_


def compile_particles(gpu, backend, size):
    """As `compile_model`, for a step of `examples/mpm.py` with a particle for every 16 cells."""
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
    import mpm

    import functad as fd

    def loss(stiffness, leaves):
        particles = mpm.Particle(*leaves)
        at = mpm.corner(particles.x).astype(int)
        options = {"size": 3, "ndim": 3, "backend": backend}
        grid = fd.to_grid(mpm.spread, **options)(stiffness, particles, at=at, shape=(size,) * 3)
        moved = fd.from_grid(mpm.move, **options)(None, particles, grid[..., :3], at=at)
        return (moved.F**2).sum()

    shapes = (3,), (3,), (3, 3), (3, 3)
    leaves = [jax.ShapeDtypeStruct((size**3 // 16, *shape), "float32") for shape in shapes]
    with pretend(gpu) as compile_:
        both = jax.jit(jax.value_and_grad(loss, (0, 1)))
        compiled = compile_(both, jax.ShapeDtypeStruct((), "float32"), leaves)
    print(compiled.memory_analysis().temp_size_in_bytes / (4 * size**3))


def compile_model(gpu, name, backend):
    """In a process of its own: print the temporary memory, as a multiple of the fields' size."""
    if name == "particles":
        return compile_particles(gpu, backend, GRIDS[3][0])
    model = MODELS[name]
    ndim = len(model.grid)
    grid = GRIDS[ndim]
    examples = model.fields((2,) * ndim)
    fields = [jax.ShapeDtypeStruct(grid + x.shape[ndim:], x.dtype) for x in examples]
    with pretend(gpu) as compile_:
        compiled = compile_(jax_step(model.stencil(backend)), model.params, *fields)
    print(compiled.memory_analysis().temp_size_in_bytes / sum(4 * x.size for x in fields))


def report(gpu, model, backend):
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": f"--xla_dump_to={folder}/xla --xla_dump_emitter_re=.*",
            "MOSAIC_GPU_DUMP_TO": folder,
            "MOSAIC_GPU_DUMP_PTX": "1",
            "MOSAIC_GPU_DUMP_PTXAS": "1",
        }
        command = [sys.executable, __file__, "--one", gpu, model, backend]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
        read = lambda pattern: [p.read_text() for p in sorted(pathlib.Path(folder).glob(pattern))]
        kernels, others, logs = read("*.ptx"), read("xla/*.ptx"), "".join(read("*.ptxas"))
    registers = re.findall(r"Used (\d+) registers", logs)
    spills = re.findall(r"stack frame, (\d+) bytes spill stores", logs)
    complete = len(kernels) == len(registers) == len(spills)
    if not (others and complete and bool(kernels) == (backend == "pallas")):
        sys.exit(f"The compiler left no PTX or no report for {model} on the {gpu}.")
    atomics = sum(len(ATOMIC.findall(text)) for text in kernels + others)
    volumes = float(done.stdout.split()[-1])
    return gpu, model, backend, " ".join(registers), " ".join(spills), volumes, atomics


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return compile_model(*args.one)

    from _harness import table

    cases = itertools.product(args.gpus, args.models, args.backends)
    rows = [report(*case) for case in cases]
    header = [
        "GPU",
        "model",
        "backend",
        "registers, by kernel",
        "bytes spilled",
        "temporary memory / fields",
        "atomics",
    ]
    table(f"Value and both gradients on 2048^2 or 256^3 cells, JAX {jax.__version__}", header, rows)
    if any(row[-1] for row in rows):
        sys.exit("The PTX has atomics.")


if __name__ == "__main__":
    main()
