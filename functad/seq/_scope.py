"""What the code that is being traced needs to know about the maps that enclose it.

Their number is its *depth*. The function of the outermost `seq.map` runs at depth 1, that of a map
inside it at depth 2, and so on. The depth tells a map's own lists from those of a map further out.
"""

import contextlib
import dataclasses

import jax

# A user context is part of the key of JAX's caches. Without that, a jitted function that was traced
# at one depth would be reused at another, where it needs other equations.
_depth = jax.make_user_context(0)
_custom_rules = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class MapAxis:
    """The axis name of the `vmap` of the map at `depth`. That `vmap` is called at depth `outer`."""

    depth: int
    outer: int


def depth() -> int:
    return _depth.value


def at_depth(level: int) -> contextlib.AbstractContextManager[None]:
    return _depth(level)


def has_custom_rules() -> bool:
    """Whether a map that is running holds a rule that `_custom_rules.py` must apply."""
    return _custom_rules.value


def with_custom_rules(present: bool) -> contextlib.AbstractContextManager[None]:
    return _custom_rules(present or _custom_rules.value)
