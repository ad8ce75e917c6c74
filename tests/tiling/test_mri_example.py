"""The example reads NIfTI files as they really come, or says what is wrong with them."""

import argparse

import numpy as np
import pytest

from examples import mri

nib = pytest.importorskip("nibabel")

MASK = np.linalg.norm(np.indices((14, 16, 12)).T - [6, 8, 5], axis=-1).T < 5
IMAGE = (300 + 500 * MASK + np.random.default_rng(0).normal(0, 100, MASK.shape)).astype("float32")


@pytest.fixture
def save(tmp_path):
    def save(name, data, dtype=None, affine=None):
        nifti = nib.Nifti1Image(data, np.eye(4) if affine is None else affine, dtype=dtype)
        nifti.to_filename(tmp_path / name)
        return str(tmp_path / name)

    return save


def load(image, labels, label=None, threshold=None):
    return mri.own_files(argparse.Namespace(**locals()))


@pytest.mark.parametrize(
    ("labels", "dtype", "options"),
    [
        (MASK.astype("uint8"), None, {}),
        (255 * MASK.astype("uint8")[..., None], None, {}),
        (np.where(MASK, 0.8, IMAGE / 3000), "uint8", {}),
        (np.where(MASK, 1, np.nan), "float32", {}),
        (np.where(MASK, np.where(IMAGE > 800, 2.0, 41), 3), "int16", {"label": [2, 41]}),
        (np.where(MASK, 200, IMAGE / 30), "float32", {"threshold": 127}),
    ],
)
def test_kinds_of_labels(save, labels, dtype, options):
    files = save("t1.nii.gz", IMAGE[..., None], "int16"), save("labels.nii", labels, dtype)
    image, truth = load(*files, **options)
    np.testing.assert_array_equal(truth, MASK)
    assert image.dtype == np.float32
    assert np.corrcoef(image.ravel(), IMAGE.ravel())[0, 1] > 0.9999


def test_labels_stored_in_another_orientation(save):
    affine = np.array([[0, -1, 0, 13], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    labels = save("labels.nii", MASK[::-1].swapaxes(0, 1).astype("uint8"), affine=affine)
    np.testing.assert_array_equal(load(save("t1.nii", IMAGE), labels)[1], MASK)


@pytest.mark.parametrize(
    ("image", "labels", "affine", "message"),
    [
        (np.stack([IMAGE] * 2, -1), MASK, None, "one 3-D volume"),
        (IMAGE[0], MASK, None, "one 3-D volume"),
        (IMAGE.astype("complex64"), MASK, None, "complex"),
        (0 * IMAGE, MASK, None, "no contrast"),
        (IMAGE, MASK[1:], None, "different grids"),
        (IMAGE, MASK, np.diag([2.0, 2, 2, 1]), "different grids"),
        (IMAGE, MASK + 2 * (IMAGE > 800), None, "hold 0, 1, 3.*--label"),
        (IMAGE, 0 * MASK, None, "0 of 2,688 voxels"),
    ],
)
def test_bad_files(save, image, labels, affine, message):
    files = save("t1.nii", image), save("labels.nii", labels.astype("uint8"), affine=affine)
    with pytest.raises(SystemExit, match=message):
        mri.main(["--image", files[0], "--labels", files[1]])


@pytest.mark.parametrize("size", [None, 10, 2000])
def test_missing_and_truncated_files(save, tmp_path, size):
    whole, broken = save("t1.nii.gz", IMAGE), tmp_path / "broken.nii.gz"
    if size:
        broken.write_bytes((tmp_path / "t1.nii.gz").read_bytes()[:size])
    with pytest.raises(SystemExit, match="Cannot read"):
        mri.main(["--image", str(broken), "--labels", whole])


def test_learns_from_files_with_nans(save, tmp_path):
    pytest.importorskip("matplotlib")
    image = IMAGE + 500 * MASK.astype("float32")
    image[0] = np.nan
    files = "--image", save("t1.nii.gz", image), "--labels", save("m.nii", MASK.astype("uint8"))
    # It learns from half a ball, so rounding moves the score by 0.1. Labelling all gives 0.3.
    assert mri.main([*files, "--updates", "150", "--out", str(tmp_path)]) > 0.75
    assert (tmp_path / "mri.png").stat().st_size > 1000


def test_the_unet_learns_by_tiles(save, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    # Stripes, since from half a ball it would learn where the ball is, and not how it looks.
    noise = np.tile(IMAGE - np.float32(500 * MASK), (1, 1, 8))  # Too large for one tile.
    stripes = np.sin(np.indices(noise.shape).T @ [0.9, 0.7, 0.5]).T > 0
    image = noise + np.float32(1000 * stripes)
    files = "--image", save("t1.nii", image), "--labels", save("m.nii", stripes.astype("uint8"))
    options = "--model", "unet", "--memory", "1MB", "--updates", "30", "--out", str(tmp_path)
    assert mri.main([*files, *options]) > 0.9
    printed = capsys.readouterr()
    assert float(printed.out.split("differ by at most ")[1].split()[0]) < 1e-4
    assert "tile 2 of" in printed.err
