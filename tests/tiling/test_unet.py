"""U-Nets by tiles, as each library writes them, against the whole volume."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functad as fd
from tests.tiling.test_tiled import Watched, close, noise


def agree(f, params, x, tile):
    """Values and the parameters' gradient. Returns the shape of a patch."""
    volume = Watched(x)
    target = noise(*x.shape[: len(tile)], seed=3)
    error = lambda p, x, target: (f(p, x) - target) ** 2
    close(fd.tiled(f, tile=tile)(params, volume), fd.jit(f)(params, x))
    got = fd.grad(fd.tiled(error, tile=tile, reduce="mean"))(params, x, target)
    close(got, fd.jit(fd.grad(lambda p: error(p, x, target).mean()))(params), 2e-4)
    assert all(np.less(volume.reads[-1][: len(tile)], x.shape[: len(tile)]))
    return volume.reads[-1]


def test_lax_in_three_dimensions_on_odd_sizes():
    layout = ("NDHWC", "DHWIO", "NDHWC")
    conv = lambda x, k, stride=1: lax.conv_general_dilated(
        x, k, (stride,) * 3, "SAME", dimension_numbers=layout
    )

    def f(p, x):
        skip = jax.nn.relu(conv(x[None, ..., None], p[0]))
        low = jax.nn.gelu(conv(skip, p[1], 2))
        up = lax.conv_transpose(low, p[2], (2, 2, 2), "SAME", dimension_numbers=layout)
        up = up[(slice(None), *map(slice, x.shape))]
        return conv(jnp.concatenate([skip, up], -1), p[3])[0, ..., 0]

    shapes = [(3, 3, 3, 1, 2), (3, 3, 3, 2, 2), (2, 2, 2, 2, 2), (1, 1, 1, 4, 1)]
    params = [noise(*shape, seed=n) / 4 for n, shape in enumerate(shapes)]
    # The tile is rounded up to (8, 8, 8), and a patch is as odd as the volume.
    assert agree(f, params, noise(25, 22, 27), (7, 8, 7)) == (13, 12, 13)


def test_equinox_with_two_levels():
    eqx = pytest.importorskip("equinox")
    keys = iter(jax.random.split(jax.random.key(0), 9))
    conv = lambda i, o, **k: eqx.nn.Conv2d(i, o, 3, padding=1, key=next(keys), **k)
    layers = {
        "down": [conv(2, 3), conv(3, 4, padding_mode="REFLECT")],
        "pool": [eqx.nn.MaxPool2d(2, 2), eqx.nn.AvgPool2d(2, 2)],
        "bottom": conv(4, 4, dilation=1),
        "up": [
            eqx.nn.ConvTranspose2d(4, 4, 2, 2, key=next(keys)),
            eqx.nn.ConvTranspose2d(4, 3, 3, 2, padding=1, output_padding=1, key=next(keys)),
        ],
        "merge": [conv(8, 4), conv(6, 1)],
    }

    def f(layers, x):
        x, skips = jnp.moveaxis(x, -1, 0), []
        for down, pool in zip(layers["down"], layers["pool"], strict=True):
            skips.append(jax.nn.relu(down(x)))
            x = pool(skips[-1])
        x = jnp.tanh(layers["bottom"](x))
        for up, merge in zip(layers["up"], layers["merge"], strict=True):
            x = merge(jnp.concatenate([up(x), skips.pop()]))
        return x[0]

    agree(f, layers, noise(72, 60, 2), (10, 14))


def test_flax_with_resizing_and_norms():
    nn = pytest.importorskip("flax.linen")

    class UNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            skip = nn.silu(nn.LayerNorm()(nn.Conv(3, (3, 3))(x[..., None])))
            y = nn.Conv(3, (3, 3), padding="REFLECT")(nn.max_pool(skip, (2, 2), (2, 2)))
            z = nn.avg_pool(y, (3, 3), (2, 2), "SAME", count_include_pad=False)
            z = nn.BatchNorm(use_running_average=True)(nn.ConvTranspose(3, (3, 3), (2, 2))(z))
            y = jax.image.resize(y + z[: len(y), : y.shape[1]], skip.shape, "bilinear")
            return nn.Dense(1)(jnp.concatenate([skip, y], -1))[..., 0]

    x = noise(70, 64)
    agree(UNet().apply, jax.jit(UNet().init)(jax.random.key(0), x), x, (16, 12))


def test_a_periodic_network_with_strides():
    def f(k, x):
        conv = lambda x, stride: lax.conv(
            jnp.pad(x, 1, "wrap")[None, None], k, (stride,) * 2, "VALID"
        )[0, 0]
        low = jnp.tanh(conv(x, 2)).reshape(8, 2, 9, 2).mean((1, 3))
        return conv(x + jnp.kron(low, jnp.ones((4, 4))), 1)

    x, k = noise(32, 36), noise(1, 1, 3, 3) / 3
    close(fd.tiled(f, tile=(8, 8))(k, x), f(k, x))


def test_a_norm_over_the_volume_is_refused():
    nn = pytest.importorskip("flax.linen")
    norm, x = nn.GroupNorm(1), noise(20, 20, 2)
    f = lambda p, x: norm.apply(p, x[None])[0]
    with pytest.raises(ValueError, match="runs over the whole axis"):
        fd.tiled(f, tile=(8, 8))(norm.init(jax.random.key(0), x[None]), x)
