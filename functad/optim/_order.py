"""Choose the order in which optax sees the entries of a dict, so that no state changes its leaf.

Most optimisers keep their state by path, and the order matters only to their random numbers. They
get JAX's order, with dicts sorted, and so give just what bare optax gives.

A *flat* state, such as that of `optax.flatten`, goes by position, and does not record whose each
position is. Checkpoints hold it in the order of the gradient's own dicts, so sorting would scramble
them. Instead the optimiser remembers the order of the first gradient that it is given, and uses
that for every later one. If the state from `init` already depends on the order, it keeps `init`'s.
"""

import weakref
from collections.abc import Callable

import jax
import optax
from jax.interpreters import partial_eval as pe

from functad.optim._lens import Lens, Orders, Place
from functad.optim._stand_ins import Key, Untrained
from functad.tree import PyTree

Init = Callable[[Lens, PyTree], PyTree]
"""Runs optax's `init` on a pytree of this lens."""


class OrderMemory:
    """The orders that one optax transformation has been given."""

    def __init__(self) -> None:
        self.at_init: dict[Place, tuple[Key, ...]] = {}
        self.settled: dict[Place, tuple[Key, ...]] = {}
        self.flat: dict[tuple[str, ...], bool] = {}  # By the paths of the trained leaves.

    def lens_for_init(self, grads: PyTree, params: PyTree, init: Init) -> Lens:
        lens = Lens(grads, params)
        for place, order in lens.given_orders.items():
            self.at_init.setdefault(place, order)
        return self._reordered(lens, grads, params, self.at_init | self.settled, init)

    def lens_for_update(self, grads: PyTree, params: PyTree, init: Init) -> Lens:
        lens = Lens(grads, params)
        given = lens.given_orders | self.settled
        started = lens.given_orders | self.at_init | self.settled
        if started != given and self._is_flat(lens, init):
            first = Lens(grads, params, started)
            if not _start_alike(first, Lens(grads, params, given), init):
                given = started
        self.settled = given
        return self._reordered(lens, grads, params, given, init)

    def _reordered(
        self, lens: Lens, grads: PyTree, params: PyTree, orders: Orders, init: Init
    ) -> Lens:
        differs = any(orders[place] != order for place, order in lens.orders.items())
        return Lens(grads, params, orders) if differs and self._is_flat(lens, init) else lens

    def _is_flat(self, lens: Lens, init: Init) -> bool:
        names = tuple(sorted(lens.names))
        if names not in self.flat:
            self.flat[names] = _is_flat(lens, init)
        return self.flat[names]


_MEMORIES: weakref.WeakKeyDictionary[object, OrderMemory] = weakref.WeakKeyDictionary()


def memory_of(tx: optax.GradientTransformation) -> OrderMemory:
    """One memory for a transformation, however often `optimizer` or `train_step` wraps it."""
    owner = getattr(tx.update, "__self__", tx.update)  # A bound method is new at each access.
    try:
        return _MEMORIES.setdefault(owner, OrderMemory())
    except TypeError:  # It cannot be hashed, or referred to weakly.
        return OrderMemory()


def _shared_state(lens: Lens, init: Init, values: list[jax.Array]) -> list[jax.Array]:
    """The leaves of a fresh state that belong to no one parameter."""
    state = init(lens, lens.pack_params(values))
    return [x for path, x in jax.tree.leaves_with_path(state) if lens.owner(path) is None]


def _is_flat(lens: Lens, init: Init) -> bool:
    """Whether the state that belongs to no one parameter changes when the parameters are gone."""
    shared = jax.eval_shape(lambda values: _shared_state(lens, init, values), lens.shapes)
    gone = lens.pack_params([Untrained((), shape) for shape in lens.shapes])
    try:
        bare = jax.tree.leaves(jax.eval_shape(lambda: init(lens, gone)))
    except Exception:  # It cannot start without arrays. Taking it for flat is the safe side.
        return True
    return [x.shape for x in shared] != [x.shape for x in bare]


def _start_alike(a: Lens, b: Lens, init: Init) -> bool:
    """Whether a fresh state is the same in both orders, as a vector of zeros is."""
    shapes = []
    for lens in (a, b):
        traced = jax.make_jaxpr(lambda values, v=lens: _shared_state(v, init, values))(lens.shapes)
        _, reads = pe.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
        if any(reads):
            return False
        shapes.append([aval.shape for aval in traced.out_avals])  # type: ignore
    return shapes[0] == shapes[1]
