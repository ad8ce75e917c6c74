"""A stencil is closed under differentiation, keeps its own rules, and checks its indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import functad as fd
from tests.kernels.reference import assert_close, normal, plain


def cell(p, x, labels):
    return {"y": jnp.tanh(x[0, 1] @ p) * x[2, 0] * (1 + labels[1, 2]), "top": x.argmax()}


def derivatives(f, p, x):
    """Forward mode, and the second derivative by each of the three ways that involve reverse."""
    labels = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]) % 3
    loss = lambda p, x: jnp.sum(abs(f(p, x, labels)["y"]) ** 2)
    gradient, along = jax.grad(loss, (0, 1)), (p[::-1], jnp.cos(x))
    slope = lambda *args: jax.jvp(loss, args, along)[1]
    paired = lambda *args: sum(
        jnp.sum(g * v).real for g, v in zip(gradient(*args), along, strict=True)
    )
    second = [jax.grad(g, (0, 1))(p, x) for g in (slope, paired)]
    return slope(p, x), jax.jvp(gradient, (p, x), along)[1], second


@pytest.mark.parametrize(
    ("boundary", "dtype"), [("zero", "f4"), ("edge", "f4"), ("reflect", "c8"), ("wrap", "f4")]
)
@pytest.mark.filterwarnings("ignore:Pallas cannot compile.*complex")  # On a GPU it falls back.
def test_second_derivatives(boundary, dtype):
    p, x = (
        normal(*shape).astype(dtype) * (1 + 0.3j if dtype == "c8" else 1) / 2
        for shape in ((2, 2), (4, 5, 2))
    )
    real = lambda p, x, labels: (
        cell(p, x, labels) if dtype == "f4" else {"y": x[0, 1] @ p * x[2, 0]}
    )
    both = [make(real, radius=(1, 1), boundary=boundary) for make in (fd.stencil, plain)]
    assert_close(*(jax.jit(lambda p, x, f=f: derivatives(f, p, x))(p, x) for f in both), 2e-4)


def test_a_hessian_beside_a_python_float():
    cube = fd.stencil(lambda p, w: p * w[0] ** 3, radius=(0,))
    hessian = jax.jit(fd.hessian(lambda x: cube(2.0, x).sum()))(normal(3))
    assert_close(hessian, np.diag(12 * normal(3)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_hessian_vector_product(kind):
    soft = lambda p, w: jax.nn.softplus(p * w[0]) * w[2]
    product = lambda f: jax.jit(
        lambda p, x: jax.jvp(jax.grad(lambda *a: f(*a).sum(), (0, 1)), (p, x), (p, x))[1]
    )
    want = product(plain(soft, (1,)))(0.7, normal(12))
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(12), NamedSharding(mesh, jax.P("x")))
        assert_close(product(fd.stencil(soft, radius=(1,)))(0.7, x), want)


def test_a_custom_jvp_keeps_forward_mode_inside_shard_map():
    f = fd.stencil(lambda p, w: fd.decide(p * w[0]) * w[0], radius=(0,))
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    slope = lambda f: jax.jit(jax.jacfwd(f))(0.7, normal(8))
    assert_close(slope(split), slope(lambda p, x: fd.decide(p * x) * x))


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_an_iterative_solve_and_its_gradient(solver):
    skew = 0 if solver == "cg" else 1
    matrix = fd.stencil(lambda a, w: a * w[1] - w[0] - (1 + skew) * w[2], radius=(1,))
    dense = lambda a: a * jnp.eye(6) - jnp.eye(6, k=-1) - (1 + skew) * jnp.eye(6, k=1)
    solve = lambda a, b: getattr(jax.scipy.sparse.linalg, solver)(lambda v: matrix(a, v), b)[0]
    gradient = lambda f: jax.jit(jax.grad(lambda *args: jnp.sum(f(*args) ** 2), (0, 1)))(
        5.0, normal(6)
    )
    assert_close(gradient(solve), gradient(lambda a, b: jnp.linalg.solve(dense(a), b)), 1e-3)


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_stencil_never_runs_the_rule_of_an_equal_one(kind):
    def scaled(settings):
        same = getattr(jax, f"custom_{kind}")(lambda x: x)
        if kind == "vjp":
            same.defvjp(lambda x: (x, None), lambda _, g: (g * settings["by"],))
        else:
            same.defjvp(lambda xs, ts: (xs[0], ts[0] * settings["by"]))
        return fd.stencil(lambda _, w: same(w[0]), radius=(0,))

    settings = {"by": 2.5}
    jax.grad(lambda x: scaled(settings)(None, x).sum())(jnp.ones(3))
    settings["by"] = 7.0
    for size in (3, 4):  # The second compiles afresh.
        both = lambda x: (scaled({"by": 2.5})(None, x) + scaled(settings)(None, x)).sum()
        assert (
            jax.grad(both)(jnp.ones(size))[0] == jax.jit(jax.grad(both))(jnp.ones(size))[0] == 9.5
        )


@pytest.mark.parametrize(
    ("cell", "index"),
    [
        (lambda _, w: w[3, 0], 3),
        (lambda _, w: w[1, -4], -4),
        (lambda _, w: w[np.array([0, 5]), 1].sum(), 5),
        (lambda _, w: w[jnp.arange(3) + 1].sum(), 3),
        (lambda _, w: jnp.sin(w).ravel()[9], 9),
        (lambda _, w: lax.fori_loop(0, 2, lambda i, s: s + w[i, 3], 0.0), 3),
    ],
)
def test_a_constant_index_past_the_window(cell, index):
    with pytest.raises(IndexError, match=f"Index {index} is outside.*test_derivative.py"):
        fd.stencil(cell, radius=(1, 1))(None, normal(4, 4))


def test_clamping_that_is_asked_for_stays():
    f = fd.stencil(lambda _, w: w.at[5].get(mode="clip") + w[np.array([-1])][0], radius=(1,))
    assert f(None, jnp.arange(3.0)).tolist() == [2, 4, 0]


def test_a_huge_window_is_refused_at_once():
    with pytest.raises(ValueError, match="limit is 4,194,304"):
        fd.stencil(radius=500, ndim=3)
