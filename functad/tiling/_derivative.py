"""A sweep over tiles as a JAX primitive, so that `jvp`, `grad` and their compositions reach it.

It runs on the host, on concrete values only. Its operands are the inputs that are differentiated.
The others, which may be files that JAX could not take, are held in its parameter.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from functad.core import Flags, fill, nonzero, scatter
from functad.tiling._layout import Tile
from functad.tiling._stream import Plan
from functad.tiling._sweeps import Jvp, Kind, Sweep, Values, Vjp
from functad.tiling._volumes import Writer, fingerprint

sweep_p = core.Primitive("functad_tiled")
sweep_p.multiple_results = True


def refuse_tracing(name: str, how: str) -> NoReturn:
    raise TypeError(
        f"The tiled {name} {how}, but it reads host arrays and compiles its own tiles. Call it "
        "outside jit and vmap, and train it with fd.train_step(..., jit=False)."
    )


@dataclasses.dataclass
class Runner:
    """Runs the sweeps of one call of a tiled function."""

    name: str
    plan: Callable[[Sweep], Plan]
    progress: bool
    count: int  # Of the function's inputs.
    linear: bool  # Whether all derivative rules are linear in their cotangents.
    watch: bool  # Whether a later sweep reads the volumes again, and must find them unchanged.
    checksum: int | None = None

    def __call__(
        self, sweep: Sweep, inputs: Sequence[Any], writers: Sequence[Writer | None] = ()
    ) -> list[Any]:
        prints = []

        def seen(n: int, tile: Tile, patch: np.ndarray) -> None:
            if n < self.count:
                prints.append(fingerprint(tile, patch))

        gain = self._gain(sweep, inputs)
        scaled = [
            x if n < self.count or gain == 1 else np.asarray(x) * gain for n, x in enumerate(inputs)
        ]
        label = self.name + " gradient" * bool(sweep.order) if self.progress else None
        found = self.plan(sweep).run(
            sweep, scaled, writers=writers, label=label, seen=seen if self.watch else None
        )
        if self.checksum not in (None, checksum := sum(prints) % 2**64):
            raise RuntimeError(
                f"A volume of the tiled {self.name} was changed between the forward pass and a "
                "derivative, which reads it again. Leave it as it is until the derivative has "
                "been taken, or pass a copy."
            )
        self.checksum = checksum if self.watch else None
        if gain != 1:
            count = sum(sweep.wanted)  # type: ignore
            found[:count] = [(x / np.float64(gain)).astype(x.dtype) for x in found[:count]]
        return found

    def _gain(self, sweep: Sweep, inputs: Sequence[Any]) -> float:
        """A power of two by which to scale the cotangents of sums, for float16's narrow range.

        That of a mean over many cells would underflow, and a tile's sum of ones would overflow.
        """
        first_order = isinstance(sweep, Vjp) and isinstance(sweep.of, Values) and self.linear
        if not first_order or sweep.inputs[-1].kind is not Kind.SHARED:
            return 1
        if not any(port.type.dtype == np.float16 for port in sweep.inputs):
            return 1
        largest = max(abs(complex(x)) for x in inputs[self.count :])
        return 2.0 ** (-10 - math.frexp(largest)[1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Job:
    """The primitive's parameter."""

    runner: Runner
    sweep: Sweep
    held: list[Any]  # One entry an input of the sweep, `None` for an operand.
    chosen: Flags  # The results of the sweep that the primitive gives.
    known: list[Any] | None = None  # Those results, if they have been computed.
    gradient: "Job | None" = None  # For a single sum: the job that gives its gradient.

    @property
    def is_operand(self) -> list[bool]:
        return [x is None for x in self.held]

    def derived(self, sweep: Sweep) -> "Job":
        held = self.held + [None] * (len(sweep.inputs) - len(self.held))
        return Job(self.runner, sweep, held[: len(sweep.inputs)], (True,) * len(sweep.results))

    def __repr__(self) -> str:
        return f"{type(self.sweep).__name__}({self.runner.name})"


def typed(x: Any, port: Any) -> Any:
    """A sweep's result as the primitive gives it: volumes stay on the host."""
    return jnp.asarray(x.astype(port.type.dtype)) if port.kind is Kind.SHARED else x


def _run(*operands: Any, job: Job) -> list[Any]:
    if job.known is not None:
        return job.known
    found = job.runner(job.sweep, fill(job.held, scatter(operands, job.is_operand)))
    return list(map(typed, compress(found, job.chosen), compress(job.sweep.results, job.chosen)))


def _types(*_: Any, job: Job) -> list[ShapedArray]:
    return [ShapedArray(x.shape, x.dtype) for _, x in compress(job.sweep.results, job.chosen)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[list, list]:
    outs = sweep_p.bind(*primals, job=job)
    given = nonzero(tangents)
    if job.gradient is not None:
        pairs = zip(sweep_p.bind(*primals, job=job.gradient), given, strict=True)
        total = sum(jnp.sum(g * t).real for g, t in pairs if t is not None)
        return outs, [jnp.asarray(total, outs[0].dtype)]
    moving = tuple(x is not None for x in scatter(given, job.is_operand))
    linear = job.derived(Jvp(job.sweep, moving, job.chosen))
    return outs, sweep_p.bind(*primals, *(x for x in given if x is not None), job=linear)


def _transpose(cotangents: Sequence[Any], *operands: Any, job: Job) -> list[Any]:
    inputs = scatter(operands, job.is_operand)
    linear = list(map(ad.is_undefined_primal, inputs))
    seeds = scatter(nonzero(cotangents), job.chosen)
    sweep = job.sweep
    if isinstance(sweep, Jvp) and not any(linear[: len(sweep.moving)]):
        # Straight from the original, whose `custom_vjp` rules may have no forward mode.
        wanted = [bool(x) for x in scatter(linear[len(sweep.moving) :], sweep.moving)]
        inputs, seeds, sweep = inputs[: len(wanted)], scatter(seeds, sweep.chosen), sweep.of
    else:
        wanted = linear
        inputs = [
            np.zeros(x.aval.shape, x.aval.dtype) if flag else x
            for x, flag in zip(inputs, linear, strict=True)
        ]
    given = tuple(x is not None for x in seeds)
    if not any(given):
        return [None] * len(operands)
    backward = dataclasses.replace(job, held=job.held[: len(inputs)]).derived(
        Vjp(sweep, tuple(wanted), given)
    )
    known = [x for x in (*inputs, *seeds) if x is not None]
    found = iter(sweep_p.bind(*known, job=backward))
    return [_as(next(found), x.aval.dtype) if ad.is_undefined_primal(x) else None for x in operands]


def _as(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _refuse(*_: Any, job: Job) -> NoReturn:
    what = "pullback" if isinstance(job.sweep, Vjp) else "derivative"
    refuse_tracing(job.runner.name, f"has its {what} called under jit or vmap (as a Jacobian does)")


sweep_p.def_impl(_run)
sweep_p.def_abstract_eval(_types)
ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
batching.primitive_batchers[sweep_p] = _refuse
mlir.register_lowering(sweep_p, _refuse)
