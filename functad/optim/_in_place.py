"""Compile a training step so that it overwrites its tables, and copies nothing needlessly.

The step is `fun(params, state, *batch) -> result, tables`, where `tables` lists the arrays of
`params` and `state` that are updated by rows. Those must be donated, or XLA would copy each whole
table. Which they are is known only after tracing. So the step is traced under one `jax.jit`, and
then called from a second one that donates them. JAX's cache makes that one trace, and every error
comes before any buffer is given away.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from functad.transforms import (
    Arguments,
    BoundState,
    Compiler,
    Flat,
    Prepared,
    compiled_function,
    positions,
)
from functad.tree import (
    Changes,
    Mutable,
    PyTree,
    Treedef,
    Wrapped,
    copy,
    flatten,
    mutable_objects,
    shared_state,
    static_field,
    unwrap,
)


def in_place(fun: Callable[..., PyTree], donate: bool | None, bound: BoundState) -> Any:
    """Compile `fun`. `donate` is as for `train_step`, and `bound` follows the user's loss."""
    return compiled_function(fun, _StepCompiler(fun, bound, donate))


@dataclasses.dataclass
class _Outcome:
    """A step's result, less the leaves that are its own arguments, which `jit` would copy.

    Attributes:
        computed: The other leaves.
        treedef: The result's structure.
        sources: For each leaf of the result, the number of the argument leaf that it is, if any.
        donated: For each argument leaf, whether to donate it.
    """

    computed: list[jax.Array]
    treedef: Treedef = static_field()
    sources: tuple[int | None, ...] = static_field()
    donated: tuple[bool, ...] = static_field()

    def result(self, inputs: list[jax.Array]) -> PyTree:
        next_computed = iter(self.computed).__next__
        leaves = [next_computed() if i is None else inputs[i] for i in self.sources]
        return self.treedef.unflatten(leaves)


class _StepCompiler(Compiler):
    def __init__(self, fun: Callable[..., PyTree], bound: BoundState, donate: bool | None) -> None:
        super().__init__(lambda: fun, bound)
        self._donate = donate

    def apply(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> _Outcome:
        inputs, _ = flatten((args, kwargs))
        owned, _ = flatten(args[:2])  # These are the first of the inputs.
        batch, _ = flatten((args[2:], kwargs))
        result, tables = super().apply(args, kwargs)

        to_donate = tables if self._donate is None else owned if self._donate else ()
        # The batch may hold an NNX variable of the parameters, and must stay usable.
        given = set(map(id, to_donate)) - set(map(id, batch))
        kept = {id(x): i for i, x in enumerate(owned) if id(x) not in given}
        leaves, treedef = flatten(result, name="result")
        treedef.check_static("result")
        sources = tuple(kept.get(id(x)) for x in leaves)
        computed = [x for x, source in zip(leaves, sources, strict=True) if source is None]
        return _Outcome(computed, treedef, sources, tuple(id(x) in given for x in inputs))

    def compile(self, flat: Flat, treedef: Treedef, leaves: list[Any], arguments: Arguments) -> Any:
        traced = jax.jit(flat)
        outcome, _ = traced.eval_shape(*leaves)
        donated = unwrap(outcome).donated
        if not any(donated):
            return traced, ()

        @functools.wraps(flat)
        def donating(*leaves: jax.Array) -> tuple[Wrapped, Changes | None]:
            return traced(*leaves)

        return jax.jit(donating, donate_argnums=positions(donated)), donated

    def finish(self, call: Prepared, out: tuple[Wrapped, Changes | None]) -> PyTree:
        new_params, *rest = super().finish(call, out).result(call.inputs)
        if call.objects:
            (params, _, *batch), keywords = call.arguments
            new_params = share_with_batch(new_params, params, (batch, keywords))
        return new_params, *rest


def share_with_batch(new_params: PyTree, params: PyTree, batch: PyTree) -> PyTree:
    """Make the new parameters share NNX state with the batch, where the old ones did.

    Otherwise a random stream that is in both would be two streams from the second step on, and
    they would draw the same numbers.
    """
    in_batch = mutable_objects(batch)
    if not in_batch:
        return new_params
    old: list[Mutable] = []
    new: list[Mutable] = []
    flatten(params, objects=old)
    flatten(new_params, objects=new)
    shared = set(map(id, shared_state(old, in_batch)))
    pairs = zip(new, old, strict=True)
    return copy(new_params, {id(x): original for x, original in pairs if id(original) in shared})
