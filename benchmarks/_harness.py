"""Timing and printing shared by the benchmarks."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import jax


def race(
    contenders: dict[str, Callable], seconds: float = 1.0, rounds: int = 5
) -> dict[str, float]:
    """Median seconds a call, after a warm-up. Contenders take turns, so drift hits all alike."""
    times = {name: [] for name in contenders}
    for run in contenders.values():
        jax.block_until_ready(run())
    for _ in range(rounds):
        for name, run in contenders.items():
            deadline = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                jax.block_until_ready(run())
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > deadline:
                    break
    return {name: statistics.median(found) for name, found in times.items()}


def temp_bytes(jitted, *args) -> int:
    """The compiler's count of a program's temporary memory."""
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def table(title: str, header: Sequence[str], rows: Iterable[Sequence]) -> None:
    """Print a Markdown table; floats get three significant digits."""
    cell = lambda x: (f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}") if isinstance(x, float) else x
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(str(cell(x)) for x in row) + " |", flush=True)


def machine() -> str:
    allocator = {k: v for k, v in os.environ.items() if k.startswith(("MALLOC_", "LD_PRELOAD"))}
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"JAX {jax.__version__}, allocator settings: {allocator or 'default'}"
    )
