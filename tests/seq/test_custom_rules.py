"""A `custom_vjp` rule in a map gives what it gives in a Python loop, linear or not."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

import functad as fd
from functad import seq
from functad.core import equations, has_linear_rule
from tests.seq.reference import LOOPS, assert_close, ours


def with_rule(fun, backward, custom_vjp=jax.custom_vjp):
    call = custom_vjp(fun)
    call.defvjp(lambda *args: (fun(*args), args), lambda args, g: backward(*args, g))
    return call


# Nonzero for a zero cotangent, and one part does not depend on the element at all.
penalised = with_rule(lambda w, x: w * x, lambda w, x, g: (g * x + w, g * w + x))
decayed = with_rule(lambda w, x: 2 * x, lambda w, x, g: (w, 2 * g))
clipped = with_rule(lambda w: w, lambda w, g: (jnp.clip(g, -1.0, 1.0),))
# Linear, but with one result that all elements share.
pair = with_rule(lambda w, x: (2 * w, w * x), lambda w, x, g: (2 * g[0] + x * g[1], w * g[1]))


def each(fn):
    return lambda s, w, xs: s.sum(s.map(lambda x: fn(s, w, x), xs))


def in_scan(s, w, x):
    return jax.lax.scan(lambda c, _: (jnp.sin(penalised(w, c)) * w, None), x, length=2)[0]


def in_fd_loop(s, w, x):
    step = lambda _, c: penalised(w, c)
    return step(1, step(0, x)) if s.length is len else fd.loop(step, x, 2)


def on_a_list(s, w, xs):
    """The shared result has as many entries as the list has slots."""

    def backward(w, xs, g):
        scaled = s.map(lambda g: w * jnp.clip(g, -1.0, 1.0), g[1])
        return g[0].sum() + s.sum(s.map(jnp.multiply, xs, g[1])) + 1.0, scaled

    fun = lambda w, xs: (jnp.full(8, w), s.map(lambda x: w * x, xs))
    shared, ys = with_rule(fun, backward, s.custom_vjp)(w, s.map(lambda x: w * x, xs))
    return shared.sum() / 8 + s.sum(s.map(jnp.square, ys))


def passing_a_list_through(s, w, xs):
    halve = lambda w, xs, g: (g[0] + 1.0, s.map(lambda g: jnp.clip(g, -1.0, 1.0), g[1]))
    v, ys = with_rule(lambda w, xs: (w, xs), halve, s.custom_vjp)(w, s.map(lambda x: w * x, xs))
    return v * s.sum(s.map(jnp.square, ys))


MODELS = {
    "shared argument": each(lambda s, w, x: penalised(w, x)),
    "constant gradient": each(lambda s, w, x: decayed(w, x)),
    "only shared arguments": each(lambda s, w, x: clipped(w) * x),
    "shared result": each(lambda s, w, x: sum(pair(w, x))),
    "item's value": lambda s, w, xs: each(lambda s, w, x: penalised(w, x))(s, w * s.sum(xs), xs),
    "for the item": lambda s, w, xs: penalised(w, s.sum(xs) + 1.0),
    "case": each(
        lambda s, w, x: s.match(x > 1, {True: lambda _: penalised(w, x), False: lambda _: x})
    ),
    "lax.scan": each(in_scan),
    "cond and checkpoint": each(
        lambda s, w, x: jax.lax.cond(x > 1, jax.checkpoint(penalised), jnp.multiply, w, x)
    ),
    "fd.loop": each(in_fd_loop),
    "seq.scan": lambda s, w, xs: s.scan(lambda c, x: (jnp.sin(penalised(w, c + x)), x), 0.1, xs)[0],
    "all pairs": lambda s, w, xs: s.sum(
        s.map(lambda y: each(lambda s, w, x: penalised(w, x * y))(s, w, xs), xs)
    ),
    "array inside": lambda s, w, xs: each(lambda s, w, x: clipped(w) * x)(s, w, np.float32([2, 3])),
    "on a list": on_a_list,
    "passing a list through": passing_a_list_through,
}
# The first element takes the case, so the padding that copies it does too.
ITEMS = [[1.5, 0.5], [2.0]]


@pytest.mark.parametrize("name", MODELS)
def test_a_rule_is_applied_once_for_each_real_element(name):
    loss = lambda s, w, xss: s.sum(s.map(lambda xs: MODELS[name](s, w, xs), xss))
    items = jax.tree.map(jnp.float32, ITEMS)
    expected = jax.value_and_grad(lambda w: loss(LOOPS, w, items))(jnp.float32(0.7))
    found = fd.jit(fd.value_and_grad(lambda w, xss: loss(ours(), w, xss)))
    assert_close(found(jnp.float32(0.7), fd.pack(ITEMS)), expected)


def test_the_padding_of_a_gradient_stays_zero():
    doubled = with_rule(lambda xs: xs, lambda xs, g: (seq.map(lambda g: 2 * g, g),), fd.custom_vjp)
    loss = lambda xss: seq.sum(seq.map(lambda xs: seq.sum(doubled(xs)), xss))
    (column,) = fd.tree.leaves(fd.jit(fd.grad(loss))(fd.pack(ITEMS)))
    assert column.tolist() == [2, 2, 2, 0, 0, 0, 0, 0]


def test_under_vmap_and_a_second_derivative():
    loss = lambda w, xs: seq.sum(seq.map(lambda x: jnp.sin(penalised(w, x)), xs))
    both = lambda w, xs: (fd.grad(loss)(w, xs), fd.hessian(loss)(w, xs))
    run = fd.jit(fd.vmap(both, (0, None)))
    assert_close(
        run(jnp.array([0.5, 2.0]), fd.pack([1.0, 3.0])), run(jnp.array([0.5, 2.0]), [1.0, 3.0])
    )


def test_other_libraries_rules_see_only_the_gradients_that_are_asked_for():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_custom_vjp
    def scale(w, x):
        return w * x

    scale.def_fwd(lambda _, w, x: (w * x, None))
    scale.def_bwd(lambda _, g, __, w, x: g * x + 1)
    loss = lambda w: seq.sum(seq.map(lambda x: scale(w, x), fd.pack([2.0, 3.0])))
    assert jax.jit(jax.grad(loss))(jnp.float32(1)) == pytest.approx(7)


def test_one_jaxpr_is_differentiated_in_several_ways():
    total = lambda w, v: seq.sum(seq.map(lambda x: penalised(w, v * x), fd.pack([1.0, 2.0])))
    run = jaxpr_as_fun(jax.make_jaxpr(total)(2.0, 3.0))
    found = [jax.jit(jax.grad(lambda *args: run(*args)[0], n))(2.0, 3.0) for n in (0, 1, 0)]
    assert found == [13, 21, 13]


rounded = with_rule(lambda w: jnp.round(w), lambda w, g: (jnp.where(abs(w) < 1, g, 0),))
rounded_pair = with_rule(lambda w: (jnp.round(w), w), lambda w, g: (g[0] + g[1],))


def clipped_rnn(w, x):
    return jax.lax.scan(lambda h, _: (clipped(h) @ w, None), x, length=2)[0]


@pytest.mark.parametrize(
    "layer",
    [lambda w, x: x @ rounded(w), lambda w, x: x @ sum(rounded_pair(w)), clipped_rnn],
    ids=["linear", "linear with two results", "beside the rule"],
)
def test_a_matrix_is_not_copied_for_each_element_without_need(layer):
    loss = lambda w: seq.sum(seq.map(lambda x: layer(w, x).sum(), fd.pack(np.ones((30, 16)))))
    jaxpr = jax.make_jaxpr(fd.grad(loss))(jnp.ones((16, 16)))
    sizes = [math.prod(v.aval.shape) for eqn in equations(jaxpr) for v in eqn.outvars]
    assert max(sizes) < 30 * 16 * 16


def test_a_rule_that_cannot_run_backward_still_runs_forward():
    def refuse(x, g):
        raise NotImplementedError("no gradient")

    total = lambda w: seq.sum(seq.map(lambda x: with_rule(jnp.square, refuse)(w * x), jnp.ones(2)))
    assert total(3.0) == 18
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(total)(3.0)


RULES = [
    lambda x, g: g * jnp.cos(x) / 3,
    lambda x, g: jnp.where(x > 0, g, 0)[::-1] - jnp.pad(g[1:], (0, 1)),
    lambda x, g: jnp.outer(x, x) @ g + g.sum(),
    lambda x, g: jnp.zeros(3).at[jnp.array([0, 0, 2])].add(g),
    lambda x, g: jnp.zeros_like(x),
    lambda x, g: g + x,
    lambda x, g: x,
    lambda x, g: g * g,
    lambda x, g: x / g,
    lambda x, g: jnp.where(g > 0, g, 0),
    lambda x, g: jnp.where(x > 0, g, 1),
    lambda x, g: jnp.pad(g[1:], (0, 1), constant_values=1),
    lambda x, g: g.astype(int).astype(float),
    lambda x, g: g + jnp.sign(g),
    lambda x, g: x.at[0].add(g[0]),
]


@pytest.mark.parametrize("rule", RULES)
def test_the_proof_of_linearity_agrees_with_trying_the_rule(rule):
    x, a, b = jnp.array([[1.0, -2.0, 0.5], [0.3, -1.2, 2.6], [-1.7, 0.4, 0.8]])
    is_linear = np.allclose(rule(x, 2 * a + b), 2 * rule(x, a) + rule(x, b), atol=1e-5)
    (eqn,) = jax.make_jaxpr(with_rule(jnp.sin, lambda x, g: (rule(x, g),)))(x).eqns
    assert has_linear_rule(eqn) == is_linear
