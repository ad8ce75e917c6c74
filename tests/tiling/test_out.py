"""`out` may be the input under another name, and no cast on the way changes a value silently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import functad as fd
from functad.tiling._layout import Axis, tiles
from functad.tiling._volumes import Writer, read
from tests.tiling.test_tiled import Watched, X, blur, close, noise, smooth


class Alias(Watched):
    """Another object for the same cells."""

    def __setitem__(self, box, cells):
        self.array[box] = cells


@pytest.mark.parametrize("boundary", ["edge", "wrap"])
@pytest.mark.parametrize("options", [{"tile": (5, 4)}, {"tile": (1, 2)}, {"memory": "8kB"}])
def test_in_place(boundary, options):
    f, x = blur(boundary, (2, 1)), X.copy()
    fd.tiled(f, out=Alias(x), **options)(0.5, Alias(x))
    close(x, f(0.5, X))


@given(
    st.lists(
        st.tuples(
            st.integers(1, 14), st.integers(0, 4), st.booleans(), st.integers(1, 6), st.booleans()
        ),
        min_size=1,
        max_size=2,
    )
)
def test_no_cell_is_written_while_a_halo_still_needs_it(described):
    axes = [
        Axis(n, h, wraps, tile, h * (lead and not wraps)) for n, h, wraps, tile, lead in described
    ]
    written = np.zeros([axis.size for axis in axes], int)
    writer = Writer(written, "out", hold=True)
    for tile in tiles(axes):
        near = [
            np.arange(p.start - a.halo, p.stop + a.halo)
            for p, a in zip(tile.box, axes, strict=True)
        ]
        near = [
            i % a.size if a.periodic else i.clip(0, a.size - 1)
            for i, a in zip(near, axes, strict=True)
        ]
        assert not written[np.ix_(*near)].any()
        writer.write(tile, 1 + 0 * read(written, tile, written.dtype))
    assert written.all() and not writer.waiting


def test_one_hdf5_dataset(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
        fd.tiled(smooth, tile=(5, 4), out=file["x"])(0.5, file["x"])
        close(file["x"][:], smooth(0.5, X))


def test_one_zarr_array_by_two_paths(tmp_path):
    zarr = pytest.importorskip("zarr")
    x = zarr.create_array(tmp_path / "x", data=X, chunks=(4, 4))
    (tmp_path / "link").symlink_to(tmp_path / "x")
    fd.tiled(smooth, tile=(5, 4), out=zarr.open_array(tmp_path / "link"))(0.5, x)
    close(x[:], smooth(0.5, X))


@pytest.mark.parametrize("order", "CF")
def test_a_nifti_proxy_and_a_map_of_its_file(tmp_path, order):
    nib = pytest.importorskip("nibabel")
    nib.Nifti1Image(X, np.eye(4)).to_filename(tmp_path / "x.nii")
    proxy = nib.load(tmp_path / "x.nii").dataobj
    out = np.memmap(tmp_path / "x.nii", "float32", "r+", proxy.offset, X.shape, order)
    with pytest.raises(ValueError, match="shares its storage"):
        fd.tiled(smooth, tile=(5, 4), out=out)(0.5, proxy)
    close(proxy[:], X)


def test_two_results_cannot_go_to_one_place():
    out = Alias(np.zeros_like(X))
    with pytest.raises(ValueError, match="another result"):
        fd.tiled(lambda _, x: (x, -x), out=(out, out))(None, X)


INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("stored", INTEGERS, ids=str)
def test_integers_arrive_whole_or_not_at_all(stored):
    for target in INTEGERS:
        for top in (100, np.iinfo(stored).max):
            x, out = np.array([1, 2, top], stored), np.zeros(3, target)
            try:
                fd.tiled(lambda _, x: x, tile=(2,), out=out)(None, x)
            except ValueError:
                fits = top <= min(
                    np.iinfo(jax.dtypes.canonicalize_dtype(stored)).max, np.iinfo(target).max
                )
                assert not fits or (stored.kind, target.kind) == ("i", "u")
            else:
                assert out.tolist() == x.tolist()


def test_a_narrower_float_warns_and_overflow_is_an_error():
    same, out = (lambda _, x: x), np.zeros(X.shape, "float16")
    with pytest.warns(UserWarning, match="is rounded"):
        close(fd.tiled(same, out=out)(None, X), X, 1e-3)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="does not fit float16"):
        fd.tiled(same, out=out)(None, 1e6 * X)
    with pytest.raises(ValueError, match=r"does not fit float32.*jax_enable_x64"):
        fd.tiled(same)(None, np.full(3, 1e300))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.complex64])
def test_sums_over_many_cells_keep_their_precision(dtype):
    x = (1 + noise(600, 500) / 8).astype(dtype)
    f = lambda w, x: (w * x).real
    want = x.real.astype("float64").mean()
    value, gradient = fd.value_and_grad(fd.tiled(f, tile=(300, 250), reduce="mean"))(
        jnp.ones((), dtype), x
    )
    assert gradient.dtype == dtype
    close([value, gradient.real], [want, want], 0.01)
    both = fd.tiled(lambda w, x: (f(w, x), f(w, -x)), tile=(300, 250), reduce="mean")
    close(fd.grad(lambda w: both(w, x)[0])(jnp.ones((), dtype)).real, want, 0.01)
