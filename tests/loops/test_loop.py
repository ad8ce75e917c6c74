import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import functad as fd
from functad.core import equations, evaluate
from functad.loops._schedule import MAX_STEPS, stride
from tests.sampling import how_many

MODES = pytest.mark.parametrize("checkpoints", [None, 2])


def close(got, want, tol=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol, equal_nan=False)


def scan(body, init, steps, until=None, **_):
    """The reference: `fd.loop` as a `lax.scan`."""

    def step(state, i):
        if until is None:
            return body(i, state), None
        return lax.cond(until(state), lambda: state, lambda: body(i, state)), None

    return lax.scan(step, init, jnp.arange(steps))[0]


def mixed(loop, w, x, steps, limit=None, **options):
    """A state with a float, a bit, a bool, an integer and an untouched leaf."""

    def body(i, s):
        label = fd.decide(jnp.sin(3 * s["x"] + i) + w[0] * jnp.roll(s["label"], 1))
        x = jnp.tanh(w[1] * s["x"] + jnp.where(s["flag"], s["label"], w[2] * s["same"]))
        return dict(s, x=x, label=label, flag=x > 0.3, n=s["n"] + 1)

    init = {"x": x, "label": fd.decide(x), "flag": x > 0, "n": 0, "same": x * x}
    until = None if limit is None else lambda s: s["n"] >= limit
    last = loop(body, init, steps, until=until, **options)
    return jnp.sum(last["x"] ** 2 + last["label"] * last["same"])


W, X = np.float32([0.3, 0.9, -0.6]), np.linspace(-1, 1, 7, dtype="float32")
LABEL = lambda s: s["label"]


@settings(max_examples=how_many(6, 12))
@given(
    st.integers(0, 20),
    st.none() | st.integers(1, 11),
    st.booleans(),
    st.none() | st.integers(0, 21),
)
def test_matches_scan(steps, checkpoints, bits, limit):
    options = {"checkpoints": checkpoints, "bits": LABEL if bits else None}
    f = lambda loop: jax.value_and_grad(
        lambda w, x: mixed(loop, w, x, steps, limit, **options), (0, 1)
    )(W, X)
    close(*jax.jit(lambda: (f(fd.loop), f(scan)))())


@pytest.mark.parametrize("checkpoints", [None, 3, 10])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.sampled
def test_each_example_stops_at_its_own_step(checkpoints, inside):
    limits, xs = np.array([0, 3, 17, 30]), jnp.stack([X, -X, X / 2, X + 0.1])

    def f(loop):
        one = lambda w, x, n: mixed(loop, w, x, 19, n, checkpoints=checkpoints, bits=LABEL)
        if inside:
            return jax.vmap(jax.value_and_grad(one, (0, 1)), (None, 0, 0))(W, xs, limits)
        total = lambda w, xs: jax.vmap(one, (None, 0, 0))(w, xs, limits).sum()
        return jax.value_and_grad(total, (0, 1))(W, xs)

    close(*jax.jit(lambda: (f(fd.loop), f(scan)))())


@MODES
def test_a_stopped_example_leaks_no_nan(checkpoints):
    def f(a, x):
        body = lambda i, x: jnp.sqrt(a * x) ** 2 - 1
        return fd.loop(body, x, 9, until=lambda x: x < 0.5, checkpoints=checkpoints)

    total = lambda a: jax.vmap(f, (None, 0))(a, jnp.array([0.0, 1.0, 4.0])).sum()
    close(jax.grad(total)(1.0), 0 + 1 + (4 + 3 + 2 + 1))


def test_overwriting_in_place():
    f = lambda a: fd.loop(lambda i, a: a.at[i].set(jnp.log(a[i])), a, 3).sum()
    close(fd.grad(f)(jnp.full(3, 2.0)), np.full(3, 0.5))


@MODES
def test_product_with_an_end_known_at_run_time(checkpoints):
    def product(a, n):
        body = lambda i, s: (s[0] * a[i], s[1] + 1)
        return fd.loop(body, (1.0, 0), 100, until=lambda s: s[1] >= n, checkpoints=checkpoints)[0]

    gradient = fd.jit(fd.grad(product))(jnp.array([2.0, 3.0, 4.0]), jnp.array(3))
    assert gradient.tolist() == [12, 8, 6]


@pytest.mark.parametrize("checkpoints", [None, 10])
def test_a_thousand_steps(checkpoints, x64):
    f = lambda x, a: fd.loop(lambda i, x: a * x, x, 1000, checkpoints=checkpoints)
    np.testing.assert_allclose(fd.grad(f, (0, 1))(1.0, 1.001), (2.716924, 2714.21), rtol=1e-6)


def fewest(steps, slots):
    r = next(r for r in range(steps + 1) if math.comb(slots + r, slots) >= steps)
    return r * steps - math.comb(slots + r, slots + 1)


@pytest.mark.parametrize(
    ("steps", "slots", "extra"), [(10, 3, 15), (1000, 10, 3636), (7, 1, 21), (23, 4, 48)]
)
def test_extra_steps_are_the_binomial_minimum(steps, slots, extra):
    log = []
    note = lambda kind, i: jax.debug.callback(lambda i: log.append((kind, int(i))), i, ordered=True)

    @jax.custom_vjp
    def step(i, x):
        note("advance", i)
        return jnp.sin(x)

    def fwd(i, x):
        note("reverse", i)
        return jnp.sin(x), x

    step.defvjp(fwd, lambda x, ct: (None, ct * jnp.cos(x)))
    _, pullback = jax.vjp(lambda x: fd.loop(step, x, steps, checkpoints=slots), 1.0)
    jax.effects_barrier()
    assert log == [("advance", i) for i in range(steps)]
    log.clear()
    pullback(1.0)
    jax.effects_barrier()
    assert [i for kind, i in log if kind == "reverse"] == list(reversed(range(steps)))
    # The schedule's way out to its last checkpoint is shared with the forward pass.
    last_checkpoint = log[0][1]
    assert last_checkpoint + len(log) - steps == extra == fewest(steps, slots)


MOVING_STEPS = {
    "leapfrog": lambda w, i, a, b, c: (jnp.sin(w * a + i) - b / 2, a, c),
    "queue": lambda w, i, a, b, c: (jnp.sin(w * a * c + i) + b / 2, a, b),
    "swap": lambda w, i, a, b, c: (b, a, jnp.sin(w * a + c * b + i)),
    "kept and moved": lambda w, i, a, b, c: (a, a, jnp.sin(w * b * c + i)),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("leapfrog", {}),
        ("leapfrog", {"checkpoints": 6}),
        ("leapfrog", {"checkpoints": 6, "until": lambda s: s[1] >= 9}),
        ("queue", {"checkpoints": 6}),
        ("swap", {"checkpoints": 3}),
        ("kept and moved", {"checkpoints": 6}),
    ],
)
def test_steps_that_move_large_leaves(name, options):
    def last(loop, w, x):
        def body(i, state):
            return MOVING_STEPS[name](w, i, *state[0]), state[1] + 1

        a, b, c = loop(body, (tuple(x), 0), 23, **options)[0]
        return jnp.mean(a * b + c**2)

    x = np.random.default_rng(0).standard_normal((3, 4096), "float32")
    both = jax.value_and_grad(last, (1, 2))
    got, want = jax.jit(lambda x: (both(fd.loop, 0.7, x), both(scan, 0.7, x)))(x)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.parametrize("how", ["vmap", "Auto", "Explicit", "shard_map"])
def test_large_leaves_move_in_a_batch_and_on_a_mesh(how):
    def last(loop, x, **options):
        body = lambda i, s: (jnp.sin(s[0]) * 0.9 - 0.5 * s[1], s[0])
        return jnp.sum(loop(body, (x, 2 * x), 11, **options)[0] ** 2)

    x = np.random.default_rng(0).standard_normal((4, 4096), "float32")
    want = jax.grad(lambda x: last(scan, x))(x)
    gradient = jax.grad(lambda x: last(fd.loop, x, checkpoints=4))
    if how == "vmap":
        got = jax.jit(jax.vmap(gradient))(x)
    else:
        kind = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto)
        with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
            if how == "shard_map":
                gradient = jax.shard_map(gradient, in_specs=jax.P("x"), out_specs=jax.P("x"))
            got = jax.jit(gradient)(jax.device_put(x, jax.P("x")))
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_every_stride_is_optimal():
    cases = [(n, s) for n in range(2, 120) for s in range(2, 9)]
    cases += [(MAX_STEPS, s) for s in (2, 3, 30, 50_000, 10**6, MAX_STEPS - 1)]
    for (n, s), m in zip(
        cases, jax.jit(jax.vmap(stride))(*np.array(cases).T).tolist(), strict=True
    ):
        assert m + fewest(m, s) + fewest(n - m, s - 1) == fewest(n, s), (n, s)


@pytest.mark.parametrize(
    ("options", "bits_a_cell"),
    [
        ({}, 64 * 33),
        ({"bits": lambda s: s[0]}, 64 * 2),
        ({"checkpoints": 8}, 8 * 33),
        ({"checkpoints": 8, "bits": lambda s: s[0]}, 8 * 2),
    ],
)
def test_bytes_kept(options, bits_a_cell):
    def f(a):
        body = lambda i, s: (fd.decide(a * s[0] - s[1] * s[2]), ~s[1], s[2])
        init = jnp.ones((99, 101)), jnp.ones((99, 101), bool), jnp.ones((99, 101))
        return fd.loop(body, init, 64, **options)[0]

    kept = jax.tree.leaves(jax.eval_shape(lambda a: jax.vjp(f, a)[1], 1.0))
    cells = sum(x.size * x.dtype.itemsize for x in kept) * 8 / (99 * 101)
    assert cells == pytest.approx(bits_a_cell + 32, abs=0.1)  # The untouched leaf is kept once.


@MODES
def test_the_program_does_not_grow_with_steps(checkpoints):
    def size(steps):
        f = jax.grad(lambda w: mixed(fd.loop, w, X, steps, checkpoints=checkpoints, bits=LABEL))
        return len(list(equations(jax.make_jaxpr(f)(W))))

    assert size(20) == size(1_000_000)


@dataclasses.dataclass
class State:
    x: jax.Array
    key: jax.Array
    count: int = 0
    total: float = 0
    name: str = "walk"


@MODES
def test_a_dataclass_with_a_key_and_python_numbers(checkpoints):
    def walk(a, loop):
        def body(i, s):
            key, sub = jax.random.split(s.key)
            x = jnp.sin(a * s.x) + jax.random.normal(sub, (3,))
            return State(x, key, s.count + 1, s.total + x.sum())

        last = loop(body, State(jnp.ones(3), jax.random.key(0)))
        return last.total, last

    def python(body, s):
        for i in range(4):
            s = body(i, s)
        return s

    ours = lambda body, s: fd.loop(body, s, 9, checkpoints=checkpoints, until=lambda s: s.count > 3)
    (got, last), (want, _) = (fd.jit(fd.grad(walk, has_aux=True))(0.7, f) for f in (ours, python))
    close(got, want)
    assert (last.count.item(), last.name) == (4, "walk")


def test_dict_order_and_numbers_returned_by_the_body():
    init = {"a": jnp.ones((), "bfloat16"), "b": 1.0}
    last = fd.loop(lambda i, s: {"b": s["b"] + s["a"], "a": 2}, init, 3)
    assert list(last) == ["a", "b"]
    assert (last["b"].item(), last["b"].dtype) == (6, jnp.bfloat16)


def test_loops_nest():
    def f(a, loop):
        inner = lambda i, x: loop(lambda j, y: jnp.sin(a * y + i * j), x, 5, checkpoints=2)
        return loop(inner, a, 6, checkpoints=3)

    close(*jax.jit(lambda a: [jax.grad(f)(a, loop) for loop in (fd.loop, scan)])(0.8))


def test_inside_scan_and_checkpoint():
    def f(w, loop):
        part = jax.checkpoint(lambda x: mixed(loop, w, x, 5, checkpoints=2, bits=LABEL))
        return lax.scan(lambda x, _: (x * jnp.cos(part(x)), None), X, length=2)[0].sum()

    close(*jax.jit(lambda w: [jax.grad(f)(w, loop) for loop in (fd.loop, scan)])(W), 2e-4)


def test_idle_leaves_are_left_out_of_the_pullback():
    def f(a):
        def body(i, s):
            steep = jnp.sqrt(s[0] - s[0])
            opaque = jax.pure_callback(np.cos, jax.ShapeDtypeStruct((), "float32"), s[2])
            return s[0] * a + s[2], steep, opaque

        return fd.loop(body, (1.0, 0.0, 0.0), 2)[0]

    assert fd.grad(f)(3.0) == 6


def test_a_derivative_that_takes_several_steps_to_arrive():
    f = lambda a: fd.loop(lambda i, s: (s[1], s[2], s[3], a * a), (0.0,) * 4, 4)[0]
    assert fd.grad(f)(3.0) == 6


def test_one_jaxpr_is_differentiated_in_each_argument_by_turns():
    f = lambda w, x: fd.loop(lambda i, y: y * w, x, 2)
    jaxpr = jax.make_jaxpr(f)(2.0, 3.0)
    again = lambda w, x: evaluate(jaxpr, [w, x])[0]
    assert [jax.grad(again, n)(2.0, 3.0) for n in (0, 1, 0)] == [12, 4, 12]


def test_bfloat16_gradients_are_summed_in_float32():
    f = lambda a: fd.loop(lambda i, x: x + a, jnp.zeros_like(a), 1024)
    gradient = fd.grad(f)(jnp.bfloat16(1))
    assert (gradient.item(), gradient.dtype) == (1024, jnp.bfloat16)


def test_complex_state():
    f = lambda a, loop: jnp.abs(loop(lambda i, z: z * a + 1j, 1.0 + 0j, 5, checkpoints=2))
    close(*(jax.grad(f)(0.5 + 0.3j, loop) for loop in (fd.loop, scan)))


@MODES
def test_second_derivatives_are_right(checkpoints):
    # Unrolled, since `lax.scan` drops a custom rule (here `decide`'s) at the second order.
    unrolled = lambda body, s, n, **_: functools.reduce(lambda s, i: body(i, s), range(n), s)
    f = lambda loop: jax.hessian(lambda w: mixed(loop, w, X, 4, checkpoints=checkpoints))(W)
    close(*jax.jit(lambda: (f(fd.loop), f(unrolled)))(), 1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i, s: None, "state goes in as a dict of 2 and comes out as None"),
        (lambda i, s: {"x": s["x"]}, r"state\['mode'\] goes in as 'a' and comes out as nothing"),
        (lambda i, s: s | {"y": 1.0}, r"state\['y'\] goes in as nothing"),
        (lambda i, s: s | {"mode": "b"}, "as 'a' and comes out as 'b'"),
        (lambda i, s: s | {"x": s["x"][1:]}, r"shape of state\['x'\], from float32\[7\] to"),
        (lambda i, s: s | {"x": s["x"] > 0}, r"dtype of state\['x'\].*astype"),
    ],
)
def test_a_body_that_changes_the_state_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        fd.loop(body, {"x": X, "mode": "a"}, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": -1}, ValueError, "steps is -1.*negative"),
        ({"steps": 2.0}, TypeError, "steps must be an integer"),
        ({"checkpoints": 0}, ValueError, "checkpoints is 0"),
        ({"bits": lambda s: ()}, ValueError, "picks no array"),
        ({"bits": True}, TypeError, "must be a function"),
        ({"until": lambda s: s > 0}, TypeError, "jnp.all"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fd.loop(lambda i, s: s, X, **{"steps": 3} | options)


def test_traced_steps_point_to_until():
    with pytest.raises(TypeError, match="until="):
        jax.jit(lambda n: fd.loop(lambda i, s: s, X, n))(3)


@pytest.mark.parametrize("value", [0.5, np.nan])
@pytest.mark.parametrize("how", ["call", "grad", "jit", "vmap"])
@pytest.mark.sampled
def test_a_stray_value_in_bits_is_an_error(value, how):
    def f(a):
        body = lambda i, s: {"label": jnp.where(i == 2, a, fd.decide(s["label"]))}
        return fd.loop(body, {"label": 1.0}, 6, bits=LABEL, checkpoints=2)["label"]

    batched = lambda a: jax.vmap(jax.grad(f))(jnp.array([1.0, a]))
    run = {"call": f, "grad": fd.grad(f), "jit": fd.jit(fd.grad(f)), "vmap": batched}[how]
    jax.block_until_ready(run(1.0))
    error = (ValueError, jax.errors.JaxRuntimeError) if how == "jit" else ValueError
    with pytest.raises(error, match=r"state\['label'\], which held a value other than 0 and 1"):
        jax.block_until_ready(run(value))
    # The process goes on. A sound run also clears the error that JAX keeps for its next barrier.
    assert np.isfinite(run(1.0)).all()
    jax.effects_barrier()


def test_strict_promotion():
    f = lambda a: fd.loop(lambda i, x: a * x, 1.0, 9, checkpoints=2, until=lambda x: x > 20)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.grad(f))(2.0) == 80


def test_a_list_indexed_by_the_step_names_the_fix():
    with pytest.raises(TypeError, match=r"jnp.asarray\(table\)\[i\]"):
        fd.loop(lambda i, x: x + [1.0, 2.0][i], 0.0, 2)
