"""`train_step`: gradient, optimiser and update as one program that works in place."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import jax
import optax

from functad.core import call_naming, function_name
from functad.optim._apply import apply_updates
from functad.optim._optimizer import optimizer
from functad.optim._reach import checked_gradient
from functad.sparse import gradient_method
from functad.transforms import compiler, over_structs, split_donated
from functad.tree import Selector, Treedef, flatten, static_field, unwrap


class Step(Protocol):
    def __call__(
        self, params: Any, state: Any, /, *batch: Any, **kw: Any
    ) -> tuple[Any, Any, Any]: ...
    def lower(self, params: Any, state: Any, /, *batch: Any, **kw: Any) -> Any: ...


def train_step(
    loss: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
    sparse: bool | Selector = False,
    donate: bool | None = None,
    jit: bool = True,
) -> Step:
    """Make `step(params, state, *batch) -> params, state, value`, with `.lower` as for `fd.jit`.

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

    >>> tx = fd.optimizer(optax.sgd(0.25))
    >>> step = fd.train_step(lambda w, target: (w - target) ** 2, tx)
    >>> w = jnp.array(0.0)
    >>> w, state, value = step(w, tx.init(w), 2.0)
    >>> float(w), float(value)
    (1.0, 4.0)
    """
    if donate not in (None, True, False):
        raise TypeError(f"donate is {donate!r}. Use None (the tables), True (all) or False.")
    tx = optimizer(tx)
    by_rows = tx.update.__self__.by_rows  # type: ignore
    method = gradient_method(sparse, merged=False)
    gradient = checked_gradient(loss, has_aux, jit, wrt=wrt, frozen=frozen, method=method)

    def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, new_state = tx.update(grads, state, params)
        return (apply_updates(params, updates), new_state), by_rows(grads, state, params)

    def whole(params: Any, state: Any, /, *batch: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, grads = gradient(params, *batch, **kwargs)
        new, tables = update(params, state, grads)
        return (*new, value), tables

    if jit:
        return _in_place(_named_after(loss, whole), donate)
    compiled = _in_place(update, donate)

    def step(params: Any, state: Any, /, *batch: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        value, grads = gradient(params, *batch, **kwargs)
        in_place = donate or sparse
        new = compiled(params, state, grads) if in_place else update(params, state, grads)[0]
        return *new, value

    def lower(*args: Any, **kwargs: Any) -> Any:
        raise TypeError("A step made with jit=False is no single program. Use jit=True to lower.")

    step.lower = lower  # type: ignore
    return step  # type: ignore


def _named_after(loss: Callable[..., Any], step: Any) -> Any:
    """Errors and warnings then use the loss's names for the batch."""
    step.__name__ = f"train_step({function_name(loss)})"
    try:
        batch = list(inspect.signature(loss).parameters.values())[1:]
        step.__signature__ = inspect.Signature(
            [*list(inspect.signature(step).parameters.values())[:2], *batch]
        )
    except (TypeError, ValueError):  # No signature, or a name is taken.
        pass
    return step


@dataclasses.dataclass
class _Outcome:
    """A step's result, less the leaves that are its own arguments: `jit` would copy those."""

    computed: list[Any]
    treedef: Treedef = static_field()
    sources: tuple[int | None, ...] = static_field()
    donated: tuple[bool, ...] = static_field()

    def result(self, inputs: list[Any]) -> Any:
        take = iter(self.computed).__next__
        return self.treedef.unflatten([take() if i is None else inputs[i] for i in self.sources])


def _in_place(fun: Callable[..., Any], donate: bool | None) -> Any:
    """Compile `fun(params, state, ...) -> result, tables`, donating the leaves in `tables`.

    Which those are is known only after tracing, so the traced function is called from a second
    `jit` that donates them. JAX's cache makes that one trace.
    """

    @functools.wraps(fun)
    def outcome(*args: Any, **kwargs: Any) -> _Outcome:
        inputs, owned = flatten((args, kwargs))[0], flatten(args[:2])[0]
        result, tables = fun(*args, **kwargs)
        given = set(map(id, tables if donate is None else owned if donate else ()))
        kept = {id(x): i for i, x in enumerate(owned) if id(x) not in given}
        leaves, treedef = flatten(result, name="result")
        treedef.check_static("result")
        sources = tuple(kept.get(id(x)) for x in leaves)
        computed = [x for x, i in zip(leaves, sources, strict=True) if i is None]
        return _Outcome(computed, treedef, sources, tuple(id(x) in given for x in inputs))

    def train_step(treedef: Treedef, mask: tuple[bool, ...], given: list, kept: list) -> Any:
        sources = iter(kept), iter(given)
        return traced(treedef, (), [], [next(sources[donated]) for donated in mask])

    def split(args: tuple, kwargs: dict) -> tuple[tuple, Callable[[Any], Any]]:
        leaves, treedef = flatten((args, kwargs), name=name)
        try:
            mask = masks.get(treedef)
        except TypeError:  # An unhashable leaf, which the next check names.
            mask = None
        if mask is None:
            treedef.check_static(name)
            mask = masks[treedef] = unwrap(traced.eval_shape(treedef, (), [], leaves)).donated
        return (treedef, mask, *split_donated(leaves, mask)), lambda out: unwrap(out).result(leaves)

    masks: dict[Treedef, tuple[bool, ...]] = {}
    traced, name = compiler(outcome), call_naming(fun)
    return over_structs(
        outcome, jax.jit(train_step, static_argnums=(0, 1), donate_argnums=2), split
    )
