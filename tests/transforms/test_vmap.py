import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import functad as fd
from tests.tree.structs import Child, Plain

X = jnp.arange(6.0).reshape(2, 3)


def test_axes_may_be_structs():
    f = lambda p, k: {"y": p.w[0] * p.w[1] * p.w[2] + k, "same": p.w[1], "n": Child(1.0, "s")}
    mapped = fd.vmap(f, (Plain([1, None, 0]),), {"y": -1, "same": None, "n": 0})
    out = mapped(Plain([X, X[:, 0], 2.0]), k=jnp.arange(3.0))
    np.testing.assert_allclose(out["y"], X * X[:, :1] * 2 + jnp.arange(3.0))
    assert (out["same"].shape, out["n"].w.shape, out["n"].n) == ((2,), (3,), "s")


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_sparse_matrices_go_in_and_come_out(kind):
    stack = fd.vmap(lambda x: Child(kind.fromdense(jnp.diag(x), nse=3), "s"))(X + 1)
    np.testing.assert_array_equal(stack.w.todense(), [np.diag(x) for x in X + 1])
    np.testing.assert_array_equal(fd.vmap(lambda m, x: m.w @ x)(stack, X), X * (X + 1))


def test_unmapped_arguments_pass_untouched():
    thing = [object()]
    assert fd.vmap(lambda x, t: x * (t is thing), (0, None))(X, thing).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("in_axes", "args", "message"),
    [
        (0, (Plain(X), X.T), r"size 2 for a\.w and 3 for b"),
        (0, (Plain(jnp.float32(1)), X), r"a\.w is float32\[\], which has no axis 0"),
        ((0,), (X, X), "2 positional"),
        ((Plain([0]), 0), (Plain([X, X]), X), r"in_axes for a\.w is a list of length 1"),
        (0, ([1.0], 2), "no array"),
    ],
)
def test_bad_axes(in_axes, args, message):
    with pytest.raises(ValueError, match=message):
        fd.vmap(lambda a, b: a, in_axes)(*args)


def test_ragged_points_to_seq_map():
    with pytest.raises(ValueError, match=r"seq\.map"):
        fd.vmap(lambda xs: xs)(fd.pack([1.0, 2.0]))
