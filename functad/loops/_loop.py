"""`loop`: check the call, trace the body over structs, and hand flat leaves to the sweeps."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import keystr

from functad.core import Traced, trace
from functad.loops._schedule import MAX_STEPS
from functad.loops._store import Keep
from functad.loops._sweeps import Loop, batch_max, run
from functad.tree import (
    DictNode,
    Node,
    RecordNode,
    Selector,
    Treedef,
    describe,
    flatten,
    is_traced,
    is_tracer,
    select,
)

S = TypeVar("S")
_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def loop(
    body: Callable[[jax.Array, S], S],
    init: S,
    steps: int,
    *,
    checkpoints: int | None = None,
    bits: Selector | None = None,
    until: Callable[[S], Any] | None = None,
) -> S:
    """Run `state = body(i, state)` for `i` from 0 to `steps - 1`, and return the last state.

    For the gradient it keeps one state a step and recomputes the inside of each step. Bool leaves
    take one bit an element. Forward mode is an error.

    Args:
        body: Returns a state of the same structure, shapes and dtypes. It may close over
            parameters, which get their gradients.
        init: The first state, any struct. Python numbers in it become arrays.
        steps: The number of steps; with `until`, the most that may run.
        checkpoints: Keep at most this many states, the first included, and recompute the others
            on the binomial schedule.
        bits: Selects float leaves that hold only 0 and 1, to keep at one bit an element too. Any
            other value is an error; under `jit` it comes when the program runs.
        until: Stop before the first step at which `until(state)` is true.

    >>> power = lambda a: fd.loop(lambda i, x: a * x, 1.0, 10, checkpoints=3)
    >>> fd.grad(power)(2.0).item()
    5120.0
    """
    steps = _count(steps, "steps", 0)
    if checkpoints is not None:
        checkpoints = _count(checkpoints, "checkpoints", 1)
    leaves, treedef = _flatten(init)
    treedef.check_static("state", hashable=False)
    state, step = _trace_body(body, [jnp.asarray(x) for x in leaves], treedef)
    stop = None if until is None else _trace_until(until, state, treedef)
    keep = _keeping(step, state, treedef, bits)
    if steps == 0:
        return treedef.unflatten(state)

    # The functions below outlive this trace, so they must not hold its tracers.
    consts, split = step.closure + (stop.closure if stop else []), len(step.closure)
    step, stop = Traced(step.jaxpr, [], step.out), stop and Traced(stop.jaxpr, [], stop.out)
    spec = Loop(
        body=lambda consts, i, state: step(*consts[:split], _index(i), *state),
        until=stop and (lambda consts, state: stop(*consts[split:], *state)[0]),
        steps=steps,
        checkpoints=checkpoints if checkpoints and checkpoints < steps else None,
        keep=keep,
        dtypes=tuple(x.dtype for x in state),
    )
    last, strays = run(spec, consts, state)  # type: ignore
    _check_bits(strays, ["state" + keystr(treedef.paths[n]) for n in spec.checked])
    # A leaf that is handed on untouched should not seem to depend on the parameters.
    return treedef.unflatten(
        old if how is Keep.ONCE else new for how, old, new in zip(keep, state, last, strict=True)
    )


def _count(value: Any, name: str, least: int) -> int:
    if is_tracer(value):
        raise TypeError(
            f"{name} must be known while tracing, but is a traced {describe(value)}. Pass a Python "
            "int. For an end known only at run time, give a bound as steps, count in the state "
            "and stop with until=lambda state: state.count >= n."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {describe(value)}. Pass an int.")
    if not least <= operator.index(value) <= MAX_STEPS:
        raise ValueError(
            f"{name} is {value}, but cannot be {'negative' if least == 0 else 'less than 1'} or "
            f"more than 2**30. Pass a count from {least} up."
        )
    return operator.index(value)


def _index(i: Any) -> jax.Array:
    """The step number, always as JAX's default integer."""
    return lax.convert_element_type(i, int)


def _flatten(state: Any) -> tuple[list[Any], Treedef]:
    return flatten(state, lambda x: type(x) in (int, bool), "state")


def _trace_body(body: Callable[..., Any], state: list, treedef: Treedef) -> tuple[list, Traced]:
    """Trace the body. As in `lax.scan`, a Python number takes the dtype that the body gives it."""

    def step(i: Any, state: list) -> list:
        try:
            results = _align(body(i, treedef.unflatten(state)), treedef)
        except _NEEDS_VALUE as error:
            error.add_note(
                "One trace of a loop's body serves all steps, so Python and NumPy cannot see i or "
                "the state. Index with jnp.asarray(table)[i], and choose with jnp.where."
            )
            raise
        return [_adopt(new, old.dtype) for new, old in zip(results, state, strict=True)]

    while True:  # Each round settles at least one weak type for good.
        traced = trace(step, jax.ShapeDtypeStruct((), jnp.result_type(int), weak_type=True), state)
        results = traced.jaxpr.out_avals
        promoted = [_adopt(old, new.dtype) for old, new in zip(state, results, strict=True)]
        if all(map(operator.is_, promoted, state)):
            break
        state = promoted
    for path, old, new in zip(treedef.paths, state, results, strict=True):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            what, fix = "dtype", f"Cast the result with .astype, or start from {new.dtype}."
            if old.shape != new.shape:
                what, fix = "shape", "Start from an array of the shape that the body returns."
            raise TypeError(
                f"The loop's body changes the {what} of state{keystr(path)}, from {describe(old)} "
                f"to {describe(new)}. {fix}"
            )
    return state, traced


def _adopt(x: Any, dtype: Any) -> Any:
    """Give a weakly typed value this dtype, if promotion would."""
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if x.dtype == dtype or not jax.typeof(x).weak_type or not jnp.issubdtype(dtype, jnp.number):
        return x
    return x.astype(dtype) if jnp.result_type(x, dtype) == dtype else x


def _align(result: Any, treedef: Treedef) -> list[Any]:
    """The leaves of the body's result, in the state's order."""
    leaves, found = _flatten(result)
    if found == treedef:
        return leaves
    before, after = _outline(treedef), _outline(found)
    for place in before | after:
        old, new = (side.get(place, (None, "nothing")) for side in (before, after))
        if old[0] != new[0]:
            raise TypeError(
                f"The loop's body changes the structure of the state: state{place[0]} goes in as "
                f"{old[1]} and comes out as {new[1]}. Return the next state with the same "
                "containers and static values, and hold anything that changes in an array."
            )
    return treedef.flatten_up_to(result, "state")


def _outline(treedef: Treedef) -> dict[tuple[str, int], tuple[Any, str]]:
    """What is at each path, to compare and to print. The order of keys does not count."""
    outline: dict[tuple[str, int], tuple[Any, str]] = {}
    for path, position in treedef.positions():
        if isinstance(position, str):
            entry = "leaf", "an array"
        elif isinstance(node := position[0], Node):
            aux = None if isinstance(node, DictNode | RecordNode) else position[1]
            entry = (node.cls, aux), f"a {node.cls.__name__} of {len(position[2])}"
        else:
            entry = position, describe(position[2])
        depth = 0
        while (keystr(path), depth) in outline:  # A wrapper shares its path with what it holds.
            depth += 1
        outline[keystr(path), depth] = entry
    return outline


def _trace_until(until: Callable[..., Any], state: list, treedef: Treedef) -> Traced:
    def stop(state: list) -> jax.Array:
        done = until(treedef.unflatten(state))
        scalar = (type(done) is bool or is_traced(done)) and jnp.shape(done) == ()
        if not scalar or jnp.result_type(done) != jnp.bool_:
            raise TypeError(
                f"until must return one bool, but returned {describe(done)}. Compare with a "
                "tolerance, and reduce an array with jnp.all or jnp.any."
            )
        return jnp.asarray(done)

    return trace(stop, state)


def _keeping(step: Traced, state: list, treedef: Treedef, bits: Any) -> tuple[Keep, ...]:
    picked = [False] * len(state)
    if bits is not None:
        picked = select(bits, state, treedef, "The bits selector")
        picked = [
            on and not layout and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            for on, layout, x in zip(picked, treedef.layout, state, strict=True)
        ]
        if not any(picked):
            raise ValueError(
                "The bits selector picks no array of the state. Pick the leaves that hold only 0 "
                "and 1, as in bits=lambda state: state.labels."
            )
    jaxpr = step.jaxpr.jaxpr
    same = map(operator.is_, jaxpr.invars[len(jaxpr.invars) - len(state) :], jaxpr.outvars)
    return tuple(
        Keep.BITS if on else Keep.ONCE if once else Keep.BITS if x.dtype == bool else Keep.WHOLE
        for x, on, once in zip(state, picked, same, strict=True)
    )


def _check_bits(strays: Sequence[Any], names: Sequence[str]) -> None:
    if not strays:
        return
    flags = batch_max(jnp.stack(strays))
    if not is_tracer(flags):
        return _refuse_strays(names, flags)
    # Inside a cond, so that a sound run never waits for the host.
    report = functools.partial(jax.debug.callback, functools.partial(_refuse_strays, names))
    lax.cond(flags.any(), report, lambda _: None, flags)


def _refuse_strays(names: Sequence[str], flags: Any) -> None:
    if found := [name for name, flag in zip(names, flags.tolist(), strict=True) if flag]:
        raise ValueError(
            f"bits picks {' and '.join(found)}, which held a value other than 0 and 1, and one bit "
            "cannot store that. Make it with fd.decide, in the first state too, or take it out of "
            "bits."
        )
