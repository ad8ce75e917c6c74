"""Give a second run of PyTorch code the random numbers of the first.

PyTorch draws from global generators, so a function with dropout is not pure. A gradient that is
found by running it again must rewind those generators, or it belongs to another mask. Their state
travels from the first run to the second as an array of bytes. All zeros means that nothing was
drawn.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

from functad.interop._callback import Job
from functad.interop._tensors import Device, Tensor, torch

T = TypeVar("T")


@functools.cache
def state_type() -> jax.ShapeDtypeStruct:
    """One type for every device. A CUDA generator's state is only a seed and an offset."""
    return jax.ShapeDtypeStruct((len(torch.get_rng_state()) + 64,), np.uint8)


def _state(device: Device) -> Tensor:
    parts = [torch.get_rng_state()]
    if device.type == "cuda":
        parts.append(torch.cuda.get_rng_state(device))
    state = torch.zeros(state_type().shape, dtype=torch.uint8)
    state[: sum(map(len, parts))] = torch.cat(parts)
    return state


def recording(fun: Callable[[], T], device: Device) -> tuple[T, Tensor]:
    """`fun()`, and the state with which `rewound` repeats its random numbers."""
    before = _state(device)
    result = fun()
    return result, before.zero_() if torch.equal(before, _state(device)) else before


@contextlib.contextmanager
def rewound(state: Tensor, device: Device) -> Iterator[None]:
    """Draw the random numbers that followed `state` again, and then carry on as before."""
    state = state.cpu()
    if not state.any():
        yield
        return
    with forked(device):
        count = len(torch.get_rng_state())
        torch.set_rng_state(state[:count].clone())
        if device.type == "cuda":
            size = len(torch.cuda.get_rng_state(device))
            torch.cuda.set_rng_state(state[count : count + size].clone(), device)
        yield


def forked(device: Device) -> contextlib.AbstractContextManager[None]:
    """A context that leaves the default generators as it found them."""
    return torch.random.fork_rng([device.index or 0] if device.type == "cuda" else [])


@dataclasses.dataclass(frozen=True)
class Recorded(Job):
    """A job with the generators' state as one more result."""

    job: Job

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [*self.job.types(), state_type()]

    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        results, state = recording(lambda: self.job.run(device, views), device)
        return [*results, state]


@dataclasses.dataclass(frozen=True)
class Replayed(Job):
    """A job with the state from `Recorded` as one more argument."""

    job: Job

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return self.job.types()

    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        with rewound(views[-1], device):
            return self.job.run(device, views[:-1])


@dataclasses.dataclass(frozen=True)
class WithoutDraws(Job):
    """A job that will be run again by code that cannot keep a state for it."""

    job: Job

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return self.job.types()

    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        *results, state = Recorded(self.job).run(device, views)
        if state.any():
            raise RuntimeError(
                "A function from fd.torch_to_jax drew random numbers in code that the backward "
                "pass runs again, such as the body of fd.loop, where it would draw others. Draw "
                "them with jax.random and pass them in, or put the module in eval() mode."
            )
        return results
