"""`seq.fold`: compute a result for each node of a tree from those of its children.

Let `h` be the column of the results of all nodes, and `F(h, inputs)` the user's function mapped
over all nodes, with their children read from `h`. Then `h = F(h, inputs)`, and one sweep from the
leaves up solves that (see `_levels.py`). The sweep is a `while` loop, which JAX cannot reverse, so
its derivative comes from the equation: `dh - ∂F/∂h dh = ∂F/∂inputs dinputs`. That linear system is
solved by another sweep up, and its transpose by a sweep down, which `lax.custom_linear_solve` ties
together for derivatives of any order.

So a gradient is a sweep up, a sweep down that passes cotangents to children, and one flat pass over
all nodes for the parameters. Nothing is stored for each step of a loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from functad.core import abstract, broadcast_wide, fill, only, trace
from functad.seq import _forms, _roles, _scope
from functad.seq._casts import cast_exactly
from functad.seq._collective import Collective, refuse_batched_columns
from functad.seq._columns import Array, Lists, arange, at, is_lists, zero_unless
from functad.seq._hints import is_record
from functad.seq._levels import Order, Shape, by_height, shapes_for, sweep_down, sweep_up
from functad.seq._links import Link
from functad.seq._map import Function
from functad.seq._match import match
from functad.seq._purity import refuse_writes
from functad.seq._ragged import InnerList, is_ragged
from functad.seq._repeated import for_elements
from functad.seq._slots import Body, run_if
from functad.seq._trees import Entry, Tree, Walk, bottom_up
from functad.seq._values import Opaque, Tagged, lift
from functad.tree import PyTree, Treedef, describe, flatten, is_inexact, is_traced, show

_WHAT = "The function of seq.fold"

Results = list[jax.Array]
"""The leaves of a result, each with a first axis over some nodes."""


def fold(fn: Callable[[Any], PyTree], root: PyTree, *, like: PyTree) -> PyTree:
    """Return `fn(root)`, where `fn` sees each node with its children replaced by their results.

    A child is a field that is annotated with the node's own class, or with a union that holds it:
    alone, optional or in a list. Packed trees run level by level across the batch, and the program
    is the same for any depth.

    Args:
        fn: Gives one node's result. For a union, it begins with `fd.match`.
        root: A dataclass or a named tuple, plain or from a packed list.
        like: An example result: an array, or a struct of them. Only its shapes and dtypes are read.
            A scalar that `fn` returns is broadcast to that shape.

    >>> import dataclasses
    >>> @dataclasses.dataclass
    ... class Node:
    ...     value: float
    ...     children: list["Node"]
    >>> total = lambda root: fd.seq.fold(lambda n: n.value + fd.seq.sum(n.children), root, like=0.0)
    >>> fd.unpack(fd.seq.map(total, fd.pack([Node(1.0, [Node(2.0, [])]), Node(4.0, [])])))
    [3.0, 4.0]
    """
    if isinstance(root, Tagged):  # Such as a batch whose trees are all leaves, of several classes.
        return match(root, {...: functools.partial(fold, fn, like=like)})
    example = _Like.of(like)
    if isinstance(root, Tree):
        return example.treedef.unflatten(_fold_packed(fn, root, example))
    if isinstance(root, Link):
        root._refuse()
    if isinstance(root, Opaque) or not is_record(type(root)):
        raise TypeError(
            f"seq.fold takes the root of one tree, which is a dataclass or a named tuple, but got "
            f"{describe(root)}. For a list of trees use seq.map, and for an optional one fd.match."
        )
    walk = Walk([], [])
    walk.add(root, lambda: "root")
    classes = set(map(type, walk.nodes))
    for i, node in enumerate(walk.nodes):
        _refuse_hidden_children(node, classes, lambda i=i: "root" + walk.path(i))

    def visit(node: PyTree, i: int) -> PyTree:
        return example.treedef.unflatten(example.fit(fn(node), lambda: "root" + walk.path(i)))

    return bottom_up(walk.nodes, visit)


def _refuse_hidden_children(node: PyTree, classes: set[type], name: Callable[[], str]) -> None:
    """Without this check, `fn` would be handed a whole subtree where it expects a result."""
    leaves, treedef = flatten(node, lambda x: x is not node and type(x) is type(node))
    for i, x in enumerate(leaves):
        if type(x) in classes:
            raise TypeError(
                f"{show(name(), treedef.paths[i])} is a {type(x).__name__}, but no annotation says "
                "that it is a child. Annotate its field with the node's class or a union of "
                'classes, as in list["Node"], by names that are defined at the top of the module.'
            )


class _Like(NamedTuple):
    """The types that every node's result must have."""

    types: list[jax.ShapeDtypeStruct]
    treedef: Treedef

    @staticmethod
    def of(like: PyTree) -> "_Like":
        leaves, treedef = flatten(lift(like, "like"), is_ragged)
        if any(map(is_ragged, leaves)):
            raise TypeError("seq.fold's `like` holds a Ragged. Give each result a fixed shape.")
        return _Like([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves], treedef)

    def fit(self, result: PyTree, node: Callable[[], str]) -> list[jax.Array]:
        """The leaves of a result, in these types."""

        def refuse(found: object, path: jax.tree_util.KeyPath, wanted: object) -> TypeError:
            return TypeError(
                f"For {node()}, seq.fold's function gives {describe(found)} as "
                f"{show('result', path)}, but {show('like', path)} is {describe(wanted)}. "
                "Give `like` the structure, shapes and dtypes of a result."
            )

        result = lift(result, "The result of seq.fold's function")
        leaves, treedef = flatten(result, is_ragged)
        if treedef != self.treedef:  # Dicts may still differ only in their order.
            if set(treedef.paths) != set(self.treedef.paths):
                raise refuse(result, (), self.treedef.unflatten(self.types))
            leaves = self.treedef.flatten_up_to(result, "The result of seq.fold's function")
        fitted = []
        for x, wanted, path in zip(leaves, self.types, self.treedef.paths, strict=True):
            if not (is_traced(x) and x.shape in ((), wanted.shape) and _holds(wanted, x)):
                raise refuse(x, path, wanted)
            if x.dtype != wanted.dtype:
                x = cast_exactly(x, wanted.dtype, show("seq.fold's result", path))
            if jax.typeof(x).weak_type:
                x = jax.lax.convert_element_type(x, wanted.dtype)
            fitted.append(broadcast_wide(x, wanted.shape))
        return fitted


def _holds(wanted: jax.ShapeDtypeStruct, x: jax.Array) -> bool:
    return x.dtype == wanted.dtype or jnp.result_type(x, wanted.dtype) == wanted.dtype


def _is_link_or_tree(x: object) -> bool:
    return isinstance(x, Link | Tree)  # A tree in another field has links of its own.


def _with_results(nodes: PyTree, like: _Like, children: Sequence[Results]) -> PyTree:
    """A column of nodes with results in place of each of its columns of links."""
    leaves, treedef = flatten(nodes, _is_link_or_tree)
    given = iter(children)
    return treedef.unflatten(
        [like.treedef.unflatten(next(given)) if isinstance(x, Link) else x for x in leaves]
    )


def _children(values: PyTree, slots: Array, valid: Array, nowhere: int) -> Iterator[jax.Array]:
    """For each column of links in the nodes at `slots`, the slots of the children."""
    for x in flatten(values, lambda x: isinstance(x, Link | Tree | Tagged | Lists))[0]:
        if isinstance(x, Link):
            yield jnp.where(valid, slots + x.ahead, nowhere)
        elif isinstance(x, Tagged):
            for i, case in enumerate(x.cases):
                yield from _children(case, slots, valid & (x.tag == i), nowhere)
        elif is_lists(x):
            inside = x.valid & at(valid, x.owner)
            yield from _children(x.values, at(slots, x.owner), inside, nowhere)


def _read(column: Sequence[jax.Array], slots: jax.Array) -> Results:
    return [zero_unless(slots < len(x), at(x, slots)) for x in column]


class _Inputs(NamedTuple):
    """All the arrays on which the results depend."""

    entries: list[jax.Array]
    """The leaves of the `Lists` of all nodes."""
    closure: list[jax.Array]
    live: jax.Array
    real: jax.Array
    """For each node, false if its tree is a copy in a padding slot of a map further out."""
    order: Order


class _Variant(NamedTuple):
    """The user's function, traced for a chunk of one shape, or for all nodes if that is None."""

    shape: Shape | None
    run: Callable[..., Results]
    closure: list[int]
    """Where its closure is in that of all variants."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Fold:
    """A fold over a column of trees. It holds no arrays, since a jaxpr keeps it."""

    like: _Like
    entries: Treedef
    whole: _Variant
    chunks: list[_Variant]
    by_tree: Sequence[bool] = ()
    """Which parts of the closure have an entry for each tree."""
    depth: int = 0

    def results(
        self,
        leaves: Sequence[jax.Array],
        closure: Sequence[jax.Array],
        by_tree: Sequence[bool],
        live: Array,
        real: ArrayLike,
    ) -> Results:
        """The result of each node that is live."""
        entries = self.entries.unflatten(leaves)
        real = jnp.broadcast_to(real, live.shape)
        inputs = _Inputs([*leaves], [*closure], jnp.asarray(live), real, by_height(entries, live))
        fold = dataclasses.replace(self, by_tree=by_tree, depth=_scope.depth())
        solve = jax.custom_jvp(fold._solve)
        solve.defjvp(functools.partial(fold._jvp, solve), symbolic_zeros=True)
        return solve(inputs)

    def _nodes(
        self, variant: _Variant, inputs: _Inputs, slots: Array, valid: jax.Array
    ) -> tuple[list[jax.Array], Callable[[list[Results]], Results]]:
        """Where the children of some nodes are, and the nodes' results as a function of theirs."""
        entries = self.entries.unflatten(inputs.entries)
        nodes, owner, real = entries.values.node, entries.owner, inputs.real
        if variant.shape:
            nodes = variant.shape.chunk(nodes, slots, valid)
            owner = at(owner, slots)
            real = at(real, slots)
        by_tree = [self.by_tree[i] for i in variant.closure]
        closure = [inputs.closure[i] for i in variant.closure]
        closure = for_elements(closure, by_tree, owner)

        def results(children: list[Results]) -> Results:
            leaves = flatten(_with_results(nodes, self.like, children))[0]
            with _scope.at_depth(self.depth):  # JAX may call our rule after the map has ended.
                return variant.run(closure, by_tree, leaves, valid, real)

        return list(_children(nodes, slots, valid, entries.capacity)), results

    @property
    def _shapes(self) -> list[Shape]:
        return [variant.shape for variant in self.chunks if variant.shape]

    def _solve(self, inputs: _Inputs) -> Results:
        count = len(inputs.live)

        def visit(n: int, slots: jax.Array, valid: jax.Array, column: Results) -> Results:
            children, results = self._nodes(self.chunks[n], inputs, slots, valid)
            found = results([_read(column, child) for child in children])
            slots = jnp.where(valid, slots, count)
            return [x.at[slots].set(y, mode="drop") for x, y in zip(column, found, strict=True)]

        blank = [jnp.zeros((count, *x.shape), x.dtype) for x in self.like.types]
        return sweep_up(inputs.order, self._shapes, visit, blank, lowest=0)

    def _jvp(
        self, solve: Callable[[_Inputs], Results], primals: tuple[_Inputs], tangents: tuple[_Inputs]
    ) -> tuple[Results, Results]:
        (inputs,) = primals
        column = solve(inputs)
        floats = [is_inexact(x) for x in column]
        zeros = [np.zeros(x.shape, jax.dtypes.float0) for x in column]
        if not any(floats):
            return column, zeros  # type: ignore

        def all_nodes(inputs: _Inputs, column: Results) -> Results:
            slots = arange(len(inputs.live))
            children, results = self._nodes(self.whole, inputs, slots, inputs.live)
            found = only(results([_read(column, child) for child in children]), floats)
            return jax.tree.map(lambda x: zero_unless(inputs.live, x), found)

        leaves, treedef = jax.tree.flatten(inputs)
        slopes = jax.tree.leaves(tangents)
        moving = [is_inexact(x) and not isinstance(x, SymbolicZero) for x in slopes]
        _, direct = jax.jvp(
            lambda moved: all_nodes(treedef.unflatten(fill(moved, leaves)), column),
            (only(leaves, moving),),
            (only(slopes, moving),),
        )
        _, from_children = jax.linearize(
            lambda moved: all_nodes(inputs, fill(moved, column)), only(column, floats)
        )
        solved = jax.lax.custom_linear_solve(
            lambda slopes: jax.tree.map(jnp.subtract, slopes, from_children(slopes)),
            direct,
            solve=lambda _, slopes: self._push_up(inputs, column, slopes),
            transpose_solve=lambda _, cotangents: self._pull_down(inputs, column, cotangents),
        )
        return column, fill(solved, zeros)

    def _float_part(
        self, n: int, inputs: _Inputs, column: Results, slots: jax.Array, valid: jax.Array
    ) -> tuple[list[jax.Array], Callable[[list[Results]], Results], list[Results]]:
        """As `_nodes`, with holes for all but floats, and with the children's results."""
        floats = [is_inexact(x) for x in column]
        children, results = self._nodes(self.chunks[n], inputs, slots, valid)
        known = [_read(column, child) for child in children]

        def float_results(moved: list[Results]) -> Results:
            return only(results(list(map(fill, moved, known))), floats)

        return children, float_results, [only(x, floats) for x in known]

    def _push_up(self, inputs: _Inputs, column: Results, slopes: Results) -> Results:
        """Add to each node's tangent the part that comes from its children."""

        def visit(n: int, slots: jax.Array, valid: jax.Array, slopes: Results) -> Results:
            children, results, known = self._float_part(n, inputs, column, slots, valid)
            given = [jax.tree.map(lambda x, c=c: _read([x], c)[0], slopes) for c in children]
            _, found = jax.jvp(results, (known,), (given,))
            return _add(slopes, jnp.where(valid, slots, len(inputs.live)), found)

        return sweep_up(inputs.order, self._shapes, visit, slopes, lowest=1)

    def _pull_down(self, inputs: _Inputs, column: Results, cotangents: Results) -> Results:
        """Add to each node's cotangent the part that comes from its parent."""

        def visit(n: int, slots: jax.Array, valid: jax.Array, cotangents: Results) -> Results:
            children, results, known = self._float_part(n, inputs, column, slots, valid)
            own = jax.tree.map(lambda x: zero_unless(valid, at(x, slots)), cotangents)
            for child, found in zip(children, jax.vjp(results, known)[1](own)[0], strict=True):
                cotangents = _add(cotangents, child, found)
            return cotangents

        return sweep_down(inputs.order, self._shapes, visit, cotangents)


def _add(column: Results, slots: jax.Array, terms: Results) -> Results:
    return jax.tree.map(lambda x, term: x.at[slots].add(term, mode="drop"), column, terms)


class _Traced(NamedTuple):
    fold: _Fold
    closure: list[jax.Array]
    body: Body


def _trace(fn: Callable[[Any], PyTree], entries: Lists, like: _Like) -> _Traced:
    """Trace the function for all nodes at once, and for each shape of chunk."""
    leaves, treedef = flatten(entries)
    closure: list[jax.Array] = []

    def place_of(x: jax.Array) -> int:
        if not any(x is known for known in closure):
            closure.append(x)
        return next(i for i, known in enumerate(closure) if x is known)

    def one_node(node: PyTree) -> Results:
        return like.fit(fn(node), lambda: "a node of the packed tree")

    def function_for(shape: Shape | None) -> Function:
        def argument(leaves: list[jax.Array], slots: jax.Array) -> Lists:
            nodes = treedef.unflatten(leaves).values.node
            nodes = shape.chunk(nodes, slots, slots >= 0) if shape else nodes
            links = [x.ahead for x in flatten(nodes, _is_link_or_tree)[0] if isinstance(x, Link)]
            blank = [[jnp.zeros((len(a), *x.shape), x.dtype) for x in like.types] for a in links]  # type: ignore
            return Lists(slots, slots, (_with_results(nodes, like, blank),), len(slots))

        slots = jax.ShapeDtypeStruct((shape.width if shape else entries.capacity,), np.int32)
        types = trace(argument, [abstract(x) for x in leaves], slots)
        lists = types.out.unflatten(map(abstract, types.jaxpr.out_avals))
        # The second trace, which looks for hidden state, is needed only once.
        return Function(one_node, lists, None if shape else _WHAT)

    shapes = [None, *shapes_for(entries.values.node, entries.capacity)]
    functions = [function_for(shape) for shape in shapes]
    refuse_writes(_WHAT, functions[0].traced)
    whole, *chunks = [
        _Variant(shape, function.run, [place_of(x) for x in function.traced.closure])
        for shape, function in zip(shapes, functions, strict=True)
    ]
    return _Traced(_Fold(like, treedef, whole, chunks), closure, functions[0].body)


def _fold_packed(fn: Callable[[Any], PyTree], tree: Tree, like: _Like) -> list[jax.Array]:
    form = _forms.form_of(tree._entries, "seq.fold")
    if not isinstance(_forms.lists_of(form).values, Entry):
        raise TypeError("seq.fold takes one tree, but this is a column of them. Use seq.map.")
    if isinstance(form, InnerList) and form.own:
        with _scope.at_depth(form.depth):
            return _fold_flat(_trace(fn, form.lists, like), form)
    entries = _forms.alone(form)
    return _fold_single(_trace(fn, entries, like), entries)


def _fold_single(traced: _Traced, entries: Lists) -> list[jax.Array]:
    """A fold over one tree, all of whose nodes share the closure."""
    fold = traced.fold
    leaves = flatten(entries)[0]
    count = len(leaves)

    def root(real: ArrayLike, *inputs: jax.Array) -> list[jax.Array]:
        live = fold.entries.unflatten(inputs[:count]).valid
        shared = [False] * (len(inputs) - count)
        return [x[0] for x in fold.results(inputs[:count], inputs[count:], shared, live, real)]

    body = dataclasses.replace(
        traced.body,
        fun=root,
        roles=[None] * count + _roles.roles_of(traced.closure),
        out=fold.like.types,
        takes_repeated=False,
    )
    return run_if(body, None, [*leaves, *traced.closure])


def _fold_flat(traced: _Traced, trees: InnerList) -> list[jax.Array]:
    """A fold over the trees of all items in one go, as `_map_flat` is a map over their lists."""
    fold = traced.fold
    leaves = flatten(trees.lists)[0]
    count = len(leaves)

    def run(size: int, operands: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        item, real, *rest = operands
        if any(batched[2 : 2 + count]):
            refuse_batched_columns()
        entries = fold.entries.unflatten(rest[:count])
        live = at(item, entries.owner) == entries.owner
        real = at(real, entries.owner) if batched[1] else real
        column = fold.results(rest[:count], rest[count:], batched[2 + count :], live, real)
        return [at(x, at(entries.offsets, item)) for x in column]

    roles = _roles.roles_of(traced.closure)
    op = Collective(
        run,
        trees.depth,
        column_in=[False] * 2
        + [True] * count
        + [r == _roles.column_of(trees.depth) for r in roles],
        column_out=[False] * len(fold.like.types),
        out=fold.like.types,
        jaxpr=traced.body.jaxpr,
        needs_real=traced.body.needs_real,
        takes_repeated=True,
    )
    return op(trees.item, True, *leaves, *traced.closure)
