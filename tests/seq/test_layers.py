"""Dense layers, lookups and sums that are large enough to take their fast forms in a map."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet

import functad as fd
from functad import seq
from functad.core import equations
from tests.kernels.reference import assert_close, normal
from tests.sampling import how_many

WIDTH, NODES, EDGES = 32, [70, 0, 1, 50], [500, 0, 3, 200]
STARTS = np.repeat(np.cumsum(NODES) - NODES, EDGES)
H = normal(sum(NODES), WIDTH)
# No edge touches the first node of a graph that has others.
ENDS = np.concatenate(
    [np.random.default_rng(n).integers(n > 1, max(n, 1), (e, 2)) for n, e in zip(NODES, EDGES)]  # noqa: B905
).astype(np.int32)
GRAPHS = fd.pack(
    [
        {"nodes": nodes.tolist(), "edges": list(edges)}
        for nodes, edges in zip(
            np.split(np.arange(len(H)), np.cumsum(NODES)[:-1]),
            np.split(ENDS, np.cumsum(EDGES)[:-1]),
            strict=True,
        )
    ]
)

PARTS = {
    "source": lambda take, edge, own: take(edge[0]),
    "target": lambda take, edge, own: take(edge[1]),
    "narrow": lambda take, edge, own: jnp.sin(edge * 1.0),
    "wide": lambda take, edge, own: jnp.cos(edge[0] * jnp.arange(20.0)),
    "computed": lambda take, edge, own: jnp.tanh(take(edge[1])),
    "shared": lambda take, edge, own: own,
}
PRODUCTS = {
    "x @ w": lambda x, w: x @ w,
    "w @ x": lambda x, w: jax.jit(jnp.dot)(w.T, x),
    "matrix @ w": lambda x, w: (jnp.stack([x, x * x]) @ w).prod(0),
    "w @ matrix": lambda x, w: (w.T @ jnp.stack([x, x * x], 1)).prod(1),
}


def message(parts, product, w, take, edge):
    x = jnp.hstack([PARTS[part](take, edge, w[0, :3]) for part in parts])
    return jnp.tanh(PRODUCTS[product](x, w[: len(x)]))


def packed(w, h, parts=("source", "narrow"), product="x @ w"):
    def one_graph(graph):
        nodes, edges = seq.map(lambda i: seq.take(h, i), graph["nodes"]), graph["edges"]
        take = functools.partial(seq.take, nodes)
        sent = seq.map(functools.partial(message, parts, product, w, take), edges)
        inbox = seq.segment(sent, seq.map(lambda edge: edge[1], edges), like=nodes)
        return seq.sum(seq.map(lambda x: jnp.sin(x / 9).sum(), inbox))

    return seq.sum(seq.map(one_graph, GRAPHS))


def plain(w, h, parts=("source", "narrow"), product="x @ w"):
    def send(start, edge):
        return message(parts, product, w, lambda i: jnp.asarray(h)[start + i], edge)

    inbox = jax.ops.segment_sum(jax.vmap(send)(STARTS, ENDS), STARTS + ENDS[:, 1], len(h))
    return jnp.sin(inbox / 9).sum()


W = normal(160, 24) / 9


def gradients(f, **options):
    return jax.jit(jax.value_and_grad(functools.partial(f, **options), (0, 1)))


@pytest.mark.parametrize("seed", range(how_many(6, 40)))
def test_random_messages_agree_with_plain_jax(seed):
    rng = np.random.default_rng(seed)
    parts = rng.permutation(["source", *rng.choice([*PARTS], rng.integers(0, 4))])
    options = {"parts": parts, "product": [*PRODUCTS][max(seed % 6 - 2, 0)]}
    assert_close(*(gradients(f, **options)(W, H) for f in (packed, plain)), 1e-4)


def norm_of_gradient(f):
    return lambda w, h: sum(jnp.sum(x * x) for x in jax.grad(f, (0, 1))(w, h))


TRANSFORMS = {
    "jvp": lambda f: lambda w, h: jax.jvp(f, (w, h), (jnp.cos(w), jnp.sin(h))),
    "grad of grad": lambda f: jax.grad(norm_of_gradient(f), (0, 1)),
    "jvp of grad": lambda f: TRANSFORMS["jvp"](jax.grad(f, (0, 1))),
    "vmap of grad": lambda f: lambda w, h: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -w]), h),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    "export": lambda f: jax.export.export(jax.jit(jax.grad(f)))(W, H).call,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_other_transforms(name):
    assert_close(*(jax.jit(TRANSFORMS[name](f))(W, H) for f in (packed, plain)), 2e-4)


def test_a_row_that_nothing_reads_may_hold_nan():
    h = H.copy()
    h[0] = np.nan
    assert_close(gradients(packed)(W, h), gradients(plain)(W, H), 1e-4)


def looked_up(table, ids):
    return seq.map(lambda i: seq.take(table, i) @ W[:WIDTH], ids)


def test_a_row_outside_the_table_is_nan():
    ids = np.tile(np.int32([0, -1, len(H), -len(H) - 1]), 200)
    got = np.asarray(jax.jit(looked_up)(H, ids))
    assert_close(got[:2], H[[0, -1]] @ W[:WIDTH])
    assert np.isnan(got).all(1).tolist() == [False, False, True, True] * 200
    total = lambda w: seq.map(lambda i: seq.take(H, i) @ w, ids).sum()
    assert np.isnan(jax.grad(total)(W[:WIDTH])).all()


def test_taylor_mode_and_strict_ranks():
    ids = np.arange(900, dtype=np.int32) % 50

    def series(map_):
        def f(w, h):
            send = lambda i: jnp.tanh(jnp.hstack([seq.take(h, i), i / 9]) @ w)
            return map_(send, ids)

        w = W[: WIDTH + 1]
        with jax.numpy_rank_promotion("raise"):
            return jax.jit(lambda w, h: jet(f, (w, h), ((w, w, w), (h, h, h))))(w / 9, H)

    assert_close(series(seq.map), series(lambda f, xs: jax.vmap(f)(xs)), 1e-4)


def test_a_row_sparse_gradient_has_only_the_rows_that_were_read():
    ids = np.tile(np.int32([3, 7, 11]), 300)
    loss = lambda table: jnp.sum(jnp.tanh(looked_up(table, ids)))
    rows = fd.jit(fd.grad(loss, sparse=True))(H)
    assert set(np.asarray(rows.indices).tolist()) - {len(H)} == {3, 7, 11}
    assert_close(rows.todense(), jax.grad(lambda t: jnp.tanh(t[ids] @ W[:WIDTH]).sum())(H), 1e-4)


def test_a_linear_map_can_be_transposed():
    ids, y = np.arange(900, dtype=np.int32) % 50, normal(900, 24)
    [got] = jax.linear_transpose(lambda table: looked_up(table, ids), H)(y)
    assert_close(got, jax.ops.segment_sum(y @ W[:WIDTH].T, ids, len(H)), 1e-4)


def test_the_large_product_has_a_row_for_each_node_and_not_for_each_edge():
    text = jax.jit(packed).trace(W, H).lower(lowering_platforms=("tpu",)).as_text()
    # The capacities are 128 nodes, and one more row, and 768 edges.
    assert re.findall(r"dot_general.*: \(tensor<(\d+x\d+)", text) == [f"129x{WIDTH}", "768x2"]


@pytest.mark.cpu
def test_on_a_cpu_the_products_and_sums_are_machine_code():
    traced = gradients(packed, parts=("source", "wide")).trace(W, H)
    names = {eqn.primitive.name for eqn in equations(traced.jaxpr)}
    assert {"functad_matmul", "functad_sum_outer_products", "functad_segment_sum"} <= names
    assert "@functad_" in traced.lower().as_text()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
def test_an_index_may_be_too_narrow_for_the_length_of_its_table(dtype):
    table, ids = normal(300, WIDTH), (np.arange(900) % 127).astype(dtype)
    got = jax.jit(lambda t: seq.map(lambda i: jnp.take(t, i, 0) @ W[:WIDTH], ids))(table)
    assert_close(got, table[ids] @ W[:WIDTH])
