"""`vjp`, and the `Pullback` that it returns.

A pullback holds the linear program of one forward pass (see `_linear.py`), the arrays that it
reads, and the frames that turn lists of arrays into the user's structs. Each run transposes the
part of the program that the given cotangents reach, and changes nothing in the pullback.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from functad.core import snapshot
from functad.transforms._chunks import check_chunk_size, in_chunks
from functad.transforms._linear import Arrays, Linear, SomeArrays, linearize
from functad.transforms._loss import check_scalar
from functad.transforms._partition import all_arguments
from functad.transforms._tangents import Frame, flat_call
from functad.tree import PyTree, describe


@jax.tree_util.register_pytree_node_class
class Pullback:
    """The reverse pass of one call of `fd.vjp`, to run any number of times and in any order.

    Each run returns a tuple with one gradient a primal, and is independent of the other runs and
    of later writes to the arguments. A pullback is a pytree, so it can leave and enter `jit`, and
    one made afresh by the same computation does not compile again.

    >>> _, pullback = fd.vjp(lambda x: {"square": x**2, "root": jnp.sqrt(x)}, -3.0)
    >>> float(pullback({"square": 1.0, "root": None})[0])
    -6.0
    """

    __slots__ = ("_inputs", "_linear", "_outputs", "_residuals", "_values")

    def __init__(
        self, linear: Linear, residuals: Arrays, inputs: Frame, outputs: Frame, values: Arrays
    ) -> None:
        self._linear = linear
        self._residuals = residuals
        self._inputs = inputs
        self._outputs = outputs
        self._values = values  # The float leaves of the output, which `of` passes to its function.

    def __call__(self, cotangent: PyTree, /, *extra: PyTree) -> tuple[PyTree, ...]:
        """Pull back a cotangent shaped as the output. `None` for any part leaves that part out.

        A leaf that is left out is not multiplied by zero: its reverse pass is not run.
        """
        if extra:
            raise TypeError(
                f"A pullback takes one cotangent, shaped as the output, but got {len(extra) + 1} "
                "arguments. For a tuple of outputs, pass a tuple: pullback((a, b))."
            )
        self._check_unmapped()
        return self._pull(self._outputs.read(cotangent, self._linear.out_avals, "cotangent"))

    def of(self, fn: Callable[[PyTree], ArrayLike]) -> tuple[PyTree, ...]:
        """The gradient of `fn(out)`, a real scalar. Outputs that it does not use are left out.

        >>> _, pullback = fd.vjp(lambda x: [x**2, x**3], 2.0)
        >>> float(pullback.of(lambda out: out[1])[0])
        12.0
        """
        if not callable(fn):
            raise TypeError(
                f"pullback.of takes a function of the output, but got {describe(fn)}. "
                "Write pullback.of(lambda out: out[0]), or pass a cotangent to pullback itself."
            )
        self._check_unmapped()

        def scalar(*values: jax.Array) -> tuple[list[Any], None]:
            value = fn(self._outputs.fill(values))
            try:
                return [check_scalar(fn, value)], None
            except TypeError:
                raise TypeError(
                    f"The function given to pullback.of must return a real scalar, but returned "
                    f"{describe(value)}. Pick one float leaf and reduce it with jnp.sum or "
                    "seq.sum, or use pullback.batch for many gradients."
                ) from None

        # The gradient of `fn` is the cotangent, with `None` for the outputs that `fn` does not use.
        _, linear, residuals, _ = linearize(scalar, self._values)
        one = ad.zeros_like_aval(linear.out_avals[0]) + 1
        return self._pull(linear.pull_reached(residuals, [one]))

    def batch(self, cotangents: PyTree, chunk_size: int | None = None) -> tuple[PyTree, ...]:
        """Pull back many cotangents, stacked on axis 0. The gradients are stacked alike.

        At most `chunk_size` are in flight at once; `None` picks a size that bounds memory.

        >>> _, pullback = fd.vjp(lambda x: x**2, jnp.array([1.0, 2.0]))
        >>> pullback.batch(jnp.eye(2))[0].tolist()
        [[2.0, 0.0], [0.0, 4.0]]
        """
        check_chunk_size(chunk_size)
        self._check_unmapped()
        stacks = self._outputs.read(cotangents, self._linear.out_avals, "cotangents", stacked=True)
        stacks = [x if x is None else jnp.asarray(x) for x in stacks]
        count = self._count(stacks)

        def entry(stack: jax.Array, i: jax.Array) -> jax.Array:
            # An empty stack cannot be indexed, but one row is still traced to find the types.
            return (
                lax.dynamic_index_in_dim(stack, i, keepdims=False) if count != 0 else stack.sum(0)
            )

        def row(i: jax.Array) -> list[jax.Array]:
            cotangents = [x if x is None else entry(x, i) for x in stacks]
            return self._linear.pull(self._residuals, cotangents)

        return self._inputs.gradient(in_chunks(row, count, chunk_size))

    def _pull(self, cotangents: SomeArrays) -> tuple[PyTree, ...]:
        return self._inputs.gradient(self._linear.pull(self._residuals, cotangents))

    def _count(self, stacks: SomeArrays) -> int:
        """The length that all the stacks must have."""
        named = zip(self._outputs.names("cotangents"), stacks, strict=True)
        lengths = {x.shape[0]: name for name, x in reversed(list(named)) if x is not None}
        if not lengths:
            raise ValueError(
                "cotangents leaves out every output, so the batch has no length. Give a stack of "
                "cotangents for at least one float output."
            )
        if len(lengths) > 1:
            found = " and ".join(f"{name} has {n}" for n, name in reversed(lengths.items()))
            raise ValueError(
                f"The stacks of cotangents differ in length: {found}. Stack equally many on axis 0 "
                "of every leaf, or give None for a leaf to leave it out."
            )
        return next(iter(lengths))

    def _check_unmapped(self) -> None:
        """Refuse a pullback whose arrays JAX has stacked. Its program would broadcast them."""
        avals = [*self._linear.residual_avals, *self._linear.out_avals]
        for x, aval in zip([*self._residuals, *self._values], avals, strict=True):
            if jnp.shape(x) != aval.shape:
                raise ValueError(
                    f"This pullback holds {describe(x)} where it saved {describe(aval)}, as one "
                    "that comes out of vmap or scan does. Call it under the same map: "
                    "fd.vmap(lambda pullback, ct: pullback(ct))(pullbacks, cotangents)."
                )

    def tree_flatten(self) -> tuple[tuple[Any, ...], "_Static"]:
        children = self._residuals, self._inputs, self._outputs, self._values
        return children, _Static(self._linear.identity, self._linear)

    @classmethod
    def tree_unflatten(cls, static: "_Static", children: Sequence[Any]) -> "Pullback":
        return cls(static.linear, *children)

    def __repr__(self) -> str:
        outputs = ", ".join(self._outputs.names("out"))
        return f"Pullback({outputs}; {len(self._residuals)} residuals)"


@dataclasses.dataclass(frozen=True)
class _Static:
    """A pullback's part of a JAX treedef. Two are equal if their programs compute the same."""

    identity: Hashable
    linear: Linear = dataclasses.field(compare=False, repr=False)


def vjp(f: Callable[..., PyTree], *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f(*primals)` once, and return `(out, pullback)`, or `(out, pullback, aux)`.

    Arguments and results are structs. NumPy arguments are copied, so they may be overwritten
    afterwards. To leave an argument undifferentiated, close over it.

    >>> out, pullback = fd.vjp(lambda x, y: [x * y, 2 * x * y], 1.0, 2.0)
    >>> [float(g) for g in pullback([None, 1.0])]
    [4.0, 2.0]
    """
    part = all_arguments(f, primals, has_aux)
    part.refuse_only_integers()
    part.snapshot()
    arrays = [jnp.asarray(x) for x in part.primals]
    values, linear, residuals, (outputs, extras) = linearize(flat_call(part), arrays)
    aux = part.finish(extras)
    # The caller gets the output's NumPy leaves, and may write to them.
    kept = jax.tree.map(snapshot, (Frame.of(part.leaves, part.treedef), outputs, values))
    result = outputs.fill(values), Pullback(linear, residuals, *kept)
    return (*result, aux) if has_aux else result
