"""Tell the equations of a program that a backward pass will run them again.

Recomputing a value is right only if it comes out the same. JAX's own operations always do, but a
call of PyTorch may draw new random numbers. Such an equation has a parameter `repeated`. When that
is true, it raises if a second run would differ.
"""

from jax.extend import core

from functad.core import _compat as compat
from functad.core._jaxpr import equations


def mark_repeated(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The program for the first run of code that a backward pass will run again.

    It is the first run that is marked, because a later one may go through custom derivative rules,
    whose equations do not exist yet.
    """
    if not any("repeated" in eqn.params for eqn in equations(jaxpr)):
        return jaxpr
    eqns = [
        eqn.replace(params={name: _marked(name, value) for name, value in eqn.params.items()})
        for eqn in jaxpr.jaxpr.eqns
    ]
    return core.ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)


def _marked(name: str, value: object) -> object:
    if name == "repeated":
        return True
    if isinstance(value, core.ClosedJaxpr):
        return mark_repeated(value)
    if isinstance(value, core.Jaxpr):
        return mark_repeated(compat.closed(value)).jaxpr
    if type(value) is tuple:  # The branches of a `cond`.
        return tuple(_marked(name, part) for part in value)
    return value
