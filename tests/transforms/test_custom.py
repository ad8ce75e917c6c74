import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import functad as fd
from tests.transforms.test_pullback import Box


@dataclasses.dataclass
class Layer:
    w: object
    ids: object
    power: int = 2


def plain(layer, x, scale=1.0):
    y = scale * layer.w[layer.ids] * x**layer.power
    return {"y": Box(y), "top": y.argmax()}


def with_rule(bwd):
    f = fd.custom_vjp(plain)
    f.defvjp(lambda layer, x, scale: (plain(layer, x, scale), (layer, Box(x), scale)), bwd)
    return f


def right(residuals, cotangent):
    layer, x, scale = residuals
    assert (cotangent["top"], cotangent["y"].label, type(layer.power)) == (None, None, int)
    g, x, n = scale * cotangent["y"].value, x.value, layer.power
    dw = jnp.zeros_like(layer.w).at[layer.ids].add(g * x**n)
    return dataclasses.replace(layer, w=dw), g * layer.w[layer.ids] * n * x ** (n - 1), None


LAYER, X = Layer(jnp.array([1.0, 2.0]), jnp.array([1, 1, 0])), jnp.array([0.5, 1.5, 2.0])
loss = lambda f: lambda layer, x: jnp.sin(f(layer, x=x)["y"].value).sum()
NESTINGS = {
    "grad": lambda f: fd.grad(f, (0, 1)),
    "jit of grad": lambda f: fd.jit(fd.grad(f, (0, 1))),
    "grad of jit": lambda f: fd.grad(fd.jit(f), (0, 1)),
    "grad of vmap": lambda f: fd.jit(
        fd.grad(lambda p, x: fd.vmap(f, (None, 0))(p, jnp.stack([x, 2 * x])).sum(), (0, 1))
    ),
    "vjp": lambda f: lambda *args: fd.vjp(f, *args)[1](1.0),
    "hessian": lambda f: fd.jit(fd.hessian(f, (0, 1))),
    "value": lambda f: f,
}


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_a_right_rule_over_structs_agrees_with_autodiff(nest):
    found, wanted = nest(loss(with_rule(right)))(LAYER, X), nest(loss(plain))(LAYER, X)
    fd.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-5), found, wanted)


def test_the_rule_is_used_and_none_means_zero():
    f = with_rule(lambda _, ct: (None, 7 * jnp.ones(3), None))
    layer, x = fd.grad(loss(f), (0, 1))(LAYER, X)
    assert (layer.w.tolist(), x.tolist()) == ([0, 0], [7, 7, 7])


def test_outputs_left_out_reach_the_rule_as_zeros_and_dicts_may_differ_in_order():
    f = fd.custom_vjp(lambda x: {"a": x, "b": 2 * x})
    f.defvjp(lambda x: ({"b": 2 * x, "a": x}, None), lambda _, g: [g["a"] + 2 * g["b"]])
    for g in (f, fd.jit(f)):
        assert fd.vjp(g, 1.0)[1]({"a": None, "b": 1.0}) == (2.0,)


def test_a_rule_that_uses_up_its_residuals_gets_them_afresh():
    f = fd.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (x * x, Box([x])), lambda tape, g: (2 * tape.value.pop() * g,))
    pullback = fd.vjp(f, 3.0)[1]
    assert pullback(1.0) == pullback(1.0) == (6.0,)


def test_it_decorates_a_method():
    @dataclasses.dataclass
    class Scale:
        w: float

        @fd.custom_vjp
        def apply(self, x):
            return self.w * x

        apply.defvjp(lambda s, x: (s.w * x, x), lambda x, g: (Scale(5 * g * x), None))

    assert fd.grad(lambda s: s.apply(2.0))(Scale(1.0)) == Scale(10.0)


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (X, TypeError, r"backward rule of plain must return a tuple of 3.*float32\[3\].*None"),
        ((None, X), TypeError, "a tuple of 3.*a tuple of length 2"),
        (({"w": X}, X, None), ValueError, "rule of plain, the gradient for layer is a dict.*Layer"),
        ((Layer(X, None), X, None), ValueError, r"layer.w is float32\[3\].*float32\[2\]. Give"),
        ((None, np.ones(3, "i"), None), TypeError, r"for x is int32\[3\].*astype"),
    ],
)
def test_a_wrong_gradient_struct_is_named(returned, error, message):
    with pytest.raises(error, match=message):
        fd.grad(loss(with_rule(lambda *_: returned)))(LAYER, X)


def test_other_misuse_is_explained():
    f = fd.custom_vjp(lambda x, *, k=1: x)
    with pytest.raises(AttributeError, match=r"defvjp\(fwd, bwd\) first"):
        f(1.0)
    f.defvjp(lambda x: x, lambda _, g: (g,))
    with pytest.raises(TypeError, match=r"Return a pair \(out, residuals\)"):
        jax.grad(f)(1.0)
    with pytest.raises(TypeError, match=r"\['k'\] as keywords"):
        f(1.0, k=2)
