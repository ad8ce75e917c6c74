"""`seq.dense`: run array code, such as attention, on lists of very different lengths.

Array code needs one length for all the lists that it runs on together, and padding them all to the
longest would waste most of the work. So each list is padded only to the next *width* of 8, 16,
32, ..., and the lists of one width run together in *chunks* with a fixed number of entries: many
short lists, or a few long ones. The function is traced once for each width.

How many chunks of each width a batch needs is known only when it runs. So a `lax.scan` goes over
as many chunks as any batch of this shape could need, and a `lax.switch` picks the width of each, or
does nothing. Each chunk is a checkpoint. Otherwise it would store the residuals of every width.

    lengths 3 20 0 5 9 2, chunks of 32 entries    width 8: lists 0 3 5 _    16: 4 _    32: 1
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import Traced, abstract, cast, default_platform, is_narrow, trace, widen
from functad.seq import _forms, _roles, _scope
from functad.seq._body import body_of
from functad.seq._collective import Collective, refuse_batched_columns
from functad.seq._columns import Array, Lists, arange, at, zero_unless
from functad.seq._forms import AnyList
from functad.seq._map import in_place_of
from functad.seq._purity import refuse_writes, trace_pure
from functad.seq._ragged import InnerList, is_ragged, ragged
from functad.seq._slots import Body, run_slots
from functad.seq._values import Tagged, lift
from functad.tree import PyTree, describe, flatten, show

_WHAT = "The function of seq.dense"
_NARROWEST = 8
_CHUNKS = 16  # A chunk has about this share of the capacity. Each width wastes half a chunk.
_SMALLEST_CHUNK = 64
_SMALLEST_ACCELERATOR_CHUNK = 2048  # A smaller one takes no longer than launching its kernels.

Function = Callable[[Any, jax.Array], PyTree]


def dense(fn: Function, xs: AnyList) -> AnyList:
    """Call `fn(x, mask)` on the list as arrays with a first axis, and return its result as a list.

    The elements come first along that axis, and zeros follow. `mask` is true for the elements.
    `fn` returns arrays with the same axis, and their entries for the padding are dropped. The
    amount of padding varies, so `fn` must use `mask` wherever it mixes entries. For an empty list
    `fn` does not run.

    Inside a map, lists of similar length run together, so the work follows their real lengths.
    `fn` is traced once for each power of two up to the longest.

    >>> attend = lambda x, mask: jax.nn.softmax(x[:, None] * x, where=mask) @ x
    >>> fd.unpack(fd.seq.map(lambda xs: fd.seq.dense(attend, xs), fd.pack([[2.0], [], [1.0, 1.0]])))
    [[2.0], [], [1.0, 1.0]]
    """
    if _forms.is_empty_python(xs):
        return []
    form = _forms.form_of(xs, "seq.dense")
    _check_elements(_forms.lists_of(form).values)
    if isinstance(form, InnerList) and form.own:
        with _scope.at_depth(form.depth):
            return in_place_of(form, _in_chunks(fn, form))
    return _forms.same_kind(xs, ragged(_alone(fn, _forms.alone(form))))


def _check_elements(values: PyTree) -> None:
    leaves, treedef = flatten(values, lambda x: isinstance(x, Lists | Tagged))
    for path, x in zip(treedef.paths, leaves, strict=True):
        if isinstance(x, Lists | Tagged):
            raise TypeError(
                f"seq.dense makes arrays of the elements, but {show('xs[i]', path)} is a list or a "
                "union. Turn it into numbers with seq.map first."
            )


def _call(fn: Function, values: PyTree, mask: jax.Array) -> PyTree:
    result = lift(fn(values, mask), "The result of seq.dense's function")
    leaves, treedef = flatten(result, is_ragged)
    for path, x in zip(treedef.paths, leaves, strict=True):
        if is_ragged(x) or x.shape[:1] != mask.shape:
            raise TypeError(
                f"{_WHAT} got {mask.shape[0]} entries, but its {show('result', path)} is "
                f"{describe(x)}. Return arrays with that first axis. For one value a list, "
                "broadcast it to the mask's shape, and take seq.mean of the result."
            )
    return result


def _masked(values: PyTree, mask: Array) -> PyTree:
    leaves, treedef = flatten(values)
    return treedef.unflatten([jnp.asarray(zero_unless(mask, x)) for x in leaves])


def _alone(fn: Function, lists: Lists) -> Lists:
    mask = jnp.asarray(lists.valid)
    values = _masked(lists.values, mask)
    if lists.full:
        return lists.holding(_call(fn, values, mask))
    traced = trace(lambda: _call(fn, values, mask))
    refuse_writes(_WHAT, traced)
    return lists.holding(_masked(_forms.when(mask[0], traced), mask))


class _Sizes(NamedTuple):
    widths: list[int]
    entries: int
    """In a chunk."""
    chunks: int
    """The most that a batch can need."""

    @staticmethod
    def of(lists: Lists) -> "_Sizes":
        longest = max(min(lists.longest, lists.capacity), 1)
        widths = [_NARROWEST << i for i in range(((longest - 1) // _NARROWEST).bit_length())]
        widths.append(longest)
        if len(widths) == 1:
            return _Sizes(widths, lists.rows * longest, 1)
        smallest = _SMALLEST_CHUNK
        if default_platform() != "cpu":
            smallest = max(min(_SMALLEST_ACCELERATOR_CHUNK, lists.capacity), smallest)
        wanted = max(lists.capacity // _CHUNKS, smallest)
        entries = longest * -(-wanted // longest)
        # Each list takes at least the share of a chunk that the shortest do. A list that takes more
        # is too long for the width before its own, which bounds the extra for each of its elements.
        least, *shares = (1 / (entries // width) for width in widths)
        extra = max((share - least) / (w + 1) for w, share in zip(widths, shares, strict=False))
        most = lists.rows * least + lists.capacity * extra
        return _Sizes(widths, entries, min(int(most) + len(widths), lists.rows))


class _Plan(NamedTuple):
    """Which lists run in which chunk."""

    group: jax.Array
    """[chunks]: the position of the chunk's width, or the number of widths if it is unused."""
    rows: jax.Array
    """[chunks, most lists in a chunk]: the chunk's lists, and then -1."""
    starts: jax.Array
    """[rows]: where each list begins among the entries of all chunks."""

    @staticmethod
    def of(sizes: _Sizes, lengths: Array) -> "_Plan":
        widths = np.array(sizes.widths, np.int32)
        room = sizes.entries // widths  # For lists, in a chunk of each width.
        group = jnp.sum(lengths[:, None] > widths[:-1], axis=1, dtype=np.int32)
        members = (group[:, None] == arange(len(widths))) & (lengths > 0)[:, None]
        ranks = jnp.cumsum(members, axis=0, dtype=np.int32)
        counts = -(-ranks[-1] // room)
        ends = jnp.cumsum(counts)
        chunk, place = divmod(at(ranks, arange(len(lengths)), group) - 1, at(room, group))
        chunk = jnp.where(lengths > 0, chunk + at(ends - counts, group), sizes.chunks)
        rows = jnp.full((sizes.chunks, room[0]), -1, np.int32)
        return _Plan(
            group=jnp.sum(arange(sizes.chunks)[:, None] >= ends, axis=1, dtype=np.int32),
            rows=rows.at[chunk, place].set(arange(len(lengths)), mode="drop"),
            starts=chunk * sizes.entries + place * at(widths, group),
        )


class _Program(NamedTuple):
    """The user's function at one width."""

    body: Body
    closure: list[int]
    """Which of the arrays that any width closes over are its first inputs."""


def _in_chunks(fn: Function, xs: InnerList) -> Lists:
    """`fn` on the lists of all items. As in `_map.py`, it waits for the map's `vmap`."""
    lists = xs.lists
    sizes = _Sizes.of(lists)
    columns, treedef = flatten(lists.values)

    def at_width(width: int) -> Traced:
        values = treedef.unflatten([abstract(x, (width, *x.shape[1:])) for x in columns])
        arguments = functools.partial(_call, fn), values, jax.ShapeDtypeStruct((width,), bool)
        return trace_pure(_WHAT, *arguments) if width == sizes.widths[0] else trace(*arguments)

    # The lists of a chunk are the slots of a map inside this one.
    with _scope.at_depth(xs.depth + 1):
        traces = list(map(at_width, sizes.widths))
        closure = list({id(x): x for traced in traces for x in traced.closure}.values())
        programs = [_program(traced, closure) for traced in traces]
    refuse_writes(_WHAT, traces[0])
    _check_alike(traces, sizes.widths)
    out = [abstract(x, (lists.capacity, *x.shape[1:])) for x in traces[0].jaxpr.out_avals]
    closed_columns = [role == _roles.column_of(xs.depth) for role in _roles.roles_of(closure)]
    op = Collective(
        functools.partial(_run, programs, sizes, xs.depth + 1, len(closure)),
        xs.depth,
        column_in=[False, False, True, True, *closed_columns] + [True] * len(columns),
        column_out=[True] * len(out),
        out=out,
        jaxpr=traces[0].jaxpr,
        needs_real=any(program.body.needs_real for program in programs),
    )
    results = op(xs.item, True, lists.offsets, lists.owner, *closure, *columns)
    return lists.holding(traces[0].out.unflatten(results))


def _program(traced: Traced, closure: list[jax.Array]) -> _Program:
    positions = {id(x): i for i, x in enumerate(closure)}
    roles = _roles.roles_of(traced.closure)
    roles += [None] * (len(traced.jaxpr.in_avals) - len(roles))
    body = body_of(traced.jaxpr, roles, [False] * len(traced.jaxpr.out_avals))
    return _Program(body, [positions[id(x)] for x in traced.closure])


def _check_alike(traces: Sequence[Traced], widths: Sequence[int]) -> None:
    def entry(traced: Traced) -> tuple[object, ...]:
        return traced.out, *((x.shape[1:], x.dtype) for x in traced.jaxpr.out_avals)

    for (first, narrow), (other, wide) in itertools.pairwise(zip(traces, widths, strict=True)):
        if entry(first) != entry(other):
            found = [", ".join(map(describe, traced.jaxpr.out_avals)) for traced in (first, other)]
            raise TypeError(
                f"{_WHAT} returns ({found[0]}) for {narrow} entries and ({found[1]}) for {wide}. "
                "Only the first axis may depend on the length."
            )


def _run(
    programs: list[_Program],
    sizes: _Sizes,
    depth: int,
    count: int,
    size: int,
    operands: list[jax.Array],
    batched: list[bool],
) -> list[jax.Array]:
    item, real, offsets, owner, *rest = operands
    if any(batched[2:4]) or any(batched[4 + count :]):
        refuse_batched_columns()
    by_item = batched[4 : 4 + count]
    lists = Lists(offsets, owner, rest[count:], sizes.widths[-1])
    # A slot that holds a copy of another item has nothing to run.
    lengths = jnp.where(item == arange(lists.rows), lists.lengths, 0)
    plan = _Plan.of(sizes, lengths)
    live = lists.valid & (at(lengths, owner) > 0)
    total = sizes.chunks * sizes.entries
    places = jnp.where(live, at(plan.starts, owner) + lists.positions, total)
    # The scan adds up the gradients of the chunks in the dtype of what it closes over.
    closure = [widen(x) if is_narrow(x) else x for x in rest[:count]]

    def in_chunks(column: jax.Array) -> jax.Array:
        slots = jnp.zeros(total, np.int32).at[places].set(arange(lists.capacity) + 1, mode="drop")
        spaced = zero_unless(slots > 0, at(column, slots - 1))
        return spaced.reshape(sizes.chunks, sizes.entries, *column.shape[1:])

    def chunk_at(group: int, rows: jax.Array, entries: list[jax.Array]) -> list[jax.Array]:
        body, used = programs[group]
        width = sizes.widths[group]
        room = sizes.entries // width
        rows = rows[:room]
        given = [at(closure[i], rows) if by_item[i] else closure[i] for i in used]
        given = [
            cast(x, rest[i].dtype) if is_narrow(rest[i]) else x
            for x, i in zip(given, used, strict=True)
        ]
        arrays = [x[: room * width].reshape(room, width, *x.shape[1:]) for x in entries]
        inputs = [*given, *arrays, arange(width) < at(lengths, rows)[:, None]]
        flags = [by_item[i] for i in used] + [True] * (len(arrays) + 1)
        is_real = at(real, rows) if batched[1] else real
        results = run_slots(body, depth, room, inputs, flags, rows >= 0, is_real)
        return [_padded(x.reshape(room * width, *x.shape[2:]), sizes.entries) for x in results]

    def unused(rows: jax.Array, entries: list[jax.Array]) -> list[jax.Array]:
        return [jnp.zeros((sizes.entries, *x.shape[1:]), x.dtype) for x in programs[0].body.out]

    def any_chunk(chunk: tuple[jax.Array, jax.Array, list[jax.Array]]) -> list[jax.Array]:
        branches = [functools.partial(chunk_at, group) for group in range(len(programs))]
        return jax.lax.switch(chunk[0], [*branches, unused], *chunk[1:])

    spaced = list(map(in_chunks, lists.values))
    if len(programs) == 1:
        results = chunk_at(0, plan.rows[0], [x[0] for x in spaced])
    else:
        step = jax.checkpoint(any_chunk, prevent_cse=False)
        stacked = jax.lax.map(step, (plan.group, plan.rows, spaced))
        results = [x.reshape(total, *x.shape[2:]) for x in stacked]
    return [zero_unless(live, at(x, places)) for x in results]


def _padded(x: jax.Array, size: int) -> jax.Array:
    return jnp.concatenate([x, jnp.zeros((size - len(x), *x.shape[1:]), x.dtype)])
