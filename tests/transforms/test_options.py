"""JAX's options and further transforms give JAX's results, on structs as on arrays."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.custom_derivatives import SymbolicZero

import functad as fd
from tests.tree.structs import Child, Plain

X = np.array([0.5, 1.0, 2.0], "float32")
Z = X + 1j
IDS = np.array([2, 0])


def scaled_sine(lib, **options):
    f = lib.custom_vjp(lambda fn, x, scale: scale * fn(x), **options)
    f.defvjp(
        lambda fn, x, scale: (f(fn, x, scale), x), lambda fn, scale, x, g: (g * scale * fn(x),)
    )
    return f


def doubled_slope(lib):
    f = lib.custom_jvp(lambda n, p: {"y": p["x"] ** n, "ids": p["ids"]}, nondiff_argnames=["n"])

    @f.defjvp
    def rule(n, primals, tangents):
        zero = np.zeros(IDS.shape, jax.dtypes.float0)
        return f(n, *primals), {"y": 2 * n * tangents[0]["x"], "ids": zero}

    return lambda x: f(3, {"x": x, "ids": IDS})["y"]


def by_terms(lib):
    f = lib.custom_jvp(lambda x, y: x * y)
    f.defjvps(lambda t, out, x, y: 2 * t * out, None)
    return f


def mixed_precision(lib):
    f = lib.custom_vjp(lambda x: x.astype("float32").sum())
    f.defvjp(lambda x: (f(x), None), lambda _, g: (g * X,), optimize_remat=True)
    return f


def forward_only(x):
    f = jax.custom_batching.custom_vmap(jnp.sin)
    f.def_vmap(lambda _, batched, x: (jnp.sin(x), batched[0]))
    return f(x)


def branch(x, rate, mode="a"):
    return x * rate if rate > 0 and mode == "a" else -x


PROGRAMS = {
    "static_argnums": lambda lib: lib.jit(branch, static_argnums=(1, -1))(X, 2.0, "b"),
    "static by the other way": lambda lib: lib.jit(branch, static_argnames="rate")(X, 2.0),
    "static keyword": lambda lib: lib.jit(static_argnums=1)(branch)(X, rate=-1.0),
    "compiled without statics": lambda lib: (
        lib.jit(branch, static_argnums=1).lower(X, 2.0).compile()(X)
    ),
    "token": lambda lib: lib.jit(lambda x, token: (x, token))(X, jax.lax.create_token())[0],
    "holomorphic": lambda lib: lib.value_and_grad(lambda z: jnp.sum(z**3), holomorphic=True)(Z),
    "holomorphic jacrev": lambda lib: lib.jacrev(lambda z: z * z[0], holomorphic=True)(Z),
    "holomorphic hessian": lambda lib: lib.hessian(lambda z: z**3, 0, False, True)(1j),
    "allow_int": lambda lib: lib.grad(lambda p: p[0][p[1]].sum() * p[2], allow_int=True)(
        (X, IDS, 2)
    ),
    "allow_int jacrev": lambda lib: lib.jacrev(lambda x, i: x[i], (0, 1), allow_int=True)(X, IDS),
    "empty argument": lambda lib: lib.grad(lambda a, b: b.sum(), (0, 1))({}, X),
    "weak jacobian": lambda lib: lib.jacfwd(lambda x: x)(1.0) * jnp.bfloat16(1),
    "forward only": lambda lib: lib.jacfwd(forward_only)(X),
    "axis_name": lambda lib: lib.vmap(lambda x: x / jax.lax.psum(x, "i"), axis_name="i")(X),
    "axis_size": lambda lib: lib.vmap(lambda: jax.lax.axis_index("i"), (), 0, "i", 3)(),
    "nondiff_argnums": lambda lib: lib.grad(scaled_sine(lib, nondiff_argnums=(0, 2)), 1)(
        jnp.sin, 1.0, 2.0
    ),
    "nondiff_argnames": lambda lib: lib.grad(scaled_sine(lib, nondiff_argnames=("fn", "scale")), 1)(
        jnp.sin, 1.0, scale=2.0
    ),
    "wider gradient": lambda lib: lib.grad(mixed_precision(lib))(X.astype("bfloat16")),
    "custom_jvp": lambda lib: lib.jvp(doubled_slope(lib), (X,), (X,)),
    "custom_jvp in reverse": lambda lib: lib.jit(lib.jacrev(doubled_slope(lib)))(X),
    "defjvps": lambda lib: lib.hessian(by_terms(lib), (0, 1))(2.0, 3.0),
    "checkpoint": lambda lib: lib.grad(
        lib.checkpoint(branch, static_argnums=1, prevent_cse=(False,))
    )(1.0, 2.0),
    "linearize": lambda lib: lib.jit(lambda f: f(X, 2.0))(
        lib.linearize(lambda x, y: [x * y, jnp.sin(x)], X, 1.0)[1]
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_jax_program_gives_the_same_result(name):
    found, wanted = (PROGRAMS[name](lib) for lib in (fd, jax))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if x.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(np.asarray(x, complex), np.asarray(y, complex), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fd.jit(branch, static_argnums=3), "static_argnums has 3.*takes 3"),
        (lambda: fd.jit(branch, donate_argnames="y"), "donate_argnames has 'y'"),
        (lambda: fd.jit(branch, static_argnums=0, donate_argnames="x"), "both static and donated"),
        (lambda: fd.jit(branch, static_argnums=0)(X, 1), "x is static.*unhashable"),
        (lambda: fd.jit(branch, in_shardings=(None,))(X, 1), "2 positional"),
        (lambda: fd.grad(lambda p: p.w, holomorphic=True)(Plain(1.0)), r"p\.w must be complex"),
        (lambda: fd.grad(jnp.abs, holomorphic=True)(1j), "complex scalar loss"),
        (lambda: fd.jacfwd(jnp.abs, holomorphic=True)(1j), "result must be complex"),
        (lambda: fd.vmap(lambda x: x, axis_size=2)(X), "3 for x and 2 in axis_size"),
        (lambda: fd.custom_jvp(jnp.sin)(X), r"sin\.defjvp"),
    ],
)
def test_a_bad_option_is_named(call, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call()


def test_shardings_and_donation_are_given_by_struct():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    split, whole = (jax.sharding.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    f = fd.jit(
        lambda rate, p, x: Plain([p.w * rate, p.w + x, "name"]),
        static_argnums=0,
        donate_argnames="p",
        in_shardings=(Child(split), None),
        out_shardings=Plain([whole, split, None]),
    )
    assert f.lower(2.0, Child(np.ones(4)), 1.0).compile().input_shardings[0][0] == split
    w = jnp.ones(4, device=split)
    out = f(2.0, Child(w), 1.0)
    assert [x.sharding for x in out.w[:2]] == [whole, split] and out.w[2] == "name"
    assert out.w[0].tolist() == [2] * 4 and w.is_deleted()


def test_symbolic_zeros_reach_the_rules_of_a_struct():
    seen = []
    reverse = fd.custom_vjp(lambda p: Plain([p.w[0], p.w[1]]))

    def fwd(p):
        seen.append([x.perturbed for x in p.w])
        return Plain([x.value for x in p.w]), None

    def bwd(_, g):
        seen.append([type(x) is not SymbolicZero for x in g.w])
        return (g,)

    def rule(primals, tangents):
        seen.append([type(x) is not SymbolicZero for x in tangents[0].w])
        return primals[0], tangents[0]

    forward = fd.custom_jvp(lambda p: p)
    reverse.defvjp(fwd, bwd, symbolic_zeros=True)
    forward.defjvp(rule, symbolic_zeros=True)
    for f in (reverse, forward):
        assert fd.grad(lambda x, f=f: 3 * f(Plain([x, 1.0])).w[0])(2.0) == 3
    assert seen == [[True, False]] * 3


def test_a_traced_argument_may_be_one_that_is_not_differentiated():
    gradient = fd.jit(fd.grad(scaled_sine(fd, nondiff_argnums=(0, 2)), (1, 2)))(jnp.exp, 0.0, 2.0)
    assert gradient == (2, 0)


def test_checkpoint_stores_only_its_inputs_and_traces_once():
    traces = []

    def layer(p, unhashable=None):
        traces.append(1)
        return Child(jnp.sin(jnp.sin(p.w)) * p.n, p.n)

    def residuals(f):
        return len(jax.tree.leaves(jax.vjp(lambda w: f(f(Child(w))).w, X)[1]))

    assert residuals(fd.checkpoint(layer)) == 2 and len(traces) == 1
    assert residuals(layer) > 2
    found = fd.checkpoint(layer, static_argnames="unhashable")(Child(0.5), [X])
    assert found.w == pytest.approx(float(layer(Child(0.5)).w))


def test_eval_shape_gives_a_template():
    init = lambda key, n: Child(jax.random.normal(key, (n, 2)), n)
    like = fd.eval_shape(init, jax.random.key(0), n=10**9)
    assert (like.w.shape, like.w.dtype, like.n) == ((10**9, 2), "float32", 10**9)
    assert fd.jit(lambda p: p.w.sum(0)).eval_shape(like).shape == (2,)


def test_linearize_runs_once_and_leaves_parts_out():
    calls = []
    f = lambda p: calls.append(1) or (Child(jnp.sqrt(p[0]) + p[1] ** 2), "aux")
    out, derivative, aux = fd.linearize(f, [0.0, 3.0], has_aux=True)
    assert (out, aux) == (Child(9.0), "aux")
    assert derivative([None, 2.0]) == Child(12.0, None) and len(calls) == 1


def test_a_rebuilt_equinox_module_can_be_transformed():
    class Shift(eqx.Module):
        by: int = eqx.field(static=True, default=1)

        def __init__(self):
            pass

        def __call__(self, x):
            return x + self.by

    rebuilt = jax.tree.map(lambda x: x, Shift())
    assert fd.vmap(fd.grad(rebuilt))(X).tolist() == [1, 1, 1] and fd.jit(rebuilt)(1.0) == 2


def reverse_only(lib):
    def my_clip(x):
        return x

    f = lib.custom_vjp(my_clip)
    f.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    return f


FORWARD = {
    "jvp": lambda f: fd.jvp(f, (X,), (X,)),
    "jacfwd": lambda f: fd.jacfwd(f)(X),
    "linearize": lambda f: fd.linearize(f, X)[1](X),
}


@pytest.mark.parametrize("lib", [fd, jax])
@pytest.mark.parametrize("name", FORWARD)
def test_forward_mode_names_a_function_with_only_a_reverse_rule(name, lib):
    f = reverse_only(lib)
    in_scan = lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0]
    for call in (
        lambda: FORWARD[name](lambda x: 2 * f(x)),
        lambda: FORWARD[name](jax.jit(in_scan)),
        jax.jit(lambda: FORWARD[name](lambda x: f(x))),
    ):
        with pytest.raises(
            TypeError, match=r"through my_clip, called at .*test_options.*custom_jvp"
        ):
            call()


def test_forward_mode_names_the_rule_if_python_branches():
    f = reverse_only(fd)
    with pytest.raises(TypeError, match=r"test_options.*backward rule is my_clip_bwd"):
        fd.jvp(lambda x: f(x) if x > 0 else x, (1.0,), (1.0,))


def test_a_forward_derivative_that_is_only_transposed_may_hold_a_reverse_rule():
    inner = reverse_only(fd)
    outer = fd.custom_jvp(lambda x: x)
    outer.defjvp(functools.partial(fd.jvp, inner))
    assert fd.jit(fd.grad(outer))(1.0) == 0.5
    assert jax.linear_transpose(fd.linearize(inner, 1.0)[1], 1.0)(1.0) == (0.5,)


def squares(p):
    return Child(jnp.sin(p.w) * p.w.shape[0] ** p.n)


def loss(p):
    return jnp.sum(squares(p).w ** 2)


def one_step(w):
    tx = fd.optimizer(optax.adam(0.1))
    return fd.train_step(loss, tx)(Child(w), tx.init(Child(w)))[0]


EXPORTED = {
    "jit": lambda w: fd.jit(lambda p, n: p.w.reshape(n, 1))(Child(w), w.shape[0]),
    "grad": lambda w: fd.grad(fd.checkpoint(loss))(Child(w)),
    "vmap": lambda w: fd.vmap(lambda x, p: x * p.w, (0, None), axis_size=w.shape[0])(w, Child(w)),
    "jvp": lambda w: fd.jvp(squares, (Child(w),), (Child(w),)),
    "linearize": lambda w: fd.linearize(squares, Child(w))[1](Child(w)),
    "batch": lambda w: fd.vjp(squares, Child(w))[1].batch(Child(jnp.outer(w, w))),
    "jacrev": lambda w: fd.jacrev(squares)(Child(w)),
    "jacfwd in chunks": lambda w: fd.jacfwd(squares, chunk_size=2)(Child(w)),
    "hessian": lambda w: fd.hessian(lambda a: loss(Child(a[0] * w + a[1])))(w.sum() * X),
    "custom rules": lambda w: fd.grad(lambda w: by_terms(fd)(reverse_only(fd)(w), w).sum())(w),
    "eval_shape": lambda w: jnp.ones(fd.eval_shape(squares, Child(w)).w.shape),
    "ravel": lambda w: fd.tree.ravel([w, 1.0, w])[1](jnp.arange(2 * w.shape[0] + 1, dtype=float)),
    "train_step": one_step,
}


@pytest.mark.parametrize("name", EXPORTED)
def test_export_with_a_symbolic_size(name):
    f = fd.jit(lambda w: fd.tree.leaves(EXPORTED[name](w)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    found = jax.export.export(f)(spec).call(X)
    for x, y in zip(found, f(X), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4)
