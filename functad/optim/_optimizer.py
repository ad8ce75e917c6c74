"""`optimizer`: an optax transformation over structs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr

from functad.core import warn
from functad.optim._apply import check_shapes
from functad.optim._rowwise import Table, update_by_rows
from functad.optim._view import View, is_leaves, strong, typed_as
from functad.sparse import Rows
from functad.tree import describe, flatten, is_inexact, is_traced, is_tracer


class _Optimizer:
    def __init__(self, tx: Any) -> None:
        self.tx = optax.with_extra_args_support(tx)
        self.outline: Any = None  # The state's structure down to the per-parameter structs.
        self.warned = False

    def init(self, params: Any) -> Any:
        leaves, treedef = flatten(params, name="params")
        treedef.check_static("params", hashable=False)
        floats = [p for p, x in zip(treedef.paths, leaves, strict=True) if type(x) is float]
        if floats and not self.warned:
            self.warned = True
            warn(
                f"These Python floats will be trained: "
                f"{', '.join('params' + keystr(path) for path in floats)}. To fix a "
                "hyperparameter, declare it with fd.static_field, select it with frozen=, or pass "
                "it outside the parameters. To train it without this warning, make it an array."
            )
        kept = zip(leaves, treedef.layout, strict=True)
        view = View(treedef.gradient(x if is_inexact(x) or keep else None for x, keep in kept))
        state = view.translate(self.tx, params).init(view.pack([strong(x) for x in view.grads]))
        state = jax.tree.map(lambda x: strong(x) if type(x) in (int, float) else x, state)
        restore = lambda x: view.gradient(x._leaves) if is_leaves(x) else _beside(leaves, x)
        return jax.tree.map(restore, state, is_leaf=is_leaves)

    def update(self, grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        view = View(grads)
        if not view.grads:
            return grads, state
        tx = view.translate(self.tx, grads if params is None else params)
        values = [] if params is None else _read_params(view, params)
        old, inner = self._open(tx, view, state)
        extra = {key: _keyword(key, x, view, params) for key, x in extra.items()}
        tables = [
            Table.of("params" + name, g) if isinstance(g, Rows) else None
            for name, g in zip(view.names, view.grads, strict=True)
        ]
        kept, structure = jax.tree.flatten(inner)

        def flat(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            first, last = len(tables), len(tables) + len(kept)
            given = view.pack([strong(g) for g in inputs[:first]])
            now = None if params is None else view.pack(inputs[last:])
            updates, new = tx.update(given, structure.unflatten(inputs[first:last]), now, **extra)
            return list(updates._leaves), structure.flatten_up_to(new)

        inputs = [*view.grads, *kept, *values]
        if any(tables):
            owners = [*tables, *_owners(inner, tables), *tables[: len(values)]]
            updates, new = update_by_rows(flat, inputs, owners)
        else:
            updates, new = flat(inputs)
        return view.gradient(updates), self._close(view, old, structure.unflatten(new))

    def by_rows(self, grads: Any, state: Any, params: Any) -> list[Any]:
        """The arrays of `params` and `state` that `update` changes by rows."""
        view = View(grads)
        if not any(rows := [g if isinstance(g, Rows) else None for g in view.grads]):
            return []
        inner = self._open(view.translate(self.tx, params), view, state)[1]
        arrays = [*view.read(params, "params"), *jax.tree.leaves(inner)]
        return [x for x, own in zip(arrays, rows + _owners(inner, rows), strict=True) if own]

    def _open(self, tx: Any, view: View, state: Any) -> tuple[list[Any], Any]:
        """The state's parts, and the state as optax should see it."""
        if self.outline is None:
            shapes = [jax.ShapeDtypeStruct(np.shape(g), jnp.result_type(g)) for g in view.grads]
            self.outline = jax.tree.flatten(jax.eval_shape(tx.init, view.pack(shapes)), is_leaves)
        marks, outline = self.outline
        try:
            parts = outline.flatten_up_to(state)
        except ValueError as error:
            raise ValueError(
                f"The state, {describe(state)}, is not this optimiser's. Make it with "
                "fd.optimizer(tx).init(params), and pass it after the gradients or parameters."
            ) from error
        opened = [
            view.pack(view.read(x, "the state of params")) if is_leaves(mark) else x
            for mark, x in zip(marks, parts, strict=True)
        ]
        return parts, outline.unflatten(opened)

    def _close(self, view: View, parts: list[Any], inner: Any) -> Any:
        marks, outline = self.outline
        return outline.unflatten(
            view.write(new._leaves, old) if is_leaves(mark) else _as_weak(new, old)
            for mark, old, new in zip(marks, parts, outline.flatten_up_to(inner), strict=True)
        )


def _owners(state: Any, tables: list[Any]) -> list[Any]:
    """For each leaf of optax's state, the entry of `tables` for the table whose rows it has."""
    owners = []
    for part in jax.tree.leaves(state, is_leaves):
        for x, table in (
            zip(part._leaves, tables, strict=True) if is_leaves(part) else [(part, None)]
        ):
            for leaf in jax.tree.leaves(x):
                owners.append(table if table and np.shape(leaf)[:1] == table.shape[:1] else None)
    return owners


def _beside(params: list[Any], x: Any) -> Any:
    """Put a counter on the parameters' mesh, where the first step would move it."""
    shardings = (p.sharding for p in params if isinstance(p, jax.Array) and not is_tracer(p))
    sharding = next((s for s in shardings if isinstance(s, NamedSharding)), None)
    if sharding is None or not isinstance(x, jax.Array) or is_tracer(x) or x.committed:
        return x
    return jax.device_put(x, NamedSharding(sharding.mesh, PartitionSpec()))


def _as_weak(new: Any, old: Any) -> Any:
    same = is_traced(new) and is_traced(old) and jax.typeof(new).dtype == jax.typeof(old).dtype
    return typed_as(new, old) if same else new


def _read_params(view: View, params: Any) -> list[jax.Array]:
    values = view.read(params, "params")
    for name, x, g in zip(view.names, values, view.grads, strict=True):
        check_shapes(name, x, g, "gradient")
    return [strong(x) for x in values]


def _keyword(key: str, x: Any, view: View, params: Any) -> Any:
    """Line searches take the gradient and the loss function under these names."""
    if key == "grad":
        return view.pack(view.read(x, key))
    if key in ("value_fn", "obj_fn") and params is not None:
        fn: Callable[..., Any] = x
        wrapped: Any = lambda leaves, *a, **k: fn(view.write(leaves._leaves, params), *a, **k)
        # Optax reads the signature, to choose the keywords to pass.
        return functools.wraps(fn, updated=())(wrapped)
    return x


def optimizer(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Make an optax transformation work on structs, `None` gradients and `Rows`.

    Its masks and labels may be structs, or functions of the parameter struct, and `update` passes
    on extra keywords. A leaf whose gradient is `None` keeps its value and its state. For `Rows`, a
    touched row gets what the dense optimiser would give it, and other rows and their state stay as
    they are; an optimiser that cannot work so is refused.

    >>> tx = fd.optimizer(optax.sgd(0.5))
    >>> params = {"w": jnp.array(3.0), "name": "a"}
    >>> updates, state = tx.update({"w": jnp.array(2.0), "name": None}, tx.init(params), params)
    >>> fd.apply_updates(params, updates)
    {'w': Array(2., dtype=float32, weak_type=True), 'name': 'a'}
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"The optimiser is {describe(tx)}, which has no init and update. Pass an optax "
            "transformation, such as optax.adam(1e-3)."
        )
    if isinstance(getattr(tx.init, "__self__", None), _Optimizer):
        return tx  # type: ignore
    made = _Optimizer(tx)
    return optax.GradientTransformationExtraArgs(made.init, made.update)  # type: ignore
