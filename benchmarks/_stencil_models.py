"""The two cells of the stencil benchmarks, and the same models in plain JAX and in PyTorch.

Every form maps `(params, volume)` to a volume, with the "edge" boundary. The benchmarks time the
value of `loss` and its gradients for both arguments.
"""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd

OFFSETS = list(itertools.product(range(3), repeat=3))
FACES = [(0, 1, 1), (2, 1, 1), (1, 0, 1), (1, 2, 1), (1, 1, 0), (1, 1, 2)]


def network_cell(p, window):
    """A 27-8-1 network."""
    return jnp.tanh(window.ravel() @ p["w"] + p["b"]) @ p["v"]


def diffusion_cell(p, window):
    """One step of Perona-Malik diffusion on 7 points."""
    return _diffuse(p, window[1, 1, 1], [window[at] for at in FACES], jnp.exp)


def _diffuse(p, centre, neighbours, exp):
    steps = [x - centre for x in neighbours]
    return centre + p["rate"] * sum(d * exp(-p["sharpness"] * d * d) for d in steps)


def _shifted(padded, offsets):
    a, b, c = (n - 2 for n in padded.shape)
    return [padded[i : i + a, j : j + b, k : k + c] for i, j, k in offsets]


def _pad(x):
    return jnp.pad(x, 1, "edge")


def _windows(cell):
    def run(p, x):
        windows = jnp.stack(_shifted(_pad(x), OFFSETS), -1).reshape(-1, 3, 3, 3)
        return jax.vmap(cell, (None, 0))(p, windows).reshape(x.shape)

    return run


def _network_conv(p, x):
    kernel = p["w"].reshape(3, 3, 3, 1, -1)
    layout = ("NDHWC", "DHWIO", "NDHWC")
    h = jax.lax.conv_general_dilated(
        _pad(x)[None, ..., None], kernel, (1, 1, 1), "VALID", dimension_numbers=layout
    )
    return jnp.tanh(h[0] + p["b"]) @ p["v"]


def _network_on_stack(p, stack):
    hidden = jnp.tanh(p["w"].T @ stack.reshape(27, -1) + p["b"][:, None])
    return (p["v"] @ hidden).reshape(stack.shape[-3:])


def _network_slices(p, x):
    return _network_on_stack(p, jnp.stack(_shifted(_pad(x), OFFSETS)))


def _network_by_axis(p, x):
    """Builds the windows one axis at a time, from 9 slices in place of 27."""
    stack = _pad(x)
    for axis in (-1, -2, -3):
        cut = lambda k, s=stack, a=axis: jax.lax.slice_in_dim(s, k, k + x.shape[a], axis=s.ndim + a)
        stack = jnp.stack([cut(k) for k in range(3)])
    return _network_on_stack(p, stack)


def _diffusion_slices(p, x):
    return _diffuse(p, x, _shifted(_pad(x), FACES), jnp.exp)


def _diffusion_fluxes(p, x):
    """Rewritten by hand: what leaves one cell enters the next, which halves the work."""
    total = 0
    for axis in range(3):
        d = jnp.diff(x, axis=axis)
        flux = jnp.pad(
            d * jnp.exp(-p["sharpness"] * d * d), [(int(a == axis),) * 2 for a in range(3)]
        )
        total += jnp.diff(flux, axis=axis)
    return x + p["rate"] * total


def _torch_pad(x):
    import torch

    return torch.nn.functional.pad(x[None, None], (1,) * 6, "replicate")


def _network_torch(p, x):
    import torch

    h = torch.nn.functional.conv3d(_torch_pad(x), p["w"].T.reshape(-1, 1, 3, 3, 3), p["b"])
    return (p["v"] @ torch.tanh(h).reshape(len(p["v"]), -1)).reshape(x.shape)


def _diffusion_torch(p, x):
    import torch

    return _diffuse(p, x, _shifted(_torch_pad(x)[0, 0], FACES), torch.exp)


@dataclasses.dataclass(frozen=True)
class Model:
    cell: Callable
    params: dict[str, np.ndarray]
    plain: dict[str, Callable]  # The plain JAX forms, by name.
    torch: Callable

    def stencil(self, backend="auto"):
        return fd.stencil(self.cell, radius=1, ndim=3, boundary="edge", backend=backend)


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


MODELS = {
    "network": Model(
        network_cell,
        {"w": _normal(0, 27, 8) / 5, "b": _normal(1, 8) / 5, "v": _normal(2, 8) / 3},
        {
            "windows": _windows(network_cell),
            "slices": _network_slices,
            "by axis": _network_by_axis,
            "conv": _network_conv,
        },
        _network_torch,
    ),
    "diffusion": Model(
        diffusion_cell,
        {"rate": np.array(0.1, np.float32), "sharpness": np.array(0.5, np.float32)},
        {
            "windows": _windows(diffusion_cell),
            "slices": _diffusion_slices,
            "fluxes": _diffusion_fluxes,
        },
        _diffusion_torch,
    ),
}


def volume(size):
    return _normal(3, size, size, size)


def loss(out):
    return (out * out).sum() / 2


def jax_step(form):
    """A jitted `(params, volume) -> loss, (parameter gradients, volume gradient)`."""
    return jax.jit(jax.value_and_grad(lambda p, x: loss(form(p, x)), (0, 1)))


def torch_step(form, params, x, device="cpu"):
    """The same in PyTorch, as a function of no arguments. On a GPU it waits for the result."""
    import torch

    leaf = lambda a: torch.tensor(np.asarray(a), device=device, requires_grad=True)
    p, x = {name: leaf(a) for name, a in params.items()}, leaf(x)

    def step():
        value = loss(form(p, x))
        *shared, field = torch.autograd.grad(value, [*p.values(), x])
        if device != "cpu":
            torch.cuda.synchronize()
        return value.detach(), (dict(zip(p, shared, strict=True)), field)

    return step
