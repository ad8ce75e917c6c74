"""Primitives that stay one equation while JAX transforms them, and become plain JAX at the end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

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


def expansion(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """What an equation of a `Composite` computes, from the same operands."""
    assert isinstance(eqn.primitive, Composite)
    expand = functools.partial(eqn.primitive.expand, **eqn.params)
    return jax.make_jaxpr(expand)(*(atom.aval for atom in eqn.invars))
