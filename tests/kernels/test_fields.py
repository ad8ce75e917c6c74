"""Boundaries by field, axis and side, structs as fields, and a cell's position, everywhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import functad as fd
from functad.kernels import _xla
from tests.kernels.reference import (
    BACKENDS,
    assert_close,
    indexed,
    normal,
    plain,
    value_and_gradients,
)

all_backends = pytest.mark.parametrize("backend", BACKENDS)

# Each corner has two constants to choose from, or a constant and a repeated cell.
WALLS = [((1.5, "edge"), (-2.0, 0.5)), ("symmetric", ("reflect", 3.0))]
CHANNEL = [("wrap", ("edge", 0.5)), ((1.5, "symmetric"), "wrap")]


def corners(p, a, b, index):
    row, column = index
    mixed = p[0] * a[0, 0] * b[2, 2] + a[2, 2] - a[0, 2] * b[2, 0] + a[2, 0] * b[0, 0]
    return jnp.tanh(mixed / 4) * (1 + row) + p[1] * column * b[1, 1]


def arguments(*grid):
    return normal(2), normal(*grid), normal(*grid, seed=1)


@all_backends
def test_a_corner_is_as_from_padding_the_axes_in_order(backend):
    x = normal(2, 3)
    f = fd.stencil(
        lambda _, w: w, radius=(2, 2), boundary=((1, "edge"), ("symmetric", 2)), backend=backend
    )
    want = np.pad(np.pad(x, [(0, 2), (0, 0)], "edge"), [(2, 0), (0, 0)], constant_values=1)
    want = np.pad(np.pad(want, [(0, 0), (2, 0)], "symmetric"), [(0, 0), (0, 2)], constant_values=2)
    assert_close(f(None, x), np.lib.stride_tricks.sliding_window_view(want, (5, 5)))


@all_backends
@pytest.mark.parametrize("boundary", [WALLS, CHANNEL], ids=["walls", "channel"])
def test_both_modes_and_second_derivatives(backend, boundary, monkeypatch):
    monkeypatch.setattr(_xla.Xla, "block_cells", lambda *_: 12)

    def derivatives(f):
        def run(*args):
            gradient = jax.grad(lambda *args: (f(*args) ** 2).sum(), (0, 1, 2))
            return jax.jvp(f, args, args), jax.jvp(gradient, args, args)

        return jax.jit(run)(*arguments(8, 3))

    assert_close(*map(derivatives, indexed(corners, (1, 1), boundary, backend)))


@pytest.mark.parametrize(
    ("backend", "kind", "spec", "boundary"),
    [
        *((backend, AxisType.Auto, jax.P(None, "a"), WALLS) for backend in BACKENDS),
        *((backend, AxisType.Explicit, jax.P("a", "b"), CHANNEL) for backend in BACKENDS),
    ],
)
def test_on_a_sharded_grid(backend, kind, spec, boundary):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    p, *fields = arguments(4, 6)
    ours, reference = map(value_and_gradients, indexed(corners, (1, 1), boundary, backend))
    got = ours(p, *jax.device_put(fields, jax.NamedSharding(mesh, spec)))
    assert_close(got, reference(p, *fields))


def test_inside_shard_map_the_grid_is_the_block():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    ours, reference = indexed(corners, (1, 1), WALLS)
    rows = jax.P("a")
    mapped = jax.shard_map(ours, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=rows)

    def by_block(p, *fields):
        blocks = (x.reshape(2, 3, 3) for x in fields)
        return jax.vmap(reference, (None, 0, 0))(p, *blocks).reshape(6, 3)

    assert_close(*(value_and_gradients(f)(*arguments(6, 3)) for f in (mapped, by_block)))


@pytest.mark.parametrize("boundary", [WALLS, ("wrap", (2.0, "edge"))], ids=["walls", "wrap"])
def test_in_tiles(boundary):
    ours, reference = indexed(corners, (1, 1), boundary)
    args = arguments(13, 12)
    out, pullback = fd.vjp(fd.tiled(ours, tile=(4, 5)), *args)
    want, gradients = value_and_gradients(reference)(*args)
    assert_close((out, list(pullback(normal(13, 12)))), (want, gradients))


def test_tiles_refuse_an_axis_on_which_only_some_fields_wrap():
    with pytest.raises(ValueError, match=r'mixes boundary="wrap"'):
        fd.tiled(indexed(corners, (1, 1), CHANNEL)[0], tile=(4, 5))(*arguments(13, 12))


@all_backends
def test_a_struct_of_fields_is_a_struct_of_windows(backend):
    @dataclasses.dataclass
    class State:
        speed: np.ndarray
        more: dict
        power: int = 2

    def cell(p, s, solid):
        return jnp.where(solid[0], s.more["heat"][2], p * s.speed[0, 1] ** s.power)

    def ours(p, speed, heat, solid):
        f = fd.stencil(cell, radius=(1,), boundary=[1.5, True], backend=backend)
        return f(p, State(speed, {"heat": heat, "none": None}), solid)

    def apart(p, speed, heat, solid):
        return cell(p, State(speed, {"heat": heat}), solid)

    args = 0.7, normal(6, 2), normal(6), normal(6, seed=2) > 0
    want = value_and_gradients(plain(apart, (1,), [1.5, 1.5, True]))(*args)
    assert_close(value_and_gradients(ours)(*args), want)


def test_the_position_is_never_stale_in_a_function_that_jax_caches():
    @jax.jit
    def position():
        return jnp.stack(fd.cell_index())

    def add_position(_, total):
        return total + position()

    for grid in [(3,), (2, 3), (3, 2)]:
        cell = lambda _, w: jax.lax.fori_loop(0, 2, add_position, jnp.zeros(w.ndim, "int32"))
        out = fd.stencil(cell, radius=0, ndim=len(grid))(None, np.ones(grid))
        np.testing.assert_array_equal(out, 2 * np.moveaxis(np.indices(grid), 0, -1))
    with pytest.raises(RuntimeError, match="outside the cell"):
        position()


@pytest.mark.parametrize(
    ("boundary", "message"),
    [
        ((("wrap", "edge"), 0), "wraps at one end only"),
        (("edge",) * 3, "3 entries, but the grid has 2 axes"),
        ((("edge",) * 3, 0), r"a rule or a \(low, high\) pair"),
        ((["edge", 0], 0), r"Unknown boundary \['edge', 0\]"),
        ([None], "Unknown boundary None"),
        (np.ones(2), "Unknown boundary array"),
    ],
)
def test_bad_boundaries(boundary, message):
    with pytest.raises(ValueError, match=message):
        fd.stencil(radius=(1, 1), boundary=boundary)


def test_bad_fields():
    def call(boundary, *fields):
        return fd.stencil(lambda _, state: 0.0, radius=(1,), boundary=boundary)(None, *fields)

    x = np.ones(3, np.float32)
    for args, error, message in [
        (([0, 0], x), ValueError, "list of 2, but .* got 1 field"),
        ((1.5, {"n": x.astype("int32")}), ValueError, r"state\['n'\] has dtype int32.*1\.5"),
        ((-1, x.astype("uint8")), ValueError, "uint8, which cannot hold"),
        ((1e9, x.astype("float16")), ValueError, "float16, which cannot hold"),
        ((1j, x), ValueError, "float32, which cannot hold"),
        ((0, {"a": x, "b": x[:2]}), ValueError, r"state\['b'\] is on the grid \(2,\)"),
        ((0, {"a": x, "dt": 0.1}), TypeError, r"state\['dt'\] is .*first argument"),
        ((0, None), TypeError, "state is None"),
    ]:
        with pytest.raises(error, match=message):
            call(*args)
    with pytest.raises(TypeError, match="cannot be a traced value"):
        jax.jit(call)(1.0, x)
