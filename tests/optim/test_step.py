import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd


@dataclasses.dataclass
class Model:
    w: object
    b: object
    name: str = "m"


def model(dtype=jnp.float32):
    return Model(jnp.ones(3, dtype), jnp.zeros(3, dtype))


def loss(p, x):
    return jnp.sum((p.w * x + p.b - 3) ** 2)


X = np.arange(3, dtype="f4")
ADAM = fd.optimizer(optax.adam(optax.linear_schedule(0.1, 0.01, 5)))


@pytest.mark.parametrize("jit", [True, False])
def test_adamw_trains_the_float_and_keeps_the_integer(jit):
    params, tx = {"w": 3.0, "n": jnp.int32(2)}, fd.optimizer(optax.adamw(0.1))
    with pytest.warns(UserWarning, match="Python floats"):
        state = tx.init(params)
    params, _, value = fd.train_step(lambda p: p["n"] * p["w"] ** 2, tx, jit=jit)(params, state)
    assert float(params["w"]) == pytest.approx(2.89997, abs=2e-6)
    assert (params["n"], params["n"].dtype, value) == (2, jnp.int32, 18)


@pytest.mark.filterwarnings("ignore:These Python floats")
def test_floats_and_weak_types_cause_one_trace_and_one_compile(caplog):
    traces = []
    tx = fd.optimizer(optax.inject_hyperparams(optax.adam)(0.1))
    step = fd.train_step(lambda p, x: traces.append(1) or loss(p, x), tx)
    params = Model(2.0, jnp.full(3, 1.0))
    state = tx.init(params)
    with jax.log_compiles():
        for _ in range(3):
            params, state, _ = step(params, state, X)
    assert len(traces) == 1
    assert sum("Finished XLA compilation" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_saved_run_resumes_to_the_same_parameters_and_dtypes(dtype):
    step, fresh = fd.train_step(loss, ADAM), lambda: (model(dtype), ADAM.init(model(dtype)))
    middle = step(*fresh(), X)[:2]
    file = io.BytesIO()
    np.savez(file, **fd.tree.to_dict(middle))
    file.seek(0)
    resumed, want = step(*fd.tree.from_dict(fresh(), np.load(file)), X), step(*middle, X)
    assert resumed[0].w.dtype == resumed[1][0].mu.w.dtype == dtype
    np.testing.assert_equal(fd.tree.to_dict(resumed), fd.tree.to_dict(want))


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("donate", [None, False, True])
def test_dense_leaves_are_donated_only_on_request(donate, jit):
    params = model()
    state = ADAM.init(params)
    new, *_ = fd.train_step(loss, ADAM, donate=donate, jit=jit)(params, state, x := jnp.array(X))
    assert params.w.is_deleted() == state[0].nu.b.is_deleted() == bool(donate)
    assert not x.is_deleted()
    np.testing.assert_allclose(new.b, 0.1, rtol=1e-4)


def test_frozen_leaves_come_back_uncopied_with_aux():
    params = model()
    both = lambda p, x, *, tag: (loss(p, x), {"tag": tag, "w": p.w})
    step = fd.train_step(both, ADAM, has_aux=True, frozen=lambda p: p.w)
    new, _, (value, aux) = step(params, ADAM.init(params), X, tag="t")
    assert new.w is params.w and (value, aux["tag"], new.name) == (14, "t", "m")


def test_a_lowered_step_runs_as_the_step_does():
    step, args = fd.train_step(loss, ADAM), (model(), ADAM.init(model()), X)
    compiled = step.lower(*args).compile()
    assert compiled.memory_analysis().argument_size_in_bytes > 0
    np.testing.assert_equal(fd.tree.to_dict(compiled(*args)), fd.tree.to_dict(step(*args)))


def test_without_jit_the_batch_passes_untouched():
    class Volume:
        data = X

    def host(p, volume):
        assert volume is given
        return loss(p, volume.data) if p.w[0] > 0 else 0.0

    given = Volume()
    assert fd.train_step(host, ADAM, jit=False)(model(), ADAM.init(model()), given)[2] == 14


@jax.custom_vjp
def hard(x):
    return 1.0 * (x > 0)


hard.defvjp(lambda x: (hard(x), x), lambda x, g: jax.vjp(lambda x: 1.0 * (x > 0), x)[1](g))


@pytest.mark.parametrize(("f", "jit"), [(jnp.round, True), (jnp.round, False), (hard, True)])
def test_a_loss_that_no_parameter_reaches_warns(f, jit):
    step = fd.train_step(lambda p: jnp.sum(f(p.w)), ADAM, jit=jit)
    with pytest.warns(UserWarning, match=r"No parameter reaches.*fd\.decide"):
        step(model(), ADAM.init(model()))


@pytest.mark.parametrize("jit", [True, False])
def test_a_gradient_that_happens_to_be_zero_does_not_warn(jit):
    step = fd.train_step(lambda p: jnp.sum(p.b**2), ADAM, jit=jit)
    assert step(model(), ADAM.init(model()))[2] == 0


def test_a_step_that_keeps_compiling_names_the_batch():
    step, args = fd.train_step(lambda p, xs: jnp.sum(p.w) * len(xs), ADAM), (model(),)
    with pytest.warns(fd.RecompileWarning, match="because xs keeps changing"):
        for n in range(8):
            step.lower(*args, ADAM.init(*args), np.ones(n))


@pytest.mark.parametrize("options", [{}, {"jit": False}, {"sparse": True}], ids=str)
def test_complex_parameters_go_downhill(options):
    rng, tx = np.random.default_rng(0), fd.optimizer(optax.sgd(0.25))
    table, target = (rng.normal(size=(2, 4, 2)) + 1j * rng.normal(size=(2, 4, 2))).astype("c8")
    ids = np.array([0, 3])
    distance = lambda p: jnp.sum(jnp.abs(p[0][ids] - target[ids]) ** 2) + jnp.abs(p[1]) ** 2
    params = jnp.asarray(table), jnp.complex64(2 + 4j)
    (new, z), _, _ = fd.train_step(distance, tx, **options)(params, tx.init(params))
    table[ids] = (table[ids] + target[ids]) / 2
    np.testing.assert_allclose(new, table, rtol=1e-5)
    assert complex(z) == pytest.approx(1 + 2j)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "c8", "c16"])
def test_a_step_in_every_dtype_halves_the_distance(dtype, x64):
    start = jnp.asarray(2 + 4j if dtype[0] == "c" else 2, dtype)
    tx = fd.optimizer(optax.sgd(0.25))
    new, _, _ = fd.train_step(lambda z: jnp.real(z * jnp.conj(z)), tx)(start, tx.init(start))
    assert (new, new.dtype) == (start / 2, start.dtype)


def test_lbfgs_takes_the_steps_of_bare_optax():
    def rosenbrock(w, b):
        return jnp.sum(b * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    bare = optax.lbfgs()

    @jax.jit
    def bare_step(w, state):
        value_fn = lambda w: rosenbrock(w, 10.0)
        value, grad = jax.value_and_grad(value_fn)(w)
        updates, state = bare.update(grad, state, w, value=value, grad=grad, value_fn=value_fn)
        return w + updates, state

    tx, params = fd.optimizer(bare), Model(jnp.zeros(3), jnp.float32(2))
    with_aux = lambda p, *, b: (rosenbrock(p.w, p.b * b), p.name)
    step = fd.train_step(with_aux, tx, has_aux=True, frozen=lambda p: p.b)
    state, wanted = tx.init(params), (params.w, bare.init(params.w))
    for _ in range(3):
        params, state, _ = step(params, state, b=5.0)
        wanted = bare_step(*wanted)
    np.testing.assert_allclose(params.w, wanted[0], rtol=1e-4)


def test_lbfgs_finds_a_complex_minimum():
    tx, z = fd.optimizer(optax.lbfgs()), jnp.zeros(2, "complex64")
    error = lambda z: jnp.array([1, 3j]) * (z - jnp.array([1 + 2j, -1j]))
    step, state = fd.train_step(lambda z: jnp.vdot(error(z), error(z)).real, tx), tx.init(z)
    for _ in range(8):
        z, state, _ = step(z, state)
    np.testing.assert_allclose(z, [1 + 2j, -1j], atol=1e-3)


def test_without_jit_a_line_search_works_or_says_why_not():
    search = optax.scale_by_backtracking_linesearch(4, decrease_factor=0.5)
    tx, w = fd.optimizer(optax.chain(optax.sgd(1.0), search)), jnp.ones(2)
    assert fd.train_step(lambda w: w @ w, tx, jit=False)(w, tx.init(w))[0].tolist() == [0, 0]
    with pytest.raises(TypeError, match=r"line search.*jit=True"):
        fd.train_step(jnp.sum, tx, jit=False, donate=True)(w, tx.init(w))
