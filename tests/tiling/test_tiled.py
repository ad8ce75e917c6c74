import dataclasses
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import functad as fd
from functad.tiling._layout import Axis, cheapest, tiles

BOUNDARIES = ["zero", "edge", "reflect", "wrap"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def close(got, want, tol=1e-4):
    for a, b in zip(fd.tree.leaves(got), fd.tree.leaves(want), strict=True):
        a, b = np.asarray(a, "float64"), np.asarray(b, "float64")
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol, equal_nan=False)


def check(f, params, *volumes, reference=None, tol=1e-4, **options):
    """Cells and all gradients, by tiles and whole, under a random cotangent."""

    def both(f):
        out, pullback = jax.vjp(f, params, *volumes)
        return out, pullback(jnp.asarray(noise(*out.shape, seed=9), out.dtype))

    close(both(fd.tiled(f, **options)), jax.jit(lambda: both(reference or f))(), tol)


def blur(boundary="edge", radius=(1, 1)):
    cell = lambda w, x: jnp.tanh(w * x.ravel()[0] + x.ravel()[-1] - x.mean())
    return fd.stencil(cell, radius=radius, boundary=boundary)


smooth = blur()
X = noise(13, 11)


def models(boundary, radius, steps, checkpoints):
    """A looped model from functad's parts, and the same from `jnp.pad` and `lax.scan`."""
    rule = lambda w, a, b, c: w[0] * a + w[1] * b + jnp.sin(w[2] * c)
    pick = lambda w, x, y: rule(w, x.ravel()[0], y.ravel()[-1], y.ravel()[0])
    score = fd.stencil(pick, radius=radius, boundary=boundary)

    def plain_score(w, x, y):
        mode = "constant" if boundary == "zero" else boundary
        pad = lambda a: jnp.pad(a, [(r, r) for r in radius], mode)
        first = tuple(slice(0, n) for n in x.shape)
        last = tuple(slice(2 * r, None) for r in radius)
        return rule(w, pad(x)[first], pad(y)[last], pad(y)[first])

    def ours(w, x):
        body = lambda i, y: fd.decide(score(w, x, y))
        y = fd.loop(body, jnp.zeros_like(x), steps, checkpoints=checkpoints, bits=lambda y: y)
        return score(w, x, y)

    def plain(w, x):
        body = lambda y, _: (fd.decide(plain_score(w, x, y)), None)
        return plain_score(w, x, lax.scan(body, jnp.zeros_like(x), length=steps)[0])

    return ours, plain


@pytest.mark.parametrize("boundary", BOUNDARIES)
@settings(max_examples=3)
@given(st.integers(0, 2**16))
def test_matches_scan_on_the_whole_volume(boundary, seed):
    rng = np.random.default_rng([seed, BOUNDARIES.index(boundary)])
    rank, steps = int(rng.integers(1, 4)), int(rng.integers(0, 5))
    radius = (1, *rng.integers(0, 3, rank - 1).tolist())
    shape, tile = rng.integers(17, 24, rank), rng.integers(2 * rank - 1, 7, rank)
    ours, plain = models(boundary, radius, steps, [None, 1, 2][rng.integers(3)])
    w = jnp.array([1.0, -0.7, 0.9])
    check(ours, w, noise(*shape), reference=plain, tile=tuple(tile), tol=1e-3)


@given(st.integers(1, 30), st.integers(0, 6), st.booleans(), st.integers(1, 32), st.booleans())
def test_cores_partition_the_grid_and_windows_hold_their_halo(size, halo, periodic, core, lead):
    axis = Axis(size, halo, periodic, core, halo * (lead and not periodic))
    owned = []
    for tile in tiles([axis]):
        window = np.concatenate([np.arange(size)[box] for box, _ in tile.pieces()])
        cells = np.arange(size)[tile.box]
        assert len(window) == axis.patch
        assert window[tile.in_patch(tile.box)].tolist() == cells.tolist()
        near = np.arange(cells[0] - halo, cells[-1] + halo + 1)
        assert set(near % size if periodic else near.clip(0, size - 1)) <= set(window)
        owned += cells.tolist()
    assert owned == list(range(size))


def test_the_tile_picked_wastes_little_on_halos():
    axes = cheapest([Axis(400, 2, False, 400, 2)] * 3, 500_000)
    assert np.prod([a.patch for a in axes]) <= 500_000
    assert np.prod([a.patch * a.count for a in axes]) < 1.25 * 400**3


@dataclasses.dataclass
class Fields:
    mixed: jax.Array
    positive: jax.Array
    name: str = "fields"


def test_structs_channels_and_several_volumes():
    @fd.stencil(radius=(1, 2), boundary="reflect")
    def layer(p, colour, labels):
        return colour.sum((0, 1)) @ p["w"] * labels[0, 4]

    def f(p, colour, more):
        y = jax.nn.softmax(layer(p, colour, more["labels"]) + p["table"][more["labels"]])
        return Fields(y.at[..., 0].mul(2.0)[..., ::-1], y[..., 1] > 0.5)

    p = {"w": noise(3, 2), "table": noise(4, 2), "unused": 1.0}
    volumes = noise(13, 11, 3), {"labels": np.arange(143, dtype="uint8").reshape(13, 11) % 4}
    got, want = fd.tiled(f, tile=(4, 3))(p, *volumes), fd.jit(f)(p, *volumes)
    assert (type(got.mixed), got.positive.dtype, got.name) == (np.ndarray, bool, "fields")
    close(got, want)
    for name in ("sum", "mean"):
        total = fd.tiled(f, tile=(4, 3), reduce=name)
        close(total(p, *volumes), fd.tree.map(getattr(jnp, name), want))
    whole = lambda p: f(p, *volumes).mixed.mean() ** 2
    close(fd.grad(lambda p: total(p, *volumes).mixed ** 2)(p), fd.jit(fd.grad(whole))(p))


def test_dice_trains():
    target = (X > 0.2).astype("float32")

    def parts(p, x, target):
        y = jax.nn.sigmoid(p["gain"] * x + smooth(p["w"], x))
        return {"both": y * target, "found": y, "true": target}

    dice = lambda s: 1 - 2 * s["both"] / (s["found"] + s["true"])
    by_tiles = lambda p, *xs: dice(fd.tiled(parts, tile=(5, 4), reduce="sum")(p, *xs))
    whole = lambda p, *xs: dice(fd.tree.map(jnp.sum, parts(p, *xs)))

    def train(loss, jit):
        tx, p = fd.optimizer(optax.adam(0.3)), {"gain": jnp.array(0.1), "w": jnp.array(0.2)}
        step, state, values = fd.train_step(loss, tx, jit=jit), tx.init(p), []
        for _ in range(6):
            p, state, value = step(p, state, X, target)
            values.append(value)
        return p, values

    close(ours := train(by_tiles, False), train(whole, True))
    assert ours[1][-1] < 0.8 * ours[1][0]


def test_sums_over_tiles_are_float64():
    x = np.ones(200, "float32")
    x[0], x[-2] = 2**26, -(2**26)  # In float32 the ones between would be lost.
    total = fd.tiled(lambda w, x: w * x, tile=(1,), reduce="sum")
    assert [float(v) for v in fd.value_and_grad(total)(1.0, x)] == [198, 198]


def test_counts_do_not_overflow():
    x = np.full(8, 2**30, "int32")
    assert fd.tiled(lambda _, x: x, tile=(2,), reduce="sum")(None, x) == 2**33


@pytest.mark.parametrize(("dtype", "tol"), [("float64", 1e-12), (jnp.bfloat16, 0.1)])
def test_other_precisions(dtype, tol, x64):
    w, x = jnp.asarray(0.7, dtype), X.astype(dtype)
    check(smooth, w, x, tile=(5, 4), tol=tol)
    got = fd.grad(fd.tiled(smooth, tile=(5, 4), reduce="mean"), (0, 1))(w, x)
    assert [g.dtype for g in got] == [x.dtype] * 2
    close(got, jax.grad(lambda w, x: smooth(w, x).mean(), (0, 1))(w, x), tol / 10)


class Watched:
    """A volume that records what is read from it."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, box):
        self.reads.append(self.array[box].shape)
        return self.array[box]


def test_reads_only_tiles_and_a_single_sum_reads_them_once():
    x = Watched(noise(20, 20))
    fd.grad(fd.tiled(smooth, tile=(5, 4), reduce="sum"))(0.5, x)
    assert x.reads == [(1, 1)] + [(7, 6)] * 20


def test_the_next_tile_is_read_during_the_computation():
    computing, read = threading.Event(), threading.Event()
    overlapped = []

    class Slow(Watched):
        def __getitem__(self, box):
            if box[0].start == 4:
                overlapped.append(computing.wait(20))
                read.set()
            return self.array[box]

    def compute():
        computing.set()
        overlapped.append(read.wait(20))

    def f(_, x):
        jax.debug.callback(compute)
        return x

    fd.tiled(f, tile=(4,))(None, Slow(noise(8)))
    jax.effects_barrier()
    assert overlapped == [True] * 3


def test_compiles_once_and_sees_new_closed_over_values(caplog):
    held = {"array": jnp.array([2.0]), "number": 1.0}
    f = lambda w, x: smooth(w, x) * held["array"] + held["number"]
    run = lambda: fd.tiled(f, tile=(5, 4))(0.5, X)
    with jax.log_compiles():
        first = run()
        held["array"] = jnp.array([3.0])
        second = run()
    assert sum("Compiling jit(_tile)" in r.getMessage() for r in caplog.records) == 1
    held["number"] = 0.0
    close([second - 1, run()], [(first - 1) * 1.5] * 2)


def test_closed_over_parameters_get_gradients():
    loss = lambda w: fd.tiled(lambda _, x: smooth(w, x) * w, tile=(5, 4), reduce="sum")(None, X)
    close(fd.grad(loss)(0.5), jax.grad(lambda w: (smooth(w, X) * w).sum())(0.5))


def test_memmaps_are_read_only_and_their_gradient_is_on_the_host(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "float64", X.shape)
    assert fd.tiled(smooth, tile=(5, 4), out=out)(0.5, x) is out
    close(out, smooth(0.5, X))
    gradient = fd.grad(fd.tiled(smooth, tile=(5, 4), reduce="sum"), 1)(0.5, x)
    assert type(gradient) is np.ndarray
    close(gradient, jax.grad(lambda x: smooth(0.5, x).sum())(X))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_nifti_with_scaled_big_endian_integers(tmp_path, suffix):
    nib = pytest.importorskip("nibabel")
    image = nib.Nifti1Image(noise(9, 8, 7), np.eye(4), nib.Nifti1Header(endianness=">"))
    image.set_data_dtype("int16")
    image.to_filename(tmp_path / f"x{suffix}")
    image, f = nib.load(tmp_path / f"x{suffix}"), blur("wrap", (1, 1, 1))
    close(fd.tiled(f, tile=(4, 4, 4))(0.5, image.dataobj), f(0.5, image.get_fdata()))
    with pytest.raises(TypeError, match=r"\.dataobj"):
        fd.tiled(f)(0.5, image)


def test_zarr_in_and_out(tmp_path):
    zarr = pytest.importorskip("zarr")
    make = lambda name: zarr.create_array(tmp_path / name, shape=X.shape, chunks=(4, 4), dtype="f4")
    x, out = make("x"), make("y")
    x[:] = X
    gradient = fd.grad(lambda w: fd.tiled(smooth, tile=(5, 4), out=out)(w, x).sum())(0.5)
    close([out[:], gradient], [smooth(0.5, X), jax.grad(lambda w: smooth(w, X).sum())(0.5)])


def test_memory_picks_the_tile():
    x = Watched(noise(300, 300))
    got = fd.value_and_grad(fd.tiled(smooth, memory="300kB", reduce="mean"))(0.5, x)
    close(got, jax.value_and_grad(lambda w: smooth(w, x.array).mean())(0.5))
    assert 500 < np.prod(x.reads[-1]) < 300_000 / 20


def test_the_memory_that_an_error_asks_for_is_enough():
    x = noise(30, 30)
    with pytest.raises(ValueError, match="too small for one tile") as error:
        fd.tiled(smooth, memory=10)(0.5, x)
    needed = int(re.findall(r"takes ([\d,]+) bytes", str(error.value))[0].replace(",", ""))
    close(fd.tiled(smooth, memory=needed)(0.5, x), smooth(0.5, x))


def test_channels_are_found_without_a_stencil():
    f = lambda w, x: jax.nn.softmax(x @ w)
    check(f, noise(3, 3), noise(40, 30, 3), memory="30kB")


def test_tiled_functions_chain():
    once = fd.tiled(smooth, tile=(5, 4))
    total = fd.tiled(smooth, tile=(4, 6), reduce="sum")
    want = jax.grad(lambda w: smooth(w, smooth(w, X)).sum())(0.5)
    close(fd.grad(lambda w: total(w, once(w, X)))(0.5), want)


def test_a_pullback_is_reusable_and_notices_a_changed_volume():
    x, f = X.copy(), lambda w, x: (smooth(w, x), jnp.sqrt(w * (x - x)))
    _, pullback = fd.vjp(lambda w: fd.tiled(f, tile=(5, 4), reduce="sum")(w, x), 0.5)
    want = jax.grad(lambda w: smooth(w, X).sum())(0.5)
    close([pullback((1.0, None)), pullback((2.0, None))], [want, 2 * want])
    with pytest.raises(TypeError, match="pullback called under"):
        pullback.batch((jnp.ones(2), None))
    x[3, 3] += 1
    with pytest.raises(RuntimeError, match="was changed"):
        pullback((1.0, None))


def test_progress(capsys):
    fd.tiled(lambda _, x: x, tile=(5,), progress=True)(None, X)
    assert capsys.readouterr().err.endswith("tile 3 of 3\n")


def test_hard_thresholds_are_reported_as_untrainable():
    loss = fd.tiled(lambda w, x: (x > w) * 1.0, tile=(5,), reduce="mean")
    tx, w = fd.optimizer(optax.sgd(1)), jnp.zeros(())
    with pytest.warns(UserWarning, match="fd.decide"):
        fd.train_step(loss, tx, jit=False)(w, tx.init(w), X)


TOTAL = fd.tiled(smooth, tile=(5, 4), reduce="sum")


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fd.jit(TOTAL)(0.5, X), "under jit.*jit=False"),
        (lambda: jax.jit(lambda: TOTAL(0.5, X))(), "under jit"),
        (lambda: jax.vmap(TOTAL, (0, None))(jnp.ones(2), X), "under vmap"),
        (lambda: TOTAL(X), "got no volume"),
        (lambda: TOTAL(0.5, 2.0), "must be a volume"),
        (lambda: TOTAL(0.5, X[:0]), "at least one cell"),
        (lambda: TOTAL(0.5, np.ma.masked_less(X, 0)), "masked"),
        (lambda: fd.tiled(smooth, out=jnp.zeros_like(X))(0.5, X), "cannot be written"),
    ],
)
def test_wrong_calls(run, message):
    with pytest.raises(TypeError, match=message):
        run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": 100}, r"too small for one tile.*shape \(3, 3\)"),
        ({"memory": 1000, "tile": (8, 8)}, "smaller tile"),
        ({"memory": "lots"}, "number of bytes"),
        ({"tile": 4}, "for each grid axis"),
        ({"tile": (4, 0)}, "1 or more"),
        ({"tile": (4, 4, 4)}, "grid has 3 axes"),
        ({"halo": -1}, "0 or more"),
        ({"reduce": "max"}, '"sum", "mean"'),
        ({"reduce": "sum", "out": X}, "no volume to write"),
        ({"out": X[::-1]}, "shares its storage with x"),
        ({"out": np.zeros((2, 2))}, "Give it that shape"),
        ({"out": np.zeros(X.shape, int)}, "same kind"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fd.tiled(smooth, **options)(0.5, X)


def test_out_cannot_be_another_map_of_the_volume(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x, out = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    with pytest.raises(ValueError, match="shares its storage"):
        fd.tiled(smooth, out=out)(0.5, x)


@pytest.mark.parametrize("options", [{}, {"tile": (4, 4)}])
@pytest.mark.parametrize("other", [X[:, 1:], X[1:], X[:1]])
def test_volumes_on_different_grids(options, other):
    with pytest.raises(ValueError, match="different grids"):
        fd.tiled(lambda _, a, b: a + b, **options)(None, X, other)


def test_integer_sums_do_not_overflow_within_a_tile():
    total = fd.tiled(lambda _, x: x, tile=(1, 256, 256), reduce="sum")
    assert total(None, np.full((2, 256, 256), 40000, "uint16")) == 5242880000


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_rule_that_closes_over_a_changing_number_is_not_stale(in_a_cell):
    def f(p, x):
        scaled, k = jax.custom_vjp(lambda y: y), factors[-1]
        scaled.defvjp(lambda y: (y, None), lambda _, g: (k * g,))
        if in_a_cell:
            return fd.stencil(lambda p, w: scaled(p * w[0]), radius=(0,))(p, x)
        return scaled(p * x)

    gradient, factors = fd.grad(fd.tiled(f, tile=(4,), reduce="sum")), []
    for factor in (1.0, -2.0):
        factors.append(factor)
        assert gradient(1.0, np.ones(8, "float32")) == 8 * factor
