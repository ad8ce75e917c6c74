"""Run a function of tensors on JAX arrays: at once, or from inside a compiled program.

A compiled program calls back with its own device buffers, so nothing goes through the host.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from functad.interop import _tensors
from functad.interop._tensors import Buffer, Device, Tensor, torch
from functad.tree import is_tracer

_nothing = jax.jit(lambda: 0)


class Job(abc.ABC):
    """Work for PyTorch that a compiled program can ask for.

    Subclasses are frozen dataclasses, so that two traces of one call hold equal jobs, and find the
    same compiled program.
    """

    @abc.abstractmethod
    def types(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the results."""

    @abc.abstractmethod
    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        """The `views` share JAX's memory, and must not be written to."""

    def differentiable(self, *arrays: jax.Array) -> list[jax.Array]:
        """The same results, from a function that JAX can differentiate."""
        raise TypeError(
            "A function from fd.torch_to_jax has first derivatives only, but its gradient is being "
            "differentiated. Take the inner derivative inside the PyTorch function."
        )


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, rather than run.

    The arguments do not tell: a call on constants is recorded too. So we try a call with none.
    """
    return is_tracer(_nothing())


def is_immediate(arrays: Sequence[jax.Array]) -> bool:
    """Whether `call_now` can take these: they are values on one device, and nothing is staged."""
    if any(map(is_tracer, arrays)) or is_staging():
        return False
    return len({device for x in arrays for device in x.devices()}) <= 1


def call_now(
    run: Callable[[Device, list[Tensor]], list[Tensor]], arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    views = [_tensors.tensor_view(x) for x in arrays]
    device = views[0].device if views else torch.device("cpu")
    try:
        # `take_array` pops them, so that no name here counts as another holder of their memory.
        tensors = run(device, views)[::-1]
    finally:
        _tensors.finish(device)
    return [_place(_tensors.take_array(tensors), arrays) for _ in range(len(tensors))]


def _place(x: jax.Array, inputs: Sequence[jax.Array]) -> jax.Array:
    """Put a result where JAX would. DLPack commits it to a device, which a mesh would refuse."""
    if not any(y.committed for y in inputs) and _tensors.on_one_cpu(x):
        return jax.device_put(np.asarray(x))  # On a CPU this is the same memory still.
    device = next(iter(inputs[0].devices())) if inputs else x.device
    return x if x.device == device else jax.device_put(x, device)


@functools.lru_cache(maxsize=256)
def compiled(job: Job) -> Callable[..., list[jax.Array]]:
    """A jitted function that calls back to do the job."""
    call = buffer_callback(_Callback(job), job.types())

    def torch_to_jax(*arrays: jax.Array) -> list[jax.Array]:
        return vary_with(call(*arrays), arrays)

    return jax.jit(torch_to_jax)


def vary_with(values: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, mark `values` as differing between devices wherever an array does."""
    local = [x for x in arrays if is_tracer(x) and jax.typeof(x).sharding.mesh.manual_axes]
    if not local:
        return list(values)
    # JAX works the marks out for its own operations, so select by a false that varies as they do.
    never = functools.reduce(jnp.logical_or, (jnp.zeros_like(x, bool, shape=()) for x in local))
    return [jnp.where(never, jnp.zeros_like(x), x) for x in values]


def sharded_as(x: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    """A callback's result is whole on each device. On an explicit mesh that is part of its type."""
    return jax.sharding.reshard(x, aval.sharding) if any(aval.sharding.spec) else x


@dataclasses.dataclass(frozen=True)
class _Callback:
    job: Job

    def __call__(self, context: Any, outs: list[Buffer], *inputs: Buffer) -> None:
        device = _tensors.device_of(outs[0])
        if device.type == "cpu":
            return self._run(device, outs, inputs)
        with torch.cuda.device(device):
            # PyTorch keeps to its own stream, on which the tensors that it closes over are made.
            torch.cuda.ExternalStream(context.stream, device).synchronize()
            try:
                self._run(device, outs, inputs)
            finally:
                _tensors.finish(device)

    def _run(self, device: Device, outs: list[Buffer], inputs: Sequence[Buffer]) -> None:
        tensors = self.job.run(device, [_tensors.tensor_view(x) for x in inputs])
        for out, tensor in zip(outs, tensors, strict=True):
            _tensors.tensor_view(out).copy_(tensor.detach())
