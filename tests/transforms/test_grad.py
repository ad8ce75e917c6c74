import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from tests.tree.structs import Child, Colour, Plain


def test_each_kind_of_leaf_gets_its_gradient():
    floats = [2.0, np.float32(2), np.full(1, 2.0), jnp.bfloat16(2)]
    others = [1, True, "a", Colour.RED, jnp.sin, jnp.int32(1), np.ones(1, bool), jax.random.key(0)]
    loss = lambda p: sum(jnp.sum(x**2).astype(float) for x in p[0]) + abs(p[2]) ** 2
    found = fd.grad(loss)((floats, others, 1 + 2j))
    assert [(g.shape, str(g.dtype), float(g.sum())) for g in found[0]] == [
        ((), "float32", 4),
        ((), "float32", 4),
        ((1,), "float32", 4),
        ((), "bfloat16", 4),
    ]
    assert found[1] == [None] * 8
    np.testing.assert_allclose(found[2], jax.grad(lambda z: abs(z) ** 2)(1 + 2j))


def test_each_position_is_its_own_parameter():
    w = jnp.float32(1)
    assert fd.grad(lambda p: p[0] + 2 * p[1])([w, w]) == [1, 2]


def test_wrt_and_frozen():
    p, loss = {"a": Plain([1.0, 2.0]), "b": 3.0}, lambda p: p["a"].w[0] * p["a"].w[1] * p["b"]
    grad = lambda **selectors: fd.grad(loss, **selectors)(p)
    assert grad(wrt=lambda p: p["a"]) == {"a": Plain([6, 3]), "b": None}
    assert grad(frozen=lambda p: (p["b"], p["a"].w[1])) == {"a": Plain([6, None]), "b": None}
    both = grad(wrt=lambda p: p["a"], frozen=lambda p: p["a"].w[0])
    assert both == {"a": Plain([None, 3]), "b": None}


def test_argnums_aux_and_keywords():
    f = lambda a, label, b, *, k: (k * a.w * b, Child(a.w + 1, label))
    (value, aux), found = fd.value_and_grad(f, (0, -1), has_aux=True)(Plain(2.0), "x", 3.0, k=2)
    assert (value, aux, found) == (12, Child(3.0, "x"), (Plain(6), 4))


def test_other_arguments_pass_untouched_and_values_may_be_branched_on():
    thing = [object(), np.ones(2)]

    def f(p, other):
        assert other is thing
        return p.w**2 if p.w > 0 else -p.w

    assert [fd.grad(f)(Plain(w), thing).w for w in (2.0, -2.0)] == [4, -1]


def test_writes_change_a_copy():
    def f(p):
        p.w.append(p.w[0] ** 2)
        p.w = p.w[1]
        return p.w

    p = Plain([3.0])
    assert fd.grad(f)(p) == Plain([6]) and p == Plain([3.0])


def test_transforms_nest_in_any_order():
    xs, cube = jnp.arange(1.0, 4.0), lambda p: p.w**3
    second = fd.grad(lambda p: fd.jit(fd.grad(cube))(p).w)
    np.testing.assert_allclose(fd.vmap(second)(Plain(xs)).w, 6 * xs)
    np.testing.assert_allclose(jax.vmap(lambda x: second(Plain(x)).w)(xs), 6 * xs)
    np.testing.assert_allclose(jax.grad(lambda x: fd.vmap(cube)(Plain(x)).sum())(xs), 3 * xs**2)


def test_equinox_model_agrees_with_equinox_and_suits_bare_optax():
    model, loss = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), lambda m: m(jnp.ones(2))[0]
    found = fd.grad(loss)(model)
    assert eqx.tree_equal(found, eqx.filter_grad(loss)(model))
    tx = optax.sgd(1.0)
    assert tx.update(found, tx.init(found))[0].layers[1].bias == -1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fd.grad(lambda p: p.w)(Plain(jnp.ones(2))), TypeError, r"scalar.*\[2\].*jnp.sum"),
        (lambda: fd.grad(lambda p: (p, p))(1.0), TypeError, "has_aux=True"),
        (lambda: fd.grad(lambda p: jnp.int32(p))(1.0), TypeError, "real float"),
        (lambda: fd.grad(lambda p: p, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: fd.grad(lambda net: 1.0)(Plain(2)), TypeError, "nothing to differentiate in net"),
        (lambda: fd.grad(lambda a, b: a, (0, 1))(1.0, 2), TypeError, "differentiate in b"),
        (lambda: fd.grad(lambda a: a, 1)(1.0), TypeError, "argnums=1"),
        (lambda: fd.grad(lambda a: a, frozen=lambda a: a)(1.0), ValueError, "frozen.*nothing"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
