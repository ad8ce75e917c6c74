"""Running kernels in Pallas's interpreter, on any device."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from functad.kernels.pallas._target import BLOCK, Body, Target


@dataclasses.dataclass(frozen=True)
class Interpreter(Target):
    """All blocks advance at once, as the rows of one array: they do not depend on each other."""

    def launch(self, body: Body, blocks: int, outs: list[Any], *args: Any) -> Any:
        def stencil(*refs: Any) -> None:
            block, thread = (lax.broadcasted_iota(np.int32, (blocks, BLOCK), a) for a in (0, 1))
            body(block, thread, *refs)

        return pl.pallas_call(stencil, outs, interpret=True)(*args)

    def load(self, ref: Any, index: Any) -> Any:
        if not np.ndim(index):
            return ref[index]
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return lax.gather(ref[...], index[..., None], numbers, (1,), mode="clip")

    def store(self, ref: Any, index: Any, value: Any, mask: Any) -> None:
        index = jnp.where(mask, index, ref.shape[0])
        ref[...] = ref[...].at[index].set(value, mode="drop")

    def store_sums(self, ref: Any, block: Any, thread: Any, sums: list[Any]) -> None:
        table = jnp.stack(sums, 1).sum(2)
        self.store(ref, jnp.arange(table.size, dtype=np.int32), table.ravel(), True)
