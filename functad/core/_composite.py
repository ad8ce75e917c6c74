"""Primitives that stay one equation while JAX transforms them, and become plain JAX at the end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from functad.core import _compat as compat
from functad.core._program import Program


def compiled(primitive: core.Primitive) -> Callable[..., Any]:
    """The rule that runs a primitive outside `jit`: compile it, once for equal parameters."""

    def bind(params: Program, *operands: jax.Array) -> Any:
        return primitive.bind(*operands, **params.source)

    bind.__name__ = bind.__qualname__ = primitive.name
    cached = jax.jit(bind, static_argnums=0)

    def run(*operands: jax.Array, **params: object) -> Any:
        # Under `disable_jit`, `bind` would come straight back here.
        with jax.disable_jit(False):
            # Derivatives have been taken by now, so custom rules no longer matter.
            return cached(Program(params, rules=False), *operands)

    return run


class Composite(core.Primitive):
    """A primitive that computes `expand(*operands, **params)`, a function of other primitives.

    A pass that has no rule for it can run `expand` in its place.
    """

    multiple_results = True
    expand: Callable[..., Sequence[Any]]

    def def_expand(self, expand: Callable[..., Sequence[Any]]) -> None:
        self.expand = expand
        self.def_impl(compiled(self))
        mlir.register_lowering(self, mlir.lower_fun(expand))


def has_expansion(eqn: core.JaxprEqn) -> bool:
    return isinstance(eqn.primitive, Composite) or compat.expand_function(eqn) is not None


def expansion(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """What an equation of a `Composite`, or of such a primitive of JAX's, computes."""
    ours = eqn.primitive.expand if isinstance(eqn.primitive, Composite) else None
    function = ours or compat.expand_function(eqn)
    assert function is not None
    expand = functools.partial(function, **eqn.params)
    return jax.make_jaxpr(expand)(*(atom.aval for atom in eqn.invars))
