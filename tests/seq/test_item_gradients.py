"""Weights that differ by item, as for a gradient inside a map, are not copied for each element."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from functad.core import equations
from tests.seq.reference import assert_close

RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": jnp.float32(RNG.normal(size=(40, 16))),
    "w": jnp.float32(RNG.normal(size=(16, 16)) / 4),
}


@dataclasses.dataclass
class Node:
    word: int
    children: list["Node"]


@jax.jit
def layer(p, word):
    return jnp.sum(jnp.tanh(jax.nn.softplus(p["w"]).T @ p["table"][word] / 9))


def words(p, item):
    return seq.sum(seq.map(lambda word: layer(p, word), seq.flatten(item)))


def sentences(p, item):
    def word(i):
        return fd.match(i % 2 == 0, {True: lambda _: layer(p, i), False: lambda _: 0.0})

    return seq.sum(seq.map(lambda sentence: seq.sum(seq.map(word, sentence)), item))


def by_counts(p, counts):
    """The same sum, from how often an item has each word."""
    return counts @ jax.vmap(layer, (None, 0))(p, jnp.arange(40))


def counts_of(items):
    return np.float32([np.bincount(np.int32(seq.flatten(item)), minlength=40) for item in items])


def documents(scale):
    lengths = [[9, 0, 1], [], [2], [4, 5]]
    return [[RNG.integers(40, size=n * scale).tolist() for n in item] for item in lengths]


def copies(fun, *args):
    """How many times the largest array of the program would hold the table."""
    eqns = equations(jax.make_jaxpr(fun)(*args).jaxpr)
    return max(v.aval.size for eqn in eqns for v in eqn.outvars) / WEIGHTS["table"].size


@pytest.mark.parametrize(("model", "counted"), [(words, 1), (sentences, np.arange(40) % 2 == 0)])
def test_a_gradient_for_each_item(model, counted):
    each = lambda items: seq.map(lambda item: fd.grad(model)(WEIGHTS, item), items)
    items = documents(2)
    expected = jax.jit(jax.vmap(jax.grad(by_counts), (None, 0)))(
        WEIGHTS, counts_of(items) * counted
    )
    assert_close(seq.stack(fd.jit(each)(fd.pack(items))), expected)
    many = [item * 6 for item in documents(20)]  # 2,520 elements, in 8 slots for items.
    assert copies(each, fd.pack(many)) < 2520 / 10


def test_a_gradient_through_each_items_own_step():
    def adapted(model, p, item):
        return model(jax.tree.map(lambda x, g: x - 0.1 * g, p, fd.grad(model)(p, item)), item)

    loss = lambda p, items: seq.sum(seq.map(lambda item: adapted(words, p, item), items))
    by_hand = lambda p, counts: jnp.sum(jax.vmap(lambda c: adapted(by_counts, p, c))(counts))
    items = [[list(range(30))], [], [[3], [5, 3]]]
    found = fd.jit(fd.grad(loss))(WEIGHTS, fd.pack(items))
    assert_close(found, jax.jit(jax.grad(by_hand))(WEIGHTS, counts_of(items)))


def test_the_weights_of_an_item_without_elements_make_no_nan():
    def loss(scales, items):
        def one(scale, xs):
            w = scale * WEIGHTS["table"] ** 2
            return seq.sum(seq.map(lambda x: jnp.sqrt(w)[x, 0], xs))

        return seq.sum(seq.map(one, scales, items))

    found = fd.jit(fd.grad(loss))(jnp.array([1.0, -1.0]), fd.pack([[0] * 30, []]))
    assert_close(found, np.array([15 * abs(WEIGHTS["table"][0, 0]), 0]))


def test_a_gradient_for_each_tree():
    def size(p, root):
        zeros = jnp.zeros(16)
        cell = lambda n: jnp.tanh(p["table"][n.word] + p["w"] @ seq.sum(n.children, initial=zeros))
        return jnp.sum(seq.fold(cell, root, like=zeros))

    each = lambda trees: seq.map(lambda root: fd.grad(size)(WEIGHTS, root), trees)
    bush = lambda n: Node(1, [Node(2, [Node(i % 40, []) for i in range(n)]), Node(3, [])])

    def by_hand(p):
        leaves = jnp.tanh(p["table"][:24]).sum(0)
        below = jnp.tanh(p["table"][2] + p["w"] @ leaves) + jnp.tanh(p["table"][3])
        bush = jnp.tanh(p["table"][1] + p["w"] @ below)
        return jnp.stack([bush.sum(), jnp.tanh(p["table"][7]).sum()])

    found = seq.stack(fd.jit(each)(fd.pack([bush(24), Node(7, [])])))
    assert_close(found, jax.jit(jax.jacrev(by_hand))(WEIGHTS))
    assert copies(each, fd.pack([bush(2000), Node(7, [])])) < 2000 / 10
