"""What a leaf is: traced or static, differentiable or not, or hiding arrays."""

import enum
import functools
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

PyTree = Any
"""Any struct: a JAX pytree, a plain dataclass or a namespace, nested at will."""

_TRACED = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.number, np.bool_, float, complex)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum)


def is_traced(x: Any) -> bool:
    """Whether `fd.jit` traces this leaf: arrays of numbers or keys, and Python floats."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUTMm"
    if isinstance(x, np.generic) and x.dtype.kind in "Vf":  # bfloat16 and its kin
        return True
    return (isinstance(x, _TRACED) and not isinstance(x, enum.Enum)) or hasattr(type(x), "aval")


def is_inexact(x: Any) -> bool:
    """Whether a traced leaf has a gradient."""
    return isinstance(x, float | complex) or (
        hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
    )


def is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def describe(x: Any) -> str:
    """A short account of a value, for an error message."""
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return f"{x.dtype}[{','.join(map(str, x.shape))}]"
    if isinstance(x, list | tuple):
        return f"a {type(x).__name__} of length {len(x)}"
    if isinstance(x, dict):
        return f"a dict with keys {list(x)}"
    if isinstance(x, types.SimpleNamespace):
        return f"a namespace with {list(vars(x))}"
    if x is None or isinstance(x, int | float | complex | str | enum.Enum):
        return repr(x)
    return f"a {type(x).__name__}"


def slot_names(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    )


def holds_arrays(x: Any, depth: int = 6, seen: set[int] | None = None) -> bool:
    """Whether an object that is no struct has an array within reach."""
    seen = set() if seen is None else seen
    if id(x) in seen or x is None or isinstance(x, (*_CODE, str, bytes, int, float, np.generic)):
        return False
    seen.add(id(x))
    if any(hasattr(type(x), name) for name in ("__array__", "__dlpack__", "__jax_array__")):
        return not isinstance(x, np.ndarray) or is_traced(x) or x.dtype == object
    if isinstance(x, Mapping):
        parts = list(x.values())
    elif isinstance(x, list | tuple | set | frozenset | deque):
        parts = list(x)
    elif isinstance(x, functools.partial):
        parts = [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, types.MethodType):
        parts = [x.__self__]
    else:
        parts = [getattr(x, name, None) for name in slot_names(type(x))]
        parts += getattr(x, "__dict__", {}).values()
    # A container of a class that we do not know looks like a struct, so its floats count too.
    if len(seen) == 1 and isinstance(x, dict | list | tuple | deque) and float in map(type, parts):
        return True
    return depth > 0 and any(holds_arrays(part, depth - 1, seen) for part in parts)
