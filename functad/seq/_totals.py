"""More ways to combine the numbers of a list, made of maps and the reductions of `_reduce.py`."""

import jax
import jax.numpy as jnp
import numpy as np

from functad import tree
from functad.core import cast, wide
from functad.seq import _forms
from functad.seq._columns import Array, one_list, zero_unless
from functad.seq._forms import AnyList
from functad.seq._map import in_place_of, map_lists
from functad.seq._ragged import ragged
from functad.seq._rearrange import indices
from functad.seq._reduce import float_dtype, live_copy, numbers_of, reduce_list, stacked
from functad.seq._running import running
from functad.seq._values import lift
from functad.tree import PyTree

_NOWHERE = np.iinfo(np.int32).max  # Also the least of an empty list of int32.


def prod(xs: AnyList) -> PyTree:
    """Multiply the elements, leaf by leaf. An empty list gives 1.

    >>> fd.unpack(fd.seq.map(fd.seq.prod, fd.pack([[2.0, 3.0], []])))
    [6.0, 1.0]
    """
    _forms.check_list(xs, "seq.prod")
    return reduce_list("prod", live_copy(xs), None)


def argmax(xs: AnyList) -> PyTree:
    """The position of the greatest element, entry by entry. An empty list gives -1.

    As in `jnp.argmax`, the first of a tie wins, and NaN beats every number.

    >>> fd.unpack(fd.seq.map(fd.seq.argmax, fd.pack([[1.0, 3.0, 3.0], [], [2.0]])))
    [1, -1, 0]
    """
    return _position_of("max", xs)


def argmin(xs: AnyList) -> PyTree:
    """The position of the least element, entry by entry. An empty list gives -1."""
    return _position_of("min", xs)


def _position_of(how: str, xs: AnyList) -> PyTree:
    if _forms.is_empty_python(xs):
        return lift(np.int32(-1))
    xs = _without_gradient(_numbers(xs, f"seq.arg{how}"))
    best = reduce_list(how, xs, None)

    def positions_if_best(x: PyTree, i: jax.Array) -> PyTree:
        return tree.map(lambda x, best: jnp.where((x == best) | (x != x), i, _NOWHERE), x, best)

    first = reduce_list("min", map_lists(positions_if_best, xs, indices(xs)), None)
    return tree.map(lambda i: jnp.where(i == _NOWHERE, -1, i), first)


def logsumexp(xs: AnyList) -> PyTree:
    """`log(sum(exp(x)))` without overflow, leaf by leaf. An empty list gives -inf.

    >>> fd.unpack(fd.seq.map(fd.seq.logsumexp, fd.pack([[1000.0, -1000.0], []])))
    [1000.0, -inf]
    """
    if _forms.is_empty_python(xs):
        return lift(-np.inf)
    xs = _numbers(xs, "seq.logsumexp")
    tops = reduce_list("max", _without_gradient(xs), None)

    def shift(top: jax.Array) -> jax.Array:
        top = cast(top, wide(float_dtype(top)))
        return jnp.where(jnp.isfinite(top), top, 0)

    def weight(x: jax.Array, shift: jax.Array) -> jax.Array:
        return jnp.exp(cast(x, shift.dtype) - shift)

    def logarithm(total: jax.Array, shift: jax.Array, top: jax.Array) -> jax.Array:
        nothing = total == 0  # The slope of the logarithm is infinite there.
        result = jnp.where(nothing, -np.inf, jnp.log(jnp.where(nothing, 1, total)) + shift)
        return cast(result, float_dtype(top))

    shifts = tree.map(shift, tops)
    totals = reduce_list("sum", map_lists(lambda x: tree.map(weight, x, shifts), xs), None)
    return tree.map(logarithm, totals, shifts, tops)


def cumsum(xs: AnyList) -> AnyList:
    """Return the running sums of this list, leaf by leaf. Each includes its own element.

    >>> fd.unpack(fd.seq.map(fd.seq.cumsum, fd.pack([[1, 2, 3], [], [4]])))
    [[1, 3, 6], [], [4]]
    """
    if _forms.is_empty_python(xs):
        return []
    form = _forms.form_of(_numbers(xs, "seq.cumsum"), "seq.cumsum")
    lists = _forms.lists_of(form)

    def totals(x: Array) -> jax.Array:
        dtype = jax.eval_shape(jnp.sum, x).dtype  # `jnp.sum` widens bools and small integers.
        x = cast(jnp.asarray(zero_unless(lists.valid, x)), wide(dtype))
        sums = (
            jnp.cumsum(x, 0) if lists.rows == 1 else running("sum", x, lists.owner, lists.longest)
        )
        return zero_unless(lists.valid, cast(sums, dtype))

    result = in_place_of(form, lists.holding(tree.map(totals, lists.values)))
    return _forms.same_kind(xs, result)


def _numbers(xs: AnyList, caller: str) -> AnyList:
    """The list with its elements in columns, having checked that they are numbers."""
    _forms.check_list(xs, caller)
    if _forms.is_python(xs):
        return ragged(one_list(stacked(xs, caller), len(xs)))
    if not _forms.is_array(xs):
        numbers_of(_forms.lists_of(tree.unwrap(xs)).values, caller)
    return xs


def _without_gradient(xs: AnyList) -> AnyList:
    return map_lists(lambda x: tree.map(jax.lax.stop_gradient, x), xs)
