"""`fd.scan` against `lax.scan`, and any derivative of a loop, in bounded memory."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import functad as fd
from functad import seq
from tests.loops.test_loop import LABEL, MODES, W, X, close, mixed, scan


@settings(max_examples=8)
@given(
    st.integers(0, 14), st.none() | st.integers(1, 6), st.booleans(), st.sampled_from([1, 3, True])
)
def test_gradients_and_hessian_products_match_lax_scan(steps, checkpoints, reverse, unroll):
    xs = {"a": np.cos(np.arange(2.0 * steps, dtype="f4")).reshape(steps, 2), "n": np.arange(steps)}

    def derivatives(scan, **options):
        def loss(w, first, a):
            body = lambda c, x: (jnp.sin(w[0] * c + x["a"]), {"y": w[1] * c * x["n"], "up": c > 0})
            last, ys = scan(body, first, xs | {"a": a}, reverse=reverse, unroll=unroll, **options)
            return jnp.sum(last**2) + jnp.sum(jnp.where(ys["up"], ys["y"] ** 2, 0)) / 50

        args, gradient = (W, X[:2], xs["a"]), jax.grad(loss, (0, 1, 2))
        return jax.jvp(gradient, args, args)

    close(
        *jax.jit(lambda: (derivatives(fd.scan, checkpoints=checkpoints), derivatives(lax.scan)))(),
        2e-4,
    )


@dataclasses.dataclass
class Reading:
    value: float
    count: int = 0
    unit: str = "V"


def test_structs_and_python_numbers():
    body = lambda c, x: (Reading(c.value + x.value, c.count + 1), Reading(c.value, 7, x.unit))
    last, ys = fd.scan(body, Reading(0.0), Reading(jnp.arange(3.0), 1, "mV"))
    assert (last.value, last.count) == (3, 3)
    assert (ys.value.tolist(), ys.count.tolist(), ys.unit) == ([0, 0, 1], [7] * 3, "mV")
    assert fd.scan(lambda c, _: (2 * c, c), 1, length=3)[1].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("body", "xs", "options", "error", "message"),
    [
        (lambda c, x: c, X, {}, TypeError, r"pair \(state, y\)"),
        (None, None, {}, ValueError, "give length"),
        (None, {"a": X, "b": X[1:]}, {}, ValueError, r"xs\['a'\] gives 7 and xs\['b'\] gives 6"),
        (None, X, {"length": 3}, ValueError, "length gives 3"),
        (None, [1.0, 2.0], {}, ValueError, r"xs\[0\] is 1.0.*no first axis"),
        (None, fd.pack([1.0]), {}, ValueError, "seq.scan"),
        (None, X, {"unroll": -1}, ValueError, "unroll is -1"),
    ],
)
def test_bad_calls(body, xs, options, error, message):
    with pytest.raises(error, match=message):
        fd.scan(body, 0.0, xs, **options)


def test_a_linear_loop_with_a_counter_transposes():
    def f(x, scan):
        step = lambda s, u: ((s[0] + 1, s[1] * jnp.cos(s[0]) + u), s[1])
        (count, last), ys = scan(step, (0.0, x[0]), x)
        return ys + count * last

    close(*(jax.linear_transpose(lambda x, s=s: f(x, s), X)(X) for s in (fd.scan, lax.scan)))


@MODES
def test_third_derivatives(checkpoints):
    power = lambda a: fd.loop(lambda i, x: a * x, 1.0, 6, checkpoints=checkpoints)
    assert jax.jit(jax.grad(jax.jacfwd(jax.grad(power))))(2.0) == 6 * 5 * 4 * 8


def test_second_derivatives_through_bits_are_right_or_refused():
    hessian = lambda n, **options: jax.jit(
        jax.hessian(lambda *a: mixed(fd.loop, *a, 4, **options), n)
    )(W, X)
    close(hessian(0, bits=LABEL), hessian(0), 1e-4)
    with pytest.raises(NotImplementedError, match="Leave out bits"):
        hessian(1, bits=LABEL)


@pytest.mark.parametrize(("how", "states"), [("jvp", 12), ("jacfwd", 12), ("hvp", 250)])
def test_memory_does_not_follow_the_steps(how, states):
    x = jnp.ones(4096)
    checkpoints = 8 if how == "hvp" else None
    f = lambda a: fd.loop(lambda i, x: jnp.sin(a * x), x, 900, checkpoints=checkpoints).sum()
    along = lambda f: lambda a: fd.jvp(f, (a,), (1.0,))[1]
    run = {"jvp": along(f), "jacfwd": fd.jacfwd(f), "hvp": along(fd.grad(f))}[how]
    assert (
        jax.jit(run).lower(0.9).compile().memory_analysis().temp_size_in_bytes < states * x.nbytes
    )


def test_a_leaf_that_no_derivative_reads_is_not_kept():
    f = lambda x: fd.loop(lambda i, y: 0.5 * y + jnp.roll(x, i), x, 100)
    assert sum(np.size(r) for r in jax.tree.leaves(jax.vjp(f, X)[1])) <= X.size


def test_rows_in_a_checkpointed_loop_cost_each_step_its_own():
    def work(steps):
        ids = jnp.arange(steps) % 50
        loss = lambda t: fd.loop(
            lambda i, s: jnp.sin(s + t[ids[i]]), t[0], steps, checkpoints=4
        ).sum()
        compiled = jax.jit(fd.grad(loss, sparse=True)).lower(jnp.ones((50, 64))).compile()
        return compiled.cost_analysis()["flops"]  # It counts the body of a loop once.

    assert work(2000) - work(1000) < 1000 * 64 * 4  # Merging the rows, and no sum of them a step.


def test_a_backward_rule_may_close_over_a_traced_value():
    def gradient(scale):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
        return jax.grad(lambda x: fd.loop(lambda i, x: same(x), x, 3, checkpoints=2))(1.0)

    assert jax.jit(gradient)(2.0) == 8


def test_a_collective_over_a_vmap_axis():
    f = lambda loop: lambda x: loop(lambda i, y: jnp.sin(y * lax.pmean(y, "n")), x, 3)
    total = lambda x, loop: jax.vmap(f(loop), axis_name="n")(x).sum()
    close(*(jax.grad(total)(X, loop) for loop in (fd.loop, scan)))


def test_a_loop_inside_a_map_over_lists():
    def one(w, xs):
        body = lambda i, s: jnp.sin(s + seq.sum(seq.map(lambda x: w * s * x, xs)))
        return fd.loop(body, 1.0, 3, checkpoints=2)

    total = lambda w, xss: seq.sum(seq.map(lambda xs: one(w, xs) * fd.grad(one)(w, xs), xss))
    lists = [[1.0, 2.0], [], [0.5, -1.0, 3.0]]
    close(*(fd.jit(fd.value_and_grad(total))(0.3, xss) for xss in (fd.pack(lists), lists)), 1e-4)


def test_a_reference_in_the_body():
    seen = jax.new_ref(0.0)

    def body(i, x):
        seen[...] += x
        return 2 * x

    assert (fd.loop(body, 1.0, 3), seen[...]) == (8, 7)


@MODES
def test_export_with_symbolic_shapes(checkpoints):
    def gradient(w, xs, scan, **options):
        body = lambda c, x: (jnp.sin(w * c + x), c)
        return jax.grad(lambda xs: scan(body, xs[0], xs, **options)[1].sum())(xs)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, n"), "float32")
    ours = jax.jit(lambda xs: gradient(0.9, xs, fd.scan, checkpoints=checkpoints))
    exported = jax.export.export(ours)(shape)
    for xs in (X[:1, None], np.outer(X, W)):
        close(exported.call(xs), gradient(0.9, xs, lax.scan))


def test_an_equal_loop_compiles_once(caplog):
    with jax.log_compiles():
        for a in (2.0, 3.0):
            fd.loop(lambda i, x, a=jnp.float32(a): jax.nn.relu(a * x - 5), X, 11)
    assert caplog.text.count("Compiling jit(functad_loop)") == 1
