"""What a kernel needs from the compiler that launches it: Mosaic GPU, Triton or the interpreter."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from jax import lax

from functad.codegen import INT, Node

BLOCK = 128  # Threads in a block.
_LAX_NAMES = {op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")}

Body = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """A way to launch kernels. Grids of `strips_from` cells or more get several cells a thread."""

    strips_from: int = 2**20

    sum_span: ClassVar[int] = BLOCK  # How many threads' sums `store_sums` adds together.

    @abc.abstractmethod
    def launch(self, body: Body, blocks: int, outs: list[Any], *args: Any) -> Any:
        """Run `body(block, thread, *refs)` on every thread of every block. All arrays are flat."""

    @abc.abstractmethod
    def load(self, ref: Any, index: Any) -> Any: ...

    @abc.abstractmethod
    def store(self, ref: Any, index: Any, value: Any, mask: Any) -> None: ...

    @abc.abstractmethod
    def store_sums(self, ref: Any, block: Any, thread: Any, sums: list[Any]) -> None:
        """Add each over `sum_span` threads, and store the totals as one row of a table."""

    def load_scratch(self, ref: Any, index: Any) -> Any:
        """Read what this same thread wrote with `store_scratch`."""
        return self.load(ref, index)

    def store_scratch(self, ref: Any, index: Any, value: Any) -> None:
        self.store(ref, index, value, lax.full(np.shape(index), True))

    def fence(self) -> None:  # noqa: B027
        """Make the scratch that has been written ready to be read."""

    def agreed(self, condition: Any) -> Any:
        """A condition that is the same for all threads, as a scalar."""
        if not np.ndim(condition):
            return condition
        return lax.gt(lax.convert_element_type(condition, INT).max(), np.int32(0))

    def apply(self, op: str, *args: Any) -> Any:
        return getattr(lax, _LAX_NAMES.get(op, op))(*args)

    def convert(self, x: Any, dtype: np.dtype) -> Any:
        return lax.convert_element_type(x, dtype)

    def bitcast(self, x: Any, dtype: np.dtype) -> Any:
        return lax.bitcast_convert_type(x, dtype)

    def check(self, nodes: Sequence[Node]) -> None:  # noqa: B027
        """Raise `Unsupported` for an operation that this target lacks."""
