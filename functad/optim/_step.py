"""`train_step`: gradient, optimiser and update as one program that works in place.

A step returns new parameters and leaves those that it was given as they were. A Flax NNX loss
changes its model in place, so it is given a copy, and the updates are added to that copy. The new
model then has the batch statistics and random counts of this step.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp
import optax

from functad.core import fill, function_name, only
from functad.optim._accumulate import Batch, check_count, cut_lists, mean_gradient, mean_loss
from functad.optim._apply import apply_updates
from functad.optim._in_place import in_place, share_with_batch
from functad.optim._optimizer import optimizer
from functad.optim._reach import checked_gradient
from functad.sparse import gradient_method
from functad.transforms import BoundState
from functad.tree import (
    Mutable,
    PyTree,
    Selector,
    Wrapped,
    copy,
    flatten,
    mutable_objects,
    shared_state,
    show,
    unwrap,
    wrap,
)


class Step(Protocol):
    """What `train_step` returns."""

    def __call__(
        self, params: PyTree, state: PyTree, /, *batch: PyTree, **keywords: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]: ...
    def lower(
        self, params: PyTree, state: PyTree, /, *batch: PyTree, **keywords: PyTree
    ) -> Any: ...


def train_step(
    loss: Callable[..., PyTree],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    sparse: bool | Selector = False,
    donate: bool | None = None,
    jit: bool = True,
    accumulate: int = 1,
) -> Step:
    """Make `step(params, state, *batch) -> params, state, value`, with `.lower` as for `fd.jit`.

    The optimiser is also given `value=`, `grad=` and `value_fn=`, so a line search such as
    `optax.lbfgs` works. The gradient of a complex parameter is conjugated, to go downhill.

    Args:
        loss: `loss(params, *batch)` returns a scalar, or `(scalar, aux)` with `has_aux`.
        tx: An optax transformation, or `fd.optimizer` of one, whose `init` makes the state.
        has_aux: `value` is `(loss, aux)`.
        wrt: Selects the parameters to train, as for `fd.grad`.
        frozen: Selects parameters not to train.
        sparse: The tables to update by rows, as for `fd.grad`.
        donate: Which arrays are overwritten, and must not be used after the call. By default the
            tables that are updated by rows, and their state; `True` for all parameters and state,
            `False` for none.
        jit: With `False` the loss runs as Python, and the batch reaches it untouched.
        accumulate: Cut the batch's first axis into this many equal parts, and make one update from
            their mean gradient, with the memory of one part. `aux` is stacked, one entry a part.

    >>> tx = fd.optimizer(optax.sgd(0.25))
    >>> step = fd.train_step(lambda w, target: (w - target) ** 2, tx)
    >>> w = jnp.array(0.0)
    >>> w, state, value = step(w, tx.init(w), 2.0)
    >>> float(w), float(value)
    (1.0, 4.0)
    """
    if donate not in (None, True, False):
        raise TypeError(f"donate is {donate!r}. Use None (the tables), True (all) or False.")
    check_count(accumulate, jit)
    tx = optimizer(tx)
    by_rows = tx.update.__self__.by_rows  # type: ignore
    method = gradient_method(sparse, merged=accumulate > 1)
    gradient = checked_gradient(loss, has_aux, jit, wrt=wrt, frozen=frozen, method=method)
    batch_loss = loss
    if accumulate > 1:
        gradient = mean_gradient(gradient, accumulate, has_aux)
        batch_loss = mean_loss(loss, accumulate, has_aux)

    def forward_and_back(
        params: PyTree, batch: tuple[PyTree, ...], keywords: dict[str, PyTree]
    ) -> tuple[PyTree, PyTree, PyTree, Callable[[PyTree], jax.Array]]:
        """The parameters as the loss left them, its result, its gradient, and the loss itself."""
        arguments = params, (batch, keywords)
        start = wrap(arguments) if jit or mutable_objects(arguments) else None
        working = _working_copy(params, (batch, keywords))
        value, grads = gradient(working, *batch, **keywords)
        if working is not params:
            _check_same_variables(params, working)
        value_fn = _line_search_loss(batch_loss, has_aux, (batch, keywords), start, grads)
        return working, value, _downhill(grads), value_fn

    def update(
        params: PyTree,
        state: PyTree,
        grads: PyTree,
        value: jax.Array,
        value_fn: Callable[[PyTree], jax.Array],
    ) -> tuple[tuple[PyTree, PyTree], list[jax.Array]]:
        """The new parameters and state, and the old arrays that were updated by rows."""
        # A line search needs these keywords. Other optimisers ignore them, and nothing is computed.
        updates, new = tx.update(grads, state, params, value=value, grad=grads, value_fn=value_fn)
        return (apply_updates(params, updates), new), by_rows(grads, state, params)

    def whole_step(params: PyTree, state: PyTree, /, *batch: PyTree, **keywords: PyTree) -> PyTree:
        working, value, grads, value_fn = forward_and_back(params, batch, keywords)
        new, tables = update(working, state, grads, value[0] if has_aux else value, value_fn)
        return (*new, value), tables

    if jit:
        compiled = in_place(_named_after(loss, whole_step), donate, BoundState(loss))
        return compiled if accumulate == 1 else _on_cut_batches(compiled, accumulate, loss)

    def update_only(
        params: PyTree, state: PyTree, grads: PyTree, value: jax.Array, in_batch: PyTree
    ) -> PyTree:
        """`in_batch` is passed only so that what the parameters share with it is not donated."""
        return update(params, state, grads, value, _no_line_search)

    compiled_update = in_place(update_only, donate, BoundState(update_only))

    def step(params: PyTree, state: PyTree, /, *batch: PyTree, **keywords: PyTree) -> PyTree:
        working, value, grads, value_fn = forward_and_back(params, batch, keywords)
        scalar = value[0] if has_aux else value
        if donate or sparse:  # Only a compiled program can overwrite its arguments.
            in_batch = shared_state(mutable_objects(working), mutable_objects((batch, keywords)))
            return *compiled_update(working, state, grads, scalar, in_batch), value
        (new_params, new_state), _ = update(working, state, grads, scalar, value_fn)
        return share_with_batch(new_params, params, (batch, keywords)), new_state, value

    def lower(*args: PyTree, **kwargs: PyTree) -> NoReturn:
        raise TypeError("A step made with jit=False is no single program. Use jit=True to lower.")

    step.lower = lower  # type: ignore
    return step  # type: ignore


def _on_cut_batches(compiled: Step, count: int, loss: Callable[..., PyTree]) -> Step:
    def cutting(run: Callable[..., PyTree]) -> Any:
        def call(params: PyTree, state: PyTree, /, *batch: PyTree, **keywords: PyTree) -> PyTree:
            batch, keywords = cut_lists((batch, keywords), count, loss)
            return run(params, state, *batch, **keywords)

        return call

    step = cutting(compiled)
    step.lower = cutting(compiled.lower)
    return step


def _working_copy(params: PyTree, batch: PyTree) -> PyTree:
    """Parameters that the loss may change. State that they share with the batch stays shared."""
    objects = mutable_objects(params)
    if not objects:
        return params
    return copy(params, {id(x): x for x in shared_state(objects, mutable_objects(batch))})


def _check_same_variables(before: PyTree, after: PyTree) -> None:
    """The optimiser's state has a place for each variable, so the loss may add and remove none."""
    old = flatten(before)[1]
    new = flatten(after)[1]
    if old != new and (odd := set(old.paths) ^ set(new.paths)):
        raise ValueError(
            f"The loss adds or removes {min(show('params', path) for path in odd)}, so the "
            "optimiser's state would no longer fit the model. Take it out again in the loss, with "
            "nnx.pop or nnx.capture, and return it with has_aux=True."
        )


def _downhill(grads: PyTree) -> PyTree:
    """The gradient as an optimiser needs it.

    JAX's gradient for a complex parameter is the conjugate of the direction of steepest ascent.
    Subtracting it would move the imaginary part uphill.
    """
    leaves, treedef = flatten(grads)
    if not any(map(jnp.iscomplexobj, leaves)):
        return grads
    return treedef.unflatten([jnp.conj(x) if jnp.iscomplexobj(x) else x for x in leaves])


def _line_search_loss(
    loss: Callable[..., PyTree], has_aux: bool, batch: Batch, start: Wrapped | None, grads: PyTree
) -> Callable[[PyTree], jax.Array]:
    """The loss of this batch as a function of the parameters alone.

    `start` holds the parameters and batch as they were before the step, unless the batch must stay
    untouched. Every evaluation gets a new copy of those. So it draws the same dropout masks, and
    finds an Equinox `State` unused.
    """

    def value_fn(trial: PyTree) -> jax.Array:
        args, keywords = batch
        if start is not None:
            trial, (args, keywords) = _with_start_state(trial, grads, *unwrap(start))
        result = loss(trial, *args, **keywords)
        return result[0] if has_aux else result

    return value_fn


def _with_start_state(
    trial: PyTree, grads: PyTree, params: PyTree, batch: Batch
) -> tuple[PyTree, Batch]:
    """Copies of `params` and `batch`, in which each leaf with a gradient has the trial's value."""
    originals: list[Mutable] = []
    leaves, treedef = flatten(params, objects=originals)
    tried = treedef.flatten_up_to(trial, "params")
    trains = [g is not None for g in treedef.flatten_up_to(grads, "grads")]
    copies: list[Mutable] = []
    trial = treedef.unflatten(fill(only(tried, trains), leaves), copies)
    copy_of = dict(zip(map(id, originals), copies, strict=True))
    shared = shared_state(originals, mutable_objects(batch))
    return trial, copy(batch, {id(x): copy_of[id(x)] for x in shared})


def _no_line_search(params: PyTree) -> NoReturn:
    raise TypeError(
        "A line search must call the loss from the optimiser, which is compiled apart from it when "
        "jit=False goes with donate=True or sparse=. Use jit=True, or drop those options."
    )


def _named_after(loss: Callable[..., PyTree], step: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Make errors and warnings use the loss's own names for the batch."""
    step.__name__ = f"train_step({function_name(loss)})"
    try:
        own = list(inspect.signature(step).parameters.values())[:2]
        batch = list(inspect.signature(loss).parameters.values())[1:]
        step.__signature__ = inspect.Signature([*own, *batch])  # type: ignore
    except (TypeError, ValueError):  # The loss has no signature, or uses the name `state` too.
        pass
    return step
