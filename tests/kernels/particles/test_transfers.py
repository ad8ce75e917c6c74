"""Both transfers and their derivatives agree with plain gathers and `.at[].add`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

import functad as fd
from functad.core import default_platform
from functad.kernels.particles import _pallas, _xla
from tests.kernels.particles import reference
from tests.kernels.particles.reference import random_corners
from tests.kernels.reference import assert_close, normal, value_and_gradients

each_backend = pytest.mark.parametrize("backend", ["xla", "native", "pallas"])


class ours:
    """functad's two transforms on one backend, with the signatures of the reference's."""

    def __init__(self, backend):
        self.to_grid = functools.partial(fd.to_grid, backend=backend)
        self.from_grid = functools.partial(fd.from_grid, backend=backend)


def round_trip(forms, at, size, shape, channels=(), boundary="zero"):
    """Spread particles, add a grid, and sample the sum: all roles are read and written."""
    pattern = normal(*size, *channels)

    def spread(w, x):
        return w[0] * pattern * x[0] + x[1] * x[2]

    def sample(w, x, window):
        return jnp.sum(window * pattern) * x * w[1]

    def run(w, x, other):
        grid = forms.to_grid(spread, size=size, boundary=boundary)(w, x, at=at, shape=shape)
        return grid, forms.from_grid(sample, size=size, boundary=boundary)(
            w, x, grid + other, at=at
        )

    return run


EXPECTED = {}  # All backends share the reference's answer to a case.


def check_round_trip(backend, at, size, shape, channels=(), boundary="zero"):
    def run(forms):
        args = normal(2), normal(len(at), 3), normal(*shape, *channels)
        return value_and_gradients(round_trip(forms, at, size, shape, channels, boundary))(*args)

    case = at.tobytes(), size, shape, channels, boundary
    if case not in EXPECTED:
        EXPECTED[case] = run(reference)
    assert_close(run(ours(backend)), EXPECTED[case], 1e-4)


@each_backend
@pytest.mark.parametrize(
    ("count", "size", "shape", "channels", "boundary"),
    [
        (0, (2, 2), (4, 5), (), "zero"),
        (1, (1,), (1,), (2, 3), "edge"),
        (37, (5,), (3,), (), "wrap"),
        (9001, (3, 2), (37, 20), (3,), "wrap"),
        (5003, (4, 1), (19, 33), (), "edge"),
        (7001, (2, 3, 2), (17, 18, 5), (2,), "zero"),
    ],
)
def test_values_and_gradients(backend, count, size, shape, channels, boundary):
    check_round_trip(backend, random_corners(count, shape), size, shape, channels, boundary)


@each_backend
def test_all_particles_in_one_cell(backend):
    check_round_trip(backend, np.full((3000, 2), 7, np.int32), (2, 2), (16, 16))


@pytest.mark.parametrize("boundary", ["zero", "wrap", "edge"])
def test_crowded_cells_and_overlapping_chunks_on_pallas(monkeypatch, boundary):
    monkeypatch.setattr(_pallas, "_WINDOW_ENTRIES", 12 * 400)
    corners = np.int32([[0, 0], [-9, 2], [3, 4], [3, 5], [2, 2]])
    at = np.concatenate([corners.repeat([64, 130, 200, 63, 65], 0), random_corners(479, (5, 6))])
    check_round_trip("pallas", at, (2, 3), (5, 6), (2,), boundary)


@each_backend
@pytest.mark.parametrize("boundary", ["zero", "wrap", "edge"])
def test_far_corners_follow_the_boundary(backend, boundary):
    far = [-(2**31), -(2**31) + 1, -(10**6), -2, 0, 10**6, 2**31 - 2, 2**31 - 1]
    at = np.int32([(i, j) for i in far for j in far] * 40)
    check_round_trip(backend, at, (3, 2), (11, 14), (), boundary)


@pytest.mark.parametrize("boundary", ["zero", "wrap"])
@pytest.mark.parametrize("at", [np.int64([[2**32 + 1], [-(2**40)]]), np.uint32([[2**32 - 1], [1]])])
def test_wide_corners_do_not_overflow(x64, at, boundary):
    read = lambda _, __, window: window
    grid = np.arange(1.0, 8.0)
    want = reference.from_grid(read, size=(2,), boundary=boundary)(None, None, grid, at=at)
    assert_close(fd.from_grid(read, size=(2,), boundary=boundary)(None, None, grid, at=at), want)


@each_backend
def test_a_particle_outside_the_grid_adds_nothing_even_nan(backend):
    spread = fd.to_grid(lambda _, x: jnp.full(2, x), size=(2,), backend=backend)
    x = jnp.array([jnp.inf, 1.0, -jnp.inf])
    assert spread(None, x, at=x.astype(int)[:, None], shape=(4,)).tolist() == [0, 1, 1, 0]


def test_the_sum_for_a_gpu_has_no_repeated_index_and_is_right():
    cells, values = np.abs(random_corners(200, (9,))[:, 0]), normal(200, 2)
    total = jnp.asarray(normal(9, 2))
    assert_close(jax.jit(_xla._add)(total, cells, values), total.at[cells].add(values, mode="drop"))
    spread = fd.to_grid(lambda _, x: x, size=(2,), backend="xla")
    traced = jax.jit(lambda x: spread(None, x, at=cells[:, None], shape=(9,))).trace(values)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('"stablehlo.scatter"') == text.count("unique_indices = true") == 1


@pytest.mark.parametrize(
    ("backend", "boundary"), [("xla", "zero"), ("native", "edge"), ("pallas", "wrap")]
)
def test_each_is_the_transpose_of_the_other(backend, boundary):
    at, weights, grid = random_corners(50, (5, 6)), normal(50, 2, 3), normal(5, 6)
    options = {"size": (2, 3), "boundary": boundary, "backend": backend}
    spread = fd.to_grid(lambda _, p: p[0] * p[1], **options)
    sample = fd.from_grid(lambda _, w, window: jnp.sum(w * window), **options)

    @jax.jit
    def both(v, grid):
        forward = lambda v: spread(None, (weights, v), at=at, shape=(5, 6))
        backward = lambda grid: sample(None, weights, grid, at=at)
        transposes = jax.linear_transpose(backward, grid)(v), jax.linear_transpose(forward, v)(grid)
        return ((forward(v),), (backward(grid),)), transposes

    assert_close(*both(normal(50), grid))


@pytest.mark.parametrize(
    ("backend", "boundary", "mode"),
    [("xla", "edge", "nearest"), ("native", "zero", "constant"), ("pallas", "zero", "constant")],
)
def test_linear_sampling_is_map_coordinates(backend, boundary, mode):
    @fd.from_grid(size=2, ndim=3, boundary=boundary, backend=backend)
    def sample(_, x, window):
        for t in x - jnp.floor(x):
            window = (1 - t) * window[0] + t * window[1]
        return window

    args = normal(4, 5, 6), 2 + 2 * normal(99, 3)
    got = value_and_gradients(lambda v, x: sample(None, x, v, at=jnp.floor(x).astype(int)))
    want = value_and_gradients(lambda v, x: map_coordinates(v, list(x.T), 1, mode))
    assert_close(got(*args), want(*args))


@dataclasses.dataclass
class Grain:
    mass: jax.Array
    kind: jax.Array
    name: str = "sand"


@each_backend
def test_structs_and_dtypes(backend):
    at, table = random_corners(30, (6,)), normal(3)
    mass, kind = normal(30), np.arange(30, dtype=np.int8) % 3

    def run(forms, make, table, mass, solid):
        def spread(_, p):
            assert p.name == "sand"
            return {"mass": jnp.full(2, p.mass * jnp.asarray(table)[p.kind]), "n": jnp.ones(2, int)}

        def sample(_, __, grids, solid):
            return {"mean": grids["mass"].sum() / (1 + grids["n"].sum()), "hit": solid.any()}

        grids = forms.to_grid(spread, size=(2,))(None, make(mass, kind), at=at, shape=(6,))
        return grids, forms.from_grid(sample, size=(2,))(None, None, grids, solid, at=at)

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Registered(Grain):
        name: str = dataclasses.field(default="sand", metadata={"static": True})

    got = value_and_gradients(functools.partial(run, ours(backend), Grain))
    want = value_and_gradients(functools.partial(run, reference, Registered))
    assert_close(got(table, mass, normal(6) > 0), want(table, mass, normal(6) > 0))


@each_backend
def test_narrow_floats_are_summed_in_float32(backend):
    spread = fd.to_grid(lambda w, x: (w * x)[None], size=(1,), backend=backend)
    at, one = np.zeros((1024, 1), np.int32), jnp.ones((), jnp.bfloat16)
    total = lambda w: spread(w, jnp.full(1024, one), at=at, shape=(1,))[0]
    assert_close(jax.jit(jax.value_and_grad(total))(one), (1024 * one, 1024 * one), 0)


@pytest.mark.parametrize("backend", ["native", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_determinant_and_inverse(backend):
    at = random_corners(20, (4,))

    def spread(_, f):
        return jnp.stack([jnp.log(jnp.linalg.det(f)) * f @ f.T, jnp.linalg.inv(f[::-1])])

    def run(forms):
        return lambda f: forms.to_grid(spread, size=(2,))(None, f, at=at, shape=(4,))

    f = np.eye(3, dtype=np.float32) + normal(20, 3, 3) / 6
    assert_close(*(value_and_gradients(run(forms))(f) for forms in (ours(backend), reference)))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (rounded(xs[0]), ts[0] * xs[0]))


@pytest.mark.parametrize(("backend", "rule"), [("native", clipped), ("xla", rounded)])
def test_custom_rules_to_the_second_derivative(backend, rule):
    at = random_corners(9, (5,))

    def run(forms):
        sample = forms.from_grid(lambda _, x, w: rule(x * w[0]) * w[1] ** 2, size=(2,))
        loss = lambda x, grid: jnp.sum(sample(None, x, grid, at=at) ** 2)
        return value_and_gradients(jax.grad(loss, (0, 1)))(normal(9), normal(5))

    assert_close(run(ours(backend)), run(reference))


def test_forward_mode_names_a_custom_vjp():
    spread = fd.to_grid(lambda _, x: clipped(x), size=(2,))
    f = lambda x: spread(None, x, at=np.int32([[0]]), shape=(3,))
    with pytest.raises(TypeError, match="calls clipped"):
        jax.jvp(f, (normal(1, 2),), (normal(1, 2),))


def test_vmap_over_any_operands_and_in_loops():
    corners = np.stack([random_corners(7, (5,), seed) for seed in range(2)])

    def steps(forms, loop, w, x, at):
        step = round_trip(forms, at, (2,), (5,))
        return loop(lambda x, _: (jnp.sin(step(w, x, 0.0)[1]), None), x, length=3)[0]

    def mapped(ws, x):
        one = functools.partial(steps, ours("auto"), functools.partial(fd.scan, checkpoints=2))
        return jax.vmap(jax.vmap(one, (0, None, None)), (None, None, 0))(ws, x, corners)

    def stacked(ws, x):
        one = functools.partial(steps, reference, jax.lax.scan, x=x)
        return jnp.stack([jax.vmap(functools.partial(one, at=at))(ws) for at in corners])

    args = normal(3, 2), normal(7, 3)
    assert_close(value_and_gradients(mapped)(*args), value_and_gradients(stacked)(*args))


def test_random_keys_are_particle_values():
    keys, at = jax.random.split(jax.random.key(0), 5), random_corners(5, (4,))
    draw = lambda _, key: jax.random.uniform(key, (2,))
    run = lambda forms: forms.to_grid(draw, size=(2,))(None, keys, at=at, shape=(4,))
    assert_close(run(ours("xla")), run(reference))


@pytest.mark.parametrize(
    "backend", ["xla", "native", pytest.param("pallas", marks=pytest.mark.gpu)]
)
def test_no_array_of_particles_times_window_is_built(backend):
    # A GPU takes chunks of millions of entries, so it needs more particles to show the difference.
    count, size = 200_000 if default_platform() == "cpu" else 20_000_000, (3, 3, 3)
    spread = fd.to_grid(lambda w, x: w * x, size=size, backend=backend)
    loss = lambda w, x, at: jnp.sum(spread(w, x, at=at, shape=(8, 8, 8)) ** 2)
    args = (
        normal(*size),
        jax.ShapeDtypeStruct((count,), "f4"),
        jax.ShapeDtypeStruct((count, 3), "i4"),
    )
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * count * math.prod(size) / 8
