"""`optimizer`: an optax transformation over structs, `None` gradients and `Rows`.

Optax runs unchanged, and nothing here knows how an optimiser is built. Each call has three parts:

1. It converts its arguments to true pytrees of only the leaves that have a gradient. `_lens.py`
   does that for the gradient and the parameters, `_state.py` for the state, and `_keywords.py` for
   further keywords. `_order.py` chooses the order of the leaves.
2. It runs optax, with JAX's tree functions able to see into masks that are structs (`_masks.py`).
   If some gradients are `Rows`, it runs on the touched rows only (`_rowwise.py`).
3. It converts the results back to the user's types.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr

from functad.core import warn
from functad.optim._apply import check_shapes
from functad.optim._float16 import warn_of_underflow
from functad.optim._keywords import call_update, translated
from functad.optim._lens import Lens, strong
from functad.optim._masks import as_pytrees, is_seeing_structs, seeing_structs
from functad.optim._order import memory_of
from functad.optim._rowwise import Table, update_by_rows
from functad.optim._state import to_pytree, to_struct
from functad.sparse import Rows
from functad.tree import PyTree, Treedef, describe, flatten, is_inexact, is_tracer

Run = Callable[[Sequence[jax.Array], PyTree, Sequence[jax.Array]], tuple[PyTree, PyTree]]
"""Optax's `update`, given the trained leaves' gradients, the state, and the leaves' values."""


@dataclasses.dataclass(frozen=True)
class _Template:
    """The shapes of the state that `init` makes for parameters of this structure and shape."""

    params: tuple[object, list[jax.ShapeDtypeStruct]]
    state: PyTree


class _Optimizer:
    def __init__(self, tx: optax.GradientTransformation) -> None:
        self.tx = tx
        self.orders = memory_of(tx)
        self.template: _Template | None = None
        self.warned_of_floats = False

    def init(self, params: PyTree) -> PyTree:
        if is_seeing_structs():  # It is part of a chain that another `optimizer` has wrapped.
            return self.tx.init(params)
        # Checkpoints hold state for every place of a shared NNX variable, though one is enough.
        leaves, treedef = flatten(params, name="params", share=False)
        treedef.check_static("params", hashable=False)
        self._warn_of_floats(leaves, treedef)
        # Any float leaf may have a gradient later, so each gets state.
        kept = zip(leaves, treedef.layout, strict=True)
        grads = treedef.gradient([x if is_inexact(x) or layout else None for x, layout in kept])
        lens = self.orders.lens_for_init(grads, params, self._init)
        state = self._init(lens, lens.pack([strong(x) for x in lens.values]))
        warn_of_underflow(lens, state, lambda *args, **extra: self._update(lens, args, extra))
        return to_struct(lens, _on_mesh_of(leaves, state))

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        if is_seeing_structs():
            return call_update(self.tx, (grads, state, params), extra)
        lens = self.orders.lens_for_update(grads, params, self._init)
        if not lens.grads:
            return grads, state
        _check_gradient(lens)
        inner = self._open(lens, state)

        def run(
            grads: Sequence[jax.Array], inner: PyTree, values: Sequence[jax.Array]
        ) -> tuple[PyTree, PyTree]:
            grads = [strong(g) for g in grads]
            given = None if params is None else lens.pack([strong(x) for x in values])
            if lens.slow is not None:
                given = optax.LookaheadParams(given, lens.pack(lens.slow))  # type: ignore
            keywords = {name: translated(lens, x, grads) for name, x in extra.items()}
            return self._update(lens, (lens.pack(grads), inner, given), keywords)

        if any(isinstance(g, Rows) for g in lens.grads):
            updates, inner = _run_by_rows(lens, run, inner)
            return lens.gradient(updates), to_struct(lens, inner, state)
        updates, inner = run(lens.grads, inner, lens.values)
        return _as_gradient(lens, updates), to_struct(lens, inner, state)

    def by_rows(self, grads: PyTree, state: PyTree, params: PyTree) -> list[jax.Array]:
        """The arrays of `params` and `state` that `update` changes by rows."""
        lens = self.orders.lens_for_update(grads, params, self._init)
        tables = [i for i, g in enumerate(lens.grads) if isinstance(g, Rows)]
        if not tables:
            return []
        inner = self._open(lens, state)
        owned = zip(jax.tree.leaves(inner), _row_owners(lens, inner), strict=True)
        return [lens.values[i] for i in tables] + [x for x, owner in owned if owner in tables]

    def _init(self, lens: Lens, params: PyTree) -> PyTree:
        with seeing_structs(lens):
            state = self.tx.init(params)
        (state,) = as_pytrees(lens, [state])
        # A Python number would come back from the first step as an array, and compile it again.
        return jax.tree.map(lambda x: strong(x) if type(x) in (int, float) else x, state)

    def _update(
        self, lens: Lens, args: tuple[PyTree, ...], keywords: dict[str, object]
    ) -> tuple[PyTree, PyTree]:
        with seeing_structs(lens):
            updates, state = call_update(self.tx, args, keywords)
        return as_pytrees(lens, [updates])[0], as_pytrees(lens, [state])[0]

    def _open(self, lens: Lens, state: PyTree) -> PyTree:
        """The state as optax should see it."""
        template = self.template
        if template is None or template.params != (lens.structure, lens.shapes):
            made = jax.eval_shape(lambda xs: self._init(lens, lens.pack_params(xs)), lens.shapes)
            template = self.template = _Template((lens.structure, lens.shapes), made)
        return to_pytree(lens, state, template.state)

    def _warn_of_floats(self, leaves: list[object], treedef: Treedef) -> None:
        floats = [path for path, x in zip(treedef.paths, leaves, strict=True) if type(x) is float]
        if floats and not self.warned_of_floats:
            self.warned_of_floats = True
            warn(
                f"These Python floats will be trained: "
                f"{', '.join('params' + keystr(path) for path in floats)}. To fix a "
                "hyperparameter, declare it with fd.static_field, select it with frozen=, or pass "
                "it outside the parameters. To train it without this warning, make it an array."
            )


def _check_gradient(lens: Lens) -> None:
    """Refuse a gradient of another shape than its parameter, which optax would broadcast."""
    if lens.params is not None:
        for name, x, g in zip(lens.names, lens.values, lens.grads, strict=True):
            # DP-SGD takes one gradient for each example. `_as_gradient` checks that it sums them.
            per_example = is_inexact(x) and np.ndim(g) > 0 and np.shape(g)[1:] == np.shape(x)
            if isinstance(g, Rows) or not per_example:
                check_shapes(name, x, g, "gradient")


def _as_gradient(lens: Lens, updates: PyTree) -> PyTree:
    """Optax's updates, in a struct that is built as the gradient."""
    if jax.tree.structure(updates) != lens.structure:  # Lookahead updates two copies.
        return to_struct(lens, updates)
    values = lens.unpack(updates)
    if lens.params is not None:
        for name, x, g, update in zip(lens.names, lens.values, lens.grads, values, strict=True):
            if np.shape(update) != np.shape(x):
                check_shapes(name, x, g, "gradient")
    return lens.gradient(values)


def _run_by_rows(lens: Lens, run: Run, state: PyTree) -> tuple[list, PyTree]:
    """Apply `run`, which is written for dense gradients, to the rows that the gradient touches."""
    tables = [
        Table.of("params" + name, g) if isinstance(g, Rows) else None
        for name, g in zip(lens.names, lens.grads, strict=True)
    ]
    kept, structure = jax.tree.flatten(state)
    values = [] if lens.params is None else [strong(x) for x in lens.values]

    def on_lists(inputs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        first = len(tables)
        last = first + len(kept)
        updates, new = run(inputs[:first], structure.unflatten(inputs[first:last]), inputs[last:])
        if jax.tree.structure((updates, new)) != jax.tree.structure(
            (lens.pack(lens.shapes), state)
        ):
            next(filter(None, tables)).refuse("it changes the structure of its state or updates")
        return lens.unpack(updates), jax.tree.leaves(new)

    of_state = [None if owner is None else tables[owner] for owner in _row_owners(lens, state)]
    owners = [*tables, *of_state, *tables[: len(values)]]
    updates, new = update_by_rows(on_lists, [*lens.grads, *kept, *values], owners)
    return updates, structure.unflatten(new)


def _row_owners(lens: Lens, state: PyTree) -> list[int | None]:
    """For each leaf of the state, the trained leaf whose rows lie along its first axis, if any."""
    owners = []
    for path, x in jax.tree.leaves_with_path(state):
        owner = lens.owner(path)
        has_rows = owner is not None and np.shape(x)[:1] == np.shape(lens.grads[owner])[:1]
        # If the parameters are one array, every path matches, a random key's too.
        owners.append(owner if has_rows and (lens.root or is_inexact(x)) else None)
    return owners


def _on_mesh_of(params: list[object], state: PyTree) -> PyTree:
    """Put counters on the parameters' mesh. The first step would move them, and compile again."""
    shardings = (p.sharding for p in params if _is_concrete(p))  # type: ignore
    mesh = next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
    if mesh is None:
        return state

    def placed(x: jax.Array) -> jax.Array:
        is_loose = _is_concrete(x) and not x.committed
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec())) if is_loose else x

    return jax.tree.map(placed, state)


def _is_concrete(x: object) -> bool:
    return isinstance(x, jax.Array) and not is_tracer(x)


def optimizer(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Make an optax transformation work on structs, `None` gradients and `Rows`.

    It does what `tx` does on the same data as a true pytree. Its masks and labels may be structs,
    or functions of the parameter struct, and `update` passes on extra keywords. A leaf whose
    gradient is `None` keeps its value and its state. For `Rows`, a touched row gets what the dense
    optimiser would give it, and other rows and their state stay as they are; an optimiser that
    cannot work so is refused.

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
