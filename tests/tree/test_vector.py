import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import functad as fd
from tests.tree.structs import Child, Plain

FLOATS = ["float8_e4m3fn", "bfloat16", "float16", "float32", "complex64"]


def test_ravel_lists_the_floats_in_order_and_keeps_the_rest():
    tree = {"z": Child(jnp.ones((1, 2)), 4), "ids": np.arange(2), "a": 3.0, "none": None}
    vector, unravel = fd.tree.ravel(tree)
    assert vector.tolist() == [1, 1, 3]
    back = unravel(np.array([5.0, 6.0, 7.0]))
    assert (back["z"].w.tolist(), back["z"].n, back["a"]) == ([[5, 6]], 4, 7)
    assert back["ids"] is tree["ids"] and back["a"].weak_type and not back["z"].w.weak_type
    assert fd.tree.ravel([None, 2])[0].shape == (0,)
    with pytest.raises(ValueError, match=r"float32\[2\].*3 floats"):
        unravel(np.ones(2))
    with pytest.raises(TypeError, match="complex"):
        unravel(np.ones(3, "complex64"))


@pytest.mark.parametrize("first", FLOATS)
def test_every_dtype_alone_and_mixed_is_exact_and_summed_in_float32(first):
    rng = np.random.default_rng(0)
    for second in (first, FLOATS[FLOATS.index(first) - 1]):
        values = rng.uniform(1, 2, (2, 3000)) + 1j
        tree = [
            (x if d == "complex64" else x.real).astype(d)
            for x, d in zip(values, (first, second), strict=True)
        ]
        exact = np.concatenate([x.astype(complex) for x in tree])
        vector, back, square, norm = fd.jit(lambda tree: measure(tree))(tree)
        np.testing.assert_array_equal(np.asarray(vector).astype(complex), exact)
        assert [x.dtype for x in back] == [first, second]
        assert all(np.array_equal(x, y) for x, y in zip(back, tree, strict=True))
        np.testing.assert_allclose([square, norm**2], np.vdot(exact, exact), rtol=1e-4)


def measure(tree):
    vector, unravel = fd.tree.ravel(tree)
    return vector, unravel(vector), fd.tree.vdot(tree, tree), fd.tree.norm(tree)


def test_scipy_minimises_a_struct():
    loss = lambda p: jnp.sum((p.w - 2) ** p.n)
    start, unravel = fd.tree.ravel(Child(jnp.zeros(2), 2))
    both = fd.jit(fd.value_and_grad(lambda vector: loss(unravel(vector))))
    found = scipy.optimize.minimize(both, start, jac=True)
    np.testing.assert_allclose(unravel(found.x).w, 2, atol=1e-3)


def test_rows_count_as_their_dense_form_and_build_no_table():
    rng = np.random.default_rng(0)
    parts = [(rng.integers(-1, 7, 5), rng.normal(size=(5, 2)) + 1j) for _ in range(2)]
    dense = rng.normal(size=(6, 2)).astype("complex64")

    @fd.jit
    def products(parts):
        a, b = (fd.Rows(*part, (6, 2)) for part in parts)
        pairs = [(a, b), (a, dense), (dense, b)]
        found = [fd.tree.vdot([x, 2.0], [y, None]) for x, y in pairs] + [fd.tree.norm(Plain(a))]
        return found, fd.tree.ravel(a)[0], b.todense()

    found, a, b = products(parts)
    wanted = [np.vdot(a, b), np.vdot(a, dense), np.vdot(dense, b), np.linalg.norm(a)]
    np.testing.assert_allclose(found, wanted, rtol=1e-5)

    huge = lambda ids, values: fd.Rows(ids, values, (10**8, 2))
    program = jax.make_jaxpr(
        lambda: (fd.tree.vdot(*(huge(*p) for p in parts)), fd.tree.norm(huge(*parts[0])))
    )()
    assert f"[{10**8}" not in str(program)


def test_vdot_skips_none_and_names_a_mismatch():
    assert fd.tree.vdot([None, [2.0], 3.0], [1.0, None, 5.0]) == 15
    with pytest.raises(ValueError, match=r"a\.w is float32\[2\], but b\.w is float32\[1\]"):
        fd.tree.vdot(Plain(jnp.ones(2)), Plain(jnp.ones(1)))
