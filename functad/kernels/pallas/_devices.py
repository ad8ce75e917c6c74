"""Which launcher a device gets."""

import importlib.util
import re
from typing import Any

import jax

from functad.core import compat
from functad.kernels.pallas._target import Target

_OLDEST = (8, 0)  # Triton refuses older GPUs, and JAX does not test Mosaic GPU on them.
# An abstract device has only a name.
_CAPABILITIES = {
    (8, 0): ("A100", "A30", "A800"),
    (8, 6): ("A10", "A10G", "A40"),
    (8, 9): ("L4", "L40", "L40S"),
    (9, 0): ("H100", "H200", "H800", "H20", "GH200"),
    (10, 0): ("B200", "GB200"),
}


def _default_device() -> Any:
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    try:
        real = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return abstract
    return (
        real if abstract is None or abstract.device_kind in ("cpu", real.device_kind) else abstract
    )


def _capability(device: Any) -> tuple[int, ...]:
    if match := re.fullmatch(r"(\d+)\.(\d+)\w*", str(getattr(device, "compute_capability", ""))):
        return int(match[1]), int(match[2])
    words = set(re.split(r"[ -]", getattr(device, "device_kind", "")))
    return next((c for c, names in _CAPABILITIES.items() if words.intersection(names)), (0, 0))


def choose_target(device: Any = None) -> Target | None:
    """The launcher for a device, or `None` if Pallas does not support it.

    The default is the abstract device of the current mesh, or else the first CUDA device.
    """
    capability = _capability(_default_device() if device is None else device)
    if capability < _OLDEST:
        return None
    # Both are imported only now: they take a second, and Triton is to leave JAX.
    if capability >= compat.MOSAIC_FROM and importlib.util.find_spec("absl"):
        from functad.kernels.pallas._mosaic import Mosaic

        return Mosaic()
    if importlib.util.find_spec("jax.experimental.pallas.triton"):
        from functad.kernels.pallas._triton import Triton

        return Triton()
    return None
