"""Tell the equations of a program that a backward pass will run them again.

Recomputing a value is right only if it comes out the same. JAX's own operations always do, but a
call of PyTorch may draw new random numbers. Such an equation has a parameter `repeated`. When that
is true, it raises if a second run would differ.
"""

from jax.extend import core

from functad.core._jaxpr import equations


def mark_repeated(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The program for the first run of code that a backward pass will run again.

    It is the first run that is marked, because a later one may go through custom derivative rules,
    whose equations do not exist yet.
    """
    return core.ClosedJaxpr(_marked_jaxpr(jaxpr.jaxpr), jaxpr.consts) if _has_any(jaxpr) else jaxpr


def _has_any(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> bool:
    return any("repeated" in eqn.params for eqn in equations(jaxpr))


def _marked_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
    eqns = [
        eqn.replace(params={name: _marked(name, value) for name, value in eqn.params.items()})
        for eqn in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=eqns)


def _marked(name: str, value: object) -> object:
    if name == "repeated":
        return True
    if isinstance(value, core.ClosedJaxpr):
        return mark_repeated(value)
    if isinstance(value, core.Jaxpr) and _has_any(value):
        return _marked_jaxpr(value)
    if type(value) is tuple:  # The branches of a `cond`.
        return tuple(_marked(name, part) for part in value)
    return value
