"""Launching by Triton, for GPUs that Mosaic GPU does not support in the installed JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from functad.codegen import Node, Unsupported
from functad.kernels.pallas._target import BLOCK, Body, Target

# Triton lacks erf and erfc. This fit to log(erfc(x) exp(x^2) / t), in t = 1 / (1 + x / 2), is from
# Numerical Recipes (section 6.2), and is good to 1.2e-7.
_ERFC = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807)
_ERFC += (-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223)
_ERF = (-1 / 1320, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1.0)  # Taylor's series, for |x| < 1/2.


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def erfc(x: Any) -> Any:
    t = 1 / (1 + abs(x) / 2)
    tail = t * jnp.exp(-x * x) * jnp.exp(_polynomial(_ERFC, t))
    return jnp.where(x < 0, 2 - tail, tail)


def erf(x: Any) -> Any:
    return jnp.where(abs(x) < 0.5, x * _polynomial(_ERF, x * x) * (2 / np.pi**0.5), 1 - erfc(x))


@dataclasses.dataclass(frozen=True)
class Triton(Target):
    def launch(self, body: Body, blocks: int, outs: list[Any], *args: Any) -> Any:
        def stencil(*refs: Any) -> None:
            body(pl.program_id(0), lax.iota(np.int32, BLOCK), *refs)

        params = pltriton.CompilerParams(num_warps=BLOCK // 32, num_stages=1)
        return pl.pallas_call(stencil, outs, grid=(blocks,), compiler_params=params)(*args)

    def load(self, ref: Any, index: Any) -> Any:
        return ref[index]

    def store(self, ref: Any, index: Any, value: Any, mask: Any) -> None:
        pltriton.store(ref.at[index], value, mask=mask)

    def store_sums(self, ref: Any, block: Any, thread: Any, sums: list[Any]) -> None:
        for column, x in enumerate(sums):
            ref[block * np.int32(len(sums)) + np.int32(column)] = x.sum()

    def fence(self) -> None:
        # Triton does not promise that one hardware thread handles an entry in both operations.
        pltriton.debug_barrier()

    def apply(self, op: str, *args: Any) -> Any:
        if op in ("erf", "erfc"):
            return (erf if op == "erf" else erfc)(jnp.asarray(args[0]))
        return super().apply(op, *args)

    def check(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op in ("erf", "erfc") and node.dtype == np.float64:
                raise Unsupported(f"Triton kernels lack the operation `{node.op}` in float64")
