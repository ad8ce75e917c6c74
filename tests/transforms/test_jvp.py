import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import functad as fd
from tests.transforms.test_pullback import OPERATIONS, Box, random_program


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_agree_with_jax(seed):
    rng = np.random.default_rng(seed)
    program = random_program(rng, OPERATIONS[:-1])

    @jax.jit
    def both(a, b, da, db):
        out, tangent = fd.jvp(lambda p, b: Box(program(p.value, b)), (Box(a), b), (Box(da), db))
        return (out.value, tangent.value), jax.jvp(program, (a, b), (da, db))

    jax.tree.map(assert_allclose, *both(*rng.normal(size=(4, 3)).astype("f")))


def test_none_holds_a_part_constant_even_where_its_slope_is_infinite():
    f = lambda p: p[0] + jnp.sqrt(p[1])
    assert fd.jvp(f, ([1.0, 0.0],), ([2.0, None],)) == (1.0, 2.0)
    assert fd.jvp(f, ([1.0, 0.0],), (None,)) == (1.0, 0.0)


def test_a_gradient_or_the_primal_is_a_valid_tangent():
    p = {"w": 3.0, "n": 2, "ids": jnp.arange(2)}
    f = lambda p: {"y": p["w"] ** p["n"], "ids": p["ids"], "name": "y"}
    assert fd.jvp(f, [p], [p])[1] == {"y": 18.0, "ids": None, "name": None}
    assert fd.jvp(f, [p], [fd.grad(lambda p: f(p)["y"])(p)])[1]["y"] == 36.0


def test_it_nests_and_returns_aux():
    product = lambda x: fd.jvp(fd.grad(lambda p: p.value**3), (Box(x),), (Box(1.0),))[1].value
    assert fd.jit(fd.vmap(product))(jnp.arange(3.0)).tolist() == [0, 6, 12]
    assert fd.jvp(lambda x: (2 * x, Box(x)), (1.0,), (1.0,), has_aux=True) == (2, 2, Box(1.0))


@pytest.mark.parametrize(
    ("tangents", "error", "message"),
    [
        ((Box(jnp.ones(3)),), ValueError, r"tangents\[0\].value \(for p.value\) is float32\[3\]"),
        ((Box(jnp.ones(2, int)),), TypeError, r"p.value\) is int32\[2\].*astype"),
        (([1.0],), ValueError, "should be a Box"),
        (Box(jnp.ones(2)), TypeError, r"\(x,\), \(tangent,\)"),
    ],
)
def test_bad_tangents_are_named(tangents, error, message):
    with pytest.raises(error, match=message):
        fd.jvp(lambda p: p.value, (Box(jnp.ones(2)),), tangents)
