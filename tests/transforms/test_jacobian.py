import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import functad as fd
from functad.core import equations
from tests.transforms.test_pullback import OPERATIONS, Box, random_program

BOTH = pytest.mark.parametrize("jacobian", [fd.jacrev, fd.jacfwd])


def close(found, wanted):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5, strict=True), found, wanted)


@BOTH
@pytest.mark.parametrize(("size", "chunk_size"), [(100, 7), (100, None), (3, 1), (0, 2), (1, 5)])
def test_chunks_need_not_divide_the_size(jacobian, size, chunk_size):
    x = np.arange(size, dtype=np.float32)
    assert_array_equal(jacobian(lambda x: x**2, chunk_size=chunk_size)(x), np.diag(2 * x))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["jacrev", "jacfwd"])
def test_random_programs_and_chunk_sizes_agree_with_jax(name, seed):
    rng = np.random.default_rng(100 + seed)
    program = random_program(rng, OPERATIONS if name == "jacrev" else OPERATIONS[:-1])
    ours = getattr(fd, name)(program, (0, 1), chunk_size=[None, 1, 2, 4][seed])
    theirs = getattr(jax, name)(program, (0, 1))
    close(*jax.jit(lambda *xs: (ours(*xs), theirs(*xs)))(*rng.normal(size=(2, 3)).astype("f")))


@pytest.mark.parametrize("seed", range(2))
def test_hessians_of_random_programs_agree_with_jax(seed):
    rng = np.random.default_rng(seed)
    program = random_program(rng)
    f = lambda p: program(p["a"], p["b"])[seed]
    p = dict(zip("ab", rng.normal(size=(2, 3)).astype("f"), strict=True))
    close(*jax.jit(lambda p: (fd.hessian(f, chunk_size=2)(p), jax.hessian(f)(p)))(p))


@BOTH
def test_the_output_struct_is_outside_and_the_input_struct_inside(jacobian):
    def f(scale, p, *, power):
        y = scale * p["m"].value ** power * p["b"]
        return Box({"y": y, "top": y.argmax(), "constant": 1.0}), Box(y.sum(), "aux")

    p = {"m": Box(jnp.arange(6.0).reshape(2, 3)), "b": 2.0, "n": jnp.arange(2)}
    found, aux = jacobian(f, 1, has_aux=True, wrt=lambda p: p["m"])(0.5, p, power=2)
    assert (aux, found.label, found.value["top"]) == (Box(55.0, "aux"), None, None)
    y = found.value["y"]
    assert (y["b"], y["n"], y["m"].label) == (None, None, None)
    assert_array_equal(y["m"].value, np.diag(2 * np.arange(6)).reshape(2, 3, 2, 3))
    assert_array_equal(found.value["constant"]["m"].value, np.zeros((2, 3)), strict=False)


def test_hessian_takes_selectors_and_aux():
    f = lambda p: (p["x"] ** 3 * p["y"], "aux")
    found = fd.hessian(f, has_aux=True, frozen=lambda p: p["y"])({"x": 2.0, "y": 3.0})
    assert found == ({"x": {"x": 36.0, "y": None}, "y": None}, "aux")


@BOTH
def test_the_forward_pass_runs_once(jacobian):
    runs = []

    def f(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.sin(x), jnp.cos(x)

    jax.block_until_ready(jacobian(f, chunk_size=2)(jnp.arange(7.0)))
    jax.effects_barrier()
    assert len(runs) == 1


@BOTH
def test_the_function_may_branch_on_values(jacobian):
    f = lambda x: x**2 if x[0] > 0 else -x
    assert_array_equal(jacobian(f, chunk_size=2)(jnp.ones(3)), 2 * np.eye(3))
    assert_array_equal(jacobian(f, chunk_size=2)(-jnp.ones(3)), -np.eye(3))


def test_an_infinite_slope_in_one_leaf_stays_out_of_the_others():
    assert fd.jacfwd(lambda p: p[0] + jnp.sqrt(p[1]))([1.0, 0.0]) == [1.0, np.inf]


def test_the_identity_matrix_is_never_built():
    f = fd.jacrev(lambda w: w * jnp.arange(1000.0), chunk_size=10)
    sizes = [v.aval.size for eqn in equations(jax.make_jaxpr(f)(1.0)) for v in eqn.outvars]
    assert max(sizes) == 10 * 1000


def temporary(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_the_default_chunk_bounds_memory():
    f = lambda w, x: jnp.tanh(jnp.tanh(x @ w[:4]) @ w[4:]).sum(1)
    args = jnp.ones((36, 32)), jnp.ones((8000, 4))
    assert temporary(fd.jacrev(f), *args) < temporary(jax.jacrev(f), *args) / 10


def test_jacfwd_does_not_store_the_steps_of_a_loop():
    f = lambda w: lax.fori_loop(0, 1000, lambda _, x: jnp.sin(w[0] * x + w[1]), jnp.ones(1000))
    assert temporary(fd.jacfwd(f), jnp.ones(2)) < 100 * 1000 * 4


def test_jacfwd_goes_through_a_while_loop():
    f = lambda w: lax.while_loop(lambda x: x.sum() < 20, lambda x: x * w, w)
    w = jnp.array([2.0, 1.5, 1.0])
    close(fd.jacfwd(f, chunk_size=2)(w), jax.jacfwd(f)(w))


@BOTH
def test_chunked_jacobians_nest_with_grad_and_vmap(jacobian):
    f = lambda x: jnp.cumsum(jnp.sin(x)) * x
    nest = lambda j: jax.jit(jax.vmap(jax.grad(lambda x: (j(x) ** 2).sum())))
    x = jnp.arange(10.0).reshape(2, 5) / 5
    close(nest(jacobian(f, chunk_size=2))(x), nest(jax.jacrev(f))(x))


@BOTH
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments(jacobian, kind):
    mesh, spec = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(kind,)), PartitionSpec("d")
    x = jax.device_put(np.arange(6, dtype=np.float32), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        square = jacobian(lambda x: x**2, chunk_size=2)
        assert_array_equal(fd.jit(square)(x), np.diag(2 * np.arange(6)))
        local = jax.jit(jax.shard_map(lambda x: square(x).sum(0), in_specs=spec, out_specs=spec))
        assert_array_equal(local(x), 2 * np.arange(6))


def test_complex_numbers_follow_jax():
    close(fd.jacrev(jnp.abs)(jnp.array([3 + 4j])), jax.jacrev(jnp.abs)(jnp.array([3 + 4j])))
    assert fd.jacfwd(lambda x: x * 1j)(1.0) == 1j
    with pytest.raises(TypeError, match=r"result.value is complex64\[\].*jacfwd"):
        fd.jacrev(lambda x: Box(x * 1j))(1.0)
    with pytest.raises(TypeError, match=r"p.value is complex64\[\].*jacrev"):
        fd.jacfwd(lambda p: p.value)(Box(1j))


@pytest.mark.parametrize("jacobian", [fd.jacrev, fd.jacfwd, fd.hessian])
@pytest.mark.parametrize("chunk_size", [0, -1])
def test_a_chunk_size_below_one_is_refused(jacobian, chunk_size):
    with pytest.raises(ValueError, match=r"chunk_size is .*at least 1, or None"):
        jacobian(jnp.sin, chunk_size=chunk_size)
