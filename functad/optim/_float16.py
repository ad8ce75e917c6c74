"""Warn of an optimiser that divides by state which it keeps in float16.

Adam and its kin divide each gradient by the root of a running mean of its square. In float16, that
square is zero for a gradient under about 2e-4, and an `eps` of 1e-8 is zero too. We find such an
optimiser by following its float16 state through the traced update, to see if it reaches a divisor.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from functad.core import warn
from functad.optim._lens import Lens
from functad.tree import PyTree

_DIVISOR = {"div": 1, "rsqrt": 0}  # The operand by which each primitive divides.


def warn_of_underflow(lens: Lens, state: PyTree, update: Callable[..., PyTree]) -> None:
    """Warn if `update(grads, state, params, **keywords)` divides by float16 leaves of `state`."""
    with_paths, structure = jax.tree.flatten_with_path(state)
    # A scalar that belongs to no parameter is a hyperparameter, and not made of gradients.
    narrow = [
        _is_float16(x) and (x.ndim > 0 or lens.owner(path) is not None) for path, x in with_paths
    ]
    if not any(narrow):
        return

    def step(leaves: list[jax.Array], values: list[jax.Array]) -> PyTree:
        grads = lens.pack(values)
        offered = {"value": jnp.float32(1), "grad": grads, "value_fn": lambda _: jnp.float32(1)}
        return update(grads, structure.unflatten(leaves), lens.pack_params(values), **offered)

    # In float32, since some versions of optax refuse to trace Adam's default `eps` in float16.
    leaves = [_widened(x) for _, x in with_paths]
    try:
        jaxpr = jax.make_jaxpr(step)(leaves, [_widened(x) for x in lens.shapes]).jaxpr
    except Exception:  # It needs keywords that only the caller has. A warning must not fail `init`.
        return
    if _divides_by(jaxpr, narrow + [False] * len(lens.grads)):
        paths = [path for (path, _), is_narrow in zip(with_paths, narrow, strict=True) if is_narrow]
        warn(
            f"This optimiser keeps state in float16, such as state{jax.tree_util.keystr(paths[-1])}"
            ", and divides by it, as Adam does. Squares of gradients under about 2e-4 underflow to "
            "zero there, which makes updates far too large, or NaN. Keep the parameters in float32 "
            "and cast them to float16 in the loss, or use bfloat16."
        )


def _is_float16(x: object) -> bool:
    return getattr(x, "dtype", None) == jnp.float16


def _widened(x: PyTree) -> PyTree:
    return jax.ShapeDtypeStruct(x.shape, jnp.float32) if _is_float16(x) else x


def _divides_by(jaxpr: core.Jaxpr, marked: Sequence[bool]) -> bool:
    """Whether a value computed from the marked inputs is used as a divisor."""
    # A loop or a `cond` takes operands of its own first, so the inputs line up from the end.
    pairs = zip(reversed(jaxpr.invars), reversed(marked), strict=False)
    reached = {var for var, is_marked in pairs if is_marked}
    for eqn in jaxpr.eqns:
        operands = [isinstance(var, core.Var) and var in reached for var in eqn.invars]
        if not any(operands):
            continue
        if eqn.primitive.name in _DIVISOR and operands[_DIVISOR[eqn.primitive.name]]:
            return True
        if any(_divides_by(inner, operands) for inner in core.jaxprs_in_params(eqn.params)):
            return True
        reached.update(eqn.outvars)
    return False
