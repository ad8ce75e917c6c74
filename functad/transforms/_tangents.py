"""Results on their way out of a derivative, and tangents or cotangents on their way in."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from functad.transforms._loss import split_aux
from functad.transforms._partition import Partition
from functad.tree import (
    Naming,
    Treedef,
    Wrapped,
    describe,
    flatten,
    is_inexact,
    is_traced,
    is_tracer,
    show,
)

_REBUILD = (
    "A Ragged must have the lists, capacity and fields of the one that it is for: make it from "
    "that one, with seq.map or fd.tree.map."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frame:
    """A struct less its float leaves, which are `None` in `rest`. It is a pytree."""

    rest: list[Any]
    treedef: Treedef = dataclasses.field(metadata={"static": True})

    @staticmethod
    def split(tree: Any, name: Naming) -> tuple[list[Any], "Frame"]:
        """The float leaves of a struct, and its frame."""
        leaves, treedef = flatten(tree, name=name)
        treedef.check_static(name, hashable=False)
        rest = [None if is_inexact(x) else x for x in leaves]
        return [x for x in leaves if is_inexact(x)], Frame(rest, treedef)

    def fill(self, floats: Sequence[Any]) -> Any:
        """The struct, holding `floats`."""
        take = iter(floats).__next__
        return self.treedef.unflatten([take() if x is None else x for x in self.rest])

    def gradient(self, floats: Sequence[Any]) -> Any:
        """The struct's gradient or tangent: `None` for integers, with its bookkeeping kept."""
        take, pairs = iter(floats).__next__, zip(self.rest, self.treedef.layout, strict=True)
        return self.treedef.gradient([take() if x is None else x if k else None for x, k in pairs])

    def names(self, name: Naming) -> list[str]:
        """The printed path of each float leaf."""
        pairs = zip(self.treedef.paths, self.rest, strict=True)
        return [show(name, path) for path, x in pairs if x is None]

    def read(
        self, given: Any, avals: Sequence[Any], name: Naming, *, stacked: bool = False
    ) -> list[Any]:
        """Check a tangent or cotangent of this struct, and list its float leaves or `None`s."""
        layout = self.treedef.layout
        try:
            found = self.treedef.flatten_up_to(given, name)
        except ValueError as error:
            advice = _REBUILD if any(layout) else "None leaves a part out."
            raise ValueError(f"{error} {advice}") from None
        floats, aval, agreed = [], iter(avals).__next__, []
        for i, (x, own) in enumerate(zip(found, self.rest, strict=True)):
            where = lambda i=i: show(name, self.treedef.paths[i])
            if own is None:
                floats.append(_conform(x, aval(), where, stacked, _REBUILD if any(layout) else ""))
            elif layout[i] and x is not None and x is not own:
                agreed += _compare_layout(x, own, where, stacked)
        if agreed:  # A traced mismatch cannot raise, but it must not pass for an answer.
            same = jnp.stack(agreed).all()
            floats = [x if x is None else jnp.where(same, x, jnp.nan) for x in floats]
        return floats


def flat_call(
    part: Partition, kwargs: dict[str, Any], has_aux: bool
) -> Callable[..., tuple[list[Any], tuple[Frame, Wrapped]]]:
    """The call as JAX can differentiate it: `primals -> (float leaves, (their frame, aux))`."""

    def flat(*primals: Any) -> tuple[list[Any], tuple[Frame, Wrapped]]:
        out, aux = split_aux(part.fun, part.fun(*part.arguments(primals), **kwargs), has_aux)
        floats, frame = Frame.split(out, "result")
        return floats, (frame, aux)

    return flat


def _conform(x: Any, aval: Any, where: Callable[[], str], stacked: bool, advice: str) -> Any:
    if x is None:
        return None
    wanted = describe(aval) + " after the stacking axis" * stacked
    number = type(x) in (int, float, complex)
    if not (number or is_traced(x)):
        raise TypeError(
            f"{where()} is {describe(x)}, but should be {wanted}. Give an array, or None for zero."
        )
    found = jax.typeof(x)
    if found.ndim < stacked or found.shape[stacked:] != aval.shape:
        fix = "Stack them on axis 0." if stacked else "Give an array of that shape, or None."
        raise ValueError(f"{where()} is {describe(x)}, but should be {wanted}. {advice or fix}")
    # A Python number, on either side, takes the other's precision, as it does in arithmetic.
    loose = found.weak_type or (aval.weak_type and is_inexact(found))
    if found.dtype != aval.dtype and not (loose and _is_complex(found) <= _is_complex(aval)):
        raise TypeError(
            f"{where()} is {describe(x)}, but should be {wanted}. "
            f"Cast it with .astype({str(aval.dtype)!r})."
        )
    if number:
        return ad.zeros_like_aval(aval) + x
    return x if found.dtype == aval.dtype else jnp.asarray(x, aval.dtype)


def _is_complex(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.complexfloating)


def _compare_layout(x: Any, own: Any, where: Callable[[], str], stacked: bool) -> list[Any]:
    """Raise if the bookkeeping differs. Where that is not known yet, list the traced answer."""
    if is_traced(x) and jnp.shape(own) in (jnp.shape(x), jnp.shape(x)[stacked:]):
        if is_tracer(x) or is_tracer(own):
            return [jnp.all(x == own)]
        if np.all(np.asarray(x) == np.asarray(own)):
            return []
    raise ValueError(f"{where()} shows other lengths or cases than it should. {_REBUILD}")
