"""Convert the optimiser's state between the form that the user holds and the one that optax sees.

The user holds optax's own state, with a struct of the parameters' types wherever optax keeps a
value for each parameter. So its paths (`[0].mu.layers[0].w`), which are stored in checkpoints, are
the ones that bare optax gives. It has state for frozen leaves too, which optax must not see.

To find those structs in a state of any shape, we use a *template*: the shapes of the state that
`init` makes from the `Lens`. Wherever the template has a stand-in or an `Untrained`, so must the
state that optax gets.
"""

import functools

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from functad.optim._lens import Lens, typed_as, without_wrapper
from functad.optim._stand_ins import Container, Untrained
from functad.tree import PyTree, Wrapped, describe, flatten, is_inexact, is_traced, wrap
from functad.tree import map as map_struct

_NOTHING = object()


def to_pytree(lens: Lens, state: PyTree, template: PyTree) -> PyTree:
    """The state as optax should see it."""

    def walk(x: PyTree, like: PyTree, path: KeyPath) -> PyTree:
        if isinstance(like, Untrained | optax.MaskedNode):
            return like
        x = without_wrapper(x)
        wanted = Container.of(like)
        found = Container.of(x)
        if wanted and found and wanted.signature == found.signature:
            entries = {
                key: walk(found.entries[key], child, (*path, key)) if wanted.shows(key) else child
                for key, child in wanted.entries.items()
            }
            return wanted.build(entries, wanted.visible)
        if not jax.tree.leaves(like):
            # The state may have grown since `init`, as the measurements of `optax.monitor` do.
            return x if flatten(x)[0] else like
        if wanted or found or x is None:
            raise ValueError(
                f"The state is not this optimiser's: state{keystr(path)} is {describe(x)}, where "
                f"it keeps {describe(like)}. Make the state with fd.optimizer(tx).init(params), "
                "and pass it after the gradients or parameters."
            )
        _check_size(lens, x, like, path)
        return x

    return walk(state, template, ())


def _check_size(lens: Lens, x: jax.Array, like: jax.ShapeDtypeStruct, path: KeyPath) -> None:
    """Refuse an array that is too long because it holds state for frozen leaves as well."""
    if np.ndim(x) == like.ndim and np.size(x) > like.size and lens.owner(path) is None:
        raise ValueError(
            f"state{keystr(path)} is {describe(x)}, but the leaves that have a gradient need "
            f"{describe(like)}. An optimiser that keeps all leaves in one array, as optax.flatten "
            "does, cannot skip those that are frozen. Mask them out of it: "
            "optax.masked(optax.flatten(tx), mask)."
        )


def to_struct(lens: Lens, tree: PyTree, old: PyTree = _NOTHING) -> PyTree:
    """A pytree of optax's with the user's own classes in it.

    What is not trained comes from `old`, a struct of the same form. Without `old`, it is what a
    gradient holds there: `None`, a static field, or the offsets of a `Ragged`.
    """

    @functools.cache
    def gradient() -> PyTree:
        return lens.gradient(lens.shapes)

    def walk(x: PyTree, old: PyTree, path: KeyPath) -> PyTree:
        if isinstance(old, Wrapped):
            return wrap(walk(x, without_wrapper(old), path))
        if isinstance(x, Untrained):
            return _part_at(gradient(), x.functad_path) if old is _NOTHING else old
        if isinstance(x, optax.MaskedNode):
            if old is _NOTHING:
                return _masked_part(gradient(), path)
            return x if any(map(is_inexact, flatten(old)[0])) else old
        parts = Container.of(without_wrapper(x))
        if parts is None:
            return _as_weak(x, old)
        before = Container.of(old)
        if before and before.signature != parts.signature:
            before = None
        entries = {}
        for key, child in parts.entries.items():
            if parts.shows(key):
                entries[key] = walk(
                    child, before.entries[key] if before else _NOTHING, (*path, key)
                )
            elif before:
                entries[key] = before.entries[key]
            else:
                entries[key] = child if key in parts.static_fields else _blanked(child)
        # Keeping the old order of a dict spares a compiled step from compiling again.
        return (before or parts).build(entries, None)

    return walk(tree, old, ())


def _blanked(static: PyTree) -> PyTree:
    """What a gradient holds in place of static values."""
    return flatten(static)[1].gradient([])


def _part_at(struct: PyTree, path: KeyPath) -> PyTree:
    """What the struct holds at this path, or `None` if it has no such path."""
    for key in path:
        parts = Container.of(without_wrapper(struct))
        struct = parts.entries.get(key) if parts else None
    return struct


def _masked_part(gradient: PyTree, path: KeyPath) -> PyTree:
    """The state at this path, where a mask has removed a part of the parameters.

    Checkpoints hold the offsets of each `Ragged` in that part all the same, so they must stay.
    """
    suffixes = (_part_at(gradient, path[start:]) for start in range(len(path) + 1))
    part = next(found for found in suffixes if found is not None)
    if any(flatten(part)[1].layout):
        return map_struct(lambda _: optax.MaskedNode(), part)
    return optax.MaskedNode()


def _as_weak(new: object, old: object) -> object:
    """Keep a leaf weakly typed if it was, since a compiled step would otherwise compile again."""
    same = is_traced(new) and is_traced(old) and jax.typeof(new).dtype == jax.typeof(old).dtype
    return typed_as(new, old) if same else new  # type: ignore
