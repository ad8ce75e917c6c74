"""What `fd.stencil` promises: values, gradients, errors, and when it compiles."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad.core import equations, evaluate
from functad.kernels._primitive import stencil_p, stencil_vjp_p
from tests.kernels.reference import (
    BACKENDS,
    assert_close,
    check,
    normal,
    plain,
    value_and_gradients,
)

both_backends = pytest.mark.parametrize("backend", BACKENDS)


def smooth(p, w):
    return jnp.tanh(p * w[0] + w[1] * w[2])


@both_backends
def test_five_cells_each_add_three_shared_parameters(backend):
    f = fd.stencil(lambda p, w: w[0] + p[0] + p[1] + p[2], radius=(0,), backend=backend)
    assert fd.grad(lambda p: f(p, np.zeros(5)).sum())(np.ones(3)).tolist() == [5, 5, 5]


@both_backends
def test_a_local_that_is_overwritten_in_a_loop(backend):
    @fd.stencil(radius=(0,), backend=backend)
    def f(a, w):
        return jax.lax.fori_loop(0, 3, lambda _, s: a * s + 1, w[0])

    assert fd.value_and_grad(lambda a: f(a, np.zeros(1))[0])(0.5) == (1.75, 2)


@both_backends
def test_max_follows_the_larger_side(backend):
    f = fd.stencil(lambda _, w: jnp.maximum(w[0], -2 * w[0]), radius=(0,), backend=backend)
    assert fd.grad(lambda x: f(None, x).sum())(np.array([1.0, -1.0])).tolist() == [1, -2]


@both_backends
def test_log_of_positive_data_on_a_grid_that_fits_no_block(backend):
    cell = lambda p, w: jnp.log(p * w[0, 1]) * jnp.log(w[2, 2])
    check(cell, 2.0, 1 + normal(7, 11) ** 2, radius=(1, 1), boundary="edge", backend=backend)


def test_the_checker_objects_to_a_wrong_gradient():
    calls = iter([jax.lax.stop_gradient, lambda x: x])
    with pytest.raises(AssertionError):
        check(lambda p, w: p * next(calls)(w[0]), 2.0, normal(4), radius=(1,))


def test_structs_go_in_and_come_out():
    @dataclasses.dataclass
    class Params:
        gain: float
        power: int
        unused: np.ndarray

    @fd.stencil(radius=0, ndim=2)
    def f(p, w):
        assert w.shape == (1, 1, 2)
        x = w[0, 0]
        return types.SimpleNamespace(y=p.gain * x**p.power, top=x.argmax(), up=x[0] > 0, tag="a")

    p, x = Params(2.0, 2, np.ones(3)), normal(3, 4, 2)
    out = f(p, x)
    assert_close([out.y, out.top, out.up], [2 * x**2, jnp.argmax(x, -1), x[..., 0] > 0])
    assert out.tag == "a"
    gradient = fd.jit(fd.grad(lambda p: f(p, x).y.sum()))(p)
    assert (gradient.power, gradient.unused.tolist()) == (None, [0, 0, 0])
    assert gradient.gain == pytest.approx((x**2).sum())


def test_closed_over_values_get_gradients():
    def model(make):
        return lambda a, x: make(lambda _, w: smooth(a[0], w) * a[1], radius=(1,))(None, x)

    got, want = (value_and_gradients(model(m))(normal(2), normal(6)) for m in (fd.stencil, plain))
    assert_close(got, want)


def test_a_changed_closure_is_never_stale():
    box = types.SimpleNamespace(k=2.0)
    f, x = fd.stencil(lambda _, w: box.k * w[0], radius=(0,)), np.ones(2)

    def total(k):
        box.k = k
        return f(None, x).sum()

    assert [total(2.0), total(3.0), total(np.float32(4)), jax.grad(total)(1.0)] == [4, 6, 8, 2]


def test_cells_that_differ_only_in_a_custom_derivative_stay_apart():
    def slope(k):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda xs, ts: (xs[0], k * ts[0]))
        f = fd.stencil(lambda _, w: same(w[0]), radius=(0,))
        return jax.grad(lambda x: f(None, x)[0])(np.ones(1))[0]

    assert [slope(2.0), slope(3.0)] == [2, 3]


def test_calling_again_compiles_nothing(caplog):
    def loss(p, x):  # Even a stencil that is made anew, around a new value.
        return fd.stencil(lambda _, w: jax.nn.relu(smooth(p, w)), radius=(1,))(None, x).sum()

    with jax.log_compiles():
        jax.grad(loss, (0, 1))(1.0, normal(9))
        assert "Compiling jit(stencil)" in caplog.text
        caplog.clear()
        jax.grad(loss, (0, 1))(2.0, normal(9, seed=1))
        assert "Compiling" not in caplog.text


def test_only_inputs_are_kept_and_only_wanted_gradients_computed():
    f, x = fd.stencil(lambda p, a, b: (smooth(p, a) * b[0], a[0]), radius=(1,)), normal(8)
    _, pullback = jax.vjp(f, 1.0, x, x)
    assert sum(np.size(r) for r in jax.tree.leaves(pullback)) == 1 + 8 + 8
    jaxpr = jax.make_jaxpr(jax.grad(lambda a: f(1.0, a, x)[0].sum()))(x)
    forward, backward = (e for e in equations(jaxpr) if e.primitive in (stencil_p, stencil_vjp_p))
    assert forward.params["spec"].cell.radius == (1,)
    assert backward.params["spec"].wanted == (False, True, False)
    assert backward.params["spec"].given == (True, False)


def test_one_jaxpr_differentiated_in_several_ways():
    f = fd.stencil(lambda p, w: p * w[0], radius=(0,))
    args = np.float32(3), np.full(1, 2, np.float32)
    traced = jax.make_jaxpr(lambda p, x: f(p, x)[0])(*args)
    run = lambda *args: evaluate(traced, args)[0]
    assert [jax.grad(run, i)(*args).item() for i in (0, 1, 0, 1)] == [2, 3, 2, 3]


def test_an_output_that_is_left_out_cannot_make_nan():
    f = fd.stencil(lambda _, w: (2 * w[0], jnp.sqrt(w[0])), radius=(0,))
    assert jax.grad(lambda x: f(None, x)[0].sum())(np.zeros(2)).tolist() == [2, 2]


def _scanned(f):
    step = jax.checkpoint(lambda x, p: (f(p, x), None))
    return lambda ps, x: jax.lax.scan(step, x, ps)[0]


TRANSFORMS = {
    "fields": (lambda f: jax.vmap(f, (None, 1), 1), (), (5, 3)),
    "parameters": (lambda f: jax.vmap(f, (0, None)), (3,), (5,)),
    "nested": (lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None)), (2,), (3, 5)),
    "empty batch": (lambda f: jax.vmap(f, (None, 0)), (), (0, 5)),
    "scan": (_scanned, (3,), (5,)),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "xla") for name in TRANSFORMS), ("nested", "pallas")]
)
def test_under_other_transforms(name, backend):
    transform, *shapes = TRANSFORMS[name]
    args = [normal(*shape) for shape in shapes]
    ours = transform(fd.stencil(smooth, radius=(1,), backend=backend))
    want = value_and_gradients(transform(plain(smooth, (1,))))(*args)
    assert_close(value_and_gradients(ours)(*args), want)


def test_jacobians_and_gradients_for_each_example():
    def both(f):
        each = jax.vmap(jax.grad(lambda p, x: f(p, x).sum(), (0, 1)), (None, 0))
        return jax.jit(lambda p, x: (fd.jacrev(f, (0, 1))(p, x[0]), each(p, x)))(0.5, normal(3, 5))

    assert_close(both(fd.stencil(smooth, radius=(1,))), both(plain(smooth, (1,))))


def test_an_empty_grid():
    f = fd.stencil(smooth, radius=(1,), boundary="edge")
    out, gradients = value_and_gradients(f)(1.0, np.ones(0))
    assert (out.shape, gradients[0], gradients[1].shape) == ((0,), 0, (0,))


@pytest.mark.filterwarnings("ignore:Pallas cannot compile.*key<")  # On a GPU it falls back.
def test_random_keys_shared_and_as_a_field():
    cell = lambda key, k, w: w[0] * jax.random.normal(k[0]) + jax.random.uniform(key)
    key, x = jax.random.key(0), normal(4)
    args = key, jax.random.split(key, 4), x
    want = jax.jit(jax.vmap(lambda k, w: cell(key, k[None], w[None])))(*args[1:])
    assert_close(fd.stencil(cell, radius=(0,))(*args), want)


def test_a_cell_may_return_a_key():
    keys = jax.random.split(jax.random.key(0), 4)
    f = fd.stencil(lambda _, k: jax.random.fold_in(k[0], 1), radius=(0,), backend="xla")
    assert (f(None, keys) == jax.vmap(jax.random.fold_in, (0, None))(keys, 1)).all()


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert fd.stencil(lambda p, w: p * w[0], radius=(1,))(2.0, np.ones(2)).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 1}, "Add ndim"),
        ({"radius": 1, "ndim": 4}, "1, 2 or 3 axes"),
        ({"radius": (1,) * 4}, "1, 2 or 3 axes"),
        ({"radius": (1, 1), "ndim": 3}, "does not match ndim=3"),
        ({"radius": (1, -1)}, "integers of 0 or more"),
        ({"radius": 1.5, "ndim": 1}, "integers of 0 or more"),
        ({"radius": (1,), "boundary": "mirror"}, "Unknown boundary 'mirror'.*'reflect'"),
        ({"radius": (1,), "backend": "cuda"}, "Unknown backend 'cuda'.*'pallas'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fd.stencil(**options)


def test_bad_calls():
    @fd.stencil(radius=(1, 2), boundary="reflect")
    def f(params, image, labels):
        return image[0, 0] if image[1, 1] > 0 else labels[0, 0]

    class Hidden:
        def __init__(self):
            self.w = np.ones(2)

    x = np.ones((3, 3))
    for args, error, message in [
        ((x,), TypeError, r"no field.*f\(None, x\)"),
        ((None, x, [1.0]), TypeError, r"labels\[0\] is .*first argument"),
        ((None, x, x[:2]), ValueError, r"labels is on the grid \(2, 3\), but image is on \(3, 3\)"),
        ((None, x[0], x), ValueError, "image is float64.3.*too few axes"),
        ((None, x[:, :2], x[:, :2]), ValueError, "too wide.*axis 1.*at most 1"),
        (({"a": Hidden()}, x, x), TypeError, r"params\['a'\] is a .*Hidden"),
        ((None, x, x), TypeError, "in an `if`.*jnp.where"),
    ]:
        with pytest.raises(error, match=message):
            f(*args)
    with pytest.raises(TypeError, match=r"1 field.*what all cells share"):
        fd.stencil(lambda w: w[0], radius=(1,))(None, x)
    with pytest.raises(TypeError, match="side effect"):
        fd.stencil(lambda _, w: jax.debug.print("{}", w), radius=(1,))(None, x)


@pytest.mark.filterwarnings("ignore:Pallas cannot compile.*`stencil`")  # On a GPU it falls back.
def test_a_cell_may_hold_a_loop_or_a_stencil():
    inner = fd.stencil(lambda p, w: p * w[1], radius=np.array([1]))
    cell = lambda p, w: fd.loop(lambda i, s: s * p, inner(p, w)[1], 2)
    f = lambda p: fd.stencil(cell, radius=(1,))(p, jnp.arange(4.0)).sum()
    assert jax.jit(jax.value_and_grad(f))(2.0) == (48, 72)
