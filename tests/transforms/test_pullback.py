import contextlib
import dataclasses
import gc
import itertools
import logging
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import functad as fd


@dataclasses.dataclass
class Box:
    value: object
    label: str = "box"


@contextlib.contextmanager
def compiles():
    """Lists the programs that XLA compiles."""
    seen = []
    handler = logging.Handler()
    handler.emit = lambda r: r.getMessage().startswith("Compiling") and seen.append(r.getMessage())
    logger = logging.getLogger("jax")
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logger.removeHandler(handler)


def products(xs):
    x, y = xs[0].value, xs[1].value
    return [Box(x * y), Box(2 * x * y)]


def test_outputs_come_in_any_order_any_number_of_times_from_one_forward_pass():
    calls = []
    out, pullback = fd.vjp(lambda xs: calls.append(1) or products(xs), [Box(1.0), Box(2.0)])
    assert out == [Box(2.0), Box(4.0)]
    for k in (1, 0, 0, 1, 1, 0):
        cotangent = [Box(1.0) if i == k else None for i in range(2)]
        wanted = ([Box(2.0 * (k + 1), None), Box(k + 1.0, None)],)
        assert pullback(cotangent) == wanted
        assert pullback.of(lambda out, k=k: out[k].value) == wanted
    assert len(calls) == 1


@jax.custom_vjp
def root(x):
    return jnp.sqrt(x)


root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g / (2 * jnp.sqrt(x)),))


def sums(x):
    return x.sum(), jnp.sqrt(x).sum()


def carried(x):
    return lax.scan(lambda c, v: ((c[0] + v, c[1] + jnp.sqrt(v)), None), (0.0, 0.0), x)[0]


LEFT_OUT = {
    "plain": sums,
    "jit": jax.jit(sums),
    "scan carry": carried,
    "checkpoint": jax.checkpoint(carried),
    "cond": lambda x: lax.cond(x[0] < 0, carried, lambda x: (x[0], x[1]), x),
    "custom rule": lambda x: (x.sum(), root(x).sum()),
    "custom rule under vmap": lambda x: tuple(map(jnp.sum, jax.vmap(lambda v: (v, root(v)))(x))),
}


@pytest.mark.parametrize("f", LEFT_OUT.values(), ids=LEFT_OUT)
def test_an_output_left_out_cannot_make_the_answer_nan(f):
    x = jnp.array([-1.0, 4.0])
    assert_array_equal(jax.vjp(f, x)[1]((1.0, 0.0))[0], [np.nan, 1])

    def every_way(x):
        pullback = fd.vjp(f, x)[1]
        batch = pullback.batch((jnp.ones(3), None), chunk_size=2)[0][2]
        return pullback((1.0, None))[0], pullback.of(lambda y: y[0])[0], batch, fd.jacrev(f)(x)[0]

    assert_array_equal(fd.vjp(f, x)[1]((1.0, None))[0], [1, 1])
    assert_array_equal(fd.jit(every_way)(x), np.ones((4, 2)))


def test_an_output_left_out_costs_nothing():
    _, pullback = fd.vjp(lambda w: (w.sum(), w @ w), jnp.eye(2))
    assert "dot_general" not in str(jax.make_jaxpr(lambda: pullback((1.0, None)))())
    assert "dot_general" in str(jax.make_jaxpr(lambda: pullback((1.0, jnp.eye(2))))())
    assert_array_equal(pullback(None)[0], np.zeros((2, 2)))


def aligned(size, value, dtype=np.float32):
    """JAX reads an array in place only if it starts on a 64-byte boundary."""
    raw = np.full(size + 16, value, dtype)
    start = -raw.ctypes.data % 64 // 4
    return raw[start : start + size]


@pytest.mark.parametrize("wrap", [lambda f: f, fd.jit], ids=["eager", "jit"])
def test_later_writes_to_numpy_arguments_do_not_reach_the_pullback(wrap):
    x, ids = aligned(64, 3.0), aligned(64, 1, np.int32)
    f = lambda p: (jnp.sum(p.x * p.x), p.x[p.ids].sum(), p.x)
    out, pullback = wrap(lambda p: fd.vjp(f, p))(SimpleNamespace(x=x, ids=ids))
    jax.block_until_ready(out)
    x[:], ids[:] = 5.0, 2
    assert_array_equal(pullback((1.0, None, None))[0].x, np.full(64, 6.0))
    assert_array_equal(pullback((None, 1.0, None))[0].x, 64 * np.eye(64)[1])
    assert_array_equal(pullback.of(lambda out: (out[2] ** 2).sum())[0].x, np.full(64, 6.0))


def test_later_writes_to_a_closed_over_array_or_to_the_output_do_not_either():
    scale = aligned(64, 3.0)
    out, pullback = fd.vjp(lambda x: Box(lax.mul(x, scale)), jnp.ones(64))
    jax.block_until_ready(out.value)
    scale[:], out.value = 5.0, None
    assert_array_equal(pullback.of(lambda out: out.value.sum())[0], np.full(64, 3.0))


def test_a_function_that_overwrites_its_argument_changes_a_copy():
    def f(p):
        p.value[0] = p.value[0] ** 2
        p.value.append(p.value[0] * p.value[1])
        p.label = "changed"
        return p

    p = Box([3.0, 2.0])
    out, pullback = fd.vjp(f, p)
    assert (p, out) == (Box([3.0, 2.0]), Box([9.0, 2.0, 18.0], "changed"))
    for _ in range(3):
        assert pullback.of(lambda out: out.value.pop()) == (Box([12.0, 9.0], None),)


@pytest.mark.parametrize("one", [1.0, 1, np.float32(1), np.ones((), np.float64)])
def test_cotangents_of_dependent_outputs_add_up(one):
    _, pullback = fd.vjp(lambda x: (y := x**2, y**3), 2.0)
    assert pullback((one, one)) == (196.0,)


def test_integers_static_leaves_and_aux_pass_through():
    def f(p, ids, n):
        return {"y": p.value[ids] ** n, "top": p.value.argmax(), "n": n}, Box(p.value.sum(), "aux")

    out, pullback, aux = fd.vjp(f, Box(jnp.array([1.0, 3.0])), jnp.array(1), 2, has_aux=True)
    assert (out, aux) == ({"y": 9.0, "top": 1, "n": 2}, Box(4.0, "aux"))
    for rest in ({"n": None, "top": None}, {"n": "ignored", "top": out["top"]}):
        p, ids, n = pullback(rest | {"y": 1.0})
        assert (p.value.tolist(), p.label, ids, n) == ([0, 6], None, None, None)


def test_the_function_may_branch_on_values_and_use_complex_numbers():
    f = lambda z: z * z if z.real > 0 else -z
    for z in (1 + 2j, -1 + 2j):
        assert fd.vjp(f, z)[1](2 - 1j) == jax.vjp(f, z)[1](2 - 1j)


def test_a_pullback_leaves_and_enters_jit_vmap_and_grad():
    f = lambda p: [Box(jnp.sin(p.value)), p.value**3]
    x = jnp.array([0.5, 2.0])
    pullback = fd.jit(lambda p: fd.vjp(f, p)[1])(Box(x))
    first = lambda pullback: pullback.of(lambda out: out[0].value.sum())[0].value
    for found in (first(pullback), fd.jit(first)(pullback), jax.jit(first)(pullback)):
        assert_allclose(found, jnp.cos(x), 1e-6)
    for vmap in (fd.vmap, jax.vmap):
        many = vmap(lambda x: fd.vjp(f, Box(x))[1])(x)
        assert_allclose(vmap(first)(many), jnp.cos(x), 1e-6)
        with pytest.raises(ValueError, match="under the same map"):
            first(many)
    second = fd.grad(lambda x: fd.vjp(f, Box(x))[1]([None, 1.0])[0].value)(2.0)
    assert second == 12.0


@fd.custom_vjp
def scaled_back(x, factor):
    return x


scaled_back.defvjp(lambda x, factor: (x, factor), lambda factor, g: (g * factor, None))


def test_a_fresh_pullback_each_step_does_not_compile_again():
    consume = fd.jit(lambda pullback: pullback.of(lambda out: out[0].sum()))

    def step(i):
        w, data, rate = np.full(3, i, np.float32), np.arange(3, dtype=np.float32) + i, np.float32(i)
        f = lambda w: (scaled_back(jax.nn.relu(w) * data * rate * float(i), 2.0), jnp.sin(w))
        pullback = fd.vjp(f, w)[1]
        wanted = 2 * data * i * i
        assert_allclose(consume(pullback)[0], wanted)
        assert_allclose(pullback((np.ones(3, np.float32), None))[0], wanted)
        stack = np.ones((5, 3), np.float32)
        assert_allclose(pullback.batch((stack, None), chunk_size=2)[0], wanted * stack)
        assert_allclose(fd.jacrev(f, chunk_size=2)(w)[0], np.diag(wanted))

    with compiles() as first:
        step(1)
    with compiles() as later:
        step(2), step(3)
    assert first
    assert later == []


def with_rule(factor):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    return f


def test_pullbacks_of_different_programs_never_share_a_compiled_one():
    consume = jax.jit(lambda pullback: pullback(jnp.ones(2))[0])
    x = jnp.array([1.0, 2.0])
    programs = [jnp.negative, jnp.flip, jnp.cumsum, lambda x: jnp.cumsum(x[::-1])]
    programs += [jax.jit(lambda x, k=k: x * k) for k in (2.0, 3.0)]
    programs += [
        with_rule(kind(k)) for kind in (float, np.float32, jnp.asarray) for k in (2.0, 3.0)
    ]
    programs += [with_rule(kind([k, 1.0])) for kind in (np.array, jnp.array) for k in (2.0, 3.0)]
    for f in programs:
        assert_array_equal(consume(fd.vjp(f, x)[1]), jax.vjp(f, x)[1](jnp.ones(2))[0])


def test_a_compiled_consumer_does_not_keep_residuals_alive():
    pullback = fd.vjp(jnp.sin, jnp.ones(5))[1]
    consume = jax.jit(lambda pullback: pullback(jnp.ones(5)))
    consume(pullback)
    refs = [weakref.ref(x) for x in jax.tree.leaves(pullback)]
    del pullback
    gc.collect()
    assert refs
    assert not any(ref() is not None for ref in refs)


def test_a_rule_that_needs_values_runs_on_values():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (np.asarray(g) * 2,))
    pullback = jax.tree.map(lambda x: x, fd.vjp(f, jnp.ones(2))[1])
    assert_array_equal(pullback(jnp.ones(2))[0], [2, 2])


@pytest.mark.parametrize(("count", "chunk_size"), [(0, None), (1, 1), (5, None), (5, 2), (5, 9)])
def test_batch_stacks_the_gradients(count, chunk_size):
    _, pullback = fd.vjp(lambda p, n: (p.value**n, p.value.sum()), Box(jnp.arange(3.0)), 2)
    a, b = np.arange(3.0 * count).reshape(count, 3), np.arange(1.0 * count)
    p, n = pullback.batch((a, b), chunk_size)
    assert_array_equal(p.value, 2 * np.arange(3) * a + b[:, None])
    assert (p.label, n) == (None, None)


OPERATIONS = [
    lambda a, b: jnp.sin(a) * b,
    lambda a, b: jnp.tanh(a + b[::-1]),
    lambda a, b: jnp.outer(a, b) @ a / 3,
    lambda a, b: jax.nn.softmax(a) - jnp.cumsum(b),
    lambda a, b: a[jnp.array([2, 0, 0])] * jax.nn.relu(b),
    lambda a, b: lax.scan(lambda c, v: (jnp.cos(c) * v + a, c.sum()), a, b)[1],
    lambda a, b: lax.cond(a[0] > 0, jnp.multiply, jnp.subtract, a, b),
    jax.checkpoint(lambda a, b: root(a * a + b * b + 1)),
]


def random_program(rng, operations=OPERATIONS):
    """A function from two 3-vectors to three outputs that share their intermediates."""
    steps = [(rng.integers(len(operations)), *rng.integers(2 + k, size=2)) for k in range(5)]

    def program(a, b):
        values = [a, b]
        for op, i, j in steps:
            values.append(operations[op](values[i], values[j]))
        return [values[-1], values[-2].sum(), jnp.outer(values[-3], values[-1][:2])]

    return program


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_and_subsets_of_outputs_agree_with_jax(seed):
    rng = np.random.default_rng(seed)
    program, chunk_size = random_program(rng), int(rng.integers(1, 6))
    subsets = rng.permutation(list(itertools.product([False, True], repeat=3))[1:])[:2]
    stacks = [rng.normal(size=(4, *shape)).astype("f") for shape in [(3,), (), (3, 2)]]

    @jax.jit
    def both(a, b):
        _, ours = fd.vjp(lambda p: Box(program(*p.value)), Box((a, b)))
        _, theirs = jax.vjp(program, a, b)
        found, wanted = [], []
        for keep in subsets:
            kept = [x if k else None for x, k in zip(stacks, keep, strict=True)]
            single = ours(Box(jax.tree.map(lambda x: x[0], kept)))[0].value
            found += [ours.batch(Box(kept), chunk_size)[0].value, single]
            reference = jax.vmap(theirs)([x * k for x, k in zip(stacks, keep, strict=True)])
            wanted += [reference, tuple(x[0] for x in reference)]
        return found, wanted

    found, wanted = both(*rng.normal(size=(2, 3)).astype("f"))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), found, wanted)


V = np.ones(2, np.float32)
BAD = [
    (lambda p: p([Box(V)]), ValueError, r"cotangent is a list of length 1.*2 entries.*None leaves"),
    (lambda p: p([{"value": V}, None]), ValueError, r"cotangent\[0\] is a dict.*Box"),
    (lambda p: p([Box(V[:1]), None]), ValueError, r"\[0\].value is float32\[1\].*float32\[2\]"),
    (lambda p: p([Box(1.0), None]), ValueError, r"\[0\].value is 1.0.*Give an array"),
    (lambda p: p([Box(V.astype("e")), None]), TypeError, r"\[0\].value is float16.*astype"),
    (lambda p: p([Box(V.astype("i")), None]), TypeError, r"\[0\].value is int32.*astype"),
    (lambda p: p([None, 1j]), TypeError, r"cotangent\[1\] is 1j"),
    (lambda p: p([None, [1.0]]), TypeError, r"cotangent\[1\] is a list"),
    (lambda p: p(Box(V), 1.0), TypeError, "takes one cotangent"),
    (lambda p: p.of(lambda y: y[0].value), TypeError, r"real scalar.*float32\[2\].*jnp.sum"),
    (lambda p: p.of(lambda y: y[0]), TypeError, r"real scalar.*a Box"),
    (lambda p: p.of(0), TypeError, "takes a function"),
    (
        lambda p: p.batch([Box(np.ones((3, 2))), V]),
        ValueError,
        r"cotangents\[0\].value has 3 and cotangents\[1\] has 2. Stack equally many",
    ),
    (lambda p: p.batch([None, 1.0]), ValueError, r"cotangents\[1\].*Stack them on axis 0"),
    (lambda p: p.batch(None), ValueError, "leaves out every output"),
    (lambda p: p.batch([None, V], 0), ValueError, "chunk_size is 0.*at least 1"),
    (lambda p: p.batch([None, V], 1.5), TypeError, "chunk_size is 1.5"),
    (lambda p: fd.vjp(jnp.multiply, 1, 2), TypeError, "Write 2.0 for 2"),
    (lambda p: fd.vjp(jnp.sin, 1.0, has_aux=True), TypeError, "must return a pair"),
]


@pytest.mark.parametrize(("misuse", "error", "message"), BAD)
def test_bad_input_names_the_path_the_cause_and_the_fix(misuse, error, message):
    _, pullback = fd.vjp(lambda x: [Box(x), x.sum()], V)
    with pytest.raises(error, match=message):
        misuse(pullback)
