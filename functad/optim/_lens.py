"""What optax sees of the parameters: a true pytree whose leaves are those that have a gradient.

A `Lens` converts between that pytree and the user's struct, in both directions.

The pytree has the parameters' own structure and paths. Dataclasses and namespaces become stand-ins,
and leaves with no gradient become `Untrained` (both are in `_stand_ins.py`). A pytree of arrays
that all have gradients is left as it is, so optax then gets just what it would get without us.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import primitives
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from functad.optim._stand_ins import Container, Key, Untrained
from functad.sparse import Rows
from functad.tree import PyTree, Wrapped, flatten, is_inexact, is_traced, is_whole, unwrap

Place = tuple[KeyPath, frozenset[Key]]
"""Names one container of the parameters: its path and its keys."""
Orders = Mapping[Place, tuple[Key, ...]]
"""For each container, an order of its entries."""


@dataclasses.dataclass
class Kind:
    """What the containers of the parameters that share one class and one set of keys are like.

    Attributes:
        example: One of them, as optax sees it.
        trained: The keys under which any of them holds a trained leaf.
        statics: The static leaves that they hold, with their keys.
    """

    example: Container
    trained: set[Key] = dataclasses.field(default_factory=set)
    statics: list[tuple[Key, Untrained]] = dataclasses.field(default_factory=list)


class _Number:
    """Marks a trained leaf with its position in `Lens.grads`."""

    def __init__(self, index: int) -> None:
        self.index = index


class Lens:
    """Translates between the user's structs and optax's pytrees, for one gradient.

    Args:
        grads: The gradient. It has `None` wherever nothing is trained.
        params: The parameters, or `None` if the caller has not passed them.
        orders: The order in which optax is to see each container. By default it is JAX's.

    Attributes:
        grads: The gradients of the trained leaves. Other lists here are in the same order.
        values: The trained leaves themselves or, without `params`, their gradients again.
        slow: Under `optax.lookahead`, the slow copy of the trained leaves.
        given_orders: The orders that the containers have in the gradient.
        orders: The orders in which optax sees them.
        kinds: The containers of the parameters, by signature.
        structure: The structure of optax's pytree.
        root: Its outermost container, or `None` if the parameters are one array.
    """

    def __init__(self, grads: PyTree, params: PyTree, orders: Orders | None = None) -> None:
        self._slots, self._every = flatten(grads, lambda x: x is None or is_whole(x), "grads")
        layout = zip(self._slots, self._every.layout, strict=True)
        self._trained = [x is not None and not bookkeeping for x, bookkeeping in layout]
        self.grads = [x for x, trained in zip(self._slots, self._trained, strict=True) if trained]
        numbered = self.gradient([_Number(i) for i in range(len(self.grads))])
        only_trained = [x if t else None for x, t in zip(self._slots, self._trained, strict=True)]
        self._treedef = flatten(self._every.gradient(only_trained), is_whole)[1]

        # Lookahead keeps two copies of the parameters, and takes the gradient of one.
        lookahead = _is_lookahead(params) and not _is_lookahead(grads)
        self.params = params.fast if lookahead else params
        self.slow = self.read(params.slow, "params.slow") if lookahead else None
        self.values = self.grads if params is None else self.read(self.params, "params")
        self.given_orders: dict[Place, tuple[Key, ...]] = {}
        self.orders = dict(orders or {})
        self.kinds: dict[tuple[type, frozenset[Key]], Kind] = {}
        try:
            shown = self._show(numbered if params is None else self.params, numbered, ())
        except RecursionError:
            raise ValueError(
                "params is nested too deeply for optax, whose pytrees are limited to a few hundred "
                "levels by Python's recursion limit. Hold the links of a long chain in a list."
            ) from None
        with_paths, self.structure = jax.tree.flatten_with_path(shown)
        self._indices = [number.index for _, number in with_paths]
        self._index_at = {path: number.index for path, number in with_paths}
        self.root = Container.of(shown)

    def _show(self, x: PyTree, numbered: PyTree, path: KeyPath) -> PyTree:
        """This part of the parameters as optax sees it, with a `_Number` for each trained leaf."""
        x = without_wrapper(x)
        numbered = without_wrapper(numbered)
        if isinstance(numbered, _Number):
            return numbered
        parts = Container.of(x)
        if parts is None:
            if x is None and self.params is not None:
                return None
            # An array may be a tracer, which must not outlive its trace in JAX's cached structures.
            return Untrained(path, _shape_of(x) if is_traced(x) and hasattr(x, "dtype") else x)

        gradient = Container.of(numbered)
        numbers = gradient.entries if gradient else {}
        hidden = parts.static_fields if parts.is_record else set()
        if parts.is_record or parts.is_dict:
            hidden |= {key for key, child in parts.entries.items() if _is_static(child)}
        entries = {
            key: child if key in hidden else self._show(child, numbers.get(key), (*path, key))
            for key, child in parts.entries.items()
        }
        visible = None
        if parts.is_record or parts.is_dict:
            given = tuple(numbers if numbers.keys() == entries.keys() else entries)
            order = self._order((path, frozenset(given)), given, parts)
            if parts.is_record or hidden or order != _order_in_jax(parts):
                visible = tuple(key for key in order if key not in hidden)
        self._note(Container(parts.node, parts.aux, entries, visible))
        return parts.build(entries, visible)

    def _order(self, place: Place, given: tuple[Key, ...], parts: Container) -> tuple[Key, ...]:
        self.given_orders[place] = given
        return self.orders.setdefault(place, _order_in_jax(parts) or given)

    def _note(self, shown: Container) -> None:
        kind = self.kinds.setdefault(shown.signature, Kind(shown))
        if sum(map(shown.shows, shown.entries)) > sum(map(kind.example.shows, shown.entries)):
            kind.example = shown
        for key, child in shown.entries.items():
            if isinstance(child, Untrained):
                kind.statics.append((key, child))
            elif shown.shows(key) and jax.tree.leaves(child):
                kind.trained.add(key)

    @property
    def names(self) -> list[str]:
        """The path of each trained leaf, for messages."""
        return [keystr(path) for path in self._treedef.paths]

    @functools.cached_property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and dtype of each trained leaf."""
        return [_shape_of(x) for x in self.values]

    def trains(self, path: KeyPath) -> bool:
        """Whether optax's pytree has a leaf at this path, or below it."""
        return any(own[: len(path)] == path for own in self._index_at)

    def read(self, struct: PyTree, name: str) -> list[Any]:
        """What a struct that is built as the parameters holds at the trained leaves."""
        return self._treedef.flatten_up_to(struct, name)

    def gradient(self, values: Sequence[Any]) -> PyTree:
        """A struct that is built as the gradient, with `values` at the trained leaves."""
        take = iter(values).__next__
        slots = zip(self._slots, self._trained, strict=True)
        return self._every.gradient([take() if trained else x for x, trained in slots])

    def pack(self, values: Sequence[Any]) -> PyTree:
        """Optax's pytree, with `values` at the trained leaves."""
        return self.structure.unflatten([values[i] for i in self._indices])

    def unpack(self, tree: PyTree) -> list[Any]:
        """The inverse of `pack`."""
        by_index = dict(zip(self._indices, self.structure.flatten_up_to(tree), strict=True))
        return [by_index[i] for i in range(len(self.grads))]

    def pack_params(self, values: Sequence[Any]) -> PyTree:
        """As `pack`, but twice over where lookahead needs that."""
        tree = self.pack(values)
        return tree if self.slow is None else optax.LookaheadParams(tree, tree)

    def pack_if_alike(self, x: object, dense: Callable[[int, Rows], jax.Array]) -> object:
        """`x` as optax's pytree if it has an array for each trained leaf, and else `x` itself."""
        try:
            values = self.read(x, "")
        except ValueError:
            return x
        for value, shape in zip(values, self.shapes, strict=True):
            if not is_inexact(value) or np.shape(value) != shape.shape:
                return x
        return self.pack([dense(i, v) if isinstance(v, Rows) else v for i, v in enumerate(values)])

    def owner(self, path: KeyPath) -> int | None:
        """The trained leaf to which the leaf at this path of optax's state belongs, if any.

        State for one parameter lies in a copy of the parameters' structure, so its path has the
        parameter's path in it: `[0].mu` + `.layers[0].w`. Of several matches, the last is taken.
        """
        for end in range(len(path), -1, -1):
            for start in range(end + 1):
                if (index := self._index_at.get(path[start:end])) is not None:
                    return index
        return None


def without_wrapper(x: PyTree) -> PyTree:
    """The struct inside a result of `fd.tree.wrap`, and anything else as it is."""
    return without_wrapper(unwrap(x)) if isinstance(x, Wrapped) else x


def _shape_of(x: PyTree) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x))


def _is_lookahead(x: PyTree) -> bool:
    return isinstance(x, optax.LookaheadParams)


def _is_static(x: PyTree) -> bool:
    """Whether `x` holds static values, such as a name or a tuple of sizes, and nothing else."""
    leaves, treedef = flatten(x, lambda leaf: isinstance(leaf, _Number))
    return not leaves and any(value is not None for _, value, _ in treedef.statics())


def _order_in_jax(parts: Container) -> tuple[Key, ...] | None:
    """The order that the entries would have if the container were a pytree, or `None` if none."""
    cls = parts.node.cls
    if cls is OrderedDict or dataclasses.is_dataclass(cls):
        return tuple(parts.entries)
    try:  # JAX sorts a dict by its keys. A namespace counts as the dict of its attributes.
        return tuple(sorted(parts.entries, key=lambda k: k.key if parts.is_dict else k.name))  # type: ignore
    except TypeError:  # Such as keys that are members of an enum.
        return None


def _cast(x: ArrayLike, dtype: DTypeLike, weak: bool) -> jax.Array:
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if x.dtype == dtype and jax.typeof(x).weak_type == weak:
        return x
    bind = primitives.convert_element_type_p.bind
    return bind(x, new_dtype=jnp.dtype(dtype), weak_type=weak, sharding=None)


def strong(x: ArrayLike) -> jax.Array:
    """`x` as an array that is not weakly typed."""
    return _cast(x, jax.typeof(x).dtype, False)


def typed_as(new: ArrayLike, old: ArrayLike) -> jax.Array:
    """`new` with the dtype of `old`, and weak if that is, so that no step compiles again."""
    aval = jax.typeof(old)
    return _cast(new, aval.dtype, aval.weak_type)
