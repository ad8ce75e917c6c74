"""Move one array between JAX and PyTorch.

JAX assumes that an array never changes, and PyTorch lets anybody write to a tensor. So there are
two kinds of crossing: a *view* shares memory by DLPack and is kept from the user's code, and a
*copy* may be handed out. On CUDA each library reuses freed memory in the order of its own stream,
so there a view must not be dropped until the work that reads it has finished.
"""

import contextlib
import importlib
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from functad.tree import Naming, Treedef, describe, show

Where = Callable[[], str]
"""Prints a leaf's path, should an error need it."""

_DLPACK_CPU = 1
_ALIGNMENT = 64  # What XLA's kernels may assume of a buffer.


class Buffer(Protocol):
    """A JAX array on one device, or the buffer that a callback is given."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def require_torch() -> ModuleType:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(
            "The PyTorch bridge needs PyTorch, which could not be imported. Install the extra: "
            "pip install '.[torch]' in functad's checkout"
        ) from error


class _LazyTorch:
    """Stands for the module `torch`, which `import functad` must not import."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as doctest inspect a module's globals.
            raise AttributeError(name)
        setattr(self, name, getattr(require_torch(), name))
        return getattr(self, name)


if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch import device as Device
else:
    torch = _LazyTorch()
    Tensor = Device = object  # Annotations are evaluated, and must not import PyTorch.


def leaf_path(name: Naming, treedef: Treedef, index: int) -> Where:
    return lambda: show(name, treedef.paths[index])


def is_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor)


def is_inexact_tensor(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def torch_dtype(dtype: DTypeLike) -> "torch.dtype":
    return getattr(torch, np.dtype(dtype).name)


def numpy_dtype(tensor: Tensor) -> np.dtype:
    return jnp.dtype(str(tensor.dtype).removeprefix("torch."))


def _too_wide(where: Where, dtype: DTypeLike) -> TypeError:
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    return TypeError(
        f"{where()} is {dtype}, and JAX would cut its values to {narrow}. Turn on 64-bit types "
        f"with jax.config.update('jax_enable_x64', True), or cast it to {narrow} yourself."
    )


def jax_dtype(dtype: np.dtype, where: Where) -> np.dtype:
    """The dtype that JAX will use. Integers may narrow, since `narrow` checks each value."""
    found = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if found != dtype and jnp.issubdtype(dtype, jnp.inexact):
        raise _too_wide(where, dtype)
    return found


def narrow(tensor: Tensor, dtype: np.dtype, where: Where) -> Tensor:
    """The tensor in `dtype`, its `jax_dtype`. PyTorch's indices are int64, and mostly fit."""
    cast = tensor.to(torch_dtype(dtype))
    if cast is not tensor and not torch.equal(cast.to(tensor.dtype), tensor):
        raise TypeError(
            f"{where()} is {numpy_dtype(tensor)}, with a value that JAX would cut to fit {dtype}. "
            "Turn on 64-bit types with jax.config.update('jax_enable_x64', True)."
        )
    return cast


def as_array(x: ArrayLike, where: Where) -> jax.Array:
    """A traced leaf as a JAX array, with the values it had."""
    if isinstance(x, np.ndarray | np.generic):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        with np.errstate(over="ignore"):
            cast = np.array(x, dtype)
        if dtype != x.dtype and not np.array_equal(cast, x, equal_nan=True):
            raise _too_wide(where, x.dtype)
        x = cast
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def check_dense(tensor: Tensor, where: Where) -> None:
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(
            f"{where()} is a {tensor.layout} tensor on {tensor.device}, which JAX cannot read. "
            "Make it a dense tensor on the CPU or a CUDA device."
        )


def as_arrays(leaves: Sequence[ArrayLike], treedef: Treedef, name: Naming) -> list[jax.Array]:
    """The leaves of a struct as JAX arrays that can become tensors."""
    arrays = []
    for i, leaf in enumerate(leaves):
        where = leaf_path(name, treedef, i)
        x = as_array(leaf, where)
        if not hasattr(torch, x.dtype.name):
            raise TypeError(
                f"{where()} is {describe(x)}, for which PyTorch has no dtype. Cast it, or for a "
                "random key pass jax.random.key_data(key)."
            )
        arrays.append(x)
    return arrays


def array_view(tensor: Tensor) -> jax.Array:
    """The tensor as a JAX array, in the same memory if its layout allows."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    # JAX refuses stepped and expanded tensors, and gives transposed ones a layout of their own.
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT or tensor.is_pinned():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if not tensor.numel():  # It has no memory to point to.
        device = jax.local_devices(backend=tensor.device.type)[tensor.device.index or 0]
        return jax.device_put(np.zeros(tuple(tensor.shape), numpy_dtype(tensor)), device)
    # Axes of length 1 may have any stride, until the tensor is reshaped.
    tensor = tensor.view(-1).view(tensor.shape)
    with torch.cuda.device_of(tensor) if tensor.is_cuda else contextlib.nullcontext():
        return jax.dlpack.from_dlpack(tensor)


def array_copy(tensor: Tensor) -> jax.Array:
    if tensor.is_cuda:
        view = array_view(tensor)
        return jnp.copy(view).block_until_ready()
    return array_view(tensor.detach().clone(memory_format=torch.contiguous_format))


def take_array(tensors: list[Tensor]) -> jax.Array:
    """Pop a tensor and give JAX its memory, or a copy if anybody else could still write to it."""
    original = tensors.pop()
    tensor = original.detach()
    alive = weakref.ref(original)
    del original
    storage = tensor.untyped_storage()
    # Only a private function counts the holders of a storage. Without it we always copy.
    count = getattr(torch._C, "_storage_Use_Count", None)
    # Two holders are ours. A storage that cannot be resized is borrowed, as from NumPy.
    sole = count and alive() is None and count(storage._cdata) == 2 and storage.resizable()
    return array_view(tensor) if sole and not tensor.is_cuda else array_copy(tensor)


def device_of(x: Buffer) -> Device:
    kind, index = x.__dlpack_device__()  # type: ignore
    return torch.device("cpu") if kind == _DLPACK_CPU else torch.device("cuda", index)


def tensor_view(x: Buffer) -> Tensor:
    """The buffer as a tensor in the same memory."""
    if 0 in x.shape:
        return torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device_of(x))
    return torch.from_dlpack(x)


def tensor_copy(x: jax.Array) -> Tensor:
    if len(x.devices()) > 1:
        x = jax.device_put(x, min(x.devices(), key=lambda device: device.id))
    view = tensor_view(x)
    copy = view.clone()
    finish(view.device)
    return copy


def on_one_cpu(x: jax.Array) -> bool:
    devices = x.devices()
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


def finish(device: Device) -> None:
    """Wait for the work that PyTorch has queued."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
