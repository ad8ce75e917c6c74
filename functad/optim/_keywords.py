"""Pass the extra keywords of `update`, such as a line search's `value_fn`, on to optax."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from functad.optim._lens import Lens
from functad.optim._masks import seeing_structs
from functad.optim._stand_ins import Container
from functad.optim._state import to_struct
from functad.sparse import Rows
from functad.tree import PyTree, node_of

_OFFERED = ("value", "grad", "value_fn", "obj_fn", "grad_fn")
"""Optax's names for facts about the loss. A training step may offer them to any optimiser."""


def translated(lens: Lens, x: object, grads: list[jax.Array]) -> object:
    """A keyword's value as optax should see it. `grads` is the gradient, with dense tables."""

    def dense(i: int, rows: Rows) -> jax.Array:
        return grads[i] if rows is lens.grads[i] else rows.todense()

    if callable(x) and (node_of(x) is None or isinstance(x, jax.tree_util.Partial)):
        return _on_structs(lens, x, dense)
    return lens.pack_if_alike(x, dense)


def _on_structs(
    lens: Lens, fun: Callable[..., object], dense: Callable[[int, Rows], jax.Array]
) -> Callable[..., object]:
    """Let optax call a function of the user's struct, such as the loss, with its own pytree."""

    def as_struct(arg: object) -> object:
        parts = Container.of(arg)
        if not (parts and lens.root and parts.signature == lens.root.signature):
            return arg
        return to_struct(lens, arg) if lens.params is None else to_struct(lens, arg, lens.params)

    @functools.wraps(fun, updated=())  # Optax reads the signature, to choose the keywords to pass.
    def on_pytrees(*args: object, **kwargs: object) -> object:
        with seeing_structs(None):  # The user's loss must mean what it means outside.
            result = fun(*map(as_struct, args), **kwargs)
        return lens.pack_if_alike(result, dense)

    return on_pytrees


def call_update(
    tx: optax.GradientTransformation, args: tuple[PyTree, ...], keywords: Mapping[str, object]
) -> tuple[PyTree, PyTree]:
    """Call `tx.update`, leaving out the keywords that it has no use for."""
    update: Callable[..., Any] = tx.update
    keywords = dict(keywords)
    if keywords and not isinstance(tx, optax.GradientTransformationExtraArgs):
        # It makes no promise to take keywords, but may: `MultiSteps` does.
        parameters = inspect.signature(update).parameters
        if all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
            keywords = {name: x for name, x in keywords.items() if name in parameters}
    while True:
        try:
            return update(*args, **keywords)
        except TypeError as error:
            # `optax.contrib.sam` promises to take keywords, but takes only one. When it lies deep
            # in a chain, nothing but Python's message tells which keyword it has refused.
            offered = (name for name in _OFFERED if name in keywords)
            refused = [n for n in offered if f"unexpected keyword argument {n!r}" in str(error)]
            if not refused:
                raise
            del keywords[refused[0]]
