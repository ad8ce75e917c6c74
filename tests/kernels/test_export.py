"""A stencil that is exported with symbolic shapes serves every size."""

import jax
import jax.numpy as jnp
import pytest
from jax import export

import functad as fd
from functad.codegen import Unsupported
from tests.kernels.reference import assert_close, indexed, normal


def cell(p, w, index):
    return jnp.tanh((w[0, 2] - w[2, 1] + w.mean((0, 1))) @ p) * w[1, 1, 0] + index[1]


@pytest.mark.parametrize(
    ("weights", "field", "boundary", "sizes"),
    [
        ("2, 2", "1, h, w, 2", ("wrap", (1.5, "reflect")), [(1, 5, 3, 2), (1, 1, 4, 2)]),
        ("2, 2", "b, 3, 4, 2", "edge", [(2, 3, 4, 2)]),
        ("c, 2", "b, h, 4, c", "symmetric", [(2, 3, 4, 3)]),
    ],
    ids=["grid", "batch", "channels"],
)
def test_value_and_gradient(weights, field, boundary, sizes):
    def step(f):
        loss = lambda p, x: (jax.vmap(f, (None, 0))(p, x) ** 2).sum()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    ours, reference = map(step, indexed(cell, (1, 1), boundary))
    specs = export.symbolic_args_specs((normal(2, 2), normal(*sizes[0])), (weights, field))
    exported = export.export(ours)(*specs)
    for size in sizes:
        args = normal(size[-1], 2), normal(*size)
        assert_close(exported.call(*args), reference(*args))


def test_a_kernel_for_fixed_sizes_says_so():
    f = jax.jit(fd.stencil(lambda _, w: w[0], radius=(1,), backend="pallas"))
    with pytest.raises(Unsupported, match=r'symbolic.*backend="auto"'):
        export.export(f)(None, jax.ShapeDtypeStruct(export.symbolic_shape("n"), "float32"))
