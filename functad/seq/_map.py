"""`seq.map`: trace the function for one element, then `vmap` it over a flat column.

A map inside a map does not pad the inner lists to one length. It runs once, over the elements of
all of them. Here is how, for

    def shares(xs):
        total = seq.sum(xs)
        return seq.map(lambda x: w * x / total, xs)

    seq.map(shares, fd.pack([[1.0, 2.0], [], [3.0]]))

where `w` is 1 and the inner lists are stored (see `_columns.py`; we leave the padding out) as

    offsets = [0, 2, 2, 3]      owner = [0, 0, 2]      values = [1, 2, 3]

The members of the outer list are *items*, and those of an inner list are *elements*.

1. The outer map traces `shares` for one item. An item's list has no shape of its own, so `xs`
   is an `Inner`: all three arrays whole, and a traced *item number* that says which list is meant.

2. `seq.sum(xs)` is a segment sum of the whole column, `[3, 0, 3]`, read at the item number.

3. The inner map traces its function for one element, and finds that it closes over `w` and `total`.
   It cannot run yet: `total` differs by item and `w` does not, but while one item is traced they
   look alike. So it leaves one equation in the jaxpr of `shares`, a `Collective`, whose operands
   are the item number, the columns, `w` and `total`.

4. The outer map evaluates that jaxpr under `jax.vmap`, with the item number batched as `[0, 1, 2]`
   and the columns not batched. So `total` comes out batched, as `[3, 0, 3]`, and `w` does not.

5. When the `vmap` reaches the collective, its batching rule knows which operands are batched, and
   calls `_map_flat`'s `run`. That repeats each batched operand for the item's elements,
   `total[owner] = [3, 3, 3]`, leaves `w` as it is, and runs a second `vmap`, of the
   inner function over `values`. The new column `[1/3, 2/3, 1]` serves all items, so it comes back
   unbatched, as the values of a new `Inner` with the same offsets.

What remains is plain JAX on flat arrays: a segment sum, a gather and a division. A gradient taken
from outside sees only that. A third level of maps works in the same way, with the elements as its
items. Padding slots compute copies of real ones, which `_slots.py` explains.

Only a list of the innermost map can be computed flat. One from a level further out (all pairs of an
item's elements) is first laid out as such a list, by `_pairs.py`. Any other is cut out and padded
to the longest, and its map is an ordinary nested `vmap`.
"""

import builtins
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from functad import tree
from functad.core import Traced, abstract, fail_if, fill, only, trace
from functad.seq import _forms, _pairs, _roles, _scope
from functad.seq._body import body_of
from functad.seq._collective import Collective, refuse_batched_columns
from functad.seq._columns import Array, Lists, arange, at, is_lists, join, map_columns, zero_unless
from functad.seq._forms import AnyList, Form
from functad.seq._purity import trace_pure
from functad.seq._ragged import (
    InnerList,
    Ragged,
    contents,
    element,
    element_of_row,
    is_ragged,
    ragged,
)
from functad.seq._repeated import Repeated, for_elements
from functad.seq._slots import Body, run_slots
from functad.seq._values import lift
from functad.seq._zip import unequal, zipped
from functad.tree import PyTree, Whole, flatten, is_tracer, unwrap


def map(fn: Callable[..., PyTree], xs: AnyList, *more: AnyList) -> AnyList:
    """Apply `fn` to each element, or to the matching elements of equally long lists.

    `fn` may close over anything, call other `seq` functions and return structs. Python lists are
    looped over, and give a list. Arrays give an array, or a `Ragged` if `fn` returns a struct.

    For an array or a `Ragged`, `fn` sees a traced element, and one trace serves all of them. So it
    must have no hidden state, such as a count of its calls. It is traced twice to check that.

    >>> seq = fd.seq
    >>> shares = lambda xs: seq.map(lambda x: x / seq.sum(xs), xs)
    >>> fd.unpack(seq.map(shares, fd.pack([[1.0, 3.0], []])))
    [[0.25, 0.75], []]
    """
    return map_lists(fn, xs, *more, what="The function of seq.map")


def map_lists(fn: Callable[..., PyTree], *xss: AnyList, what: str | None = None) -> AnyList:
    """`map`. `what` names a user's function in errors; one of ours has none, and is not checked."""
    for xs in xss:
        _forms.check_list(xs, "seq.map")
    if all(_forms.is_sharded(xs) for xs in xss):
        return _forms.by_shard(functools.partial(map_lists, fn, what=what), *xss)
    lengths = [_forms.static_length(xs) for xs in xss]
    if all(length is not None for length in lengths):
        for i, length in enumerate(lengths):
            fail_if(length != lengths[0], unequal("seq.map", i, lengths[0], length))
        if any(_forms.is_python(xs) for xs in xss):
            return [fn(*row) for row in zip(*builtins.map(_elements, xss), strict=True)]
    if any(_forms.is_empty_python(xs) for xs in xss):
        _check_all_empty(xss)
        return []
    form = zipped([_forms.form_of(xs, "seq.map") for xs in xss], "seq.map")
    if isinstance(form, InnerList):
        with _scope.at_depth(form.depth):
            return in_place_of(form, _map_flat(Function(fn, form.lists, what, flat=True), form))
    function = Function(fn, form, what)
    try:
        result = _map_single(function, form)
    except (TypeError, ValueError) as error:
        if not form.full and any(map(_varies_by_device, flatten(form)[0])):
            error.add_note("For seq.map over a packed list, give jax.shard_map check_vma=False.")
        raise
    if any(is_ragged(xs) for xs in xss):
        return ragged(result)
    return _forms.array_if_plain(result, xss[0].shape[0])


class Inner(Ragged, Whole):
    """The `Ragged` for an item's list inside a map. It holds an `InnerList`.

    Its columns are those of all items, so `fd.tree` treats it as one leaf, and keeps them hidden.
    """

    __slots__ = ("_held",)

    # Every use of the list reads its leaves, be it by a `seq` function or by a JAX transform.
    @property
    def _leaves(self) -> Sequence[jax.Array]:
        item, *columns = self._held
        _roles.record(item, columns, self._treedef.unflatten(self._held).depth)
        return self._held

    @_leaves.setter
    def _leaves(self, leaves: Sequence[jax.Array]) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._held = leaves

    def _first(self) -> PyTree:
        xs = unwrap(self)
        return _forms.read(xs, lambda: element_of_row(xs.lists, xs.item, 0))

    def _map(self, fn: Callable[..., PyTree], *rest: PyTree) -> AnyList:
        """`fd.tree.map` goes to the leaves of each element."""

        def one_element(x: PyTree, *others: PyTree) -> PyTree:
            given = iter(others)
            return tree.map(fn, x, *(next(given) if is_ragged(y) else y for y in rest))

        return map_lists(
            one_element, self, *filter(is_ragged, rest), what="The function of fd.tree.map"
        )


def in_place_of(form: Form, lists: Lists) -> Ragged:
    """`lists`, which has the rows of `form`, as a `Ragged` seen from where `form` is."""
    if isinstance(form, InnerList):
        return Inner._of(*flatten(dataclasses.replace(form, lists=lists)))
    return ragged(lists)


class Function:
    """The user's function, traced for one slot of `lists`.

    The inputs of its body are the closure, the slot's number, and the leaves of `lists.values`.
    """

    def __init__(
        self, fn: Callable[..., PyTree], lists: Lists, what: str | None, flat: bool = False
    ) -> None:
        depth = _scope.depth() + 1
        self.leaves = flatten(lists.values)[0]
        # A slot gets one entry of a column of its own level, but all columns of its inner lists.
        self.sliced = [
            not is_lists(part)
            for part in flatten(lists.values, is_lists)[0]
            for _ in flatten(part)[0]
        ]
        with _scope.at_depth(depth):
            self.traced = _trace_slot(fn, lists, what, flat)
            roles = [*_roles.roles_of(self.traced.closure), _roles.item_of(depth)]
            roles += [None if sliced else _roles.column_of(depth) for sliced in self.sliced]
            self.body = body_of(self.traced.jaxpr, roles, _forms.column_results(self.traced))
        # Not a method: a jaxpr keeps it, and must not keep the tracers that this object holds.
        self.run = functools.partial(_run, self.body, depth, lists.capacity, self.sliced)

    def columns(self, results: list[jax.Array]) -> PyTree:
        """The results of all slots as a struct of columns."""
        whole = only(self.leaves, [not sliced for sliced in self.sliced])
        same = _forms.unchanged(self.traced, [None] * (len(self.traced.closure) + 1) + whole)
        parts, treedef = flatten(self.traced.out.unflatten(fill(same, results)), is_ragged)

        def as_column(xs: Ragged) -> Lists:
            data = unwrap(xs)
            return data.lists if isinstance(data, InnerList) else join(data)

        return treedef.unflatten([as_column(x) if is_ragged(x) else x for x in parts])


def _varies_by_device(x: Array) -> bool:
    """Whether this is inside a `shard_map` that tracks that, and differs between its devices."""
    return is_tracer(x) and bool(jax.typeof(x).manual_axis_type.varying)


def _trace_slot(fn: Callable[..., PyTree], lists: Lists, what: str | None, flat: bool) -> Traced:
    depth = _scope.depth()

    def entry_type(column: Array) -> jax.ShapeDtypeStruct:
        entry = abstract(column, column.shape[1:])
        if lists.full and _varies_by_device(column):
            kind = jax.typeof(column)
            on_mesh = jax.NamedSharding(kind.sharding.mesh, jax.P())
            return entry.update(sharding=on_mesh, manual_axis_type=kind.manual_axis_type)
        return entry

    def whole_type(inner: Lists) -> Lists:
        leaves, treedef = flatten(inner)
        return treedef.unflatten([abstract(x) for x in leaves])

    def flat_or_alone(xs: Ragged) -> Ragged:
        # A list of an outer map has no row for each of our slots, so it is cut out for each.
        if type(xs) is Inner and _forms.is_own(contents(xs)):
            return xs
        return ragged(_forms.alone(_forms.form_of(xs, "seq.map")))

    def one_slot(slot: jax.Array, values: PyTree) -> PyTree:
        def inner_list(inner: Lists) -> Ragged:
            return Inner._of(*flatten(InnerList(slot, inner, depth)))

        with _pairs.in_map(lists if flat else None, slot):
            results, out = flatten(fn(*map_columns(values, lambda x: x, inner_list)), is_ragged)
            result = out.unflatten([flat_or_alone(x) if is_ragged(x) else x for x in results])
        return lift(result, "The result of seq.map's function")

    types = jax.ShapeDtypeStruct((), np.int32), map_columns(lists.values, entry_type, whole_type)
    try:
        return trace_pure(what, one_slot, *types) if what else trace(one_slot, *types)
    except jax.errors.TracerBoolConversionError as error:
        error.add_note("In seq.map, branch on an element with fd.match or jnp.where.")
        raise


def _run(
    body: Body,
    depth: int,
    capacity: int,
    sliced: list[bool],
    closure: Sequence[Array | Repeated],
    batched: list[bool],
    leaves: Sequence[Array],
    live: Array | None,
    real: ArrayLike = True,
) -> list[jax.Array]:
    """The body in every slot. `batched` says which parts of the closure have an entry a slot."""
    inputs = [*closure, arange(capacity), *leaves]
    return run_slots(body, depth, capacity, inputs, [*batched, True, *sliced], live, real)


def _map_single(function: Function, lists: Lists) -> Lists:
    """A map over one list, all of whose slots share the closure."""
    closure = function.traced.closure
    live = None if lists.full else lists.valid
    leaves = function.leaves
    if function.body.needs_real:  # Keep what a custom rule puts in padding out of their gradient.
        leaves = flatten(_zero_padding(lists).values)[0]
    results = function.run(closure, [False] * len(closure), leaves, live)
    result = lists.holding(function.columns(results))
    return result if _scope.depth() else _zero_padding(result)


def _map_flat(function: Function, xs: InnerList) -> Lists:
    """A map over the lists of all items in one go: steps 3 and 5 of the module's example."""
    closure = function.traced.closure
    count = len(closure)
    run_elements = function.run

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        item, real, owner, *rest = operands
        by_item = batched[3 : 3 + count]
        if batched[2] or any(batched[3 + count :]):
            refuse_batched_columns()
        repeated = for_elements(rest[:count], by_item, owner)
        # An element is live if its owner's slot holds that very item, and no copy of another.
        live = at(item, owner) == owner
        real = at(real, owner) if batched[1] else real
        return run_elements(repeated, by_item, rest[count:], live, real)

    body = function.body
    closed_columns = [role == _roles.column_of(xs.depth) for role in body.roles[:count]]
    op = Collective(
        run,
        xs.depth,
        column_in=[False, False, True, *closed_columns] + [True] * len(function.leaves),
        column_out=[True] * len(body.out),
        out=body.stacked(xs.lists.capacity),
        jaxpr=body.jaxpr,
        needs_real=body.needs_real,
        takes_repeated=True,
    )
    results = op(xs.item, True, xs.lists.owner, *closure, *function.leaves)
    return xs.lists.holding(function.columns(results))


def _zero_padding(lists: Lists) -> Lists:
    """Users can reach the columns of a whole `Ragged`, and should not find copies there."""

    def column(x: Array) -> Array:
        return x if lists.full else zero_unless(lists.valid, x)

    return dataclasses.replace(lists, values=map_columns(lists.values, column, _zero_padding))


def _elements(xs: AnyList) -> Sequence[PyTree]:
    return [element(unwrap(xs), i) for i in range(len(xs))] if is_ragged(xs) else xs


def _check_all_empty(xss: Sequence[AnyList]) -> None:
    for i, xs in enumerate(xss):
        length = _forms.length_of(_forms.form_of(xs, "seq.map")) if is_ragged(xs) else len(xs)
        checked = fail_if(length != 0, unequal("seq.map", i))
        if is_tracer(checked):  # There is no result to tie the check to, so an effect keeps it.
            jax.debug.callback(lambda _: None, checked)
