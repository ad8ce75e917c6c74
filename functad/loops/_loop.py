"""`loop` and `scan`: check the call, trace the body over structs, and bind one equation."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.tree_util import keystr

from functad.core import Schedule, Traced, bind_loop, fill, only, report_if, trace
from functad.loops._schedule import MAX_STEPS
from functad.loops._state import Step, flatten_numbers, trace_step
from functad.loops._tape import zeros
from functad.tree import PyTree, Selector, Treedef, describe, flatten, is_traced, is_tracer, select

S = TypeVar("S")


def loop(
    body: Callable[[Array, S], S],
    init: S,
    steps: int,
    *,
    checkpoints: int | None = None,
    bits: Selector | None = None,
    until: Callable[[S], Any] | None = None,
) -> S:
    """Run `state = body(i, state)` for `i` from 0 to `steps - 1`, and return the last state.

    For the gradient it keeps one state a step and recomputes the inside of each step. Bool leaves
    take one bit an element. Forward mode keeps nothing.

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
    schedule = _schedule(_count(steps, "steps", 0), checkpoints)
    return _run(lambda i, state, _: (body(i, state), None), init, None, schedule, bits, until)[0]


def scan(
    body: Callable[[S, Any], tuple[S, Any]],
    init: S,
    xs: PyTree = None,
    length: int | None = None,
    *,
    reverse: bool = False,
    unroll: int | bool = 1,
    checkpoints: int | None = None,
    bits: Selector | None = None,
) -> tuple[S, Any]:
    """Run `state, y = body(state, x)` for each entry of `xs`, and return `state, ys`.

    This is `lax.scan` over structs, with the memory options of `loop`. Gradients reach `init`,
    `xs` and whatever the body closes over, from both results.

    Args:
        body: Returns a pair: the next state, and any struct or `None`.
        init: The first state, any struct. Python numbers in it become arrays.
        xs: A struct of arrays with one entry a step on their first axis. Its static leaves are
            the same at every step.
        length: The number of steps, if `xs` does not tell.
        reverse: Go from the last entry to the first.
        unroll: How many steps to compile as one, when there are no checkpoints.
        checkpoints: As for `loop`.
        bits: As for `loop`.

    >>> total, partial = fd.scan(lambda c, x: (c + x, c), 0.0, jnp.arange(4.0), checkpoints=2)
    >>> total.item(), partial.tolist()
    (6.0, [0.0, 0.0, 1.0, 3.0])
    """
    if not isinstance(unroll, int) or unroll < 0:
        raise ValueError(f"unroll is {describe(unroll)}. Pass a count of steps, or True for all.")
    schedule = _schedule(_length(xs, length), checkpoints)

    def step(_: Array, state: S, x: PyTree) -> tuple[S, PyTree]:
        pair = body(state, x)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"The body of scan returned {describe(pair)}. Return a pair (state, y), with None "
                "for y if there is none."
            )
        return pair[0], pair[1]

    return _run(step, init, xs, schedule._replace(reverse=bool(reverse), unroll=unroll), bits, None)


def _schedule(steps: int, checkpoints: int | None) -> Schedule:
    if checkpoints is None:
        return Schedule(steps)
    checkpoints = _count(checkpoints, "checkpoints", 1)
    enough = isinstance(steps, int) and checkpoints >= steps
    return Schedule(steps, None if enough else checkpoints)


def _count(value: Any, name: str, least: int) -> int:
    if least == 0 and jax.export.is_symbolic_dim(value) is True:  # Left open by `jax.export`.
        return value  # type: ignore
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


def _length(xs: PyTree, length: int | None) -> int:
    """The number of steps, on which `length` and all arrays of `xs` must agree."""
    leaves, treedef = flatten(xs, name="xs")
    treedef.check_static("xs", hashable=False)
    found = {} if length is None else {_count(length, "length", 0): "length"}
    for path, x in zip(treedef.paths, leaves, strict=True):
        if not jnp.ndim(x):
            raise ValueError(
                f"xs{keystr(path)} is {describe(x)}, which has no first axis to scan over. Stack "
                "one entry a step, or let the body close over a value that is the same for all."
            )
        found.setdefault(jnp.shape(x)[0], f"xs{keystr(path)}")
    if len(found) > 1:
        counts = " and ".join(f"{name} gives {count}" for count, name in found.items())
        fix = "For the elements of a Ragged, use seq.scan." if any(treedef.layout) else ""
        raise ValueError(f"The number of steps is unclear: {counts}. {fix or 'Make them equal.'}")
    if not found:
        raise ValueError("xs holds no array to scan over. Pass one, or give length.")
    return _count(next(iter(found)), "length", 0)


def _run(
    step: Step,
    init: PyTree,
    xs: PyTree,
    schedule: Schedule,
    bits: Selector | None,
    until: Callable[[PyTree], Any] | None,
) -> tuple[PyTree, PyTree]:
    leaves, treedef = flatten_numbers(init, "state")
    stacks, xs_def = flatten(xs)
    stacks = [jnp.asarray(x) for x in stacks]
    entry = xs_def.unflatten(_entry_type(x) for x in stacks)
    first, body = trace_step(step, [jnp.asarray(x) for x in leaves], treedef, entry)
    stop = None if until is None else _trace_until(until, first, treedef)
    picked = _picked_as_bits(bits, first, treedef)
    size = len(first)
    if schedule.steps == 0:
        empty = [zeros(core.unmapped_aval(0, 0, y)) for y in body.jaxpr.out_avals[size:]]  # type: ignore
        return treedef.unflatten(first), body.out.unflatten([*first, *empty])[1]

    # A leaf that the body hands on untouched stays out of the state, so the tape need not hold it.
    jaxpr = body.jaxpr.jaxpr
    inputs = jaxpr.invars[len(body.closure) + 1 :]
    changes = [old is not new for old, new in zip(inputs[:size], jaxpr.outvars, strict=False)]
    checked = [n for n, x in enumerate(first) if picked[n] and x.dtype != bool]

    # The state gains one flag for each checked leaf: whether it has held anything but 0 and 1.
    def strays(state: Sequence[Array]) -> list[Array]:
        return [jnp.any((state[n] != 0) & (state[n] != 1)) for n in checked]

    def flat_step(i: Array, state: list[Array], x: list[Array]) -> tuple[list, list]:
        counter = lax.convert_element_type(i, int)
        results = body(*body.closure, counter, *fill(state[:size], first), *x)
        flags = map(jnp.logical_or, state[size:], strays(results))
        return [*only(results[:size], changes), *flags], results[size:]

    last, ys = bind_loop(
        flat_step,
        [*only(first, changes), *strays(first)],
        stacks,
        schedule,
        until=stop and (lambda state: stop(*stop.closure, *fill(state[:size], first))[0]),
        bits=picked + [False] * len(checked),
    )
    for n, flag in zip(checked, last[size:], strict=True):
        report_if(flag, _StrayBit("state" + keystr(treedef.paths[n])))
    state, ys = body.out.unflatten([*fill(last[:size], first), *ys])
    return treedef.unflatten(state), ys


def _entry_type(stack: Array) -> jax.ShapeDtypeStruct:
    aval: Any = core.mapped_aval(stack.shape[0], 0, jax.typeof(stack))
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def _trace_until(until: Callable[[PyTree], Any], state: list[Array], treedef: Treedef) -> Traced:
    def stop(state: list[Array]) -> Array:
        done = until(treedef.unflatten(state))
        scalar = (type(done) is bool or is_traced(done)) and jnp.shape(done) == ()
        if not scalar or jnp.result_type(done) != jnp.bool_:
            raise TypeError(
                f"until must return one bool, but returned {describe(done)}. Compare with a "
                "tolerance, and reduce an array with jnp.all or jnp.any."
            )
        return jnp.asarray(done)

    return trace(stop, state)


def _picked_as_bits(bits: Selector | None, state: list[Array], treedef: Treedef) -> list[bool]:
    if bits is None:
        return [False] * len(state)
    selected = select(bits, state, treedef, "The bits selector")
    picked = [
        on and not layout and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        for on, layout, x in zip(selected, treedef.layout, state, strict=True)
    ]
    if not any(picked):
        raise ValueError(
            "The bits selector picks no array of the state. Pick the leaves that hold only 0 "
            "and 1, as in bits=lambda state: state.labels."
        )
    return picked


@dataclasses.dataclass(frozen=True)
class _StrayBit:
    name: str

    def __call__(self) -> None:
        raise ValueError(
            f"bits picks {self.name}, which held a value other than 0 and 1, and one bit cannot "
            "store that. Make it with fd.decide, in the first state too, or take it out of bits."
        )
