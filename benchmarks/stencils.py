"""Eight stencils on the CPU: the value and both gradients, beside plain JAX, PyTorch and Warp.

    python benchmarks/stencils.py                                        # Everything.
    python benchmarks/stencils.py --peers jax --forms 1 --cells waves3d  # A few seconds.

PyTorch and Warp run if they are installed. Their first run compiles for some minutes, and later
ones read their caches on disk.

A cell's *floor* is the longer of two times. One moves its bytes at the speed of a copy: the forward
pass reads the fields and writes the result, and the backward pass reads the fields and a cotangent
and writes the gradients. The other does three times the cell's operations (once forward and twice
back) at the speed of a large matrix product.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table
from _stencil_models import MODELS, jax_step

OURS = "fd.stencil"
PEERS = {"jax": "JAX", "torch": "torch.compile", "warp": "Warp"}
SLOW = 0.5  # Seconds. A contender that takes longer is timed by one run, after its checked one.


@dataclasses.dataclass
class Result:
    """The race of one cell. The dicts are by contender, and times are in seconds."""

    grid: tuple[int, ...]
    floor: tuple[float, str] = (0, "")  # The time, and what sets it.
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    compile_times: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: dict[str, int] = dataclasses.field(default_factory=dict)

    def best(self, peer):
        """The fastest of a peer's forms."""
        return min((label for label in self.times if label.startswith(peer)), key=self.times.get)

    def speedup(self, peer):
        return self.times[self.best(peer)] / self.times[OURS]


def check(label, got, want):
    def compare(got, want, tolerance):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            allowed = tolerance * np.abs(b).max()
            assert np.abs(np.asarray(a) - b).max() <= allowed, f"{label} differs: {a} and {b}"

    (value, (shared, *fields)), (true_value, (true_shared, *true_fields)) = got, want
    compare(fields, true_fields, 1e-4)
    compare(value, true_value, 5e-3)
    # Warp adds a million terms to each parameter's gradient one by one, in float32.
    compare(shared, true_shared, 0.1 if label == "Warp" else 5e-3)


def measure(runs, want, seconds):
    def once(run):
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    for label, run in runs.items():
        check(label, run(), want)
    times = {label: once(run) for label, run in runs.items()}
    quick = {label: run for label, run in runs.items() if times[label] < SLOW or label == OURS}
    return times | race(quick, seconds, rounds=3)


@functools.cache
def operations_a_second():
    x = jnp.ones((1024, 1024))
    product = jax.jit(jnp.matmul)
    return 2 * len(x) ** 3 / race({"": lambda: product(x, x)}, 0.3)[""]


def bytes_a_second(size):
    """Read and written. The copy is made in place, so that it pays for no new memory."""
    state = [jnp.zeros(size // 4)]
    copy = jax.jit(jnp.negative, donate_argnums=0)

    def run():
        state[0] = copy(state[0])
        return state[0]

    return 2 * size / race({"": run}, 0.1)[""]


def floor(model, grid, fields):
    def size(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    inputs = size(fields)
    outputs = size(jax.eval_shape(next(iter(model.plain.values())), model.params, *fields))
    moving = (3 * inputs + 2 * outputs) / bytes_a_second(2 * inputs + outputs)
    computing = 3 * model.operations * math.prod(grid) / operations_a_second()
    return max((moving, "bytes"), (computing, "operations"))


def run_cell(name, options):
    model = MODELS[name]
    grid = (options.side,) * len(model.grid) if options.side else model.grid
    if options.odd:
        grid = tuple((n | 1) + step for n, step in zip(grid, (-4, 2, -2), strict=False))
    fields = model.fields(grid)
    args = jax.device_put((model.params, *fields))
    # The first plain form is always there, as the reference.
    plain = itertools.islice(model.plain.items(), options.forms if "jax" in options.peers else 1)
    forms = {OURS: model.stencil(options.backend)} | {f"JAX, {key}": form for key, form in plain}
    result = Result(grid)
    runs = {}
    for label, form in forms.items():
        start = time.perf_counter()
        compiled = jax_step(form).lower(*args).compile()
        result.compile_times[label] = time.perf_counter() - start
        result.temporary_bytes[label] = compiled.memory_analysis().temp_size_in_bytes
        runs[label] = functools.partial(compiled, *args)
    want = jax.device_get(list(runs.values())[1]())
    if "torch" in options.peers:
        from _stencil_torch import torch_step

        runs["torch.compile"] = torch_step(name, model.params, *fields, compiled=True)
    if "warp" in options.peers:
        from _stencil_warp import warp_step

        runs["Warp"] = warp_step(name, model.params, *fields)
    result.times = measure(runs, want, options.seconds)
    result.floor = floor(model, grid, fields)
    return result


def print_cell(name, result):
    rows = [
        (
            label,
            seconds * 1e3,
            seconds / result.times[OURS],
            result.temporary_bytes[label] / 1e6 if label in result.temporary_bytes else "",
            result.compile_times.get(label, ""),
        )
        for label, seconds in result.times.items()
    ]
    header = ["form", "ms", "time / ours", "temporary MB", "compiling, s"]
    table(f"{name}, {' x '.join(map(str, result.grid))}", header, rows)


def print_summary(results, peers):
    rows = [
        (
            name,
            result.times[OURS] * 1e3,
            *map(result.speedup, peers),
            result.floor[0] * 1e3,
            result.floor[1],
            result.times[OURS] / result.floor[0],
            result.compile_times[OURS],
        )
        for name, result in results.items()
    ]
    header = ["cell", "ms", *peers, "floor, ms", "set by", "time / floor", "compiling, s"]
    table("functad's time, and its speed as a multiple of each peer's best form", header, rows)
    print()
    for peer in peers:
        ratios = [result.speedup(peer) for result in results.values()]
        print(
            f"{peer}: {min(ratios):.3g} to {max(ratios):.3g} times, "
            f"with a geometric mean of {statistics.geometric_mean(ratios):.3g}."
        )


def main():
    installed = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cells", nargs="+", choices=[*MODELS], default=[*MODELS])
    parser.add_argument("--peers", nargs="+", choices=installed, default=installed)
    parser.add_argument("--forms", type=int, help="try only the first so many plain JAX forms")
    parser.add_argument("--backend", default="auto", help="as for fd.stencil")
    parser.add_argument("--side", type=int, help="of the grid, in place of each cell's usual one")
    parser.add_argument("--odd", action="store_true", help="give each axis another odd length")
    parser.add_argument("--seconds", type=float, default=0.4, help="to time each contender for")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(machine())
    jax.jit(jnp.sin).lower(0.0).compile()  # JAX's start-up is no part of a cell's compile time.
    results = {}
    for name in options.cells:
        results[name] = run_cell(name, options)
        print_cell(name, results[name])
    print_summary(results, [PEERS[peer] for peer in options.peers])


if __name__ == "__main__":
    main()
