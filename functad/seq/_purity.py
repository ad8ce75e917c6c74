"""Refuse a function with hidden state, where one trace must stand for many calls.

On a Python list, `seq.map` calls its function once an element. On an array or a `Ragged` it traces
one call, and uses that for all. The two agree only if every call does the same. Flax's dropout does
not: it counts its calls to get a new key for each, so one trace gives all elements the same mask.
Nor does a layer that makes its parameters on first use, or a function that calls `numpy.random`.

Python offers no way to see such state, but its effect can be seen. We trace the function a second
time, and raise unless that gives the same program with the same constants. A key that the function
closes over on purpose is the same both times, and so passes.

`core.Program` is not used for this, because it errs on the other side. It keys caches, so it takes
two callbacks to differ unless it can prove them equal, and here that would refuse a good program.
"""

import contextvars
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.extend import core

from functad.core import Traced, trace, uses
from functad.seq._collective import Collective
from functad.seq._columns import is_key
from functad.tree import PyTree, is_tracer

# The functions inside were checked during the first trace. Checking them in the second too would
# double the work at each level of nesting.
_in_second_trace = contextvars.ContextVar("in_second_trace", default=False)


def trace_pure(what: str, fun: Callable[..., PyTree], *args: PyTree) -> Traced:
    """`core.trace`, for the user's function that errors should call `what`."""
    first = trace(fun, *args)
    if _in_second_trace.get():
        return first
    token = _in_second_trace.set(True)
    try:
        second = trace(fun, *args)
    except Exception as error:
        _refuse(what, f"a second call with the same arguments raised {type(error).__name__}", error)
    finally:
        _in_second_trace.reset(token)
    if not (_same(first.jaxpr, second.jaxpr) and _same_closure(first.closure, second.closure)):
        _refuse(what, "a second call with the same arguments computed something else")
    return first


def _refuse(what: str, evidence: str, cause: Exception | None = None) -> NoReturn:
    raise TypeError(
        f"{what} has hidden state: {evidence}. Here it is traced, and not called for each element, "
        "so the result would differ from that on a Python list. For random numbers, pass each "
        "element a key from seq.split_key (in Flax, as the layer's `rng` or `rngs` argument). "
        "Create layers and their parameters outside the function, or run `init` on Python lists. "
        "Pass other state as the carry of seq.scan."
    ) from cause


def refuse_writes(what: str, traced: Traced) -> None:
    """For code that also runs where it should not: in padding, or as a case that is not taken."""
    closes_over_ref = any(isinstance(x, jax.Ref) for x in traced.closure)
    if closes_over_ref and any(uses(eqn, "swap", "addupdate") for eqn in traced.jaxpr.eqns):
        _refuse(what, "it writes to a jax.Ref")


def _same_closure(first: list[jax.Array], second: list[jax.Array]) -> bool:
    """A tracer has no value to compare, so it must be the very same one."""
    return len(first) == len(second) and all(
        a is b if is_tracer(a) or is_tracer(b) else _same(a, b)
        for a, b in zip(first, second, strict=True)
    )


def _same(a: object, b: object) -> bool:
    """Whether no difference can be seen between two jaxprs, or two of their parts."""
    if a is b:
        return True
    if isinstance(a, core.Jaxpr | core.ClosedJaxpr):
        return isinstance(b, type(a)) and _same(list(_parts(a)), list(_parts(b)))
    if isinstance(a, Collective) and isinstance(b, Collective):
        return _same(a.jaxpr, b.jaxpr)
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, core.Primitive) and isinstance(b, core.Primitive):
        return a.name == b.name
    if is_tracer(a) or is_tracer(b):  # A library may leave one of the trace's own in a parameter.
        return True
    if isinstance(a, int | float | complex | np.generic | np.ndarray | jax.Array):
        return _bits(a) == _bits(b)
    return True  # Callbacks and custom rules are new objects at each trace.


def _parts(program: core.Jaxpr | core.ClosedJaxpr) -> Iterator[object]:
    # An open jaxpr may have constants too, whose values are operands of its equation.
    jaxpr: core.Jaxpr = getattr(program, "jaxpr", program)  # type: ignore
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def read(atom: core.Var | core.Literal) -> object:
        return [atom.val] if isinstance(atom, core.Literal) else numbers[atom]

    yield getattr(program, "consts", ())
    for eqn in jaxpr.eqns:
        yield eqn.primitive, list(eqn.params.values()), list(map(read, eqn.invars))
        for v in eqn.outvars:
            numbers[v] = len(numbers)
    yield list(map(read, jaxpr.outvars))


def _bits(x: object) -> object:
    """Compared by its bits, a NaN equals itself."""
    if isinstance(x, int):
        return x
    with jax.ensure_compile_time_eval():
        array = np.asarray(jax.random.key_data(x) if is_key(x) else x)  # type: ignore
    return array.dtype, array.shape, array.tobytes()
