"""Structs as flat dicts of NumPy arrays. The keys and encodings are stored data: never change them.

A key is the leaf's path as `jax.tree_util.keystr` prints it. The encodings:

    Python float, complex, int, bool    0-d float64, complex128, int64 (uint64 past that), bool
    PRNG key                            its `jax.random.key_data`
    bfloat16 and smaller floats         float32, which holds them exactly
    integers under 8 bits               int8
    any other array                     itself

Which leaves get a key does not follow what `fd.jit` traces. Every Python number outside a static
field is stored, and an NNX variable is stored once for each place that holds it.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from functad.tree._flatten import flatten
from functad.tree._leaves import PyTree, describe
from functad.tree._mutable import Mutable, copy
from functad.tree._nodes import HYPERPARAMETER
from functad.tree._treedef import Treedef

T = TypeVar("T")


def to_dict(tree: PyTree) -> dict[str, np.ndarray]:
    """Return `{path: NumPy array}` for the arrays and Python numbers of a struct.

    The result suits `numpy.savez`, safetensors and Orbax. Strings, enums, functions and static
    fields are not stored: `from_dict` takes them from its template.

    >>> fd.tree.to_dict({"w": [1.5], "step": 3, "name": "a"})
    {"['w'][0]": array(1.5), "['step']": array(3)}
    """
    return {key: _encode(key, leaf) for key, leaf in _Keyed.of(tree).stored().items()}


def from_dict(like: T, flat: Mapping[str, ArrayLike]) -> T:
    """Return a struct built as `like`, with the values that `to_dict` stored in `flat`.

    Keys and shapes must match, and each value must fit its leaf's dtype exactly. Leaves get the
    type, dtype and sharding of those in `like`, which may be `jax.ShapeDtypeStruct`s.

    >>> fd.tree.from_dict({"w": 0.0, "step": 0}, fd.tree.to_dict({"w": 1.5, "step": 3}))
    {'w': 1.5, 'step': 3}
    """
    template = _Keyed.of(like)
    wanted = template.stored()
    # A saved optimiser state may have a value for a hyperparameter of an Equinox layer, where the
    # template has None because that float is not trained. The value is restored, and never used.
    for key, role in zip(template.keys, template.treedef.roles, strict=True):
        if role == HYPERPARAMETER and key in flat and key not in wanted:
            wanted[key] = jax.ShapeDtypeStruct((), np.asarray(flat[key]).dtype)
    _check_keys(wanted, flat)
    values = {key: _decode(key, leaf, np.asarray(flat[key])) for key, leaf in wanted.items()}
    objects: list[Mutable] = []
    leaves = [values.get(key) for key in template.keys]
    return _share_again(template.treedef.unflatten(leaves, objects), objects, template.objects)


class _Keyed(NamedTuple):
    """A struct flattened for storage. Each `None` is a leaf too, but is not stored."""

    keys: list[str]
    leaves: list[Any]
    treedef: Treedef
    objects: list[Mutable]

    @staticmethod
    def of(tree: PyTree) -> "_Keyed":
        objects: list[Mutable] = []
        leaves, treedef = flatten(tree, _is_number_or_none, objects=objects, share=False)
        treedef.check_static("struct", hashable=False)
        return _Keyed([keystr(path) for path in treedef.paths], leaves, treedef, objects)

    def stored(self) -> dict[str, Any]:
        found = {}
        for key, leaf in zip(self.keys, self.leaves, strict=True):
            if leaf is None:
                continue
            if key in found:
                raise ValueError(
                    f"Two leaves print as {key!r}. Give their dict keys different reprs."
                )
            found[key] = leaf
        return found


def _is_number_or_none(x: object) -> bool:
    return x is None or (isinstance(x, int | float) and not isinstance(x, enum.Enum))


def _check_keys(wanted: Mapping[str, object], flat: Mapping[str, object]) -> None:
    faults = []
    if missing := [key for key in wanted if key not in flat]:
        faults.append(f"lacks {missing}")
    if extra := [key for key in flat if key not in wanted]:
        faults.append(f"has the extra {extra}")
    if faults:
        raise ValueError(
            f"The saved dict {' and '.join(faults)}. Pass a template with the structure that was "
            "saved, or add and drop keys in the dict first."
        )


def _share_again(tree: T, objects: list[Mutable], originals: list[Mutable]) -> T:
    """Make one object of those that are one in the template, unless their saved values differ."""
    first: dict[int, Mutable] = {}
    repeats: dict[int, Mutable] = {}
    for x, original in zip(objects, originals, strict=True):
        earlier = first.setdefault(id(original), x)
        if earlier is not x and _stored_bytes(earlier) == _stored_bytes(x):
            repeats[id(x)] = earlier
    if not repeats:
        return tree
    # The objects that the repeats are replaced by must not be copied themselves.
    return copy(tree, repeats | {id(x): x for x in repeats.values()})


def _stored_bytes(tree: PyTree) -> list[bytes]:
    return [array.tobytes() for array in to_dict(tree).values()]


def _is_key(x: object) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key)


def _encode(key: str, leaf: ArrayLike) -> np.ndarray:
    # A copy, since a view would follow a donated buffer or the user's later writes.
    array = np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
    if array.dtype == object:
        raise ValueError(f"{key} is {leaf}, which does not fit 64 bits. Store it another way.")
    if array.dtype.type.__module__ == "numpy":
        return array
    # `numpy.savez` would write any other dtype as raw bytes.
    if jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(np.int8)
    if jnp.issubdtype(array.dtype, jnp.floating) or np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)
    raise ValueError(f"{key} is {describe(array)}, a dtype that cannot be stored. Cast it first.")


def _decode(key: str, like: Any, saved: np.ndarray) -> ArrayLike:
    """The saved array as a leaf of the type, dtype and sharding of `like`."""
    is_python_number = not hasattr(like, "dtype")
    on_host = is_python_number or isinstance(like, np.ndarray | np.generic)
    if _is_key(like):
        stored = jax.eval_shape(jax.random.key_data, like)
    else:
        stored = np.asarray(like) if is_python_number else like
    if saved.shape != stored.shape:
        raise ValueError(
            f"{key} was saved with shape {saved.shape}, but the template needs {stored.shape}. "
            "Build the template with the sizes that were saved."
        )

    # Unless 64-bit types are enabled, JAX narrows them without a word. So check the narrow one.
    dtype = np.dtype(stored.dtype if on_host else jax.dtypes.canonicalize_dtype(stored.dtype))
    if type(like) is int and jnp.issubdtype(saved.dtype, jnp.integer):
        dtype = saved.dtype  # A Python int holds any of them.
    value = _cast_exactly(saved, dtype)
    if value is None:
        fix = "Build the template with the saved dtype, or cast the saved array first."
        if dtype != stored.dtype:
            fix = f"JAX holds {stored.dtype} as that. Set jax_enable_x64, or use a NumPy template."
        raise ValueError(
            f"{key} was saved as {describe(saved)}, whose values do not fit the template's "
            f"{dtype}. {fix}"
        )

    if is_python_number:
        return value.item()
    if on_host:
        return value if isinstance(like, np.ndarray) else value[()]
    return _on_device(value, like)


def _on_device(value: Any, like: Any) -> jax.Array:
    if _is_key(like):
        value = jax.random.wrap_key_data(jnp.asarray(value), dtype=like.dtype)
    elif getattr(like, "weak_type", False) and not like.shape:
        # A Python number stays weakly typed, so that a resumed run promotes as the first did.
        number = value.item()
        value = number if jax.typeof(number).dtype == value.dtype else value
    return jax.device_put(value, like.sharding if getattr(like, "committed", True) else None)


def _cast_exactly(saved: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`saved` in this dtype, or `None` if that would change a value or the kind of number."""
    if saved.dtype == dtype:
        return saved.copy()
    kinds = (jnp.floating, jnp.complexfloating, jnp.integer)
    if not any(jnp.issubdtype(saved.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds):
        return None
    # NumPy cannot cast or compare every pair of the narrow types, so go through a wide one.
    exact = _encode("", saved)
    with np.errstate(all="ignore"):
        value = exact.astype(dtype)
        found = _encode("", value)
        same = (found == exact) | (np.isnan(found) & np.isnan(exact))
    return value if same.all() else None
