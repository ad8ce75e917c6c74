"""One trace may stand for many calls only if the function has no hidden state."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq

XS = jnp.ones((3, 4))
KEY = jax.random.key(0)

# Each calls `f` on a vector, where one trace would serve several calls, or none.
CALLERS = {
    "map": lambda f: seq.map(f, fd.pack(XS)),
    "map of an array": lambda f: seq.map(f, XS),
    "inner map": lambda f: seq.map(lambda xs: seq.map(f, xs), fd.pack([list(XS), []])),
    "tree.map": lambda f: seq.map(lambda xs: fd.tree.map(f, xs), fd.pack([list(XS), []])),
    "filter": lambda f: seq.filter(lambda x: f(x)[0] > 0, fd.pack(XS)),
    "scan": lambda f: seq.scan(lambda c, x: (c, f(x)), 0.0, fd.pack(XS))[1],
    "match": lambda f: jax.vmap(
        lambda x: fd.match(x[0] > 0, {True: lambda _: f(x), ...: lambda _: x})
    )(XS),
}
callers = pytest.mark.parametrize("call", CALLERS.values(), ids=CALLERS)


def stateful():
    count, rng = itertools.count(), np.random.default_rng(0)
    keys = iter(list(jax.random.split(KEY, 20)))
    layers = itertools.cycle([jnp.sin, jnp.cos])
    state = {"key": KEY}

    def splits_its_key(x):
        state["key"], key = jax.random.split(state["key"])
        return x * jax.random.uniform(key)

    def hands_it_to_an_inner_map(x):
        noise = rng.normal()
        return seq.map(lambda y: y + noise, x)

    return [
        lambda x: x + next(count),
        lambda x: x * x[next(count) % 4],
        lambda x: x + rng.normal(size=4),
        lambda x: x * jax.random.uniform(next(keys)),
        lambda x: next(layers)(x),
        splits_its_key,
        hands_it_to_an_inner_map,
    ]


@callers
def test_hidden_state_is_refused(call):
    for f in stateful():
        with pytest.raises(TypeError, match=r"hidden state.*seq\.split_key"):
            jax.eval_shape(lambda f=f: call(f))


@callers
def test_what_is_new_at_each_trace_but_the_same_in_meaning_passes(call):
    def f(x):
        twice = jax.custom_vjp(lambda x: 2 * x)
        twice.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
        x = jax.pure_callback(lambda x: x, x, x, vmap_method="expand_dims")
        x = jax.checkpoint(twice, policy=lambda *_, **__: False)(x)
        return x + jnp.asarray(np.full(2000, np.nan))[:4] + jax.random.uniform(jax.random.key(1))

    assert jax.tree.leaves(jax.eval_shape(lambda: call(f)))[-1].shape[1:] == (4,)


def test_a_solver_with_primitives_of_its_own_passes():
    optx = pytest.importorskip("optimistix")
    root = lambda x: optx.root_find(lambda y, _: y**3 - x, optx.Newton(1e-3, 1e-3), x).value
    assert jax.eval_shape(lambda xs: seq.map(root, xs), XS).shape == XS.shape


def test_one_key_may_be_shared_on_purpose():
    masked = lambda xs: seq.map(lambda x: x * jax.random.bernoulli(KEY, 0.5, (4,)), xs)
    np.testing.assert_array_equal(fd.unpack(fd.jit(masked)(fd.pack(XS))), masked(list(XS)))


def test_nesting_adds_one_trace_a_level():
    calls = []
    leaf = lambda x: calls.append(None) or x
    nested = lambda xsss: seq.map(lambda xss: seq.map(lambda xs: seq.map(leaf, xs), xss), xsss)
    jax.eval_shape(nested, fd.pack([[[1.0]]]))
    assert len(calls) == 4


@pytest.mark.parametrize("name", ["scan", "match"])
def test_code_that_also_runs_for_nothing_may_not_write_to_a_ref(name):
    calls = jax.new_ref(0)

    def f(x):
        calls[...] += 1
        return x

    with pytest.raises(TypeError, match=r"writes to a jax\.Ref"):
        CALLERS[name](f)


@callers
def test_linen_layers_with_state_are_refused(call):
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        layer: nn.Module

        def __call__(self):
            return call(self.layer)

    with pytest.raises(TypeError, match="hidden state"):
        Model(nn.Dropout(0.5, deterministic=False)).apply({}, rngs={"dropout": KEY})
    with pytest.raises(TypeError, match=r"hidden state.*`init` on Python lists"):
        Model(nn.Dense(4)).init(KEY)


@callers
def test_nnx_refuses_to_count_its_keys_inside(call):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.
    with pytest.raises(Exception, match="different trace level"):
        call(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


def test_flax_layers_agree_on_both_forms_with_a_key_for_each_element():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, xs):
            dense, dropout = nn.Dense(8), nn.Dropout(0.5, deterministic=False)
            keys = seq.split_key(self.make_rng("dropout"), xs)
            return seq.map(lambda x, key: dropout(dense(x), rng=key), xs, keys)

    params = Model().init(KEY, list(XS[:1]))
    apply = fd.jit(lambda xs: Model().apply(params, xs, rngs={"dropout": KEY}))
    found = np.array(fd.unpack(apply(fd.pack(XS))))
    np.testing.assert_allclose(found, apply(list(XS)), rtol=1e-6)
    assert len(np.unique(found == 0, axis=0)) == 3
