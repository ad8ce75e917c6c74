"""Run a function of tensors on JAX arrays: at once, or from inside a compiled program.

A compiled program calls back with its own device buffers, so nothing goes through the host.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from functad.interop import _tensors
from functad.interop._tensors import torch
from functad.tree import is_tracer

Step = Callable[[Any, list[Any]], list[Any]]
"""`step(device, views) -> tensors`. It must be hashable, and never write to a view."""

_nothing = jax.jit(lambda: 0)


def is_immediate(arrays: Sequence[Any]) -> bool:
    """Whether these are values on one device, and no program is being traced."""
    if any(map(is_tracer, arrays)) or is_tracer(_nothing()):
        return False
    return len({device for x in arrays for device in x.devices()}) <= 1


def call_now(step: Step, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    views = [_tensors.tensor_view(x) for x in arrays]
    device = views[0].device if views else torch.device("cpu")
    try:
        tensors = step(device, views)[::-1]
    finally:
        _tensors.finish(device)
    return [_place(_tensors.take_array(tensors), arrays) for _ in range(len(tensors))]


def _place(x: jax.Array, inputs: Sequence[jax.Array]) -> jax.Array:
    """Put a result where JAX would. DLPack commits it to a device, which a mesh would refuse."""
    if not any(y.committed for y in inputs) and _tensors.on_one_cpu(x):
        return jax.device_put(np.asarray(x))  # On a CPU this is the same memory still.
    device = next(iter(inputs[0].devices())) if inputs else x.device
    return x if x.device == device else jax.device_put(x, device)


def call_later(step: Step, types: Sequence[Any], arrays: Sequence[Any]) -> list[jax.Array]:
    """Stage `step`, whose tensors have the given shapes and dtypes."""
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types)
    return _staged(step, types)(*arrays) if types else []


@functools.lru_cache(maxsize=256)
def _staged(step: Step, types: tuple[Any, ...]) -> Callable[..., list[jax.Array]]:
    call = buffer_callback(_Callback(step), list(types), vmap_method="sequential")

    def torch_to_jax(*arrays: Any) -> list[jax.Array]:
        return vary_with(call(*arrays), arrays)

    return jax.jit(torch_to_jax)


def vary_with(values: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, mark `values` as differing between devices wherever an array does."""
    local = [x for x in arrays if is_tracer(x) and jax.typeof(x).sharding.mesh.manual_axes]
    if not local:
        return list(values)
    never = functools.reduce(jnp.logical_or, (jnp.zeros_like(x, bool, shape=()) for x in local))
    return [jnp.where(never, jnp.zeros_like(x), x) for x in values]


def sharded_as(x: Any, aval: Any) -> Any:
    """A callback's result is whole on each device. On an explicit mesh that is part of its type."""
    return jax.sharding.reshard(x, aval.sharding) if any(aval.sharding.spec) else x


@dataclasses.dataclass(frozen=True)
class _Callback:
    step: Step

    def __call__(self, context: Any, outs: list[Any], *buffers: Any) -> None:
        kind, index = outs[0].__dlpack_device__()
        device = torch.device("cpu") if kind == 1 else torch.device("cuda", index)
        if device.type == "cpu":
            return self._run(device, outs, buffers)
        with torch.cuda.device(device):
            # PyTorch keeps to its own stream, on which the tensors that it closes over are made.
            torch.cuda.ExternalStream(context.stream, device).synchronize()
            try:
                self._run(device, outs, buffers)
            finally:
                _tensors.finish(device)

    def _run(self, device: Any, outs: list[Any], buffers: Sequence[Any]) -> None:
        tensors = self.step(device, [_tensors.tensor_view(x) for x in buffers])
        for out, tensor in zip(outs, tensors, strict=True):
            _tensors.tensor_view(out).copy_(tensor.detach())
