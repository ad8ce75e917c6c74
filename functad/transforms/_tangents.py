"""Results on their way out of a derivative, and tangents or cotangents on their way in.

Only the float leaves of a struct have derivatives. So a struct is split into the list of those and
a `Frame`, which holds all the rest. JAX sees the list, and the frame turns it into a struct again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import fail_if
from functad.transforms._partition import Extras, Partition, is_complex
from functad.tree import (
    Naming,
    PyTree,
    Treedef,
    describe,
    flatten,
    is_inexact,
    is_traced,
    is_tracer,
    show,
)

Aval = jax.core.ShapedArray
Where = Callable[[], str]
"""Prints the path of a leaf. Paths are slow to make, so this is called only for an error."""

_REBUILD = (
    "A Ragged must have the lists, capacity and fields of the one that it is for: make it from "
    "that one, with seq.map or fd.tree.map."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frame:
    """A struct less its float leaves. It is a pytree.

    Attributes:
        rest: One entry for each traced leaf: `None` for a float, and any other leaf itself.
        treedef: The struct's structure.
    """

    rest: list[Any]
    treedef: Treedef = dataclasses.field(metadata={"static": True})

    @staticmethod
    def split(tree: PyTree, name: Naming) -> tuple[list[jax.Array], "Frame"]:
        """The float leaves of a struct, and its frame."""
        leaves, treedef = flatten(tree, name=name)
        treedef.check_static(name, hashable=False)
        return [x for x in leaves if is_inexact(x)], Frame.of(leaves, treedef)

    @staticmethod
    def of(leaves: Sequence[ArrayLike], treedef: Treedef) -> "Frame":
        """The frame of a struct that is already flattened."""
        return Frame([None if is_inexact(x) else x for x in leaves], treedef)

    def fill(self, floats: Sequence[Any]) -> PyTree:
        """The struct, holding `floats`."""
        next_float = iter(floats).__next__
        return self.treedef.unflatten([next_float() if x is None else x for x in self.rest])

    def gradient(self, floats: Sequence[Any]) -> PyTree:
        """The struct's gradient or tangent: `None` for integers, with its bookkeeping kept."""
        next_float = iter(floats).__next__
        return self.treedef.gradient(
            next_float() if x is None else x if is_bookkeeping else None
            for x, is_bookkeeping in zip(self.rest, self.treedef.layout, strict=True)
        )

    def names(self, name: Naming) -> list[str]:
        """The printed path of each float leaf."""
        pairs = zip(self.treedef.paths, self.rest, strict=True)
        return [show(name, path) for path, x in pairs if x is None]

    def read(
        self,
        given: PyTree,
        avals: Sequence[Aval],
        name: Naming,
        *,
        stacked: bool = False,
        any_precision: bool = False,
    ) -> list[jax.Array | None]:
        """Check a tangent or cotangent of this struct, and list its float leaves or `None`s.

        `avals` are the types that those must have, after a first axis if they are `stacked`. With
        `any_precision`, an array of a narrower float is widened, and a wider one is passed on.
        """
        advice = _REBUILD if any(self.treedef.layout) else ""
        try:
            found = self.treedef.flatten_up_to(given, name)
        except ValueError as error:
            raise ValueError(f"{error} {advice or 'None leaves a part out.'}") from None
        next_aval = iter(avals).__next__
        floats = []
        agreements = []
        for i, (x, own) in enumerate(zip(found, self.rest, strict=True)):
            where = functools.partial(self._show_leaf, name, i)
            if own is None:
                floats.append(_conform(x, next_aval(), where, advice, stacked, any_precision))
            elif self.treedef.layout[i] and x is not None and x is not own:
                agreements += _compare_layout(x, own, where, stacked)
        if agreements:  # A traced mismatch cannot raise here, but it must not pass for an answer.
            same = jnp.stack(agreements).all()
            floats = [x if x is None else jnp.where(same, x, jnp.nan) for x in floats]
        return floats

    def _show_leaf(self, name: Naming, index: int) -> str:
        return show(name, self.treedef.paths[index])


FlatCall = Callable[..., tuple[list[jax.Array], tuple[Frame, Extras]]]
"""A call as JAX can differentiate it: `(*primals) -> (float leaves, (their frame, extras))`."""


def flat_call(part: Partition) -> FlatCall:
    def flat(*primals: jax.Array) -> tuple[list[jax.Array], tuple[Frame, Extras]]:
        result, extras = part.call(primals)
        floats, frame = Frame.split(result, "result")
        return floats, (frame, extras)

    return flat


def _conform(
    x: Any, aval: Aval, where: Where, advice: str, stacked: bool, any_precision: bool
) -> jax.Array | None:
    """One leaf of a tangent or cotangent as an array of the type `aval`, or `None` for zero."""
    if x is None or (isinstance(x, SymbolicZero) and x.shape == aval.shape):
        return None
    wanted = describe(aval) + " after the stacking axis" * stacked
    is_number = type(x) in (int, float, complex)
    if not (is_number or is_traced(x)):
        raise TypeError(
            f"{where()} is {describe(x)}, but should be {wanted}. Give an array, or None for zero."
        )
    found: Any = (
        x.aval if isinstance(x, SymbolicZero) else jax.typeof(float(x) if type(x) is int else x)
    )
    if found.ndim < stacked or found.shape[stacked:] != aval.shape:
        fix = "Stack them on axis 0." if stacked else "Give an array of that shape, or None."
        raise ValueError(f"{where()} is {describe(x)}, but should be {wanted}. {advice or fix}")
    if found.dtype == aval.dtype and not is_number:
        return x  # type: ignore

    # A Python number, on either side, takes the other's precision, as it does in arithmetic.
    adapts = found.weak_type or (aval.weak_type and is_inexact(found))
    drops_imaginary_part = is_complex(found) and not is_complex(aval)
    if any_precision and is_inexact(found) and not (adapts or drops_imaginary_part):
        return jnp.asarray(x, aval.dtype if np.can_cast(found.dtype, aval.dtype) else found.dtype)
    if not adapts or drops_imaginary_part:
        raise TypeError(
            f"{where()} is {describe(x)}, but should be {wanted}. "
            f"Cast it with .astype({str(aval.dtype)!r})."
        )
    x = _check_range(float(x) if type(x) is int else x, aval, where)
    return ad.zeros_like_aval(aval) + x if is_number else jnp.asarray(x, aval.dtype)


def _check_range(x: Any, aval: Aval, where: Where) -> ArrayLike:
    """Return `x`, unless the dtype of `aval` would do more to it than round it.

    In float16, 1e5 would become infinite, and 1e-9 would become zero and give a gradient of zero.
    """
    if is_tracer(x) and jnp.promote_types(x.dtype, aval.dtype) == aval.dtype:
        return x
    limits = jnp.finfo(aval.dtype)
    size = jnp.abs(jax.lax.stop_gradient(x)) if is_tracer(x) else np.abs(np.asarray(x, complex))
    too_large = (size > float(limits.max)) & (size < np.inf)
    too_small = (size > 0) & (size < float(limits.smallest_normal))
    if not is_tracer(x):
        # A subnormal number is fine if the dtype holds it exactly.
        with np.errstate(all="ignore"):
            too_small &= np.asarray(x).astype(aval.dtype).astype(complex) != np.asarray(x)
        if not (too_large | too_small).any():
            return x
    message = (
        f"{where()} is outside the range of {aval.dtype}, the dtype that it must have, and would "
        "become infinite or lose its digits. Scale it, or compute in a wider dtype."
    )
    # The check's result, a zero, must be used or the check would be dropped.
    zero = fail_if((too_large | too_small).any(), message)
    return x * (1 - zero).astype(x.dtype)


def _compare_layout(x: Any, own: ArrayLike, where: Where, stacked: bool) -> list[jax.Array]:
    """Raise if the bookkeeping differs. Where that is not known yet, list the traced answer."""
    if is_traced(x) and jnp.shape(own) in (jnp.shape(x), jnp.shape(x)[stacked:]):
        if is_tracer(x) or is_tracer(own):
            return [jnp.all(x == own)]
        if np.all(np.asarray(x) == np.asarray(own)):
            return []
    raise ValueError(f"{where()} shows other lengths or cases than it should. {_REBUILD}")
