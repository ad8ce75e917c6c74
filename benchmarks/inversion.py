"""The gradient of the wave example's misfit for one shot, with a source and receivers at each step.

The peer is a two-level `lax.scan` on shifted slices: an outer scan over checkpointed inner ones. It
is tried with several splits, forms of the step and unrollings, and the fastest counts. `fd.scan`
is tried with a few numbers of checkpoints that fit in that one's memory.
"""

import argparse
import functools
import itertools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from _harness import machine, race, table, temp_bytes
from jax import lax

import functad as fd

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import waves


def two_level(speed, source, steps, inner, recompute, unroll):
    """`waves.listen` in plain JAX. With `recompute`, the inner scan keeps only its states."""
    friction, receivers = waves.sponge(len(speed)), waves.ring(len(speed), 32)

    def step(state, push):
        now, before = state
        u = jnp.pad(now, 1)
        curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * now
        new = (2 - friction) * now - (1 - friction) * before + speed**2 * curvature
        new = new.at[*source].add(push)
        return (new, now), new[*receivers]

    step = jax.checkpoint(step, prevent_cse=False) if recompute else step
    piece = jax.checkpoint(functools.partial(lax.scan, step, unroll=unroll), prevent_cse=False)
    silence = jnp.zeros_like(speed)
    _, traces = lax.scan(piece, (silence, silence), waves.pulse(steps).reshape(-1, inner))
    return traces.reshape(steps, -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    print(machine())
    speed, source = jnp.asarray(waves.true_speed(args.size)), waves.ring(args.size, 1, 0.37)[:, 0]

    def gradient(listen, *options):
        misfit = lambda speed: jnp.sum(listen(speed, source, args.steps, *options) ** 2)
        return fd.jit(fd.grad(misfit))

    root = args.steps**0.5
    splits = [n for n in range(2, args.steps) if args.steps % n == 0 and root / 2 <= n <= 2 * root]

    def fastest(listen, choices):
        forms = {choice: gradient(listen, *choice) for choice in choices}
        times = race({c: functools.partial(f, speed) for c, f in forms.items()}, 0.1, rounds=5)
        choice = min(times, key=times.get)
        return choice, forms[choice]

    few = splits[:: max(1, len(splits) // 4)]
    (inner, again, _), _ = fastest(two_level, itertools.product(few, (False, True), [1]))
    (_, _, unroll), peer = fastest(two_level, [(inner, again, n) for n in (1, 2, 3, 6)])
    best = f"lax.scan, {args.steps // inner} x {inner}, {unroll=}{', steps recomputed' * again}"
    allowed = temp_bytes(peer, speed)

    memory = lambda count: temp_bytes(gradient(waves.listen, count), speed)
    count = 2 + (allowed - memory(2)) // (memory(3) - memory(2))
    while memory(count) > allowed:
        count -= 1
    (count,), own = fastest(waves.listen, [(max(1, count * n // 6),) for n in (4, 5, 6)])
    ours = f"fd.scan, {count} checkpoints"
    contenders = {ours: own, best: peer}
    got, want = (f(speed) for f in contenders.values())
    assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)
    times = race({name: lambda f=f: f(speed) for name, f in contenders.items()}, 3.0)
    table(
        f"Gradient of {args.steps} wave steps on {args.size}^2 cells",
        ("", "ms", "time / functad's", "temporary MB"),
        [
            (name, 1e3 * times[name], times[name] / times[ours], temp_bytes(f, speed) / 1e6)
            for name, f in contenders.items()
        ],
    )


if __name__ == "__main__":
    main()
