"""Trace a function to a jaxpr, look through a jaxpr, and run one with some equations changed.

Most of functad's transforms are *passes*: they run a traced program again, and do something else at
certain equations. A pass supplies only its *rule*, a function from one equation and the values of
its inputs to the values of its outputs. `evaluate` does the rest. This one turns sines to cosines:

>>> def rule(eqn, inputs):
...     return [jnp.cos(*inputs)] if eqn.primitive.name == "sin" else rebind(eqn, inputs)
>>> jaxpr = jax.make_jaxpr(lambda x: 2 * jax.lax.sin(x))(0.0)
>>> float(evaluate(jaxpr, [0.0], rule)[0])
2.0

The rule sees a `jit`, a `scan` or a `cond` as one equation. `_descend.py` applies it inside them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from functad.core import _compat as compat
from functad.tree import Treedef, flatten, is_inexact

Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def rebind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Apply the equation, unchanged, to these inputs. It is the default rule."""
    out = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def evaluate(jaxpr: Any, args: Sequence[Any], rule: Rule = rebind) -> list[Any]:
    """Run a jaxpr, closed or not, with `rule` giving the outputs of each equation.

    `args` and the rule's results need not be arrays: a pass may use a class of its own. The rule
    must also take plain arrays, since constants and literals reach it as they are.
    """
    closed = compat.closed(jaxpr)
    env = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    env.update(zip(closed.jaxpr.invars, args, strict=True))

    def read(atom: core.Var | core.Literal) -> Any:
        return atom.val if isinstance(atom, core.Literal) else env[atom]

    for eqn in closed.jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        # Without this, errors and profiles would name this line in place of the user's.
        origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with origin, eqn.ctx.manager:
            env.update(zip(eqn.outvars, rule(eqn, [read(v) for v in eqn.invars]), strict=True))
    return [read(v) for v in closed.jaxpr.outvars]


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, those inside `jit`, `scan`, `cond` and the like included."""
    for eqn in jaxpr.eqns:
        yield from within(eqn)


def within(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equation, and all those inside it."""
    yield eqn
    for inner in _jaxprs_in(eqn.params):
        yield from equations(inner)


class Carrier:
    """The base of a dataclass that holds jaxprs, and is itself a parameter of a primitive.

    JAX does not look inside such a parameter. `equations` does, if its class derives from this one.
    """

    def contents(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore


def _jaxprs_in(params: dict[str, object]) -> Iterator[core.Jaxpr]:
    yield from core.jaxprs_in_params(params)
    for value in params.values():
        if isinstance(value, Carrier):
            yield from _jaxprs_in(value.contents())


def uses(eqn: core.JaxprEqn, *names: str) -> bool:
    """Whether the equation, or one inside it, applies a primitive with one of these names."""
    return any(e.primitive.name in names for e in within(eqn))


def without_dead_code(
    jaxpr: core.Jaxpr | core.ClosedJaxpr, used: Sequence[bool] | None = None
) -> core.ClosedJaxpr:
    """The jaxpr with the same inputs, computing only its `used` outputs: by default all."""
    closed = compat.closed(jaxpr)
    used = [True] * len(closed.out_avals) if used is None else used
    return core.ClosedJaxpr(
        partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)[0], closed.consts
    )


def source_line(eqn: core.JaxprEqn) -> str:
    """The line that made an equation, as `file:line (function)`."""
    return source_info_util.summarize(eqn.source_info)


def located(eqn: core.JaxprEqn, caller: core.JaxprEqn) -> core.JaxprEqn:
    """`eqn` with a source line for error messages: its own, or else that of the enclosing equation.

    An equation inside a function of `jax.numpy` has no line in the user's code.
    """
    return eqn if source_line(eqn) else eqn.replace(source_info=caller.source_info)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of structs, traced to a program of flat arrays that closes over nothing.

    Call it as `traced(*traced.closure, *leaves)`, with the leaves of the arguments.

    Attributes:
        jaxpr: The program.
        closure: The arrays and tracers that the function closed over, which are its first inputs.
        out: The structure of the function's result, whose leaves the program returns.
    """

    jaxpr: core.ClosedJaxpr
    closure: list[Any]
    out: Treedef

    def __call__(self, *inputs: Any) -> list[Any]:
        return evaluate(self.jaxpr, inputs)


def trace(fun: Callable[..., Any], *args: Any) -> Traced:
    """Trace `fun` on structs of arrays or `ShapeDtypeStruct`s.

    What it closes over becomes an input, so that a primitive can take that as an operand, and give
    it a gradient.
    """
    leaves, treedef = flatten(args)
    outs: list[Treedef] = []

    def flat(*leaves: Any) -> list[Any]:
        results, out = flatten(fun(*treedef.unflatten(leaves)), name="result")
        out.check_static("result", hashable=False)
        outs.append(out)
        return results

    jaxpr, closure = compat.open_constants(jax.make_jaxpr(flat)(*leaves))
    return Traced(jaxpr, closure, outs[0])


def derivative(jaxpr: core.ClosedJaxpr, wanted: Sequence[bool]) -> core.ClosedJaxpr:
    """The program of a backward pass to the `wanted` inputs. It is for reading, not for running.

    In `jaxpr`, a custom derivative rule is an opaque function. Here it has become equations, which
    can be compared or analysed. The outputs serve as their own cotangents, for their types alone.
    """

    def pull_back(*args: Any) -> Any:
        def floats(some: dict[int, Any]) -> list[Any]:
            outs = evaluate(jaxpr, [some.get(n, x) for n, x in enumerate(args)])
            return list(filter(is_inexact, outs))

        outs, pullback = jax.vjp(floats, {n: x for n, x in enumerate(args) if wanted[n]})
        return pullback(outs)

    return jax.make_jaxpr(pull_back)(*map(abstract, jaxpr.in_avals))


def abstract(x: Any, shape: Sequence[int] | None = None) -> jax.ShapeDtypeStruct:
    """The type of an array or an aval, as an argument to trace with. `shape` replaces its own."""
    aval = x if isinstance(x, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(x)
    shape = aval.shape if shape is None else tuple(shape)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def nbytes(*avals: Any) -> int:
    """The bytes that arrays of these types take together. A token takes none."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in avals if hasattr(x, "dtype"))
