"""Structs as flat dicts of NumPy arrays. The keys and encodings are stored data: never change them.

A key is the leaf's path as `jax.tree_util.keystr` prints it. The encodings:

    Python float, complex, int, bool    0-d float64, complex128, int64 (uint64 past that), bool
    PRNG key                            its `jax.random.key_data`
    bfloat16 and smaller floats         float32, which holds them exactly
    integers under 8 bits               int8
    any other array                     itself
"""

import enum
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from functad.tree._flatten import Treedef, flatten
from functad.tree._leaves import describe

T = TypeVar("T")


def _flatten(tree: Any) -> tuple[dict[str, Any], Treedef]:
    is_int = lambda x: isinstance(x, int) and not isinstance(x, enum.Enum)
    leaves, treedef = flatten(tree, is_int)
    treedef.check_static("struct", hashable=False)
    keyed: dict[str, Any] = {}
    for key, leaf in zip(map(keystr, treedef.paths), leaves, strict=True):
        if key in keyed:
            raise ValueError(f"Two leaves print as {key!r}. Give their dict keys different reprs.")
        keyed[key] = leaf
    return keyed, treedef


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _encode(key: str, leaf: Any) -> np.ndarray:
    # A copy, since a view would follow a donated buffer or the user's later writes.
    array = np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
    if array.dtype == object:
        raise ValueError(f"{key} is {leaf}, which does not fit 64 bits. Store it another way.")
    if array.dtype.type.__module__ != "numpy":  # numpy.savez would write it as raw bytes.
        return array.astype(np.int8 if jnp.issubdtype(array.dtype, jnp.integer) else np.float32)
    return array


def to_dict(tree: Any) -> dict[str, np.ndarray]:
    """Return `{path: NumPy array}` for the arrays and Python numbers of a struct.

    The result suits `numpy.savez`, safetensors and Orbax. Strings, enums, functions and static
    fields are not stored: `from_dict` takes them from its template.

    >>> fd.tree.to_dict({"w": [1.5], "step": 3, "name": "a"})
    {"['w'][0]": array(1.5), "['step']": array(3)}
    """
    return {key: _encode(key, leaf) for key, leaf in _flatten(tree)[0].items()}


def from_dict(like: T, flat: Mapping[str, Any]) -> T:
    """Return a struct built as `like`, with the values that `to_dict` stored in `flat`.

    Keys and shapes must match, and each value must fit its leaf's dtype exactly. Leaves get the
    type, dtype and sharding of those in `like`, which may be `jax.ShapeDtypeStruct`s.

    >>> fd.tree.from_dict({"w": 0.0, "step": 0}, fd.tree.to_dict({"w": 1.5, "step": 3}))
    {'w': 1.5, 'step': 3}
    """
    keyed, treedef = _flatten(like)
    missing, extra = [k for k in keyed if k not in flat], [k for k in flat if k not in keyed]
    if missing or extra:
        faults = [f"lacks {missing}"] * bool(missing) + [f"has the extra {extra}"] * bool(extra)
        raise ValueError(
            f"The saved dict {' and '.join(faults)}. Pass a template with the structure that was "
            "saved, or add and drop keys in the dict first."
        )
    return treedef.unflatten([_decode(k, leaf, np.asarray(flat[k])) for k, leaf in keyed.items()])


def _decode(key: str, like: Any, saved: np.ndarray) -> Any:
    if _is_key(like):
        stored = jax.eval_shape(jax.random.key_data, like)
    else:
        stored = like if hasattr(like, "dtype") else np.asarray(like)
    if saved.shape != stored.shape:
        raise ValueError(
            f"{key} was saved with shape {saved.shape}, but the template needs {stored.shape}. "
            "Build the template with the sizes that were saved."
        )
    huge = saved.dtype == np.uint64 and not hasattr(like, "dtype") and stored.dtype.kind == "i"
    dtype = np.dtype(np.uint64 if huge else stored.dtype)
    if (value := _cast_exactly(saved, dtype)) is None:
        raise ValueError(
            f"{key} was saved as {describe(saved)}, whose values do not fit the template's "
            f"{dtype}. Build the template with the saved dtype, or cast the saved array first."
        )
    if isinstance(like, np.ndarray | np.generic):
        return value if isinstance(like, np.ndarray) else value[()]
    if not hasattr(like, "dtype"):
        return value.item()
    if _is_key(like):
        value = jax.random.wrap_key_data(jnp.asarray(value), dtype=like.dtype)
    elif getattr(like, "weak_type", False) and not like.shape:
        value = value.item()  # Stays weak, so that a resumed run promotes as the first did.
    return jax.device_put(value, like.sharding if getattr(like, "committed", True) else None)


def _cast_exactly(saved: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    for kind in (jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_):
        if jnp.issubdtype(saved.dtype, kind) and jnp.issubdtype(dtype, kind):
            with np.errstate(all="ignore"):
                value = saved.astype(dtype)
                same = saved.dtype == dtype or np.all((value == saved) | (saved != saved))
            return value if same else None
    return None
