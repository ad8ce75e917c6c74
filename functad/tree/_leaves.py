"""What a leaf is: traced or static, differentiable or not, or an object that hides arrays.

A *traced* leaf is one that `fd.jit` passes to the compiled program: an array or a Python float. Any
other leaf is *static*: it is part of the program, and a new value compiles a new program.
"""

import enum
import functools
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Token
from jax.tree_util import KeyPath, keystr

PyTree = Any
"""Any struct: a JAX pytree, a plain dataclass or a namespace, nested at will."""

Naming = str | Callable[[KeyPath], str]
"""How an error prints a path: the name of the whole struct, or a function of the path."""

_TRACED = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.number, np.bool_, float, complex)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum)


def show(name: Naming, path: KeyPath) -> str:
    """A path as the user would write it, such as `model.layers[0]`."""
    return name + keystr(path) if isinstance(name, str) else name(path)


def is_traced(x: object) -> bool:
    """Whether `fd.jit` traces this leaf: arrays of numbers or keys, and Python floats."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUTMm"
    if isinstance(x, np.generic) and x.dtype.kind in "Vf":  # bfloat16 and its kin
        return True
    if isinstance(x, Token):  # It orders side effects, and is passed as an array is.
        return True
    # JAX's further kinds of array, such as a mutable `Ref`, have an `aval`.
    return (isinstance(x, _TRACED) and not isinstance(x, enum.Enum)) or hasattr(type(x), "aval")


def is_inexact(x: Any) -> bool:
    """Whether a traced leaf has a gradient."""
    return isinstance(x, float | complex) or (
        hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
    )


def is_tracer(x: object) -> bool:
    """Whether this stands for a value inside a transform."""
    return isinstance(x, jax.core.Tracer)


def describe(x: Any) -> str:
    """A short account of a value, for an error message."""
    if isinstance(x, type):
        return f"the class {x.__name__}"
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
    """The attributes that instances of this class keep in `__slots__`."""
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
    if jax.export.is_symbolic_dim(x):  # It converts to an array, but stands for an integer.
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
