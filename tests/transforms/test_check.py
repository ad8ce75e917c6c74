import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from tests.transforms.test_pullback import Box


def spoil(change):
    """The identity, whose backward rule applies `change`."""
    f = fd.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return f


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


W = normal(50, 50, seed=1) / 7
FUNCTIONS = {
    "scalar": (lambda x: x**3, 2.0),
    "elementwise": (jnp.sin, normal(5)),
    "long sum": (lambda x: (x**2).sum(), normal(100_000)),
    "network": (lambda x: (jnp.tanh(x @ W) ** 2).mean(), normal(20, 50)),
    "kinks": (lambda x: jax.nn.relu(jax.nn.relu(x @ W) @ W).sum(), normal(20, 50)),
    "fast wave": (lambda x: jnp.sin(300 * x), normal(4) / 10),
    "tiny argument": (jnp.log, np.float32([1e-4, 3e-3])),
    "huge argument": (jnp.sqrt, np.float32([1e8, 3e5])),
    "tiny result": (lambda x: 1e-12 * jnp.exp(x), normal(3)),
    "large offset": (lambda x: 1000 + jnp.sin(x).sum(), normal(3)),
    "cancellation": (lambda x: (300 + jnp.sin(x)) - 300, normal(3)),
    "softmax": (jax.nn.softmax, normal(4, 10)),
    "masked": (lambda x: jax.nn.log_softmax(x, where=np.arange(3) > 0), normal(3)),
    "solve": (lambda x: jnp.linalg.solve(x + 4 * jnp.eye(3), jnp.ones(3)), normal(3, 3)),
    "complex": (lambda z: jnp.exp(z) * z.conj(), normal(3) + 1j * normal(3, seed=1)),
    "many complex": (jnp.fft.fft, normal(64) + 1j * normal(64, seed=1)),
}


@pytest.mark.parametrize(("f", "x"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_in_float32_it_accepts_the_right_rule_and_rejects_one_five_percent_off(f, x):
    f = jax.jit(f)
    for seed, factor in enumerate([1.05, 0.95]):
        fd.check_grads(f, (x,), seed=seed)
        wrong = spoil(lambda g, factor=factor: factor * g)
        with pytest.raises(AssertionError, match=r"result for x.* is [\d.]+% off"):
            fd.check_grads(lambda x, wrong=wrong: f(wrong(x)), (x,), seed=seed)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: (x**2).sum(), np.zeros(3, "f")),
        (lambda x: x**3, 0.0),
        (lambda x: jax.nn.softmax(W[0] + x), 0.3),
        (lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, normal(40)),
        (lambda x: jnp.ones(2), 1.0),
        (jnp.floor, 1.3),
        (jnp.sum, np.zeros((0, 2), "f")),
    ],
)
def test_a_slope_of_zero_is_accepted(f, x):
    fd.check_grads(jax.jit(f), (x,))


@pytest.mark.parametrize(
    ("change", "x"),
    [
        (jnp.zeros_like, normal(100)),
        (jnp.ones_like, 0.1),
        (jnp.transpose, normal(8, 8)),
        (lambda g: g.at[17].mul(1.05), normal(20)),
        (lambda g: g.at[0].set(0), normal(30, 30)),
    ],
    ids=["zero", "ignores the cotangent", "transposed", "one element", "the border"],
)
def test_typical_faults_are_rejected(change, x):
    with pytest.raises(AssertionError, match="% off"):
        fd.check_grads(lambda x: jnp.sin(spoil(change)(x)), (x,))


def test_a_zero_rule_is_rejected_where_small_steps_are_rounded_away():
    with pytest.raises(AssertionError, match="100% off"):
        fd.check_grads(lambda x: 1000 + spoil(jnp.zeros_like)(x), (0.3,))


def test_a_slope_where_there_is_none_is_rejected():
    with pytest.raises(AssertionError, match="100% off"):
        fd.check_grads(lambda x: x - jax.lax.stop_gradient(x) + 1, (0.3,))


def test_the_worst_path_is_named_however_small_its_gradient():
    def f(n, params):
        a, b, c = params.value
        return {"y": [1e4 * a**n, 100 * spoil(lambda g: 1.05 * g)(b), spoil(lambda g: 2 * g)(c)]}

    with pytest.raises(
        AssertionError, match=r"result\['y'\]\[2\] for params.value\[2\] is 50% off"
    ):
        fd.check_grads(f, (2, Box([1.0, 2.0, 3.0])))


def test_float64_sees_a_much_smaller_error(x64):
    x = np.linspace(0, 1, 50)
    fd.check_grads(jnp.exp, (x,))
    fd.check_grads(lambda x: jnp.exp(x.astype("f")).astype("d"), (x,))
    wrong = lambda x: jnp.exp(spoil(lambda g: 1.0001 * g)(x))
    with pytest.raises(AssertionError, match=r"0.01% off"):
        fd.check_grads(wrong, (x,))
    fd.check_grads(wrong, (x,), rtol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_sees_only_gross_errors(dtype):
    x = jnp.linspace(0, 1, 5, dtype=dtype)
    fd.check_grads(jnp.exp, (x,))
    with pytest.raises(AssertionError, match="% off"):
        fd.check_grads(lambda x: jnp.exp(spoil(jnp.negative)(x)), (x,))


def test_a_rule_with_state_is_rejected():
    calls = itertools.count(1)
    with pytest.raises(AssertionError, match="for x changed when the pullback was called again"):
        fd.check_grads(spoil(lambda g: g * next(calls)), (1.0,))


def test_a_forward_rule_with_another_value_is_rejected():
    f = fd.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x + 1, None), lambda _, g: (g,))
    with pytest.raises(AssertionError, match="result has another value"):
        fd.check_grads(f, (1.0,))


def test_a_nan_gradient_is_rejected():
    with pytest.raises(AssertionError, match="for x is not finite"):
        fd.check_grads(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), (-1.0,))


def test_a_check_of_nothing_is_refused():
    with pytest.raises(TypeError, match="Pass a tuple"):
        fd.check_grads(jnp.sin, jnp.ones(2))
    with pytest.raises(TypeError, match="returned no float"):
        fd.check_grads(jnp.argmax, (jnp.ones(2),))
    with pytest.raises(TypeError, match="nothing to differentiate"):
        fd.check_grads(jnp.sin, (1,))
