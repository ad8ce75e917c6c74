"""`Rows` that JAX has moved, stacked, joined or mapped are right or an error, wherever they go."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import functad as fd
from tests.sparse.checks import N, table

E = table(2)
IDS = np.array([[7, 1, 7], [1, 2, 3], [3, 7, N + 4], [0, 1, 1]], "i4")
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, eps=0.5))
tree_map = jax.tree.map


def loss(e, ids):
    return jnp.sum(jnp.sin(e[ids]))


def rows_of(ids):
    return fd.grad(loss, sparse=True)(jnp.asarray(E), ids)


@functools.cache
def each():
    """The gradient of each batch, as `Rows` and from plain JAX."""
    sparse, dense = jax.jit(rows_of), jax.jit(jax.grad(loss))
    return [sparse(i) for i in IDS], np.stack([dense(E, i) for i in IDS])


def stacked():
    return tree_map(lambda *xs: jnp.stack(xs), *each()[0])


def per_device(fun, out=P("x"), **options):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.jit(jax.shard_map(fun, mesh=mesh, in_specs=P("x"), out_specs=out, **options))


def local_rows(ids):
    return fd.grad(loss, sparse=True)(lax.pcast(jnp.asarray(E), "x", to="varying"), ids)


def gathered(**options):
    def gather(ids):
        return lax.all_gather(rows_of(ids), "x", **options)

    return per_device(gather, P(), check_vma=False)(IDS.ravel())


@jax.jit
def consumed(rows):
    """The dense array that each consumer sees in `rows`, and one step of Adam."""
    zeros, tx = jnp.zeros_like(E), fd.optimizer(ADAM)
    sgd = fd.optimizer(optax.sgd(-1.0))
    seen = [
        rows.todense(),
        (rows + 3 * rows - rows / 0.5).todense() / 2,
        fd.apply_updates(zeros, rows),
        fd.apply_updates(zeros, sgd.update(rows, sgd.init(E))[0]),
    ]
    narrow = fd.apply_updates(zeros.astype("bfloat16"), rows)
    return seen, narrow, fd.apply_updates(E, tx.update(rows, tx.init(E), E)[0])


def assert_stands_for(rows, dense):
    np.testing.assert_allclose(rows.to_scipy().toarray(), dense, atol=1e-5)
    seen, narrow, stepped = consumed(jax.device_get(rows))
    np.testing.assert_allclose(np.stack(seen), np.stack([dense] * len(seen)), atol=1e-5)
    np.testing.assert_allclose(narrow.astype("f4"), dense, rtol=2**-8)
    np.testing.assert_allclose(stepped, E + ADAM.update(dense, ADAM.init(E))[0], atol=1e-5)


MOVED = {
    "jit": lambda a, b: jax.jit(lambda r: r)(a),
    "fd.jit": lambda a, b: fd.jit(lambda r: r)(a),
    "device_put": lambda a, b: jax.device_put(a, jax.devices("cpu")[1]),
    "block_until_ready": lambda a, b: jax.block_until_ready(a),
    "to NumPy": lambda a, b: tree_map(np.asarray, a),
    "pickle": lambda a, b: pickle.loads(pickle.dumps(copy.deepcopy(a))),
    "to_dict": lambda a, b: fd.tree.from_dict(jax.eval_shape(lambda: b), fd.tree.to_dict(a)),
    "where": lambda a, b: tree_map(functools.partial(jnp.where, False), b, a),
    "cond": lambda a, b: lax.cond(True, lambda: a, lambda: tree_map(jnp.zeros_like, b)),
    "carry": lambda a, b: lax.scan(lambda r, _: (-r, None), a, length=2)[0],
    "reordered": lambda a, b: tree_map(lambda x: x[np.array([2, 0, 1])], a),
    "one of a stack": lambda a, b: jax.jit(lambda r, i: tree_map(lambda x: x[i], r))(stacked(), 0),
    "set in a stack": lambda a, b: tree_map(lambda s, x: s.at[2].set(x)[2], stacked(), a),
}


@pytest.mark.parametrize("name", MOVED)
def test_rows_can_be_moved(name):
    (a, b, *_), dense = each()
    assert_stands_for(MOVED[name](a, b), dense[0])


JOINED = {
    "concatenate": lambda: tree_map(lambda *xs: jnp.concatenate(xs), *each()[0]),
    "reshape": lambda: tree_map(lambda x: x.reshape(-1, *x.shape[2:]), stacked()),
    "out of shard_map": lambda: per_device(local_rows)(IDS.ravel()),
    "into shard_map": lambda: per_device(lambda r: 1 * r)(rows_of(IDS.ravel())),
    "all_gather": lambda: gathered(tiled=True),
}


@pytest.mark.parametrize("name", JOINED)
def test_rows_joined_end_to_end_are_their_sum(name):
    assert_stands_for(JOINED[name](), each()[1].sum(0))


STACKED = {
    "vmap": lambda: jax.jit(jax.vmap(rows_of))(IDS),
    "fd.vmap": lambda: fd.jit(fd.vmap(rows_of))(IDS),
    "scan": lambda: lax.map(rows_of, IDS),
    "all_gather": gathered,
}


@pytest.mark.parametrize("name", STACKED)
def test_a_stack_has_arithmetic_but_updates_no_table(name):
    stack, tx = jax.device_get(STACKED[name]()), fd.optimizer(ADAM)
    np.testing.assert_allclose((stack + 2 * stack).todense(), 3 * each()[1], atol=1e-5)
    for use in (
        stack.to_scipy,
        lambda: fd.apply_updates(E, stack),
        lambda: tx.update(stack, tx.init(E), E),
        lambda: fd.tree.norm(stack),
        lambda: fd.tree.vdot(E, stack),
    ):
        with pytest.raises(ValueError, match=r"stack of Rows with the leading axes \(4,\)"):
            use()
    with pytest.raises(ValueError, match="stacked differently"):
        stack + each()[0][0]


@pytest.mark.parametrize("axis", [1, -1])
def test_a_stack_along_another_axis_can_only_be_mapped_over_again(axis):
    stack = jax.vmap(lambda r: r, out_axes=axis)(tree_map(lambda x: x[:3], stacked()))
    with pytest.raises(ValueError, match="along axis 0 only"):
        stack.todense()
    np.testing.assert_allclose(jax.vmap(fd.Rows.todense, axis)(stack), each()[1][:3], atol=1e-6)


@pytest.mark.parametrize("axis", [1, -1])
def test_our_vmap_refuses_another_axis_for_rows(axis):
    both = lambda ids: {"rows": rows_of(ids), "ids": ids}
    with pytest.raises(ValueError, match=r"result\['rows'\] is Rows, and out_axes gives it"):
        jax.eval_shape(fd.vmap(both, out_axes=axis), IDS)
    with pytest.raises(ValueError, match=r"stack is Rows, and in_axes gives it"):
        fd.vmap(lambda stack: stack.todense(), axis)(stacked())
    found = jax.jit(fd.vmap(both, out_axes={"rows": 0, "ids": axis}))(IDS)
    np.testing.assert_allclose(found["rows"].todense(), each()[1], atol=1e-6)
    np.testing.assert_array_equal(found["ids"], IDS.T)


def test_norm_and_vdot_sum_the_repeats_of_joined_rows():
    @jax.jit
    def measures(stack):
        joined = tree_map(lambda x: x.reshape(-1, *x.shape[2:]), stack)
        return fd.tree.norm(joined) ** 2, fd.tree.vdot(joined, joined), fd.tree.vdot(E, joined)

    dense = np.sum(each()[1], 0)
    wanted = [np.vdot(dense, dense), np.vdot(dense, dense), np.vdot(E, dense)]
    np.testing.assert_allclose(measures(stacked()), wanted, rtol=1e-5)


def across_vmap(collective):
    return lambda a, b: jax.vmap(lambda r: collective(r, "i"), axis_name="i")(stacked())


ARITHMETIC = {
    "jnp.add": lambda a, b: tree_map(jnp.add, a, b),
    "+": lambda a, b: tree_map(lambda x, y: x + y, a, b),
    "scale": lambda a, b: tree_map(lambda x: 2 * x, a),
    "clip": lambda a, b: tree_map(lambda x: jnp.clip(x, -1, 1), a),
    "cast": lambda a, b: tree_map(lambda x: x.astype("bfloat16"), a),
    "sum of a stack": lambda a, b: tree_map(lambda x: x.sum(0), stacked()),
    "sum of leaves": lambda a, b: sum(jnp.vdot(x**2, x) for x in jax.tree.leaves(a)),
    "norm": lambda a, b: optax.tree.norm({"e": a}),
    "adam": lambda a, b: optax.adam(1.0).update(a, optax.adam(1.0).init(a)),
    "adam of the table": lambda a, b: optax.adam(1.0).update(a, optax.adam(1.0).init(E)),
    "sgd": lambda a, b: optax.sgd(1.0).update(a, optax.sgd(1.0).init(E)),
    "apply_updates": lambda a, b: optax.apply_updates(jnp.asarray(E), a),
    "psum": across_vmap(lax.psum),
    "pmean": across_vmap(lax.pmean),
    "pmax": across_vmap(lax.pmax),
    "pmax of devices": lambda a, b: per_device(lambda i: lax.pmax(local_rows(i), "x").todense())(
        IDS.ravel()
    ),
    "psum of devices": lambda a, b: per_device(lambda i: lax.psum(local_rows(i), "x").values)(
        IDS.ravel()
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_cannot_take_the_indices_for_numbers(name, transform):
    with pytest.raises((TypeError, ValueError), match=r"Rows|float0|void"):
        jax.block_until_ready(transform(ARITHMETIC[name])(*each()[0][:2]))


def test_a_tangent_has_the_indices_or_says_that_it_lacks_them():
    sparse, direction = functools.partial(fd.grad(loss, sparse=True), ids=IDS[0]), table(2, seed=1)
    want = jax.jvp(lambda e: jax.grad(loss)(e, IDS[0]), (E,), (direction,))[1]
    assert_stands_for(fd.jvp(sparse, (E,), (direction,))[1], want)
    primal, tangent = jax.jvp(sparse, (E,), (direction,))
    assert_stands_for(fd.Rows(primal.indices, tangent.values, primal.shape), want)
    for use in (fd.Rows.todense, fd.Rows.to_scipy, lambda r: primal + r, consumed):
        with pytest.raises(TypeError, match="gives a tangent no indices"):
            use(tangent)


def test_what_to_dict_stores_is_the_indices_and_the_values():
    stored = fd.tree.to_dict({"e": fd.Rows([3, 3], np.ones((2, 1), jnp.bfloat16), (5, 1))})
    assert {key: (x.dtype.name, x.tolist()) for key, x in stored.items()} == {
        "['e'].indices": ("int32", [3, 5]),
        "['e'].values": ("float32", [[2], [0]]),
    }


def test_each_device_keeps_its_own_gradient_through_a_branch():
    def branched(e, ids):
        return lax.cond(ids[0] > 2, lambda: loss(e, ids) + e[5, 0], lambda: 2 * loss(e, ids))

    def local(ids):
        return fd.grad(branched, sparse=True)(lax.pcast(jnp.asarray(E), "x", to="varying"), ids)

    want = jax.jit(jax.grad(lambda e: sum(branched(e, ids) for ids in IDS)))(E)
    assert_stands_for(per_device(local)(IDS.ravel()), want)


@pytest.mark.parametrize("to", ["varying", "invarying"])
def test_an_optimiser_runs_inside_shard_map(to):
    tx = fd.optimizer(ADAM)

    def step(ids):
        rows = lax.all_gather(local_rows(ids), "x", tiled=True, to=to)
        return fd.apply_updates(E, tx.update(rows, tx.init(E), E)[0])

    got = per_device(step, P("x") if to == "varying" else P())(IDS.ravel())
    want = E + ADAM.update(each()[1].sum(0), ADAM.init(E))[0]
    np.testing.assert_allclose(got[:N], want, atol=1e-5)


def test_wrapped_rows_keep_their_guard():
    (a, *_), dense = each()
    wrapped = fd.jit(lambda x: x)(jax.jit(lambda x: x)(fd.tree.wrap({"e": a, "name": "a"})))
    assert_stands_for(fd.tree.unwrap(wrapped)["e"], dense[0])
    assert list(fd.tree.to_dict(wrapped)) == ["['e'].indices", "['e'].values"]
    with pytest.raises(TypeError, match="cannot compute with Rows"):
        optax.tree.norm(wrapped)
