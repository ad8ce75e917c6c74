"""Tables that are sharded by rows, on four CPU devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import functad as fd
from benchmarks._collectives import collectives, device_bytes

ROWS, WIDTH = 16384, 8
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
IDS = np.array([[5, 9000, 5, ROWS - 1, 4096, -2, 12288, ROWS + 3], [4095, 5, 1, 2, 3, 9, 9, 9]])


def start(dtype="f4"):
    table = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
    return {"e": table.astype(dtype), "w": np.linspace(0, 1, WIDTH).astype(dtype)}


def model(get):
    def loss(p, a, b):
        one = lambda total, n: (total + jnp.sum(get(p["e"], n[None] * 5000, P()) ** 2), None)
        rest = lax.scan(one, jnp.zeros((), p["w"].dtype), jnp.arange(2))[0]
        return jnp.sum(jnp.sin(get(p["e"], a, None) * get(p["e"], b, None) * p["w"])) + rest

    return loss


def plain(e, ids, spec):
    return e[ids]


def two_steps(step, tx, params, ids):
    state = tx.init(params)
    for _ in range(2):
        params, state, value = step(params, state, *ids)
    return params, state, value


CASES = [
    ("auto", (4,), ADAM, P(), False, "f4"),
    ("auto", (4,), ADAM, P("x"), True, "f4"),
    ("auto", (4,), optax.sgd(0.1), P("x"), False, "f4"),
    ("auto", (4,), optax.sgd(0.1), P("x"), False, jnp.bfloat16),
    ("auto", (2, 2), optax.adagrad(0.1), P("y"), False, "f4"),
    ("explicit", (4,), ADAM, P("x"), True, "f4"),
    ("explicit", (4,), optax.sgd(0.1), P(), False, "f4"),
    ("explicit", (2, 2), optax.adagrad(0.1), P("y"), True, "f4"),
]


@pytest.mark.parametrize(("kind", "shape", "bare", "batch", "ambient", "dtype"), CASES)
def test_it_trains_as_on_one_device_and_is_never_gathered(kind, shape, bare, batch, ambient, dtype):
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * len(shape)
    mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], types, devices=jax.devices("cpu"))
    on = lambda spec: NamedSharding(mesh, spec)
    spelled = lambda e, ids, spec: e.at[ids].get(out_sharding=on(batch if spec is None else spec))
    tx, traces = fd.optimizer(bare), []
    single = fd.train_step(model(plain), tx, sparse=True)
    want = two_steps(single, tx, jax.device_put(start(dtype)), IDS)

    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        loss = model(plain if kind == "auto" else spelled)
        step = fd.train_step(lambda *xs: traces.append(1) or loss(*xs), tx, sparse=True)
        params = jax.device_put(start(dtype), {"e": on(P("x")), "w": on(P())})
        ids = [jax.device_put(i, on(batch)) for i in IDS]
        got = two_steps(step, tx, params, ids)
        compiled = step.lower(*got[:2], *ids).compile()

    assert len(traces) == 1
    tables = [x for x in jax.tree.leaves(got) if x.shape == (ROWS, WIDTH)]
    assert all(x.sharding.is_equivalent_to(on(P("x")), 2) for x in tables)
    for a, b in zip(*(jax.tree.leaves(jax.device_get(x)) for x in (got, want)), strict=True):
        np.testing.assert_allclose(*map(np.float32, (a, b)), atol=1e-4 if dtype == "f4" else 0.3)
    assert (
        0 < max(c.nbytes for c in collectives(compiled)) <= 4 * (4 * 20 * WIDTH)
    )  # Rows of 4 arrays.
    assert f"[{ROWS},{WIDTH}]" not in compiled.as_text()
    if dtype == "f4":
        assert device_bytes(compiled) < 1.1 * sum(x.nbytes for x in tables) / shape[0]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_gradient_and_update_work_by_hand_outside_jit(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    out = {"out_sharding": P()} if kind == AxisType.Explicit else {}
    tx = fd.optimizer(optax.sgd(0.5, 0.9))
    with jax.set_mesh(mesh):
        e = jax.device_put(np.ones((8, 2), "f4"), P("x"))
        rows = fd.grad(lambda e: e.at[jnp.array([7, 1, 7])].get(**out).sum(), sparse=True)(e)
        updates, state = tx.update(rows + rows, tx.init(e), e)
        new = fd.apply_updates(e, updates)
    assert np.asarray(new)[:, 0].tolist() == [1, 0, 1, 1, 1, 1, 1, -1]
    assert all(x.sharding.is_equivalent_to(e.sharding, 2) for x in (new, state[0].trace))


def test_the_reader_of_collectives_sees_a_gathered_table():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    e = jax.device_put(start()["e"], NamedSharding(mesh, P("x")))
    gather = jax.jit(lambda e: e, out_shardings=NamedSharding(mesh, P()))
    assert collectives(gather.lower(e).compile()) == [("all-gather", [e.shape], e.nbytes)]
