"""Recursive structs: packing them, and `seq.fold` against Python's recursion."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from functad.core import equations
from tests.seq.reference import assert_close


@dataclasses.dataclass
class Node:
    value: float
    children: list["Node"]

    def size(self):
        return seq.fold(lambda n: 1 + seq.sum(n.children, initial=0).astype(int), self, like=0)


@dataclasses.dataclass(frozen=True, slots=True)
class Add:
    left: "Expr"
    right: "Expr"


class Log(typing.NamedTuple):
    of: "Expr"
    base: "Expr | None" = None


@dataclasses.dataclass
class Leaf:
    x: float


Expr = Add | Log | Leaf


@dataclasses.dataclass
class Item:
    scale: float
    words: list[float]
    tree: Node | None
    more: list[Node]


def random_tree(rng, size, fan=None):
    """Each node hangs below one of the `fan` nodes before it, or below any."""
    nodes = [Node(float(np.float32(rng.normal())), []) for _ in range(size)]
    for i in range(1, size):
        nodes[rng.integers(max(i - fan, 0) if fan else 0, i)].children.append(nodes[i])
    return nodes[0]


RNG = np.random.default_rng(0)
TREES = [random_tree(RNG, size) for size in (5, 1, 7)]
EXPRS = [Add(Leaf(2.0), Log(Leaf(3.0))), Leaf(-1.0), Log(Add(Leaf(-1.0), Leaf(4.0)), Leaf(2.0))]
W = jnp.asarray(RNG.normal(size=(3, 3)) / 2, jnp.float32)


def embed(w, root):
    cell = lambda n: jnp.tanh(n.value + w @ seq.sum(n.children, initial=jnp.zeros(3)))
    return seq.fold(cell, root, like=jnp.zeros(3))


def recursive(w, n):
    return jnp.tanh(n.value + w @ sum((recursive(w, c) for c in n.children), jnp.zeros(3)))


def loss(w, trees):
    return seq.sum(seq.map(lambda root: jnp.sum(embed(w, root) ** 2), trees))


def recursive_loss(w, trees):
    return sum(jnp.sum(recursive(w, root) ** 2) for root in trees)


def test_trees_come_back_from_pack_and_batches():
    items = [Item(1.0, [], TREES[0], []), Item(2.0, [1.0], None, TREES[1:])]
    for plain in (TREES, EXPRS, items):
        assert fd.unpack(fd.pack(plain)) == plain
        assert [x for batch in fd.batches(plain, 2) for x in batch] == plain
    assert fd.pack(TREES)[2] == TREES[2]


def test_a_batch_that_lacks_a_class_has_the_same_columns():
    structure = lambda items: jax.tree.structure(fd.pack(items))
    assert structure(EXPRS[:1]) == structure([Add(Leaf(1.0), Leaf(2.0))])
    leaves = fd.pack([Leaf(1.0)], like=fd.pack(EXPRS))
    assert jax.tree.structure(leaves) == structure(EXPRS) and leaves == [Leaf(1.0)]


def test_values_and_gradients_plain_and_packed():
    expected = jax.value_and_grad(lambda w, t: recursive_loss(w, fd.tree.unwrap(t)), (0, 1))
    value, (dw, dtrees) = expected(W, fd.tree.wrap(TREES))
    both = fd.value_and_grad(loss, (0, 1))
    found, (packed_dw, packed_dtrees) = fd.jit(both)(W, fd.pack(TREES))
    assert_close((found, packed_dw), (value, dw))
    assert_close(fd.tree.leaves(fd.unpack(packed_dtrees)), dtrees)
    assert_close(fd.tree.leaves(both(W, TREES)), (value, dw, dtrees))


def test_forward_mode_second_order_and_vmap():
    def derivatives(f, w):
        slope = lambda w: jax.jvp(f, (w,), (w.T,))[1]
        twice = jax.grad(lambda w: jnp.sum(jax.grad(f)(w) ** 2))(w)
        return jax.value_and_grad(slope)(w), twice, jax.vmap(f)(jnp.stack([w, -w]))

    found = fd.jit(lambda w, trees: derivatives(lambda w: loss(w, trees), w))(W, fd.pack(TREES))
    assert_close(found, derivatives(lambda w: recursive_loss(w, TREES), W))


def test_gradients_for_each_tree():
    one = lambda root: fd.grad(lambda w, root: jnp.sum(embed(w, root) ** 2), (0, 1))(W, root)
    found = fd.unpack(fd.jit(lambda trees: seq.map(one, trees))(fd.pack(TREES)))
    assert_close(fd.tree.leaves(found), fd.tree.leaves([one(root) for root in TREES]))


def test_unions_keep_untaken_cases_out_of_the_gradient():
    def evaluate(a, root):
        def log(n):
            base = fd.match(n.base, {None: lambda _: 1.0, ...: lambda b: jnp.log(b["value"])})
            return {"value": jnp.log(n.of["value"]) / base, "logs": n.of["logs"] + 1}

        cases = {
            Leaf: lambda n: {"value": a * n.x, "logs": 0},
            Add: lambda n: fd.tree.map(jnp.add, n.left, n.right),
            Log: log,
        }
        result = seq.fold(lambda n: fd.match(n, cases), root, like={"logs": 0, "value": 0.0})
        own = fd.match(root, {Leaf: lambda n: n.x, ...: lambda _: 0.0})
        return result["value"] * (1 + result["logs"]) + own

    by_hand = lambda a: 2 * (2 * a + jnp.log(3 * a)) - a - 1 + 2 * jnp.log(3 * a) / jnp.log(2 * a)
    total = fd.value_and_grad(lambda a, xs: seq.sum(seq.map(lambda x: evaluate(a, x), xs)))
    assert_close(fd.jit(total)(1.5, fd.pack(EXPRS)), jax.value_and_grad(by_hand)(1.5))
    assert_close(total(1.5, EXPRS), jax.value_and_grad(by_hand)(1.5))


def test_optional_trees_lists_of_trees_and_closures():
    items = [Item(0.5, [1.0, 2.0], TREES[0], []), Item(-1.0, [3.0], None, TREES[1:])]

    def model(a, item):
        def read(root, shift=0.0):
            own = lambda n: jnp.sin(a * n.value * item.scale + seq.take(item.words, -1) + shift)
            return seq.fold(lambda n: own(n) + seq.mean(n.children), root, like=0.0) * root.value

        def for_each_word(root):  # The tree belongs to a map further out.
            return seq.sum(seq.map(lambda word: read(root, word), item.words)) + root.size()

        first = fd.match(item.tree, {None: lambda _: 0.0, Node: for_each_word})
        return first + seq.sum(seq.map(read, item.more))

    total = fd.value_and_grad(lambda a, items: seq.sum(seq.map(lambda x: model(a, x), items)))
    assert_close(fd.jit(total)(0.7, fd.pack(items)), total(0.7, items))


def test_deep_wide_and_bushy_trees_in_one_batch():
    rng = np.random.default_rng(1)
    star = Node(0.5, [Node(0.25, []) for _ in range(700)])
    trees = [random_tree(rng, 3000, fan=1), star, *(random_tree(rng, 100) for _ in range(10))]

    def total(a, root):  # Each value counts a ** depth times.
        return seq.fold(lambda n: n.value + a * seq.sum(n.children), root, like=0.0)

    def by_depth(root):
        level = [root]
        while level:
            yield sum(n.value for n in level)
            level = [child for n in level for child in n.children]

    one = lambda root: jnp.stack(jax.value_and_grad(total)(1.0, root))
    packed = fd.pack(trees)
    found = fd.unpack(fd.jit(lambda trees: seq.map(one, trees))(packed))
    sums = [np.array(list(by_depth(root))) for root in trees]
    expected = [[x.sum(), x @ np.arange(len(x))] for x in sums]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    assert list(by_depth(packed[0])) == list(by_depth(trees[0]))


@pytest.mark.cpu  # An accelerator takes wider chunks.
def test_depth_changes_neither_the_program_nor_the_work():
    calls = []

    def size(root):
        def cell(n):
            jax.debug.callback(lambda _: calls.append(None), n.value)
            return 1.0 + seq.sum(n.children)

        return seq.fold(cell, root, like=0.0)

    def batch(depth):
        rng = np.random.default_rng(0)
        pairs = [random_tree(rng, 2) for _ in range(1000)]
        return fd.pack([random_tree(rng, depth, fan=1), *pairs])

    programs = [jax.make_jaxpr(jax.grad(loss))(W, batch(depth)) for depth in (4, 40)]
    assert len({len(list(equations(program.jaxpr))) for program in programs}) == 1
    assert fd.jit(lambda trees: seq.sum(seq.map(size, trees)))(batch(40)) == 2040
    jax.effects_barrier()
    assert 2040 <= len(calls) < 2 * 2040  # Padding each level to the widest would take 40,000.


def test_a_backward_rule_runs_once_a_node():
    @jax.custom_vjp
    def tally(a, x):
        return x

    tally.defvjp(lambda a, x: (x, None), lambda _, g: (1.0, 2 * g))

    def total(a, trees):
        cell = lambda n: tally(a, a * n.value + seq.sum(n.children))
        return seq.sum(seq.map(lambda root: seq.fold(cell, root, like=0.0), trees))

    assert_close(fd.jit(fd.grad(total))(1.0, fd.pack(TREES)), fd.grad(total)(1.0, TREES))


def _cycle():
    root = Node(1.0, [Node(2.0, [])])
    root.children[0].children.append(root)
    return root


def _doubling():
    node = Leaf(1.0)
    for _ in range(40):
        node = Add(node, node)
    return node


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (_cycle, r"items\[1\]\.children\[0\]\.children\[0\] refers back to items\[1\]"),
        (
            lambda: Node(1.0, [Node(2.0, [Node("a", [])])]),
            r"\[1\]\.children\[0\]\.children\[0\]\.value",
        ),
        (_doubling, r"more than 10,000,000 nodes in items\[1\]"),
    ],
)
def test_bad_trees_name_the_path(root, message):
    with pytest.raises(ValueError, match=message):
        fd.pack([Node(0.0, []), root()])


@dataclasses.dataclass
class Bare:
    children: list


@pytest.mark.parametrize("prepare", [list, fd.pack])
@pytest.mark.parametrize(
    ("root", "fn", "like", "message"),
    [
        (
            TREES[0],
            lambda n: {"h": jnp.ones(2)},
            {"h": jnp.ones(3)},
            r"like\['h'\] is float32\[3\]",
        ),
        (TREES[0], lambda n: n.value, 0, r"gives float32\[\] as result, but like is int32"),
        (TREES[0], lambda n: (1.0, 2.0), 0.0, "structure"),
        (Bare([Bare([])]), lambda n: 1.0, 0.0, r"root\.children.* is a Bare, but no annotation"),
        ([1.0], lambda n: 1.0, 0.0, "root of one tree"),
    ],
)
def test_bad_folds(prepare, root, fn, like, message):
    with pytest.raises(TypeError, match=message):
        seq.map(lambda root: seq.fold(fn, root, like=like), prepare([root]))


def test_a_plain_cycle_and_recursion_on_a_packed_tree_are_refused():
    with pytest.raises(ValueError, match=r"root\.children\[0\]\.children\[0\] refers back to root"):
        embed(W, _cycle())
    with pytest.raises(TypeError, match=r"Use seq\.fold"):
        seq.map(lambda root: seq.map(lambda child: child.value, root.children), fd.pack(TREES))


def test_a_table_that_the_nodes_look_up_has_a_gradient_of_rows():
    def total(table, trees):
        look_up = lambda x: table[jnp.int32(jnp.abs(x) * 5)]
        own = lambda n: fd.match(
            n.value > 0, {True: lambda _: look_up(n.value), ...: lambda _: 1.0}
        )
        cell = lambda n: jnp.sin(own(n) + seq.sum(n.children, initial=jnp.zeros(2)))
        return seq.sum(seq.map(lambda root: seq.fold(cell, root, like=jnp.zeros(2)).sum(), trees))

    table = jnp.linspace(0, 1, 60).reshape(30, 2)
    rows = fd.jit(fd.grad(total, sparse=lambda table: table))(table, fd.pack(TREES))
    expected = fd.grad(total)(table, TREES)
    assert isinstance(rows, fd.Rows) and np.any(expected)
    assert_close(rows.todense(), expected)
