"""What optax sees of a struct: a pytree of only the leaves that have a gradient.

At rest, the state is optax's own, with a struct of the parameters' types wherever optax keeps one
value a parameter. So its paths (`[0].mu.layers[0].weight`), which are stored data, are the ones
that bare optax gives. For each update those structs become `Leaves`, and are then put back.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from functad.optim._masks import translate
from functad.tree import Wrapped, flatten, is_whole


class Leaves(Wrapped):
    """One value for each leaf that has a gradient."""

    __slots__ = ()


def is_leaves(x: Any) -> bool:
    return isinstance(x, Leaves)


class View:
    """Translates between structs and `Leaves`, for one gradient struct."""

    def __init__(self, grads: Any) -> None:
        self._slots, self._every = flatten(grads, lambda x: x is None or is_whole(x), "grads")
        layout = zip(self._slots, self._every.layout, strict=True)
        self._active = [x is not None and not bookkeeping for x, bookkeeping in layout]
        self.grads = self._pick(self._slots)
        self._treedef = flatten(self._every.gradient(self._merge(self.grads)), is_whole)[1]

    def _pick(self, slots: Sequence[Any]) -> list[Any]:
        return [x for x, active in zip(slots, self._active, strict=True) if active]

    def _merge(self, values: Sequence[Any], rest: Sequence[Any] | None = None) -> list[Any]:
        take, rest = iter(values).__next__, rest or [None] * len(self._slots)
        return [take() if active else x for x, active in zip(rest, self._active, strict=True)]

    @property
    def names(self) -> list[str]:
        return [jax.tree_util.keystr(path) for path in self._treedef.paths]

    def pack(self, values: Sequence[Any]) -> Leaves:
        return Leaves._of(tuple(values), self._treedef)

    def read(self, struct: Any, name: str) -> list[Any]:
        """What a struct shaped as the parameters holds where there are gradients."""
        return self._treedef.flatten_up_to(struct, name)

    def write(self, values: Sequence[Any], struct: Any) -> Any:
        """`struct` with `values` where there are gradients."""
        return self._every.unflatten(self._merge(values, self._every.flatten_up_to(struct, "")))

    def gradient(self, values: Sequence[Any]) -> Any:
        """A struct as the gradient, holding `values`."""
        return self._every.gradient(self._merge(values, self._slots))

    def translate(self, tx: Any, params: Any) -> Any:
        return translate(tx, params, self._treedef, self.pack)


def _cast(x: Any, dtype: Any, weak: bool) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype == dtype and jax.typeof(x).weak_type == weak:
        return x
    bind = primitives.convert_element_type_p.bind
    return bind(x, new_dtype=jnp.dtype(dtype), weak_type=weak, sharding=None)


def strong(x: Any) -> jax.Array:
    """An array that is not weakly typed."""
    return _cast(x, jax.typeof(x).dtype, False)


def typed_as(new: Any, old: Any) -> jax.Array:
    """`new` with the dtype of `old`, and weak if that is, so that no step compiles again."""
    aval = jax.typeof(old)
    return _cast(new, aval.dtype, aval.weak_type)
