"""Name the function when forward mode meets a `custom_vjp`, which has only a reverse rule.

Differentiating such a function leaves a `custom_lin` equation in the program: a linear map that JAX
can transpose but cannot run. JAX's error for running it names no function, and under `jit` it comes
long after the call. So the programs of forward mode are searched for that equation.

Finding one is not yet an error, since the program may only ever be transposed, as that of a
`custom_jvp` rule is under `grad`. So its tangents pass through an identity that can be
transposed too, and that raises our error wherever JAX would have raised its own.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir, partial_eval

from functad.core import equations, source_line

# JAX notes the nearest line outside itself for each equation. That should be the user's line, and
# not the one here through which a transform calls JAX.
for _folder in ("transforms", "core"):
    source_info_util.register_exclusion(str(Path(__file__).parent.with_name(_folder)) + os.sep)


def complaint(program: core.Jaxpr, primal: Callable[[], object]) -> str | None:
    """The error for running `program`, a derivative of `primal()`, or `None` if it can be run."""
    if not _custom_lins(program):
        return None
    needed, _ = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
    found = _custom_lins(needed)
    if not found:
        return None
    return (
        f"Forward mode cannot pass through {_function(found[0], primal)}, because a custom_vjp has "
        "only a reverse rule. Use grad, vjp or jacrev, or give it a rule with fd.custom_jvp, which "
        "serves both modes."
    )


def _custom_lins(program: core.Jaxpr) -> list[core.JaxprEqn]:
    return [eqn for eqn in equations(program) if eqn.primitive.name == "custom_lin"]


def _function(custom_lin: core.JaxprEqn, primal: Callable[[], object]) -> str:
    """The function that a `custom_lin` stands for. The equation itself holds only its rule."""
    rule = custom_lin.params["bwd"].debug_info.func_src_info
    line = source_line(custom_lin)
    with contextlib.suppress(Exception):  # Tracing fails if Python branches on the values.
        names = {
            eqn.params["call_jaxpr"].jaxpr.debug_info.func_name: source_line(eqn) == line
            for eqn in equations(jax.make_jaxpr(primal)())
            if eqn.primitive.name == "custom_vjp_call"
            and eqn.params["bwd"].debug_info.func_src_info == rule
        }
        # Several functions may share a rule. Then the line of the call tells them apart.
        return f"{max(names, key=names.__getitem__)}, called at {line}"
    return f"the function called at {line}, whose backward rule is {rule}"


def reverse_only(tangents: Sequence[jax.Array], message: str) -> list[jax.Array]:
    """The tangents, in a form that raises `message` unless the program is transposed."""
    return [_reverse_only_p.bind(x, message=message) for x in tangents]


def _refuse(*args: object, message: str) -> NoReturn:
    raise ForwardModeError(message)


class ForwardModeError(TypeError, NotImplementedError):
    """JAX raises the one or the other, depending on the transform."""


_reverse_only_p = core.Primitive("functad_reverse_only")
_reverse_only_p.def_abstract_eval(lambda x, message: x)
_reverse_only_p.def_impl(_refuse)
mlir.register_lowering(_reverse_only_p, _refuse)
batching.primitive_batchers[_reverse_only_p] = _refuse
ad.primitive_jvps[_reverse_only_p] = _refuse
ad.primitive_transposes[_reverse_only_p] = lambda cotangent, x, message: [cotangent]
